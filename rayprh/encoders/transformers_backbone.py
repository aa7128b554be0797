"""Image and video encoders from transformers. A video encoder receives each frame as a static clip."""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from rayprh.config import EncoderSpec
from rayprh.config.encoder import NAMED_NORMALIZATIONS
from rayprh.encoders.base import (
    PIXELS_PER_PATCH,
    Backbone,
    convert_to_feature_map,
    prevent_underflow,
    select_input_size,
)
from rayprh.encoders.hub import fetch_weights, has_processor
from rayprh.errors import InputError

# Video models whose position embeddings fix the clip length and the frame size.
_FIXED_CLIP_MODEL_TYPES = ("videomae", "vivit", "timesformer")

type Statistics = tuple[list[float], list[float]]  # The mean and std of `Backbone`.


def _is_video_model(config: Any) -> bool:
    return config.model_type in _FIXED_CLIP_MODEL_TYPES or hasattr(config, "frames_per_clip")


def _load_processor(directory: Path, is_video: bool) -> Any:
    """Return the checkpoint's image or video processor, or None if it has neither."""
    if not has_processor(directory):
        return None
    # The base class loads the settings of a processor whose subclass is remote code.
    class_names = ["AutoImageProcessor", "BaseImageProcessor"]
    class_names.insert(0 if is_video else 1, "AutoVideoProcessor")
    for class_name in class_names:
        try:
            return getattr(transformers, class_name).from_pretrained(directory, trust_remote_code=False)
        except (OSError, ValueError):
            continue
    return None


def _load_statistics(spec: EncoderSpec, directory: Path, config: Any) -> Statistics:
    if normalization := spec.features.normalization:
        return list(normalization.mean), list(normalization.std)
    is_video = _is_video_model(config)
    processor = _load_processor(directory, is_video)
    if processor is None:
        raise InputError(
            f"{spec.source or directory} has no image processor, so its pixel normalization is unknown; "
            f"save the processor there with save_pretrained, or set features.normalization to "
            f"{', '.join(NAMED_NORMALIZATIONS)} or {{mean: [R, G, B], std: [R, G, B]}}"
        )
    mean, std = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    if getattr(processor, "do_normalize", True) is not False:
        mean, std = (
            torch.tensor(v, dtype=torch.float64).flatten()
            for v in (processor.image_mean, processor.image_std)
        )
    if is_video and getattr(processor, "do_rescale", False):  # ViViT rescales to [-1, 1] before normalizing.
        scale = 255 * processor.rescale_factor
        mean, std = (mean + bool(getattr(processor, "offset", False))) / scale, std / scale
    return mean.tolist(), std.tolist()


def _load_model(spec: EncoderSpec, directory: Path, config: Any) -> Any:
    """Return the checkpoint's vision tower. Raise `InputError` if any of its weights is missing."""
    if spec.random_weights:
        model = transformers.AutoModel.from_config(config)
    else:
        model, loading_info = transformers.AutoModel.from_pretrained(
            directory, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        missing_keys = [
            key for key in loading_info["missing_keys"] if "pooler" not in key and "mask_token" not in key
        ]
        if missing_keys:
            raise InputError(
                f"the weights of {spec.source or directory} lack {min(missing_keys)}, which would be random"
            )
    return getattr(model, "vision_model", getattr(model, "vision_encoder", model))


def _use_original_dinov2_positions(embeddings: Any, grid_size: int) -> None:
    """Resample the position embeddings with the 0.1 offset of the original DINOv2 code, as DINO-WM does."""
    table = embeddings.position_embeddings.detach()
    native_size = math.isqrt(table.shape[1] - 1)
    patches = F.interpolate(
        convert_to_feature_map(table, native_size),
        scale_factor=(grid_size + 0.1) / native_size,
        mode="bicubic",
    )
    embeddings.position_embeddings = nn.Parameter(torch.cat([table[:, :1], patches.flatten(2).mT], dim=1))


def _cache_position_interpolation(embeddings: Any) -> None:
    """Interpolate the position embeddings once per device, because the input size is constant."""
    interpolate = embeddings.interpolate_pos_encoding
    cache: dict[torch.device, Tensor] = {}

    def interpolate_once(*args: Any, **kwargs: Any) -> Tensor:
        if (device := next(embeddings.parameters()).device) not in cache:
            cache[device] = interpolate(*args, **kwargs)
        return cache[device]

    embeddings.interpolate_pos_encoding = interpolate_once


def _get_native_size(config: Any) -> int | None:
    size = getattr(config, "image_size", None)
    return size[0] if isinstance(size, list | tuple) else size


def _build_image_backbone(model: Any, spec: EncoderSpec, statistics: Statistics) -> Backbone:
    config, grid_size = model.config, spec.features.patches
    if spec.preprocessing == "dino_wm":
        _use_original_dinov2_positions(model.embeddings, grid_size)
    has_interpolation = hasattr(getattr(model, "embeddings", None), "interpolate_pos_encoding")
    if has_interpolation:
        _cache_position_interpolation(model.embeddings)
    is_isotropic = hasattr(config, "patch_size") and not hasattr(config, "depths")
    patch_size = config.patch_size if is_isotropic else PIXELS_PER_PATCH
    has_interpolation_flag = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters

    def compute_features(images: Tensor) -> Tensor:
        kwargs: dict[str, Any] = {"interpolate_pos_encoding": True} if has_interpolation_flag else {}
        if hasattr(config, "mask_ratio"):  # MAE sorts its patches by this noise.
            kwargs["noise"] = torch.arange(grid_size**2, device=images.device).float().expand(len(images), -1)
        output = model(pixel_values=images, **kwargs).last_hidden_state
        if output.ndim == 4:
            return output
        output_size = images.shape[-1] // patch_size if is_isotropic else math.isqrt(output.shape[1])
        return convert_to_feature_map(output, output_size)

    backbone = Backbone(model, compute_features, grid_size * patch_size, *statistics)
    accepts_any_size = has_interpolation or has_interpolation_flag
    return backbone if accepts_any_size else select_input_size(backbone, _get_native_size(config))


def _build_naflex_backbone(model: Any, spec: EncoderSpec, statistics: Statistics) -> Backbone:
    """A NaFlex model, such as SigLIP 2's, takes flattened patches, their grid shape and a padding mask."""
    grid_size, patch_size = spec.features.patches, model.config.patch_size

    def compute_features(images: Tensor) -> Tensor:
        blocks = images.unflatten(3, (grid_size, patch_size)).unflatten(2, (grid_size, patch_size))
        patches = blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        mask = torch.ones(patches.shape[:2], dtype=torch.int32, device=images.device)
        shapes = torch.full((len(images), 2), grid_size, device=images.device)
        return convert_to_feature_map(model(patches, mask, shapes).last_hidden_state, grid_size)

    return Backbone(model, compute_features, grid_size * patch_size, *statistics)


def _repeat_frames(images: Tensor, frame_count: int) -> Tensor:
    return images[:, None].expand(-1, frame_count, -1, -1, -1)


def _build_tubelet_backbone(model: Any, spec: EncoderSpec, statistics: Statistics) -> Backbone:
    """V-JEPA 2 has rotary positions, so a clip of one tubelet suffices."""
    config, grid_size = model.config, spec.features.patches

    def compute_features(images: Tensor) -> Tensor:
        output = model(pixel_values_videos=_repeat_frames(images, config.tubelet_size), skip_predictor=True)
        return convert_to_feature_map(output.last_hidden_state, grid_size)

    return Backbone(model, compute_features, grid_size * config.patch_size, *statistics)


def _build_fixed_clip_backbone(model: Any, statistics: Statistics) -> Backbone:
    """Run a clip of the native length and frame size, and average the tokens over time."""
    config, size = model.config, _get_native_size(model.config)
    assert size is not None
    tubelet = getattr(config, "tubelet_size", 1)
    tubelet_length, patch_size = (
        tubelet[:2] if isinstance(tubelet, list | tuple) else (tubelet, config.patch_size)
    )
    step_count, grid_size = config.num_frames // tubelet_length, size // patch_size

    def compute_features(images: Tensor) -> Tensor:
        output = model(pixel_values=_repeat_frames(images, config.num_frames)).last_hidden_state
        tokens = output[:, -step_count * grid_size**2 :]
        if config.model_type == "timesformer":  # It orders tokens by position, then by time.
            return convert_to_feature_map(tokens.unflatten(1, (-1, step_count)).mean(dim=2), grid_size)
        return convert_to_feature_map(tokens.unflatten(1, (step_count, -1)).mean(dim=1), grid_size)

    return Backbone(model, compute_features, size, *statistics, frame_count=step_count)


def build_transformers_backbone(spec: EncoderSpec) -> Backbone:
    """Load the transformers checkpoint of `spec`.

    Raises:
        InputError: The checkpoint lacks weights, or lacks a processor and `features.normalization` is unset.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    directory = fetch_weights(spec)
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    statistics = _load_statistics(spec, directory, config)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0
    if hasattr(config, "frames_per_clip"):  # V-JEPA 2 derives each token's row and column from `crop_size`.
        config.crop_size = spec.features.patches * config.patch_size
    model = _load_model(spec, directory, config)
    if config.model_type in _FIXED_CLIP_MODEL_TYPES:
        backbone = _build_fixed_clip_backbone(model, statistics)
    elif _is_video_model(config):
        backbone = _build_tubelet_backbone(model, spec, statistics)
    elif "spatial_shapes" in inspect.signature(model.forward).parameters:
        backbone = _build_naflex_backbone(model, spec, statistics)
    else:
        backbone = _build_image_backbone(model, spec, statistics)
    # SAM's initial weights have a standard deviation of 1e-10. Published weights require no trial pass.
    return prevent_underflow(backbone) if spec.path or spec.random_weights else backbone
