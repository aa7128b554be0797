"""A decoder from an encoder's features to images, for viewing predictions.

Shapes: N frames, P tokens, C visual_dim, S image_size.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayprh.kernels import Linear

_CHANNEL_COUNT = 64
_MIN_GRID_SIZE = 8
_UNGRIDDED_TOKEN_DIM = 32


class FeatureDecoder(nn.Module):
    """Projects tokens onto a grid of at least 8 x 8 cells, mixes adjacent cells, and emits a patch per cell.

    Tokens form a square grid if their count is a square. Otherwise they are concatenated into one vector.
    """

    feature_mean: Tensor  # (P, C)
    feature_scale: Tensor  # ()
    image_mean: Tensor  # (3, S, S)
    image_scale: Tensor  # ()

    def __init__(self, token_count: int, visual_dim: int, image_size: int) -> None:
        super().__init__()
        self.grid_size = math.isqrt(token_count)
        self.reduction: nn.Module = nn.Identity()
        input_dim = visual_dim
        if self.grid_size**2 != token_count:
            self.reduction = nn.Sequential(Linear(visual_dim, _UNGRIDDED_TOKEN_DIM), nn.Flatten())
            self.grid_size, input_dim = 1, token_count * _UNGRIDDED_TOKEN_DIM
        cells_per_token = math.ceil(_MIN_GRID_SIZE / self.grid_size)
        cell_grid_size = self.grid_size * cells_per_token
        patch_size = math.ceil(image_size / cell_grid_size)
        self.projection = Linear(input_dim, _CHANNEL_COUNT * cells_per_token**2)
        self.upsampling = nn.PixelShuffle(cells_per_token)
        self.positions = nn.Parameter(torch.zeros(_CHANNEL_COUNT, cell_grid_size, cell_grid_size))
        self.convolutions = nn.Sequential(
            nn.GELU(),
            nn.Conv2d(_CHANNEL_COUNT, 2 * _CHANNEL_COUNT, kernel_size=3, padding=1),
            nn.GELU(),
            nn.Conv2d(2 * _CHANNEL_COUNT, 3 * patch_size**2, kernel_size=1),
            nn.PixelShuffle(patch_size),
        )
        self.register_buffer("feature_mean", torch.zeros(token_count, visual_dim))
        self.register_buffer("feature_scale", torch.ones(()))
        self.register_buffer("image_mean", torch.zeros(3, image_size, image_size))
        self.register_buffer("image_scale", torch.ones(()))

    def fit_statistics(self, features: Tensor, images: Tensor) -> None:
        """Set the normalization from raw features (N, P, C) and uint8 images (N, S, S, 3)."""
        for name, samples in (("feature", features), ("image", images.permute(0, 3, 1, 2))):
            variance, mean = torch.var_mean(samples.float(), dim=0, correction=0)
            self.get_buffer(f"{name}_mean").copy_(mean)
            self.get_buffer(f"{name}_scale").fill_(variance.mean().sqrt().item() or 1.0)

    def forward(self, features: Tensor) -> Tensor:
        """Map raw features (N, P, C) to normalized images (N, 3, S, S)."""
        tokens = self.projection(self.reduction((features.float() - self.feature_mean) / self.feature_scale))
        grid = tokens.reshape(len(features), self.grid_size, self.grid_size, -1).permute(0, 3, 1, 2)
        images = self.convolutions(self.upsampling(grid) + self.positions)
        size = self.image_mean.shape[1:]
        return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear")

    def compute_loss(self, features: Tensor, images: Tensor) -> Tensor:
        """Return the mean squared error on uint8 images (N, S, S, 3), relative to that of the mean image."""
        return F.mse_loss(self(features), (images.permute(0, 3, 1, 2) - self.image_mean) / self.image_scale)

    @torch.no_grad()
    def decode_features(self, features: Tensor) -> Tensor:
        """Map raw features (N, P, C) to uint8 images (N, S, S, 3)."""
        images = self(features) * self.image_scale + self.image_mean
        return images.round().clamp(0, 255).byte().permute(0, 2, 3, 1)
