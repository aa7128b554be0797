"""The outcome of a simulated run."""

from collections import defaultdict
from dataclasses import dataclass, field

from rayprh.engine.work_items import Failure
from rayprh.stages.job import Job


@dataclass
class SimulationResult:
    """The outcome of a simulated run. Times are in seconds from its start.

    Attributes:
        wall_seconds: The duration of the run.
        gpu_seconds: Billed GPU time, including node startup and idle time.
        worker_dollars: The price of the worker nodes.
        head_dollars: The price of the head node.
        peak_gpus: The maximum number of concurrently billed GPUs.
        interruption_count: The number of interrupted nodes.
        start_times: When each job's first work item started.
        finish_times: When each job that succeeded finished.
        busy_seconds: For each job, its time multiplied by the GPUs it held, or by the cores if it held none.
        replica_counts: The maximum number of DDP workers of each job.
        failures: The final failure of each failed job.
        notices: The scheduler's warnings.
    """

    wall_seconds: float = 0.0
    gpu_seconds: float = 0.0
    worker_dollars: float = 0.0
    head_dollars: float = 0.0
    peak_gpus: float = 0.0
    interruption_count: int = 0
    start_times: dict[Job, float] = field(default_factory=dict)
    finish_times: dict[Job, float] = field(default_factory=dict)
    busy_seconds: dict[Job, float] = field(default_factory=lambda: defaultdict(float))
    replica_counts: dict[Job, int] = field(default_factory=dict)
    failures: dict[Job, Failure] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
