"""Intervals and tests over two crossed sources of variance: sampling units and training seeds.

A sampling unit is a planning task or a held-out episode. All models and seeds share the same units, so
differences are paired, and more seeds never count as more units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special  # Imports several times faster than scipy.stats.

from rayprh.metrics import Estimate
from rayprh.metrics.intervals import mean_interval, wilson

LEVEL = 0.95
_NEGLIGIBLE_VARIANCE = 1e-18


class Effect(NamedTuple):
    """A point estimate and its confidence interval. NaN means unknown."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def is_known(self) -> bool:
        """Whether there is a point estimate."""
        return not math.isnan(self.value)

    def clip(self, minimum: float, maximum: float) -> "Effect":
        """Return the effect with `value`, `low` and `high` clipped to [`minimum`, `maximum`]."""
        return Effect(*map(float, np.clip(self, minimum, maximum)))

    def to_columns(self, name: str) -> dict[str, float]:
        """Return the columns `name`, `name_low` and `name_high`."""
        return dict(zip((name, f"{name}_low", f"{name}_high"), self, strict=True))

    def __format__(self, format_spec: str) -> str:
        value, low, high = ("-" if math.isnan(number) else f"{number:z{format_spec}}" for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


@dataclass(frozen=True)
class Statistic:
    """An estimate whose interval and p-value come from one Student's t distribution, so that they agree.

    Attributes:
        value: The point estimate.
        standard_error: Over units and seeds together.
        degrees_of_freedom: By the Welch-Satterthwaite equation.
        unit_count: The number of tasks or episodes.
        seed_count: The smallest number of training seeds among the models involved.
        center_offset: The interval's center minus `value`.
        bounds: The range of possible values.
    """

    value: float = math.nan
    standard_error: float = math.nan
    degrees_of_freedom: float = math.nan
    unit_count: int = 0
    seed_count: int = 0
    center_offset: float = 0.0
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def compute_effect(self, level: float = LEVEL) -> Effect:
        """Return the estimate with its two-sided interval at confidence `level`."""
        radius = float(special.stdtrit(self.degrees_of_freedom, (1 + level) / 2)) * self.standard_error
        center = self.value + self.center_offset
        return Effect(self.value, center - radius, center + radius).clip(*self.bounds)

    @property
    def p_value(self) -> float:
        """Two-sided, for a true value of 0. It is below 1 - level exactly if that interval excludes 0."""
        distance = abs(self.value + self.center_offset)
        if self.standard_error == 0:
            return float(distance == 0)
        return 2 * float(special.stdtr(self.degrees_of_freedom, -distance / self.standard_error))


def _add_seed_variance(
    unit_variance: float, unit_degrees_of_freedom: float, seed_values: Sequence[ArrayLike]
) -> tuple[float, float]:
    """Return the total standard error and degrees of freedom. `seed_values` has one sample per model."""
    samples = [sample for sample in map(np.asarray, seed_values) if len(sample) > 1]
    seed_variance = float(sum(sample.var(ddof=1) / len(sample) for sample in samples))
    if seed_variance < _NEGLIGIBLE_VARIANCE or math.isnan(unit_variance):
        return math.sqrt(unit_variance), unit_degrees_of_freedom
    variance = unit_variance + seed_variance
    denominator = unit_variance**2 / unit_degrees_of_freedom + seed_variance**2 / (min(map(len, samples)) - 1)
    return math.sqrt(variance), variance**2 / denominator


def widen_by_seed_variance(effect: Effect, seed_values: ArrayLike, level: float = LEVEL) -> Effect:
    """Add the variance of the mean of `seed_values` (S,) to each side of an interval at `level`."""
    quantile = (1 + level) / 2

    def widen_radius(radius: float) -> float:
        unit_variance = (radius / float(special.ndtri(quantile))) ** 2
        standard_error, degrees_of_freedom = _add_seed_variance(unit_variance, math.inf, [seed_values])
        return float(special.stdtrit(degrees_of_freedom, quantile)) * standard_error

    value, low, high = effect
    return Effect(value, value - widen_radius(value - low), value + widen_radius(high - value))


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of one or more estimates from the same episodes."""
    return sum(estimates[1:], estimates[0]) / len(estimates)


def combine_seed_estimates(estimates: Sequence[Estimate]) -> Statistic:
    """Return the mean of one estimate per training seed, all from the same episodes."""
    if not estimates:
        return Statistic()
    mean = average_estimates(estimates)
    episode_count = len(mean.influence)
    variance = mean.standard_error**2 if episode_count > 1 else math.nan
    error = _add_seed_variance(variance, episode_count - 1, [[estimate.value for estimate in estimates]])
    return Statistic(mean.value, *error, episode_count, len(estimates))


def estimate_mean(values: ArrayLike) -> Effect:
    """Return the mean of independent `values` with Student's interval, ignoring NaN."""
    sample = np.asarray(values, float)
    sample = sample[np.isfinite(sample)]
    return Effect(float(sample.mean()), *mean_interval(sample, LEVEL)) if len(sample) else Effect()


def _compute_marginal_means(outcomes: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the means by task and by seed. Seed means are of residuals, since a seed may lack tasks."""
    values = outcomes.to_numpy(float)
    values = values[:, ~np.isnan(values).all(axis=0)]
    task_means = np.nanmean(values, axis=1)
    return task_means, np.nanmean(values - task_means[:, None], axis=0)


def estimate_task_mean(outcomes: pd.DataFrame, is_rate: bool) -> Effect:
    """Return the mean of non-negative `outcomes` (tasks, seeds).

    The interval is Wilson's if `is_rate`, or else Student's, widened by the variance between seeds.
    """
    if outcomes.empty:
        return Effect()
    task_means, seed_means = _compute_marginal_means(outcomes)
    bounds = wilson(task_means.sum(), len(task_means), LEVEL) if is_rate else mean_interval(task_means, LEVEL)
    effect = widen_by_seed_variance(Effect(float(task_means.mean()), *bounds), seed_means)
    return effect.clip(0, 1 if is_rate else math.inf)


def estimate_task_contrast(terms: Sequence[tuple[float, pd.DataFrame]], is_rate: bool) -> Statistic:
    """Return a weighted sum of policies' mean outcomes, paired on the tasks that all of them have.

    Args:
        terms: (weight, outcomes) of each policy; outcomes are (tasks, seeds). The weights sum to 0.
        is_rate: Whether outcomes are 0 or 1. Differences that are all in {-1, 0, 1}, or all equal, then
            get the Bonett-Price adjustment, without which equal outcomes would have zero variance.
    """
    tasks = terms[0][1].index
    for _, outcomes in terms[1:]:
        tasks = tasks.intersection(outcomes.index)
    if tasks.empty:
        return Statistic()
    marginals = [(weight, *_compute_marginal_means(outcomes.loc[tasks])) for weight, outcomes in terms]
    differences = np.sum([weight * task_means for weight, task_means, _ in marginals], axis=0)
    value = center = float(differences.mean())
    if is_rate and (np.isin(differences, (-1, 0, 1)).all() or np.ptp(differences) < 1e-12):
        padded = np.append(differences, (1, -1))
        center, variance, degrees_of_freedom = float(padded.mean()), padded.var() / len(padded), math.inf
    else:
        variance = differences.var(ddof=1) / len(tasks) if len(tasks) > 1 else math.nan
        degrees_of_freedom = len(tasks) - 1
    seed_values = [weight * seed_means for weight, _, seed_means in marginals]
    return Statistic(
        value,
        *_add_seed_variance(float(variance), degrees_of_freedom, seed_values),
        unit_count=len(tasks),
        seed_count=min(map(len, seed_values)),
        center_offset=center - value,
        bounds=(-1, 1) if is_rate else (-math.inf, math.inf),
    )


def average_env_effects(effects: Sequence[Effect]) -> Effect:
    """Return the mean of one effect per environment.

    The interval is Student's over environments, but never narrower than the individual intervals imply.
    """
    if len(effects) < 2:
        return effects[0] if effects else Effect()
    values, lows, highs = np.array(effects).T
    between = estimate_mean(values)
    below, above = (float(np.linalg.norm(radii)) / len(effects) for radii in (values - lows, highs - values))
    return between._replace(
        low=min(between.low, between.value - below), high=max(between.high, between.value + above)
    )


def adjust_p_values(p_values: ArrayLike) -> np.ndarray:
    """Return Holm's adjustment of `p_values` (N,). NaN entries stay NaN and are not counted."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    adjusted[order] = np.minimum(1, np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)))
    return adjusted
