import numpy as np
import pytest
from metrics import reference
from numpy.testing import assert_allclose
from scipy import stats

from rayprh.errors import InputError
from rayprh.metrics import Estimate, overlap_estimate


def generate_graphs(rng, layer_count):
    return np.stack([reference.find_neighbors(rng.standard_normal((40, 3)), 6) for _ in range(layer_count)])


@pytest.mark.parametrize("layers_b", [1, 3])
def test_overlap_estimate_matches_reference_jackknife(layers_b):
    rng = np.random.default_rng(0)
    a, b, episodes = generate_graphs(rng, 3), generate_graphs(rng, layers_b), rng.choice([9, 2, 40, 7], 40)

    def compute_leave_one_out(episode):
        edges_a, edges_b = (
            {
                (layer, i, j)
                for layer in range(3)
                for i in range(40)
                for j in graphs[layer % len(graphs), i]
                if episode not in (episodes[i], episodes[j])
            }
            for graphs in (a, b)
        )
        return 2 * len(edges_a & edges_b) / (len(edges_a) + len(edges_b))

    estimate, leave_one_out = (
        overlap_estimate(a, b, episodes),
        np.array([compute_leave_one_out(e) for e in (2, 7, 9, 40)]),
    )
    assert estimate.value == pytest.approx(compute_leave_one_out(None))
    assert_allclose(estimate.influence, (leave_one_out.mean() - leave_one_out) * np.sqrt(3 / 4))
    assert_allclose(overlap_estimate(b, a, episodes).influence, estimate.influence)
    expected = stats.t.interval(0.9, 3, estimate.value, np.sqrt(3) * leave_one_out.std())
    assert estimate.interval(0.9) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("other_episodes_only", [False, True])
@pytest.mark.parametrize(("count", "length", "trial_count"), [(10, 12, 300), (40, 5, 200), (200, 2, 120)])
def test_intervals_cover_values_and_paired_differences(count, length, trial_count, other_episodes_only):
    rng = np.random.default_rng(1)
    episodes = np.arange(count).repeat(length)
    groups = episodes if other_episodes_only else None
    values, differences = [], []
    for _ in range(trial_count):
        state, noise_a, noise_b = (reference.generate_states(rng, [length] * count) for _ in range(3))
        anchor, early, late = (
            reference.build_unordered_graph(state + noise, groups=groups)
            for noise in (0.3 * noise_a, 0.3 * noise_b, 0.2 * noise_b)
        )
        values.append(overlap_estimate(anchor, early, episodes))
        differences.append(overlap_estimate(anchor, late, episodes) - values[-1])
    for estimates in (values, differences):
        observed = np.array([estimate.value for estimate in estimates])
        low, high = np.transpose([estimate.interval() for estimate in estimates])
        assert np.mean((low <= observed.mean()) & (observed.mean() <= high)) >= 0.92
        assert np.mean([estimate.standard_error for estimate in estimates]) < 1.6 * observed.std()


def test_estimate_arithmetic_is_linear_in_influence():
    a, b = Estimate(0.5, [0.1, -0.1]), Estimate(0.2, [0.04, -0.04])
    combined = np.float64(2) * (sum([a, b]) / 2) - b * 3 + (1 - a) - 0.1
    assert combined.value == pytest.approx(0.5)
    assert_allclose(combined.influence, [-0.08, 0.08])
    assert (a - a).interval() == (0, 0)
    with pytest.raises(InputError, match="2 and 3 episodes"):
        a + Estimate(0, np.zeros(3))


def test_interval_is_nan_for_one_episode():
    a, b = generate_graphs(np.random.default_rng(2), 2)
    estimate = overlap_estimate(a, b, np.zeros(40))
    assert estimate.value == pytest.approx(reference.compute_overlap(a, b))
    assert np.isnan(estimate.interval()).all()
