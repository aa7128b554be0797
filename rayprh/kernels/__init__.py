"""Matrix multiplication, attention, precision and compilation, dispatched by device."""

from rayprh.kernels.cuda import compile_function, select_attention_backends
from rayprh.kernels.dispatch import Linear, attention, get_default_device, linear, replace_linear_layers
from rayprh.kernels.onednn import cache_prepacked_weights
from rayprh.kernels.precision import autocast, has_native_bfloat16, uses_bfloat16

__all__ = [
    "Linear",
    "attention",
    "autocast",
    "cache_prepacked_weights",
    "compile_function",
    "get_default_device",
    "has_native_bfloat16",
    "linear",
    "replace_linear_layers",
    "select_attention_backends",
    "uses_bfloat16",
]
