"""Frozen vision encoders, which map frames to tokens in raster order."""

import threading

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rayprh.config import EncoderSpec
from rayprh.encoders.backbones import build_backbone
from rayprh.encoders.base import PIXELS_PER_PATCH
from rayprh.encoders.hub import resolve_encoder
from rayprh.errors import InputError, RayprhError
from rayprh.kernels import autocast, get_default_device, replace_linear_layers

_DINO_WM_SIZE = 224
_GPU_BATCH_TOKENS, _CPU_BATCH_TOKENS = 256 * 196, 1024


def _resize_images(images: Tensor, size: int, whole_frame: bool) -> Tensor:
    """Resize `images` (N, 3, height, width) to `size` x `size`, by stretching or by cropping the center."""
    height, width = images.shape[-2:]
    scaled = [size if whole_frame else side * size // min(height, width) for side in (height, width)]
    if scaled != [height, width]:
        images = F.interpolate(images, scaled, mode="bilinear", antialias=True)
    top, left = (round((side - size) / 2) for side in scaled)
    return images[..., top : top + size, left : left + size]


class Encoder:
    """A frozen backbone with its preprocessing. Calls are thread-safe.

    Args:
        spec: The weights, the token grid and the preprocessing.
        device: The device that computes and contains the features.
        precision: "auto", "float32" or "bfloat16".

    Raises:
        InputError: The backbone cannot be loaded.
    """

    def __init__(self, spec: EncoderSpec, device: torch.device, precision: str = "auto") -> None:
        if device.type == "cuda" and device.index is None:  # The current device is thread-local.
            device = torch.device("cuda", torch.cuda.current_device())
        self.spec, self.device, self.precision = spec, device, precision
        try:
            self.backbone = backbone = build_backbone(spec)
        except (RayprhError, MemoryError):
            raise
        except Exception as error:
            raise InputError(f"cannot load the encoder {spec.source or spec.path}: {error}") from error
        backbone.module.eval().requires_grad_(False).to(device)
        replace_linear_layers(backbone.module)
        mean, std = (torch.tensor(v, device=device).reshape(-1, 1, 1) for v in (backbone.mean, backbone.std))
        if spec.preprocessing == "dino_wm":
            # DINO-WM maps pixels to [-1, 1], and for ResNet then applies ImageNet's statistics.
            mean, std = (mean, std) if spec.family == "timm" else (mean * 0, std * 0 + 1)
            mean, std = 0.5 + mean / 2, std / 2
        self._mean, self._std = mean, std
        self._lock = threading.Lock()
        batch_tokens = _GPU_BATCH_TOKENS if device.type == "cuda" else _CPU_BATCH_TOKENS
        # A fixed-size or video model computes more tokens than `patches` implies.
        input_patches = max(spec.features.patches, backbone.size // PIXELS_PER_PATCH)
        self.batch_size = max(1, batch_tokens // (input_patches**2 * backbone.frame_count))

    def _compute_tokens(self, frames: Tensor) -> Tensor:
        images = frames.to(self.device, non_blocking=True).permute(0, 3, 1, 2).float().div_(255)
        if self.spec.preprocessing == "dino_wm":
            images = _resize_images(images, _DINO_WM_SIZE, self.spec.whole_frame)
        images = (_resize_images(images, self.backbone.size, self.spec.whole_frame) - self._mean) / self._std
        with autocast(self.device, self.precision):
            output = self.backbone.features(images).float()
        if output.ndim == 4:
            is_pooled = self.spec.output == "pooled" or output.shape[2:] == (1, 1)
            keeps_native_grid = self.spec.family == "file" and self.spec.features.grid is None
            grid_size = 1 if is_pooled else self.spec.features.grid_size
            if (is_pooled or not keeps_native_grid) and output.shape[2:] != (grid_size, grid_size):
                output = F.adaptive_avg_pool2d(output, grid_size)
            output = output.flatten(2).mT
        return output.to(torch.float16, memory_format=torch.contiguous_format)

    def _encode_batch(self, frames: Tensor) -> Tensor:
        if self.device.type == "cuda" and frames.is_cpu:
            frames = frames.pin_memory()  # Makes the upload asynchronous, so the lock guards launches only.
        with self._lock:
            return self._compute_tokens(frames)

    @torch.no_grad()
    def __call__(self, frames: np.ndarray | Tensor) -> Tensor:
        """Map uint8 `frames` (N, height, width, 3) to float16 tokens (N, P, C) on the encoder's device.

        Raises:
            InputError: `frames` has another dtype or shape.
            RayprhError: A feature is not finite in float16.
        """
        frames = torch.as_tensor(np.ascontiguousarray(frames) if isinstance(frames, np.ndarray) else frames)
        if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[-1] != 3:
            raise InputError(
                f"frames must be uint8 (N, height, width, 3), not {frames.dtype} {tuple(frames.shape)}"
            )
        tokens = torch.cat([self._encode_batch(batch) for batch in frames.split(self.batch_size)])
        if not tokens.isfinite().all():
            raise RayprhError(f"the encoder {self.spec.source} output values that are not finite in float16")
        return tokens


def load_encoder(
    encoder: str | EncoderSpec, device: torch.device | str | None = None, precision: str = "auto"
) -> Encoder:
    """Load an encoder from a spec, or by its name in a sweep.

    An encoder loaded by name has 14 x 14 patches, and stretches a non-square frame to keep all of it.

    Args:
        encoder: A name such as "dinov2-s" or "hf:ID", or a spec.
        device: Defaults to the GPU if there is one.
        precision: "auto", "float32" or "bfloat16".

    Raises:
        InputError: The name is unknown, or the weights cannot be loaded.
    """
    if isinstance(encoder, str):
        encoder = resolve_encoder(encoder).model_copy(update={"whole_frame": True})
    return Encoder(encoder, torch.device(device or get_default_device()), precision)


def check_encoder(encoder: Encoder) -> tuple[int, int]:
    """Return the token count and feature dimension of `encoder`, after testing it on random frames.

    Raises:
        InputError: It fails, is not deterministic, ignores its input, or mixes the frames of a batch.
    """
    frames = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), dtype=np.uint8)
    frames[1, :112] = 0
    name = encoder.spec.source or encoder.spec.path
    try:
        tokens, repeated, unbatched = (encoder(batch).float() for batch in (frames, frames, frames[1:2]))
    except RayprhError:
        raise
    except Exception as error:
        raise InputError(f"the encoder {name} failed on a batch of frames: {error}") from error
    if not torch.equal(tokens, repeated):
        raise InputError(f"the encoder {name} returns different features for the same frames")
    if torch.equal(tokens[0], tokens[1]):
        raise InputError(f"the encoder {name} returns the same features for different frames")
    if (unbatched[0] - tokens[1]).norm() > 0.05 * tokens[1].norm():
        raise InputError(f"the encoder {name} returns features that depend on the rest of its batch")
    return tokens.shape[1], tokens.shape[2]
