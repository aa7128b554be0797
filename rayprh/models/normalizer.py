"""Training-split statistics, stored with a model's weights."""

import torch
from torch import Tensor, nn


class Normalizer(nn.Module):
    """Affine maps between raw and normalized features, proprio and actions. Initially the identity.

    Every method accepts leading batch dimensions and returns float32.
    """

    visual_mean: Tensor  # (tokens, visual_dim)
    visual_scale: Tensor  # ()
    proprio_mean: Tensor  # (proprio_dim,)
    proprio_std: Tensor
    action_mean: Tensor  # (action_dim,): one environment step's statistics, repeated frameskip times.
    action_std: Tensor

    def __init__(self, token_count: int, visual_dim: int, proprio_dim: int, action_dim: int) -> None:
        super().__init__()
        self.register_buffer("visual_mean", torch.zeros(token_count, visual_dim))
        self.register_buffer("visual_scale", torch.ones(()))
        for name, dim in (("proprio", proprio_dim), ("action", action_dim)):
            self.register_buffer(f"{name}_mean", torch.zeros(dim))
            self.register_buffer(f"{name}_std", torch.ones(dim))

    def set(self, **statistics: object) -> None:
        """Copy each array into the buffer of the same name, with broadcasting."""
        for name, value in statistics.items():
            self.get_buffer(name).copy_(torch.as_tensor(value))

    def visual(self, raw: Tensor) -> Tensor:
        """Normalize encoder features (..., tokens, visual_dim)."""
        return (raw.float() - self.visual_mean) / self.visual_scale

    def proprio(self, raw: Tensor) -> Tensor:
        """Normalize proprio (..., proprio_dim)."""
        return (raw.float() - self.proprio_mean) / self.proprio_std

    def actions(self, raw: Tensor) -> Tensor:
        """Normalize actions (..., action_dim)."""
        return (raw.float() - self.action_mean) / self.action_std

    def denormalize_visual(self, normalized: Tensor) -> Tensor:
        """Invert `visual`."""
        return normalized.float() * self.visual_scale + self.visual_mean

    def denormalize_proprio(self, normalized: Tensor) -> Tensor:
        """Invert `proprio`."""
        return normalized.float() * self.proprio_std + self.proprio_mean

    def denormalize_actions(self, normalized: Tensor) -> Tensor:
        """Invert `actions`."""
        return normalized.float() * self.action_std + self.action_mean

    def forward(self, visual: Tensor, proprio: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Normalize the three tensors of a batch."""
        return self.visual(visual), self.proprio(proprio), self.actions(actions)
