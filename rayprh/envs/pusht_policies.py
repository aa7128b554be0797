"""Scripted data policies for PushT. An instance maps states (7,) to actions (2,) for one episode."""

import math

import numpy as np

from rayprh.envs.geometry import clip_norm, rotate_points, wrap_angles
from rayprh.envs.pusht_physics import (
    ACTION_SCALE,
    AGENT,
    AGENT_RADIUS,
    ANGLE,
    ARENA_SIZE,
    BLOCK_CENTER,
    BLOCK_MASS,
    BLOCK_MOMENT,
    BLOCK_RECTANGLES,
    POSE,
    TARGET_POSE,
    compute_block_clearance,
    transform_points,
)

ARENA_MARGIN = 25  # The minimum distance from the agent's target to the arena's boundary.
ORBIT_RADIUS = 110  # About the block's center of gravity. At this radius the agent cannot touch the block.
_CENTER = np.array(BLOCK_CENTER)

# Contact points on the block's boundary and their inward normals, in the block's frame: (x, y, nx, ny).
_CONTACTS = np.array(
    [
        *((x, 0, 0, 1) for x in (-48, -24, 0, 24, 48)),
        (0, 120, 0, -1),
        *((48 * side, 30, 0, -1) for side in (-1, 1)),
        *((60 * side, 15, -side, 0) for side in (-1, 1)),
        *((15 * side, y, -side, 0) for side in (-1, 1) for y in (55, 80, 108)),
    ],
    np.float64,
)
_CONTACT_POINTS, _CONTACT_NORMALS = _CONTACTS[:, :2], _CONTACTS[:, 2:]


def _clip_to_arena(agent: np.ndarray, action: np.ndarray) -> np.ndarray:
    target = (agent + ACTION_SCALE * action).clip(ARENA_MARGIN, ARENA_SIZE - ARENA_MARGIN)
    return (target - agent) / ACTION_SCALE


def _compute_signed_angle(start: np.ndarray, end: np.ndarray) -> float:
    return float(np.angle(complex(*end) * complex(*start).conjugate()))


def _compute_orbit_waypoint(center: np.ndarray, agent: np.ndarray, direction: float) -> np.ndarray:
    """Return the point 0.5 rad further along the orbit about `center`, by the sign of `direction`."""
    bearing = math.atan2(*(agent - center)[::-1]) + math.copysign(0.5, direction)
    return center + rotate_points(np.array([ORBIT_RADIUS, 0]), bearing)


class RandomPushPolicy:
    """Noisy pushes toward random points of the block.

    When the block approaches a wall, the agent orbits it and pushes it toward the arena's center.
    """

    PUSH_STEP_RANGE = 4, 12
    ACTION_NORM_RANGE = 0.12, 0.42
    NOISE_STD = 0.08
    RETREAT_PROBABILITY = 0.15
    MAX_BLOCK_OFFSET = 130  # From the arena's center to the block's.

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._remaining_steps = 0
        self._action_norm = 0.0
        self._target = np.zeros(2)  # In the block's frame.

    def __call__(self, state: np.ndarray) -> np.ndarray:
        if self._remaining_steps == 0:
            self._sample_push()
        self._remaining_steps -= 1
        offset = self._compute_waypoint(state) - state[AGENT]
        mean_action = self._action_norm * offset / max(math.hypot(*offset), 1)
        return _clip_to_arena(state[AGENT], self._rng.normal(mean_action, self.NOISE_STD))

    def _sample_push(self) -> None:
        rng = self._rng
        self._remaining_steps = int(rng.integers(*self.PUSH_STEP_RANGE))
        self._action_norm = rng.uniform(*self.ACTION_NORM_RANGE)
        if rng.random() < self.RETREAT_PROBABILITY:
            self._target = rng.normal(BLOCK_CENTER, 2 * ORBIT_RADIUS)
        else:
            vertices = rng.choice(BLOCK_RECTANGLES)
            self._target = rng.uniform(vertices[0], vertices[2])

    def _compute_waypoint(self, state: np.ndarray) -> np.ndarray:
        center = transform_points(_CENTER, state[POSE])
        block_offset = center - ARENA_SIZE / 2
        # The angle through which the agent must orbit to be between the block and the wall.
        orbit_angle = _compute_signed_angle(state[AGENT] - center, block_offset)
        if math.hypot(*block_offset) < self.MAX_BLOCK_OFFSET or abs(orbit_angle) < math.pi / 3:
            return transform_points(self._target, state[POSE])
        return _compute_orbit_waypoint(center, state[AGENT], orbit_angle)


class GoalDirectedPushPolicy:
    """Pushes the block to a random pose near `TARGET_POSE`, with the statistics of human demonstrations.

    The policy selects the contact point that most reduces the pose error under a frictionless quasi-static
    model, moves around the block to that point, and pushes while the error decreases. Once the block is at
    the target, it samples a new target nearby. The constants are fitted to the demonstrations' statistics.
    """

    PIXELS_PER_RADIAN = 60  # The weight of the angle in the pose error.
    APPROACH_CLEARANCE = 14
    APPROACH_TOLERANCE = 12
    MAX_APPROACH_STEPS = 30
    MAX_PUSH_STEPS = 20
    MAX_TRANSIT_NORM = 0.34
    PUSH_GAIN = 0.006  # Action norm per pixel of pose error.
    PUSH_NORM_RANGE = 0.02, 0.35
    NOISE_STD = 0.03
    DISTANCE_PENALTY = 0.001  # On a contact's score, per pixel between it and the agent.
    SCORE_NOISE_STD = 0.05
    MIN_PUSH_EFFICIENCY = 0.25
    TARGET_TOLERANCE = 12
    EPISODE_TARGET_STD = 45, 45, 0.6
    CORRECTION_STD = 12, 12, 0

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._episode_target = self._target_pose = rng.normal(TARGET_POSE, self.EPISODE_TARGET_STD)
        self._contact_index = 0
        self._is_pushing = False
        self._remaining_steps = 0
        arms = _CONTACT_POINTS - _CENTER
        torques = arms[:, 0] * _CONTACT_NORMALS[:, 1] - arms[:, 1] * _CONTACT_NORMALS[:, 0]
        rotations = self.PIXELS_PER_RADIAN * torques * BLOCK_MASS / BLOCK_MOMENT
        twists = np.column_stack([_CONTACT_NORMALS, rotations])
        self._unit_twists = twists / np.linalg.norm(twists, axis=1, keepdims=True)

    def __call__(self, state: np.ndarray) -> np.ndarray:
        agent, pose = state[AGENT], state[POSE]
        error = self._compute_pose_error(state)
        if np.linalg.norm(error) < self.TARGET_TOLERANCE:
            self._target_pose = self._rng.normal(self._episode_target, self.CORRECTION_STD)
            self._remaining_steps = 0
            error = self._compute_pose_error(state)
        efficiencies = self._unit_twists @ error / np.linalg.norm(error)
        approach_points = transform_points(
            _CONTACT_POINTS - (AGENT_RADIUS + self.APPROACH_CLEARANCE) * _CONTACT_NORMALS, pose
        )
        if self._remaining_steps == 0 or efficiencies[self._contact_index] < self.MIN_PUSH_EFFICIENCY:
            self._select_contact(agent, approach_points, efficiencies)
        self._remaining_steps -= 1

        approach_point = approach_points[self._contact_index]
        if not self._is_pushing and math.dist(agent, approach_point) < self.APPROACH_TOLERANCE:
            self._is_pushing, self._remaining_steps = True, self.MAX_PUSH_STEPS
        if self._is_pushing:
            normal = rotate_points(_CONTACT_NORMALS[self._contact_index], state[ANGLE])
            offset = approach_point - agent
            push_norm = np.clip(
                self.PUSH_GAIN * self._unit_twists[self._contact_index] @ error, *self.PUSH_NORM_RANGE
            )
            action = push_norm * normal + (offset - (offset @ normal) * normal) / ACTION_SCALE
        else:
            offset = self._compute_waypoint(agent, approach_point, pose) - agent
            action = clip_norm(1.5 * offset / ACTION_SCALE, self.MAX_TRANSIT_NORM)
        return _clip_to_arena(agent, self._rng.normal(action, self.NOISE_STD))

    def _compute_pose_error(self, state: np.ndarray) -> np.ndarray:
        """Return the translation and the weighted rotation (3,) to the target, in the block's frame."""
        offset = transform_points(_CENTER, self._target_pose) - transform_points(_CENTER, state[POSE])
        rotation = wrap_angles(self._target_pose[2] - state[ANGLE])
        return np.append(rotate_points(offset, -state[ANGLE]), self.PIXELS_PER_RADIAN * rotation)

    def _select_contact(
        self, agent: np.ndarray, approach_points: np.ndarray, efficiencies: np.ndarray
    ) -> None:
        distances = np.linalg.norm(approach_points - agent, axis=1)
        scores = self._rng.normal(efficiencies - self.DISTANCE_PENALTY * distances, self.SCORE_NOISE_STD)
        is_outside = np.abs(approach_points - ARENA_SIZE / 2).max(axis=1) > ARENA_SIZE / 2 - ARENA_MARGIN
        self._contact_index = int((scores - is_outside).argmax())
        self._is_pushing, self._remaining_steps = False, self.MAX_APPROACH_STEPS

    @staticmethod
    def _compute_waypoint(agent: np.ndarray, approach_point: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Return `approach_point` if the straight path to it is collision-free, else an orbit waypoint."""
        if compute_block_clearance(np.linspace(agent, approach_point, 12)[1:], pose) > 2:
            return approach_point
        center = transform_points(_CENTER, pose)
        orbit_angle = _compute_signed_angle(agent - center, approach_point - center)
        return _compute_orbit_waypoint(center, agent, orbit_angle)
