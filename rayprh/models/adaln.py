"""A predictor with adaptive layer normalization (AdaLN) and rotary positions, after jepa-wms.

`rayprh.models.base` defines the shape symbols.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayprh.config.architecture import Architecture
from rayprh.kernels import Linear, attention
from rayprh.models.base import WorldModel
from rayprh.models.layers import build_conditioning_mlp, initialize_output_layer

_ROTARY_BASE = 100.0  # Coordinates are small: at most 64 patches per side.


def compute_rotary_angles(frame_count: int, token_count: int, head_dim: int) -> Tensor:
    """Return the rotation angle of each channel pair, (frame_count x token_count, head_dim // 2).

    A third of the pairs encodes each of frame, row and column, and the remainder is not rotated.
    Tokens form a square grid if `token_count` is a square, and otherwise one row.
    """
    grid_size = math.isqrt(token_count)
    grid_shape = (grid_size, grid_size) if grid_size**2 == token_count else (1, token_count)
    coordinates = torch.cartesian_prod(*(torch.arange(size) for size in (frame_count, *grid_shape)))
    pairs_per_axis = head_dim // 6
    frequencies = _ROTARY_BASE ** -(torch.arange(pairs_per_axis) / pairs_per_axis)
    angles = (coordinates[..., None] * frequencies).flatten(1)
    return F.pad(angles, (0, head_dim // 2 - angles.shape[1]))


def apply_rotation(vectors: Tensor, angles: Tensor) -> Tensor:
    """Rotate channels i and i + K of `vectors` (..., tokens, head_dim) by `angles` (tokens, K)."""
    pair_count = angles.shape[1]
    first, second, remainder = vectors.tensor_split([pair_count, 2 * pair_count], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    rotated = torch.cat([first * cos - second * sin, first * sin + second * cos, remainder], dim=-1)
    return rotated.to(vectors.dtype)


class AdaLnBlock(nn.Module):
    """A frame-causal block in which each frame's action shifts, scales and gates both branches."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec, hidden_dim = architecture.model, architecture.hidden_dim
        self.head_count, self.dropout = spec.heads, nn.Dropout(spec.dropout)
        self.norm = nn.LayerNorm(hidden_dim, elementwise_affine=False)
        self.qkv = Linear(hidden_dim, 3 * architecture.attention_dim, bias=False)
        self.attention_out = Linear(architecture.attention_dim, hidden_dim)
        self.mlp_in = Linear(hidden_dim, spec.mlp_dim)
        self.mlp_out = Linear(spec.mlp_dim, hidden_dim)
        self.modulation = Linear(hidden_dim, 6 * hidden_dim)

    def _compute_attention(self, tokens: Tensor, angles: Tensor) -> Tensor:
        token_count = tokens.shape[2]
        qkv = self.qkv(tokens).flatten(1, 2).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        (queries, keys), values = apply_rotation(qkv[:2], angles[: qkv.shape[3]]), qkv[2]
        dropout = self.dropout.p if self.training else 0.0
        frames = [
            attention(queries[:, :, end - token_count : end], keys[:, :, :end], values[:, :, :end], dropout)
            for end in range(token_count, qkv.shape[3] + 1, token_count)
        ]
        return self.attention_out(torch.stack(frames, dim=1))

    def forward(self, tokens: Tensor, condition: Tensor, angles: Tensor) -> Tensor:
        """Update tokens (B, F, P, D), given each frame's condition (B, F, D) and the rotary angles."""
        modulation = self.modulation(condition).unsqueeze(2)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=-1)
        attended = self._compute_attention(self.norm(tokens) * (1 + scale) + shift, angles)
        tokens = tokens + gate * self.dropout(attended)
        hidden = self.mlp_in(self.norm(tokens) * (1 + mlp_scale) + mlp_shift, gelu=True)
        return tokens + mlp_gate * self.dropout(self.mlp_out(self.dropout(hidden)))


class AdaLnWorldModel(WorldModel):
    """A transformer with action conditioning in every block, and rotary positions in time and space."""

    supports_cuda_graphs = True
    rotary_angles: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        spec, hidden_dim = architecture.model, architecture.hidden_dim
        self.visual_in = Linear(architecture.visual_dim, hidden_dim)
        self.proprio_in = Linear(spec.embed_dim, hidden_dim, bias=False)
        self.action_embedding = Linear(architecture.action_dim, hidden_dim)
        self.conditioning_mlp = build_conditioning_mlp(architecture)
        self.blocks = nn.ModuleList(AdaLnBlock(architecture) for _ in range(spec.depth))
        self.norm = nn.LayerNorm(hidden_dim)
        self.head = Linear(hidden_dim, architecture.latent_dim)
        initialize_output_layer(self.head, architecture)
        angles = compute_rotary_angles(architecture.history, architecture.tokens, spec.head_dim)
        self.register_buffer("rotary_angles", angles, persistent=False)

    def embed_inputs(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Project the latent. The actions enter here only through the optional conditioning MLP."""
        visual, proprio = self.split(latent)
        tokens = self.visual_in(visual).float() + self.proprio_in(proprio)
        return tokens if self.conditioning_mlp is None else tokens + self.conditioning_mlp(actions, proprio)

    def run_block(self, index: int, tokens: Tensor, actions: Tensor) -> Tensor:
        """Apply block `index`, conditioned on the embedded actions."""
        return self.blocks[index](tokens, F.silu(self.action_embedding(actions)), self.rotary_angles)

    def project_output(self, tokens: Tensor) -> Tensor:
        """Apply the final norm and the head."""
        return self.head(self.norm(tokens))
