"""The interface of every environment, and the violations that `check_world` reports."""

import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rayprh.envs import ENV_NAMES, adapt_env, check_world, make_env, sample_unsolved_task
from rayprh.errors import InputError

Puck = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "my_world.py"))["Puck"]


def create_env(name):
    return adapt_env(Puck()) if name == "puck" else make_env(name)


@pytest.fixture(params=[*ENV_NAMES, "puck"])
def name(request):
    return request.param


def test_env_passes_check_world(name):
    check_world(Puck() if name == "puck" else make_env(name))


@pytest.mark.filterwarnings("ignore:.*(infinity|normalized)")
@pytest.mark.parametrize("class_name", ["Wall", "PointMaze", "PushT", "Rope", "Granular", "Reacher"])
def test_registered_env_passes_gymnasium_checker(class_name):
    check_env(gymnasium.make(f"rayprh/{class_name}-v0", render_mode="rgb_array").unwrapped)


def test_restored_state_replays_exactly_in_another_instance(name):
    states, actions = create_env(name).record(np.random.default_rng(0), 30)
    other = create_env(name)
    other.reset(seed=1)
    other.advance(actions[-1])
    other.restore(states[20])
    for action, expected in zip(actions[20:], states[21:], strict=False):
        other.advance(action)
        np.testing.assert_array_equal(other.state, expected)


def test_simulate_matches_stepping_for_each_plan(name):
    env = create_env(name)
    states, actions = env.record(np.random.default_rng(0), 9)
    plans = actions.reshape(3, 3, -1)
    for plan, final in zip(plans, env.simulate(states[0], plans), strict=True):
        env.restore(states[0])
        for action in plan:
            env.advance(action)
        np.testing.assert_array_equal(env.state, final)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0, 1e-320, 30, 1e300])
def test_finite_action_gives_finite_state(name, scale):
    env, rng = create_env(name), np.random.default_rng(0)
    env.reset(seed=0)
    for action in scale * rng.normal(size=(6, env.action_size)):
        observation, *_, info = env.step(action)
        assert np.isfinite(info["state"]).all()
        assert observation in env.observation_space


def test_invalid_input_raises_without_changing_state(name):
    env = create_env(name)
    _, info = env.reset(seed=0)
    for call, size in ((env.step, env.action_size), (env.restore, env.state_size)):
        with pytest.raises(InputError, match="must be finite"):
            call(np.full(size, np.nan))
        with pytest.raises(InputError, match=rf"must have shape \({size},\)"):
            call(np.zeros(size + 1))
    with pytest.raises(InputError, match=r"must have shape \(N, T,"):
        env.simulate(info["state"], np.zeros((5, env.action_size)))
    np.testing.assert_array_equal(env.state, info["state"])


def test_coverage_points_do_not_depend_on_the_batch(name):
    env = create_env(name)
    states = env.record(np.random.default_rng(0), 6).states
    split_points = np.concatenate([create_env(name).coverage_points(half) for half in np.split(states, 2)])
    np.testing.assert_array_equal(env.coverage_points(states), split_points)
    assert split_points.std(axis=0).min() > 0


@pytest.mark.integration
def test_wall_imports_no_unrelated_library():
    script = "import sys, rayprh.envs; rayprh.envs.make_env('wall'); print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not {"torch", "mujoco", "pymunk", "ray"} & set(result.stdout.split())


def test_unknown_env_error_lists_valid_names():
    with pytest.raises(InputError, match=r"unknown environment 'wal'.*wall, pointmaze"):
        make_env("wal")


def test_task_sampling_without_held_out_episodes_raises():
    with pytest.raises(InputError, match="there are none"):
        sample_unsolved_task(make_env("pusht"), np.random.default_rng(0), [])


class TerminatesAfterThreeSteps(Puck):
    def reset(self, **arguments):
        self.steps = 0
        return super().reset(**arguments)

    def step(self, action):
        self.steps += 1
        assert self.steps <= 3, "step called after termination"
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, self.steps == 3, truncated, info


@pytest.mark.parametrize(
    "env",
    [
        TerminatesAfterThreeSteps(),
        gymnasium.wrappers.TimeLimit(TerminatesAfterThreeSteps(), max_episode_steps=2),
    ],
)
def test_adapter_continues_after_termination(env):
    expected, actual = (
        env.record(np.random.default_rng(0), 10) for env in (create_env("puck"), adapt_env(env))
    )
    np.testing.assert_array_equal(actual.states, expected.states)


def test_adapter_clips_actions():
    env = create_env("puck")
    env.restore([0.5, 0.5, 0, 0])
    assert not env.advance([50, 0])
    np.testing.assert_allclose(env.state, [0.52, 0.5, 0.02, 0])


def test_adapter_reports_contact():
    env = create_env("puck")
    env.restore([0.9, 0.5, 0.05, 0])
    assert env.advance([1, 0])


def test_goal_steps_sets_the_offset_of_a_held_out_goal():
    env = create_env("puck")
    episode = env.record(np.random.default_rng(0), 20)
    env.set_goal_steps(7)
    start, goal = env.sample_task(np.random.default_rng(0), [episode])
    start_index, goal_index = (episode.states.tolist().index(state.tolist()) for state in (start, goal))
    assert goal_index - start_index == 7


def test_goal_steps_is_rejected_with_a_custom_task_sampler():
    class CustomTasks(Puck):
        def sample_task(self, rng, held_out):
            return [0.2, 0.2, 0, 0], [0.8, 0.8, 0, 0]

    with pytest.raises(InputError, match="goal_steps=7 has no effect"):
        adapt_env(CustomTasks()).set_goal_steps(7)


def test_unknown_data_policy_raises():
    with pytest.raises(InputError, match="PushT has no data policy 'with_misses'"):
        make_env("pusht").create_data_policy("with_misses", np.random.default_rng(0))


def test_adapter_uses_optional_hooks():
    class WithHooks(Puck):
        idle_action = (0.5, 0.5)

        def data_policy(self, rng):
            return lambda state: np.array([1.0, 0.0])

        def sample_task(self, rng, held_out):
            return [0.2, 0.2, 0, 0], [0.8, 0.8, 0, 0]

    env, rng = adapt_env(WithHooks()), np.random.default_rng(0)
    assert env.idle_action.tolist() == [0.5, 0.5]
    assert env.record(rng, 2).actions.tolist() == [[1, 0], [1, 0]]
    assert sample_unsolved_task(env, rng, [])[1].tolist() == [0.8, 0.8, 0, 0]


class Unseeded(Puck):
    def reset(self, *, seed=None, options=None):
        return super().reset(options=options)


class StochasticStep(Puck):
    def step(self, action):
        return super().step(action + self.np_random.normal(size=2))


class IgnoresStateOption(Puck):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


class HasHiddenState(Puck):
    def reset(self, **arguments):
        self.last_action = np.zeros(2)
        return super().reset(**arguments)

    def step(self, action):
        delayed, self.last_action = self.last_action, action
        return super().step(delayed)


class OmitsState(Puck):
    def step(self, action):
        return *super().step(action)[:4], {}


class Diverges(Puck):
    def step(self, action):
        return super().step(action * np.nan)


class FloatPixels(Puck):
    def observe(self):
        return super().observe() | {"pixels": np.zeros((112, 112, 3))}


class ConstantFrames(Puck):
    def observe(self):
        return super().observe() | {"pixels": np.zeros((112, 112, 3), np.uint8)}


class Discrete(Puck):
    def __init__(self):
        super().__init__()
        self.action_space = gymnasium.spaces.Discrete(4)


class WrongObservationSpace(Puck):
    def __init__(self):
        super().__init__()
        self.observation_space["proprio"] = gymnasium.spaces.Box(-1, 1, (3,))


class AlwaysSolved(Puck):
    def solved(self, state, goal):
        return True


class NeverSolved(Puck):
    def solved(self, state, goal):
        return False


class RaisesInDistance(Puck):
    def distance(self, state, goal):
        raise KeyError("target")


class MissingMethods(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("env_class", "message"),
    [
        (object, "must be a gymnasium.Env"),
        (MissingMethods, "must define the method distance"),
        (Discrete, "one-dimensional Box"),
        (FloatPixels, "must be uint8"),
        (OmitsState, "must return the state"),
        (Diverges, "must be finite"),
        (Unseeded, "two resets with one seed"),
        (IgnoresStateOption, "did not restore the state"),
        (StochasticStep, "gave a different state"),
        (HasHiddenState, "gave a different state"),
        (ConstantFrames, "all frames are identical"),
        (AlwaysSolved, "start solved"),
        (NeverSolved, r"solved\(goal, goal\)"),
        (RaisesInDistance, "KeyError: 'target'"),
        (WrongObservationSpace, "Gymnasium's checker"),
    ],
)
def test_check_world_reports_violation(env_class, message):
    with pytest.raises(InputError, match=message):
        check_world(env_class())
