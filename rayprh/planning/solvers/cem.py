"""The cross-entropy method (CEM). Shapes: E episodes, N candidates, S simulator steps, a action dimension."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rayprh.config.planner import PlannerSpec
from rayprh.planning.solvers.base import SearchProblem, create_solver
from rayprh.planning.solvers.sampling import SamplingSolver, SearchState


class CemSolver(SamplingSolver):
    """Refits to the elites' mean and sample standard deviation, and returns the final mean."""

    def update_distribution(self, state: SearchState) -> None:
        state.mean = state.elites.mean(dim=1, keepdim=True)
        state.std = state.elites.std(dim=1, keepdim=True).lerp(state.std, self.spec.momentum)


def cem(
    cost: Callable[[Tensor], Tensor],
    shape: tuple[int, int],
    spec: PlannerSpec,
    generators: Sequence[torch.Generator],
    device: torch.device | str = "cpu",
) -> Tensor:
    """Minimize `cost` for E independent problems, starting from mean 0 and standard deviation 1.

    Args:
        cost: Maps actions (E, N, S, a) to costs (E, N).
        shape: (S, a).
        spec: The solver and its settings; by default CEM.
        generators: One CPU generator per problem.
        device: The device of the actions.

    Returns:
        The plans (E, S, a).
    """

    def compute_costs(actions: Tensor, indices: list[int]) -> Tensor:
        if len(indices) == len(generators):
            return cost(actions)
        padded_actions = actions.new_zeros(len(generators), *actions.shape[1:])
        padded_actions[indices] = actions
        return cost(padded_actions)[indices]

    initial_plans = torch.zeros(len(generators), *shape, device=device)
    return create_solver(spec).solve(SearchProblem(compute_costs, initial_plans, generators))
