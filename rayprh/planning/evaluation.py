"""Model-predictive control (MPC): plan, execute, observe, and repeat."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from rayprh.envs import World
from rayprh.errors import InputError
from rayprh.planning.policies import Policy


class Task(NamedTuple):
    """A start state, a goal state, and the seed of the policy's noise."""

    start: np.ndarray
    goal: np.ndarray
    seed: int


@dataclass
class EpisodeResult:
    """The record of one episode.

    Attributes:
        state: The final state.
        distances: The distance to the goal at the start, and after each MPC iteration.
        plans: The executed actions (steps, action dimension) of each MPC iteration.
        solved: Whether the final state meets the success criterion.
        rollout_count: The rollouts that all of the episode's searches used.
        seconds: The duration of encoding, planning and execution. A batch's time is divided equally.
    """

    state: np.ndarray
    distances: list[float]
    plans: list[np.ndarray] = field(default_factory=list)
    solved: bool = False
    rollout_count: int = 0
    seconds: float = 0.0


def run_episodes(
    world: World,
    agent: Policy,
    tasks: Sequence[Task],
    replans: int,
    executed_action_count: int | None = None,
    warm_start: bool = True,
) -> Iterator[tuple[int, EpisodeResult]]:
    """Run `tasks` as one batch, and yield each task's index and result when its episode ends.

    Success is tested only at the end of an MPC iteration, as in DINO-WM.

    Args:
        world: The environment.
        agent: The policy.
        tasks: The episodes to run.
        replans: The maximum number of MPC iterations per episode.
        executed_action_count: The simulator steps to execute of each plan; by default all.
        warm_start: Whether a search starts from the unexecuted remainder of the previous plan.

    Raises:
        InputError: `replans` or `executed_action_count` is less than 1.
    """
    for name, value in (("replans", replans), ("executed_action_count", executed_action_count)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, got {value}")
    if not tasks:
        return
    start_time = time.perf_counter()
    goals = agent.encode_observations(world, [task.goal for task in tasks])
    generators = [torch.Generator().manual_seed(task.seed) for task in tasks]
    results = [EpisodeResult(task.start, [world.distance(task.start, task.goal)]) for task in tasks]
    active_indices, remainders = list(range(len(tasks))), None
    while active_indices:
        starts = agent.encode_observations(world, [results[index].state for index in active_indices])
        plans, rollout_counts = agent.plan(
            starts, [goals[i] for i in active_indices], [generators[i] for i in active_indices], remainders
        )
        executed_plans = plans[:, :executed_action_count]
        for index, plan, rollout_count in zip(active_indices, executed_plans, rollout_counts, strict=True):
            result, goal = results[index], tasks[index].goal
            result.state = world.simulate(result.state, plan[None])[0]
            result.plans.append(plan)
            result.distances.append(world.distance(result.state, goal))
            result.solved = bool(world.solved(result.state, goal))
            result.rollout_count += rollout_count

        seconds = (time.perf_counter() - start_time) / len(active_indices)
        remaining_rows = []
        for row, index in enumerate(active_indices):
            results[index].seconds += seconds
            if results[index].solved or len(results[index].plans) == replans:
                yield index, results[index]
            else:
                remaining_rows.append(row)
        active_indices = [active_indices[row] for row in remaining_rows]
        if warm_start and executed_action_count:
            remainders = plans[remaining_rows, executed_action_count:]
        start_time = time.perf_counter()
