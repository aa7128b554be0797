"""Small random checkpoints, saved by each library's native classes, and plugin encoders."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from encoders.frames import NOISE_FRAME, assert_tokens_close, normalize_frames
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from rayprh.config import FeatureSpec
from rayprh.encoders.encoder import check_encoder
from rayprh.encoders.hub import resolve_encoder
from rayprh.errors import InputError, RayprhError
from rayprh.models import load_encoder
from rayprh.store import compute_cache_key

pytestmark = pytest.mark.integration

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
SIZES = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT_SIZES = SIZES | {"patch_size": 16, "image_size": 224}
MEAN, STD = [0.4, 0.5, 0.3], [0.3, 0.2, 0.25]
STATISTICS = {"image_mean": MEAN, "image_std": STD}


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def save_checkpoint(config, directory, processor=None):
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained(directory)
    (processor or transformers.ViTImageProcessor(**STATISTICS)).save_pretrained(directory)
    return model.eval()


def encode_frames(directory, frames=NOISE_FRAME, **features):
    return load_encoder(resolve_encoder(str(directory), FeatureSpec(**features)), "cpu")(frames)


@pytest.mark.parametrize(
    ("config_name", "settings", "prefix_token_count"),
    [
        ("Dinov2Config", {"use_swiglu_ffn": True}, 1),  # The MLP of DINOv2-G.
        ("Dinov2WithRegistersConfig", {"num_register_tokens": 4}, 5),
        ("DeiTConfig", {"intermediate_size": 32}, 2),
        ("SiglipVisionConfig", {"intermediate_size": 32}, 0),
        ("CLIPVisionConfig", {"intermediate_size": 32}, 1),
    ],
)
def test_transformers_prefix_tokens_are_removed(config_name, settings, prefix_token_count, tmp_path):
    model = save_checkpoint(getattr(transformers, config_name)(**VIT_SIZES, **settings), tmp_path)
    expected = model(normalize_frames(NOISE_FRAME, MEAN, STD)).last_hidden_state
    assert_tokens_close(encode_frames(tmp_path), expected[:, prefix_token_count:])


def test_image_processor_nested_in_processor_config_is_loaded(tmp_path):
    config = transformers.CLIPConfig(vision_config=VIT_SIZES, text_config=SIZES | {"vocab_size": 64})
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), transformers.CLIPTokenizer())
    model = save_checkpoint(config, tmp_path, processor)
    assert not (tmp_path / "preprocessor_config.json").exists()
    expected = model.vision_model(**processor.image_processor(NOISE_FRAME[0], return_tensors="pt"))
    assert_tokens_close(encode_frames(tmp_path), expected.last_hidden_state[:, 1:])


@pytest.mark.parametrize("settings", [{}, {"image_processor_type": "UnknownImageProcessor"}])
def test_minimal_preprocessor_config_is_loaded(tmp_path, settings):
    model = save_checkpoint(transformers.ViTConfig(**VIT_SIZES), tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(STATISTICS | settings))
    expected = model(normalize_frames(NOISE_FRAME, MEAN, STD)).last_hidden_state
    assert_tokens_close(encode_frames(tmp_path), expected[:, 1:])


def test_fixed_size_model_runs_at_native_size_and_is_pooled(tmp_path):
    config = transformers.SamVisionConfig(
        **SIZES,
        image_size=448,
        mlp_dim=48,
        output_channels=16,
        global_attn_indexes=[],
        initializer_range=0.02,
    )
    model = save_checkpoint(config, tmp_path, transformers.SamImageProcessor(**STATISTICS))
    frames = np.random.default_rng(1).integers(0, 256, (1, 448, 448, 3), dtype=np.uint8)
    feature_map = model(normalize_frames(frames, MEAN, STD)).last_hidden_state
    assert_tokens_close(encode_frames(tmp_path, frames), F.avg_pool2d(feature_map, 2).flatten(2).mT)


def test_features_below_float16_range_are_rescaled(tmp_path):
    config = transformers.SamVisionConfig(
        **SIZES, image_size=224, mlp_dim=48, output_channels=16, global_attn_indexes=[]
    )
    model = save_checkpoint(config, tmp_path, transformers.SamImageProcessor(**STATISTICS))
    expected = model(normalize_frames(NOISE_FRAME, MEAN, STD)).last_hidden_state.flatten(2).mT.double()
    actual = encode_frames(tmp_path).double()
    assert not expected.half().any()
    torch.testing.assert_close(actual / actual.norm(), expected / expected.norm(), atol=1e-4, rtol=0)


def test_naflex_model_matches_its_processor_and_forward(tmp_path):
    processor = transformers.Siglip2ImageProcessor(max_num_patches=196, **STATISTICS)
    model = save_checkpoint(
        transformers.Siglip2VisionConfig(**SIZES, intermediate_size=32), tmp_path, processor
    )
    expected = model(**processor(NOISE_FRAME[0], return_tensors="pt")).last_hidden_state
    assert_tokens_close(encode_frames(tmp_path), expected)


def test_vjepa2_matches_model_configured_for_frame_size(tmp_path):
    sizes = SIZES | {f"pred_{name}": value for name, value in SIZES.items()} | {"initializer_range": 0.2}
    processor = transformers.VJEPA2VideoProcessor(**STATISTICS)
    save_checkpoint(transformers.VJEPA2Config(**sizes, crop_size=256), tmp_path, processor)
    model = transformers.VJEPA2Model.from_pretrained(tmp_path, crop_size=224)
    inputs = processor(
        NOISE_FRAME.repeat(2, axis=0), do_resize=False, do_center_crop=False, return_tensors="pt"
    )
    assert_tokens_close(encode_frames(tmp_path), model.get_vision_features(**inputs))


@pytest.mark.parametrize(
    ("config_name", "processor_name", "settings", "time_axis"),
    [
        ("VideoMAEConfig", "VideoMAEImageProcessor", {"patch_size": 16}, 0),
        ("VivitConfig", "VivitImageProcessor", {"tubelet_size": [2, 16, 16]}, 0),
        ("TimesformerConfig", "VideoMAEImageProcessor", {"patch_size": 16}, 1),
    ],
)
def test_fixed_clip_model_is_averaged_over_time(tmp_path, config_name, processor_name, settings, time_axis):
    config = getattr(transformers, config_name)(
        **SIZES, **settings, image_size=64, num_frames=4, intermediate_size=32
    )
    processor = getattr(transformers, processor_name)(do_resize=False, do_center_crop=False, **STATISTICS)
    model, frames = save_checkpoint(config, tmp_path, processor), NOISE_FRAME[:, :64, :64]
    tokens = model(**processor(list(frames.repeat(4, axis=0)), return_tensors="pt")).last_hidden_state[0]
    expected = tokens[len(tokens) % 16 :].unflatten(0, (16, -1) if time_axis else (-1, 16)).mean(time_axis)
    assert_tokens_close(encode_frames(tmp_path, frames, patches=4), expected[None])


@pytest.fixture
def classifier_without_processor(tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT_SIZES, intermediate_size=32))
    model.save_pretrained(tmp_path)
    return model.eval()


def test_missing_processor_error_names_normalization_setting(classifier_without_processor, tmp_path):
    with pytest.raises(InputError, match=r"no image processor.*features\.normalization"):
        encode_frames(tmp_path)


@pytest.mark.parametrize(
    ("normalization", "mean", "std"),
    [({"mean": MEAN, "std": STD}, MEAN, STD), ("ImageNet", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])],
)
def test_normalization_setting_replaces_missing_processor(
    classifier_without_processor, tmp_path, normalization, mean, std
):
    expected = classifier_without_processor.vit(normalize_frames(NOISE_FRAME, mean, std)).last_hidden_state
    assert_tokens_close(encode_frames(tmp_path, normalization=normalization), expected[:, 1:])


def test_normalization_setting_enters_cache_key_only_without_processor(
    classifier_without_processor, tmp_path
):
    def count_keys():
        specs = (
            resolve_encoder(str(tmp_path), FeatureSpec(normalization=name))
            for name in (None, "clip", "imagenet")
        )
        return len(set(map(compute_cache_key, specs)))

    assert count_keys() == 3
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    assert count_keys() == 1


@pytest.mark.parametrize(
    "normalization", ["imagnet", {"mean": [124, 116, 104], "std": STD}, {"mean": MEAN, "std": [0, 1, 1]}]
)
def test_invalid_normalization_is_rejected(normalization):
    with pytest.raises(ValidationError):
        FeatureSpec(normalization=normalization)


@pytest.mark.parametrize(
    ("name", "arguments", "prefix_token_count", "patches"),
    [
        ("vit_tiny_patch16_224", {"depth": 1, "embed_dim": 32, "num_heads": 2, "reg_tokens": 3}, 4, 14),
        ("naflexvit_base_patch16_gap", {"depth": 1, "embed_dim": 32, "num_heads": 2}, 4, 14),
        ("cait_xxs24_224", {"depth": 1, "embed_dim": 32}, 1, 7),  # Its size is fixed.
    ],
)
def test_timm_directory_matches_forward_features(tmp_path, name, arguments, prefix_token_count, patches):
    import timm

    model = timm.create_model(name, **arguments).eval()
    timm.models._hub.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    images = normalize_frames(NOISE_FRAME, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    feature_map = model.forward_features(images)[:, prefix_token_count:].mT.unflatten(2, (14, 14))
    expected = F.avg_pool2d(feature_map, 14 // patches).flatten(2).mT
    assert_tokens_close(encode_frames(f"timm:{tmp_path}", patches=patches), expected)


def test_open_clip_class_token_is_removed(tmp_path):
    import open_clip

    vision_config = {"image_size": 224, "layers": 1, "width": 64, "patch_size": 16, "output_tokens": True}
    config = {"embed_dim": 8, "vision_cfg": vision_config, "text_cfg": {"layers": 1, "width": 8, "heads": 1}}
    model = open_clip.CLIP(**config).eval()
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    images = normalize_frames(NOISE_FRAME, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    assert_tokens_close(encode_frames(tmp_path), model.visual(images)[1])


def test_directory_cache_key_depends_on_weights_and_not_on_path(tmp_path):
    for name, seed in zip("abc", (0, 0, 1), strict=True):
        torch.manual_seed(seed)
        save_checkpoint(transformers.Dinov2Config(**VIT_SIZES), tmp_path / name)
    a, b, c = (compute_cache_key(resolve_encoder(f"./{name}", directory=tmp_path)) for name in "abc")
    assert a == b != c


def test_missing_weight_raises_input_error(tmp_path):
    save_checkpoint(transformers.Dinov2Config(**VIT_SIZES), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {key: value for key, value in weights.items() if key != "layernorm.weight"},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(InputError, match=r"lack layernorm\.weight"):
        load_encoder(str(tmp_path))


def test_example_plugin_passes_check_encoder():
    assert check_encoder(load_encoder(f"{EXAMPLES_DIRECTORY}/my_encoder.py:Pixels")) == (196, 48)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x + torch.rand_like(x)", "different features for the same frames"),
        ("x * 0", "same features for different frames"),
        ("x - x.mean(0)", "rest of its batch"),
        ("x / 0", "not finite"),
        ("x.mean()", "must return"),
        ("x @ torch.ones(5)", "failed on a batch"),
    ],
)
def test_check_encoder_names_contract_violation(expression, message, tmp_path):
    source = f"import torch\nclass Invalid(torch.nn.Module):\n def forward(self, x): return {expression}"
    (tmp_path / "plugin.py").write_text(source)
    with pytest.raises(RayprhError, match=message):
        check_encoder(load_encoder(f"{tmp_path}/plugin.py:Invalid"))
