"""float32 matrix multiplication and attention through oneDNN, on CPUs with AVX-512.

PyTorch dispatches float32 matmuls to MKL, which does not use AVX-512 on AMD processors.
This module contains every use of the private `torch.ops.mkldnn` operators.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rayprh.kernels.padding import pad_linear_layer

IS_ENABLED = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_CPU_CAPABILITIES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
IS_AMD_CPU = "AMD" in _CPU_CAPABILITIES.get("cpu_name", "")
HAS_BFLOAT16 = IS_ENABLED and bool(_CPU_CAPABILITIES.get("avx512_bf16"))
MIN_MULTIPLICATIONS = 1 << 21  # Below this, oneDNN's call overhead exceeds the time saved.
MIN_PREPACKED_ELEMENTS = 1 << 18  # Prepacking a smaller weight takes longer than it saves.
_ALIGNMENT = 16


class _PrepackedLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    originals: tuple[Tensor, Tensor | None]  # Referenced so that no other tensor reuses their addresses.


_prepacked_layers: contextvars.ContextVar[dict[tuple, _PrepackedLayer]] = contextvars.ContextVar("prepacked")


@contextlib.contextmanager
def cache_prepacked_weights() -> Iterator[None]:
    """Cache oneDNN-prepacked weights by `data_ptr`. Weights must not be modified inside this context."""
    token = _prepacked_layers.set({})
    try:
        yield
    finally:
        _prepacked_layers.reset(token)


def is_applicable(x: Tensor, weight: Tensor, multiplication_count: int) -> bool:
    """Return whether oneDNN supports a matmul of these operands, and is expected to be faster."""
    return (
        IS_ENABLED
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and multiplication_count >= MIN_MULTIPLICATIONS
    )


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    activation, approximation = ("gelu", "none") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], approximation)


def _multiply_without_gradient(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    layers = _prepacked_layers.get(None)
    if layers is None or weight.numel() < MIN_PREPACKED_ELEMENTS:
        return _multiply(x, weight, bias, gelu)
    if (key := (weight.data_ptr(), weight.shape, weight.stride(), id(bias))) not in layers:
        padded_weight, padded_bias = pad_linear_layer(weight, bias, -len(weight) % _ALIGNMENT)
        prepacked_weight = torch.ops.mkldnn._reorder_linear_weight(padded_weight)
        layers[key] = _PrepackedLayer(prepacked_weight, padded_bias, (weight, bias))
    return _multiply(x, layers[key].weight, layers[key].bias, gelu)[..., : len(weight)]


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        return (
            _multiply(gradient, weight.t()) if ctx.needs_input_grad[0] else None,
            _multiply(rows.t(), x.flatten(0, -2).t()) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """Compute `F.linear` of float32 CPU tensors, followed by the exact GELU if `gelu`. Differentiable."""
    if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return _multiply_without_gradient(x, weight, bias, gelu)
    output = _LinearFunction.apply(x, weight, bias)
    return F.gelu(output) if gelu else output


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute `dispatch.attention` one head at a time, without dropout or gradients."""
    batch_size, head_count, query_count, head_dim = q.shape
    q, output = q * head_dim**-0.5, q.new_empty(batch_size, query_count, head_count, head_dim)
    for row, head in itertools.product(range(batch_size), range(head_count)):
        weights = _multiply(q[row, head].contiguous(), k[row, head].contiguous()).softmax(-1)
        output[row, :, head] = _multiply(weights, v[row, head].contiguous().t())
    return output.flatten(2)
