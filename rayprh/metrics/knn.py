"""Exact cosine nearest neighbors.

For L2-normalized rows, cosine order equals Euclidean order, which is invariant to centering. A float32
matmul of the centered rows gives a lower and an upper bound on every distance. Near ties, whose bounds
overlap, are resolved in float64. The graph is therefore independent of block size, BLAS library and device.

Shapes: N samples, D features, Q queries, C candidates per query.
"""

from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from typing import TYPE_CHECKING

import numpy as np

from rayprh.errors import InputError
from rayprh.metrics.features import Array, UnitRows, encode_groups, iterate_row_chunks, validate_features

if TYPE_CHECKING:
    import torch

    from rayprh.metrics.knn_candidates import CandidateFilter

EXTRA_CANDIDATE_COUNT = 4
# Squared distances that agree to this many bits are tied, so rounding error cannot order equidistant rows.
TIE_BITS = 36
# Added to each squared distance, so that rows that differ only by the rounding of their norms are tied.
TIE_OFFSET = 1e-16


def nearest_neighbours(
    x: Array,
    k: int,
    *,
    queries: slice | None = None,
    groups: "Array | None" = None,
    device: "str | torch.device | None" = None,
    ordered: bool = True,
) -> np.ndarray:
    """Return the (Q, k) int32 indices of each query's nearest rows by cosine, excluding the query itself.

    Args:
        x: (N, D) features.
        k: The number of neighbors.
        queries: The rows of `x` to query; default: all.
        groups: (N,) labels. Rows with the query's label are excluded.
        device: Where the matmuls run; default: the device of `x`.
        ordered: Sort by distance, then by index. False returns the same set in any order, which is faster.

    Raises:
        InputError: `x` is not a finite matrix, or a query has fewer than `k` eligible rows.
    """
    return search_neighbors(
        validate_features(x), k, queries, groups, device or getattr(x, "device", "cpu"), ordered
    )


def search_neighbors(
    x: np.ndarray,
    k: int,
    queries: slice | None = None,
    groups: "Array | None" = None,
    device: "str | torch.device" = "cpu",
    ordered: bool = True,
) -> np.ndarray:
    """Run `nearest_neighbours` on an array `x` that `validate_features` returned."""
    sample_count = len(x)
    group_indices = np.arange(sample_count) if groups is None else encode_groups(groups, sample_count)
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k must be a positive integer, got {k!r}")
    if k >= sample_count:
        raise InputError(f"k={k} requires more than {k} samples, got {sample_count}")
    eligible_count = sample_count - np.bincount(group_indices).max()
    if k > eligible_count:
        raise InputError(f"k={k}, but only {eligible_count} samples are outside the largest group")
    search = _NeighborSearch(x, int(k), group_indices, device, ordered)
    return search.build_graph(np.arange(sample_count)[queries or slice(None)])


class _NeighborSearch:
    def __init__(
        self, x: np.ndarray, k: int, groups: np.ndarray, device: "str | torch.device", ordered: bool
    ) -> None:
        self.x, self.k, self.groups, self.device, self.ordered = x, k, groups, device, ordered
        self.unit_rows = UnitRows(x)

    def build_graph(self, queries: np.ndarray) -> np.ndarray:
        graph = np.empty((len(queries), self.k), np.int32)
        pending = np.arange(len(queries))
        passes = self._iterate_passes(len(queries))
        while len(pending):
            candidate_filter, candidate_count = next(passes)
            block_count = -(-len(pending) // candidate_filter.get_block_size(candidate_count))
            unresolved = []
            for block in np.array_split(pending, block_count):
                bounds = candidate_filter.find_candidates(queries[block], candidate_count)
                graph[block], is_resolved = self._rank_candidates(queries[block], *bounds)
                unresolved.append(block[~is_resolved])
            pending = np.concatenate(unresolved)
        return graph

    def _iterate_passes(self, query_count: int) -> Iterator[tuple["CandidateFilter", int]]:
        """Yield filters and candidate counts of increasing cost. The first pass resolves most queries."""
        from rayprh.metrics.knn_candidates import BlockedFilter, create_candidate_filter

        candidate_count = self.k + EXTRA_CANDIDATE_COUNT
        candidate_filter = create_candidate_filter(self.unit_rows, self.groups, query_count, self.device)
        yield candidate_filter, candidate_count
        redundant_rows = self._find_redundant_duplicates()
        candidate_filter.exclude_rows(redundant_rows)
        candidate_count *= 4
        yield candidate_filter, candidate_count
        candidate_filter.release_memory()
        candidate_filter = BlockedFilter(self.unit_rows, self.groups, np.float64, self.device)
        candidate_filter.exclude_rows(redundant_rows)
        while True:
            yield candidate_filter, candidate_count
            candidate_count *= 4

    def _rank_candidates(
        self, queries: np.ndarray, candidates: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (Q, k) nearest `candidates`, and a (Q,) mask of the queries for which that is exact."""
        tolerance = 2.0 ** (2 - TIE_BITS)
        cumulative_upper = np.maximum.accumulate(upper * (1 + tolerance) + TIE_OFFSET * tolerance, axis=1)
        may_be_neighbor = lower <= cumulative_upper[:, self.k - 1, None]
        is_resolved = ~may_be_neighbor[:, -1] | (candidates.shape[1] >= len(self.x))

        overlaps = (lower[:, 1:] <= cumulative_upper[:, :-1]) & may_be_neighbor[:, 1:] & is_resolved[:, None]
        is_near_tie = np.pad(overlaps, ((0, 0), (1, 0))) | np.pad(overlaps, ((0, 0), (0, 1)))
        if not self.ordered:  # A candidate that is nearer than candidate k + 1 is a neighbor at any rank.
            is_near_tie &= cumulative_upper >= lower[:, self.k, None]
        distances = lower  # A bound that overlaps no other bound sorts as the exact distance does.
        distances[is_near_tie] = self._compute_squared_distances(
            queries[is_near_tie.nonzero()[0]], candidates[is_near_tie]
        )
        order = np.lexsort((candidates, _round_distances(distances)))[:, : self.k]
        return np.take_along_axis(candidates, order, axis=1), is_resolved

    def _compute_squared_distances(self, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
        distances = np.empty(len(first_rows))
        cached_indices, cached_rows = np.empty(0, int), np.empty(0)
        for pairs in iterate_row_chunks(len(first_rows), self.unit_rows.shape[1]):
            # For large D a chunk is one pair, and consecutive pairs share their query.
            if not np.array_equal(first_rows[pairs], cached_indices):
                cached_indices, cached_rows = first_rows[pairs], self.unit_rows[first_rows[pairs]]
            difference = self.unit_rows[second_rows[pairs]]
            difference -= cached_rows
            distances[pairs] = np.einsum("nd,nd->n", difference, difference)
        return distances

    def _find_redundant_duplicates(self) -> np.ndarray:
        """Return the rows that k duplicates with lower indices precede for every query.

        Retaining k duplicates per group and 2k in total preserves the first k for any excluded group.
        """
        total_counts: Counter[bytes] = Counter()
        group_counts: Counter[tuple[bytes, int]] = Counter()
        redundant_rows = []
        _, norm_indices, counts = np.unique(self.unit_rows.norms, return_inverse=True, return_counts=True)
        for index in np.flatnonzero(counts[norm_indices] > self.k).tolist():  # Duplicates have equal norms.
            digest, group = sha256(self.x[index].tobytes()).digest(), int(self.groups[index])
            if total_counts[digest] == 2 * self.k or group_counts[digest, group] == self.k:
                redundant_rows.append(index)
            else:
                total_counts[digest] += 1
                group_counts[digest, group] += 1
        return np.array(redundant_rows, np.int64)


def _round_distances(distances: np.ndarray) -> np.ndarray:
    mantissa, exponent = np.frexp(np.maximum(distances, 0) + TIE_OFFSET)
    return np.ldexp(np.round(mantissa * 2.0**TIE_BITS), exponent)
