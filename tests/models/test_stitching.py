import pytest
import torch
from models.factories import (
    SMALL_STUDY,
    compute_reference_rollout,
    create_model,
    perturb_weights,
    sample_rollout_inputs,
)

from rayprh.errors import InputError
from rayprh.models import stitch

ARCHITECTURE_PAIRS = [("dino_wm", "dino_wm"), ("dino_wm", "adaln"), ("adaln", "dino_wm")]


def create_pair(architectures, **settings):
    front = create_model(0, architecture=architectures[0], **settings)
    return front, create_model(1, architecture=architectures[1], visual_dim=9, **settings)


def set_identity(*layers):
    for layer in layers:
        torch.nn.init.eye_(layer.weight)
        torch.nn.init.zeros_(layer.bias)


@pytest.mark.parametrize("architectures", ARCHITECTURE_PAIRS)
@pytest.mark.parametrize("settings", [{}, SMALL_STUDY, SMALL_STUDY | {"learn_skip_gain": True}])
@pytest.mark.parametrize("back_blocks", [True, False])
def test_rollout_matches_recomputed_windows(architectures, settings, back_blocks):
    model = perturb_weights(stitch(*create_pair(architectures, **settings), 1, 12, back_blocks))
    inputs = sample_rollout_inputs()
    expected = model.split(compute_reference_rollout(model, *inputs)[:, -1])[0]
    torch.testing.assert_close(model.rollout(*inputs)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architectures", ARCHITECTURE_PAIRS)
def test_only_adapter_and_head_are_trainable(architectures):
    model = stitch(*create_pair(architectures, **SMALL_STUDY, learn_skip_gain=True), depth=2, width=12)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert len(names) == 8
    assert all(
        name.startswith(("blocks.2.mlp.", "blocks.0.hidden.", "blocks.0.out.", "head.")) for name in names
    )


def test_sources_are_unchanged():
    front, back = create_pair(("dino_wm", "dino_wm"))
    stitch(front, back, depth=1, width=12)
    assert front.block_count == back.block_count == 3
    assert all(parameter.requires_grad for parameter in (*front.parameters(), *back.parameters()))


@pytest.mark.parametrize("architectures", ARCHITECTURE_PAIRS)
def test_frozen_blocks_have_no_dropout_in_training(architectures):
    model = stitch(*create_pair(architectures, dropout=0.5), depth=1, width=12).train()
    inputs = torch.randn(2, 2, 4, 16), torch.randn(2, 2, 2)
    assert torch.equal(model.predict(*inputs), model.predict(*inputs))


def test_self_stitch_with_identity_adapters_equals_source():
    source = create_model()
    model = stitch(source, source, depth=1, width=None).eval()
    set_identity(model.blocks[1].mlp.out, model.head.out)
    inputs = sample_rollout_inputs()
    torch.testing.assert_close(model.rollout(*inputs), source.rollout(*inputs))


def test_adaln_self_stitch_with_identity_adapter_keeps_hidden_states():
    source = create_model(architecture="adaln")
    source.normaliser.set(action_mean=1.0, action_std=2.0)
    model = stitch(source, source, depth=1, width=None).eval()
    set_identity(model.blocks[0].out)
    inputs = torch.randn(2, 2, 4, 16), torch.randn(2, 2, 2)
    torch.testing.assert_close(list(model.hidden_states(*inputs))[1:], list(source.hidden_states(*inputs)))


@pytest.mark.parametrize("architectures", ARCHITECTURE_PAIRS)
@pytest.mark.parametrize("back_blocks", [True, False])
def test_back_blocks_determines_dependence_on_back_weights(architectures, back_blocks):
    front, back = create_pair(architectures)
    inputs, outputs = sample_rollout_inputs(), []
    for _ in range(2):
        perturb_weights(back.blocks)
        torch.manual_seed(0)
        outputs.append(stitch(front, back, 1, 12, back_blocks).eval().rollout(*inputs)[0])
    assert torch.equal(*outputs) != back_blocks


@pytest.mark.parametrize(
    ("back_settings", "depth", "message"),
    [({"tokens": 1}, 1, "1 tokens"), ({}, 0, "split depth 0"), ({}, 3, "from 1 to 2")],
)
def test_incompatible_stitch_raises(back_settings, depth, message):
    with pytest.raises(InputError, match=message):
        stitch(create_model(), create_model(**back_settings), depth, 8)
