"""Alignment of two representations, from their stored graphs. A partition is one pair of representations."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import numpy as np

from rayprh.config.base import OmitFromKey, Pooling, Spec
from rayprh.errors import InputError, RayprhError
from rayprh.seeding import derive_seed
from rayprh.stages.context import StageContext
from rayprh.stages.estimate_rows import Row, format_estimate, write_rows
from rayprh.stages.graphs import OTHER_EPISODES, match_layers, read_graphs
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import Vectors, get_episodes, read_sample_ids
from rayprh.store import Artifact

# The cache key omits this list, which format 1 implied. Registering another metric changes the key.
_FORMAT_1_METRICS = ("cycle_knn", "cknna", "cka", "unbiased_cka", "svcca")


class PairSpec(Spec):
    """The maximum sample count, neighbor count and pooling of a comparison."""

    samples: int
    k: int
    pooling: Literal["mean", "max", "flatten"]


class AlignJobSpec(PairSpec):
    """Layer-averaged m-kNN, with its interval and a null distribution of `null_draws` permutations."""

    null_draws: int


class DetailedAlignJobSpec(PairSpec):
    """m-kNN at `other_k`, under the other pooling and for each pair of layers, and the other `metrics`."""

    pooling: Pooling
    other_k: tuple[int, ...]
    metrics: Annotated[tuple[str, ...], OmitFromKey(when=_FORMAT_1_METRICS)] = _FORMAT_1_METRICS


class StoredRepresentation(NamedTuple):
    """The vectors artifact, partition name, (N,) sample IDs and (L, N, k) graphs of one representation."""

    artifact: Artifact
    partition: str
    ids: np.ndarray
    graphs: dict[str, np.ndarray]

    def get_graphs(self, name: str, k: int) -> np.ndarray:
        """Return the first `k` neighbors of the graph `name`. For a reference, "flatten" equals "mean"."""
        return self.graphs["mean" if name == "flatten" and name not in self.graphs else name][..., :k]


def load_pair(
    job: Job, partition: str, context: StageContext, graphs_role: str = "graphs"
) -> tuple[StoredRepresentation, StoredRepresentation]:
    """Load the representations that `partition` compares, from the inputs `a_ROLE` and `b_ROLE`.

    Raises:
        RayprhError: Their sample IDs differ.
        InputError: They have at most `job.spec.k` samples.
    """
    pair = []
    for prefix, name in zip("ab", job.partition_tags[partition].inputs, strict=True):
        vectors = context.get_artifact(job.inputs[f"{prefix}_vectors"])
        graphs = context.get_artifact(job.inputs[f"{prefix}_{graphs_role}"])
        ids = read_sample_ids(vectors, name)
        pair.append(StoredRepresentation(vectors, name, ids, read_graphs(graphs, name, job.spec.samples)))
    a, b = pair
    if not np.array_equal(a.ids, b.ids):
        raise RayprhError(
            f"sample IDs differ between {a.partition} ({len(a.ids)} samples) "
            f"and {b.partition} ({len(b.ids)} samples)"
        )
    if len(a.ids) <= job.spec.k:
        raise InputError(
            f"align.k={job.spec.k} must be less than the {len(a.ids)} distinct held-out samples; "
            "lower it, or add held-out episodes"
        )
    return a, b


def list_graph_names(representation: StoredRepresentation, spec: PairSpec) -> dict[str, str]:
    """Map each value of the `neighbours` column to the name of its graph, if that has `spec.k` neighbors."""
    graphs = representation.graphs
    has_other_episodes = OTHER_EPISODES in graphs and graphs[OTHER_EPISODES].shape[-1] >= spec.k
    return {"all": spec.pooling} | ({OTHER_EPISODES: OTHER_EPISODES} if has_other_episodes else {})


def _estimate_overlap(a: StoredRepresentation, b: StoredRepresentation, graph_name: str, k: int) -> Row:
    from rayprh.metrics import overlap_estimate

    stacks = match_layers(a.get_graphs(graph_name, k), b.get_graphs(graph_name, k))
    return {"k": k} | format_estimate(overlap_estimate(*stacks, get_episodes(a.ids)), 0, 1)


def _iterate_main_rows(a: StoredRepresentation, b: StoredRepresentation, spec: AlignJobSpec) -> Iterator[Row]:
    from rayprh.metrics import null_p_value, permutation_null

    for neighbors, graph_name in list_graph_names(a, spec).items():
        row, rng = _estimate_overlap(a, b, graph_name, spec.k), np.random.default_rng(derive_seed("null"))
        stacks = match_layers(a.get_graphs(graph_name, spec.k), b.get_graphs(graph_name, spec.k))
        null = permutation_null(*stacks, get_episodes(a.ids), rng, spec.null_draws)
        yield row | {
            "neighbours": neighbors,
            "null_mean": null.mean(),
            "null_95": np.quantile(null, 0.95),
            "p_value": null_p_value(row["value"], null),
        }


def _iterate_detail_rows(
    a: StoredRepresentation, b: StoredRepresentation, spec: DetailedAlignJobSpec
) -> Iterator[Row]:
    from rayprh.metrics import compute_all_metrics, graph_overlap

    for k in spec.other_k:
        if k < len(a.ids):
            yield _estimate_overlap(a, b, spec.pooling, k)
    for pooling in sorted({"mean", "max"} - {spec.pooling}):
        yield _estimate_overlap(a, b, pooling, spec.k) | {"pooling": pooling}
    graphs_a, graphs_b = a.get_graphs(spec.pooling, spec.k), b.get_graphs(spec.pooling, spec.k)
    for layer_a, graph_a in enumerate(graphs_a, start=1):
        for layer_b, graph_b in enumerate(graphs_b, start=1):
            yield {"a_layer": layer_a, "b_layer": layer_b, "value": graph_overlap(graph_a, graph_b)}
    vectors_a, vectors_b = (
        Vectors(item.artifact, item.partition).get_layers(spec.pooling) for item in (a, b)
    )
    layers = zip(vectors_a, vectors_b, graphs_a, graphs_b, strict=False)
    scores = [compute_all_metrics(*layer, names=spec.metrics) for layer in layers]
    for metric in spec.metrics:
        yield {"metric": metric, "value": np.mean([layer_scores[metric] for layer_scores in scores])}


def compute_partitions(
    job: Job[AlignJobSpec | DetailedAlignJobSpec], partitions: list[str], context: StageContext
) -> None:
    """Store the `alignment` table rows of each pair in `partitions`."""
    spec = job.spec
    defaults = {"metric": "mutual_knn", "pooling": spec.pooling, "neighbours": "all", "k": spec.k}
    for partition in partitions:
        a, b = load_pair(job, partition, context)
        rows = (
            _iterate_main_rows(a, b, spec)
            if isinstance(spec, AlignJobSpec)
            else _iterate_detail_rows(a, b, spec)
        )
        write_rows(
            context.get_artifact(job), partition, (defaults | row for row in rows), get_episodes(a.ids)
        )


STAGE = Stage("align", version=1, run=compute_partitions, partitions_per_item=16)
