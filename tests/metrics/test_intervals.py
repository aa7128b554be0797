import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from rayprh.errors import InputError
from rayprh.metrics.intervals import mean_interval, paired_difference, wilson


@pytest.mark.parametrize(("successes", "n"), [(0, 1), (0, 50), (17, 50), (50, 50)])
def test_wilson_matches_scipy(successes, n):
    expected = stats.binomtest(successes, n).proportion_ci(0.9, "wilson")
    assert wilson(successes, n, 0.9) == pytest.approx(tuple(expected))


def test_continuous_outcomes_match_scipy():
    a, b = np.random.default_rng(0).random((2, 20))
    test = stats.ttest_rel(a, b)
    assert paired_difference(a, b) == pytest.approx(
        ((a - b).mean(), *test.confidence_interval(), test.pvalue)
    )
    assert mean_interval(a, 0.8) == pytest.approx(tuple(stats.ttest_1samp(a, 0).confidence_interval(0.8)))
    assert np.isnan(mean_interval([3.0])).all()


def test_binary_outcomes_use_exact_mcnemar_test():
    result = paired_difference([True] * 9 + [False] * 2 + [True] * 9, [False] * 9 + [True] * 11)
    assert result.difference == pytest.approx(0.35)
    assert result.p_value == pytest.approx(stats.binomtest(9, 11).pvalue)


@pytest.mark.parametrize("task_count", [10, 50])
@pytest.mark.parametrize(("win", "loss"), [(0.02, 0.0), (0.1, 0.1), (0.3, 0.05), (0.8, 0.02)])
def test_binary_interval_has_nominal_coverage(task_count, win, loss):
    coverage = 0
    for win_count in range(task_count + 1):
        for loss_count in range(task_count + 1 - win_count):
            counts = [win_count, loss_count, task_count - win_count - loss_count]
            result = paired_difference(np.repeat([1, 0, 0], counts), np.repeat([0, 1, 0], counts))
            if result.low <= win - loss <= result.high:
                coverage += stats.multinomial.pmf(counts, task_count, [win, loss, 1 - win - loss])
    assert coverage >= 0.93


@pytest.mark.parametrize("outcomes", [[0, 0], [1, 0], [1 / 3, 1]])
def test_identical_rates_have_nonzero_interval_width(outcomes):
    difference, low, high, p_value = paired_difference(outcomes * 25, outcomes * 25)
    assert (difference, p_value) == (0, 1)
    assert -0.1 < low < 0 < high < 0.1


def test_constant_differences_use_sign_test():
    distances = np.arange(2.0, 8.0)
    assert paired_difference(distances, distances) == (0, 0, 0, 1)
    assert paired_difference(distances + 0.1, distances) == pytest.approx((0.1, 0.1, 0.1, 2 / 2**6))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (wilson, (0, 0), "0 trials"),
        (wilson, (6, 5), "6 successes"),
        (wilson, (1, 5, 95), "between 0 and 1"),
        (mean_interval, ([],), "non-empty"),
        (mean_interval, ([1, np.nan],), "NaN"),
        (paired_difference, ([1, 0], [1]), "same tasks"),
    ],
)
def test_invalid_arguments_raise_input_error(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)


@pytest.mark.integration
def test_importing_metrics_does_not_import_torch():
    code = "import sys, rayprh.metrics.intervals; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
