"""Neighbor candidates from a matmul, with distance bounds that cover its rounding error.

Rows are L2-normalized and then centered, so that a large common mean does not cause cancellation.
Shapes: N samples, D features, Q queries, C candidates per query.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from scipy import sparse

from rayprh.kernels import linear
from rayprh.metrics.features import UnitRows, iterate_row_chunks

# N is padded to a multiple of this, so that a row of scores splits into bins of any smaller power of two.
MAX_BIN_SIZE = 64
CPU_BLOCK_SCORE_COUNT = 2**22
GPU_BLOCK_SCORE_COUNT = 2**27
MIN_BLOCK_QUERY_COUNT = 256  # A matmul with fewer queries is bound by memory bandwidth.
MAX_BLOCK_CANDIDATE_COUNT = 2**21
# The error bound grows with the length of a dot product, so columns are multiplied in blocks of this size.
MAX_BLOCK_COLUMN_COUNT = 1024
MAX_GRAM_SAMPLE_COUNT = 8192  # A float32 Gram matrix of this size takes 256 MiB.
GRAM_PANEL_ROW_COUNT, GRAM_BLOCK_COLUMN_COUNT = 128, 512
FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class CandidateFilter(ABC):
    """Selects each query's nearest rows by approximate distance.

    Args:
        squared_norms: Of the centered rows, zero-padded to a multiple of `MAX_BIN_SIZE`.
        groups: (N,) group indices. A row of the query's group is never a candidate.
        relative_error: The computed |q|^2 + |x|^2 - 2 q.x differs from its exact value by less than
            `relative_error` * (|q|^2 + |x|^2).
        dtype: Of the scores.
        device: Of the scores.
    """

    def __init__(
        self,
        squared_norms: np.ndarray,
        groups: np.ndarray,
        relative_error: float,
        dtype: type[np.floating],
        device: str | torch.device,
    ) -> None:
        self._squared_norms, self._groups, self._relative_error = squared_norms, groups, relative_error
        offsets = -0.5 * (1 - relative_error) * squared_norms
        offsets[len(groups) :] = -np.inf
        self._offsets = torch.from_numpy(offsets.astype(dtype)).to(device)
        self._group_members = sparse.csr_array((np.ones(len(groups), bool), (groups, np.arange(len(groups)))))

    @abstractmethod
    def _compute_scores(self, queries: torch.Tensor) -> torch.Tensor:
        """Return (Q, padded N) values of q.x + offset(x), which increase as the distance decreases."""

    @abstractmethod
    def release_memory(self) -> None:
        """Free the filter's matrices. It cannot be used afterwards."""

    def exclude_rows(self, rows: np.ndarray) -> None:
        """Exclude the row indices `rows` from all later candidates."""
        self._offsets[torch.from_numpy(rows)] = -torch.inf

    def get_block_size(self, candidate_count: int) -> int:
        """Return the number of queries to pass to one `find_candidates` call."""
        score_count = CPU_BLOCK_SCORE_COUNT if self._offsets.is_cpu else GPU_BLOCK_SCORE_COUNT
        query_count = max(MIN_BLOCK_QUERY_COUNT, score_count // len(self._offsets))
        return max(1, min(query_count, MAX_BLOCK_CANDIDATE_COUNT // candidate_count))

    def find_candidates(
        self, queries: np.ndarray, candidate_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return row indices, and lower and upper bounds on their squared distances, each (Q, C).

        The rows are those with the smallest lower bounds, in ascending order. If fewer than C rows are
        eligible, the remaining bounds are infinite.
        """
        scores = self._compute_scores(torch.from_numpy(queries).to(self._offsets.device))
        same_group = self._group_members[self._groups[queries]].nonzero()
        scores[tuple(torch.from_numpy(index).long() for index in same_group)] = -torch.inf
        top_scores, indices = (
            tensor.cpu().numpy() for tensor in _select_top(scores, min(candidate_count, scores.shape[1]))
        )
        query_norms = self._squared_norms[queries, None]
        lower = (1 - self._relative_error) * query_norms - 2 * top_scores.astype(np.float64)
        return indices, lower, lower + 2 * self._relative_error * (query_norms + self._squared_norms[indices])


class BlockedFilter(CandidateFilter):
    """Stores a centered copy of `unit_rows` in `dtype`, and multiplies it by each block of queries."""

    def __init__(
        self, unit_rows: UnitRows, groups: np.ndarray, dtype: type[np.floating], device: str | torch.device
    ) -> None:
        sample_count, feature_dim = unit_rows.shape
        center, squared_norms = _estimate_center(unit_rows), np.zeros(_get_padded_count(sample_count))
        column_slices = _split_columns(feature_dim, MAX_BLOCK_COLUMN_COUNT)
        column_blocks = [
            np.zeros((len(squared_norms), columns.stop - columns.start), dtype) for columns in column_slices
        ]
        for rows in iterate_row_chunks(sample_count, feature_dim):
            centered = unit_rows[rows]
            centered -= center
            for columns, block in zip(column_slices, column_blocks, strict=True):
                block[:sample_count][rows] = centered[:, columns]
            squared_norms[:sample_count][rows] = np.einsum("nd,nd->n", centered, centered)
        self._column_blocks = [torch.from_numpy(block).to(device) for block in column_blocks]
        super().__init__(squared_norms, groups, _compute_error_bound(column_slices, dtype), dtype, device)

    def release_memory(self) -> None:
        self._column_blocks.clear()

    def _compute_scores(self, queries: torch.Tensor) -> torch.Tensor:
        first_block, *other_blocks = self._column_blocks
        with torch.autocast(queries.device.type, enabled=False):
            scores = linear(first_block[queries], first_block, self._offsets)
            for block in other_blocks:
                scores += linear(block[queries], block)
        return scores


class GramFilter(CandidateFilter):
    """Stores the float32 Gram matrix of the centered `unit_rows`, which must satisfy `_supports_gram`.

    It computes one triangle and normalizes each column block in float32 just before use. For D much
    larger than N, that takes about half the FLOPs of `BlockedFilter` and no copy of the features.
    """

    # The float32 normalization and centering have an error <= 2 epsilon per row, 4 epsilon per distance.
    DISTANCE_ERROR = 5 * FLOAT32_EPSILON

    def __init__(self, unit_rows: UnitRows, groups: np.ndarray, device: str | torch.device) -> None:
        sample_count, feature_dim = unit_rows.shape
        padded_count, column_slices = (
            _get_padded_count(sample_count),
            _split_columns(feature_dim, GRAM_BLOCK_COLUMN_COUNT),
        )
        center = _estimate_center(unit_rows).astype(np.float32)
        scales = (1 / unit_rows.norms[:, None]).astype(np.float32)
        gram = torch.zeros(padded_count, padded_count, dtype=torch.float32, device=device)
        with torch.autocast(gram.device.type, enabled=False):
            for columns in column_slices:
                centered = np.multiply(unit_rows.x[:, columns], scales, dtype=np.float32, order="C")
                centered -= center[columns]
                block = torch.from_numpy(centered).to(device)
                for start in range(0, sample_count, GRAM_PANEL_ROW_COUNT):
                    stop = min(start + GRAM_PANEL_ROW_COUNT, sample_count)
                    gram[:stop, start:stop] += linear(block[:stop], block[start:stop])
        self._gram = gram.triu_() + gram.triu(1).T
        squared_norms = self._gram.diagonal().double().cpu().numpy()
        # `_compute_error_bound` is twice the matmul's bound, which also covers these float32 norms.
        error_bound = _compute_error_bound(column_slices, np.float32)
        super().__init__(squared_norms, groups, error_bound, np.float32, device)

    def release_memory(self) -> None:
        del self._gram

    def _compute_scores(self, queries: torch.Tensor) -> torch.Tensor:
        return self._gram[queries] + self._offsets

    def find_candidates(
        self, queries: np.ndarray, candidate_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        indices, lower, upper = super().find_candidates(queries, candidate_count)
        lower = np.maximum(np.sqrt(np.maximum(lower, 0)) - self.DISTANCE_ERROR, 0) ** 2
        return indices, lower, (np.sqrt(upper) + self.DISTANCE_ERROR) ** 2


def create_candidate_filter(
    unit_rows: UnitRows, groups: np.ndarray, query_count: int, device: str | torch.device
) -> CandidateFilter:
    """Return the fastest filter whose bounds are valid for `query_count` queries on `device`."""
    backend = torch.backends.cuda if torch.device(device).type == "cuda" else torch.backends.mkldnn
    if backend.matmul.fp32_precision not in ("none", "ieee"):  # The process allows TF32 or bfloat16.
        return BlockedFilter(unit_rows, groups, np.float64, device)
    if _supports_gram(unit_rows) and 2 * query_count > len(groups):
        return GramFilter(unit_rows, groups, device)
    return BlockedFilter(unit_rows, groups, np.float32, device)


def _supports_gram(unit_rows: UnitRows) -> bool:
    """Return whether the Gram matrix is smaller than the features, and float32 can normalize them."""
    sample_count, feature_dim = unit_rows.shape
    return (
        sample_count <= min(feature_dim, MAX_GRAM_SAMPLE_COUNT)
        and feature_dim > MAX_BLOCK_COLUMN_COUNT
        and np.can_cast(unit_rows.x.dtype, np.float32)
        and 1e-30 < unit_rows.norms.min() <= unit_rows.norms.max() < 1e30
    )


def _get_padded_count(sample_count: int) -> int:
    return math.ceil(sample_count / MAX_BIN_SIZE) * MAX_BIN_SIZE


def _split_columns(feature_dim: int, max_size: int) -> list[slice]:
    size = math.ceil(feature_dim / math.ceil(feature_dim / max_size))
    return [slice(start, min(start + size, feature_dim)) for start in range(0, feature_dim, size)]


def _compute_error_bound(column_slices: list[slice], dtype: type[np.floating]) -> float:
    """Return `relative_error` for any summation order. The second term covers the float64 squared norms."""
    operation_count = column_slices[0].stop + len(column_slices) + 7
    return operation_count * float(np.finfo(dtype).eps) + column_slices[-1].stop * float(np.finfo(float).eps)


def _estimate_center(unit_rows: UnitRows) -> np.ndarray:
    """Return the (D,) mean of about 100 rows. Distances do not depend on the center."""
    sample_count, feature_dim = unit_rows.shape
    subset = np.arange(0, sample_count, max(1, sample_count // 100))
    sums = (unit_rows[subset[rows]].sum(axis=0) for rows in iterate_row_chunks(len(subset), feature_dim))
    return sum(sums, np.zeros(feature_dim)) / len(subset)


def _select_top(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `scores.topk(count)`, searching only the `count` bins with the largest maxima.

    `amax` is vectorized and `topk` is not, so this is several times faster for long rows.
    """
    query_count, column_count = scores.shape
    bin_size = min(MAX_BIN_SIZE, 2 ** int(math.log2(column_count / count) / 2))
    bins = scores.view(query_count, bin_size, -1)  # Bin b has columns b, b + stride, b + 2 stride, ...
    stride = bins.shape[2]
    top_bins = bins.amax(dim=1).topk(count, sorted=False).indices
    values, positions = bins.gather(2, top_bins[:, None].expand(-1, bin_size, -1)).flatten(1).topk(count)
    return values, top_bins.gather(1, positions % count) + positions // count * stride
