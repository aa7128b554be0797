"""The paper-size rollout against whole-window attention under a dense mask."""

from unittest import mock

import torch

from benchmarks.harness import DEVICE, ON_GPU, Row, require_valid, time_interleaved
from rayprh.kernels import onednn
from rayprh.models import WorldModel
from tests.reference import predictor


@torch.no_grad()
def run() -> list[Row]:
    """Time the reference, and rayprh without and with oneDNN."""
    weights = {
        name: tensor.to(DEVICE) for name, tensor in predictor.create_random_weights(196, 384, 3).items()
    }
    model = WorldModel.from_dino_wm(weights, history=3).to(DEVICE)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=DEVICE) for shape in ((196, 384), (4,), (50 if ON_GPU else 4, 5, 10))]
    pairs = zip(model.rollout(*inputs), predictor.rollout(weights, 3, *inputs), strict=True)
    error = max((actual - expected).abs().max().item() for actual, expected in pairs)
    require_valid(error < 1e-4, f"the outputs differ by {error}")

    def rollout_without_onednn() -> None:
        with mock.patch.object(onednn, "IS_ENABLED", False):
            model.rollout(*inputs)

    seconds = time_interleaved(
        {
            "reference": lambda: predictor.rollout(weights, 3, *inputs),
            "key/value cache": rollout_without_onednn,
            "key/value cache and oneDNN": lambda: model.rollout(*inputs),
        }
    )
    reference_seconds = seconds.pop("reference")
    return [
        {"case": f"196 tokens, history 3, float32: {name}", "seconds": duration}
        | {"reference_seconds": reference_seconds, "ratio": reference_seconds / duration, "max_error": error}
        for name, duration in seconds.items()
    ]
