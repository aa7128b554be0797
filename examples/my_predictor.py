"""A custom predictor. Select it in a sweep with `model: {architecture: my_predictor.py:Mixer}`.

Shapes: B windows, F frames, P tokens, L latent_dim, A action_dim, D hidden_dim.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from rayprh.models import Architecture, WorldModel


class MixerBlock(nn.Module):
    """Mixes the tokens of a frame, then the channels of a token. Frames do not interact."""

    def __init__(self, token_count: int, hidden_dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden_dim)
        self.token_mixing = nn.Linear(token_count, token_count)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_dim),
            nn.Linear(hidden_dim, 2 * hidden_dim),
            nn.GELU(),
            nn.Linear(2 * hidden_dim, hidden_dim),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.token_mixing(self.norm(tokens).mT).mT
        return tokens + self.mlp(tokens)


class Mixer(WorldModel):
    """An MLP-Mixer with a Huber loss. The keyword arguments come from `model.arguments`."""

    def __init__(self, architecture: Architecture, hidden_dim: int = 64, huber_delta: float = 1.0) -> None:
        super().__init__(architecture)
        self.huber_delta = huber_delta
        self.latent_in = nn.Linear(architecture.latent_dim, hidden_dim)
        self.action_in = nn.Linear(architecture.action_dim, hidden_dim)
        self.blocks = nn.ModuleList(
            MixerBlock(architecture.tokens, hidden_dim) for _ in range(architecture.model.depth)
        )
        self.head = nn.Linear(hidden_dim, architecture.latent_dim)

    def embed_inputs(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Map latents (B, F, P, L) and actions (B, F, A) to tokens (B, F, P, D)."""
        return self.latent_in(latent) + self.action_in(actions).unsqueeze(2)

    def project_output(self, tokens: Tensor) -> Tensor:
        """Map the last block's tokens to (B, F, P, L)."""
        return self.head(tokens)

    def compute_loss(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Return the loss of a rollout from the first frame of each window. This method is optional."""
        predictions = self.iterate_rollout(latent[:, 0], actions[:, :-1])
        targets = latent[:, 1:].detach().unbind(dim=1)
        losses = [
            F.huber_loss(*pair, delta=self.huber_delta) for pair in zip(predictions, targets, strict=True)
        ]
        return sum(losses) / len(losses)
