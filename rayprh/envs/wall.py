"""Wall: a point agent in two rooms joined by a door. The state is (x, y) on a 65 x 65 grid, y down."""

from collections.abc import Sequence

import cv2
import numpy as np
from gymnasium.spaces import Box

from rayprh.envs.base import FRAME_SIZE, DataPolicy, ProprioController, StartAndGoal, Trajectory, World
from rayprh.envs.geometry import clip_norm, normalize_points

GRID_SIZE = 65
BORDER_LOW, BORDER_HIGH = 4, 60
WALL_LEFT, WALL_CENTER, WALL_RIGHT = 29, 32, 35
DOOR_LOW, DOOR_CENTER, DOOR_HIGH = 26, 30, 34
ACTION_SCALE = 2.0
REBOUND_DISTANCE = 0.5
CORNER_CLEARANCE = 0.3
AGENT_SIGMA = 1.7
SPAWN_CLEARANCE = 2 * AGENT_SIGMA
SUCCESS_DISTANCE = 4.5
MIN_ACTION_NORM, MAX_ACTION_NORM = 0.2, 1.8


class Wall(World):
    """DINO-WM's Wall environment. An action (2,) is half of the displacement."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(2, 2, Box(-MAX_ACTION_NORM, MAX_ACTION_NORM, (2,)), render_mode)
        self._floor_mask = _make_floor_mask()

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        return self.sample_task(rng, ())[0]

    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        positions, collided = _compute_next_positions(state[None], action[None])
        return positions[0], bool(collided[0])

    def _compute_final_states(self, start: np.ndarray, plans: np.ndarray) -> np.ndarray:
        positions = np.tile(start, (len(plans), 1))
        for actions in plans.swapaxes(0, 1):
            positions, _ = _compute_next_positions(positions, actions)
        return positions

    def draw(self) -> np.ndarray:
        squared_offsets = (np.arange(GRID_SIZE) - self._state[:, None]) ** 2  # (2, 65): along x, along y
        along_x, along_y = np.exp(
            (squared_offsets.min(axis=1, keepdims=True) - squared_offsets) / (2 * AGENT_SIGMA**2)
        )
        red = 255 * self._floor_mask
        green_and_blue = red - (np.outer(along_y, along_x) * red).astype(np.uint8)
        return cv2.resize(cv2.merge([red, green_and_blue, green_and_blue]), (FRAME_SIZE, FRAME_SIZE))

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        return float(np.linalg.norm(state - goal))

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return self.distance(state, goal) < SUCCESS_DISTANCE

    def data_policy(self, rng: np.random.Generator) -> DataPolicy:
        return WallDataPolicy(rng)

    def get_proprio_controller(self) -> ProprioController:
        """Return a controller that moves in a straight line to the goal, ignoring the wall."""
        return lambda position, goal: clip_norm((goal - position) / ACTION_SCALE, MAX_ACTION_NORM)

    def sample_task(self, rng: np.random.Generator, held_out: Sequence[Trajectory]) -> StartAndGoal:
        """Sample a start in one room and a goal in the other. `held_out` is unused."""
        xs = [
            rng.uniform(BORDER_LOW + SPAWN_CLEARANCE, WALL_LEFT - SPAWN_CLEARANCE),
            rng.uniform(WALL_RIGHT + SPAWN_CLEARANCE, BORDER_HIGH - SPAWN_CLEARANCE),
        ]
        ys = rng.uniform(BORDER_LOW + SPAWN_CLEARANCE, BORDER_HIGH - SPAWN_CLEARANCE, 2)
        start, goal = np.column_stack([rng.permutation(xs), ys])
        return start, goal

    def coverage_points(self, states: np.ndarray) -> np.ndarray:
        return normalize_points(states, BORDER_LOW, BORDER_HIGH)


def _compute_next_positions(positions: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply `actions` (N, 2) to `positions` (N, 2). Return the new positions and collision flags (N,)."""
    displacements = ACTION_SCALE * actions
    rows = np.arange(len(positions))
    in_left_room = positions[:, :1] < WALL_CENTER
    low = np.where(in_left_room, [BORDER_LOW, BORDER_LOW], [WALL_RIGHT, BORDER_LOW])
    high = np.where(in_left_room, [WALL_LEFT, BORDER_HIGH], [BORDER_HIGH, BORDER_HIGH])

    # A displacement parallel to a line gives an infinite or NaN fraction, which fails every comparison.
    with np.errstate(all="ignore"):
        # Columns: the room's low x, low y, high x and high y sides.
        fractions = np.hstack([(low - positions) / displacements, (high - positions) / displacements])
        crossing_y = positions[:, 1:] + fractions * displacements[:, 1:]
        door_edge_y = np.where(displacements[:, 1] > 0, DOOR_HIGH, DOOR_LOW)
        edge_fraction = (door_edge_y - positions[:, 1]) / displacements[:, 1]
        door_edge_x = positions[:, 0] + edge_fraction * displacements[:, 0]

    has_door = np.where(in_left_room, [False, False, True, False], [True, False, False, False])
    through_door = has_door & (crossing_y >= DOOR_LOW) & (crossing_y <= DOOR_HIGH)
    intersects = (fractions >= 0) & (fractions <= 1) & ~through_door
    hit_side = intersects.any(axis=1)
    side = np.where(intersects, fractions, np.inf).argmin(axis=1)
    end_positions = positions + np.where(hit_side, fractions[rows, side], 1)[:, None] * displacements

    # DINO-WM moves the agent back along the normal, and always increases the other coordinate.
    rebounds = end_positions + REBOUND_DISTANCE
    rebounds[rows, side % 2] -= 2 * REBOUND_DISTANCE * (displacements[rows, side % 2] > 0)
    rebounds = np.where(rebounds <= low, low + CORNER_CLEARANCE, rebounds)
    rebounds = np.where(rebounds >= high, high - CORNER_CLEARANCE, rebounds)
    end_positions[hit_side] = rebounds[hit_side]

    hit_door_edge = (
        (edge_fraction > 0) & (edge_fraction < 1) & (door_edge_x >= WALL_LEFT) & (door_edge_x <= WALL_RIGHT)
    )
    edge_rebounds = np.column_stack(
        [door_edge_x + REBOUND_DISTANCE, door_edge_y - REBOUND_DISTANCE * np.sign(displacements[:, 1])]
    )
    end_positions[hit_door_edge] = edge_rebounds[hit_door_edge]

    # Only the initial room is tested above, so a large displacement through the door could cross the border.
    end_positions[end_positions <= BORDER_LOW] = BORDER_LOW + CORNER_CLEARANCE
    end_positions[end_positions >= BORDER_HIGH] = BORDER_HIGH - CORNER_CLEARANCE
    return end_positions, hit_side | hit_door_edge


def _make_floor_mask() -> np.ndarray:
    floor = np.ones((GRID_SIZE, GRID_SIZE), np.uint8)
    floor[:, WALL_LEFT : WALL_RIGHT + 1] = 0
    floor[DOOR_LOW : DOOR_HIGH + 1] = 1
    floor[[BORDER_LOW, BORDER_HIGH], :] = 0
    floor[:, [BORDER_LOW, BORDER_HIGH]] = 0
    return floor


class WallDataPolicy:
    """DINO-WM's correlated random walk, with occasional door crossings.

    The random walk alone rarely passes through the door, which every task requires.
    """

    HEADING_CONCENTRATION = 5.0
    INITIAL_CROSSING_PROBABILITY, CROSSING_PROBABILITY = 0.4, 0.03
    TURN_PROBABILITY = 0.5

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._heading = rng.uniform(-np.pi, np.pi)
        self._crossing_probability = self.INITIAL_CROSSING_PROBABILITY
        self._crossing_direction = 0  # +1 right, -1 left, 0 during the random walk.
        self._expected_position: np.ndarray | None = None

    def __call__(self, position: np.ndarray) -> np.ndarray:
        self._update_heading(position)
        self._heading = self._rng.vonmises(self._heading, self.HEADING_CONCENTRATION)
        length = 0.0
        while not MIN_ACTION_NORM <= length <= MAX_ACTION_NORM:
            length = self._rng.normal(1.0, 0.4)
        action = length * np.array([np.cos(self._heading), np.sin(self._heading)])
        self._expected_position = position + ACTION_SCALE * action
        return action

    def _update_heading(self, position: np.ndarray) -> None:
        x, y = position
        if not self._crossing_direction and self._rng.random() < self._crossing_probability:
            self._crossing_direction = 1 if x < WALL_CENTER else -1
        self._crossing_probability = self.CROSSING_PROBABILITY
        center_offset = self._crossing_direction * (x - WALL_CENTER)
        if center_offset > WALL_RIGHT - WALL_CENTER:
            self._crossing_direction = 0

        if self._crossing_direction:
            # Target the door's entrance until y is within the door, then the other room.
            is_aligned = DOOR_LOW < y < DOOR_HIGH
            target_x = WALL_CENTER + self._crossing_direction * (8 if is_aligned else -4)
            self._heading = np.arctan2(DOOR_CENTER - y, target_x - x)
        elif self._has_collided(position) and self._rng.random() < self.TURN_PROBABILITY:
            # Without a turn, the offset after each collision concentrates the data in one corner.
            self._heading = self._rng.uniform(-np.pi, np.pi)

    def _has_collided(self, position: np.ndarray) -> bool:
        expected = self._expected_position
        return expected is not None and bool(np.abs(position - expected).max() > 1e-3)
