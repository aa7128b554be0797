import numpy as np
import pytest

from rayprh.envs import make_env


@pytest.fixture
def maze():
    return make_env("pointmaze")


def test_free_motion_matches_euler_integration_after_clipping(maze):
    position, velocity, force = np.array([0.8, 1.5]), np.array([1.0, 5.0]), np.array([-0.3, 1.0])
    for _ in range(5):
        velocity += 0.01 * (100 * force - velocity) / 4.19879
        position += 0.01 * velocity
    maze.restore([0.8, 1.5, 1.0, 9.0])
    assert not maze.advance([-0.3, 7.0])
    np.testing.assert_allclose(maze.state, [*position, *velocity], atol=1e-5)


@pytest.mark.parametrize(("y", "final_x"), [(0.8, 1.2), (2.8, 3.2)])
def test_inner_wall_stops_ball_except_in_top_corridor(maze, y, final_x):
    maze.restore([0.8, y, 0, 0])
    contacts = [maze.advance([1, 0]) for _ in range(60)]
    assert contacts[-1]
    np.testing.assert_allclose(maze.state[:2], [final_x, y], atol=0.01)


def test_success_threshold_ignores_velocity(maze):
    goal = np.array([1.0, 1.0, 0, 0])
    assert maze.solved(np.array([1.0, 1.499, 5, -5]), goal)
    assert not maze.solved(np.array([1.0, 1.5, 0, 0]), goal)


def test_data_policy_matches_published_statistics(maze):
    rng = np.random.default_rng(0)
    states, actions = map(np.concatenate, zip(*(maze.record(rng, 100) for _ in range(100)), strict=True))
    np.testing.assert_allclose(actions.std(axis=0), 0.577, atol=0.02)
    np.testing.assert_allclose(states.mean(axis=0), [1.813, 1.938, 0, 0], atol=0.25)
    np.testing.assert_allclose(states.std(axis=0), [1.006, 0.963, 1.680, 1.932], rtol=0.1)


def test_ball_is_rendered_at_its_position(maze):
    maze.restore([0.8, 2.8, 0, 0])
    rows, columns = np.nonzero(maze.draw()[..., 1] > 180)
    np.testing.assert_allclose([columns.mean(), rows.mean()], 55.5, atol=0.5)
