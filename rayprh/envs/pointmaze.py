"""PointMaze: a force-controlled ball in a U-shaped maze, on MuJoCo. The state is (x, y, vx, vy)."""

import itertools
from collections.abc import Sequence

import mujoco
import numpy as np
from gymnasium.spaces import Box

from rayprh.envs.base import ProprioController, StartAndGoal, Trajectory, World
from rayprh.envs.geometry import make_rectangle, normalize_points
from rayprh.envs.rendering import Canvas

# Row i contains the unit cells at x = i - 0.2, and column j those at y = j - 0.2.
LAYOUT = ("#####", "#...#", "###.#", "#...#", "#####")
WALL_CENTERS = [
    (i - 0.2, j - 0.2) for i, row in enumerate(LAYOUT) for j, cell in enumerate(row) if cell == "#"
]
FREE_LOW, FREE_HIGH = 0.3, 3.3
SUBSTEPS = 5
MAX_SPEED = 5.0
MAX_START_SPEED = 5.2262554
SUCCESS_DISTANCE = 0.5
CONTROLLER_POSITION_GAIN, CONTROLLER_VELOCITY_GAIN = 10.0, 1.0
RENDERED_RADIUS = 0.2
# Half of the outer wall is in view.
VIEW_LOW, VIEW_HIGH = -0.2, 3.8
BALL_COLOR, WALL_COLOR = (102, 204, 102), (178, 128, 76)
FLOOR_COLORS = (51, 76, 102), (26, 51, 76)

_WALL_GEOMS = "".join(f'<geom type="box" pos="{x} {y} 0" size="0.5 0.5 0.2"/>' for x, y in WALL_CENTERS)
# A warm-started constraint solver would make a step depend on the previous one.
_MODEL_XML = f"""
<mujoco>
  <option timestep="0.01" gravity="0 0 0" iterations="20" integrator="Euler">
    <flag warmstart="disable"/>
  </option>
  <default>
    <joint type="slide" damping="1"/>
    <geom density="1000" margin="0.002" condim="1"/>
    <motor gear="100" ctrlrange="-1 1" ctrllimited="true"/>
  </default>
  <worldbody>
    {_WALL_GEOMS}
    <body>
      <geom type="sphere" size="0.1"/>
      <joint name="x" axis="1 0 0"/>
      <joint name="y" axis="0 1 0"/>
    </body>
  </worldbody>
  <actuator><motor joint="x"/><motor joint="y"/></actuator>
</mujoco>
"""


class PointMaze(World):
    """DINO-WM's PointMaze environment. An action (2,) is a force, clipped to [-1, 1]."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(4, 4, Box(-1, 1, (2,)), render_mode)
        self._model = mujoco.MjModel.from_xml_string(_MODEL_XML)
        self._data = mujoco.MjData(self._model)
        self._background = _render_background()

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        while True:
            x, y = rng.uniform(0.5, 3.1, 2)
            if x <= 1.1 or x >= 2.5 or y >= 2.5:
                return np.array([x, y, *rng.uniform(-MAX_START_SPEED, MAX_START_SPEED, 2)])

    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        data = self._data
        data.qpos[:] = state[:2]
        data.qvel[:] = state[2:].clip(-MAX_SPEED, MAX_SPEED)
        data.ctrl[:] = action
        contact = False
        for _ in range(SUBSTEPS):
            mujoco.mj_step(self._model, data)
            contact = contact or data.ncon > 0
        return np.concatenate([data.qpos, data.qvel]), contact

    def draw(self) -> np.ndarray:
        canvas = self._background.copy()
        canvas.fill_circles(self._state[None, :2], RENDERED_RADIUS, BALL_COLOR)
        return canvas.to_frame()

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        return float(np.linalg.norm(state[:2] - goal[:2]))

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return self.distance(state, goal) < SUCCESS_DISTANCE

    def get_proprio_controller(self) -> ProprioController:
        """Return a PD controller on the position, which ignores the walls."""
        return _compute_pd_action

    def sample_task(self, rng: np.random.Generator, held_out: Sequence[Trajectory]) -> StartAndGoal:
        return self.initial_state(rng), self.initial_state(rng)

    def coverage_points(self, states: np.ndarray) -> np.ndarray:
        return normalize_points(states[:, :2], FREE_LOW, FREE_HIGH)


def _compute_pd_action(proprio: np.ndarray, goal_proprio: np.ndarray) -> np.ndarray:
    error = goal_proprio[:2] - proprio[:2]
    return (CONTROLLER_POSITION_GAIN * error - CONTROLLER_VELOCITY_GAIN * proprio[2:]).clip(-1, 1)


def _render_background() -> Canvas:
    canvas = Canvas(FLOOR_COLORS[0], VIEW_LOW, VIEW_HIGH, y_up=True)
    cell = make_rectangle(-0.5, -0.5, 0.5, 0.5)
    for i, j in itertools.product(range(6), repeat=2):
        if (i + j) % 2:
            canvas.fill_polygon(FREE_LOW + (cell + np.array([i, j]) + 0.5) / 2, FLOOR_COLORS[1])
    for center in WALL_CENTERS:
        canvas.fill_polygon(cell + center, WALL_COLOR)
    return canvas
