"""Simulated environments. Importing this package registers the built-in ones as `rayprh/NAME-v0`."""

from rayprh.envs.base import Trajectory, World, sample_unsolved_task
from rayprh.envs.env_checker import check_world
from rayprh.envs.gymnasium_adapter import adapt_env
from rayprh.envs.registry import ENV_NAMES, make_env, open_simulator, register_envs

__all__ = [
    "ENV_NAMES",
    "Trajectory",
    "World",
    "adapt_env",
    "check_world",
    "make_env",
    "open_simulator",
    "sample_unsolved_task",
]

register_envs()
