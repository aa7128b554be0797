"""Gymnasium IDs as environments, compared with the environments as Gymnasium runs them."""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

from rayprh.envs import World, check_world, make_env
from rayprh.errors import InputError

CLASSIC_CONTROL_IDS = ["Pendulum-v1", "MountainCarContinuous-v0"]
MUJOCO_IDS = ["Reacher-v5", "Hopper-v5", "Ant-v5"]


@pytest.fixture
def without_opengl(monkeypatch):
    """Replace MuJoCo's renderer, so that the dynamics are tested on machines without OpenGL."""
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.setattr(MujocoRenderer, "render", lambda self, mode: np.zeros((8, 8, 3), np.uint8))


@pytest.mark.parametrize("env_id", [*CLASSIC_CONTROL_IDS, *MUJOCO_IDS])
def test_transitions_match_gymnasium_in_reverse_order(env_id, without_opengl):
    reference = gymnasium.make(env_id).unwrapped
    read_state = getattr(reference, "state_vector", lambda: np.array(reference.state, np.float64))
    reference.reset(seed=0)
    reference.action_space.seed(0)
    steps = []
    for _ in range(20):
        state, action = read_state(), reference.action_space.sample()
        reference.step(action)
        steps.append((state, action, read_state()))
    env = make_env(env_id)
    for state, action, expected in reversed(steps):
        np.testing.assert_allclose(env.transition(state, action)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "env_id", ["Pendulum-v1", pytest.param("MountainCarContinuous-v0", marks=pytest.mark.slow)]
)
def test_classic_control_env_passes_check_world(env_id):
    check_world(make_env(env_id))


@pytest.mark.slow
@pytest.mark.parametrize("env_id", MUJOCO_IDS[:2])
def test_mujoco_env_passes_check_world(env_id):
    try:
        env = make_env(env_id)
    except InputError as error:
        pytest.skip(str(error))
    check_world(env)
    env.close()


def test_pendulum_frame_does_not_show_previous_action():
    env = make_env("Pendulum-v1")
    expected, info = env.reset(seed=0)
    env.advance([2.0])
    env.restore(info["state"])
    np.testing.assert_array_equal(env.draw(), expected["pixels"])


@pytest.mark.parametrize(("env_id", "state_size"), [("Pendulum-v1", 2), ("Reacher-v5", 8)])
def test_distance_wraps_unlimited_angle_and_ignores_velocity(env_id, state_size, without_opengl):
    goal = np.zeros(state_size)
    goal[0], goal[-1] = 2 * np.pi + 0.25, 5
    assert make_env(env_id).distance(np.zeros(state_size), goal) == pytest.approx(0.25)


def test_id_of_builtin_env_needs_no_adapter():
    env = make_env("rayprh/Wall-v0")
    assert isinstance(env, World)
    assert type(env).__name__ == "Wall"


def test_missing_pygame_error_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(InputError, match=r"cannot render Pendulum-v1.*pip install pygame-ce"):
        make_env("Pendulum-v1")


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms always have OpenGL")
def test_missing_opengl_error_names_the_libraries(monkeypatch):
    for variable in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(InputError, match=r"cannot render Reacher-v5.*libegl1.*libosmesa6"):
        make_env("Reacher-v5")


@pytest.mark.parametrize(
    ("env_id", "message"), [("Pendulm-v1", "cannot create.*Pendulum"), ("CartPole-v1", "one-dimensional Box")]
)
def test_unsupported_id_raises_input_error(env_id, message):
    with pytest.raises(InputError, match=message):
        make_env(env_id)


def test_env_without_adapter_error_names_plugin_syntax(monkeypatch):
    class OpaqueEnv(gymnasium.Env):
        action_space = observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    spec = gymnasium.envs.registration.EnvSpec("Opaque-v0", OpaqueEnv)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(InputError, match=r"cannot restore the state.*FILE\.py:CLASS"):
        make_env(spec.id)


@pytest.mark.integration
def test_triton_imports_after_mujoco_has_rendered():
    script = """
import importlib.util
from rayprh.envs import make_env
from rayprh.errors import InputError
try:
    make_env("Reacher-v5").close()
except InputError:
    raise SystemExit(77)
importlib.util.find_spec("triton") and __import__("triton")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], timeout=120)
    if result.returncode == 77:
        pytest.skip("MuJoCo cannot render on this machine")
    assert result.returncode == 0
