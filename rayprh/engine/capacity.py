"""The maximum size of a cluster, and the resources that each job requests from it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rayprh.config import Resources
from rayprh.errors import InputError
from rayprh.stages.job import Job

type Pool = Literal["cpu", "gpu"]

# Custom Ray resources that reserve a node type for one kind of work; cluster.yaml declares them.
# Without them, a one-GPU job could occupy a DDP node for hours, and CPU work would keep GPU nodes alive.
CPU_RESOURCE, GPU_RESOURCE, DDP_RESOURCE = POOL_RESOURCES = "rayprh_cpu", "rayprh_gpu", "rayprh_ddp"
_GPU_DEVICE_FILES = "/dev/nvidiactl", "/dev/dxg"  # Linux and WSL.


class NodeGroup(NamedTuple):
    """Up to `nodes` identical nodes. `pool_resource` is the one of `POOL_RESOURCES` that they declare."""

    nodes: int
    cpus: float
    gpus: float
    pool_resource: str | None = None


class Demand(NamedTuple):
    """The resources of one worker. `node_resource` is a custom resource that selects its nodes."""

    cpus: float
    gpus: float
    threads: int
    node_resource: str | None = None

    @property
    def pool(self) -> Pool:
        """The pool from which the worker's resources are allocated."""
        return "gpu" if self.gpus else "cpu"

    @property
    def amount(self) -> float:
        """The GPUs or CPUs that the worker reserves from its pool."""
        return self.gpus or self.cpus

    @property
    def _custom_resources(self) -> dict[str, float]:
        return {self.node_resource: self.amount} if self.node_resource else {}

    @property
    def bundle(self) -> dict[str, float]:
        """The request as a placement group bundle, for Ray Train and Tune."""
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {}) | self._custom_resources

    @property
    def remote_options(self) -> dict[str, Any]:
        """The request as options of a task, an actor or a Ray Data operator."""
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "resources": self._custom_resources}


@dataclass(frozen=True)
class Capacity:
    """The upper limits on a run's concurrent resource usage.

    Attributes:
        cpus: Cores for jobs that require no GPU.
        gpus: GPUs.
        threads: Threads of each worker that runs a model.
        node_cpus: The cores of the largest node.
        node_gpus: The GPUs of the largest node.
        pool_resources: The members of `POOL_RESOURCES` that some node type declares.
    """

    cpus: int
    gpus: int
    threads: int
    node_cpus: int = 1
    node_gpus: int = 1
    pool_resources: frozenset[str] = frozenset()

    @classmethod
    def from_node_groups(cls, groups: Sequence[NodeGroup], resources: Resources) -> "Capacity":
        """Return the capacity of `groups` within the limits of `resources`.

        Raises:
            InputError: No node has a CPU, or `resources` requests more than any node can have.
        """
        groups = [group for group in groups if group.nodes and group.cpus]
        if not groups:
            raise InputError("this cluster has no node with a CPU for work, and cannot start one")
        # DDP nodes substitute for other GPU nodes, so they do not increase the GPU limit.
        gpus = int(sum(group.nodes * group.gpus for group in groups if group.pool_resource != DDP_RESOURCE))
        if resources.gpus is not None:
            if resources.gpus and not gpus:
                raise InputError(f"resources.gpus is {resources.gpus}, but this cluster can have no GPU")
            gpus = min(gpus, resources.gpus)
        # Requesting more than the CPU-only nodes have would make the autoscaler start GPU nodes.
        cpu_groups = [group for group in groups if not group.gpus]
        cpus = sum(group.nodes * group.cpus for group in cpu_groups or groups) - (0 if cpu_groups else gpus)
        cpus = min(max(1, int(cpus)), resources.cpus or int(cpus) + 1)
        node_cpus = int(min(cpus, max(group.cpus for group in cpu_groups or groups)))
        if not gpus and (resources.threads or 1) > node_cpus:
            raise InputError(
                f"resources.threads is {resources.threads}, but a worker can have {node_cpus} cores"
            )
        threads = resources.threads or (2 if gpus else max(1, min(4, node_cpus // 4)))
        pool_resources = frozenset(group.pool_resource for group in groups if group.pool_resource)
        return cls(cpus, gpus, threads, node_cpus, int(max(group.gpus for group in groups)), pool_resources)

    @property
    def has_ddp_pool(self) -> bool:
        """Whether DDP runs on dedicated nodes, which must be requested before work is submitted to them."""
        return self.gpus > 0 and DDP_RESOURCE in self.pool_resources

    @property
    def max_replicas(self) -> int:
        """The maximum DDP workers per node. The global batch is the same with any number."""
        return max(1, min(self.gpus, self.node_gpus) if self.gpus else self.node_cpus // self.threads)

    def get_pool_size(self, pool: Pool) -> int:
        """Return the number of GPUs or CPUs in `pool`."""
        return self.gpus if pool == "gpu" else self.cpus

    def get_demand(self, job: Job, replica_count: int = 1) -> Demand:
        """Return the resources of each worker when `job` runs with `replica_count` DDP workers."""
        if not (job.cost.gpu_fraction and self.gpus):
            threads = self.threads if job.cost.gpu_fraction else 1
            return Demand(threads, 0, threads, CPU_RESOURCE if CPU_RESOURCE in self.pool_resources else None)
        if replica_count > 1:  # NCCL requires a whole GPU per worker.
            return Demand(1.0, 1.0, self.threads)
        fraction = job.cost.gpu_fraction
        return Demand(
            fraction, fraction, self.threads, GPU_RESOURCE if GPU_RESOURCE in self.pool_resources else None
        )


def count_local_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_local_gpus() -> int:
    """Return the number of usable CUDA devices on this machine. Imports torch if there is a driver."""
    if not any(Path(device).exists() for device in _GPU_DEVICE_FILES):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_local_gpu() -> bool:
    """Return whether this machine has a usable CUDA device."""
    return count_local_gpus() > 0
