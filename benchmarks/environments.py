"""Steps and rendered frames per second of CPU time, for each built-in environment under its data policy."""

import time
from collections.abc import Callable

import numpy as np

from rayprh.envs import ENV_NAMES, Trajectory, World, make_env

EPISODE_COUNT = 10
EPISODE_LENGTH = 20


def measure_step_rate(world: World, step: Callable, episodes: list[Trajectory], seconds: float) -> float:
    """Replay `episodes` through `step` for at least `seconds`, and return the steps per CPU second."""
    step_count, start_time = 0, time.process_time()
    while step_count == 0 or time.process_time() - start_time < seconds:
        for states, actions in episodes:
            world.restore(states[0])
            for action in actions:
                step(action)
            step_count += len(actions)
    return step_count / (time.process_time() - start_time)


def run(seconds: float = 1.0) -> list[dict]:
    """Return one row per environment. A step is one transition; a frame also renders an observation."""
    rows = []
    for name in ENV_NAMES:
        world, rng = make_env(name), np.random.default_rng(0)
        episodes = [world.record(rng, EPISODE_LENGTH) for _ in range(EPISODE_COUNT)]
        rows.append(
            {
                "case": name,
                "steps_per_second": measure_step_rate(world, world.advance, episodes, seconds),
                "frames_per_second": measure_step_rate(world, world.step, episodes, seconds),
            }
        )
    return rows
