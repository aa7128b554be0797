"""Gradient descent on the actions, through the world model."""

import torch
from torch import Tensor

from rayprh.config.planner import PlannerSpec
from rayprh.planning.solvers.base import SearchProblem, sample_correlated_noise, select_best

# In standard deviations of the training actions. Out-of-distribution gradients exploit the model's errors.
ACTION_BOUND = 3.0
_ADAM_BETAS = 0.5, 0.99  # Low momentum, because a search has few steps.
_ADAM_EPSILON = 1e-12


class GradientSolver:
    """Samples `candidates` plans, runs Adam on the `elites` best, and returns the best plan evaluated.

    The learning rate decays linearly over `iterations` steps.
    """

    def __init__(self, spec: PlannerSpec) -> None:
        self.spec = spec

    def solve(self, problem: SearchProblem) -> Tensor:
        """Return one plan per episode, (E, S, a). The cost must be differentiable."""
        spec, mean = self.spec, problem.initial_plans.unsqueeze(1)
        shape = (spec.candidates, *mean.shape[2:])
        noise = torch.stack(
            [sample_correlated_noise(shape, spec.correlation, generator) for generator in problem.generators]
        )
        noise[:, 0] = 0
        candidates = (mean + noise.to(mean.device)).clamp(-ACTION_BOUND, ACTION_BOUND)
        actions, costs = select_best(candidates, problem.compute_costs(candidates), spec.elites)
        best_actions, best_costs = actions[:, :1], costs[:, :1]
        # Adam is inlined because importing `torch.optim` takes longer than a small search.
        first_moment, second_moment = torch.zeros_like(actions), torch.zeros_like(actions)
        for step in range(1, spec.iterations + 2):
            is_final = step > spec.iterations
            with torch.enable_grad():
                costs = problem.compute_costs(actions.requires_grad_(not is_final))
                gradient = (
                    None if is_final else torch.autograd.grad(costs.sum(), actions)[0].nan_to_num(0, 0, 0)
                )
            actions = actions.detach()
            best_actions, best_costs = select_best(
                torch.cat([best_actions, actions], dim=1), torch.cat([best_costs, costs.detach()], dim=1), 1
            )
            if gradient is not None:
                first_moment.lerp_(gradient, 1 - _ADAM_BETAS[0])
                second_moment.lerp_(gradient.square(), 1 - _ADAM_BETAS[1])
                scale = (second_moment / (1 - _ADAM_BETAS[1] ** step)).sqrt() + _ADAM_EPSILON
                direction = first_moment / (1 - _ADAM_BETAS[0] ** step) / scale
                learning_rate = spec.learning_rate * (1 - (step - 1) / spec.iterations)
                actions = (actions - learning_rate * direction).clamp(-ACTION_BOUND, ACTION_BOUND)
        return best_actions.squeeze(1)
