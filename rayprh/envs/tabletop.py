"""The base class of Rope and Granular: particles on a table, pushed by a tool, on Pymunk.

One unit is 100 mm. The state is the P particles' centers (x0, y0, x1, y1, ...), and an action is one push,
(start x, start y, end x, end y). The dynamics are quasi-static: a particle moves only while it is pushed,
so the state has no velocities.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import pymunk
from gymnasium.spaces import Box
from scipy.spatial.distance import cdist

from rayprh.envs.base import DataPolicy, StartAndGoal, Trajectory, World, sample_segment
from rayprh.envs.geometry import compute_chamfer_distance, make_rectangle, normalize_points, rotate_points
from rayprh.envs.rendering import Canvas, Color

TABLE_HALF_SIZE = np.array([3.5, 4.5])
ACTION_BOUND = 4.0
# Push coordinates are clipped to this limit, which bounds the duration of a step.
COORDINATE_LIMIT = 5.0
RIM_THICKNESS = 2.0
# The tool's displacement per solver step: half a particle radius, which prevents tunneling.
TOOL_STEP_LENGTH = 0.05
LOWERING_STEPS, SETTLING_STEPS = 4, 16
# The fraction of an overlap or a joint error that remains after one solver step.
ERROR_BIAS = 0.6
# A push stops when an impulse on the rim exceeds this fraction of the impulse that moves all particles.
JAM_IMPULSE_FRACTION = 0.5
FLOOR_COLOR, TABLE_COLOR = (70, 70, 70), (160, 160, 160)
_RIM_COLLISION_TYPE = 1
# The data policy's push endpoints are within this distance of the center, on both axes.
PUSH_END_LIMIT = 1.5
# The fraction of the `with_misses` policy's pushes that are sampled independently of the particles.
UNTARGETED_PUSH_PROBABILITY = 0.5
UNTARGETED_PUSH_END_LIMIT = 3.5


class Tabletop(World):
    """Particles that are scored by Chamfer distance, without a success criterion.

    Args:
        template: The particle centers (P, 2) from which goals are generated.
        radii: The particle radii (P,).
        render_mode: Gymnasium's render mode.
    """

    has_success = False

    color: Color
    solver_iterations: int
    # The tool is a capsule perpendicular to the push direction.
    tool_half_width: float
    tool_radius: float

    def __init__(self, template: np.ndarray, radii: np.ndarray, render_mode: str | None) -> None:
        super().__init__(template.size, 1, Box(-ACTION_BOUND, ACTION_BOUND, (4,)), render_mode)
        self.template = template
        self.radii = radii
        self._background = Canvas(FLOOR_COLOR, -TABLE_HALF_SIZE.max(), TABLE_HALF_SIZE.max(), y_up=True)
        self._background.fill_polygon(make_rectangle(*-TABLE_HALF_SIZE, *TABLE_HALF_SIZE), TABLE_COLOR)

    @abstractmethod
    def _sample_goal_shape(self, rng: np.random.Generator) -> np.ndarray:
        """Return the template (P, 2) under a random transformation about the origin."""

    @abstractmethod
    def _add_particles(self, space: pymunk.Space, centers: np.ndarray) -> list[pymunk.Circle]:
        """Add particles of mass 1 at `centers` (P, 2) to `space`, and return their shapes."""

    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        centers = state.reshape(-1, 2)
        start, end = action.clip(-COORDINATE_LIMIT, COORDINATE_LIMIT).reshape(2, 2)
        length, heading = math.dist(start, end), math.atan2(*(end - start)[::-1])
        contact_distance = self._compute_contact_distance(rotate_points(centers - start, -heading))
        if contact_distance >= length:
            return state.copy(), False
        direction = rotate_points(np.array([1.0, 0.0]), heading)
        return self._simulate_push(centers, start + contact_distance * direction, end, heading).ravel(), True

    def proprio(self) -> np.ndarray:
        # The tool is removed after each push, so it has no state.
        return np.zeros(1, np.float32)

    def draw(self) -> np.ndarray:
        canvas = self._background.copy()
        canvas.fill_circles(self._state.reshape(-1, 2), self.radii.mean(), self.color)
        return canvas.to_frame()

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        return compute_chamfer_distance(state.reshape(-1, 2), goal.reshape(-1, 2))

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return False

    @property
    def idle_action(self) -> np.ndarray:
        """A zero-length push outside the table."""
        return np.array([ACTION_BOUND, 0, ACTION_BOUND, 0])

    def data_policy(self, rng: np.random.Generator) -> DataPolicy:
        return lambda state: _sample_targeted_push(rng, state.reshape(-1, 2))

    def create_data_policy(self, name: str, rng: np.random.Generator) -> DataPolicy:
        """Also accept `with_misses`, which also samples pushes that target no particle."""
        if name != "with_misses":
            return super().create_data_policy(name, rng)

        def sample_push(state: np.ndarray) -> np.ndarray:
            if rng.random() >= UNTARGETED_PUSH_PROBABILITY:
                return _sample_targeted_push(rng, state.reshape(-1, 2))
            return rng.uniform(-1, 1, 4) * np.repeat([ACTION_BOUND, UNTARGETED_PUSH_END_LIMIT], 2)

        return sample_push

    def sample_task(self, rng: np.random.Generator, held_out: Sequence[Trajectory]) -> StartAndGoal:
        return sample_segment(rng, held_out, 0).states[0], self._sample_goal(rng)

    def coverage_points(self, states: np.ndarray) -> np.ndarray:
        return normalize_points(states.reshape(-1, 2), -TABLE_HALF_SIZE, TABLE_HALF_SIZE)

    def _sample_goal(self, rng: np.random.Generator) -> np.ndarray:
        return (self._sample_goal_shape(rng) + rng.uniform(-1, 1) * rng.choice([-1, 1], 2)).ravel()

    def _compute_contact_distance(self, centers: np.ndarray) -> float:
        """Return the tool's displacement before its first contact, for `centers` in the tool's frame."""
        longitudinal, lateral = centers[:, 0], (np.abs(centers[:, 1]) - self.tool_half_width).clip(min=0)
        contact_radii = self.radii + self.tool_radius
        half_chord = np.sqrt((contact_radii**2 - lateral**2).clip(min=0))
        in_path = (half_chord > 0) & (longitudinal + half_chord > 0)
        return max(0.0, (longitudinal - half_chord).min(initial=math.inf, where=in_path))

    def _simulate_push(
        self, centers: np.ndarray, start: np.ndarray, end: np.ndarray, heading: float
    ) -> np.ndarray:
        # A reused space would cache contacts from the previous push. The timestep is 1.
        space = _create_space(self.solver_iterations)
        particles = self._add_particles(space, centers)
        tool = pymunk.Body(body_type=pymunk.Body.KINEMATIC)
        tool.position, tool.angle = start.tolist(), heading
        tool_shape = pymunk.Segment(
            tool, (0, -self.tool_half_width), (0, self.tool_half_width), self.tool_radius
        )
        tool_shape.friction = 1
        space.add(tool, tool_shape)
        jams: list[bool] = []
        space.on_collision(_RIM_COLLISION_TYPE, post_solve=_record_jam, data=jams)

        for _ in range(LOWERING_STEPS):
            space.step(1)
        step_count = max(1, math.ceil(math.dist(start, end) / TOOL_STEP_LENGTH))
        tool.velocity = ((end - start) / step_count).tolist()
        for _ in range(step_count):
            # A kinematic tool would force jammed particles through the rim.
            if jams:
                break
            space.step(1)
        space.remove(tool, tool_shape)
        for _ in range(SETTLING_STEPS):
            space.step(1)
        return np.array([particle.cache_bb().center() for particle in particles])


def _create_space(solver_iterations: int) -> pymunk.Space:
    space = pymunk.Space()
    space.damping = 0
    space.iterations = solver_iterations
    space.collision_slop = 0.005
    space.collision_bias = ERROR_BIAS
    vertices = make_rectangle(
        *-(TABLE_HALF_SIZE + RIM_THICKNESS / 2), *(TABLE_HALF_SIZE + RIM_THICKNESS / 2)
    ).tolist()
    for side in range(4):
        rim = pymunk.Segment(space.static_body, vertices[side - 1], vertices[side], RIM_THICKNESS / 2)
        rim.collision_type = _RIM_COLLISION_TYPE
        space.add(rim)
    return space


def _record_jam(contact: pymunk.Arbiter, space: pymunk.Space, jams: list[bool]) -> None:
    if contact.total_impulse.length > JAM_IMPULSE_FRACTION * len(space.bodies) * TOOL_STEP_LENGTH:
        jams.append(True)


def _sample_targeted_push(
    rng: np.random.Generator, centers: np.ndarray, sample_count: int = 256
) -> np.ndarray:
    """Sample DINO-WM's push: from a free position through a particle, ending 1.0 past it in x."""
    median_distances = np.linalg.norm(centers - np.median(centers, axis=0), axis=1)
    targets = rng.choice(centers[median_distances <= max(2, median_distances.min())], sample_count)
    starts = rng.uniform(-ACTION_BOUND, ACTION_BOUND, (sample_count, 2))
    ends = targets + (targets - starts) / np.abs(targets - starts)[:, :1]
    excess = (np.abs(ends).max(axis=1) - PUSH_END_LIMIT).clip(min=0)
    excess[cdist(starts, centers).min(axis=1) <= 0.2] = math.inf
    # The first valid push or, if there is none, the one whose endpoint is closest to the center.
    index = excess.argmin()
    return np.concatenate([starts[index], ends[index]])
