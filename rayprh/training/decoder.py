"""Training of a `FeatureDecoder` on in-memory frames."""

import torch
from torch import Tensor

from rayprh.config import TrainSpec
from rayprh.models.decoder import FeatureDecoder
from rayprh.training.optimizers import ModelOptimizer, compute_learning_rate

_STATISTICS_FRAME_COUNT = 256
_SPEC = TrainSpec(
    learning_rate=3e-3, schedule="linear", schedule_epochs=1, warmup_steps=20, max_gradient_norm=1.0
)


def train_decoder(features: Tensor, images: Tensor, step_count: int, device: torch.device) -> FeatureDecoder:
    """Train a decoder from raw features (N, P, C) to uint8 images (N, S, S, 3), using torch's generator."""
    decoder = FeatureDecoder(features.shape[1], features.shape[2], images.shape[1])
    indices = torch.randperm(len(features))[:_STATISTICS_FRAME_COUNT]
    decoder.fit_statistics(features[indices], images[indices])
    optimizer = ModelOptimizer(dict(decoder.to(device).named_parameters()), _SPEC)
    for step_index in range(step_count):
        indices = torch.randint(len(features), (_SPEC.batch_size,))
        optimizer.set_learning_rate(compute_learning_rate(_SPEC, step_index, step_count))
        optimizer.zero_grad()
        decoder.compute_loss(features[indices].to(device), images[indices].to(device)).backward()
        optimizer.step()
    return decoder.eval()
