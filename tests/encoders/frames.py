"""A test frame, and helpers that compare encoders with their libraries' reference outputs."""

import numpy as np
import torch

NOISE_FRAME = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), dtype=np.uint8)


def normalize_frames(frames, mean, std):
    images = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
    return (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def assert_tokens_close(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected, atol=5e-3, rtol=2e-3)
