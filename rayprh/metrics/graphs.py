"""Operations on neighbor graphs: (N, k) index arrays, or (L, N, k) stacks with one graph per layer."""

import numpy as np
from scipy import sparse

from rayprh.errors import InputError
from rayprh.metrics.features import Array, to_numpy


def broadcast_graphs(graphs_a: Array, graphs_b: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return two (L, N, k) stacks. A single graph is broadcast to the other argument's layer count.

    Raises:
        InputError: The shapes are incompatible, or an index is outside [0, N).
    """
    a, b = _validate_graphs(graphs_a), _validate_graphs(graphs_b)
    if a.shape[1:] != b.shape[1:]:
        raise InputError(f"graphs must have the same samples and k, got {a.shape[1:]} and {b.shape[1:]}")
    if len(a) != len(b) and 1 not in (len(a), len(b)):
        raise InputError(f"cannot pair {len(a)} layers with {len(b)}")
    a, b = np.broadcast_arrays(a, b)
    return a, b


def find_shared_edges(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return an (..., N, k) mask of the edges of graph `a` that are also in graph `b`."""
    # With k as the leading axis, each comparison runs over long contiguous vectors.
    ranks_a, ranks_b = (np.ascontiguousarray(np.moveaxis(graph, -1, 0)) for graph in (a, b))
    is_shared = np.zeros(ranks_a.shape, bool)
    for neighbors in ranks_b:
        is_shared |= ranks_a == neighbors
    return np.moveaxis(is_shared, 0, -1)


def graph_overlap(graph_a: Array, graph_b: Array) -> float:
    """Return m-kNN, the fraction of shared edges, of two graphs or stacks. Stacks are averaged over layers.

    Raises:
        InputError: See `broadcast_graphs`.
    """
    is_shared = find_shared_edges(*broadcast_graphs(graph_a, graph_b))
    return float(np.count_nonzero(is_shared) / is_shared.size)


def compute_cycle_rate(graph_a: np.ndarray, graph_b: np.ndarray) -> float:
    """Return the fraction of samples on a 2-cycle of one `graph_b` edge and one `graph_a` edge."""
    sample_indices = np.arange(len(graph_a))[:, None]
    has_cycle = np.zeros(len(graph_a), bool)
    for neighbors in graph_b.T:
        has_cycle |= (graph_a[neighbors] == sample_indices).any(axis=1)
    return float(has_cycle.mean())


def build_sparse_graph(graph: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Return the (N, N) adjacency matrix with `weights[i, r]` in row i and column `graph[i, r]`."""
    sample_count, k = graph.shape
    rows = np.arange(sample_count).repeat(k)
    return sparse.csr_array((weights.ravel(), (rows, graph.ravel())), (sample_count, sample_count))


def _validate_graphs(graphs: Array) -> np.ndarray:
    stack = to_numpy(graphs)
    if stack.ndim not in (2, 3) or stack.size == 0 or stack.dtype.kind not in "iu":
        raise InputError(f"expected (N, k) or (L, N, k) neighbor indices, got {stack.dtype} {stack.shape}")
    sample_count = stack.shape[-2]
    if stack.min() < 0 or stack.max() >= sample_count:
        raise InputError(f"a graph of {sample_count} samples has neighbors outside 0..{sample_count - 1}")
    return stack.astype(np.int32, copy=False).reshape(-1, *stack.shape[-2:])
