"""The null distribution of m-kNN under independence, from permutations of whole episodes."""

import numpy as np

from rayprh.errors import InputError
from rayprh.metrics.features import Array, encode_groups
from rayprh.metrics.graphs import broadcast_graphs, find_shared_edges, graph_overlap

MIN_STRATUM_SIZE = 5


def permutation_null(
    graphs_a: Array, graphs_b: Array, episodes: "Array | None", rng: np.random.Generator, draws: int = 200
) -> np.ndarray:
    """Return (draws,) values of layer-averaged m-kNN with the episodes of `graphs_b` permuted.

    Only episodes of equal length are exchangeable, so episodes are stratified by length and truncated to
    the shortest of their stratum. Each value is the observed m-kNN plus the change that the permutation
    causes among the remaining rows. Without truncation, that equals the permuted m-kNN.

    Args:
        graphs_a: (N, k) or (L, N, k) neighbor indices, as is `graphs_b`.
        episodes: (N,) labels, with each episode's rows in time order. None permutes single rows.
        rng: The source of the permutations.
        draws: The number of permutations.

    Raises:
        InputError: `draws` is not positive, or the shapes are incompatible.
    """
    if draws < 1:
        raise InputError(f"draws must be positive, got {draws}")
    a, b = broadcast_graphs(graphs_a, graphs_b)
    sample_count = a.shape[1]
    strata = _build_strata(
        np.arange(sample_count) if episodes is None else encode_groups(episodes, sample_count)
    )
    retained_rows = np.concatenate([stratum.ravel() for stratum in strata])
    retained_a, retained_b = a[:, retained_rows], b[:, retained_rows]
    row_map = np.full(sample_count, -1, np.int32)  # From rows of `a` to rows of `b`; -1 if truncated.
    row_map[retained_rows] = retained_rows
    edge_count = max(1, sum(np.count_nonzero(row_map[graph] >= 0) for graph in (retained_a, retained_b)) / 2)
    observed_count = np.count_nonzero(find_shared_edges(row_map[retained_a], retained_b))

    permuted_counts = np.empty(draws)
    for index in range(draws):
        rows = np.concatenate([stratum[rng.permutation(len(stratum))].ravel() for stratum in strata])
        row_map[retained_rows] = rows
        is_shared = find_shared_edges(row_map.take(retained_a), b.take(rows, axis=1))
        permuted_counts[index] = np.count_nonzero(is_shared)
    return np.clip(graph_overlap(a, b) + (permuted_counts - observed_count) / edge_count, 0, 1)


def null_p_value(observed: float, null: np.ndarray) -> float:
    """Return the one-sided p-value of `observed` under `null` (draws,). It is at least 1 / (draws + 1)."""
    return float(1 + np.count_nonzero(np.asarray(null) >= observed - 1e-12)) / (1 + len(null))


def _build_strata(groups: np.ndarray) -> list[np.ndarray]:
    """Return, for each stratum, the (episode count, minimum length) row indices of its truncated episodes."""
    lengths = np.bincount(groups)
    starts = np.cumsum(lengths) - lengths
    rows = np.argsort(groups, kind="stable")
    length_order = np.argsort(lengths, kind="stable")
    boundaries = [0]
    for index in np.flatnonzero(np.diff(lengths[length_order])) + 1:
        if min(index - boundaries[-1], len(lengths) - index) >= MIN_STRATUM_SIZE:
            boundaries.append(int(index))
    return [
        rows[starts[members, None] + np.arange(lengths[members].min())]
        for members in np.split(length_order, boundaries[1:])
    ]
