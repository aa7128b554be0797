"""A surrogate of the planning cost, which ranks candidates without rollouts.

Shapes: E episodes, M evaluated candidates, N new candidates, S simulator steps, a action dimension.
"""

import torch
from torch import Tensor

MAX_TRAINING_SIZE = 256  # The fit is cubic in M.
_KERNEL_WIDTH = 2.0  # Relative to the mean squared distance between evaluated candidates.
_RIDGE_PENALTY = 1e-2


def _compute_features(actions: Tensor) -> Tensor:
    """Integrate `actions` over time: the final state depends mostly on their low frequencies."""
    return actions.cumsum(dim=2).flatten(2)


def predict_costs(evaluated: Tensor, costs: Tensor, candidates: Tensor) -> Tensor:
    """Score `candidates` (E, N, S, a) by kernel ridge regression on `evaluated` (E, M, S, a).

    The regression targets are the ranks of `costs` (E, M), so the scores (E, N) are ordered like costs,
    and do not depend on their scale. The kernel is Gaussian.
    """
    features = _compute_features(evaluated)
    center = features.mean(dim=1, keepdim=True)  # Centering reduces cancellation in `cdist`.
    features, queries = features - center, _compute_features(candidates) - center
    squared_distances = torch.cdist(features, features).square()
    width = _KERNEL_WIDTH * squared_distances.mean(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    gram = torch.exp(-squared_distances / width)
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE_PENALTY)
    ranks = costs.argsort(dim=1).argsort(dim=1).to(gram.dtype)
    targets = (ranks - ranks.mean(dim=1, keepdim=True)).unsqueeze(2)
    weights = torch.cholesky_solve(targets, torch.linalg.cholesky(gram))
    return (torch.exp(-torch.cdist(queries, features).square() / width) @ weights).squeeze(2)
