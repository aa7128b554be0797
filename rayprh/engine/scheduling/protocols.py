"""The interfaces between the scheduler and its runners, its observer and the cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rayprh.engine.capacity import Demand
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.errors import RayprhError
from rayprh.stages.job import Job

type ReportResult = Callable[[WorkItem, Failure | None], None]


class BudgetExceededError(RayprhError):
    """The run's spend reached `resources.max_dollars`. Submissions may still be running."""


@dataclass(frozen=True, eq=False)
class Submission:
    """Work items that one runner executes together.

    Attributes:
        items: The work items, in priority order.
        demand: The resources of each worker.
        worker_count: The number of workers.
        is_ddp: Whether the workers are the DDP ranks of a single item, which must share a node.
            Otherwise they are independent and divide the items among them.
    """

    items: list[WorkItem]
    demand: Demand
    worker_count: int
    is_ddp: bool = False


class Runner(Protocol):
    """Executes submissions on one Ray primitive or library. Methods are called in the scheduler's thread."""

    def prepare(self, submission: Submission) -> Callable[[ReportResult], None]:
        """Return a function that runs `submission` in its own thread and reports each item's result.

        An item that is unreported when the function returns or raises counts as lost.
        """

    def release(self, submission: Submission) -> None:
        """Handle the end of `submission`, whose resources now count as free."""

    def release_idle(self) -> None:
        """Free the workers that the submissions just prepared did not reuse."""


class RunState(NamedTuple):
    """A snapshot of a run. `dollars` is the spend so far at the prices in `resources`."""

    running_jobs: list[Job]
    live_gpus: float
    requested_gpus: float
    dollars: float


class Observer(Protocol):
    """Receives the events of a run, in the scheduler's thread."""

    def on_progress(self, job: Job, fraction: float) -> None:
        """Record that `fraction` of the job's pending partitions is stored; 1.0 follows its manifest."""

    def on_failure(self, job: Job, failure: Failure, is_final: bool) -> None:
        """Record a failed work item. It is retried unless `is_final`."""

    def on_tick(self, state: RunState) -> None:
        """Refresh the display. Called at least once a second."""

    def on_warning(self, text: str) -> None:
        """Show a warning about the cluster or the run's throughput."""

    def get_fraction_done(self, job: Job) -> float:
        """Return the completed fraction of a running job, including progress within a work item."""


class Node(NamedTuple):
    """A live node. `pool_resource` is the custom resource that names its pool, if it declares one."""

    node_id: str
    cpus: float
    gpus: float
    pool_resource: str | None = None


class Cluster(Protocol):
    """The live state of a cluster."""

    def list_nodes(self) -> list[Node]:
        """Return the live nodes."""

    def request_ddp_nodes(self, node_count: int) -> None:
        """Ask the autoscaler to keep `node_count` DDP nodes, replacing the previous request."""

    def exclude_nodes(self, nodes: list[Node]) -> None:
        """Exclude `nodes` from placement, replacing the previous list."""

    def get_launch_error(self) -> str | None:
        """Return the autoscaler's most recent launch error, if any."""
