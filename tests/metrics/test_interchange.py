import numpy as np
import pytest
import torch

from rayprh.config import ModelSpec
from rayprh.config.architecture import Architecture
from rayprh.errors import InputError
from rayprh.metrics import PairedWindows, compute_interchange
from rayprh.models import build_model


def create_model(seed, architecture="dino_wm", token_count=4):
    """Return a model with two context frames and random weights in every layer."""
    torch.manual_seed(seed)
    spec = ModelSpec(
        architecture=architecture, depth=3, heads=1, head_dim=8, mlp_dim=16, inner_width=12 + seed
    )
    model = build_model(
        Architecture(tokens=token_count, visual_dim=5, proprio_dim=2, action_dim=3, history=2, model=spec)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.normaliser.action_mean.fill_(0.7)
    return model.eval()


def generate_windows(seed, window_count=60):
    generator = torch.Generator().manual_seed(seed)
    visual = torch.randn(window_count, 2, 4, 5, generator=generator)
    return PairedWindows(
        visual, visual, *(torch.randn(window_count, 2, size, generator=generator) for size in (2, 3))
    )


def split_windows(windows):
    return (PairedWindows(*batch) for batch in zip(*(tensor.split(25) for tensor in windows), strict=True))


@torch.no_grad()
def compute_reference_score(front, back, train, test, depth, front_sign):
    from sklearn.linear_model import Ridge

    def compute_state(model, windows, factor):
        actions = (windows.actions - 0.7) * torch.tensor([[1], [factor]])
        latent = model.latent(windows.back_visual, windows.proprio)
        return list(model.hidden_states(latent, actions))[depth - 1]

    def compute_effect(model, windows, sign=1):
        return (
            (compute_state(model, windows, sign) - compute_state(model, windows, 0))[:, -1]
            .flatten(0, 1)
            .double()
        )

    x = compute_effect(front, train, front_sign)
    ridge = Ridge(1e-3 * float(x.square().sum(0).mean()), fit_intercept=False).fit(
        x, compute_effect(back, train)
    )
    patched = compute_state(back, test, 0)
    patched[:, -1] += torch.tensor(ridge.predict(compute_effect(front, test, front_sign))).unflatten(
        0, (-1, 4)
    )
    latent = back.latent(test.back_visual, test.proprio)
    target = back.predict(latent, test.actions - 0.7)
    actual, baseline = (
        back.predict_from_block(h, depth, latent, test.actions)
        for h in (patched, compute_state(back, test, 0))
    )
    return 1 - float((actual - target).square().sum() / (baseline - target).square().sum())


@pytest.mark.parametrize(("condition", "front_sign"), [("trained", 1), ("negated_action", -1)])
def test_interchange_matches_reference(condition, front_sign):
    front, back, train, test = create_model(0), create_model(1), generate_windows(0), generate_windows(1)
    scores = compute_interchange(front, back, split_windows(train), split_windows(test), depths=[1, 2])
    for depth in (1, 2):
        expected = compute_reference_score(front, back, train, test, depth, front_sign)
        assert scores[depth][condition].value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["dino_wm", "adaln"])
def test_model_transfers_its_whole_effect_to_itself(architecture):
    model = create_model(0, architecture)
    scores = compute_interchange(model, model, [generate_windows(0)], [generate_windows(1)], depths=[2])
    assert scores[2]["trained"].value > 0.99 > scores[2]["raw_action"].value


def test_front_that_ignores_action_scores_zero():
    front, windows = create_model(0), [generate_windows(0)]
    torch.nn.init.zeros_(front.action_embedding.weight)
    scores = compute_interchange(
        front, create_model(1), windows, windows, depths=[1], episodes=np.arange(60) // 6
    )
    assert (scores[1]["trained"].value, len(scores[1]["trained"].influence)) == (0, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"depths": [0]}, "from 1 to 3"),
        ({"depths": [4]}, "from 1 to 3"),
        ({"train_batches": []}, "train_batches is empty"),
        ({"test_batches": []}, "test_batches is empty"),
        ({"controls": {"trained": None}}, "reserved name"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    defaults = {"train_batches": [generate_windows(0)], "test_batches": [generate_windows(1)], "depths": [1]}
    with pytest.raises(InputError, match=message):
        compute_interchange(create_model(0), create_model(1), **defaults | arguments)
