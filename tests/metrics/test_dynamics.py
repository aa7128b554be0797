import numpy as np
import pytest
from metrics import reference

from rayprh.errors import InputError
from rayprh.metrics import compute_dynamics_alignment, estimate_dynamics_alignment

RNG = np.random.default_rng(0)
STATES, ACTIONS = RNG.uniform(-1, 1, (300, 2)), RNG.standard_normal((300, 2))


def embed_points(points, seed):
    rng = np.random.default_rng(seed)
    return np.cos(points @ rng.standard_normal((points.shape[1], 64)) + rng.uniform(0, 2 * np.pi, 64))


def embed_next_states(step_size, seed):
    return [embed_points(STATES + sign * step_size * ACTIONS, seed) for sign in (1, -1)]


def test_dynamics_alignment_matches_definition():
    (a, a_negated), (b, b_negated) = embed_next_states(0.3, 1), embed_next_states(0.2, 2)
    terms = [(a, b, 1), (a_negated, b_negated, 1), (a, b_negated, -1), (a_negated, b, -1)]
    expected = sum(sign * reference.mutual_knn(x, y, 7) for x, y, sign in terms) / 2
    graphs = [reference.find_neighbors(x, 7) for x in (a, a_negated, b, b_negated)]
    assert compute_dynamics_alignment(a, a_negated, b, b_negated, k=7) == pytest.approx(expected)
    assert estimate_dynamics_alignment(*graphs, None).value == pytest.approx(expected)


def test_reversed_dynamics_negate_dynamics_alignment():
    shared = compute_dynamics_alignment(*embed_next_states(0.3, 1), *embed_next_states(0.3, 2))
    assert shared > 0.5
    assert compute_dynamics_alignment(*embed_next_states(0.3, 1), *embed_next_states(-0.3, 2)) == -shared


def test_concatenated_inputs_have_zero_dynamics_alignment():
    a, b = ([np.hstack([embed_points(STATES, seed), sign * ACTIONS]) for sign in (1, -1)] for seed in (1, 2))
    assert reference.mutual_knn(a[0], b[0]) > 0.5
    assert compute_dynamics_alignment(*a, *b) == 0


@pytest.mark.parametrize(
    ("b_negated", "message"), [(STATES[1:], "300 and 299 rows"), (STATES * np.nan, "NaN .* b_negated")]
)
def test_invalid_argument_raises_input_error(b_negated, message):
    with pytest.raises(InputError, match=message):
        compute_dynamics_alignment(STATES, STATES, STATES, b_negated)
