"""The jobs that compute representations of an environment's held-out samples, and their neighbor graphs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rayprh.config import Sweep
from rayprh.errors import InputError
from rayprh.stages import flat_graphs, graphs, hidden, references
from rayprh.stages.flat_graphs import MAX_LAYER_BYTES, FlatGraphsJobSpec
from rayprh.stages.graphs import GraphsJobSpec
from rayprh.stages.hidden import ENCODER_PARTITION, HiddenJobSpec
from rayprh.stages.job import Job, JobTags, PartitionTags
from rayprh.stages.samples import SampleSpec
from rayprh.store.partition_names import QUERIES_PER_BLOCK, format_block_names, format_epoch_name
from rayprh.study import cost_model
from rayprh.study.env_data import EnvData
from rayprh.study.graph import Graph
from rayprh.study.models import ModelJobs


class Representation(NamedTuple):
    """One representation of the held-out samples.

    Attributes:
        partition: Its name in `vectors`.
        vectors: The job that stores its pooled vectors and sample IDs.
        graphs: The job that stores its neighbor graphs.
        model: None for a reference representation.
        epoch: None for an encoder or a reference.
    """

    partition: str
    vectors: Job
    graphs: Job
    model: ModelJobs | None
    epoch: int | None

    def get_columns(self, prefix: str) -> dict[str, Any]:
        """Return the table columns that identify this representation as argument `prefix`, "a" or "b"."""
        return {
            f"{prefix}_model": self.model.name if self.model else None,
            f"{prefix}_seed": self.model.seed if self.model else None,
            f"{prefix}_control": self.model.control if self.model else None,
            f"{prefix}_space": self.partition if self.epoch is None else "predictor",
            f"{prefix}_epoch": self.epoch,
        }


type Representations = dict[str, Representation]  # By partition.


def get_final_partition(model: ModelJobs) -> str:
    """Return the name of the checkpoint that is used for planning and stitching."""
    return format_epoch_name(model.epoch)


def list_checkpoints(model: ModelJobs, *epochs: int) -> list[str]:
    """Return the names of those `epochs` that `model` stores, then that of its final checkpoint."""
    names = dict.fromkeys(map(format_epoch_name, (*epochs, model.epoch)))
    return [name for name in names if name in model.weights.partitions]


class RepresentationBuilder:
    """Adds representation jobs for the samples that `sweep.align` selects from `env_data`.

    Raises:
        InputError: There are at most `align.k` held-out windows.
    """

    def __init__(self, graph: Graph, sweep: Sweep, env_data: EnvData) -> None:
        self.graph, self.sweep, self.env_data = graph, sweep, env_data
        config = sweep.align
        self.sample_count = min(config.samples, env_data.count_windows("val"))
        if config.k >= self.sample_count:
            raise InputError(
                f"align.k ({config.k}) must be less than the {self.sample_count} held-out samples "
                f"of {env_data.env}; increase its episodes or held_out"
            )
        self.other_k = tuple(sorted(k for k in config.other_k if k < self.sample_count and k != config.k))
        self.sample_spec = SampleSpec(
            windows=env_data.windows, samples=self.sample_count, distinct=config.distinct_samples
        )

    def _tag_blocks(self, partitions: Iterable[str]) -> dict[str, PartitionTags]:
        return {
            block: PartitionTags(index * QUERIES_PER_BLOCK, (partition,))
            for partition in partitions
            for index, block in enumerate(format_block_names(partition, self.sample_count))
        }

    def _add_graphs(self, vectors: Job, model: ModelJobs | None, max_k: int) -> Representations:
        vectors, blocks = self.graph.add(vectors), self._tag_blocks(vectors.partitions)
        seconds = 0.5 * max(1, self.sample_count / 4000)
        job = self.graph.add(
            Job(
                graphs.STAGE,
                vectors.label,
                GraphsJobSpec(k=max_k, pooling=self.sweep.align.pooling),
                tuple(blocks),
                {"vectors": vectors},
                cost_model.estimate_analysis_cost(self.sample_count, len(vectors.partitions), seconds),
                tags=vectors.tags,
                partition_tags=blocks,
            )
        )
        epochs = {partition: tags.number for partition, tags in vectors.partition_tags.items()}
        return {
            name: Representation(name, vectors, job, model, epochs.get(name)) for name in vectors.partitions
        }

    def add_references(self) -> Representations:
        """Add the "inputs" representation and, if the dataset has states, the "state" one."""
        env_data = self.env_data
        partitions = ("state", "inputs") if env_data.has_state else ("inputs",)
        inputs, tags = {"data": env_data.data}, JobTags(env_data.env)
        job = Job(references.STAGE, env_data.env, self.sample_spec, partitions, inputs, tags=tags)
        return self._add_graphs(job, None, max((self.sweep.align.k, *self.other_k)))

    def add_hidden_states(
        self,
        model: ModelJobs,
        partitions: Sequence[str],
        *,
        negate_action: bool = False,
        weights: Job | None = None,
        features: Job | None = None,
    ) -> Representations:
        """Add the pooled hidden states of `partitions`: checkpoints of `model`, or `ENCODER_PARTITION`.

        `weights` and `features` replace the jobs of `model`, for later epochs and for another dataset.
        """
        suffix = ("/later" if weights else "") + (" (negated action)" if negate_action else "")
        weights = weights or model.weights
        checkpoints = {name: weights.partition_tags[name] for name in partitions if name != ENCODER_PARTITION}
        job = Job(
            hidden.STAGE,
            model.label + suffix,
            HiddenJobSpec(
                **dict(self.sample_spec), precision=self.sweep.precision, negate_action=negate_action
            ),
            tuple(partitions),
            {"data": self.env_data.data, "features": features or model.features, "model": weights},
            model.size.estimate_hidden_state_cost(self.sample_count, len(checkpoints)),
            tags=model.job_tags,
            partition_tags=checkpoints,
        )
        return self._add_graphs(
            job, model, max((self.sweep.align.k, *(() if negate_action else self.other_k)))
        )

    def add_flattened(self, pooled: Sequence[Representation]) -> Representations:
        """Return `pooled`, partitions of one hidden job, with the graphs of their flattened tokens.

        Raises:
            InputError: One layer's flattened tokens exceed `MAX_LAYER_BYTES`.
        """
        vectors, model = pooled[0].vectors, pooled[0].model
        assert model is not None
        feature_dim = model.size.encoder.tokens * max(
            model.size.architecture.hidden_dim, model.size.encoder.width
        )
        if (layer_bytes := 4 * self.sample_count * feature_dim) > MAX_LAYER_BYTES:
            raise InputError(
                f"align.flatten requires {layer_bytes / 2**30:.0f} GiB for one layer of {model.label}, "
                f"and the limit is {MAX_LAYER_BYTES // 2**30} GiB; lower align.samples or features.grid"
            )
        blocks = self._tag_blocks(representation.partition for representation in pooled)
        cost = model.size.estimate_hidden_state_cost(self.sample_count, len(pooled))
        layer_count = len(pooled) * model.size.spec.depth
        job = self.graph.add(
            Job(
                flat_graphs.STAGE,
                vectors.label,
                FlatGraphsJobSpec(**dict(vectors.spec), k=self.sweep.align.k),
                tuple(blocks),
                vectors.inputs,
                cost._replace(
                    flops=cost.flops + 2 * layer_count * self.sample_count**2 * feature_dim,
                    seconds=cost.seconds + layer_count * layer_bytes / 1e9,
                    disk_bytes=8 * layer_count * self.sample_count * self.sweep.align.k,
                ),
                tags=vectors.tags,
                partition_tags=blocks,
            )
        )
        return {representation.partition: representation._replace(graphs=job) for representation in pooled}
