"""A model of Ray's placement and autoscaler: node startup, idle timeouts, shortages and billing."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rayprh.config import Resources
from rayprh.engine.capacity import CPU_RESOURCE, DDP_RESOURCE, GPU_RESOURCE, Demand, NodeGroup
from rayprh.engine.cluster.nodes import parse_node_groups
from rayprh.engine.scheduling.cluster_monitor import compute_hourly_price
from rayprh.engine.scheduling.protocols import Node

REFERENCE_GPU_COUNT = 16
_DEFAULT_IDLE_MINUTES = 5  # Ray's default.


@dataclass(frozen=True)
class ClusterModel:
    """The cluster to simulate.

    Attributes:
        groups: Its node groups at their maximum size. A group without CPUs is the head node.
        is_autoscaled: Whether worker nodes start on demand and can be interrupted.
        is_store_remote: Whether the store is on S3.
        idle_timeout_seconds: The time after which an idle node is terminated.
        available_node_counts: By pool resource, the most nodes that the cloud supplies. The scheduler
            does not know these limits.
    """

    groups: Sequence[NodeGroup]
    is_autoscaled: bool = True
    is_store_remote: bool = True
    idle_timeout_seconds: float = 120.0
    available_node_counts: Mapping[str | None, int] = field(default_factory=dict)


def create_reference_cluster(gpu_count: int | None = None) -> ClusterModel:
    """Return the cluster of the project's cluster.yaml, scaled to `gpu_count` GPUs if that is given."""
    gpu_count = gpu_count or REFERENCE_GPU_COUNT
    return ClusterModel(
        [
            NodeGroup(1, 0, 0),
            NodeGroup(gpu_count, 8, 1, GPU_RESOURCE),
            NodeGroup(gpu_count // 4, 48, 4, DDP_RESOURCE),
            NodeGroup(4, 16, 0, CPU_RESOURCE),
        ]
    )


def parse_cluster_model(config: Mapping[str, Any]) -> ClusterModel:
    """Return the cluster that the contents of a cluster file describe, with a remote store."""
    idle_minutes = config.get("idle_timeout_minutes", _DEFAULT_IDLE_MINUTES)
    return ClusterModel(parse_node_groups(config), idle_timeout_seconds=60 * idle_minutes)


def create_local_cluster(core_count: int, gpu_count: int = 0) -> ClusterModel:
    """Return one machine with a local store."""
    return ClusterModel([NodeGroup(1, core_count, gpu_count)], is_autoscaled=False, is_store_remote=False)


@dataclass(eq=False)
class VirtualNode:
    """A node that is starting or live. `idle_since` is meaningful while `worker_count` is zero."""

    node: Node
    group_index: int
    launch_time: float
    ready_time: float
    free_cpus: float
    free_gpus: float
    idle_since: float
    worker_count: int = 0


def _is_compatible(node: Node | NodeGroup, demand: Demand) -> bool:
    return (
        demand.node_resource in (None, node.pool_resource)
        and node.cpus >= demand.cpus
        and node.gpus >= demand.gpus
    )


class VirtualCluster:
    """Implements the `Cluster` protocol for `model`. A node is billed from its launch to its termination.

    Attributes:
        live_nodes: The nodes that have joined.
        gpu_seconds: The billed GPU time of terminated nodes.
        worker_dollars: The price of terminated worker nodes.
        head_dollars: The price of the head node, once it is terminated.
        peak_gpus: The maximum number of concurrently billed GPUs.
    """

    def __init__(self, model: ClusterModel, resources: Resources) -> None:
        self._model, self._resources = model, resources
        self.live_nodes: list[VirtualNode] = []
        self.gpu_seconds = self.worker_dollars = self.head_dollars = self.peak_gpus = 0.0
        self._starting_nodes: list[VirtualNode] = []
        self._node_list: list[Node] = []
        self._excluded_nodes: list[Node] = []
        self._ddp_node_count = 0
        self._launch_error: str | None = None
        self._node_numbers = itertools.count()
        for index, group in enumerate(model.groups):
            if not (model.is_autoscaled and group.cpus):
                for _ in range(group.nodes):
                    self._launch_node(index, 0.0, 0.0)
        self.update_nodes(0.0, [])

    def list_nodes(self) -> list[Node]:
        """Return the live nodes."""
        return self._node_list

    def request_ddp_nodes(self, node_count: int) -> None:
        """Keep `node_count` DDP nodes from the next `update_nodes` on."""
        self._ddp_node_count = node_count

    def exclude_nodes(self, nodes: list[Node]) -> None:
        """Exclude `nodes` from the placement of new workers."""
        self._excluded_nodes = nodes

    def get_launch_error(self) -> str | None:
        """Return the last launch error of the simulated cloud."""
        return self._launch_error

    def get_next_join_time(self) -> float:
        """Return the time at which the next starting node is ready; infinity if none is starting."""
        return min((node.ready_time for node in self._starting_nodes), default=math.inf)

    def place_worker(self, demand: Demand) -> VirtualNode | None:
        """Reserve `demand` on the first live node that has it free, and return that node."""
        for node in self.live_nodes:
            is_free = node.free_cpus >= demand.cpus and node.free_gpus >= demand.gpus
            if (
                is_free
                and demand.node_resource in (None, node.node.pool_resource)
                and node.node not in self._excluded_nodes
            ):
                node.free_cpus -= demand.cpus
                node.free_gpus -= demand.gpus
                node.worker_count += 1
                return node
        return None

    def release_worker(self, node: VirtualNode, demand: Demand, now: float) -> None:
        """Undo `place_worker`."""
        node.free_cpus += demand.cpus
        node.free_gpus += demand.gpus
        node.worker_count -= 1
        node.idle_since = now

    def terminate_node(self, node: VirtualNode, now: float) -> None:
        """Remove `node`, and accumulate its cost."""
        (self.live_nodes if node in self.live_nodes else self._starting_nodes).remove(node)
        self._node_list = [other.node for other in self.live_nodes]
        seconds = now - node.launch_time
        dollars = compute_hourly_price(node.node, self._resources) * seconds / 3600
        self.gpu_seconds += node.node.gpus * seconds
        self.worker_dollars += dollars if node.node.cpus else 0.0
        self.head_dollars += 0.0 if node.node.cpus else dollars

    def shut_down(self, now: float) -> None:
        """Terminate every node. Autoscaled workers are billed until their idle timeout."""
        timeout_seconds = self._model.idle_timeout_seconds if self._model.is_autoscaled else 0.0
        for node in [*self.live_nodes, *self._starting_nodes]:
            self.terminate_node(node, now + timeout_seconds)

    def update_nodes(self, now: float, pending_demands: Sequence[Demand]) -> None:
        """Run one autoscaler step for `pending_demands`, the workers that could not be placed."""
        if self._model.is_autoscaled:
            self._scale_up(now, pending_demands)
            self._scale_down(now)
        if joined_nodes := [node for node in self._starting_nodes if node.ready_time <= now]:
            self._starting_nodes = [node for node in self._starting_nodes if node.ready_time > now]
            self.live_nodes += joined_nodes
            self._node_list = [node.node for node in self.live_nodes]

    def _launch_node(self, group_index: int, now: float, startup_seconds: float) -> None:
        _, cpus, gpus, pool_resource = self._model.groups[group_index]
        node, ready_time = (
            Node(f"node-{next(self._node_numbers)}", cpus, gpus, pool_resource),
            now + startup_seconds,
        )
        self._starting_nodes.append(VirtualNode(node, group_index, now, ready_time, cpus, gpus, ready_time))
        self.peak_gpus = max(self.peak_gpus, sum(n.node.gpus for n in self.live_nodes + self._starting_nodes))

    def _scale_up(self, now: float, demands: Sequence[Demand]) -> None:
        # CPU work gets CPU-only nodes where there are any.
        for index, group in sorted(enumerate(self._model.groups), key=lambda entry: entry[1].gpus):
            if not group.cpus or not (demands or group.pool_resource == DDP_RESOURCE):
                continue
            starting_count = sum(node.group_index == index for node in self._starting_nodes)
            node_count = starting_count + sum(node.group_index == index for node in self.live_nodes)
            matches = [demand for demand in demands if _is_compatible(group, demand)]
            demands = [demand for demand in demands if not _is_compatible(group, demand)]
            required_count = sum(d.gpus / group.gpus if d.gpus else d.cpus / group.cpus for d in matches)
            launch_count = math.ceil(required_count) - starting_count
            if group.pool_resource == DDP_RESOURCE:
                launch_count = max(launch_count, self._ddp_node_count - node_count)
            launch_count = min(launch_count, group.nodes - node_count)
            available_count = (
                self._model.available_node_counts.get(group.pool_resource, group.nodes) - node_count
            )
            if launch_count > available_count:
                self._launch_error = f"InsufficientInstanceCapacity for {group.pool_resource}"
            for _ in range(min(launch_count, available_count)):
                self._launch_node(index, now, self._resources.rates.node_startup_seconds)

    def _scale_down(self, now: float) -> None:
        ddp_nodes = [node for node in self.live_nodes if node.node.pool_resource == DDP_RESOURCE]
        held_nodes = sorted(ddp_nodes, key=lambda node: -node.worker_count)[: self._ddp_node_count]
        for node in list(self.live_nodes):
            if (
                node.worker_count
                or not node.node.cpus
                or node in held_nodes
                or node.node in self._excluded_nodes
            ):
                node.idle_since = now
            elif now - node.idle_since >= self._model.idle_timeout_seconds:
                self.terminate_node(node, now)
