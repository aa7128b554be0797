"""Conformance checks of the environment interface."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import check_env

from rayprh.config.builtin_envs import DEFAULT_GOAL_STEPS
from rayprh.envs.base import Trajectory, World, sample_unsolved_task
from rayprh.envs.gymnasium_adapter import adapt_env
from rayprh.envs.validation import validate_array
from rayprh.errors import InputError

EPISODE_COUNT = 3
EPISODE_LENGTH = 12


def check_world(env: gymnasium.Env) -> None:
    """Raise `InputError` naming the first violation, unless `env` supports collection and planning."""
    with _label_errors("interface"):
        world = adapt_env(env)
    with _label_errors("seeding"):
        episodes = [_check_seeding(world, seed) for seed in range(EPISODE_COUNT)]
    with _label_errors("restoring a state"):
        for seed in range(EPISODE_COUNT):
            _check_restore(world, seed)
    with _label_errors("rendering"):
        _check_rendering(world, episodes)
    with _label_errors("simulating plans"):
        _check_simulate(world, episodes[0])
    with _label_errors("tasks"):
        rng = np.random.default_rng(0)
        _check_tasks(world, [world.record(rng, DEFAULT_GOAL_STEPS + 1) for _ in range(EPISODE_COUNT)])
    with _label_errors("coverage"):
        points = validate_array(world.coverage_points(episodes[0].states), ("M", 2), "coverage_points")
        _require_condition(((points >= 0) & (points <= 1)).all(), "coverage_points must lie in [0, 1]")
    with _label_errors("Gymnasium's checker"), warnings.catch_warnings():
        # Its warnings are recommendations for reinforcement learning, such as normalized actions.
        warnings.simplefilter("ignore")
        check_env(env, skip_render_check=True)


def _run_episode(world: World, seed: int) -> tuple[Trajectory, list[dict[str, np.ndarray]]]:
    """Run the data policy from `seed`, and return the trajectory and each state's observation."""
    observation, info = world.reset(seed=seed)
    policy = world.data_policy(np.random.default_rng(seed))
    states, actions, observations = [], [], []
    for _ in range(EPISODE_LENGTH):
        _require_condition(
            observation in world.observation_space, "an observation lies outside the observation space"
        )
        observations.append(observation)
        states.append(validate_array(info["state"], (world.state_size,), 'info["state"]'))
        actions.append(validate_array(policy(world.state), (world.action_size,), "the data policy's action"))
        observation, *_, info = world.step(actions[-1])
    return Trajectory(np.array(states), np.array(actions)), observations


def _check_seeding(world: World, seed: int) -> Trajectory:
    first, second = (_run_episode(world, seed)[0] for _ in range(2))
    _require_condition(
        np.array_equal(first.states[0], second.states[0]),
        "two resets with one seed gave different states; sample only from self.np_random",
    )
    _require_condition(
        np.array_equal(first.actions[0], second.actions[0]),
        "the data policy gave different actions from one generator; sample only from its rng argument",
    )
    _require_condition(
        np.array_equal(first.states, second.states) and np.array_equal(first.actions, second.actions),
        "an episode did not replay exactly from its seed",
    )
    return first


def _check_restore(world: World, seed: int) -> None:
    (states, actions), observations = _run_episode(world, seed)
    # In reverse order, so that any state outside info["state"] is stale.
    for step in reversed(range(EPISODE_LENGTH - 1)):
        observation, _ = world.reset(options={"state": states[step]})
        for key, expected in observations[step].items():
            _require_condition(
                np.array_equal(observation[key], expected),
                f'"{key}" differs after reset(options={{"state": s}}) from its original value in state s',
            )
        world.advance(actions[step])
        _require_condition(
            np.array_equal(world.state, states[step + 1]),
            'the same action gave a different state after reset(options={"state": s}); '
            'info["state"] must contain everything that the next step depends on',
        )


def _check_rendering(world: World, episodes: list[Trajectory]) -> None:
    frames = set()
    for state in np.concatenate([episode.states for episode in episodes]):
        world.restore(state)
        frames.add(world.draw().tobytes())
    _require_condition(len(frames) > 1, 'all frames are identical; "pixels" must depend on the state')


def _check_simulate(world: World, episode: Trajectory) -> None:
    states, actions = episode
    final_states = world.simulate(states[0], actions[None, :-1])
    _require_condition(
        np.array_equal(final_states, states[-1:]), "simulate and step give different final states"
    )
    # Solvers sample actions from an unbounded Gaussian.
    large_actions = np.random.default_rng(0).normal(
        actions.mean(axis=0), 10 * actions.std(axis=0), (2, *actions.shape)
    )
    validate_array(
        world.simulate(states[0], large_actions), (2, world.state_size), "the state after large actions"
    )
    world.advance(world.idle_action)


def _check_tasks(world: World, episodes: list[Trajectory]) -> None:
    start, goal = sample_unsolved_task(world, np.random.default_rng(0), episodes)
    repeated_task = sample_unsolved_task(world, np.random.default_rng(0), episodes)
    _require_condition(np.array_equal((start, goal), repeated_task), "one generator gave two different tasks")
    for state in (start, goal):
        world.reset(options={"state": state})
    start_value, goal_value = validate_array(
        [world.distance(start, goal), world.distance(goal, goal)], (2,), "distance"
    )
    _require_condition(goal_value < start_value, "distance must be lower at the goal than at the start")
    start_value, goal_value = validate_array(
        world.goal_cost(np.stack([start, goal]), goal), (2,), "goal_cost"
    )
    _require_condition(goal_value < start_value, "goal_cost must be lower at the goal than at the start")
    if controller := world.get_proprio_controller():
        validate_array(
            controller(world.proprio(), world.proprio()), (world.action_size,), "the controller's action"
        )
    _require_condition(
        world.solved(goal, goal) == world.has_success,
        "solved(goal, goal) must be true, unless has_success is False, when it must be false",
    )


def _require_condition(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextmanager
def _label_errors(check_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"invalid environment ({check_name}): {message}") from error
