"""PushT: a circular agent pushes a T-shaped block. `pusht_physics` defines the state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rayprh.envs.base import DataPolicy, ProprioController, StartAndGoal, Trajectory, World, sample_segment
from rayprh.envs.geometry import clip_norm, make_rectangle, normalize_points, rotate_points, wrap_angles
from rayprh.envs.pusht_physics import (
    ACTION_SCALE,
    AGENT,
    AGENT_RADIUS,
    ANGLE,
    ARENA_SIZE,
    BLOCK,
    BLOCK_CENTER,
    BLOCK_RECTANGLES,
    POSE,
    POSITIONS,
    TARGET_POSE,
    VELOCITY,
    WALL_HIGH,
    WALL_LOW,
    WALL_RADIUS,
    compute_block_clearance,
    compute_next_state,
    transform_points,
)
from rayprh.envs.pusht_policies import GoalDirectedPushPolicy, RandomPushPolicy
from rayprh.envs.rendering import Canvas

SUCCESS_DISTANCE, SUCCESS_ANGLE = 20, math.pi / 9
MAX_CONTROLLER_ACTION_NORM = 0.5
TARGET_COLOR, WALL_COLOR = (144, 238, 144), (211, 211, 211)
AGENT_COLORS = (65, 105, 225), (78, 126, 255)  # Outline, interior.
BLOCK_COLORS = (119, 136, 153), (143, 163, 184)
_BLOCK_INTERIORS = BLOCK_RECTANGLES + make_rectangle(2, 2, -2, -2)
_BLOCK_OUTLINES = BLOCK_RECTANGLES + make_rectangle(-1, -1, 1, 1)


class PushT(World):
    """DINO-WM's PushT environment. An action (2,) is the offset of the agent's target, in 100 pixels."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(7, 4, Box(-1, 1, (2,)), render_mode)
        self._background = _render_background()

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        while True:
            state = np.zeros(self.state_size)
            state[AGENT] = rng.uniform(50, 450, 2)
            state[ANGLE] = rng.uniform(0, math.tau)
            state[BLOCK] = rng.uniform(130, 382, 2) - rotate_points(np.array(BLOCK_CENTER), state[ANGLE])
            if compute_block_clearance(state[None, AGENT], state[POSE]) > 0:
                return state

    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        return compute_next_state(state, action)

    def proprio(self) -> np.ndarray:
        """Return the agent's position and velocity."""
        return np.concatenate([self._state[AGENT], self._state[VELOCITY]], dtype=np.float32)

    def draw(self) -> np.ndarray:
        canvas = self._background.copy()
        for radius, color in zip((AGENT_RADIUS, AGENT_RADIUS - 4), AGENT_COLORS, strict=True):
            canvas.fill_circles(self._state[None, AGENT], radius, color)
        for rectangles, color in zip((_BLOCK_OUTLINES, _BLOCK_INTERIORS), BLOCK_COLORS, strict=True):
            for vertices in transform_points(rectangles, self._state[POSE]):
                canvas.fill_polygon(vertices, color)
        return canvas.to_frame()

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        """Return the joint Euclidean distance of the agent's and the block's positions."""
        return float(np.linalg.norm(state[POSITIONS] - goal[POSITIONS]))

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return _is_within_tolerance(state, goal, POSITIONS)

    def compute_extra_scores(self, start: np.ndarray, state: np.ndarray, goal: np.ndarray) -> dict[str, Any]:
        """Apply the success criterion to the block alone, in the final state and in the start state."""
        return {
            "block_solved": _is_within_tolerance(state, goal, BLOCK),
            "block_solved_at_start": _is_within_tolerance(start, goal, BLOCK),
        }

    def goal_cost(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """Combine the position and angle errors, each relative to its success threshold."""
        angle_costs = _compute_angle_errors(states, goal) * SUCCESS_DISTANCE / SUCCESS_ANGLE
        return np.hypot(super().goal_cost(states, goal), angle_costs)

    def get_proprio_controller(self) -> ProprioController:
        """Return a controller that moves the agent to its goal position, ignoring the block."""
        return lambda proprio, goal: clip_norm(
            (goal[:2] - proprio[:2]) / ACTION_SCALE, MAX_CONTROLLER_ACTION_NORM
        )

    def data_policy(self, rng: np.random.Generator) -> DataPolicy:
        return RandomPushPolicy(rng)

    def create_data_policy(self, name: str, rng: np.random.Generator) -> DataPolicy:
        """Also accept `goal_directed`, which pushes the block to the demonstrations' target pose."""
        return (
            GoalDirectedPushPolicy(rng) if name == "goal_directed" else super().create_data_policy(name, rng)
        )

    def sample_task(self, rng: np.random.Generator, held_out: Sequence[Trajectory]) -> StartAndGoal:
        """Sample a held-out state, and simulate its next `goal_steps` actions to obtain the goal."""
        states, actions = sample_segment(rng, held_out, self.goal_steps)
        return states[0], self.simulate(states[0], actions[None, : len(states) - 1])[0]

    def coverage_points(self, states: np.ndarray) -> np.ndarray:
        return normalize_points(states[:, POSITIONS].reshape(-1, 2), 0, ARENA_SIZE)


def _compute_angle_errors(states: np.ndarray, goal: np.ndarray) -> np.ndarray:
    return np.abs(wrap_angles(states[..., ANGLE] - goal[ANGLE]))


def _is_within_tolerance(state: np.ndarray, goal: np.ndarray, positions: slice) -> bool:
    distance = np.linalg.norm(state[positions] - goal[positions])
    return bool(distance < SUCCESS_DISTANCE and _compute_angle_errors(state, goal) < SUCCESS_ANGLE)


def _render_background() -> Canvas:
    canvas = Canvas((255, 255, 255), 0, ARENA_SIZE)
    for inset, color in ((-WALL_RADIUS, WALL_COLOR), (WALL_RADIUS + 1, (255, 255, 255))):
        low, high = WALL_LOW + inset, WALL_HIGH - inset
        canvas.fill_polygon(make_rectangle(low, low, high, high), color)
    for vertices in transform_points(BLOCK_RECTANGLES, TARGET_POSE):
        canvas.fill_polygon(vertices, TARGET_COLOR)
    return canvas
