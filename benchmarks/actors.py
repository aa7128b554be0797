"""The same planning episodes through Ray, on one single-core actor and on two."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.commands import format_run_arguments, time_command
from benchmarks.harness import Row, require_valid
from rayprh.study import Study

EPISODE_COUNT = 100
ACTOR_COUNTS = (1, 2, 2, 1)  # In this order, a linear drift in CPU throughput affects both equally.
INTERVALS = ("whole command", "first episode to last", "sum over episodes")
_OVERRIDES = (
    *(
        "encoders=dinov2-s",
        "train.later_epochs=[]",
        "controls={second_seed: false, without_proprio_cost: false}",
    ),
    f"plan={{planner: {{name: cem, candidates: 50, iterations: 30}}, tasks: {EPISODE_COUNT}, baselines: []}}",
    "resources={threads: 1, gpus: 0}",
)


def time_planning(directory: Path, actor_count: int) -> tuple[list[float], list[list[float]]]:
    """Recompute the plan job of the store in `directory`.

    Returns:
        The seconds of each of `INTERVALS`, and the distances of each episode.
    """
    study = Study.open("smoke", _OVERRIDES, directory / "runs" / "store")
    (job,) = (job for job in study.jobs if job.stage.name == "plan")
    artifact_directory = directory / "runs" / "store" / study.get_artifact(job).directory
    shutil.rmtree(artifact_directory)
    arguments = format_run_arguments("smoke", (*_OVERRIDES, f"resources.planning_actors={actor_count}"))
    command_seconds = time_command(arguments, directory)
    infos = study.get_artifact(job).read_infos(job.partitions)
    end_times = {path.stem: path.stat().st_mtime for path in artifact_directory.glob("*.receipt")}
    start_time = min(end_time - infos[name]["seconds"] for name, end_time in end_times.items())
    seconds = [
        command_seconds,
        max(end_times.values()) - start_time,
        sum(info["seconds"] for info in infos.values()),
    ]
    return seconds, [info["distances"] for info in infos.values()]


def run() -> Iterator[Row]:
    """Yield a row for each of `INTERVALS`."""
    with tempfile.TemporaryDirectory() as name:
        time_command(format_run_arguments("smoke", _OVERRIDES), Path(name))
        results = [time_planning(Path(name), actor_count) for actor_count in ACTOR_COUNTS]
    require_valid(all(distances == results[0][1] for _, distances in results), "the episodes differ")
    seconds = np.array([interval_seconds for interval_seconds, _ in results])
    one_actor, two_actors = (seconds[np.equal(ACTOR_COUNTS, count)].mean(axis=0) for count in (1, 2))
    for index, interval in enumerate(INTERVALS):
        yield {
            "case": f"{EPISODE_COUNT} Wall episodes, {interval}",
            "one_actor_seconds": one_actor[index],
            "two_actors_seconds": two_actors[index],
            "ratio": one_actor[index] / two_actors[index],
        }
