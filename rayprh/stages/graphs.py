"""Neighbor graphs of stored vectors. A partition is one block of queries of one representation.

Shapes: L layers, N samples, k neighbors.
"""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from rayprh.config.base import Pooling, Spec
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import VECTORS_FILE, Vectors
from rayprh.store import Artifact
from rayprh.store.partition_names import QUERIES_PER_BLOCK, format_block_names

GRAPHS_FILE = "graphs.safetensors"
OTHER_EPISODES = "other_episodes"  # The graph whose edges connect different episodes.


class GraphsJobSpec(Spec):
    """`k` is the largest neighbor count. `pooling` selects the vectors of the `OTHER_EPISODES` graph."""

    k: int
    pooling: Pooling


def limit_k(k: int, sample_count: int, episodes: np.ndarray | None) -> int:
    """Clamp `k` to the number of other samples or, given `episodes` (N,), of samples in other episodes."""
    excluded_count = 1 if episodes is None else int(np.unique(episodes, return_counts=True)[1].max())
    return min(k, sample_count - excluded_count)


def compute_partitions(job: Job[GraphsJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store one graph for each pooling, and the `OTHER_EPISODES` graph if there are several episodes."""
    from rayprh.metrics import nearest_neighbours

    for partition in partitions:
        (representation,), start = job.partition_tags[partition].inputs, job.get_number(partition)
        vectors = Vectors(context.get_artifact(job.inputs["vectors"]), representation)
        queries = slice(start, start + QUERIES_PER_BLOCK)
        searches: dict[str, tuple[str, np.ndarray | None]] = {
            "mean": ("mean", None),
            "max": ("max", None),
            OTHER_EPISODES: (job.spec.pooling, vectors.episodes),
        }
        graphs = {
            name: np.stack(
                [
                    nearest_neighbours(layer, k, queries=queries, groups=groups, device=context.device)
                    for layer in vectors.get_layers(pooling)
                ]
            )
            for name, (pooling, groups) in searches.items()
            if (k := limit_k(job.spec.k, len(vectors.ids), groups))
        }
        write_graphs(context.get_artifact(job), partition, graphs)


def write_graphs(artifact: Artifact, partition: str, graphs: Mapping[str, np.ndarray]) -> None:
    """Store the named (L, queries, k) `graphs` of one block of queries."""
    arrays = {name: np.ascontiguousarray(stack) for name, stack in graphs.items()}
    artifact.write(partition, {GRAPHS_FILE: safetensors.numpy.save(arrays)})


def read_graphs(artifact: Artifact, representation: str, sample_count: int) -> dict[str, np.ndarray]:
    """Return the named (L, N, k) graphs of `representation`, concatenated over its blocks."""
    blocks = [
        safetensors.numpy.load(artifact.read(partition, GRAPHS_FILE))
        for partition in format_block_names(representation, sample_count)
    ]
    return {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}


def match_layers(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Subsample the deeper of two (L, ...) stacks evenly to the other's depth, unless that depth is 1."""
    depth = min(len(a), len(b))
    if depth == 1:
        return a, b
    first, second = (stack[np.linspace(0, len(stack) - 1, depth).round().astype(int)] for stack in (a, b))
    return first, second


STAGE = Stage(
    "graphs",
    version=1,
    run=compute_partitions,
    runner="data",
    partitions_per_item=8,
    input_file=("vectors", VECTORS_FILE),
)
