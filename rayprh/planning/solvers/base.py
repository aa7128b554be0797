"""The solver protocol.

Shapes: E independent episodes, N candidates, S simulator steps, a action dimension.
Actions are normalized: in the training data, each dimension has mean 0 and standard deviation 1.
"""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from rayprh.config.planner import ROLLOUTS_PER_GRADIENT, SOLVERS, PlannerSpec
from rayprh.errors import InputError
from rayprh.plugins import Plugin, resolve_plugin

# Maps actions (len(indices), N, S, a) and episode indices to costs (len(indices), N).
type CostFunction = Callable[[Tensor, list[int]], Tensor]


class SearchProblem:
    """A batch of independent trajectory optimization problems.

    Attributes:
        initial_plans: The starting point (E, S, a), on the cost's device: zeros, or a warm start.
        generators: One CPU generator per episode. A solver that uses no other randomness is reproducible,
            and its plan for an episode does not depend on the rest of the batch.
        rollout_counts: The rollouts used so far by each episode.
    """

    def __init__(
        self, cost: CostFunction, initial_plans: Tensor, generators: Sequence[torch.Generator]
    ) -> None:
        self._cost = cost
        self.initial_plans = initial_plans
        self.generators = generators
        self.rollout_counts = [0] * len(generators)

    def compute_costs(self, actions: Tensor, episode_indices: Sequence[int] | None = None) -> Tensor:
        """Return the costs (E, N) of `actions` (E, N, S, a). NaN becomes infinity.

        The result is differentiable if `actions` requires a gradient and the cost comes from a model.

        Args:
            actions: The candidates of each episode.
            episode_indices: The episodes that the first dimension refers to; by default all.

        Raises:
            InputError: `actions` has the wrong shape.
        """
        indices = list(range(len(self.generators)) if episode_indices is None else episode_indices)
        step_count, action_dim = self.initial_plans.shape[1:]
        if (
            actions.shape[:1] + actions.shape[2:] != (len(indices), step_count, action_dim)
            or not actions.numel()
        ):
            raise InputError(
                f"compute_costs expects actions of shape ({len(indices)}, N, {step_count}, {action_dim}), "
                f"got {tuple(actions.shape)}"
            )
        is_differentiated = actions.requires_grad and torch.is_grad_enabled()
        for index in indices:
            self.rollout_counts[index] += actions.shape[1] * (
                ROLLOUTS_PER_GRADIENT if is_differentiated else 1
            )
        return self._cost(actions, indices).nan_to_num(torch.inf)


class Solver(Protocol):
    """A trajectory optimizer, constructed as `CLASS(spec, **spec.arguments)` from a `PlannerSpec`."""

    def solve(self, problem: SearchProblem) -> Tensor:
        """Return one plan per episode, (E, S, a)."""


def create_solver(spec: PlannerSpec, plugin: Plugin | None = None) -> Solver:
    """Construct the solver that `spec` names.

    Args:
        spec: The solver's name and settings.
        plugin: The resolved FILE.py:CLASS. By default its path is relative to the working directory.

    Raises:
        InputError: A plugin cannot be loaded or constructed, or has no `solve` method.
    """
    if not spec.is_plugin:
        return pkgutil.resolve_name(f"{__package__}.{SOLVERS[spec.name].entry_point}")(spec)
    solver_class = (plugin or resolve_plugin(spec.name, instantiate=False)).load()
    try:
        solver = solver_class(spec, **(spec.arguments or {}))
    except Exception as error:
        raise InputError(
            f"cannot construct the solver {spec.name} as CLASS(spec, **arguments): "
            f"{type(error).__name__}: {error}"
        ) from error
    if not callable(getattr(solver, "solve", None)):
        raise InputError(f"the solver {spec.name} must define the method solve(problem)")
    return solver


def solve_problem(solver: Solver, problem: SearchProblem) -> Tensor:
    """Return `solver.solve(problem)`. Raise `InputError` unless it is a finite tensor (E, S, a)."""
    plans, name = solver.solve(problem), type(solver).__name__
    if not isinstance(plans, Tensor) or plans.shape != problem.initial_plans.shape:
        actual = tuple(plans.shape) if isinstance(plans, Tensor) else type(plans).__name__
        raise InputError(
            f"{name}.solve must return a tensor of shape {tuple(problem.initial_plans.shape)}, got {actual}"
        )
    if not plans.isfinite().all():
        raise InputError(f"{name}.solve returned NaN or infinity")
    return plans.detach()


def sample_correlated_noise(shape: Sequence[int], correlation: float, generator: torch.Generator) -> Tensor:
    """Sample Gaussian AR(1) noise (N, S, a), with unit variance and `correlation` between steps."""
    noise = torch.randn(*shape, generator=generator)
    for step in range(1, shape[1] if correlation else 0):
        noise[:, step] = correlation * noise[:, step - 1] + (1 - correlation**2) ** 0.5 * noise[:, step]
    return noise


def select_best(candidates: Tensor, costs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` lowest-cost `candidates` (E, N, S, a) and their `costs` (E, N), best first."""
    best_costs, indices = costs.topk(count, dim=1, largest=False)
    return candidates.take_along_dim(indices[..., None, None], dim=1), best_costs
