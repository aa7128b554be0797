"""Encoder plugins. Name one in a sweep as `encoders: [my_encoder.py:Pixels]`.

An encoder is a torch module, constructed with no arguments, that maps images (B, 3, size, size) in [0, 1]
to a feature map (B, C, rows, columns), to tokens (B, P, C) in raster order, or to one vector (B, C).
"""

import torch
from torch import Tensor, nn


class Pixels(nn.Module):
    """A baseline without weights: each token is a downsampled 16 x 16 patch."""

    def forward(self, images: Tensor) -> Tensor:
        downsampled = nn.functional.avg_pool2d(images, 4)
        return nn.functional.pixel_unshuffle(downsampled, 4)  # (B, 48, size / 16, size / 16)


class Edges(Pixels):
    """The same, on the magnitude of the image gradient."""

    def forward(self, images: Tensor) -> Tensor:
        gradient_x, gradient_y = torch.gradient(images, dim=(-1, -2))
        return super().forward(torch.hypot(gradient_x, gradient_y))
