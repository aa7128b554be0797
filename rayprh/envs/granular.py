"""Granular: 100 grains on a table, pushed with a flat tool."""

import itertools
import math

import numpy as np
import pymunk

from rayprh.envs.tabletop import Tabletop

GRAINS_PER_SIDE = 10
SPACING = 0.23
MIN_RADIUS, MAX_RADIUS = 0.08, 0.11
FRICTION = 1.0


class Granular(Tabletop):
    """100 circular grains. A goal is the initial square, scaled by 0.6 to 0.9 and translated."""

    color = (20, 60, 230)
    solver_iterations = 10
    tool_half_width, tool_radius = 0.45, 0.05

    def __init__(self, render_mode: str | None = None) -> None:
        template = -1 + SPACING * np.array(list(itertools.product(range(GRAINS_PER_SIDE), repeat=2)))
        # Equal radii would pack into a rigid lattice. The golden-ratio sequence has low discrepancy.
        sizes = np.arange(len(template)) * (1 + 5**0.5) / 2 % 1
        super().__init__(template, MIN_RADIUS + (MAX_RADIUS - MIN_RADIUS) * sizes, render_mode)

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        return self.template.flatten()

    def _sample_goal_shape(self, rng: np.random.Generator) -> np.ndarray:
        return self.template * rng.uniform(0.6, 0.9)

    def _add_particles(self, space: pymunk.Space, centers: np.ndarray) -> list[pymunk.Circle]:
        grains = []
        for center, radius in zip(centers.tolist(), self.radii.tolist(), strict=True):
            body = pymunk.Body(1, math.inf)  # Irregular grains slide without rolling.
            body.position = center
            grain = pymunk.Circle(body, radius)
            grain.friction = FRICTION
            space.add(body, grain)
            grains.append(grain)
        return grains
