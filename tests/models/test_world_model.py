from pathlib import Path

import pytest
import torch
from models.factories import (
    SMALL_STUDY,
    compute_reference_rollout,
    create_architecture,
    create_model,
    sample_rollout_inputs,
)
from reference import predictor
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from rayprh.errors import InputError
from rayprh.models import Architecture, WorldModel, build_model
from rayprh.models.adaln import apply_rotation, compute_rotary_angles
from rayprh.models.checker import list_violations
from rayprh.models.checkpoint import deserialize_model, serialize_model

VECTORS = load_file(Path(__file__).parents[1] / "data" / "world_model.safetensors")
VARIANTS = [
    {},
    {"predict_change": True},
    {"inner_width": 24},
    {"conditioning_mlp_dim": 8},
    SMALL_STUDY | {"conditioning_mlp_dim": 8},
    SMALL_STUDY | {"conditioning_mlp_dim": 8, "learn_skip_gain": True},
    {"architecture": "adaln"},
    {"architecture": "adaln", "predict_change": True, "learn_skip_gain": True},
    SMALL_STUDY | {"architecture": "adaln", "conditioning_mlp_dim": 8, "head_dim": 7},
]


@pytest.fixture(scope="module")
def reference_model():
    return WorldModel.from_dino_wm(VECTORS, history=3)


@pytest.fixture(params=VARIANTS, ids=lambda settings: "-".join(settings) or "default")
def model(request):
    return create_model(**request.param)


@pytest.mark.parametrize("step_count", [1, 2, 3, 4, 5])
def test_rollout_matches_dino_wm(reference_model, step_count):
    actual = reference_model.rollout(
        VECTORS["start.visual"], VECTORS["start.proprio"], VECTORS["actions"][:, :step_count]
    )
    expected = [VECTORS[f"rollout.{name}"][:, step_count - 1] for name in ("visual", "proprio_embedding")]
    torch.testing.assert_close(list(actual), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("alpha", [0, 1])
def test_planning_cost_matches_dino_wm(reference_model, alpha):
    from rayprh.planning import LatentObjective

    start, goal = (
        reference_model.latent(VECTORS[f"{name}.visual"], VECTORS[f"{name}.proprio"])[None]
        for name in ("start", "goal")
    )
    cost = LatentObjective(reference_model, alpha)(start, goal, VECTORS["actions"][None])
    torch.testing.assert_close(cost[0], VECTORS[f"cost.alpha_{alpha}"], atol=1e-5, rtol=0)


def test_loss_matches_dino_wm(reference_model):
    loss = reference_model(*(VECTORS[f"batch.{name}"] for name in ("visual", "proprio", "actions")))
    assert loss.item() == pytest.approx(VECTORS["batch.loss"].item(), abs=1e-6)


def test_default_model_has_dino_wm_parameter_count():
    with torch.device("meta"):
        model = build_model(Architecture(tokens=196, visual_dim=384, proprio_dim=4, action_dim=10, history=3))
    assert sum(p.numel() for name, p in model.named_parameters() if "embedding" not in name) == 20_122_600


@pytest.mark.parametrize("settings", [{}, {"inner_width": 64}, {"architecture": "adaln", "inner_width": 64}])
def test_frame_flops_matches_counted_operations(settings):
    architecture = create_architecture(64, 96, history=3, head_dim=32, mlp_dim=128, **settings)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_model(architecture).predict(torch.empty(1, 3, 64, 106), torch.empty(1, 3, 2))
    assert 3 * architecture.frame_flops == pytest.approx(counter.get_total_flops(), rel=0.03)


@pytest.mark.parametrize(
    ("token_count", "visual_dim", "history", "step_count"),
    [(1, 12, 3, 5), (5, 9, 1, 3), (3, 8, 2, 6), (4, 8, 4, 2), (196, 44, 3, 5)],
)
def test_rollout_matches_dense_mask_reference(token_count, visual_dim, history, step_count):
    weights = predictor.create_random_weights(token_count, visual_dim, history, 2, 2, 96, token_count)
    torch.manual_seed(0)
    inputs = torch.randn(token_count, visual_dim), torch.randn(4), torch.randn(3, step_count, 10)
    actual = WorldModel.from_dino_wm(weights, history).rollout(*inputs)
    torch.testing.assert_close(actual, predictor.rollout(weights, history, *inputs), atol=1e-4, rtol=0)


def test_iterate_rollout_matches_recomputed_windows(model):
    visual, proprio, actions = sample_rollout_inputs()
    actual = torch.stack(list(model.iterate_rollout(model.latent(visual, proprio)[None], actions)), dim=1)
    expected = compute_reference_rollout(model, visual, proprio, actions)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("start_count", [1, 5])
def test_rollout_latent_and_its_gradient_match_iterate_rollout(model, start_count):
    start, actions = torch.randn(start_count, 4, 16), sample_rollout_inputs()[2].requires_grad_()
    latents = model.rollout_latent(start, actions), list(model.iterate_rollout(start, actions))[-1]
    actual, expected = ((latent, *torch.autograd.grad(latent.square().mean(), actions)) for latent in latents)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_skip_gain_scales_features_but_not_proprio():
    model = build_model(create_architecture(**SMALL_STUDY, learn_skip_gain=True))
    latent = torch.randn(2, 2, 4, 16)
    predicted = model.predict(latent, torch.randn(2, 2, 2))
    torch.testing.assert_close(model.split(predicted), (0.5 * latent[..., :6], latent[..., 6:]))
    predicted.sum().backward()
    torch.testing.assert_close(model.skip_gain.grad, latent[..., :6].sum())


def test_builtin_model_satisfies_protocol(model):
    assert list_violations(model, rollout_steps=2) == []


def test_predict_from_block_resumes_forward_pass(model):
    latent, actions = torch.randn(2, 2, 4, 16), torch.randn(2, 2, 2)
    for block_index, tokens in enumerate(model.hidden_states(latent, actions), start=1):
        actual = model.predict_from_block(tokens, block_index, latent, actions)
        torch.testing.assert_close(actual, model.predict(latent, actions))


def test_serialization_preserves_predictions(model):
    inputs = sample_rollout_inputs()
    torch.testing.assert_close(
        deserialize_model(serialize_model(model)).rollout(*inputs), model.rollout(*inputs)
    )


def test_conditioning_mlp_receives_gradients():
    model = create_model(conditioning_mlp_dim=8)
    model(torch.randn(2, 3, 4, 6), torch.randn(2, 3, 3), torch.randn(2, 3, 2)).backward()
    assert model.conditioning_mlp.hidden.weight.grad.abs().sum(dim=0).all()


def test_multistep_loss_is_mean_of_rollout_errors():
    model = create_model(history=1)
    visual, proprio, actions = torch.randn(1, 4, 4, 6), torch.randn(1, 4, 3), torch.randn(1, 4, 2)
    predicted = compute_reference_rollout(model, visual[0, 0], proprio[0, 0], actions[:, :3])
    expected = (predicted - model.latent(visual, proprio)[:, 1:]).square().mean()
    torch.testing.assert_close(model(visual, proprio, actions), expected)


def test_multistep_loss_does_not_teacher_force_later_frames():
    model = create_model(history=2)
    latent = torch.randn(1, 5, 4, 16, requires_grad=True)
    model.compute_loss(latent, torch.randn(1, 5, 2)).backward()
    assert latent.grad.flatten(2).any(dim=2).tolist() == [[True, True, False, False, False]]


@pytest.mark.parametrize("architecture", ["dino_wm", "adaln"])
def test_untrained_change_model_returns_raw_start_at_every_step(architecture):
    model = build_model(create_architecture(architecture=architecture, **SMALL_STUDY)).eval()
    model.normaliser.set(visual_mean=3.0, visual_scale=2.0, proprio_mean=[1, 2, 3], proprio_std=[4, 5, 6])
    visual, proprio, actions = sample_rollout_inputs()
    expected = visual.expand(5, 4, -1, -1), proprio.expand(5, 4, -1)
    torch.testing.assert_close(model.rollout_raw(visual, proprio, actions), expected)


def test_rollout_raw_normalizes_actions():
    model = create_model()
    visual, proprio, actions = sample_rollout_inputs()
    expected = model.rollout(visual, proprio, actions)[0]
    model.normaliser.set(action_mean=1.0, action_std=3.0)
    torch.testing.assert_close(model.rollout_raw(visual, proprio, 3 * actions + 1)[0][:, -1], expected)


def test_rollout_raw_gradient_matches_finite_difference(model):
    visual, proprio, actions = sample_rollout_inputs()
    direction, epsilon = torch.randn_like(actions), 1e-2

    def compute_objective(actions):
        return sum(output[:, :, 0].sum() for output in model.rollout_raw(visual, proprio, actions))

    (gradient,) = torch.autograd.grad(compute_objective(actions.requires_grad_()), actions)
    difference = compute_objective(actions + epsilon * direction) - compute_objective(
        actions - epsilon * direction
    )
    torch.testing.assert_close((gradient * direction).sum(), difference / (2 * epsilon), rtol=0.03, atol=0.02)


@pytest.mark.parametrize("settings", [{"use_proprio": False}, {"embed_dim": 2}])
def test_rollout_raw_omits_proprio_without_inverse(settings):
    assert create_model(**settings).rollout_raw(*sample_rollout_inputs())[1] is None


def test_use_proprio_false_ignores_proprio():
    model, visual, actions = create_model(use_proprio=False), torch.randn(4, 6), torch.randn(2, 2, 2)
    assert torch.equal(*(model.rollout(visual, torch.randn(3), actions)[0] for _ in range(2)))


def test_rotary_scores_depend_on_coordinate_differences_only():
    torch.manual_seed(0)
    angles = compute_rotary_angles(frame_count=3, token_count=9, head_dim=14)
    query, key = (apply_rotation(torch.randn(14).expand(27, -1), angles) for _ in range(2))
    scores = (query @ key.T).reshape((3,) * 6)  # Frame, row and column of the query, then of the key.
    for axis in range(3):
        along_axis = scores.movedim((axis, axis + 3), (0, 1))
        torch.testing.assert_close(along_axis[1:, 1:], along_axis[:-1, :-1])
        assert not torch.allclose(along_axis[0, 1], along_axis[0, 0], atol=1e-3)


def test_from_dino_wm_names_missing_tensor():
    with pytest.raises(InputError, match=r"lack predictor\.pos_embedding"):
        WorldModel.from_dino_wm(
            {name: value for name, value in VECTORS.items() if "pos_embedding" not in name}
        )


def test_from_dino_wm_rejects_inconsistent_history():
    with pytest.raises(InputError, match="history of 5"):
        WorldModel.from_dino_wm(VECTORS, history=5)


@pytest.mark.parametrize("method", ["rollout", "rollout_raw"])
def test_rollout_rejects_wrong_shape(reference_model, method):
    with pytest.raises(InputError, match=r"got \(3, 12\)"):
        getattr(reference_model, method)(torch.zeros(3, 12), VECTORS["start.proprio"], VECTORS["actions"])
