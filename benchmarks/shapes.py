"""The `cem` case on other encoders' shapes, and at other histories and horizons."""

from collections.abc import Iterator

from benchmarks.cem import Workload, compare_planners
from benchmarks.harness import Row
from rayprh.config import PlannerSpec

WORKLOADS = (
    Workload(history=1, tokens=1, visual_dim=512, planner=PlannerSpec()),
    Workload(
        history=3, tokens=1, visual_dim=512, horizon=10, planner=PlannerSpec(candidates=300, iterations=1)
    ),
    Workload(history=2, tokens=16, horizon=8, planner=PlannerSpec(iterations=1)),
    Workload(history=3, tokens=49, visual_dim=768, horizon=1, planner=PlannerSpec(iterations=2)),
    Workload(history=1, tokens=256, visual_dim=1536, horizon=2),
)


def run() -> Iterator[Row]:
    """Compare on each of `WORKLOADS`."""
    return map(compare_planners, WORKLOADS)
