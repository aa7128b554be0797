"""The forward pass of a `BlockStack` on cuBLAS matmuls and fused Triton kernels.

A block's last residual addition is deferred, so that it is fused into the next block's LayerNorm.

Shapes: B windows, F frames, P tokens per frame, D hidden dimension, A = heads x head dimension.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayprh.kernels.cuda import compute_linear_gelu
from rayprh.kernels.triton_attention import compute_frame_causal_attention, sample_attention_mask
from rayprh.kernels.triton_dropout import sample_dropout_mask
from rayprh.kernels.triton_pointwise import add_and_normalize, apply_gelu, get_padded_dim, pad_weight
from rayprh.models.dino_wm.blocks import Block, StackCache


class _ProjectionCache(NamedTuple):
    """One block's packed QKV projections of earlier frames."""

    buffer: Tensor  # (B, capacity, P, 3 x A)
    frame_count: int


class _ResidualStream(NamedTuple):
    """The value `residual` + dropout(`update` + `update_bias`), before its addition."""

    residual: Tensor  # float32 (B, F, P, D)
    update: Tensor | None = None  # (B x F x P, padded D)
    update_bias: Tensor | None = None
    dropout: float = 0.0

    def normalize(self, norm: nn.LayerNorm | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the value (B, F, P, D), and its padded `norm` (B x F x P, padded D)."""
        rows = self.residual.flatten(0, 2)
        mask = sample_dropout_mask(len(rows), rows.shape[1], self.dropout, rows.device)
        rows, normalized = add_and_normalize(rows, self.update, self.update_bias, norm, dtype, mask)
        return rows.view_as(self.residual), normalized

    def materialize(self) -> Tensor:
        """Return the value (B, F, P, D)."""
        return self.residual if self.update is None else self.normalize(None, self.update.dtype)[0]


def _pad_input_weight(layer: nn.Linear, dtype: torch.dtype) -> Tensor:
    return pad_weight(layer.weight, (layer.out_features, get_padded_dim(layer.in_features)), dtype)


def _project_update(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(
        x, pad_weight(layer.weight, (get_padded_dim(layer.out_features), layer.in_features), x.dtype)
    )


def _append_projection(
    normalized: Tensor, weight: Tensor, shape: Sequence[int], cache: _ProjectionCache | None, capacity: int
) -> _ProjectionCache:
    """Project `normalized`, whose rows have `shape` (B, F, P), and append the result to `cache`.

    Without gradients, a single frame is written directly into a buffer of `capacity` frames.
    """
    batch_size, frame_count, token_count = shape
    if frame_count == 1 and not torch.is_grad_enabled():
        if cache is None:  # Frame-major, so that each frame is a contiguous matrix.
            buffer = normalized.new_empty(capacity, batch_size, token_count, len(weight))
            cache = _ProjectionCache(buffer.transpose(0, 1), 0)
        if cache.frame_count < cache.buffer.shape[1]:
            torch.mm(normalized, weight.t(), out=cache.buffer[:, cache.frame_count].view(-1, len(weight)))
            return _ProjectionCache(cache.buffer, cache.frame_count + 1)
    qkv = F.linear(normalized, weight).view(*shape, -1)
    if cache is not None:
        qkv = torch.cat([cache.buffer[:, : cache.frame_count], qkv], dim=1)
    return _ProjectionCache(qkv, qkv.shape[1])


def _run_block(
    block: Block,
    stream: _ResidualStream,
    cache: _ProjectionCache | None,
    capacity: int,
    last_frame_only: bool,
    dtype: torch.dtype,
) -> tuple[_ResidualStream, _ProjectionCache]:
    dropout = block.dropout if block.training else 0.0
    x, normalized = stream.normalize(block.attention_norm, dtype)
    cache = _append_projection(normalized, _pad_input_weight(block.qkv, dtype), x.shape[:3], cache, capacity)
    if last_frame_only:
        x = x[:, -1:].contiguous()
    qkv = cache.buffer if cache.frame_count == cache.buffer.shape[1] else cache.buffer[:, : cache.frame_count]
    attention_mask = sample_attention_mask(qkv, block.heads, x.shape[1], dropout)
    attended = compute_frame_causal_attention(qkv, block.heads, x.shape[1], attention_mask).flatten(0, 2)
    stream = _ResidualStream(
        x, _project_update(block.attention_out, attended), block.attention_out.bias, dropout
    )

    x, normalized = stream.normalize(block.mlp_norm, dtype)
    weight, bias = _pad_input_weight(block.mlp_in, dtype), block.mlp_in.bias
    if dropout or torch.is_grad_enabled():
        mask = sample_dropout_mask(len(normalized), len(weight), dropout, x.device)
        hidden = apply_gelu(F.linear(normalized, weight), bias, mask)
    else:
        hidden = compute_linear_gelu(normalized, weight, bias.to(dtype))
    return _ResidualStream(x, _project_update(block.mlp_out, hidden), block.mlp_out.bias, dropout), cache


def run_fused_blocks(
    blocks: nn.ModuleList,
    x: Tensor,
    cache: StackCache | None,
    last_frame_only: bool,
    cache_capacity: int,
    dtype: torch.dtype,
) -> tuple[Tensor, StackCache | None]:
    """Compute `BlockStack.forward`, with matmuls in `dtype` and the residual stream in float32.

    Args:
        blocks: `Block` and `Adapter` modules.
        x: (B, F, P, D).
        cache: From the previous call. It is extended in place, so it can be passed only once.
        last_frame_only: Return (B, 1, P, D).
        cache_capacity: The number of frames to reserve in a new cache, or 0 to return no cache.
        dtype: The dtype of the matmuls.
    """
    stream = _ResidualStream(x.float().contiguous())
    new_cache: StackCache = []
    for index, block in enumerate(blocks):
        if isinstance(block, Block):
            drops_frames = last_frame_only and index == len(blocks) - 1
            entry = cache[index] if cache else None
            stream, entry = _run_block(block, stream, entry, max(1, cache_capacity), drops_frames, dtype)
        else:
            stream, entry = _ResidualStream(block(stream.materialize())[0].contiguous()), None
        new_cache.append(entry if cache_capacity else None)
    return stream.materialize(), new_cache if cache_capacity else None
