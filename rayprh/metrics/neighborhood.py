"""Metrics that compare cosine neighbor graphs. Shapes: `a` is (N, Da) and `b` is (N, Db).

Unless `keep_duplicates`, a sample whose rows in both `a` and `b` repeat an earlier sample is removed.
Each metric raises `InputError` for non-finite features, unequal sample counts, or `k` outside [1, N).
"""

from collections.abc import Mapping

import numpy as np

from rayprh.errors import InputError
from rayprh.metrics.duplicates import find_distinct_rows
from rayprh.metrics.features import Array, compute_edge_cosines, name_pair, validate_matrices, validate_pair
from rayprh.metrics.graphs import build_sparse_graph, compute_cycle_rate, find_shared_edges, graph_overlap
from rayprh.metrics.hsic import MIN_SAMPLE_COUNT, compute_unbiased_hsic, normalize_hsic
from rayprh.metrics.knn import search_neighbors
from rayprh.metrics.registry import FeaturePair, register_metric


def build_graphs(
    matrices: Mapping[str, Array], k: int, keep_duplicates: bool = False
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the named `matrices` (N, D) as arrays, and their unordered `k`-neighbor graphs.

    Unless `keep_duplicates`, samples that repeat an earlier sample in every matrix are removed first.
    """
    arrays = validate_matrices(matrices)
    rows = np.arange(len(arrays[0])) if keep_duplicates else find_distinct_rows(*arrays)
    if len(rows) < len(arrays[0]):
        if isinstance(k, int | np.integer) and len(rows) <= k:
            raise InputError(
                f"k={k} requires more than {k} distinct samples, got {len(rows)} of {len(arrays[0])}"
            )
        arrays = [x[rows] for x in arrays]
    devices = [getattr(matrix, "device", "cpu") for matrix in matrices.values()]
    return arrays, [
        search_neighbors(x, k, device=device, ordered=False)
        for x, device in zip(arrays, devices, strict=True)
    ]


def _build_pair(a: Array, b: Array, k: int, keep_duplicates: bool) -> FeaturePair:
    (x, y), (graph_a, graph_b) = build_graphs(name_pair(a, b), k, keep_duplicates)
    return FeaturePair(x, y, graph_a, graph_b)


def _compute_cknna(pair: FeaturePair) -> float:
    a, b = validate_pair(pair.a, pair.b, MIN_SAMPLE_COUNT)
    graph_a, graph_b = pair.graph_a, pair.graph_b
    cosines_a, cosines_b = compute_edge_cosines(a, graph_a), compute_edge_cosines(b, graph_b)
    kernel_a, kernel_b = build_sparse_graph(graph_a, cosines_a), build_sparse_graph(graph_b, cosines_b)
    shared_a = build_sparse_graph(graph_a, cosines_a * find_shared_edges(graph_a, graph_b))
    shared_b = build_sparse_graph(graph_b, cosines_b * find_shared_edges(graph_b, graph_a))
    return normalize_hsic(
        *(
            compute_unbiased_hsic(first.multiply(second.T).sum(), first.sum(axis=0), second.sum(axis=1))
            for first, second in ((shared_a, shared_b), (kernel_a, kernel_a), (kernel_b, kernel_b))
        )
    )


@register_metric("m-kNN", lambda pair: graph_overlap(pair.graph_a, pair.graph_b))
def mutual_knn(a: Array, b: Array, k: int = 10, *, keep_duplicates: bool = False) -> float:
    """Return the mean fraction of a sample's `k` neighbors that `a` and `b` share. Chance is k / (N - 1)."""
    pair = _build_pair(a, b, k, keep_duplicates)
    return graph_overlap(pair.graph_a, pair.graph_b)


@register_metric("Cycle kNN", lambda pair: compute_cycle_rate(pair.graph_a, pair.graph_b))
def cycle_knn(a: Array, b: Array, k: int = 10, *, keep_duplicates: bool = False) -> float:
    """Return the fraction of samples that are among the `a` neighbors of their `k` neighbors in `b`."""
    pair = _build_pair(a, b, k, keep_duplicates)
    return compute_cycle_rate(pair.graph_a, pair.graph_b)


@register_metric("CKNNA", _compute_cknna)
def cknna(a: Array, b: Array, k: int = 10, *, keep_duplicates: bool = False) -> float:
    """Return unbiased CKA restricted to the sample pairs that are `k`-nearest neighbors in `a` and `b`."""
    return _compute_cknna(_build_pair(a, b, k, keep_duplicates))
