"""Dropout masks that Triton kernels recompute from one random integer per row and per column.

Element (i, j) is kept if the product of the two integers, modulo 2^32, is at least a threshold. This costs
one multiplication per element, and the backward pass requires no stored mask.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class DropoutMask(NamedTuple):
    """The kernel arguments that define the mask of a matrix. The seeds are None if nothing is dropped."""

    row_seeds: Tensor | None  # (rows,) int32
    column_seeds: Tensor | None  # (columns,) int32
    threshold: int
    keep_scale: float  # 1 / (1 - probability)


NO_DROPOUT = DropoutMask(None, None, 0, 1.0)


def sample_dropout_mask(
    row_count: int, column_count: int, probability: float, device: torch.device
) -> DropoutMask:
    """Sample, from the default generator of `device`, a mask that drops each element with `probability`."""
    if not probability:
        return NO_DROPOUT
    first_column = -(-row_count // 4) * 4  # Aligned to 16 bytes.
    seeds = torch.randint(
        -(2**31), 2**31 - 1, (first_column + column_count,), dtype=torch.int32, device=device
    )
    threshold = int(probability * 2**32) - 2**31
    return DropoutMask(seeds[:row_count], seeds[first_column:], threshold, 1 / (1 - probability))


@triton.jit
def compute_keep_mask(row_seeds: tl.tensor, column_seeds: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Return the (rows, columns) mask of kept elements, from loaded seeds. It is symmetric in the two."""
    return row_seeds[:, None] * column_seeds[None, :] >= threshold
