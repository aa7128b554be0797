"""Frame-causal attention in Triton: a token attends to all tokens of the same frame and of earlier frames.

Shapes: B windows, F frames, Q query frames (the last Q of the F), P tokens per frame, h heads of dimension d.

Kernels read the packed QKV projection in place, with any batch and frame strides. A program computes one tile
of tokens of one frame, and iterates over tiles of the other operand: the full tiles of each unmasked
frame, and then remainder tiles that pack the remaining tokens of those frames. At 196 tokens and 3 frames,
the loop therefore covers 592 positions, where padding each frame would cover 768.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from rayprh.kernels import triton_attention_kernels as kernels
from rayprh.kernels.triton_dropout import NO_DROPOUT, DropoutMask, sample_dropout_mask

HEAD_DIMS = (16, 32, 64, 128)


class TileConfig(NamedTuple):
    """The launch configuration of one kernel."""

    own_tile: int  # Tokens that a program computes outputs for.
    loop_tile: int  # Tokens of the other operand (keys or queries) in one iteration.
    warp_count: int
    stage_count: int


FORWARD_CONFIG = TileConfig(64, 64, 4, 3)
QUERY_GRADIENT_CONFIG = TileConfig(64, 64, 4, 3)
KEY_GRADIENT_CONFIG = TileConfig(64, 64, 4, 2)


def _launch_kernel(
    kernel: Any,
    config: TileConfig,
    own_frames: int,
    qkv: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    mask: DropoutMask,
    *tensors: Tensor,
) -> None:
    batch_size, frame_count, token_count, _ = qkv.shape
    head_count, query_frames = logsumexp.shape[1:3]
    head_dim = output.shape[-1] // head_count
    own_tile = min(config.own_tile, max(16, triton.next_power_of_2(token_count)))
    remainder = token_count % config.loop_tile
    kernel[(batch_size * head_count * own_frames * triton.cdiv(token_count, own_tile),)](
        qkv,
        output,
        logsumexp,
        *tensors,
        *mask,
        qkv.stride(0),
        qkv.stride(1),
        frame_count,
        frame_count - query_frames,
        TOKENS=token_count,
        HEADS=head_count,
        HEAD_DIM=head_dim,
        SCALE=1 / math.sqrt(head_dim),
        OWN_TILE=own_tile,
        LOOP_TILE=config.loop_tile,
        REMAINDER_TILE=min(config.loop_tile, max(16, triton.next_power_of_2(remainder))),
        num_warps=config.warp_count,
        num_stages=config.stage_count,
        enable_fp_fusion=True,
    )


class _AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, head_count: int, query_frames: int, mask: DropoutMask) -> Tensor:
        batch_size, _, token_count, packed_dim = qkv.shape
        output = qkv.new_empty(batch_size, query_frames, token_count, packed_dim // 3)
        logsumexp = qkv.new_empty(batch_size, head_count, query_frames, token_count, dtype=torch.float32)
        _launch_kernel(kernels.compute_output, FORWARD_CONFIG, query_frames, qkv, output, logsumexp, mask)
        ctx.save_for_backward(qkv, output, logsumexp)
        ctx.mask = mask
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        qkv, output, logsumexp = ctx.saved_tensors
        frame_count, query_frames = qkv.shape[1], output.shape[1]
        gradient = qkv.new_empty(qkv.shape)
        gradient[:, : frame_count - query_frames, :, : output.shape[-1]] = 0
        arguments = (
            qkv,
            output,
            logsumexp,
            ctx.mask,
            output_gradient.contiguous(),
            torch.empty_like(logsumexp),
            gradient,
        )
        # Two kernels instead of one with atomic additions, so that training is deterministic.
        _launch_kernel(kernels.compute_query_gradient, QUERY_GRADIENT_CONFIG, query_frames, *arguments)
        _launch_kernel(kernels.compute_key_value_gradients, KEY_GRADIENT_CONFIG, frame_count, *arguments)
        return gradient, None, None, None


def sample_attention_mask(qkv: Tensor, head_count: int, query_frames: int, probability: float) -> DropoutMask:
    """Sample a dropout mask for attention weights, with rows (B, h, Q, P) and columns (F, P)."""
    batch_size, frame_count, token_count, _ = qkv.shape
    row_count = batch_size * head_count * query_frames * token_count
    return sample_dropout_mask(row_count, frame_count * token_count, probability, qkv.device)


def compute_frame_causal_attention(
    qkv: Tensor, head_count: int, query_frames: int, mask: DropoutMask = NO_DROPOUT
) -> Tensor:
    """Compute attention for the last `query_frames` frames. It is differentiable once.

    Args:
        qkv: (B, F, P, 3 x h x d), whose last two dimensions are contiguous. d is one of `HEAD_DIMS`.
        head_count: h.
        query_frames: Q, from 1 to F.
        mask: The result of `sample_attention_mask` for the same arguments.

    Returns:
        (B, Q, P, h x d), with the dtype of `qkv`.

    Raises:
        ValueError: The layout or the head dimension of `qkv` is unsupported.
    """
    if qkv.shape[-1] / (3 * head_count) not in HEAD_DIMS or not qkv[0, 0].is_contiguous():
        raise ValueError(f"unsupported qkv: shape {qkv.shape}, strides {qkv.stride()}, {head_count=}")
    return _AttentionFunction.apply(qkv, head_count, query_frames, mask)
