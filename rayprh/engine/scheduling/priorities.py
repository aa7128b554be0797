"""The order in which ready jobs start, and which trainings use DDP."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from rayprh.engine.capacity import Capacity, Demand
from rayprh.engine.scheduling.batching import BatchPolicy, get_batch_policy
from rayprh.engine.timing import TimingModel
from rayprh.stages.job import Job

LONG_JOB_SECONDS = (
    3600  # A shorter job neither amortizes the startup of a DDP node nor blocks a GPU for long.
)
_MAIN_ROLES = ("model", "stitch", "baseline")


class Phase(IntEnum):
    """The priority class of a job."""

    MAIN = 0  # The planning and stitching tables, and the analysis of their models.
    SUPPORTING = 1  # Other training and planning: replicate seeds, ablations and diagnoses.
    EXTENDED = 2  # `train.later_epochs`, and everything that depends on them.


class JobPlan(NamedTuple):
    """How one job is scheduled.

    Attributes:
        phase: The job's priority class.
        priority: Lower values start first.
        seconds: The estimated time of the pending partitions on one worker.
        demand: The resources of one worker without DDP.
        replica_count: The preferred number of DDP workers.
        policy: Which items share a submission.
    """

    phase: Phase
    priority: int
    seconds: float
    demand: Demand
    replica_count: int
    policy: BatchPolicy


def find_main_results(jobs: Iterable[Job]) -> set[Job]:
    """Return the jobs that produce the planning and stitching tables, at each environment's first seed."""
    return {job for job in jobs if job.tags.role in _MAIN_ROLES and not job.tags.is_replicate}


def assign_phases(jobs: Collection[Job]) -> dict[Job, Phase]:
    """Return the phase of each of `jobs`, which must be in dependency order."""
    required = find_main_results(jobs)
    envs_with_results = {job.tags.env for job in jobs if job.tags.role}
    for job in reversed(list(jobs)):
        if job in required:
            required.update(job.dependencies)
    phases: dict[Job, Phase] = {}
    for job in jobs:
        is_expensive = job.stage.runner in ("train", "tune", "actor")
        if job in required:
            phases[job] = Phase.MAIN
        elif job.continues:
            phases[job] = Phase.EXTENDED
        else:
            phase = Phase.SUPPORTING if is_expensive and job.tags.env in envs_with_results else Phase.MAIN
            phases[job] = max([phase, *(phases.get(other, phase) for other in job.dependencies)])
    return phases


def _get_pool_fraction(job: Job, capacity: Capacity) -> float:
    demand = capacity.get_demand(job)
    return demand.amount / capacity.get_pool_size(demand.pool)


def choose_replica_counts(
    seconds: Mapping[Job, float], phases: Mapping[Job, Phase], capacity: Capacity, auto_ddp: bool
) -> dict[Job, int]:
    """Return the DDP worker count of each job in `seconds`, which maps it to its time on one worker.

    `resources.ddp` takes precedence. With `auto_ddp`, a training gets every GPU of one node if on one
    GPU it would take over `LONG_JOB_SECONDS` and longer than the time in which all GPUs could finish
    its phase and the earlier phases.
    """
    phase_seconds = dict.fromkeys(Phase, 0.0)
    for job, job_seconds in seconds.items():
        if capacity.get_demand(job).gpus:
            for phase in Phase:
                phase_seconds[phase] += (
                    (phase >= phases[job]) * job_seconds * _get_pool_fraction(job, capacity)
                )

    def choose_count(job: Job) -> int:
        if job.cost.replicas > 1:
            return min(job.cost.replicas, capacity.max_replicas)
        is_eligible = auto_ddp and job.stage.runner == "train" and capacity.get_demand(job).gpus == 1
        is_long = seconds[job] > max(LONG_JOB_SECONDS, phase_seconds[phases[job]])
        return capacity.max_replicas if is_eligible and is_long else 1

    return {job: choose_count(job) for job in seconds}


def compute_latest_starts(
    seconds: Mapping[Job, float],
    phases: Mapping[Job, Phase],
    replica_counts: Mapping[Job, int],
    capacity: Capacity,
) -> dict[Job, float]:
    """Return the latest time, in seconds, at which each job can start and meet every deadline.

    The jobs of one phase and environment share a deadline: the time in which the cluster could finish
    them and all earlier groups. Groups are ordered by phase, then by size. Starting jobs in order of
    these times finishes small environments first, without postponing a long chain of dependencies.

    Args:
        seconds: Each job's time on one worker, in dependency order.
        phases: The result of `assign_phases`.
        replica_counts: The result of `choose_replica_counts`.
        capacity: The cluster at its maximum size.
    """
    group_seconds: dict[tuple[Phase, str], float] = defaultdict(float)
    for job, job_seconds in seconds.items():
        is_bottleneck_pool = bool(capacity.get_demand(job).gpus) == bool(capacity.gpus)
        group_seconds[phases[job], job.tags.env] += (
            is_bottleneck_pool * job_seconds * _get_pool_fraction(job, capacity)
        )
    deadlines, elapsed = {}, 0.0
    for group in sorted(group_seconds, key=lambda group: (group[0], group_seconds[group])):
        deadlines[group] = elapsed = elapsed + group_seconds[group]

    latest_ends = {job: deadlines[phases[job], job.tags.env] for job in seconds}
    ddp_seconds = {
        p: sum(seconds[j] for j in seconds if phases[j] == p and replica_counts[j] > 1) for p in Phase
    }
    tune_seconds = sum(seconds[job] for job in seconds if job.stage.runner == "tune")
    latest_starts = {}
    for job in reversed(list(seconds)):
        if (replica_count := replica_counts[job]) > 1:
            # DDP jobs queue for whole nodes, and other work occupies at least one node.
            worker_count = 1 / _get_pool_fraction(job, capacity)
            queue_seconds = ddp_seconds[phases[job]] / max(replica_count, worker_count - replica_count)
            duration = max(seconds[job] / replica_count, queue_seconds)
        elif job.stage.runner == "tune":  # There is one Tune run at a time, and it may get a single worker.
            duration = tune_seconds
        elif job.stage.runner == "train":
            duration = seconds[job]
        else:  # Its work items run in parallel.
            duration = seconds[job] * max(_get_pool_fraction(job, capacity), 1 / max(1, len(job.partitions)))
        latest_starts[job] = latest_ends[job] - duration
        for dependency in job.dependencies:
            # A later phase never advances an earlier one: its chain may be longer than the whole run.
            if dependency in seconds and phases[dependency] == phases[job]:
                latest_ends[dependency] = min(latest_ends[dependency], latest_starts[job])
    return latest_starts


def plan_jobs(
    pending: Mapping[Job, list[str]],
    capacity: Capacity,
    timing: TimingModel,
    trial_jobs: Collection[Job] = (),
) -> dict[Job, JobPlan]:
    """Return the plan of each job in `pending`, which gives its missing partitions in dependency order.

    `trial_jobs` are the trainings that run as Tune trials, and therefore without DDP.
    """
    demands = {job: capacity.get_demand(job) for job in pending}
    seconds = {
        job: timing.estimate_job_seconds(job, demands[job], 1) * len(partitions) / max(1, len(job.partitions))
        for job, partitions in pending.items()
    }
    phases = assign_phases(pending)
    replica_counts = choose_replica_counts(seconds, phases, capacity, timing.resources.auto_ddp)
    replica_counts |= {job: 1 for job in pending if job in trial_jobs}
    latest_starts = compute_latest_starts(seconds, phases, replica_counts, capacity)
    plans = {}
    for priority, job in enumerate(
        sorted(pending, key=lambda job: (phases[job], latest_starts[job], -seconds[job]))
    ):
        policy = get_batch_policy(job, demands[job], timing.resources, job in trial_jobs)
        plans[job] = JobPlan(phases[job], priority, seconds[job], demands[job], replica_counts[job], policy)
    return plans
