"""The records that describe work: a `Stage` is a kind of computation, and a `Job` is one instance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rayprh.config.base import Spec
from rayprh.store.cache_keys import compute_cache_key, serialize_spec

type RunnerKind = Literal["task", "actor", "data", "train", "tune"]


@dataclass(frozen=True)
class Stage:
    """The properties of one kind of job. Each stage module defines one, as `STAGE`.

    A stage module must import without torch: building a study imports all of them.

    Attributes:
        name: The stage's directory in the store.
        version: Part of every cache key. Increment it when the output changes for equal settings.
        run: `run(job, partitions, context)` computes and stores `partitions`. None for imported artifacts.
        runner: The Ray primitive or library that executes the stage.
        partitions_per_item: Partitions in one work item on a CPU; None puts a whole job in one item.
        gpu_partitions_per_item: The same on a GPU, if it differs.
        startup_seconds: Estimated fixed cost of one job.
        input_file: The role in `Job.inputs` and the file name of the shard that Ray Data reads
            for each partition.
        load_state: `load_state(job, context)` returns what an actor loads once per job, and then
            passes as `StageContext.job_state`.
    """

    name: str
    version: int | None = None
    run: Callable[["Job", list[str], Any], None] | None = None
    runner: RunnerKind = "task"
    partitions_per_item: int | None = 1
    gpu_partitions_per_item: int | None = None
    startup_seconds: float = 0.3
    input_file: tuple[str, str] | None = None
    load_state: Callable[["Job", Any], Any] | None = None

    @property
    def is_imported(self) -> bool:
        """Whether `rayprh import` writes the artifact, so that no job can compute it."""
        return self.run is None


IMPORTED_DATASET, IMPORTED_CHECKPOINT = Stage("dataset"), Stage("checkpoint")


class JobTags(NamedTuple):
    """A job's identifying fields. Code selects jobs by them; labels are for display only."""

    env: str
    model: str | None = None
    seed: int | None = None
    role: str | None = None  # Of a planning job: "model", "alpha0", "stitch" or "baseline".
    is_replicate: bool = False  # Of a planning job: whether `seed` is not the sweep's first.


class PartitionTags(NamedTuple):
    """The index and inputs of a partition. Partition names are storage paths, and are never parsed."""

    number: int | None = None  # The epoch, the task index, or the index of the first query.
    inputs: tuple[str, ...] = ()  # The partitions of the job's inputs that it reads.


class CostEstimate(NamedTuple):
    """The expected cost of a whole job. Used for priority and price estimates; it never affects a result."""

    flops: float = 0.0  # In models.
    seconds: float = 0.0  # Of one core, outside models.
    disk_bytes: float = 0.0
    gpu_fraction: float = 0.0  # Of one GPU per worker, if the cluster has GPUs.
    replicas: int = 1  # DDP workers requested by `resources.ddp`.
    epochs: int = 0  # Passes over the features in `inputs["features"]`.
    dispatch_seconds: float = 0.0  # The component of `seconds` that every DDP worker repeats.
    gradient_bytes: float = 0.0  # Summed over all optimizer steps; zero if the job cannot use DDP.
    encoder_flops: float = 0.0  # The component of `flops` in encoders.


@dataclass(frozen=True, eq=False, repr=False)
class Job[S: Spec]:
    """The partitions of one artifact that a sweep requires.

    Attributes:
        stage: The kind of computation.
        label: A name for display.
        spec: Every setting that the output depends on.
        partitions: The names of the required partitions.
        inputs: Every job whose artifact this one reads, by role.
        cost: The estimated cost of all `partitions`.
        continues: A job for earlier partitions of the same artifact, which must finish first.
        imported_key: The key of an imported artifact, which replaces the computed one.
        tags: The environment, model and seed that the job belongs to.
        partition_tags: The tags of each partition, for stages that require them.
    """

    stage: Stage
    label: str
    spec: S
    partitions: tuple[str, ...]
    inputs: Mapping[str, "Job"] = field(default_factory=dict)
    cost: CostEstimate = field(default_factory=CostEstimate)
    continues: "Job | None" = None
    imported_key: str | None = None
    tags: JobTags = field(kw_only=True)
    partition_tags: Mapping[str, PartitionTags] = field(default_factory=dict, kw_only=True)

    @cached_property
    def cache_key_fields(self) -> dict[str, Any]:
        """The JSON value whose hash is `key`."""
        return {
            "stage": self.stage.name,
            "version": self.stage.version,
            "spec": serialize_spec(self.spec),
            "inputs": {role: job.key for role, job in self.inputs.items()},
        }

    @cached_property
    def key(self) -> str:
        """The artifact's cache key."""
        return self.imported_key or compute_cache_key(self.cache_key_fields)

    @property
    def dependencies(self) -> list["Job"]:
        """The jobs that must finish before this one starts."""
        return [*self.inputs.values(), *([self.continues] if self.continues else [])]

    def get_number(self, partition: str) -> int:
        """Return the epoch, task index or first query of `partition`, which must have one."""
        number = self.partition_tags[partition].number
        assert number is not None
        return number

    def __repr__(self) -> str:
        return f"{self.stage.name} {self.label}"
