"""Compute resource, retry and price settings. No cache key includes them."""

from typing import Annotated

from pydantic import Field

from rayprh.config.base import Spec


class AssumedRates(Spec):
    """The hardware rates that prioritize jobs and that `rayprh estimate` simulates."""

    gpu_tflops: float = Field(40, ge=0.01, description="sustained TFLOP/s of a GPU in these models")
    core_gflops: float | None = Field(
        None, ge=0.01, description="sustained GFLOP/s of a core; default: measured"
    )
    s3_stream_mb_per_second: float = Field(90, ge=0.01, description="bandwidth of one S3 connection")
    s3_latency_seconds: float = Field(0.015, ge=0, description="latency of one S3 request")
    network_gbit_per_second: float = Field(5, ge=0.01, description="network bandwidth of a node, per GPU")
    disk_mb_per_second: float = Field(250, ge=0.01, description="bandwidth of a node's cache disk, per GPU")
    all_reduce_gb_per_second: float = Field(10, ge=0.01, description="bandwidth between the GPUs of a node")
    ddp_efficiency: float = Field(1, ge=0.01, le=1, description="compute rate of a GPU under DDP, relative")
    node_startup_seconds: float = Field(
        300, ge=0, le=86400, description="from a node's launch until it joins"
    )
    interruptions_per_node_day: float = Field(0.2, ge=0, le=24, description="spot interruptions")


class Resources(Spec):
    """Limits, parallelism, retries and prices."""

    cpus: int | None = Field(None, ge=1, description="cores to use; default: the cluster's maximum")
    gpus: int | None = Field(None, ge=0, description="GPUs to use; default: the cluster's maximum")
    threads: int | None = Field(None, ge=1, description="threads of each worker that runs a model")
    planning_actors: int | None = Field(None, ge=1, description="maximum number of planning actors")
    trainings: int = Field(
        16, ge=1, description="maximum concurrent trainings; each has a controller on the head"
    )
    ddp: dict[str, Annotated[int, Field(ge=1, le=64)]] = Field(
        {}, description="DDP workers per training, by environment; at most those that fit on one node"
    )
    auto_ddp: bool = Field(True, description="assign all GPUs of a node to the longest training jobs")
    compile: bool = Field(True, description="on a GPU: CUDA graphs, and torch.compile for large models")
    feature_disk_gb: float | None = Field(
        None, ge=0, description="size of stored features; default: 50, or unlimited in a remote store"
    )
    cache_gb: float = Field(100, gt=0, description="size of each node's cache of files from a remote store")
    retries: int = Field(2, ge=0, le=100, description="retries of a work item that raises")
    retry_delay_seconds: float | None = Field(
        None, ge=0, description="before the first retry, then doubled; default: 1, or 60 with a remote store"
    )
    call_timeout_seconds: float = Field(
        600, gt=0, description="timeout of one call into an environment or plugin; its job then fails"
    )
    max_dollars: float | None = Field(None, gt=0, description="node cost at which a run is stopped")
    dollars_per_gpu_hour: float = Field(0.7, ge=0, description="price of a GPU node, per GPU")
    dollars_per_cpu_hour: float = Field(0.02, ge=0, description="price of a node without GPUs, per core")
    dollars_per_head_hour: float = Field(0.3, ge=0, description="price of a head node that runs no jobs")
    dollars_per_gb_month: float = Field(0.023, ge=0, description="price of remote storage")
    rates: AssumedRates = AssumedRates()
