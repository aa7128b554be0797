"""The base class of environments, and task sampling.

Shapes: S state dimension, A action dimension, N action sequences, T steps, L episode length.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from numpy.typing import ArrayLike

from rayprh.config.builtin_envs import DEFAULT_DATA_POLICY, DEFAULT_GOAL_STEPS
from rayprh.envs.geometry import normalize_points
from rayprh.envs.validation import validate_array
from rayprh.errors import InputError

FRAME_SIZE = 224
# Far outside every built-in action space, and small enough that the simulation cannot overflow.
ACTION_LIMIT = 1e3
MAX_TASK_ATTEMPTS = 200

type Observation = dict[str, np.ndarray]
type DataPolicy = Callable[[np.ndarray], np.ndarray]  # state (S,) -> action (A,)
type ProprioController = Callable[[np.ndarray, np.ndarray], np.ndarray]  # proprio, goal proprio -> action
type StartAndGoal = tuple[np.ndarray, np.ndarray]


class Trajectory(NamedTuple):
    """One episode. Action t transitions from state t to state t + 1."""

    states: np.ndarray  # (L, S)
    actions: np.ndarray  # (L, A)


class World(gymnasium.Env[Observation, np.ndarray], ABC):
    """A deterministic environment whose complete state is one vector.

    A subclass implements `initial_state`, `transition`, `draw`, `distance` and `solved`. `transition`
    depends only on its arguments, so a restored state replays exactly. Episodes do not terminate and
    the reward is 0. Methods that take a state or an action raise `InputError` if it has the wrong shape
    or is not finite.

    Attributes:
        has_success: False if the environment is scored by `distance` alone.
        goal_steps: Simulator steps from start to goal, for tasks taken from held-out episodes.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space: Box
    observation_space: gymnasium.Space[Any]
    has_success = True
    goal_steps = DEFAULT_GOAL_STEPS

    def __init__(
        self, state_size: int, proprio_size: int, action_space: Box, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode
        self.action_space = action_space
        self.observation_space = Dict(
            pixels=Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 3), np.uint8),
            proprio=Box(-np.inf, np.inf, (proprio_size,), np.float32),
        )
        self.state_size = state_size
        self.action_size = action_space.shape[0]
        self._state = np.zeros(state_size)

    @abstractmethod
    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        """Sample the first state (S,) of an episode from `rng`."""

    @abstractmethod
    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the next state (S,) and whether a contact occurred, without modifying `state`."""

    @abstractmethod
    def draw(self) -> np.ndarray:
        """Render the current state as a uint8 RGB frame (224, 224, 3)."""

    @abstractmethod
    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        """Return the reported distance from `state` to `goal`, both (S,). Lower is better."""

    @abstractmethod
    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        """Return whether `state` meets the success criterion for `goal`, both (S,)."""

    @property
    def state(self) -> np.ndarray:
        """A copy of the current state (S,)."""
        return self._state.copy()

    @property
    def idle_action(self) -> np.ndarray:
        """The action (A,) of the no-op baseline."""
        return np.zeros(self.action_size)

    def restore(self, state: ArrayLike) -> None:
        """Set the current state to `state` (S,)."""
        self._state = validate_array(state, (self.state_size,), "state")

    def advance(self, action: ArrayLike) -> bool:
        """Apply `action` (A,) without rendering, and return whether a contact occurred."""
        self._state, contact = self.transition(self._state, self._validate_actions(action))
        return contact

    def proprio(self) -> np.ndarray:
        """Return the float32 proprioceptive observation of the current state; by default the state."""
        return self._state.astype(np.float32)

    def simulate(self, state: ArrayLike, actions: ArrayLike) -> np.ndarray:
        """Return the final states (N, S) of the action sequences `actions` (N, T, A) from `state`."""
        self.restore(state)
        return self._compute_final_states(self._state, self._validate_actions(actions, "N", "T"))

    def goal_cost(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """Return the cost (N,) that the oracle minimizes for `states` (N, S); by default `distance`."""
        return np.array([self.distance(state, goal) for state in states])

    def compute_extra_scores(self, start: np.ndarray, state: np.ndarray, goal: np.ndarray) -> dict[str, Any]:
        """Return additional columns of the episodes table, for an episode from `start` to `state`."""
        return {}

    def get_proprio_controller(self) -> ProprioController | None:
        """Return the feedback controller of the `proprio` baseline, or None if there is none."""
        return None

    def data_policy(self, rng: np.random.Generator) -> DataPolicy:
        """Create the default data policy for one episode, with `rng` as its only source of randomness.

        The base implementation is uniform on bounded action dimensions and Gaussian on unbounded ones.
        """
        space = copy.copy(self.action_space)
        space.seed(int(rng.integers(2**63)))
        return lambda state: space.sample().astype(np.float64)

    def create_data_policy(self, name: str, rng: np.random.Generator) -> DataPolicy:
        """Create the data policy `name` for one episode. Raise `InputError` if there is no such policy."""
        if name != DEFAULT_DATA_POLICY:
            raise InputError(f"{type(self).__name__} has no data policy {name!r}")
        return self.data_policy(rng)

    def set_goal_steps(self, goal_steps: int) -> None:
        """Set the number of simulator steps from start to goal in `sample_task`."""
        self.goal_steps = goal_steps

    def sample_task(self, rng: np.random.Generator, held_out: Sequence[Trajectory]) -> StartAndGoal:
        """Sample a state of `held_out` and the state at most `goal_steps` steps after it."""
        states = sample_segment(rng, held_out, self.goal_steps).states
        return states[0], states[-1]

    def coverage_points(self, states: np.ndarray) -> np.ndarray:
        """Map `states` (N, S) to object positions (M, 2) in [0, 1], which measure a dataset's coverage.

        The base implementation scales the first two state dimensions by their range under the data policy.
        """
        return normalize_points(states, *self._state_range)[:, [0, min(1, self.state_size - 1)]]

    def record(
        self, rng: np.random.Generator, length: int, policy_name: str = DEFAULT_DATA_POLICY
    ) -> Trajectory:
        """Run the data policy `policy_name` for `length` steps, without rendering or changing `state`."""
        state, policy = self.initial_state(rng), self.create_data_policy(policy_name, rng)
        states, actions = [], []
        for _ in range(length):
            states.append(state)
            actions.append(self._validate_actions(policy(state.copy())))
            state, _ = self.transition(state, actions[-1])
        return Trajectory(np.array(states), np.array(actions))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Gymnasium's `reset`. `options={"state": s}` restores the state `s`."""
        super().reset(seed=seed)
        state = (options or {}).get("state")
        self.restore(self.initial_state(self.np_random) if state is None else state)
        return self._get_observation(), {"state": self.state}

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Gymnasium's `step`. The info dictionary has the keys `state` and `contact`."""
        contact = self.advance(action)
        return self._get_observation(), 0.0, False, False, {"state": self.state, "contact": contact}

    def render(self) -> Any:
        """Gymnasium's `render`, in the mode `rgb_array`."""
        return self.draw()

    def _get_observation(self) -> Observation:
        return {"pixels": self.draw(), "proprio": self.proprio()}

    def _validate_actions(self, actions: ArrayLike, *leading_axes: str) -> np.ndarray:
        actions = validate_array(actions, (*leading_axes, self.action_size), "action")
        return actions.clip(-ACTION_LIMIT, ACTION_LIMIT)

    def _compute_final_states(self, start: np.ndarray, plans: np.ndarray) -> np.ndarray:
        final_states = np.empty((len(plans), self.state_size))
        for index, plan in enumerate(plans):
            state = start
            for action in plan:
                state, _ = self.transition(state, action)
            final_states[index] = state
        return final_states

    @cached_property
    def _state_range(self) -> tuple[np.ndarray, np.ndarray]:
        # A fixed seed gives every shard of a dataset the same coverage grid.
        rng = np.random.default_rng(0)
        states = np.concatenate([self.record(rng, DEFAULT_GOAL_STEPS).states for _ in range(16)])
        return states.min(axis=0), states.max(axis=0)


def sample_unsolved_task(
    world: World, rng: np.random.Generator, held_out: Sequence[Trajectory]
) -> StartAndGoal:
    """Call `world.sample_task` until the start state does not meet the success criterion.

    Raises:
        InputError: All `MAX_TASK_ATTEMPTS` tasks start solved, or a sampled state is invalid.
    """
    for _ in range(MAX_TASK_ATTEMPTS):
        start, goal = (
            validate_array(state, (world.state_size,), "start or goal")
            for state in world.sample_task(rng, held_out)
        )
        if not world.solved(start, goal):
            return start, goal
    raise InputError(
        f"all {MAX_TASK_ATTEMPTS} sampled tasks start solved: "
        "tighten the success criterion in solved(state, goal), or increase goal_steps"
    )


def sample_segment(rng: np.random.Generator, held_out: Sequence[Trajectory], step_count: int) -> Trajectory:
    """Sample `step_count` + 1 consecutive rows of an episode, or a whole episode if it is shorter.

    Raises:
        InputError: `held_out` is empty.
    """
    if len(held_out) == 0:
        raise InputError("this environment samples tasks from held-out episodes, and there are none")
    states, actions = held_out[int(rng.integers(len(held_out)))]
    first_row = rng.integers(max(len(states) - step_count, 1))
    rows = slice(first_row, first_row + step_count + 1)
    return Trajectory(np.array(states[rows], np.float64), np.array(actions[rows], np.float64))
