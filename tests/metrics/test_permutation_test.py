from itertools import permutations

import numpy as np
import pytest
from metrics import reference

from rayprh.metrics import graph_overlap, null_p_value, permutation_null


def test_null_values_equal_overlaps_of_permuted_episodes():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 24, 3)), rng.standard_normal((24, 3))
    expected = {
        round(np.mean([reference.mutual_knn(x, np.vstack(shuffled), 5) for x in a]), 9)
        for shuffled in permutations(np.split(b, 3))
    }
    graphs_a, graph_b = np.stack([reference.find_neighbors(x, 5) for x in a]), reference.find_neighbors(b, 5)
    null = permutation_null(graphs_a, graph_b, np.arange(3).repeat(8), rng)
    assert null.shape == (200,)
    assert set(null.round(9)) == expected


def test_null_mean_equals_chance_for_independent_rows():
    rng = np.random.default_rng(1)
    graph = reference.build_unordered_graph(rng.standard_normal((201, 4)))
    null = permutation_null(graph, graph, None, rng)
    assert null.mean() == pytest.approx(10 / 200, abs=0.002)
    assert null_p_value(1.0, null) == 1 / 201


@pytest.mark.slow
@pytest.mark.parametrize("other_episodes_only", [False, True])
@pytest.mark.parametrize(("count", "min_length", "max_length"), [(10, 12, 12), (10, 5, 25), (30, 1, 9)])
def test_false_positive_rate_is_nominal_for_independent_episodes(
    count, min_length, max_length, other_episodes_only
):
    rng = np.random.default_rng(2)
    p_values = []
    for _ in range(200):
        lengths = rng.integers(min_length, max_length + 1, count)
        episodes = np.arange(count).repeat(lengths)
        groups = episodes if other_episodes_only else None
        a, b = (
            reference.build_unordered_graph(reference.generate_states(rng, lengths), groups=groups)
            for _ in range(2)
        )
        p_values.append(null_p_value(graph_overlap(a, b), permutation_null(a, b, episodes, rng, draws=19)))
    assert np.mean(np.array(p_values) <= 0.05) <= 0.09
    assert np.mean(p_values) == pytest.approx(0.525, abs=0.08)


def test_shared_state_is_detected_with_unequal_episode_lengths():
    rng = np.random.default_rng(3)
    lengths = rng.permutation(np.arange(5, 25))
    state, noise, unrelated = (reference.generate_states(rng, lengths) for _ in range(3))
    a, b = reference.build_unordered_graph(state), reference.build_unordered_graph(state + 0.2 * noise)
    null = permutation_null(a, b, np.arange(20).repeat(lengths), rng)
    assert null.max() < graph_overlap(a, b)
    assert null.mean() == pytest.approx(graph_overlap(a, reference.build_unordered_graph(unrelated)), abs=0.1)
