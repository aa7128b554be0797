"""An adapter from a Gymnasium environment that exposes its state in `info` to `World`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from rayprh.config.builtin_envs import DEFAULT_GOAL_STEPS
from rayprh.envs.base import ProprioController, World
from rayprh.envs.rendering import resize_frame
from rayprh.envs.validation import validate_array, validate_image
from rayprh.errors import InputError

REQUIRED_METHODS = ("distance", "solved")
OPTIONAL_HOOKS = ("data_policy", "sample_task", "goal_cost", "coverage_points", "has_success")


def adapt_env(env: gymnasium.Env) -> World:
    """Return `env` if it is a `World`, and otherwise an `AdaptedWorld` that wraps it.

    Raises:
        InputError: `env` does not implement the interface in docs/worlds.md.
    """
    if isinstance(env, World):
        return env
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"an environment must be a gymnasium.Env instance, not {env!r}")
    return AdaptedWorld(env)


def get_action_space(env: gymnasium.Env) -> Box:
    """Return `env.action_space`. Raise `InputError` unless it is a one-dimensional `Box`."""
    if not isinstance(env.action_space, Box) or len(env.action_space.shape) != 1:
        raise InputError(f"action_space must be a one-dimensional Box, not {env.action_space}")
    return env.action_space


def clip_action(action: np.ndarray, space: Box) -> np.ndarray:
    """Return `action` clipped to the bounds of `space`, with its dtype."""
    return action.clip(space.low, space.high).astype(space.dtype)


class AdaptedWorld(World):
    """Wraps `env`: clips actions to its bounds, resizes its frames, and continues after termination."""

    def __init__(self, env: gymnasium.Env) -> None:
        action_space = get_action_space(env)
        for method in REQUIRED_METHODS:
            if not env.has_wrapper_attr(method):
                raise InputError(f"the environment must define the method {method}(state, goal)")
        self.env = env
        self._state_shape: tuple[int | str] = ("S",)
        self._proprio_shape: tuple[int | str] = ("P",)
        self._store_observation(*env.reset(seed=0))
        self._state_shape, self._proprio_shape = (len(self._env_state),), (len(self._proprio),)
        super().__init__(len(self._env_state), len(self._proprio), action_space, "rgb_array")
        self._state = self._env_state
        for hook in OPTIONAL_HOOKS:
            if env.has_wrapper_attr(hook):
                setattr(self, hook, env.get_wrapper_attr(hook))

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        self._store_observation(*self.env.reset(seed=int(rng.integers(2**31))))
        return self._env_state

    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        self._set_env_state(state)
        observation, _, terminated, truncated, info = self.env.step(clip_action(action, self.action_space))
        self._store_observation(observation, info)
        self._episode_ended = bool(terminated or truncated)
        return self._env_state, bool(info.get("contact", False))

    def draw(self) -> np.ndarray:
        self._set_env_state(self._state)
        return resize_frame(self._pixels)

    def proprio(self) -> np.ndarray:
        self._set_env_state(self._state)
        return self._proprio.astype(np.float32)

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        return float(self.env.get_wrapper_attr("distance")(state, goal))

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return bool(self.env.get_wrapper_attr("solved")(state, goal))

    @property
    def idle_action(self) -> np.ndarray:
        if self.env.has_wrapper_attr("idle_action"):
            return validate_array(
                self.env.get_wrapper_attr("idle_action"), (self.action_size,), "idle_action"
            )
        return super().idle_action

    def get_proprio_controller(self) -> ProprioController | None:
        hook = "get_proprio_controller"
        return self.env.get_wrapper_attr(hook)() if self.env.has_wrapper_attr(hook) else None

    def set_goal_steps(self, goal_steps: int) -> None:
        """Raise `InputError` for a non-default `goal_steps` if the environment defines `sample_task`."""
        if goal_steps != DEFAULT_GOAL_STEPS and self.env.has_wrapper_attr("sample_task"):
            raise InputError(f"goal_steps={goal_steps} has no effect: the environment defines sample_task")
        super().set_goal_steps(goal_steps)

    def close(self) -> None:
        self.env.close()

    def _set_env_state(self, state: np.ndarray) -> None:
        # Gymnasium leaves `step` undefined after termination, so a new episode starts from the final state.
        if self._episode_ended or not np.array_equal(state, self._env_state):
            self._store_observation(*self.env.reset(options={"state": state.copy()}))
            if not np.allclose(self._env_state, state, atol=1e-6):  # atol allows for float32 rounding.
                raise InputError('reset(options={"state": s}) did not restore the state s')

    def _store_observation(self, observation: Any, info: dict[str, Any]) -> None:
        if not isinstance(observation, dict) or not {"pixels", "proprio"} <= observation.keys():
            raise InputError('an observation must be a dict with the keys "pixels" and "proprio"')
        if "state" not in info:
            raise InputError('reset and step must return the state as info["state"]')
        self._pixels = validate_image(observation["pixels"], '"pixels"')
        self._proprio = validate_array(observation["proprio"], self._proprio_shape, '"proprio"')
        self._env_state = validate_array(info["state"], self._state_shape, 'info["state"]')
        self._episode_ended = False
