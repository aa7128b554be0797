"""The Hilbert-Schmidt independence criterion (HSIC), computed without dense Gram matrices."""

import math

import numpy as np

MIN_SAMPLE_COUNT = 4  # The unbiased estimator divides by N - 3.


def compute_unbiased_hsic(trace: float, column_sums: np.ndarray, row_sums: np.ndarray) -> float:
    """Return the estimator of Song et al. for kernel matrices K and M with zero diagonals.

    Args:
        trace: The trace of KM.
        column_sums: (N,) the column sums of K.
        row_sums: (N,) the row sums of M.
    """
    n = len(row_sums)
    totals = column_sums.sum() * row_sums.sum() / ((n - 1) * (n - 2))
    return float(trace + totals - 2 * (column_sums @ row_sums) / (n - 2)) / (n * (n - 3))


def normalize_hsic(hsic_ab: float, hsic_aa: float, hsic_bb: float) -> float:
    """Return hsic_ab / sqrt(hsic_aa * hsic_bb), or 0 if either representation is constant."""
    if hsic_aa <= 0 or hsic_bb <= 0:
        return 0.0
    scale = math.sqrt(hsic_aa * hsic_bb)
    # platonic-rep adds 1e-6. Unless clamped, that term reduces the score of nearly parallel rows to 0.
    return hsic_ab / (scale + min(1e-6, 2e-4 * scale))
