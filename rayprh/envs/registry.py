"""Construction of environments by name. Each physics library is imported on first use."""

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rayprh.config import SimulatorSpec
from rayprh.config.builtin_envs import is_gymnasium_id
from rayprh.envs.base import World
from rayprh.envs.gymnasium_adapter import adapt_env
from rayprh.envs.state_adapters import make_gymnasium_env
from rayprh.errors import InputError

# The keys are also module names in this package.
_CLASS_NAMES = {
    "wall": "Wall",
    "pointmaze": "PointMaze",
    "pusht": "PushT",
    "rope": "Rope",
    "granular": "Granular",
    "reacher": "Reacher",
}
ENV_NAMES = tuple(_CLASS_NAMES)


def make_env(name: str) -> World:
    """Create the environment `name`: one of `ENV_NAMES`, or a Gymnasium ID such as `Pendulum-v1`.

    Raises:
        InputError: `name` is unknown, or the Gymnasium environment cannot be restored or rendered.
    """
    if is_gymnasium_id(name):
        return make_gymnasium_env(name)
    if name not in ENV_NAMES:
        raise InputError(f"unknown environment {name!r}: expected {', '.join(ENV_NAMES)} or a Gymnasium ID")
    env = load_env_creator(_get_entry_point(name))()
    assert isinstance(env, World)
    return env


def open_simulator(spec: SimulatorSpec) -> World:
    """Create the built-in, Gymnasium or plugin environment of `spec`. Raise `InputError` if that fails."""
    return adapt_env(spec.plugin.instantiate()) if spec.plugin else make_env(spec.name)


def register_envs() -> None:
    """Register each built-in environment with Gymnasium as `rayprh/CLASS-v0`."""
    for name, class_name in _CLASS_NAMES.items():
        gymnasium.register(f"rayprh/{class_name}-v0", _get_entry_point(name))


def _get_entry_point(name: str) -> str:
    return f"rayprh.envs.{name}:{_CLASS_NAMES[name]}"
