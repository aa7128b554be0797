"""Reacher: a planar two-link arm, on MuJoCo. The state is (shoulder, wrist, and their velocities)."""

import math

import mujoco
import numpy as np
from gymnasium.spaces import Box

from rayprh.envs.base import ProprioController, World
from rayprh.envs.geometry import make_rectangle, normalize_points, rotate_points, wrap_angles
from rayprh.envs.rendering import Canvas

LINK_LENGTH = 0.12
WRIST_LIMIT = math.radians(160)
SUBSTEP_COUNT = 2
SUCCESS_ANGLE = 0.2
VIEW_RADIUS = 0.27
RENDERED_LINK_RADIUS = 0.03
BACKGROUND_COLOR = (38, 64, 89)
LINK_COLORS = (230, 170, 80), (120, 210, 230)
CONTROLLER_GAIN = 1.0

# A warm-started constraint solver would make a step depend on the previous one.
_MODEL_XML = f"""
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.02"><flag contact="disable" warmstart="disable"/></option>
  <default>
    <joint type="hinge" axis="0 0 1" damping="0.04"/>
    <geom type="capsule" fromto="0 0 0 {LINK_LENGTH} 0 0" size="0.01"/>
    <motor gear="0.3" ctrlrange="-1 1" ctrllimited="true"/>
  </default>
  <worldbody>
    <body>
      <joint name="shoulder"/><geom/>
      <body pos="{LINK_LENGTH} 0 0">
        <joint name="wrist" limited="true" range="{-WRIST_LIMIT} {WRIST_LIMIT}"/><geom/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/><motor joint="wrist"/></actuator>
</mujoco>
"""


class Reacher(World):
    """An action is the two joint torques in [-1, 1]. The task is to match both joint angles of the goal."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(4, 2, Box(-1, 1, (2,)), render_mode)
        self._model = mujoco.MjModel.from_xml_string(_MODEL_XML)
        self._data = mujoco.MjData(self._model)
        self._background = Canvas(BACKGROUND_COLOR, -VIEW_RADIUS, VIEW_RADIUS, y_up=True)

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([rng.uniform(-math.pi, math.pi), rng.uniform(-WRIST_LIMIT, WRIST_LIMIT), 0, 0])

    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        data = self._data
        data.qpos[:], data.qvel[:], data.ctrl[:] = state[:2], state[2:], action
        mujoco.mj_step(self._model, data, SUBSTEP_COUNT)
        return np.concatenate([data.qpos, data.qvel]), bool(abs(data.qpos[1]) >= WRIST_LIMIT)

    def proprio(self) -> np.ndarray:
        """Return both joint angles. The shoulder's is not wrapped, so it is continuous in time."""
        return self._state[:2].astype(np.float32)

    def draw(self) -> np.ndarray:
        canvas, joint = self._background.copy(), np.zeros(2)
        link = make_rectangle(0, -RENDERED_LINK_RADIUS, LINK_LENGTH, RENDERED_LINK_RADIUS)
        for angle, color in zip(self._state[:2].cumsum(), LINK_COLORS, strict=True):
            next_joint = joint + rotate_points(np.array([LINK_LENGTH, 0]), angle)
            canvas.fill_polygon(joint + rotate_points(link, angle), color)
            canvas.fill_circles([joint, next_joint], RENDERED_LINK_RADIUS, color)
            joint = next_joint
        return canvas.to_frame()

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        """Return the larger of the two joint angle errors, in radians."""
        return float(np.abs(wrap_angles(state[:2] - goal[:2])).max())

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return self.distance(state, goal) < SUCCESS_ANGLE

    def get_proprio_controller(self) -> ProprioController:
        return _compute_controller_action

    def coverage_points(self, states: np.ndarray) -> np.ndarray:
        limits = np.array([math.pi, WRIST_LIMIT])
        return normalize_points(wrap_angles(states[:, :2]), -limits, limits)


def _compute_controller_action(angles: np.ndarray, goal_angles: np.ndarray) -> np.ndarray:
    error = goal_angles - angles
    error[0] = wrap_angles(error[0])  # Only the shoulder is periodic.
    return (CONTROLLER_GAIN * error).clip(-1, 1)
