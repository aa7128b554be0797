"""The stitched models of a cell: their retention of planning performance, and the interchange test."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pandas as pd

from rayprh import tables
from rayprh.analysis.planning_results import PlanningResults, PolicyId
from rayprh.analysis.run_data import CellData
from rayprh.analysis.statistics import LEVEL, Effect, average_estimates, widen_by_seed_variance
from rayprh.config.stitch import StitchId
from rayprh.metrics import Estimate

_BOOTSTRAP_SAMPLE_COUNT = 4000


def get_stitch_policy(stitch: StitchId) -> PolicyId:
    """Return the policy that plans with `stitch`."""
    return PolicyId(stitch.env, stitch.name, "stitch")


def list_deepest_stitches(data: CellData, env: str) -> list[StitchId]:
    """Return each pair at its deepest split, a choice that does not depend on the results."""
    return [
        StitchId(env, front, back, max(depths)) for front, back, depths in data.sweep.get_stitch_pairs(env)
    ]


def get_endpoint_outcomes(
    planning: PlanningResults, stitch: StitchId, model: str, column: str
) -> pd.DataFrame:
    """Return `column` (tasks, seeds) of the unstitched `model`, at the seeds that `stitch` has."""
    seeds = planning.list_seeds(get_stitch_policy(stitch))
    return planning.get_matrix(PolicyId(stitch.env, model), column).filter(seeds).dropna(how="all")


@dataclass(frozen=True, eq=False)
class Retention:
    """The mean over stitches of a ratio of three policies' mean outcomes.

    The interval is a Bayesian bootstrap over tasks, widened by a jackknife over seeds.

    Attributes:
        outcomes: (tasks, seeds, stitches, 3).
        compute_terms: From the three means, the numerator and the denominator. The ratio is undefined
            unless the denominator is positive.
        is_rate: Whether outcomes are 0 or 1. Half a success and half a failure are then added to each
            bootstrap sample (Jeffreys' prior), so that a rate of 1 has nonzero variance.
    """

    outcomes: np.ndarray
    compute_terms: Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    is_rate: bool = True

    @property
    def unit_count(self) -> int:
        """The number of tasks."""
        return self.outcomes.shape[0]

    @property
    def seed_count(self) -> int:
        """The number of training seeds."""
        return self.outcomes.shape[1]

    def _compute_ratio(self, means: np.ndarray) -> np.ndarray:
        numerator, denominator = self.compute_terms(*np.moveaxis(means, -1, 0))
        return (numerator / np.where(denominator > 0, denominator, np.nan)).mean(axis=-1)

    @cached_property
    def _bootstrap_samples(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        weights = rng.exponential(size=(_BOOTSTRAP_SAMPLE_COUNT, self.unit_count))
        # Stitches share the prior's samples: separate samples would decorrelate identical stitches.
        successes, failures = rng.gamma(0.5, size=(2, _BOOTSTRAP_SAMPLE_COUNT, 1, 3)) * self.is_rate
        totals = weights.sum(axis=1)[:, None, None] + successes + failures
        return self._compute_ratio(
            (np.tensordot(weights, self.outcomes.mean(axis=1), 1) + successes) / totals
        )

    def compute_effect(self, level: float = LEVEL) -> Effect:
        """Return the ratio and its interval. The interval is unknown if the denominator may be 0."""
        if not self.outcomes.size:
            return Effect()
        seed_means = self.outcomes.mean(axis=0)
        value, tail = float(self._compute_ratio(seed_means.mean(axis=0))), (1 - level) / 2
        if math.isnan(value) or np.isnan(self._bootstrap_samples).mean() > tail:
            return Effect(value)
        low, high = np.nanquantile(self._bootstrap_samples, [tail, 1 - tail])
        effect = Effect(value, min(float(low), value), max(float(high), value))
        if (count := self.seed_count) == 1:
            return effect
        leave_one_out = self._compute_ratio((seed_means.sum(axis=0) - seed_means) / (count - 1))
        return widen_by_seed_variance(effect, count * value - (count - 1) * leave_one_out, level)


def _stack_outcomes(matrices: Sequence[pd.DataFrame]) -> np.ndarray:
    """Return (tasks, seeds, stitches, 3) from three matrices per stitch, on their common tasks and seeds."""
    seeds = reduce(pd.Index.intersection, (matrix.columns for matrix in matrices))
    if seeds.empty:
        return np.empty((0, 0, 0, 3))
    values = pd.concat([matrix[seeds] for matrix in matrices], axis=1, join="inner").dropna().to_numpy(float)
    return values.reshape(len(values), len(matrices) // 3, 3, len(seeds)).transpose(0, 3, 1, 2)


def compute_paper_terms(
    stitched: np.ndarray, front: np.ndarray, back: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numerator and denominator of the paper's retention."""
    return stitched, front * back


def estimate_retention(planning: PlanningResults, stitches: Sequence[StitchId]) -> Retention:
    """Return the paper's retention, stitched success / (front success x back success), over `stitches`."""
    matrices = [
        matrix
        for stitch in stitches
        for matrix in (
            planning.get_matrix(get_stitch_policy(stitch), "success"),
            *(
                get_endpoint_outcomes(planning, stitch, name, "success")
                for name in (stitch.front, stitch.back)
            ),
        )
    ]
    return Retention(_stack_outcomes(matrices), compute_paper_terms)


def estimate_retention_over_random(planning: PlanningResults, stitch: StitchId) -> Retention:
    """Return (stitched - random) / (front - random), in the environment's score.

    It is 1 if the stitch's score equals its front model's, and 0 if it equals the random baseline's.
    """
    column = planning.get_score_name(stitch.env)
    stitched = planning.get_matrix(get_stitch_policy(stitch), column)
    random = planning.get_matrix(PolicyId(stitch.env, "random", "baseline"), column)
    random = pd.DataFrame(dict.fromkeys(stitched.columns, random.mean(axis=1)))
    outcomes = _stack_outcomes(
        [stitched, get_endpoint_outcomes(planning, stitch, stitch.front, column), random]
    )
    sign = 1 if column == "success" else -1
    return Retention(
        outcomes, lambda stitched, front, floor: (sign * (stitched - floor), sign * (front - floor)), sign > 0
    )


class InterchangeResults:
    """The interchange test's rows for one environment. `stitches` lists the measured pairs and depths."""

    def __init__(self, data: CellData, env: str) -> None:
        rows = data.get_table(tables.INTERCHANGE)
        self._estimates: dict[StitchId, dict[str, dict[int, Estimate]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        for row in rows[rows["env"] == env].itertuples():
            stitch = StitchId(env, row.front, row.back, int(row.depth))
            self._estimates[stitch][row.condition][row.seed] = Estimate(row.value, row.influence)
        self.stitches = list(self._estimates)

    def get_estimates(self, stitches: Sequence[StitchId]) -> dict[str, list[Estimate]]:
        """Return, by condition, the mean over `stitches` at each seed.

        Only the conditions and seeds that all of `stitches` have are included, so the lists are paired.
        """
        measured = [self._estimates.get(stitch, {}) for stitch in stitches]
        conditions = [name for name in measured[0] if all(name in by_condition for by_condition in measured)]
        seed_sets = [set(by_condition[name]) for by_condition in measured for name in conditions]
        seeds = sorted(set.intersection(*seed_sets)) if seed_sets else []
        return {
            name: [
                average_estimates([by_condition[name][seed] for by_condition in measured]) for seed in seeds
            ]
            for name in conditions
        }
