from pathlib import Path

import numpy as np
import pytest

from rayprh.envs import make_env, sample_unsolved_task

VECTORS = np.load(Path(__file__).parents[1] / "data" / "wall.npz")


@pytest.fixture
def wall():
    return make_env("wall")


@pytest.fixture(scope="module")
def episodes():
    wall, rng = make_env("wall"), np.random.default_rng(0)
    return tuple(map(np.array, zip(*(wall.record(rng, 50) for _ in range(60)), strict=True)))


def test_steps_and_collisions_match_the_reference(wall):
    for states, actions in zip(VECTORS["states"], VECTORS["actions"], strict=True):
        wall.reset(options={"state": states[0]})
        for state, action, next_state in zip(states[:-1], actions, states[1:], strict=True):
            contact = wall.advance(action)
            np.testing.assert_allclose(wall.state, next_state, atol=1e-3)
            assert contact == (np.abs(state + 2 * action - next_state).max() > 1e-3)


def test_frames_match_the_reference(wall):
    for states, frame in zip(VECTORS["states"], VECTORS["first_frames"], strict=False):
        observation, _ = wall.reset(options={"state": states[0]})
        # The agent covers few pixels, so a mean error would not detect a wrong position.
        assert np.abs(observation["pixels"].astype(int) - frame).max() <= 2


@pytest.mark.parametrize(
    ("start", "action", "end"),
    [
        ((10, 59), (0, 1), (10.5, 59.5)),  # Exactly vertical: DINO-WM returns NaN.
        ((28, 10), (1, 0), (28.5, 10.5)),
        ((28, 30), (4, 0), (36, 30)),
        ((32, 33), (0, 1), (32.5, 33.5)),
        ((28, 30), (100, 0), (59.7, 30)),
    ],
)
def test_axis_aligned_step_ends_at_expected_position(wall, start, action, end):
    wall.restore(start)
    wall.advance(action)
    np.testing.assert_allclose(wall.state, end)


def test_success_threshold_is_exclusive(wall):
    goal = np.array([20.0, 20.0])
    assert wall.solved(np.array([20, 24.49]), goal)
    assert not wall.solved(np.array([20, 24.5]), goal)


def test_tasks_cross_the_wall_in_both_directions(wall):
    rng = np.random.default_rng(0)
    tasks = np.array([sample_unsolved_task(wall, rng, []) for _ in range(100)])
    xs = tasks[..., 0]
    assert xs.min(axis=1).max() <= 25.6
    assert xs.max(axis=1).min() >= 38.4
    assert 7.4 <= tasks.min() < tasks.max() <= 56.6
    assert 0.35 < (xs[:, 0] < xs[:, 1]).mean() < 0.65


def test_data_policy_crosses_door_in_both_directions(episodes):
    states, _ = episodes
    crossings = np.diff((states[..., 0] > 32).astype(int), axis=1)
    assert (crossings == 1).sum() > 20
    assert (crossings == -1).sum() > 20


def test_data_policy_matches_published_action_statistics(episodes):
    _, actions = episodes
    np.testing.assert_allclose(actions.mean(axis=(0, 1)), 0, atol=0.1)
    np.testing.assert_allclose(actions.std(axis=(0, 1)), 0.75, atol=0.07)
