import math

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from rayprh.analysis.statistics import (
    Effect,
    adjust_p_values,
    average_env_effects,
    combine_seed_estimates,
    estimate_task_contrast,
    estimate_task_mean,
)
from rayprh.analysis.stitching_results import Retention, compute_paper_terms
from rayprh.metrics import Estimate
from rayprh.metrics.intervals import wilson


def sample_successes(rng, task_effects, seed_count):
    """Return (tasks, seeds) outcomes with a true rate of 0.5."""
    rates = special.expit(task_effects + rng.normal(0, 0.7, seed_count))
    return pd.DataFrame(rng.random(rates.shape) < rates)


@pytest.mark.parametrize("seed_count", [1, 5])
def test_task_mean_with_identical_seeds_has_the_wilson_interval(seed_count):
    outcomes = pd.DataFrame(dict.fromkeys(range(seed_count), np.arange(30) < 21))
    assert estimate_task_mean(outcomes, is_rate=True) == pytest.approx((0.7, *wilson(21, 30)))


def test_intervals_cover_when_tasks_and_seeds_vary():
    rng, covered_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(300):
        task_effects = rng.normal(size=(100, 1))
        a, b = (sample_successes(rng, task_effects, 3) for _ in range(2))
        rate = estimate_task_mean(a, is_rate=True)
        difference = estimate_task_contrast([(1, a), (-1, b)], is_rate=True).compute_effect()
        covered_counts += (rate.low < 0.5 < rate.high, difference.low < 0 < difference.high)
    assert (covered_counts / 300 >= 0.92).all()


@pytest.mark.parametrize("seed_count", [1, 3])
def test_interval_at_one_minus_the_p_value_ends_at_zero(seed_count):
    rng = np.random.default_rng(seed_count)
    for _ in range(30):
        task_effects = rng.normal(size=(30, 1))
        a, b = (sample_successes(rng, task_effects, seed_count) for _ in range(2))
        statistic = estimate_task_contrast([(1, a), (-1, b)], is_rate=True)
        _, low, high = statistic.compute_effect(1 - statistic.p_value)
        assert min(abs(low), abs(high)) == pytest.approx(0, abs=1e-6)


def test_task_contrast_of_one_seed_is_the_paired_t_test():
    a, b = np.random.default_rng(0).random((2, 20))
    statistic = estimate_task_contrast([(1, pd.DataFrame(a)), (-1, pd.DataFrame(b))], is_rate=False)
    expected = stats.ttest_rel(a, b)
    assert statistic.p_value == pytest.approx(expected.pvalue)
    assert statistic.compute_effect()[1:] == pytest.approx(tuple(expected.confidence_interval()))


def test_seed_variance_dominates_when_episodes_agree():
    values, influence = [0.3, 0.5, 0.7], np.resize([1e-4, -1e-4], 20)
    statistic = combine_seed_estimates([Estimate(value, influence) for value in values])
    assert statistic.p_value == pytest.approx(stats.ttest_1samp(values, 0).pvalue, rel=1e-3)


def test_identical_seeds_keep_the_episode_interval():
    estimate = Estimate(0.5, np.resize([0.001, -0.001], 20))
    assert combine_seed_estimates([estimate] * 3).compute_effect() == pytest.approx(
        (0.5, *estimate.interval())
    )


def test_mean_over_environments_has_a_t_interval_over_environments():
    values = [0.007, -0.039, -0.103, -0.108, -0.117]
    effect = average_env_effects([Effect(value, value - 0.03, value + 0.03) for value in values])
    assert effect[1:] == pytest.approx(stats.t.interval(0.95, 4, np.mean(values), stats.sem(values)))


def test_mean_over_equal_environments_keeps_their_uncertainty():
    assert average_env_effects([Effect(0.2, 0.1, 0.3)] * 4) == pytest.approx((0.2, 0.15, 0.25))


def test_holm_adjustment_matches_a_worked_example():
    adjusted = adjust_p_values([0.04, math.nan, 0.01, 0.03, 0.005])
    np.testing.assert_allclose(adjusted, [0.06, math.nan, 0.03, 0.06, 0.02])


@pytest.mark.parametrize("seed_count", [1, 3])
def test_retention_interval_has_nominal_coverage(seed_count):
    rng, rates, covered_count = np.random.default_rng(0), np.array([0.6, 0.9, 0.8]), 0
    shape = (40, seed_count, 1, 3)
    for _ in range(100):
        uniform_samples = np.where(rng.random(shape) < 0.5, rng.random((40, 1, 1, 1)), rng.random(shape))
        effect = Retention((uniform_samples < rates).astype(float), compute_paper_terms).compute_effect()
        covered_count += effect.low < 0.6 / (0.9 * 0.8) < effect.high
    assert covered_count >= 91


def test_retention_of_one_has_nonzero_interval_width():
    effect = Retention(np.ones((10, 1, 1, 3)), compute_paper_terms).compute_effect()
    assert effect.value == 1 and effect.low < 0.9
