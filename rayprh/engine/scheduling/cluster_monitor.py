"""The scheduler's view of the live cluster: its spend, its shortages and its faulty nodes."""

from collections.abc import Callable

from rayprh.config import Resources
from rayprh.engine.capacity import DDP_RESOURCE, Capacity, Pool
from rayprh.engine.scheduling.protocols import BudgetExceededError, Cluster, Node

NODE_TIMEOUT_SECONDS = 900  # A requested node that has not joined by then counts as unavailable.
_EXCLUSION_SECONDS = 1800
_EXCLUSION_ERROR_COUNT = 2  # Fewer than the default attempts at a work item.


def compute_hourly_price(node: Node, resources: Resources) -> float:
    """Return the dollars per hour of `node`: by its GPUs, else by its CPUs, else as a head node."""
    if node.gpus:
        return node.gpus * resources.dollars_per_gpu_hour
    return node.cpus * resources.dollars_per_cpu_hour if node.cpus else resources.dollars_per_head_hour


class ClusterMonitor:
    """Tracks the live nodes of `cluster`, and passes warnings to `notify`.

    Attributes:
        dollars: The price of all live nodes, integrated since the first `refresh`.
        live_gpus: The GPUs of all live nodes.
        live_ddp_gpus: The GPUs of the live nodes that are reserved for DDP.
    """

    def __init__(
        self, cluster: Cluster, capacity: Capacity, resources: Resources, notify: Callable[[str], None]
    ) -> None:
        self._cluster, self._capacity, self._resources, self._notify = cluster, capacity, resources, notify
        self.dollars = self.live_gpus = self.live_ddp_gpus = self._live_cpus = self._hourly_price = 0.0
        self._nodes: list[Node] = []
        self._refresh_time: float | None = None
        self._shortage_start_time: float | None = None
        self._has_shortage = False
        self._last_error_node_id: str | None = None
        self._consecutive_error_count = 0
        self._exclusion_end_times: dict[Node, float] = {}

    @property
    def gpu_limit(self) -> float:
        """The GPUs to admit work against. In a shortage, one more than are live keeps a request pending."""
        return min(self._capacity.gpus, self.live_gpus + 1) if self._has_shortage else self._capacity.gpus

    def get_live_size(self, pool: Pool) -> float:
        """Return the GPUs or CPUs that the live nodes, other than DDP nodes, have for `pool`."""
        return self.live_gpus - self.live_ddp_gpus if pool == "gpu" else self._live_cpus

    def refresh(self, now: float) -> None:
        """Accrue the spend up to `now`, and read the live nodes.

        Raises:
            BudgetExceededError: The cost has reached `resources.max_dollars`.
        """
        if self._refresh_time is not None:
            self.dollars += self._hourly_price * (now - self._refresh_time) / 3600
        self._refresh_time = now
        if (limit := self._resources.max_dollars) is not None and self.dollars >= limit:
            raise BudgetExceededError(
                f"stopped after spending about ${self.dollars:,.2f}: resources.max_dollars is {limit:g}. "
                "Stored results and checkpoints are kept; the same command resumes with a new budget."
            )
        if (nodes := self._cluster.list_nodes()) != self._nodes:
            self._nodes = nodes
            self._hourly_price = sum(compute_hourly_price(node, self._resources) for node in nodes)
            self.live_gpus = sum(node.gpus for node in nodes)
            self._live_cpus = sum(node.cpus for node in nodes if not (node.gpus and node.pool_resource))
            self.live_ddp_gpus = sum(node.gpus for node in nodes if node.pool_resource == DDP_RESOURCE)
        if any(end_time <= now for end_time in self._exclusion_end_times.values()):
            self._exclusion_end_times = {n: end for n, end in self._exclusion_end_times.items() if end > now}
            self._cluster.exclude_nodes(list(self._exclusion_end_times))

    def describe_launch_error(self) -> str:
        """Return a sentence with the autoscaler's last launch error, or where to find it."""
        if error := self._cluster.get_launch_error():
            return f"The autoscaler's last launch error: {error}"
        return "The autoscaler reports no launch error; see `ray monitor`."

    def record_request(self, now: float, requested_gpus: float) -> None:
        """Declare a shortage once `requested_gpus` has exceeded the live GPUs for `NODE_TIMEOUT_SECONDS`."""
        if requested_gpus <= self.live_gpus:
            self._shortage_start_time, self._has_shortage = None, False
        elif self._shortage_start_time is None:
            self._shortage_start_time = now
        elif not self._has_shortage and now - self._shortage_start_time >= NODE_TIMEOUT_SECONDS:
            self._has_shortage = True
            self._notify(
                f"{self.live_gpus:g} of {requested_gpus:g} requested GPUs are live after "
                f"{NODE_TIMEOUT_SECONDS // 60} minutes; scheduling for those. {self.describe_launch_error()}"
            )

    def record_error(self, now: float, node_id: str) -> None:
        """Exclude a node temporarily if the latest errors all came from it.

        An outage or a faulty plugin fails on every node, which resets the count. At least half of the
        nodes of a pool stay in use.
        """
        if node_id != self._last_error_node_id:
            self._last_error_node_id, self._consecutive_error_count = node_id, 0
        self._consecutive_error_count += 1
        node = next((node for node in self._nodes if node.node_id == node_id), None)
        if (
            not node
            or node in self._exclusion_end_times
            or self._consecutive_error_count < _EXCLUSION_ERROR_COUNT
        ):
            return
        pool = [
            other
            for other in self._nodes
            if other.cpus and (other.pool_resource, bool(other.gpus)) == (node.pool_resource, bool(node.gpus))
        ]
        if 2 * (1 + sum(other in self._exclusion_end_times for other in pool)) <= len(pool):
            self._exclusion_end_times[node] = now + _EXCLUSION_SECONDS
            self._cluster.exclude_nodes(list(self._exclusion_end_times))
            self._notify(
                f"excluding node {node_id} for {_EXCLUSION_SECONDS // 60} minutes: "
                f"the last {self._consecutive_error_count} errors were raised on it"
            )
