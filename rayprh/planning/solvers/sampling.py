"""The loop shared by solvers that sample from a diagonal Gaussian and refit it to the elites.

Shapes: E episodes, N candidates, K elites, S simulator steps, a action dimension.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayprh.config.planner import PlannerSpec
from rayprh.planning.solvers.base import SearchProblem, sample_correlated_noise, select_best
from rayprh.planning.solvers.surrogate import MAX_TRAINING_SIZE, predict_costs


@dataclass
class SearchState:
    """The state of the episodes that have not converged. Every field has E as its first dimension."""

    mean: Tensor  # (E, 1, S, a)
    std: Tensor
    elites: Tensor  # (E, K, S, a), best first.
    elite_costs: Tensor  # (E, K)
    evaluated: Tensor  # The surrogate's training set: the most recent candidates, and their costs.
    evaluated_costs: Tensor
    initial_cost: Tensor  # (E,): the median cost of the first iteration.

    def select_episodes(self, mask: Tensor) -> "SearchState":
        """Return the state of the episodes where `mask` (E,) is true."""
        return SearchState(**{name: value[mask] for name, value in vars(self).items()})


class SamplingSolver(ABC):
    """Implements `Solver`. A subclass defines `update_distribution`.

    The search starts from `initial_plans` with standard deviation 1, and candidate 0 is always the mean.
    With the default `tolerance` and `screening`, the loop never synchronizes with the device.
    """

    def __init__(self, spec: PlannerSpec) -> None:
        self.spec = spec

    @abstractmethod
    def update_distribution(self, state: SearchState) -> None:
        """Set `state.mean` and `state.std` from `state.elites` and `state.elite_costs`."""

    def sample_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Sample unit-variance noise of `shape` (N, S, a) on the CPU."""
        return sample_correlated_noise(shape, self.spec.correlation, generator)

    def get_plans(self, state: SearchState) -> Tensor:
        """Return the result (E, S, a) of a search whose final state is `state`."""
        return state.mean.squeeze(1)

    def solve(self, problem: SearchProblem) -> Tensor:
        """Return one plan per episode, (E, S, a)."""
        spec, plans = self.spec, problem.initial_plans.clone()
        populations, indices = spec.populations, list(range(len(plans)))
        sample_counts = [populations[0], *(count * spec.screening for count in populations[1:])]
        noise_shape = (sum(sample_counts), *plans.shape[1:])
        noise = torch.stack([self.sample_noise(noise_shape, generator) for generator in problem.generators])
        noise, mean = noise.to(plans.device), problem.initial_plans.unsqueeze(1)
        no_plans, no_costs = noise[:, :0], noise.new_empty(len(plans), 0)
        state = SearchState(mean, torch.ones_like(mean), no_plans, no_costs, no_plans, no_costs, no_costs)

        for iteration, iteration_noise in enumerate(noise.split(sample_counts, dim=1)):
            if len(indices) < len(plans):
                iteration_noise = iteration_noise[indices]
            candidates = self._create_candidates(state, iteration_noise, populations[iteration])
            costs = problem.compute_costs(candidates, indices)
            previous_costs = state.elite_costs
            self._update_state(state, candidates, costs)
            if spec.tolerance and iteration == 0:
                state.initial_cost = costs.median(dim=1).values
            elif spec.tolerance:
                cost = state.elite_costs.mean(dim=1)
                improvement, total_improvement = previous_costs.mean(dim=1) - cost, state.initial_cost - cost
                is_converged = (
                    improvement <= spec.tolerance * total_improvement
                ) & total_improvement.isfinite()
                plans[indices] = self.get_plans(state)
                indices = [
                    index for index, done in zip(indices, is_converged.tolist(), strict=True) if not done
                ]
                if not indices:
                    return plans
                state = state.select_episodes(~is_converged)
        if len(indices) == len(plans):
            return self.get_plans(state)
        plans[indices] = self.get_plans(state)
        return plans

    def _create_candidates(self, state: SearchState, noise: Tensor, count: int) -> Tensor:
        candidates = state.mean + state.std * noise
        if candidates.shape[1] > count:
            predicted_costs = predict_costs(state.evaluated, state.evaluated_costs, candidates)
            candidates = select_best(candidates, predicted_costs, count)[0].flip(
                1
            )  # The mean replaces the highest-cost candidate.
        candidates[:, :1] = state.mean
        return candidates

    def _update_state(self, state: SearchState, candidates: Tensor, costs: Tensor) -> None:
        if self.spec.screening > 1:
            state.evaluated = torch.cat([state.evaluated, candidates], dim=1)[:, -MAX_TRAINING_SIZE:]
            state.evaluated_costs = torch.cat([state.evaluated_costs, costs], dim=1)[:, -MAX_TRAINING_SIZE:]
        if self.spec.keep_elites:
            candidates = torch.cat([candidates, state.elites], dim=1)
            costs = torch.cat([costs, state.elite_costs], dim=1)
        state.elites, state.elite_costs = select_best(candidates, costs, self.spec.elites)
        self.update_distribution(state)
