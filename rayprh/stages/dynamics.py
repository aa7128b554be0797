"""Dynamics alignment of two models, from their stored graphs with the original and the negated action."""

from collections.abc import Iterator

import numpy as np

from rayprh.stages.align import PairSpec, list_graph_names, load_pair
from rayprh.stages.context import StageContext
from rayprh.stages.estimate_rows import Row, format_estimate, write_rows
from rayprh.stages.graphs import match_layers
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import get_episodes


def _iterate_rows(stacks: list[np.ndarray], episodes: np.ndarray) -> Iterator[Row]:
    """Yield a row for each layer and one for their mean. `stacks` are A+, A-, B+ and B-, each (L, N, k)."""
    from rayprh.metrics import Estimate, estimate_dynamics_alignment

    layers = zip(*np.broadcast_arrays(*stacks), strict=True)
    estimates = [estimate_dynamics_alignment(a, a_neg, b, b_neg, episodes) for a, a_neg, b, b_neg in layers]
    mean = Estimate(
        float(np.mean([estimate.value for estimate in estimates])),
        np.mean([estimate.influence for estimate in estimates], axis=0),
    )
    for layer, estimate in [(None, mean), *enumerate(estimates, start=1)]:
        yield {"layer": layer} | format_estimate(estimate, -1, 1)


def compute_partitions(job: Job[PairSpec], partitions: list[str], context: StageContext) -> None:
    """Store the `dynamics` table rows of each pair of checkpoints in `partitions`."""
    spec = job.spec
    for partition in partitions:
        a, b = load_pair(job, partition, context)
        a_negated, b_negated = load_pair(job, partition, context, "negated_graphs")
        episodes, rows = get_episodes(a.ids), []
        for neighbors, name in list_graph_names(a, spec).items():
            original = match_layers(a.get_graphs(name, spec.k), b.get_graphs(name, spec.k))
            negated = match_layers(a_negated.get_graphs(name, spec.k), b_negated.get_graphs(name, spec.k))
            stacks = [original[0], negated[0], original[1], negated[1]]
            columns = {"pooling": spec.pooling, "neighbours": neighbors, "k": spec.k}
            rows += [columns | row for row in _iterate_rows(stacks, episodes)]
        write_rows(context.get_artifact(job), partition, rows, episodes)


STAGE = Stage("dynamics", version=1, run=compute_partitions, partitions_per_item=16)
