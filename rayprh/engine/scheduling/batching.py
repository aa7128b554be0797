"""Which work items share a submission. The scheduler and the simulation both follow this policy."""

from collections.abc import Hashable
from typing import NamedTuple

from rayprh.config import Resources
from rayprh.engine.capacity import Demand
from rayprh.stages.job import Job, RunnerKind

MAX_SUBMISSIONS = 256  # Each submission has a thread on the head node.
MIN_SECONDS_PER_WORKER = 30  # A further worker starts only if it gets this much work.
_MAX_DATA_SUBMISSIONS = 8
_MAX_GPU_ENCODE_SUBMISSIONS = 32
_GPU_TUNE_SECONDS = 1800  # One Tune run executes at a time, so each should keep its GPUs busy.
_GPU_ENCODE_SECONDS = 900  # An encoding actor loads up to 4.5 GB of weights when it starts.


class BatchPolicy(NamedTuple):
    """How the work items of one job are submitted.

    Attributes:
        runner: The kind of runner that executes them.
        max_submissions: The maximum number of concurrent submissions of that runner.
        key: Items with equal runner, key and demand can share a submission. None submits each alone.
        target_seconds: Estimated work per worker in a shared submission. It amortizes worker startup
            and bounds how long the submission holds resources.
    """

    runner: RunnerKind
    max_submissions: int = MAX_SUBMISSIONS
    key: Hashable | None = None
    target_seconds: float = 90.0


def get_runner_kind(job: Job, is_trial: bool = False) -> RunnerKind:
    """Return the kind of runner for `job`. `is_trial` marks a training that ASHA may stop."""
    return "tune" if is_trial else job.stage.runner


def get_batch_policy(job: Job, demand: Demand, resources: Resources, is_trial: bool = False) -> BatchPolicy:
    """Return the policy for `job`, whose workers each need `demand`. See `get_runner_kind` for `is_trial`."""
    match runner := get_runner_kind(job, is_trial):
        case "train":
            return BatchPolicy(runner, resources.trainings)
        case "actor":
            return BatchPolicy(runner, resources.planning_actors or MAX_SUBMISSIONS)
        # Tune keeps global state in the driver process, so it has one submission at a time.
        case "tune" if demand.gpus:
            return BatchPolicy(runner, 1, job.stage.name, _GPU_TUNE_SECONDS)
        case "tune":
            return BatchPolicy(runner, 1, job.stage.name)
        case "data" if job.stage.name == "encode" and demand.gpus:
            return BatchPolicy(runner, _MAX_GPU_ENCODE_SUBMISSIONS, job.spec.encoder, _GPU_ENCODE_SECONDS)
        case "data":
            return BatchPolicy(runner, _MAX_DATA_SUBMISSIONS, job.stage.name)
    return BatchPolicy(runner)
