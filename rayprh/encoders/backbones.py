"""Backbones from transformers, timm, OpenCLIP or a plugin. Each library is imported on first use."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rayprh.config import EncoderSpec
from rayprh.encoders.base import PIXELS_PER_PATCH, Backbone, convert_to_feature_map, select_input_size
from rayprh.encoders.hub import fetch_weights, list_weight_files
from rayprh.errors import InputError

_INITIALIZERS = ("kaiming_uniform_", "uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_")


class _SkipParameterInitialization(TorchFunctionMode):
    """Leaves new parameters uninitialized, so all must then be loaded. Sampling a ViT-B takes seconds."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and function.__name__ in _INITIALIZERS:
            return target
        return function(*args, **(kwargs or {}))


def _build_transformers_backbone(spec: EncoderSpec) -> Backbone:
    from rayprh.encoders.transformers_backbone import build_transformers_backbone

    return build_transformers_backbone(spec)


def _wrap_timm_model(model: Any, spec: EncoderSpec, mean: Sequence[float], std: Sequence[float]) -> Backbone:
    patch_embedding: Any = getattr(
        model, "patch_embed", getattr(model, "embeds", None)
    )  # NaFlex has `embeds`.
    is_isotropic = hasattr(model, "num_prefix_tokens") and patch_embedding is not None
    patch_size = patch_embedding.patch_size[0] if is_isotropic else PIXELS_PER_PATCH
    size = spec.features.patches * patch_size

    def compute_features(images: Tensor) -> Tensor:
        output = model.forward_features(images)
        if output.ndim == 3:
            return convert_to_feature_map(
                output, math.isqrt(output.shape[1] - getattr(model, "num_prefix_tokens", 0))
            )
        return output.permute(0, 3, 1, 2) if getattr(model, "output_fmt", "") == "NHWC" else output

    backbone, config = (
        Backbone(model, compute_features, size, mean, std),
        getattr(model, "pretrained_cfg", {}),
    )
    if hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
        return backbone
    return select_input_size(backbone, config["input_size"][-1] if config.get("fixed_input_size") else None)


def _build_timm_backbone(spec: EncoderSpec) -> Backbone:
    import timm

    # Dilation in place of the last stage's stride gives one position per patch, with the same weights.
    kwargs: dict[str, Any] = {"output_stride": PIXELS_PER_PATCH} if spec.output == "dilated" else {}
    model: Any = timm.create_model(
        f"local-dir:{fetch_weights(spec)}", pretrained=not spec.random_weights, **kwargs
    )
    return _wrap_timm_model(model, spec, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def _build_open_clip_backbone(spec: EncoderSpec) -> Backbone:
    import open_clip

    directory = fetch_weights(spec)
    config = json.loads((directory / "open_clip_config.json").read_bytes())
    model_config, preprocess_config = config["model_cfg"], config.get("preprocess_cfg", {})
    mean = preprocess_config.get("mean", open_clip.OPENAI_DATASET_MEAN)
    std = preprocess_config.get("std", open_clip.OPENAI_DATASET_STD)
    # The public constructor also builds the text tower, which doubles the time and the memory.
    with contextlib.nullcontext() if spec.random_weights else _SkipParameterInitialization():
        tower = open_clip.model._build_vision_tower(
            model_config["embed_dim"],
            model_config["vision_cfg"] | {"timm_model_pretrained": False},
            model_config.get("quick_gelu", False),
        )
    if not spec.random_weights:
        path = max(list_weight_files(directory), key=lambda path: path.name.startswith("open_clip"))
        state = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
        state = {key.removeprefix("visual."): x for key, x in state.items() if key.startswith("visual.")}
        # Hub files are immutable, so they stay memory-mapped. A local file may be overwritten during a run.
        tower.load_state_dict(state, assign=not spec.path)
        tower.float()
    if hasattr(tower, "trunk"):
        return _wrap_timm_model(tower.trunk, spec, mean, std)

    def compute_features(images: Tensor) -> Tensor:
        output = tower.forward_intermediates(images, 1, normalize_intermediates=True, intermediates_only=True)
        return output["image_intermediates"][-1]

    size = tower.image_size if isinstance(tower.image_size, int) else tower.image_size[0]
    return Backbone(tower, compute_features, size, mean, std)


def _build_plugin_backbone(spec: EncoderSpec) -> Backbone:
    assert spec.plugin is not None
    model = spec.plugin.instantiate()
    if not isinstance(model, nn.Module):
        raise InputError(f"{spec.source}() must be a torch.nn.Module, got {type(model).__name__}")

    def compute_features(images: Tensor) -> Tensor:
        output = model(images)
        if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4) or len(output) != len(images):
            actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"{spec.source} must return (B, C), (B, P, C) or (B, C, rows, columns), got {actual}"
            )
        output = output.unsqueeze(1) if output.ndim == 2 else output
        grid_size = math.isqrt(output.shape[1])
        is_square_grid = output.ndim == 3 and grid_size**2 == output.shape[1]
        return convert_to_feature_map(output, grid_size) if is_square_grid else output

    size = getattr(model, "image_size", spec.features.patches * PIXELS_PER_PATCH)
    return Backbone(model, compute_features, size, [0.0], [1.0])


_BUILDERS = {
    "hf": _build_transformers_backbone,
    "timm": _build_timm_backbone,
    "open_clip": _build_open_clip_backbone,
    "file": _build_plugin_backbone,
}


def build_backbone(spec: EncoderSpec) -> Backbone:
    """Load the network of `spec` on the CPU. Raise `InputError` if its weights or settings are incomplete."""
    # Randomly initialized weights must be identical on every worker.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _BUILDERS[spec.family](spec)
