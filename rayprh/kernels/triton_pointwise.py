"""The operations between a transformer's matmuls, each fused into one Triton kernel and differentiable once.

Shapes: N rows, D hidden dimension, D' = `get_padded_dim(D)`. The residual stream is float32 (N, D). Every
operand of a matmul has D' columns, with zeros in the padding, so that no activation is copied to be padded.
"""

from typing import Any

import torch
import triton
from torch import Tensor, nn

from rayprh.kernels import triton_pointwise_kernels as kernels
from rayprh.kernels.triton_dropout import NO_DROPOUT, DropoutMask

MAX_HIDDEN_DIM = 4096  # A program stores a whole row in registers.
_ALIGNMENT = 16
_TILE_ROWS, _TILE_COLUMNS = 8, 256
_NORM_TILE_ELEMENTS = 1024
_TILES_PER_GRADIENT_PROGRAM = 8


def get_padded_dim(dim: int) -> int:
    """Return `dim` rounded up to the alignment of tensor core operands."""
    return -(-dim // _ALIGNMENT) * _ALIGNMENT


def _copy_resized(source: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    destination = source.new_empty(shape, dtype=dtype)
    kernels.copy_resized[(triton.cdiv(shape[0], _TILE_ROWS), triton.cdiv(shape[1], _TILE_COLUMNS))](
        source.contiguous(),
        destination,
        len(source),
        shape[0],
        source.shape[1],
        shape[1],
        _TILE_ROWS,
        _TILE_COLUMNS,
        enable_fp_fusion=True,
    )
    return destination


class _PadFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        ctx.shape, ctx.dtype = weight.shape, weight.dtype
        return _copy_resized(weight, shape, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _copy_resized(gradient, ctx.shape, ctx.dtype), None, None


def pad_weight(weight: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Return the matrix `weight` converted to `dtype`, and padded with zeros to `shape`."""
    return _PadFunction.apply(weight, shape, dtype)


def _get_norm_options(dim: int, epsilon: float) -> dict[str, Any]:
    columns = max(_ALIGNMENT, triton.next_power_of_2(dim))
    return {
        "DIM": dim,
        "PADDED_DIM": get_padded_dim(dim),
        "EPSILON": epsilon,
        "ROWS": max(1, _NORM_TILE_ELEMENTS // columns),
        "COLUMNS": columns,
        "num_warps": max(2, columns // 512),
        "enable_fp_fusion": True,
    }


class _AddNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        update: Tensor | None,
        update_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
        dtype: torch.dtype,
        mask: DropoutMask,
    ) -> tuple[Tensor, Tensor | None]:
        row_count, dim = residual.shape
        options = _get_norm_options(dim, epsilon)
        new_residual = residual.view_as(residual) if update is None else torch.empty_like(residual)
        normalized = (
            None if weight is None else residual.new_empty(row_count, get_padded_dim(dim), dtype=dtype)
        )
        kernels.compute_add_norm[(triton.cdiv(row_count, options["ROWS"]),)](
            residual, update, update_bias, weight, bias, new_residual, normalized, *mask, row_count, **options
        )
        ctx.save_for_backward(new_residual, weight)
        ctx.options, ctx.mask, ctx.update_dtype = options, mask, None if update is None else update.dtype
        return new_residual, normalized

    @staticmethod
    def backward(
        ctx: Any, new_residual_gradient: Tensor, normalized_gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        new_residual, weight = ctx.saved_tensors
        row_count, dim = new_residual.shape
        program_count = triton.cdiv(row_count, ctx.options["ROWS"] * _TILES_PER_GRADIENT_PROGRAM)
        residual_gradient, update_gradient = torch.empty_like(new_residual), None
        if ctx.update_dtype is not None:
            update_gradient = new_residual.new_empty(row_count, get_padded_dim(dim), dtype=ctx.update_dtype)
        partial_sums = new_residual.new_empty(program_count, 3, dim)
        kernels.compute_add_norm_gradients[(program_count,)](
            new_residual,
            weight,
            new_residual_gradient.contiguous(),
            None if normalized_gradient is None else normalized_gradient.contiguous(),
            residual_gradient,
            update_gradient,
            partial_sums,
            *ctx.mask,
            row_count,
            TILES=_TILES_PER_GRADIENT_PROGRAM,
            **ctx.options,
        )
        sums = zip(partial_sums.sum(0), ctx.needs_input_grad[2:5], strict=True)
        parameter_gradients = (gradient if is_required else None for gradient, is_required in sums)
        return residual_gradient, update_gradient, *parameter_gradients, None, None, None


def add_and_normalize(
    residual: Tensor,
    update: Tensor | None,
    update_bias: Tensor | None,
    norm: nn.LayerNorm | None,
    dtype: torch.dtype,
    mask: DropoutMask = NO_DROPOUT,
) -> tuple[Tensor, Tensor]:
    """Compute x = residual + dropout(update + update_bias), and norm(x).

    Args:
        residual: Contiguous float32 (N, D), with D at most `MAX_HIDDEN_DIM`.
        update: Contiguous (N, D'). If None, x is `residual`.
        update_bias: (D,), or None if `update` is None.
        norm: If None, the second result is None.
        dtype: The dtype of the second result.
        mask: For N rows and D columns.

    Returns:
        x, float32 (N, D), and norm(x), padded to (N, D').
    """
    weight, bias, epsilon = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    return _AddNormFunction.apply(residual, update, update_bias, weight, bias, epsilon, dtype, mask)


class _GeluFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, mask: DropoutMask) -> Tensor:
        (row_count, dim), output = x.shape, torch.empty_like(x)
        kernels.compute_gelu[(triton.cdiv(row_count, _TILE_ROWS), triton.cdiv(dim, _TILE_COLUMNS))](
            x, bias, output, *mask, row_count, dim, _TILE_ROWS, _TILE_COLUMNS, enable_fp_fusion=True
        )
        ctx.save_for_backward(x, bias)
        ctx.mask = mask
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, bias = ctx.saved_tensors
        row_count, dim = x.shape
        program_count = triton.cdiv(row_count, _TILE_ROWS * _TILES_PER_GRADIENT_PROGRAM)
        gradient, partial_sums = torch.empty_like(x), bias.new_empty(program_count, dim)
        tensors = x, bias, output_gradient.contiguous(), gradient, partial_sums
        kernels.compute_gelu_gradients[(program_count, triton.cdiv(dim, _TILE_COLUMNS))](
            *tensors,
            *ctx.mask,
            row_count,
            dim,
            _TILE_ROWS,
            _TILE_COLUMNS,
            _TILES_PER_GRADIENT_PROGRAM,
            enable_fp_fusion=True,
        )
        return gradient, partial_sums.sum(0), None


def apply_gelu(x: Tensor, bias: Tensor, mask: DropoutMask = NO_DROPOUT) -> Tensor:
    """Compute dropout(GELU(x + bias)), with the exact GELU, for a contiguous matrix `x`."""
    return _GeluFunction.apply(x, bias, mask)
