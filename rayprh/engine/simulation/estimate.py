"""The time, cost and storage that a study still needs, from a simulation of its run."""

import time
from collections import defaultdict
from dataclasses import dataclass

from rayprh.config import Resources
from rayprh.engine.scheduling.priorities import find_main_results
from rayprh.engine.simulation.simulator import RunSimulator
from rayprh.engine.simulation.virtual_cluster import ClusterModel
from rayprh.study.cost_model import Rates
from rayprh.study.status import StudyStatus

CPU_EFFICIENCY = 0.5  # The rate of a small predictor on a CPU, relative to that of a large matmul.
DRIVER_SECONDS = 21.0  # Starting Ray and its first Train run, and writing the tables and the report.
_MATMUL_SIZE, _MATMUL_REPEATS = 768, 8
HOURS_PER_MONTH = 730


def measure_core_rate() -> float:
    """Return the FLOP/s that one core of this machine sustains in a model, from a timed matmul."""
    import torch

    from rayprh.kernels import linear

    thread_count, matrix, durations = torch.get_num_threads(), torch.ones(_MATMUL_SIZE, _MATMUL_SIZE), []
    torch.set_num_threads(1)
    try:
        for _ in range(_MATMUL_REPEATS):
            start_time = time.process_time()
            linear(matrix, matrix)
            durations.append(time.process_time() - start_time)
    finally:
        torch.set_num_threads(thread_count)
    return CPU_EFFICIENCY * 2 * _MATMUL_SIZE**3 / min(durations)


def resolve_core_rate(resources: Resources, measure: bool) -> Resources:
    """Return `resources` with `rates.core_gflops` set. If unset, it is measured here or takes its default."""
    core_gflops = resources.rates.core_gflops or (measure_core_rate() if measure else Rates().core) / 1e9
    return resources.model_copy(
        update={"rates": resources.rates.model_copy(update={"core_gflops": core_gflops})}
    )


@dataclass
class StageEstimate:
    """The jobs of one stage. Sizes and times cover the pending partitions, without idle time."""

    jobs: int = 0
    cached: int = 0
    disk_bytes: float = 0.0
    flops: float = 0.0
    core_hours: float = 0.0
    gpu_hours: float = 0.0


@dataclass(frozen=True)
class RunEstimate:
    """A simulated run. `rayprh estimate --json` prints these fields.

    Attributes:
        gpu_hours: Billed GPU time, including node startup, idle time and interrupted work.
        wall_hours: The duration of the run.
        first_result_hours: When the first model's planning job finishes; None if none is pending.
        main_results_hours: When the planning and stitching tables have their first seed; None likewise.
        total_flops: The FLOPs of encoders and predictors.
        dollars: The sum of the worker nodes, the head node, and storage for the duration of the run.
        worker_dollars: The price of the worker nodes.
        head_dollars: The price of the head node.
        storage_dollars_per_month: The price of keeping `disk_bytes` in a remote store.
        disk_bytes: The size of the pending results.
        stages: The totals of each stage.
    """

    gpu_hours: float
    wall_hours: float
    first_result_hours: float | None
    main_results_hours: float | None
    total_flops: float
    dollars: float
    worker_dollars: float
    head_dollars: float
    storage_dollars_per_month: float
    disk_bytes: float
    stages: dict[str, StageEstimate]


def estimate_run(status: StudyStatus, resources: Resources, cluster: ClusterModel) -> RunEstimate:
    """Simulate the pending jobs of `status` on `cluster`, to completion, ignoring `resources.max_dollars`.

    Raises:
        InputError: `cluster` cannot satisfy `resources`.
    """
    study, pending = status.study, status.pending
    resources = resources.model_copy(update={"max_dollars": None})
    simulator = RunSimulator(pending, resources, cluster, study.sweep.train.checkpoint_seconds)
    result = simulator.run()
    stages: dict[str, StageEstimate] = defaultdict(StageEstimate)
    for job in study.jobs:
        stage, pending_fraction = (
            stages[job.stage.name],
            len(pending.get(job, ())) / max(1, len(job.partitions)),
        )
        stage.jobs += 1
        stage.cached += job not in pending
        stage.disk_bytes += pending_fraction * job.cost.disk_bytes
        stage.flops += pending_fraction * job.cost.flops
        if simulator.capacity.get_demand(job).gpus:
            stage.gpu_hours += result.busy_seconds[job] / 3600
        else:
            stage.core_hours += result.busy_seconds[job] / 3600

    main_results = find_main_results(study.jobs)
    main_hours = {job: seconds / 3600 for job, seconds in result.finish_times.items() if job in main_results}
    wall_hours = (result.wall_seconds + (DRIVER_SECONDS if pending else 0.0)) / 3600
    disk_bytes = sum(stage.disk_bytes for stage in stages.values())
    monthly_dollars = disk_bytes / 1e9 * resources.dollars_per_gb_month if cluster.is_store_remote else 0.0
    return RunEstimate(
        gpu_hours=result.gpu_seconds / 3600,
        wall_hours=wall_hours,
        first_result_hours=min(
            (hours for job, hours in main_hours.items() if job.tags.role == "model"), default=None
        ),
        main_results_hours=max(main_hours.values(), default=None),
        total_flops=sum(stage.flops for stage in stages.values()),
        dollars=result.worker_dollars + result.head_dollars + monthly_dollars * wall_hours / HOURS_PER_MONTH,
        worker_dollars=result.worker_dollars,
        head_dollars=result.head_dollars,
        storage_dollars_per_month=monthly_dollars,
        disk_bytes=disk_bytes,
        stages=dict(stages),
    )
