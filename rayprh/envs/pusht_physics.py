"""The geometry and dynamics of PushT, on Pymunk. The arena is 512 x 512 pixels, y down.

The state is (agent x, agent y, block x, block y, block angle, agent vx, agent vy).
"""

import math

import numpy as np
import pymunk

from rayprh.envs.geometry import make_rectangle, rotate_points

AGENT, BLOCK, POSITIONS, ANGLE, POSE, VELOCITY = (
    slice(0, 2), slice(2, 4), slice(0, 4), 4, slice(2, 5), slice(5, 7),
)  # fmt: skip
ARENA_SIZE = 512
WALL_LOW, WALL_HIGH, WALL_RADIUS = 5, 506, 2
AGENT_RADIUS = 15
BLOCK_RECTANGLES = np.array([make_rectangle(-60, 0, 60, 30), make_rectangle(-15, 30, 15, 120)])  # Bar, stem.
# DINO-WM counts the bar twice in the moment of inertia, and its data were generated with that value.
BLOCK_MASS, BLOCK_MOMENT, BLOCK_CENTER = 1, 3000, (0, 45)
TARGET_POSE = np.array([256, 256, math.pi / 4])  # The goal of the human demonstrations.
ACTION_SCALE = 100
SUBSTEP_COUNT, TIMESTEP = 10, 0.01
POSITION_GAIN, VELOCITY_GAIN = 100, 20


def compute_next_state(state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the state (7,) after `action` (2,), and whether the block moved."""
    positions, velocities = _compute_agent_motion(state, action)
    pose = state[POSE]
    if compute_block_clearance(positions, pose) < 1 or _is_touching_wall(pose):
        pose = _simulate_block(pose, positions[0], velocities)
    # The block has no momentum, so it moves only during contact.
    contact = bool(np.abs(pose - state[POSE]).max() > 1e-6)
    return np.concatenate([positions[-1], pose[:2], pose[2:] % math.tau, velocities[-1]]), contact


def transform_points(points: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Transform `points` (..., 2) from the frame of a block at `pose` (x, y, angle) to the arena's."""
    return rotate_points(points, pose[2]) + pose[:2]


def compute_block_clearance(agent_positions: np.ndarray, pose: np.ndarray) -> float:
    """Return the minimum surface distance between the block at `pose` and agents at (M, 2) positions."""
    local_positions = rotate_points(agent_positions - pose[:2], -pose[2])[:, None]
    offsets = local_positions - local_positions.clip(BLOCK_RECTANGLES[:, 0], BLOCK_RECTANGLES[:, 2])
    return math.sqrt((offsets**2).sum(axis=-1).min()) - AGENT_RADIUS


def _compute_agent_motion(state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the kinematic agent's positions and velocities (11, 2), initially and after each substep."""
    # Python's complex numbers are much faster than NumPy arrays of length 2.
    position, velocity = complex(*state[AGENT]), complex(*state[VELOCITY])
    target = position + ACTION_SCALE * complex(*action)
    motion = [(position, velocity)]
    for _ in range(SUBSTEP_COUNT):
        velocity += TIMESTEP * (POSITION_GAIN * (target - position) - VELOCITY_GAIN * velocity)
        position += TIMESTEP * velocity
        motion.append((position, velocity))
    rows = np.array(motion).view(np.float64)
    return rows[:, :2], rows[:, 2:]


def _simulate_block(pose: np.ndarray, agent_start: np.ndarray, agent_velocities: np.ndarray) -> np.ndarray:
    """Return the block's pose after one step. A reused space would cache the previous step's contacts."""
    space = pymunk.Space()
    space.damping = 0
    agent = pymunk.Body(body_type=pymunk.Body.KINEMATIC)
    block = pymunk.Body(BLOCK_MASS, BLOCK_MOMENT)
    block.center_of_gravity = BLOCK_CENTER
    block.angle = pose[2]  # Before the position: this rotates the block about its center of gravity.
    block.position = pose[:2].tolist()
    vertices = make_rectangle(WALL_LOW, WALL_LOW, WALL_HIGH, WALL_HIGH).tolist()
    space.add(
        *(pymunk.Segment(space.static_body, vertices[i - 1], vertices[i], WALL_RADIUS) for i in range(4)),
        agent,
        pymunk.Circle(agent, AGENT_RADIUS),
        block,
        *(pymunk.Poly(block, rectangle) for rectangle in BLOCK_RECTANGLES.tolist()),
    )
    # Pymunk integrates the velocity that it solved for in the previous substep, and the state omits the
    # block's velocity. Repeating the agent's previous substep recovers it without moving the block.
    agent.position = (agent_start - TIMESTEP * agent_velocities[0]).tolist()
    for velocity in agent_velocities.tolist():
        agent.velocity = velocity
        space.step(TIMESTEP)
    return np.array([*block.position, block.angle])


def _is_touching_wall(pose: np.ndarray) -> bool:
    vertices = transform_points(BLOCK_RECTANGLES, pose)
    return bool(vertices.min() <= WALL_LOW + WALL_RADIUS or vertices.max() >= WALL_HIGH - WALL_RADIUS)
