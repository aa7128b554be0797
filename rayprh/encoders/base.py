"""The interface that every encoder family implements."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The input resolution per patch of a network that has no patch size, equal to that of ViT-B/16.
PIXELS_PER_PATCH = 16
_MIN_FLOAT16 = 2.0**-24


class Backbone(NamedTuple):
    """A pretrained network and its input format.

    Attributes:
        module: Contains every parameter and buffer.
        features: Maps normalized images (B, 3, size, size) to a feature map (B, C, rows, columns) or to
            tokens (B, P, C), without class or register tokens.
        size: The input height and width in pixels.
        mean: The value subtracted from pixels in [0, 1], for each channel or for all.
        std: The divisor applied after that.
        frame_count: The number of time steps that a video model computes for one image.
    """

    module: nn.Module
    features: Callable[[Tensor], Tensor]
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    frame_count: int = 1


def convert_to_feature_map(tokens: Tensor, grid_size: int) -> Tensor:
    """Reshape the last `grid_size` squared of `tokens` (B, P, C) to (B, C, grid_size, grid_size).

    Class and register tokens precede the patch tokens, so this removes them.
    """
    return tokens[:, -grid_size * grid_size :].transpose(1, 2).unflatten(2, (grid_size, grid_size))


def select_input_size(backbone: Backbone, native_size: int | None) -> Backbone:
    """Return `backbone`, or a copy with `native_size` if a trial forward pass rejects `backbone.size`."""
    if native_size is None or native_size == backbone.size:
        return backbone
    backbone.module.eval()
    try:
        with torch.no_grad():
            backbone.features(torch.zeros(1, 3, backbone.size, backbone.size))
    except (AssertionError, RuntimeError, ValueError):  # Libraries differ in how they report a size mismatch.
        return backbone._replace(size=native_size)
    return backbone


def prevent_underflow(backbone: Backbone) -> Backbone:
    """Return `backbone`, scaled by a power of two if all its features of a noise image are 0 in float16."""
    images = torch.randn(1, 3, backbone.size, backbone.size, generator=torch.Generator().manual_seed(0))
    backbone.module.eval()
    with torch.no_grad():
        magnitude = float(backbone.features(images).abs().max())
    if not 0 < magnitude < _MIN_FLOAT16 / 2:
        return backbone
    scale = 2.0 ** -round(math.log2(magnitude))
    return backbone._replace(features=lambda images: backbone.features(images) * scale)
