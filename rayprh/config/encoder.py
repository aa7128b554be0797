"""Encoder settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from rayprh.config.base import OmitFromKey, Spec, format_suggestion
from rayprh.plugins import Plugin

NAMED_NORMALIZATIONS = {
    "imagenet": {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "clip": {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)},
    "inception": {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
    "identity": {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)},
}
type _PixelValue = Annotated[float, Field(ge=0, le=1)]


class PixelNormalization(Spec):
    """The RGB statistics of `(pixel - mean) / std`, for pixels in [0, 1]."""

    mean: tuple[_PixelValue, _PixelValue, _PixelValue]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def _expand_normalization_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (name := value.strip().lower()) not in NAMED_NORMALIZATIONS:
        raise ValueError(f"unknown normalization {value!r}; {format_suggestion(name, NAMED_NORMALIZATIONS)}")
    return NAMED_NORMALIZATIONS[name]


class FeatureSpec(Spec):
    """Tokenization settings: the input size, the output grid, and a fallback pixel normalization."""

    patches: int = Field(14, ge=1, le=64, description="patches per side of the encoder's input")
    grid: int | None = Field(None, ge=1, le=64, description="tokens per side after average pooling")
    normalization: Annotated[
        PixelNormalization | None, BeforeValidator(_expand_normalization_name), OmitFromKey(when=None)
    ] = Field(None, description="for transformers checkpoints without an image processor")

    @property
    def grid_size(self) -> int:
        """The number of output tokens per side."""
        return self.grid or self.patches

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        if self.grid_size > self.patches:
            raise ValueError(f"grid ({self.grid}) cannot exceed patches ({self.patches})")
        return self


class EncoderSpec(Spec):
    """An encoder pinned to exact weights, with every setting that a worker requires to build it."""

    family: Literal["hf", "timm", "open_clip", "file"]
    source: str = Field(description="hub repository or plugin class name; empty for a directory")
    revision: str = Field(description="hub commit, or the digest of the directory or plugin")
    features: FeatureSpec = FeatureSpec()
    output: Literal["patches", "pooled", "dilated"] = "patches"
    preprocessing: Literal["published", "dino_wm"] = "published"
    random_weights: bool = False
    whole_frame: Annotated[bool, OmitFromKey(when=False)] = Field(
        False, description="stretch a non-square frame instead of cropping its center"
    )
    # The location of local weights or code. Cache keys use `revision` instead.
    path: str = Field("", exclude=True)
    plugin: Plugin | None = Field(None, exclude=True, repr=False)
