"""A custom environment: a puck that slides with damping. Copy this file and modify it.

It is a Gymnasium environment that imports nothing from rayprh. docs/worlds.md defines the interface.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

FRAME_SIZE = 112
RADIUS = 0.08
THRUST = 0.02
VELOCITY_DECAY = 0.7
SUCCESS_DISTANCE = 0.08


class Puck(gymnasium.Env):
    """The state is (x, y, vx, vy) on the unit square, and an action is a thrust."""

    def __init__(self) -> None:
        self.action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = spaces.Dict(
            pixels=spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 3), np.uint8),
            proprio=spaces.Box(-1, 1, (4,)),
        )
        self.state = np.zeros(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        if options and "state" in options:
            self.state = np.array(options["state"], np.float64)
        else:
            self.state = np.array([*self.np_random.uniform(RADIUS, 1 - RADIUS, 2), 0, 0])
        return self.observe(), {"state": self.state.copy()}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        velocity = VELOCITY_DECAY * self.state[2:] + THRUST * action
        next_position = self.state[:2] + velocity
        position = next_position.clip(RADIUS, 1 - RADIUS)
        collided = position != next_position
        self.state = np.concatenate([position, np.where(collided, -velocity, velocity)])
        return self.observe(), 0.0, False, False, {"state": self.state.copy(), "contact": collided.any()}

    def observe(self) -> dict[str, np.ndarray]:
        axis = (np.arange(FRAME_SIZE) + 0.5) / FRAME_SIZE
        pixels = np.full((FRAME_SIZE, FRAME_SIZE, 3), (225, 240, 250), np.uint8)
        pixels[np.hypot(axis - self.state[0], axis[:, None] - self.state[1]) < RADIUS] = (200, 40, 40)
        return {"pixels": pixels, "proprio": self.state.astype(np.float32)}

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        return float(np.linalg.norm(state[:2] - goal[:2]))

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return self.distance(state, goal) < SUCCESS_DISTANCE
