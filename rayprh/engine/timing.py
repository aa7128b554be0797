"""The estimated duration of work, from compute, S3, disk and all-reduce rates."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rayprh.config import Resources
from rayprh.engine.capacity import Demand
from rayprh.stages.job import Job
from rayprh.study.cost_model import Rates, estimate_seconds

_HASH_BYTES_PER_SECOND = 1e9  # SHA-256 on one core.
_REQUESTS_PER_PARTITION = 4  # An existence check, an input, a file and its commit record.
_ENCODE_STREAM_COUNT = 8  # One shard per core of a one-GPU node.
# From the placement of a worker until its first item: process startup, imports and library initialization.
_WORKER_STARTUP_SECONDS = {"data": 6.0, "tune": 6.0}
# CPU workers of a local run fork from a preloaded process. These times replace `Stage.startup_seconds`.
_FORKED_WORKER_STARTUP_SECONDS = {"data": 0.5, "tune": 1.0}
_FORKED_JOB_STARTUP_SECONDS = {"task": 0.05, "actor": 0.7, "data": 0.1, "train": 0.5, "tune": 0.3}
_ENCODER_LOAD_SECONDS = 2.0
_ENCODER_DOWNLOAD_SECONDS = 50.0  # The largest built-in encoder, 4.5 GB, at 90 MB/s.


def _count_write_streams(job: Job) -> int:
    return _ENCODE_STREAM_COUNT if job.stage.name == "encode" else 1


class Loader(NamedTuple):
    """How a training process downloads features. The defaults describe rayprh's loader.

    Attributes:
        stream_count: Concurrent downloads.
        hash_count: Times that each downloaded byte is hashed.
        shares_downloads: Whether the DDP workers of a node download each shard once between them.
    """

    stream_count: int = 16
    hash_count: int = 1
    shares_downloads: bool = True


@dataclass(frozen=True)
class TimingModel:
    """Durations at the rates of `resources.rates`. Data movement counts only if `is_store_remote`."""

    resources: Resources
    is_store_remote: bool
    loader: Loader = field(default_factory=Loader)

    def estimate_startup_seconds(self, runner: str, job: Job, demand: Demand) -> float:
        """Return the time from the placement of a worker of `runner` until it starts on `job`."""
        if self._is_forked(demand):
            return _FORKED_WORKER_STARTUP_SECONDS.get(runner, 0.0)
        downloads_encoder = self.is_store_remote and job.stage.name == "encode"
        return _WORKER_STARTUP_SECONDS.get(runner, 0.0) + downloads_encoder * _ENCODER_DOWNLOAD_SECONDS

    def estimate_job_seconds(self, job: Job, demand: Demand, replica_count: int) -> float:
        """Return the time for all partitions of `job` on one worker, or on `replica_count` DDP workers.

        Compute, data movement and all-reduce overlap, so the duration is the maximum of the three.
        """
        cost, rates = job.cost, Rates.from_resources(self.resources)
        serial_seconds = estimate_seconds(job, rates, demand.gpus > 0, demand.threads)
        speedup = replica_count * self.resources.rates.ddp_efficiency if replica_count > 1 else 1
        # Every DDP worker dispatches every step, concurrently with its GPU's execution of earlier steps.
        durations = [(serial_seconds - job.stage.startup_seconds) / speedup, cost.dispatch_seconds]
        if replica_count > 1:  # In a ring all-reduce each of n workers sends 2 (n - 1) / n of the gradient.
            sent_bytes = 2 * (replica_count - 1) / replica_count * cost.gradient_bytes
            durations.append(sent_bytes / (self.resources.rates.all_reduce_gb_per_second * 1e9))
        if self._is_forked(demand):
            load_seconds = _ENCODER_LOAD_SECONDS if job.stage.name == "encode" else 0.0
            return _FORKED_JOB_STARTUP_SECONDS[job.stage.runner] + load_seconds + max(durations)
        if not self.is_store_remote:
            return job.stage.startup_seconds + max(durations)
        gpu_count = replica_count * (demand.gpus or 1)
        durations.append(self._estimate_read_seconds(job, replica_count, gpu_count))
        durations.append(self._estimate_write_seconds(job, gpu_count))
        request_count = _REQUESTS_PER_PARTITION * len(job.partitions) / _count_write_streams(job)
        return (
            job.stage.startup_seconds
            + max(durations)
            + request_count * self.resources.rates.s3_latency_seconds
        )

    def _is_forked(self, demand: Demand) -> bool:
        return not (self.is_store_remote or demand.gpus)

    def _get_network_rate(self, gpu_count: float) -> float:
        return gpu_count * self.resources.rates.network_gbit_per_second * 1e9 / 8

    def _estimate_write_seconds(self, job: Job, gpu_count: float) -> float:
        s3_rate = _count_write_streams(job) * self.resources.rates.s3_stream_mb_per_second * 1e6
        return job.cost.disk_bytes / min(s3_rate, self._get_network_rate(gpu_count))

    def _estimate_read_seconds(self, job: Job, replica_count: int, gpu_count: float) -> float:
        features, rates, loader = job.inputs.get("features"), self.resources.rates, self.loader
        if not (features and features.cost.disk_bytes and job.cost.epochs):
            return 0.0
        feature_bytes = features.cost.disk_bytes
        if not loader.shares_downloads:
            gpu_count /= replica_count
        disk_rate = gpu_count * rates.disk_mb_per_second * 1e6
        # A stream requests the commit record and the file, then hashes the file and writes it to the cache.
        stream_seconds = 2 * len(features.partitions) * rates.s3_latency_seconds + feature_bytes * (
            1 / (rates.s3_stream_mb_per_second * 1e6)
            + loader.hash_count / _HASH_BYTES_PER_SECOND
            + 1 / disk_rate
        )
        download_seconds = max(
            stream_seconds / loader.stream_count,
            feature_bytes / min(disk_rate, self._get_network_rate(gpu_count)),
        )
        # Shards are read in a random order, so an LRU cache smaller than the features almost never hits.
        if feature_bytes > self.resources.cache_gb * 1e9:
            return job.cost.epochs * download_seconds
        return download_seconds + (job.cost.epochs - 1) * feature_bytes / disk_rate
