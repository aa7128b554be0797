"""Zero padding of linear layers to the alignment that a kernel requires."""

import torch.nn.functional as F
from torch import Tensor


def pad_linear_layer(
    weight: Tensor, bias: Tensor | None, output_padding: int, input_padding: int = 0
) -> tuple[Tensor, Tensor | None]:
    """Append `output_padding` zero rows and `input_padding` zero columns to `weight`, and pad `bias`."""
    if not (input_padding or output_padding):
        return weight, bias
    padded_bias = None if bias is None else F.pad(bias, (0, output_padding))
    return F.pad(weight, (0, input_padding, 0, output_padding)), padded_bias
