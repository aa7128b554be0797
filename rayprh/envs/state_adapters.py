"""Adapters that save and restore the state of Gymnasium's classic-control and MuJoCo environments."""

import contextlib
import ctypes.util
import importlib
import os
import sys
from abc import abstractmethod
from typing import Any

import gymnasium
import numpy as np

from rayprh.envs.base import FRAME_SIZE, World
from rayprh.envs.geometry import wrap_angles
from rayprh.envs.gymnasium_adapter import REQUIRED_METHODS, adapt_env, clip_action, get_action_space
from rayprh.envs.rendering import resize_frame
from rayprh.errors import InputError


class StateAdapter(World):
    """Runs the unwrapped Gymnasium environment `env` from arbitrary states.

    Attributes:
        success_distance: The threshold on `distance`, if `has_success`.
        rendering_requirement: The installation instruction to give when rendering fails.

    Raises:
        InputError: The action space is not a one-dimensional `Box`, or `env` cannot render.
    """

    success_distance = 0.0
    rendering_requirement: str

    def __init__(self, env: Any) -> None:
        self.env = env
        action_space = get_action_space(env)
        self._state = state = self.initial_state(np.random.default_rng(0))
        super().__init__(len(state), len(self.proprio()), action_space, "rgb_array")
        self._state = state
        try:
            self._initialize_renderer()
        except Exception as error:
            name = env.spec.id if env.spec else type(env).__name__
            raise InputError(
                f"cannot render {name}: {self.rendering_requirement} ({type(error).__name__}: {error})"
            ) from error

    @abstractmethod
    def _read_state(self) -> np.ndarray:
        """Return a float64 copy of the state of `env`."""

    @abstractmethod
    def _write_state(self, state: np.ndarray) -> None:
        """Set the state of `env`, and clear everything else that affects the next step or frame."""

    def _initialize_renderer(self) -> None:
        self.draw()

    def initial_state(self, rng: np.random.Generator) -> np.ndarray:
        self.env.reset(seed=int(rng.integers(2**31)))
        return self._read_state()

    def transition(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, bool]:
        self._write_state(state)
        self.env.step(clip_action(action, self.action_space))
        return self._read_state(), False

    def draw(self) -> np.ndarray:
        self._write_state(self._state)
        return resize_frame(np.ascontiguousarray(self.env.render()))

    def solved(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return self.distance(state, goal) < self.success_distance

    def close(self) -> None:
        self.env.close()


class ClassicControlAdapter(StateAdapter):
    """For an environment whose attribute `state` is (position, velocity). `distance` compares positions."""

    rendering_requirement = "classic-control environments require pygame; run `pip install pygame-ce`"
    success_distance = 0.02

    def _initialize_renderer(self) -> None:
        # SDL would otherwise probe for a display, and replace the process's SIGTERM handler.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        super()._initialize_renderer()

    def _read_state(self) -> np.ndarray:
        return np.array(self.env.state, np.float64)

    def _write_state(self, state: np.ndarray) -> None:
        self.env.state = state.copy()

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        return float(abs(state[0] - goal[0]))


class PendulumAdapter(ClassicControlAdapter):
    """For Pendulum, whose position is an unwrapped angle. Proprio is (cos, sin, angular velocity)."""

    success_distance = 0.1

    def _write_state(self, state: np.ndarray) -> None:
        super()._write_state(state)
        self.env.last_u = None  # The renderer would show the previous torque as an arrow.

    def proprio(self) -> np.ndarray:
        angle, velocity = self._state
        return np.array([np.cos(angle), np.sin(angle), velocity], np.float32)

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        return float(abs(wrap_angles(state[0] - goal[0])))


def _select_opengl_backend() -> None:
    """On Linux without a display, set `MUJOCO_GL` unless it is set. Raise `OSError` if no backend exists.

    Gymnasium would otherwise select GLFW, which can abort the process without a display.
    """
    if sys.platform != "linux" or any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"))):
        return
    for library in ("EGL", "OSMesa"):
        if ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = library.lower()
            return
    raise OSError("there is no display, and neither libEGL nor libOSMesa is installed")


class MujocoAdapter(StateAdapter):
    """For a `MujocoEnv`. The state is (qpos, qvel, act), and `distance` compares joint positions."""

    rendering_requirement = (
        "MuJoCo requires OpenGL; without a display, install EGL (`apt-get install libegl1`), "
        "or install OSMesa (`apt-get install libosmesa6`) and set MUJOCO_GL=osmesa"
    )
    has_success = False

    def __init__(self, env: Any) -> None:
        import mujoco

        self._mujoco = mujoco
        model = env.model
        # A warm-started constraint solver would make a step depend on the previous one.
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_WARMSTART)
        model.light_castshadow[:] = False  # Shadows dominate the software rendering time.
        is_unlimited_hinge = (model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)) & (model.jnt_limited == 0)
        self._periodic_indices = model.jnt_dofadr[is_unlimited_hinge]
        super().__init__(env)

    def _initialize_renderer(self) -> None:
        # Importing Triton after Mesa has loaded another LLVM crashes the process; torch imports it lazily.
        with contextlib.suppress(ImportError):
            importlib.import_module("triton")
        _select_opengl_backend()
        super()._initialize_renderer()

    def _read_state(self) -> np.ndarray:
        data = self.env.data
        return np.concatenate([data.qpos, data.qvel, data.act])

    def _write_state(self, state: np.ndarray) -> None:
        model, data = self.env.model, self.env.data
        self._mujoco.mj_resetData(model, data)
        data.qpos[:], data.qvel[:], data.act[:] = np.split(state, [model.nq, model.nq + model.nv])
        self._mujoco.mj_forward(model, data)

    def distance(self, state: np.ndarray, goal: np.ndarray) -> float:
        model = self.env.model
        difference = np.zeros(model.nv)
        positions = (np.array(vector[: model.nq], np.float64) for vector in (state, goal))
        self._mujoco.mj_differentiatePos(model, difference, 1.0, *positions)
        difference[self._periodic_indices] = wrap_angles(difference[self._periodic_indices])
        return float(np.linalg.norm(difference))


_ADAPTERS: dict[str, type[StateAdapter]] = {
    "PendulumEnv": PendulumAdapter,
    "Continuous_MountainCarEnv": ClassicControlAdapter,
    "MujocoEnv": MujocoAdapter,
}


def make_gymnasium_env(env_id: str) -> World:
    """Create the Gymnasium environment `env_id`, and wrap it in the adapter for its class.

    Raises:
        InputError: `env_id` is not registered, has discrete actions, has no adapter, or cannot render.
    """
    try:
        env = gymnasium.make(env_id, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot create the Gymnasium environment {env_id!r}: {error}") from error
    unwrapped: Any = env.unwrapped
    if isinstance(unwrapped, World):
        return unwrapped
    if all(map(env.has_wrapper_attr, REQUIRED_METHODS)):
        return adapt_env(env)
    get_action_space(env)
    for base_class in type(unwrapped).__mro__:
        if adapter := _ADAPTERS.get(base_class.__name__):
            env.close()
            size: dict[str, Any] = (
                {"width": FRAME_SIZE, "height": FRAME_SIZE} if adapter is MujocoAdapter else {}
            )
            return adapter(gymnasium.make(env_id, render_mode="rgb_array", **size).unwrapped)
    raise InputError(
        f"cannot restore the state of {env_id!r}: only MuJoCo and classic-control environments have "
        "adapters; wrap it in a class as in examples/my_world.py, and set simulator to FILE.py:CLASS"
    )
