"""Rope: a chain of hinged links on a table, pushed with a cylindrical tool."""

import itertools
import math

import numpy as np
import pymunk

from rayprh.envs.geometry import rotate_points
from rayprh.envs.tabletop import ERROR_BIAS, Tabletop

PARTICLE_COUNT = 26
LENGTH = 3.75
LINK_LENGTH = LENGTH / (PARTICLE_COUNT - 1)
# Adjacent particles overlap, so the tool cannot pass between them.
PARTICLE_RADIUS = 0.11
FRICTION = 0.25
# Much larger than a thin rod's moment of inertia: it damps the oscillation of a rope under tension.
LINK_MOMENT = 0.15
# The joint limit between adjacent links.
MAX_JOINT_ANGLE = math.radians(20)
# The maximum angle between adjacent links in an initial state.
MAX_INITIAL_JOINT_ANGLE = math.radians(4)


class Rope(Tabletop):
    """A rope of 26 particles. A goal is the straight rope, rotated by up to 90 degrees and translated."""

    color = (220, 30, 30)
    solver_iterations = 80
    tool_half_width, tool_radius = 0.0, 0.1

    def __init__(self, render_mode: str | None = None) -> None:
        template = np.column_stack([np.zeros(PARTICLE_COUNT), np.linspace(-2, LENGTH - 2, PARTICLE_COUNT)])
        super().__init__(template, np.full(PARTICLE_COUNT, PARTICLE_RADIUS), render_mode)

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        """Sample a low-curvature arc near the center of the table, with a uniform orientation."""
        headings = rng.uniform(0, math.tau) + rng.uniform(
            -MAX_INITIAL_JOINT_ANGLE, MAX_INITIAL_JOINT_ANGLE
        ) * np.arange(PARTICLE_COUNT)
        particles = LINK_LENGTH * np.column_stack([np.cos(headings), np.sin(headings)]).cumsum(axis=0)
        return (particles - particles.mean(axis=0) + rng.uniform(-1, 1, 2)).ravel()

    def _sample_goal_shape(self, rng: np.random.Generator) -> np.ndarray:
        return rotate_points(self.template, rng.uniform(0, math.pi / 2))

    def _add_particles(self, space: pymunk.Space, centers: np.ndarray) -> list[pymunk.Circle]:
        """Add rigid links joined by hinges, with a particle at each hinge and at each endpoint."""
        tail, head = (-LINK_LENGTH / 2, 0), (LINK_LENGTH / 2, 0)
        link_vectors = np.diff(centers, axis=0)
        # The joint limit compares the angles of adjacent links, so they must be unwrapped.
        headings = np.unwrap(np.arctan2(link_vectors[:, 1], link_vectors[:, 0]))
        links = []
        for midpoint, heading in zip(
            (centers[:-1] + link_vectors / 2).tolist(), headings.tolist(), strict=True
        ):
            link = pymunk.Body(1, LINK_MOMENT)
            link.position, link.angle = midpoint, heading
            links.append(link)
        particles = [pymunk.Circle(link, PARTICLE_RADIUS, tail) for link in links]
        particles.append(pymunk.Circle(links[-1], PARTICLE_RADIUS, head))
        for particle in particles:
            particle.friction = FRICTION
        space.add(*links, *particles)
        for first, second in itertools.pairwise(links):
            for joint in (
                pymunk.RotaryLimitJoint(first, second, -MAX_JOINT_ANGLE, MAX_JOINT_ANGLE),
                pymunk.PivotJoint(first, second, head, tail),
            ):
                joint.collide_bodies = False
                joint.error_bias = ERROR_BIAS
                space.add(joint)
        return particles
