"""The built-in encoders, with their real weights."""

import numpy as np
import pytest
import torch
from encoders.frames import NOISE_FRAME, assert_tokens_close, normalize_frames

from rayprh.config import FeatureSpec
from rayprh.encoders.hub import fetch_weights, resolve_encoder
from rayprh.models import load_encoder

pytestmark = pytest.mark.integration


def render_square(row, column):
    """Return a gray frame with a red square on the patch at (`row`, `column`)."""
    frame = np.full((224, 224, 3), 128, np.uint8)
    frame[16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = (255, 0, 0)
    return frame


@pytest.mark.parametrize(
    ("name", "feature_dim"),
    [
        ("dinov2-s", 384),
        ("resnet18-spatial", 512),
        *(pytest.param(name, 768, marks=pytest.mark.slow) for name in ("dinov2-b", "siglip", "mae")),
    ],
)
def test_tokens_are_deterministic_and_in_raster_order(name, feature_dim):
    encoder, positions = load_encoder(name, "cpu"), [(2, 10), (11, 4)]
    frames = np.stack([render_square(*position) for position in positions])
    tokens = encoder(frames)
    assert tokens.shape == (2, 196, feature_dim)
    assert torch.equal(tokens, encoder(frames))
    # The difference between the frames is largest, with opposite signs, at the two squares.
    first, second = (14 * row + column for row, column in positions)
    difference = (tokens[0] - tokens[1]).float()
    similarity = difference @ (difference[first] - difference[second])
    for index, position in zip((similarity.argmax(), similarity.argmin()), positions, strict=True):
        assert np.abs(np.subtract(divmod(int(index), 14), position)).max() <= 1
    ranks = difference.norm(dim=1).argsort(descending=True).argsort()
    assert max(ranks[first], ranks[second]) < 20


@torch.no_grad()
def test_resnet18_matches_timm_pooled_features():
    import timm

    model = timm.create_model(
        f"local-dir:{fetch_weights(resolve_encoder('resnet18'))}", pretrained=True
    ).eval()
    images = normalize_frames(NOISE_FRAME, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    assert_tokens_close(load_encoder("resnet18", "cpu")(NOISE_FRAME), expected[:, None])


@torch.no_grad()
def test_mae_matches_unshuffled_transformers_output():
    import transformers

    model = transformers.ViTMAEModel.from_pretrained(
        fetch_weights(resolve_encoder("mae")), mask_ratio=0.0
    ).eval()
    output = model(normalize_frames(NOISE_FRAME, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    expected = output.last_hidden_state[:, 1:][:, output.ids_restore[0]]
    assert_tokens_close(load_encoder("mae", "cpu")(NOISE_FRAME), expected)


@pytest.mark.slow
@torch.no_grad()
def test_siglip_matches_open_clip_trunk():
    import open_clip

    model = open_clip.create_model("hf-hub:timm/ViT-B-16-SigLIP").eval()
    expected = model.visual.trunk.forward_features(normalize_frames(NOISE_FRAME, [0.5] * 3, [0.5] * 3))
    assert_tokens_close(load_encoder("siglip", "cpu")(NOISE_FRAME), expected)


@torch.no_grad()
def test_dino_wm_preprocessing_omits_imagenet_normalization():
    import transformers

    spec = resolve_encoder("dinov2-s")
    images = torch.nn.functional.interpolate(
        normalize_frames(NOISE_FRAME, [0.5] * 3, [0.5] * 3), 196, mode="bilinear", antialias=True
    )
    expected = transformers.AutoModel.from_pretrained(fetch_weights(spec))(images).last_hidden_state[:, 1:]
    errors = [
        (load_encoder(spec.model_copy(update={"preprocessing": name}), "cpu")(NOISE_FRAME) - expected).norm()
        for name in ("dino_wm", "published")
    ]
    assert errors[0] < errors[1] / 3  # The remaining error is the original code's position interpolation.


def test_grid_averages_adjacent_patches():
    fine, coarse = (
        load_encoder(resolve_encoder("dinov2-s", FeatureSpec(patches=4, grid=grid)), "cpu")(NOISE_FRAME)
        for grid in (None, 2)
    )
    assert_tokens_close(coarse[0, 1], fine[0, [2, 3, 6, 7]].float().mean(0))


def test_random_prefix_gives_seeded_random_weights():
    trained, first, second = (
        load_encoder(resolve_encoder(name, FeatureSpec(patches=2)), "cpu")(NOISE_FRAME)
        for name in ("resnet18", "random:resnet18", "random:resnet18")
    )
    assert torch.equal(first, second) and not torch.allclose(first, trained, atol=0.1)


@pytest.mark.parametrize(
    ("prefixed_name", "name"),
    [
        ("hf:facebook/dinov2-small", "dinov2-s"),
        ("open_clip:ViT-B-16-SigLIP:webli", "siglip"),
        ("timm:resnet18", "resnet18"),
    ],
)
def test_prefixed_name_resolves_to_builtin_revision(prefixed_name, name):
    assert resolve_encoder(prefixed_name).revision == resolve_encoder(name).revision
