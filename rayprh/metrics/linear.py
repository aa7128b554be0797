"""Metrics of global linear similarity. Shapes: `a` is (N, Da) and `b` is (N, Db).

Each uses an N x N or a D x D Gram matrix, whichever is smaller, and raises `InputError` for non-finite
features, unequal sample counts or too few samples.
"""

import numpy as np
from scipy import linalg

from rayprh.errors import InputError
from rayprh.metrics.features import Array, normalize_and_center, validate_pair
from rayprh.metrics.hsic import MIN_SAMPLE_COUNT, compute_unbiased_hsic, normalize_hsic
from rayprh.metrics.registry import FeaturePair, register_metric

# An eigenvalue below this fraction of the largest is attributed to float32 rounding.
RANK_TOLERANCE = 1e-11
SVCCA_COMPONENT_COUNT = 10


@register_metric("CKA")
def cka(a: Array, b: Array) -> float:
    """Return the linear centered kernel alignment of the L2-normalized rows."""
    x, y = map(normalize_and_center, validate_pair(a, b))
    return normalize_hsic(*_compute_gram_traces(x, y))


@register_metric("Unbiased CKA")
def unbiased_cka(a: Array, b: Array) -> float:
    """Return linear CKA with the unbiased HSIC estimator: about 0 for independent features of any D."""
    x, y = map(normalize_and_center, validate_pair(a, b, MIN_SAMPLE_COUNT))
    trace_xy, trace_xx, trace_yy = _compute_gram_traces(x, y)
    diagonal_x, diagonal_y = np.einsum("nd,nd->n", x, x), np.einsum("nd,nd->n", y, y)

    def compute_hsic(trace: float, first: np.ndarray, second: np.ndarray) -> float:
        # The estimator is invariant to centering, after which off-diagonal row sums equal -diagonal.
        return compute_unbiased_hsic(trace - first @ second, -first, -second)

    return normalize_hsic(
        compute_hsic(trace_xy, diagonal_x, diagonal_y),
        compute_hsic(trace_xx, diagonal_x, diagonal_x),
        compute_hsic(trace_yy, diagonal_y, diagonal_y),
    )


def _compute_svcca(pair: FeaturePair) -> float:
    return svcca(pair.a, pair.b, min(SVCCA_COMPONENT_COUNT, len(pair.a) - 2))


@register_metric("SVCCA", _compute_svcca)
def svcca(a: Array, b: Array, components: int = SVCCA_COMPONENT_COUNT) -> float:
    """Return the mean canonical correlation of the first `components` principal components.

    Rows are L2-normalized and columns standardized first. A matrix of lower rank uses fewer components.
    """
    if components < 1:
        raise InputError(f"components must be positive, got {components}")
    bases = []
    for features in validate_pair(a, b, min_sample_count=components + 2):
        x = normalize_and_center(features)
        x /= x.std(axis=0, ddof=1) + 1e-8
        scores = compute_principal_components(x, components)
        bases.append(scores / np.linalg.norm(scores, axis=0))
    cosines = bases[0].T @ bases[1]
    return min(1.0, float(linalg.svdvals(cosines).mean())) if cosines.size else 0.0


def compute_principal_components(centered: np.ndarray, component_count: int) -> np.ndarray:
    """Return the (N, at most `component_count`) PCA scores of `centered` (N, D), by descending variance."""
    is_wide = centered.shape[1] > len(centered)
    gram = centered @ centered.T if is_wide else centered.T @ centered
    values, vectors = linalg.eigh(gram, subset_by_index=(max(0, len(gram) - component_count), len(gram) - 1))
    selected = np.flatnonzero(values > RANK_TOLERANCE * values[-1])[::-1]
    return vectors[:, selected] * np.sqrt(values[selected]) if is_wide else centered @ vectors[:, selected]


def _compute_gram_traces(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Return tr(KM), tr(KK) and tr(MM) for K = x x^T and M = y y^T."""
    if len(x) < x.shape[1] + y.shape[1]:
        gram_x, gram_y = x @ x.T, y @ y.T
        return float(np.vdot(gram_x, gram_y)), _sum_squares(gram_x), _sum_squares(gram_y)
    return _sum_squares(x.T @ y), _sum_squares(x.T @ x), _sum_squares(y.T @ y)


def _sum_squares(matrix: np.ndarray) -> float:
    return float(np.vdot(matrix, matrix))
