"""Confidence intervals for success rates, means and paired comparisons.

`level` is the confidence level. Each function raises `InputError` if it is outside (0, 1), or if the
sample is empty or not finite.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special  # scipy.stats takes several times as long to import.

from rayprh.errors import InputError


class PairedDifference(NamedTuple):
    """The mean of a - b, its confidence interval, and the two-sided p-value for a mean of 0."""

    difference: float
    low: float
    high: float
    p_value: float


def wilson(successes: float, n: int, level: float = 0.95) -> tuple[float, float]:
    """Return the Wilson score interval for `successes` in `n` trials."""
    if n < 1 or not 0 <= successes <= n:
        raise InputError(f"cannot compute an interval for {successes} successes in {n} trials")
    z = float(special.ndtri(_get_upper_quantile(level)))
    center = (successes + z**2 / 2) / (n + z**2)
    radius = z * math.sqrt(successes * (n - successes) / n + z**2 / 4) / (n + z**2)
    return (0.0 if successes == 0 else center - radius, 1.0 if successes == n else center + radius)


def compute_t_interval(
    value: float, standard_error: float, unit_count: int, level: float = 0.95
) -> tuple[float, float]:
    """Return Student's t interval for an estimate from `unit_count` independent units; NaN for one unit."""
    radius = float(special.stdtrit(unit_count - 1, _get_upper_quantile(level))) * standard_error
    return value - radius, value + radius


def mean_interval(values: ArrayLike, level: float = 0.95) -> tuple[float, float]:
    """Return Student's t interval for the mean of independent `values` (N,); NaN for one value."""
    sample = _validate_sample(values)
    return compute_t_interval(float(sample.mean()), _compute_standard_error(sample), len(sample), level)


def paired_difference(a: ArrayLike, b: ArrayLike, level: float = 0.95) -> PairedDifference:
    """Compare the outcomes `a` (N,) and `b` (N,) of two methods on the same tasks, in the same order.

    Binary outcomes use the exact McNemar test and the Bonett-Price interval. Others use the paired t test.
    """
    first, second = _validate_sample(a), _validate_sample(b)
    if len(first) != len(second):
        raise InputError(f"paired outcomes require the same tasks, got {len(first)} and {len(second)}")
    outcomes, differences = np.concatenate([first, second]), first - second
    mean, task_count = float(differences.mean()), len(differences)
    # Constant differences have zero variance: the t statistic is undefined and its interval has zero width.
    is_constant = np.ptp(differences) <= 1e-12 * np.abs(outcomes).max()
    is_rate = outcomes.min() >= 0 and outcomes.max() <= 1
    if np.isin(outcomes, (0, 1)).all() or (is_constant and is_rate):
        interval = _compute_bonett_price_interval(differences, level)
        return PairedDifference(mean, *interval, _run_sign_test(differences))
    if is_constant:
        p_value = _run_sign_test(differences)
    else:
        p_value = 2 * float(special.stdtr(task_count - 1, -abs(mean) / _compute_standard_error(differences)))
    return PairedDifference(mean, *mean_interval(differences, level), p_value)


def _compute_bonett_price_interval(differences: np.ndarray, level: float) -> tuple[float, float]:
    """Return the Wald interval after appending the pseudo-observations +1 and -1."""
    padded = np.append(differences, (1, -1))
    radius = special.ndtri(_get_upper_quantile(level)) * padded.std() / math.sqrt(len(padded))
    return max(-1.0, float(padded.mean() - radius)), min(1.0, float(padded.mean() + radius))


def _run_sign_test(differences: np.ndarray) -> float:
    """Return the two-sided p-value. For binary outcomes this is the exact McNemar test."""
    positive_count, negative_count = int((differences > 0).sum()), int((differences < 0).sum())
    tail = special.bdtr(min(positive_count, negative_count), positive_count + negative_count, 0.5)
    return min(1.0, 2 * float(tail))


def _compute_standard_error(sample: np.ndarray) -> float:
    return float(sample.std(ddof=1)) / math.sqrt(len(sample)) if len(sample) > 1 else math.nan


def _get_upper_quantile(level: float) -> float:
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, got {level}")
    return (1 + level) / 2


def _validate_sample(values: ArrayLike) -> np.ndarray:
    sample = np.asarray(values, np.float64)
    if sample.ndim != 1 or len(sample) == 0:
        raise InputError(f"expected a non-empty list of numbers, got shape {sample.shape}")
    if not np.isfinite(sample).all():
        raise InputError("cannot compute an interval from values that include NaN or infinity")
    return sample
