"""The planning objective: the cost of action sequences under a world model.

Shapes: E episodes, N candidates, M rollouts in a chunk, T model steps, A model action dimension,
P tokens, L latent dimension.
"""

from typing import Protocol

import torch
from torch import Tensor

from rayprh.errors import InputError
from rayprh.kernels import autocast
from rayprh.kernels.cuda_graphs import CudaGraphCache
from rayprh.models import WorldModel
from rayprh.models.acceleration import get_chunk_size, uses_cuda_graphs

_MIN_GRAPH_BATCH_SIZE = 16


class Objective(Protocol):
    """A user's objective, constructed as `CLASS(model, alpha)`."""

    def __call__(self, start: Tensor, goal: Tensor, actions: Tensor) -> Tensor:
        """Return the costs (M,) of normalized `actions` (M, T, A), for latents (M, P, L)."""


def compute_chunk_sizes(row_count: int, max_size: int) -> list[int]:
    """Cover `row_count` rows with powers of two up to `max_size`, with fewer than 16 rows of padding.

    Each distinct size requires one CUDA graph.
    """
    max_size = 1 << (max_size.bit_length() - 1)
    sizes: list[int] = []
    while (remaining := row_count - sum(sizes)) > 0:
        sizes.append(min(max_size, max(_MIN_GRAPH_BATCH_SIZE, 1 << (remaining.bit_length() - 1))))
    return sizes


class LatentObjective:
    """Evaluates candidates in chunks, and halves the chunk size when the device is out of memory.

    Args:
        model: The world model, in evaluation mode.
        alpha: The weight of the proprio term.
        precision: The precision of rollouts: `auto`, `float32` or `bfloat16`.
        custom_objective: Replaces the default cost, which is the last step's visual mean squared error
            plus `alpha` times that of the proprio embedding. It runs without CUDA graphs.
    """

    def __init__(
        self,
        model: WorldModel,
        alpha: float,
        precision: str = "auto",
        custom_objective: Objective | None = None,
    ) -> None:
        self.model, self.alpha, self.precision = model, alpha, precision
        self.chunk_size = get_chunk_size(model)
        self._custom_objective = custom_objective
        self._graph_cache = CudaGraphCache()

    def compute_errors(self, latent: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the visual and proprio mean squared errors (M,) between latents (M or 1, P, L)."""
        visual, proprio = self.model.split((latent - goal).square())
        return visual.mean(dim=(1, 2)), proprio[:, 0].mean(dim=1)

    def compute_latent_cost(self, latent: Tensor, goal: Tensor) -> Tensor:
        """Return the default cost (M,) of final latents (M or 1, P, L)."""
        visual, proprio = self.compute_errors(latent, goal)
        return visual + self.alpha * proprio

    def __call__(self, starts: Tensor, goals: Tensor, actions: Tensor) -> Tensor:
        """Return the float32 costs (E, N) of normalized `actions` (E, N, T, A), for latents (E, P, L).

        The result is differentiable if `actions` requires a gradient.

        Raises:
            InputError: The custom objective returns the wrong shape.
            torch.OutOfMemoryError: One rollout does not fit on the device.
        """
        while True:
            try:
                with torch.set_grad_enabled(actions.requires_grad and torch.is_grad_enabled()):
                    return self._compute_costs(starts, goals, actions)
            except torch.OutOfMemoryError:
                if self.chunk_size == 1:
                    raise
            self.chunk_size = max(1, min(self.chunk_size, actions.shape[0] * actions.shape[1]) // 2)
            self._graph_cache = CudaGraphCache()
            torch.cuda.empty_cache()

    def _compute_costs(self, starts: Tensor, goals: Tensor, actions: Tensor) -> Tensor:
        episode_count, candidate_count = actions.shape[:2]
        actions, row_count, costs = actions.flatten(0, 1), episode_count * candidate_count, []
        if uses_cuda_graphs(self.model) and self._custom_objective is None and not torch.is_grad_enabled():
            sizes = compute_chunk_sizes(row_count, self.chunk_size)
            for rows in torch.arange(sum(sizes), device=actions.device).clamp(max=row_count - 1).split(sizes):
                episodes = rows // candidate_count
                inputs = starts[episodes], goals[episodes], actions[rows]
                costs.append(self._graph_cache.replay(self._compute_chunk_costs, *inputs).clone())
        else:
            chunk_count = -(-row_count // self.chunk_size)
            for rows in torch.arange(row_count, device=actions.device).tensor_split(chunk_count):
                selection = rows // candidate_count if episode_count > 1 else slice(None)
                costs.append(self._compute_chunk_costs(starts[selection], goals[selection], actions[rows]))
        return torch.cat(costs)[:row_count].view(episode_count, candidate_count)

    def _compute_chunk_costs(self, start: Tensor, goal: Tensor, actions: Tensor) -> Tensor:
        if self._custom_objective is None:
            with autocast(self.model.device, self.precision):
                latent = self.model.rollout_latent(start, actions)
            return self.compute_latent_cost(latent, goal)
        start, goal = (latent.expand(len(actions), -1, -1) for latent in (start, goal))
        with autocast(self.model.device, self.precision):
            costs = self._custom_objective(start, goal, actions)
        if not isinstance(costs, Tensor) or costs.shape != (len(actions),):
            actual = tuple(costs.shape) if isinstance(costs, Tensor) else type(costs).__name__
            raise InputError(f"the objective must return a tensor of shape ({len(actions)},), got {actual}")
        return costs.float()
