"""The nodes of a Ray cluster: those that are live, and those that its autoscaler may start."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import psutil
import yaml

from rayprh.config import Resources
from rayprh.engine.capacity import DDP_RESOURCE, POOL_RESOURCES, Demand, NodeGroup
from rayprh.engine.scheduling.protocols import Node
from rayprh.errors import InputError

_CONFIG_FLAG = "--autoscaling-config="
_DEFAULT_MAX_WORKERS = 2  # Ray's default.
_NODE_POLL_SECONDS = 2.0


def _create_group(node_count: int, resources: Mapping[str, float]) -> NodeGroup:
    pool_resource = next((name for name in POOL_RESOURCES if resources.get(name)), None)
    return NodeGroup(node_count, resources.get("CPU", 0), resources.get("GPU", 0), pool_resource)


def parse_node_groups(config: Mapping[str, Any]) -> list[NodeGroup]:
    """Return the head node and the worker groups of a cluster file, at their maximum size.

    A node type with a lower `priority` than another of its pool is a fallback and adds no capacity.
    If the cluster's `max_workers` is the tighter limit, GPU nodes count first.

    Raises:
        InputError: The file does not define its node types.
    """
    node_types = config.get("available_node_types")
    if not isinstance(node_types, dict) or config.get("head_node_type") not in node_types:
        raise InputError("a cluster file must have `available_node_types`, including its `head_node_type`")
    node_types = dict(node_types)
    groups = [_create_group(1, node_types.pop(config["head_node_type"]).get("resources", {}))]
    remaining_count = config.get("max_workers", _DEFAULT_MAX_WORKERS)
    workers = [
        (
            _create_group(node_type.get("max_workers", remaining_count), node_type.get("resources", {})),
            node_type.get("priority", 0),
        )
        for node_type in node_types.values()
    ]
    for group, priority in sorted(workers, key=lambda worker: not worker[0].gpus):
        pool = group.pool_resource
        if pool and any(other.pool_resource == pool and rank > priority for other, rank in workers):
            continue
        groups.append(group._replace(nodes=min(remaining_count, group.nodes)))
        remaining_count -= 0 if pool == DDP_RESOURCE else groups[-1].nodes
    return groups


def _read_autoscaler_config() -> dict[str, Any] | None:
    """Return the cluster file of this cluster's autoscaler, if that process runs on this machine."""
    from rayprh.engine.ray_internals import get_log_directory

    logs_flag = f"--logs-dir={get_log_directory()}"
    for process in psutil.process_iter(["cmdline", "cwd"]):
        arguments = process.info["cmdline"] or []
        for argument in arguments if logs_flag in arguments else []:
            if argument.startswith(_CONFIG_FLAG):
                path = Path(argument.removeprefix(_CONFIG_FLAG)).expanduser()
                return yaml.safe_load(Path(process.info["cwd"] or "", path).read_bytes())
    return None


def get_node_groups(resources: Resources, is_embedded: bool) -> list[NodeGroup]:
    """Return the connected cluster at its maximum size: its live nodes, or its autoscaler's limits."""
    import ray

    candidates = [[_create_group(1, node["Resources"]) for node in ray.nodes() if node["Alive"]]]
    if not is_embedded:
        if config := _read_autoscaler_config():
            candidates.append(parse_node_groups(config))
        elif "KUBERNETES_SERVICE_HOST" in os.environ and resources.cpus:
            # KubeRay does not expose its limits, so those of the sweep replace them.
            return [NodeGroup(resources.cpus, 1, 0), NodeGroup(resources.gpus or 0, 1, 1)]
    return max(candidates, key=lambda groups: sum(group.nodes * group.cpus for group in groups))


class RayCluster:
    """The `Cluster` protocol for the connected Ray cluster. Leaving the context cancels its requests.

    Requests and exclusions are placement groups. `request_resources` is unsuitable: it holds one request
    per cluster, which Ray Data overwrites.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._poll_time = -_NODE_POLL_SECONDS
        self._ddp_requests: list[Any] = []
        self._exclusions: dict[Node, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.request_ddp_nodes(0)
        self.exclude_nodes([])

    def list_nodes(self) -> list[Node]:
        """Return the live nodes, as of at most `_NODE_POLL_SECONDS` ago."""
        import ray

        if time.monotonic() - self._poll_time >= _NODE_POLL_SECONDS:
            self._poll_time = time.monotonic()
            live_nodes = (node for node in ray.nodes() if node["Alive"])
            self._nodes = [
                Node(node["NodeID"], *_create_group(1, node["Resources"])[1:]) for node in live_nodes
            ]
        return self._nodes

    def request_ddp_nodes(self, node_count: int) -> None:
        """Hold `DDP_RESOURCE`, of which each DDP node has one unit, on `node_count` nodes."""
        from ray.util import placement_group, placement_group_table, remove_placement_group

        while len(self._ddp_requests) < node_count:
            self._ddp_requests.append(placement_group([{DDP_RESOURCE: 1}]))
        if len(self._ddp_requests) > node_count:  # Cancel pending requests before those that hold a node.
            self._ddp_requests.sort(key=lambda group: placement_group_table(group)["state"] != "CREATED")
        while len(self._ddp_requests) > node_count:
            remove_placement_group(self._ddp_requests.pop())

    def exclude_nodes(self, nodes: list[Node]) -> None:
        """Reserve every CPU and GPU of each of `nodes`, once they are free."""
        from ray.util import placement_group, remove_placement_group

        for node in self._exclusions.keys() - nodes:
            remove_placement_group(self._exclusions.pop(node))
        for node in nodes - self._exclusions.keys():
            bundle = Demand(node.cpus, node.gpus, threads=1).bundle
            self._exclusions[node] = placement_group(
                [bundle], bundle_label_selector=[{"ray.io/node-id": node.node_id}]
            )

    def get_launch_error(self) -> str | None:
        """Return the autoscaler's most recent launch error; None if it has none or cannot be queried."""
        import ray
        from ray.autoscaler.v2.sdk import get_cluster_status

        try:
            launches = get_cluster_status(ray.get_runtime_context().gcs_address).failed_launches
        except Exception:  # A diagnostic must not end the run.
            return None
        launch = max(launches, key=lambda launch: launch.failed_ts_s or 0, default=None)
        return f"{launch.ray_node_type_name}: {launch.details}" if launch else None
