"""Neighbor graphs of flattened tokens, which retain the position information that pooling discards.

The flattened vectors are P times as large as pooled ones, so only their graphs are stored, in the
partitions and format of the graphs stage. Shapes: L layers, N samples, P tokens, D features.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from rayprh.stages.context import StageContext
from rayprh.stages.graphs import OTHER_EPISODES, limit_k, write_graphs
from rayprh.stages.hidden import HiddenJobSpec, compute_tokens, load_predictor
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import get_episodes, get_sample_ids, iterate_sample_batches, select_samples
from rayprh.store.partition_names import QUERIES_PER_BLOCK

if TYPE_CHECKING:
    import torch

FLATTEN = "flatten"
BUFFER_BYTES = 2**31  # Layers that exceed this together are computed in several passes.
MAX_LAYER_BYTES = 2**33


class FlatGraphsJobSpec(HiddenJobSpec):
    """The hidden states of `HiddenJobSpec`, and the neighbor count `k`."""

    k: int


def iterate_flattened_layers(
    iterate_tokens: Callable[[], Iterator["torch.Tensor"]], sample_count: int
) -> Iterator[np.ndarray]:
    """Yield each layer as (N, P * D). Each call of `iterate_tokens` yields all batches (L, B, P, D)."""
    first_layer, layer_count = 0, 1
    while first_layer < layer_count:
        buffer, row = np.empty(0, np.float32), 0
        for tokens in iterate_tokens():
            layer_count, batch_size, feature_dim = len(tokens), tokens.shape[1], tokens[0, 0].numel()
            if row == 0:
                capacity = max(1, BUFFER_BYTES // (4 * sample_count * feature_dim))
                shape = (min(capacity, layer_count - first_layer), sample_count, feature_dim)
                buffer = np.empty(shape, np.float32)
            layers = tokens[first_layer : first_layer + len(buffer)]
            buffer[:, row : row + batch_size] = layers.flatten(2).cpu().numpy()
            row += batch_size
        first_layer += len(buffer)
        yield from map(np.asarray, buffer)


def _build_graphs(job: Job[FlatGraphsJobSpec], name: str, context: StageContext) -> dict[str, np.ndarray]:
    from rayprh.metrics import nearest_neighbours
    from rayprh.stages.features import FeatureLoader

    spec = job.spec
    features = FeatureLoader(job.inputs["features"], spec.windows, context)
    model, selection = load_predictor(job, name, context), select_samples(features.dataset, spec)
    episodes = get_episodes(get_sample_ids(selection))

    def iterate_tokens() -> Iterator["torch.Tensor"]:
        return (compute_tokens(model, batch, spec) for batch in iterate_sample_batches(features, selection))

    graphs = defaultdict(list)
    for layer in iterate_flattened_layers(iterate_tokens, len(episodes)):
        for graph_name, groups in ((FLATTEN, None), (OTHER_EPISODES, episodes)):
            if k := limit_k(spec.k, len(episodes), groups):
                graphs[graph_name].append(nearest_neighbours(layer, k, groups=groups, device=context.device))
    return {graph_name: np.stack(layers) for graph_name, layers in graphs.items()}


def compute_partitions(job: Job[FlatGraphsJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store the `FLATTEN` and `OTHER_EPISODES` graphs for each block of queries in `partitions`."""
    blocks = defaultdict(list)
    for partition in partitions:
        blocks[job.partition_tags[partition].inputs[0]].append(partition)
    for representation, block_names in blocks.items():
        graphs = _build_graphs(job, representation, context)
        for partition in block_names:
            queries = slice(job.get_number(partition), job.get_number(partition) + QUERIES_PER_BLOCK)
            block = {name: stack[:, queries] for name, stack in graphs.items()}
            write_graphs(context.get_artifact(job), partition, block)


STAGE = Stage("flat_graphs", version=1, run=compute_partitions, partitions_per_item=None, startup_seconds=2.0)
