"""Policies that use no world model. Each implements `Policy` on simulator states."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayprh.envs import World
from rayprh.errors import InputError
from rayprh.planning.policies import PlanBatch, PlanSpace
from rayprh.planning.solvers import SearchProblem, Solver, solve_problem


@dataclass
class BaselinePolicy:
    """The base class of policies that receive the states of `world`, and plan in `plan_space`."""

    world: World
    plan_space: PlanSpace

    def encode_observations(self, world: World, states: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Return `states` unchanged."""
        return states

    def plan(
        self,
        starts: Sequence,
        goals: Sequence,
        generators: Sequence[torch.Generator],
        warm_start: np.ndarray | None = None,
    ) -> PlanBatch:
        """Call `compute_plan` for each episode. These plans use no rollouts."""
        plans = [self.compute_plan(*episode) for episode in zip(starts, goals, generators, strict=True)]
        return PlanBatch(np.stack(plans), [0] * len(plans))

    def compute_plan(self, start: np.ndarray, goal: np.ndarray, generator: torch.Generator) -> np.ndarray:
        """Return one episode's actions (S, a), in the environment's units."""
        raise NotImplementedError


class RandomPolicy(BaselinePolicy):
    """Samples independent Gaussian actions with the training data's mean and standard deviation."""

    def compute_plan(self, start: np.ndarray, goal: np.ndarray, generator: torch.Generator) -> np.ndarray:
        return self.plan_space.denormalize_actions(torch.randn(self.plan_space.shape, generator=generator))


class NoOpPolicy(BaselinePolicy):
    """Repeats the environment's `idle_action`."""

    def compute_plan(self, start: np.ndarray, goal: np.ndarray, generator: torch.Generator) -> np.ndarray:
        return np.broadcast_to(self.world.idle_action, self.plan_space.shape)


class ProprioPolicy(BaselinePolicy):
    """Runs the environment's proprio controller, which receives only the current and the goal proprio.

    The simulator is deterministic, so the recorded actions reproduce closed-loop control at every step.
    """

    def compute_plan(self, start: np.ndarray, goal: np.ndarray, generator: torch.Generator) -> np.ndarray:
        world = self.world
        if (controller := world.get_proprio_controller()) is None:
            raise InputError(f"{type(world).__name__} has no proprio controller")
        world.restore(goal)
        goal_proprio, actions = world.proprio(), []
        world.restore(start)
        for _ in range(self.plan_space.shape[0]):
            actions.append(controller(world.proprio(), goal_proprio))
            world.advance(actions[-1])
        return np.array(actions)


@dataclass
class OraclePolicy(BaselinePolicy):
    """Runs `solver` on the simulator, with the environment's `goal_cost` as the objective."""

    solver: Solver

    def plan(
        self,
        starts: Sequence,
        goals: Sequence,
        generators: Sequence[torch.Generator],
        warm_start: np.ndarray | None = None,
    ) -> PlanBatch:
        """Implement `Policy.plan` for states. A rollout is one simulated candidate."""

        def compute_costs(actions: Tensor, indices: list[int]) -> Tensor:
            if actions.requires_grad:
                raise InputError(
                    "the oracle's simulator is not differentiable; set oracle to another planner"
                )
            costs = [
                self.world.goal_cost(self.world.simulate(starts[index], candidates), goals[index])
                for index, candidates in zip(
                    indices, self.plan_space.denormalize_actions(actions), strict=True
                )
            ]
            return torch.from_numpy(np.stack(costs)).float()

        initial_plans = self.plan_space.create_initial_plans(len(starts), warm_start)
        problem = SearchProblem(compute_costs, initial_plans, generators)
        plans = solve_problem(self.solver, problem)
        return PlanBatch(self.plan_space.denormalize_actions(plans), problem.rollout_counts)
