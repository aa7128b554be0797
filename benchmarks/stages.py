"""Every stage on a small input and on one ten times as large, with settings that no preset uses."""

import multiprocessing
import tempfile
from collections import Counter

import psutil
import torch

from benchmarks.harness import Row, get_peak_memory_gib, run_pending_jobs
from rayprh.stages.context import StageContext
from rayprh.stages.plan import EvaluationContext
from rayprh.study import Study

DATA_STAGES = ("collect", "encode", "train")
OVERRIDES = (
    "worlds=pusht",
    "encoders=[resnet18-spatial]",
    "features={patches: 5, grid: 5}",
    "model.depth=2",
    "train={epochs: 2, later_epochs: []}",
    "plan={horizon: 8, planner: {iterations: 3}}",
    "stitch={pairs: [{front: resnet18-spatial, back: resnet18-spatial}], depths: [1], controls: []}",
)


def measure_replanning_memory_growth(study: Study) -> float:
    """Return the resident memory after 22 plans, divided by that after 2."""
    job = next(job for job in study.jobs if job.stage.name == "plan" and "model" in job.inputs)
    evaluation, resident_bytes = EvaluationContext(job, StageContext(study.store)), []
    task, generator = evaluation.task_sampler.sample_task(0), torch.Generator()
    for _ in range(22):
        start, goal = evaluation.policy.encode_observations(evaluation.world, task[:2])
        evaluation.world.simulate(task.start, evaluation.policy.plan([start], [goal], [generator]).actions)
        resident_bytes.append(psutil.Process().memory_info().rss)
    return resident_bytes[-1] / resident_bytes[1]


def measure_stages(scale: int) -> dict[str, float]:
    """Return each stage's seconds and the peak memory, with episodes and tasks multiplied by `scale`."""
    sizes = (f"worlds.pusht={{episodes: {8 * scale}, steps: 60, held_out: 0.25}}", f"plan.tasks={2 * scale}")
    measurements: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        study = Study.open("smoke", [*OVERRIDES, *sizes, f"controls.diagnosis_tasks={scale}"], directory)
        StageContext(study.store).load_encoder(study.encoders["resnet18-spatial"], "auto")  # Not timed.
        for stages in (DATA_STAGES, None):
            for job, seconds in run_pending_jobs(study, stages).items():
                measurements[f"{job.stage.name}, seconds"] += seconds
                if stages:
                    measurements["collect, encode and train, seconds"] += seconds
            measurements["peak GiB after " + ("training" if stages else "all stages")] = get_peak_memory_gib()
        measurements["memory after 20 more plans / before"] = measure_replanning_memory_growth(study)
    return measurements


def run() -> list[Row]:
    """Measure each scale in a separate process."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = pool.map(measure_stages, (1, 10), chunksize=1)
    return [
        {"case": name, "small": small[name], "large": large[name], "ratio": large[name] / small[name]}
        for name in small
    ]
