from pathlib import Path

import numpy as np
import pytest

from rayprh.envs import Trajectory, make_env
from rayprh.envs.geometry import wrap_angles

VECTORS = np.load(Path(__file__).parents[1] / "data" / "pusht.npz")


@pytest.fixture
def pusht():
    return make_env("pusht")


def test_episodes_match_the_reference(pusht):
    for start, actions, states in zip(
        *(VECTORS[k] for k in ("reset_states", "actions", "states")), strict=True
    ):
        pusht.reset(options={"state": start})
        for action, expected in zip(actions, states[1:], strict=True):
            pusht.advance(action)
            np.testing.assert_allclose(pusht.state, expected, atol=0.01)
            np.testing.assert_allclose(pusht.proprio(), expected[[0, 1, 5, 6]], atol=0.01)


def test_frames_match_the_reference(pusht):
    for start, frame in zip(VECTORS["reset_states"], VECTORS["first_frames"], strict=False):
        observation, _ = pusht.reset(options={"state": start})
        errors = np.abs(observation["pixels"].astype(int) - frame)
        assert errors.mean() < 1
        # The reference has no antialiasing. A wrong agent position would change at least 100 pixels.
        assert (errors.max(axis=2) > 100).sum() < 40


@pytest.mark.parametrize(
    ("change", "solved"),
    [
        ((10, 10, 10, 9.99, 0, 0, 0), True),
        ((10, 10, 10, 10, 0, 0, 0), False),  # The threshold applies to the agent and block jointly.
        ((0, 0, 0, 0, np.pi / 9 - 1e-6, 300, 300), True),
        ((0, 0, 0, 0, np.pi / 9 + 1e-6, 0, 0), False),
        ((0, 0, 0, 0, 2 * np.pi - np.pi / 9 + 1e-6, 0, 0), True),
        ((0, 0, 0, 0, 2 * np.pi - np.pi / 9 - 1e-6, 0, 0), False),
    ],
)
def test_success_boundary(pusht, change, solved):
    goal = np.array([100, 100, 300, 300, 0.1, 0, 0])
    assert pusht.solved(goal + change, goal) is solved


def test_goal_cost_is_equal_at_both_thresholds(pusht):
    goal = np.array([100, 100, 300, 300, 0.1, 0, 0])
    changes = np.array([[0, 0, 20, 0, 0, 0, 0], [0, 0, 0, 0, 2 * np.pi - np.pi / 9, 0, 0]])
    np.testing.assert_allclose(pusht.goal_cost(goal + changes, goal), 20)


def test_goal_is_result_of_25_held_out_actions(pusht):
    episode = Trajectory(VECTORS["states"][0], np.vstack([VECTORS["actions"][0], [9, 9]]))
    start, goal = pusht.sample_task(np.random.default_rng(0), [episode])
    np.testing.assert_allclose([start, goal], episode.states[[0, 25]], atol=0.01)


def test_wall_resolves_overlap_with_block(pusht):
    pusht.restore([400, 400, 200, 3, 0, 0, 0])
    assert pusht.advance([0, 0])
    assert pusht.state[3] > 4


def test_default_policy_has_documented_statistics(pusht):
    rng = np.random.default_rng(0)
    states, actions = map(np.array, zip(*(pusht.record(rng, 200) for _ in range(15)), strict=True))
    block_moved = np.abs(np.diff(states[..., 2:4], axis=1)).max(axis=2) > 0.1
    assert block_moved.mean() > 0.4
    assert 5 < states[..., :4].min() < states[..., :4].max() < 506
    np.testing.assert_allclose(actions.mean(axis=(0, 1)), 0, atol=0.02)
    np.testing.assert_allclose(actions.std(axis=(0, 1)), 0.2, atol=0.03)


def test_goal_steps_sets_number_of_replayed_actions(pusht):
    episode = Trajectory(VECTORS["states"][0, :11], VECTORS["actions"][0, :11])
    pusht.set_goal_steps(4)
    start, goal = pusht.sample_task(np.random.default_rng(0), [episode])
    start_index = episode.states.tolist().index(start.tolist())
    np.testing.assert_allclose(goal, episode.states[start_index + 4], atol=0.01)


def test_block_success_ignores_the_agent(pusht):
    goal = np.array([100, 100, 300, 300, 0.1, 0, 0])
    start, state = goal + np.array([[0, 0, 21, 0, 0, 0, 0], [200, 0, 19, 0, 0.3, 0, 0]])
    expected = {"block_solved": True, "block_solved_at_start": False}
    assert pusht.compute_extra_scores(start, state, goal) == expected


@pytest.mark.parametrize("episode_count", [pytest.param(400, marks=pytest.mark.slow), 60])
def test_goal_directed_policy_matches_demonstration_statistics(pusht, episode_count):
    rng = np.random.default_rng(1)
    states = np.array([pusht.record(rng, 125, "goal_directed").states for _ in range(episode_count)])
    changes = states[:, 25:] - states[:, :-25]
    actual = [
        np.median(np.linalg.norm(changes[..., 2:4], axis=2)),
        np.degrees(np.median(np.abs(wrap_angles(changes[..., 4])))),
        *states[..., 2:4].std(axis=(0, 1)),
        states[..., 4].mean(),
    ]
    # The same statistics of the 206 demonstrations published with Diffusion Policy (Chi et al., 2023).
    np.testing.assert_allclose(actual, [28.6, 13.0, 63.9, 65.9, 1.82], rtol=0.25)
