import pytest
import torch
from pydantic import ValidationError
from torch import nn

from rayprh.config import TrainSpec
from rayprh.config.train import TrainConfig
from rayprh.store import compute_cache_key
from rayprh.training.optimizers import ModelOptimizer, Muon, compute_learning_rate


def test_muon_matches_torch_reference():
    torch.manual_seed(0)
    initial = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 24))]
    actual, expected = ([nn.Parameter(weight.clone()) for weight in initial] for _ in range(2))
    optimizers = (
        Muon(actual, 0.01, 0.1),
        torch.optim.Muon(expected, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for first, second in zip(actual, expected, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        for optimizer in optimizers:
            optimizer.step()
    for weight, first, second in zip(initial, actual, expected, strict=True):
        assert (first - second).norm() < 0.03 * (second - weight).norm()  # The reference uses bfloat16.


def test_muon_updates_only_block_matrices():
    shapes = {"blocks.0.weight": (3, 3), "blocks.0.bias": (3,), "head.weight": (3, 3)}
    parameters = {name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()}
    optimizer = ModelOptimizer(parameters, TrainSpec(optimizer="muon"))
    sum(parameter.sum() for parameter in parameters.values()).backward()
    optimizer.step()
    keys = {key for key in optimizer.state_dict() if key.endswith(("momentum_buffer", "exp_avg"))}
    assert keys == {"blocks.0.weight/momentum_buffer", "blocks.0.bias/exp_avg", "head.weight/exp_avg"}


def test_clipping_scales_global_gradient_norm():
    parameters = {name: nn.Parameter(torch.zeros(1)) for name in "ab"}
    optimizer = ModelOptimizer(parameters, TrainSpec(max_gradient_norm=1.0))
    (3 * parameters["a"] + 4 * parameters["b"]).backward()
    optimizer.step()
    first_moments = [optimizer.state_dict()[f"{name}/exp_avg"].item() for name in "ab"]
    assert first_moments == pytest.approx([0.06, 0.08])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "linear", "schedule_epochs": 2, "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
    ],
)
def test_learning_rate_schedule(settings, expected):
    spec = TrainSpec(learning_rate=1.0, **settings)
    assert [compute_learning_rate(spec, index, steps_per_epoch=3) for index in range(6)] == expected


@pytest.mark.parametrize(
    ("settings", "key_count"),
    [
        ({"warmup_steps": 5}, 1),
        ({"schedule": "linear"}, 2),
        ({"schedule": "linear", "schedule_epochs": 9}, 1),
    ],
)
def test_epochs_enter_key_only_as_schedule_length(settings, key_count):
    keys = {compute_cache_key(TrainConfig(epochs=epochs, **settings).build_spec()) for epochs in (2, 3)}
    assert len(keys) == key_count


def test_default_schedule_covers_later_epochs():
    assert TrainConfig(schedule="linear", epochs=2, later_epochs=[5]).build_spec().schedule_epochs == 5


@pytest.mark.parametrize(
    ("schedule", "message"),
    [("constant", "requires schedule='linear'"), ("linear", "at least the last epoch")],
)
def test_inapplicable_schedule_epochs_is_rejected(schedule, message):
    with pytest.raises(ValidationError, match=message):
        TrainConfig(schedule=schedule, schedule_epochs=3, epochs=4)
