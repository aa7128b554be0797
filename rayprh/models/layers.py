"""Layers that several architectures share."""

import torch
from torch import Tensor, nn

from rayprh.config.architecture import Architecture
from rayprh.kernels import Linear


class ConditioningMlp(nn.Module):
    """An MLP on a frame's action and proprio embedding, whose output is added to each of its tokens."""

    def __init__(self, architecture: Architecture, mlp_dim: int) -> None:
        super().__init__()
        self.hidden = Linear(architecture.action_dim + architecture.model.embed_dim, mlp_dim)
        self.out = Linear(mlp_dim, architecture.hidden_dim)

    def forward(self, actions: Tensor, proprio_embedding: Tensor) -> Tensor:
        """Map actions (B, F, A) and the tokens' proprio embeddings (B or 1, F, P, E) to (B, F, 1, D)."""
        proprio = proprio_embedding.mean(dim=2).expand(len(actions), -1, -1)
        return self.out(self.hidden(torch.cat([actions, proprio], dim=-1), gelu=True)).unsqueeze(2)


def build_conditioning_mlp(architecture: Architecture) -> ConditioningMlp | None:
    """Return the MLP that `model.conditioning_mlp_dim` specifies, or None if it is unset."""
    mlp_dim = architecture.model.conditioning_mlp_dim
    return ConditioningMlp(architecture, mlp_dim) if mlp_dim else None


def initialize_output_layer(layer: nn.Linear, architecture: Architecture) -> None:
    """If `predict_change` is set, zero `layer`, so that the untrained model is its skip connection."""
    if architecture.model.predict_change:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
