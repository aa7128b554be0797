"""A custom solver and a custom objective. docs/planning.md defines both interfaces.

plan:
  planner: {name: my_solver.py:PredictiveSampling, iterations: 10, arguments: {decay: 0.8}}
  objective: my_solver.py:RunningCost
"""

import torch
from torch import Tensor

from rayprh.config import PlannerSpec
from rayprh.models import WorldModel
from rayprh.planning import SearchProblem


class PredictiveSampling:
    """Perturbs the lowest-cost plan with Gaussian noise of standard deviation `decay**iteration`."""

    def __init__(self, spec: PlannerSpec, decay: float = 0.85) -> None:
        self.spec, self.decay = spec, decay

    def solve(self, problem: SearchProblem) -> Tensor:
        """Return normalized plans (episodes, steps, action dimension)."""
        plans = problem.initial_plans
        shape = (self.spec.candidates, *plans.shape[1:])
        for iteration in range(self.spec.iterations):
            noise = torch.stack([torch.randn(shape, generator=generator) for generator in problem.generators])
            noise[:, 0] = 0  # Candidate 0 is the current plan, so the cost never increases.
            candidates = plans[:, None] + self.decay**iteration * noise.to(plans.device)
            best_indices = problem.compute_costs(candidates).argmin(dim=1)
            plans = candidates[range(len(plans)), best_indices]
        return plans


class RunningCost:
    """Averages the distance to the goal over all predicted steps, which rewards reaching it early."""

    def __init__(self, model: WorldModel, alpha: float) -> None:
        self.model, self.alpha = model, alpha

    def __call__(self, start: Tensor, goal: Tensor, actions: Tensor) -> Tensor:
        """Return costs (M,) of actions (M, steps, action dimension), for latents (M, tokens, channels)."""
        costs = []
        for latent in self.model.iterate_rollout(start, actions):
            visual, proprio = self.model.split((latent - goal).square())
            costs.append(visual.mean(dim=(1, 2)) + self.alpha * proprio.mean(dim=(1, 2)))
        return torch.stack(costs).mean(dim=0)
