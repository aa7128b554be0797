"""The predictor's layers, shared by training, hidden states, stitching and planning.

Shapes: B windows, F frames, P tokens per frame, D hidden dimension, h heads of dimension d.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayprh.config import ModelSpec
from rayprh.kernels import Linear, attention, linear

KeysValues = tuple[Tensor, Tensor]  # Each (B, h, cached frames x P, d).
type StackCache = list[Any]  # One entry per block. Its layout is private to the stack that returned it.


class Block(nn.Module):
    """A pre-norm transformer block with frame-causal attention: no frame attends to a later frame.

    Args:
        hidden_dim: The dimension D of the residual stream.
        spec: The head count, head dimension, MLP dimension and dropout probability.
    """

    def __init__(self, hidden_dim: int, spec: ModelSpec) -> None:
        super().__init__()
        self.heads, self.dropout = spec.heads, spec.dropout
        self.attention_norm = nn.LayerNorm(hidden_dim)
        self.qkv = Linear(hidden_dim, 3 * spec.heads * spec.head_dim, bias=False)
        self.attention_out = Linear(spec.heads * spec.head_dim, hidden_dim)
        self.mlp_norm = nn.LayerNorm(hidden_dim)
        self.mlp_in = Linear(hidden_dim, spec.mlp_dim)
        self.mlp_out = Linear(spec.mlp_dim, hidden_dim)

    def _apply_dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x

    def _split_heads(self, x: Tensor, tensor_count: int) -> tuple[Tensor, ...]:
        """Split (B, F, P, tensor_count x h x d) into `tensor_count` tensors (B, h, F x P, d)."""
        return x.flatten(1, 2).unflatten(-1, (tensor_count, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def forward(
        self,
        x: Tensor,
        cache: KeysValues | None = None,
        last_frame_only: bool = False,
        return_cache: bool = False,
    ) -> tuple[Tensor, KeysValues | None]:
        """Apply the block to `x` (B, F, P, D).

        Args:
            x: The frames that follow those in `cache`.
            cache: The keys and values of earlier frames.
            last_frame_only: Compute the output (B, 1, P, D) of the last frame only.
            return_cache: Also return the keys and values of all frames, for the next call.
        """
        token_count = x.shape[2]
        normalized = self.attention_norm(x)
        if last_frame_only and x.shape[1] > 1:
            attention_dim = self.attention_out.in_features
            x = x[:, -1:]
            (q,) = self._split_heads(linear(normalized[:, -1:], self.qkv.weight[:attention_dim]), 1)
            k, v = self._split_heads(linear(normalized, self.qkv.weight[attention_dim:]), 2)
        else:
            q, k, v = self._split_heads(self.qkv(normalized), 3)
        if cache is not None:
            k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)

        # One call per frame needs no mask, which skips the masked scores and allows the flash kernel.
        outputs, dropout = [], self.dropout if self.training else 0.0
        key_count = k.shape[2] - q.shape[2]
        for queries in q.split(token_count, dim=2):
            key_count += token_count
            outputs.append(attention(queries, k[:, :, :key_count], v[:, :, :key_count], dropout))
        attended = torch.stack(outputs, dim=1) if len(outputs) > 1 else outputs[0].unsqueeze(1)

        x = x + self._apply_dropout(self.attention_out(attended))
        hidden = self._apply_dropout(self.mlp_in(self.mlp_norm(x), gelu=True))
        x = x + self._apply_dropout(self.mlp_out(hidden))
        return x, (k, v) if return_cache else None


class Mlp(nn.Module):
    """Two linear layers with a GELU between them, or one linear layer if `hidden_dim` is None."""

    def __init__(self, input_dim: int, hidden_dim: int | None, output_dim: int) -> None:
        super().__init__()
        self.hidden = Linear(input_dim, hidden_dim) if hidden_dim else None
        self.out = Linear(hidden_dim or input_dim, output_dim)

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., input_dim) to (..., output_dim)."""
        return self.out(x if self.hidden is None else self.hidden(x, gelu=True))


class Adapter(nn.Module):
    """Applies `mlp` to each token. It has the signature of `Block`, so that a `BlockStack` can contain it."""

    def __init__(self, mlp: Mlp) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(
        self,
        x: Tensor,
        cache: KeysValues | None = None,
        last_frame_only: bool = False,
        return_cache: bool = False,
    ) -> tuple[Tensor, KeysValues | None]:
        """Return the mapped tokens of all frames of `x` (B, F, P, D), and no cache."""
        return self.mlp(x).to(x.dtype), None


class BlockStack(nn.ModuleList):
    """`Block` and `Adapter` modules applied in order.

    `rayprh.models.acceleration.accelerate` replaces the class of an instance with a faster subclass.
    """

    def _get_forward(self, block: nn.Module) -> Callable[..., tuple[Tensor, KeysValues | None]]:
        return block

    def forward(
        self,
        x: Tensor,
        cache: StackCache | None = None,
        last_frame_only: bool = False,
        return_cache: bool = False,
    ) -> tuple[Tensor, StackCache | None]:
        """Apply all blocks to `x` (B, F, P, D). The arguments are those of `Block.forward`."""
        new_cache = []
        for index, block in enumerate(self):
            drops_frames = last_frame_only and index == len(self) - 1 and x.shape[1] > 1
            x, entry = self._get_forward(block)(
                x, cache[index] if cache else None, drops_frames, return_cache
            )
            new_cache.append(entry)
        return x, new_cache if return_cache else None
