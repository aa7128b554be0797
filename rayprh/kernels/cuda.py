"""Matrix multiplication, attention backends and compilation on NVIDIA GPUs.

This module contains every use of PyTorch's private cuBLAS and compiler functions.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rayprh.kernels.padding import pad_linear_layer

_ALIGNMENT = 8
_RECOMPILE_LIMIT = 1024  # One function is compiled for every model shape that a worker loads.


def compute_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute a linear layer and a GELU in one cuBLAS kernel, without gradients.

    cuBLAS uses the tanh approximation, whose error is below bfloat16's rounding of a typical activation.
    """
    rows = torch._addmm_activation(bias, x.flatten(0, -2), weight.t(), use_gelu=True)
    return rows.unflatten(0, x.shape[:-1])


# As a custom operator, the compiler does not decompose it into two kernels.
_linear_gelu_operator = torch.library.custom_op("rayprh::linear_gelu", compute_linear_gelu, mutates_args=())
_linear_gelu_operator.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """Compute `dispatch.linear` with both dimensions zero-padded to a multiple of 8, for tensor cores."""
    output_dim, input_dim = weight.shape
    if input_padding := -input_dim % _ALIGNMENT:
        x = F.pad(x, (0, input_padding))
    weight, bias = pad_linear_layer(weight, bias, -output_dim % _ALIGNMENT, input_padding)
    if gelu and bias is not None and torch.is_autocast_enabled("cuda") and not torch.is_grad_enabled():
        dtype = torch.get_autocast_dtype("cuda")
        return _linear_gelu_operator(x.to(dtype), weight.to(dtype), bias.to(dtype))[..., :output_dim]
    output = F.linear(x, weight, bias)[..., :output_dim]
    return F.gelu(output) if gelu else output


def select_attention_backends(dropout: float) -> contextlib.AbstractContextManager:
    """Return a context that excludes cuDNN attention if `dropout` > 0, where flash attention is faster.

    Enter it outside compiled code: inside, it disables the compiler's cache.
    """
    if not dropout:
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@functools.cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `torch.compile(function)`, cached. Weights are inputs, so models of one shape share the code."""
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = _RECOMPILE_LIMIT
    return torch.compile(function, dynamic=False)


def mark_batch_dynamic(*tensors: Tensor) -> None:
    """Mark dimension 0 of each tensor as dynamic, so that one compilation supports every batch size."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
