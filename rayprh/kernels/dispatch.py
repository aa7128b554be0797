"""Linear layers and attention, dispatched to the fastest implementation for their device and size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayprh.kernels import cuda, onednn


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """Compute `F.linear` of `x` (..., inputs) and `weight` (outputs, inputs), then GELU if `gelu`."""
    if x.is_cuda:
        return cuda.linear(x, weight, bias, gelu)
    if onednn.is_applicable(x, weight, x.numel() * len(weight)):
        return onednn.linear(x, weight, bias, gelu)
    output = F.linear(x, weight, bias)
    return F.gelu(output) if gelu else output


def attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Compute unmasked attention of `q` (B, h, queries, d) to `k` and `v` (B, h, keys, d).

    Returns:
        (B, queries, h x d). Each attention weight is dropped with probability `dropout`.
    """
    # PyTorch's fused CPU kernel uses MKL. oneDNN is faster on one AMD core; a head is too small for several.
    if (
        onednn.IS_AMD_CPU
        and not dropout
        and not torch.is_grad_enabled()
        and onednn.is_applicable(q, k, q.shape[2] * k.shape[2] * q.shape[3])
        and torch.get_num_threads() == 1
    ):
        return onednn.attention(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout).transpose(1, 2).flatten(2)


class Linear(nn.Linear):
    """`nn.Linear` computed by `linear`."""

    def forward(self, x: Tensor, gelu: bool = False) -> Tensor:
        """Map (..., in_features) to (..., out_features), followed by GELU if `gelu`."""
        return linear(x, self.weight, self.bias, gelu)


def replace_linear_layers(module: nn.Module) -> None:
    """Convert every `nn.Linear` in `module`, excluding subclasses, to `Linear`, in place."""
    for child in module.modules():
        if type(child) is nn.Linear:
            child.__class__ = Linear


def get_default_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
