"""Validation and row normalization of feature matrices."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from rayprh.errors import InputError

if TYPE_CHECKING:
    import torch

type Array = np.ndarray | torch.Tensor

CHUNK_ELEMENT_COUNT = 2**16  # The float64 temporaries of one chunk fit in the L2 cache.


def to_numpy(values: Array) -> np.ndarray:
    """Convert `values` to a host array, without a copy where possible."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        # NumPy has no bfloat16 or float8.
        return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
    return np.asarray(values)


def iterate_row_chunks(row_count: int, feature_dim: int) -> Iterator[slice]:
    """Yield row slices of about `CHUNK_ELEMENT_COUNT` elements that cover `row_count` rows."""
    step = max(1, CHUNK_ELEMENT_COUNT // feature_dim)
    return (slice(start, start + step) for start in range(0, row_count, step))


def validate_features(values: Array, name: str = "the features") -> np.ndarray:
    """Convert `values` to an (N, D) array.

    Raises:
        InputError: `values` is empty, not a matrix, not real or not finite. The message includes `name`.
    """
    x = to_numpy(values)
    if x.ndim != 2 or x.size == 0:
        raise InputError(f"expected a non-empty (samples, features) matrix for {name}, got shape {x.shape}")
    if x.dtype.kind not in "fiub":
        raise InputError(f"expected real numbers in {name}, got {x.dtype}")
    is_finite = np.concatenate([np.isfinite(x[rows]).all(axis=1) for rows in iterate_row_chunks(*x.shape)])
    if len(invalid_rows := np.flatnonzero(~is_finite)):
        raise InputError(
            f"NaN or infinity in {len(invalid_rows)} of {len(x)} rows of {name}, "
            f"first in row {invalid_rows[0]}"
        )
    return x


def validate_matrices(matrices: Mapping[str, Array], min_sample_count: int = 2) -> list[np.ndarray]:
    """Validate each named matrix, and require equal row counts of at least `min_sample_count`."""
    arrays = [validate_features(matrix, name) for name, matrix in matrices.items()]
    if len({len(x) for x in arrays}) > 1:
        raise InputError(
            f"expected equal sample counts, got {' and '.join(str(len(x)) for x in arrays)} rows"
        )
    if len(arrays[0]) < min_sample_count:
        raise InputError(f"this metric requires at least {min_sample_count} samples, got {len(arrays[0])}")
    return arrays


def name_pair(a: Array, b: Array) -> dict[str, Array]:
    """Return `a` and `b` under the names that error messages use."""
    return {"the first features": a, "the second features": b}


def validate_pair(a: Array, b: Array, min_sample_count: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Apply `validate_matrices` to `a` and `b`."""
    first, second = validate_matrices(name_pair(a, b), min_sample_count)
    return first, second


def encode_groups(labels: Array, sample_count: int) -> np.ndarray:
    """Return (N,) indices into the sorted distinct `labels`. Raise `InputError` unless `labels` is (N,)."""
    labels = to_numpy(labels)
    if labels.shape != (sample_count,):
        raise InputError(
            f"expected one episode label for each of {sample_count} rows, got shape {labels.shape}"
        )
    return np.unique(labels, return_inverse=True)[1]


class UnitRows:
    """A lazy view of `x` (N, D) with L2-normalized rows. Indexing computes the selected rows in float64.

    Zero rows are mapped to one additional axis: their cosine is 1 with each other and 0 with other rows.
    """

    def __init__(self, x: np.ndarray) -> None:
        self.x = x
        self.norms = np.concatenate([_compute_norms(x[rows]) for rows in iterate_row_chunks(*x.shape)])
        self._is_zero = self.norms == 0
        self._divisors = np.where(self._is_zero, 1.0, self.norms)
        self._has_zero_axis = bool(self._is_zero.any())
        self.shape = (len(x), x.shape[1] + self._has_zero_axis)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        unit_rows = np.divide(self.x[rows], self._divisors[rows, None], dtype=np.float64, order="C")
        return np.column_stack([unit_rows, self._is_zero[rows]]) if self._has_zero_axis else unit_rows


def normalize_and_center(x: np.ndarray) -> np.ndarray:
    """Return the L2-normalized rows of `x` (N, D) minus their mean, in float64."""
    unit_rows = UnitRows(x)[:]
    unit_rows -= unit_rows[0].copy()  # Unlike subtracting the mean, this makes a constant column exactly 0.
    unit_rows -= unit_rows.mean(axis=0)
    return unit_rows


def compute_edge_cosines(x: np.ndarray, graph: np.ndarray) -> np.ndarray:
    """Return the (N, k) cosines between each row of `x` (N, D) and its neighbors in `graph` (N, k)."""
    unit_rows = UnitRows(x)
    cosines = np.empty(graph.shape)
    for rows in iterate_row_chunks(*x.shape):
        queries = unit_rows[rows]
        for rank, neighbors in enumerate(graph[rows].T):
            cosines[rows, rank] = np.einsum("nd,nd->n", queries, unit_rows[neighbors])
    return cosines


def _compute_norms(x: np.ndarray) -> np.ndarray:
    rows = x.astype(np.float64, order="C")
    scale = np.ones(1)
    if x.itemsize > 4:  # Squares of float64 values can overflow or underflow. Scaling by 2^n is exact.
        scale = np.ldexp(0.5, np.frexp(np.abs(rows).max(axis=1))[1])
        rows /= scale[:, None]
    return scale * np.sqrt(np.square(rows, out=rows).sum(axis=1))


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Return the non-constant columns of `values` (N, D), each with mean 0 and variance 1."""
    centered, std = values - values.mean(axis=0), values.std(axis=0, dtype=float)
    is_variable = std > 1e-6 * np.abs(values).max(axis=0)
    return centered[:, is_variable] / std[is_variable]
