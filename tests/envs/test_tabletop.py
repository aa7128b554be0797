import numpy as np
import pytest
from scipy.spatial.distance import pdist

from rayprh.envs import make_env, sample_unsolved_task
from rayprh.envs.geometry import compute_chamfer_distance

TABLE_HALF_SIZE = (3.5, 4.5)


@pytest.fixture(params=["rope", "granular"])
def env(request):
    return make_env(request.param)


def push_against_boundary(env, push_count=30):
    """Return the particle centers (push_count, P, 2) after long pushes toward the corners."""
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    particle_positions = []
    for _ in range(push_count):
        target = rng.choice(env.state.reshape(-1, 2))
        direction = rng.normal(size=2) + np.sign(target)
        direction /= np.linalg.norm(direction)
        env.advance([*(target - rng.uniform(0, 2) * direction), *(target + 8 * direction)])
        particle_positions.append(env.state.reshape(-1, 2))
    assert (np.abs(particle_positions).max(axis=(0, 1)) > np.subtract(TABLE_HALF_SIZE, 0.2)).all()
    return np.array(particle_positions)


def test_rope_keeps_length_and_stays_on_table():
    particles = push_against_boundary(make_env("rope"))
    lengths = np.linalg.norm(np.diff(particles, axis=1), axis=2).sum(axis=1)
    np.testing.assert_allclose(lengths, 3.75, rtol=0.01)
    assert (np.abs(particles) < TABLE_HALF_SIZE).all()


def test_rope_bends_around_tool():
    rope = make_env("rope")
    rope.restore(rope.template.ravel())
    assert rope.advance([-1, -0.125, 2, -0.125])
    particles = rope.state.reshape(-1, 2)
    assert particles[12:14, 0].min() > 2.1
    assert particles[[0, -1], 0].max() < 1.2
    np.testing.assert_allclose(np.linalg.norm(np.diff(particles, axis=0), axis=1), 0.15, rtol=0.01)


def test_grains_do_not_overlap_or_leave_table():
    granular = make_env("granular")
    grains = push_against_boundary(granular)
    assert (np.abs(grains) < TABLE_HALF_SIZE).all()
    contact_distances = pdist(granular.radii[:, None], lambda a, b: (a + b).item())
    assert min((pdist(centers) / contact_distances).min() for centers in grains) > 0.8


def test_grains_do_not_pass_through_tool():
    granular = make_env("granular")
    granular.reset()
    granular.advance([-3, 0, 1, 0])
    x, y = granular.state.reshape(-1, 2).T
    assert not ((np.abs(y) < 0.45) & (x < 1)).any()
    assert (x > 1.1).sum() >= 40


def test_state_changes_only_if_push_reaches_particle(env):
    env.restore(env.template.ravel())
    nearest = env.template[:, 0].min()
    for action in (env.idle_action, [-3, 0, nearest - 0.25, 0]):
        assert not env.advance(action)
        np.testing.assert_array_equal(env.state, env.template.ravel())
    assert env.advance([-3, 0, nearest, 0])
    assert np.abs(env.state - env.template.ravel()).max() > 0.05


def test_default_policy_pushes_from_free_position_to_center(env):
    states, actions = env.record(np.random.default_rng(0), 20)
    distances = np.linalg.norm(states.reshape(20, -1, 2) - actions[:, None, :2], axis=2)
    assert distances.min() > 0.2
    assert np.abs(actions[:, 2:]).max() <= 1.5
    assert np.diff(states, axis=0).any(axis=1).all()


@pytest.mark.parametrize(
    ("name", "scales", "degrees"), [("rope", (1, 1), (0, 90)), ("granular", (0.6, 0.9), (0, 0))]
)
def test_goal_is_similarity_transform_of_template(name, scales, degrees):
    env, rng = make_env(name), np.random.default_rng(0)
    held_out = [env.record(rng, 3)]
    starts, goals = zip(*(sample_unsolved_task(env, rng, held_out) for _ in range(200)), strict=True)
    assert {start.tobytes() for start in starts} == {state.tobytes() for state in held_out[0].states}
    # As complex numbers, goal = factor * template + shift.
    factors, shifts = np.polyfit(env.template.ravel().view(complex), np.array(goals).view(complex).T, 1)
    np.testing.assert_allclose(np.percentile(np.abs(factors), [0, 100]), scales, atol=0.01)
    np.testing.assert_allclose(np.percentile(np.angle(factors, deg=True), [0, 100]), degrees, atol=3)
    np.testing.assert_allclose(np.abs(shifts.real), np.abs(shifts.imag), atol=1e-9)
    assert 0.9 < np.abs(shifts.real).max() <= 1
    assert not env.solved(goals[0], goals[0])


def test_with_misses_policy_includes_misses_and_contacts(env):
    rng = np.random.default_rng(0)
    states = np.array([env.record(rng, 10, "with_misses").states for _ in range(5)])
    assert 0.08 < 1 - np.diff(states, axis=1).any(axis=2).mean() < 0.5


def test_chamfer_distance_sums_both_unsquared_means():
    assert compute_chamfer_distance(np.array([[0, 0]]), np.array([[3, 4], [0, 11]])) == 5 + (5 + 11) / 2
