"""Predictor settings, and the registry of built-in architectures."""

import json
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from rayprh.config.base import OmitFromKey, Spec, format_suggestion
from rayprh.config.builtin_encoders import PLUGIN_PATTERN
from rayprh.config.names import Name

# Each value is the MODULE:CLASS of a `WorldModel` subclass, imported on first use.
BUILTIN_ARCHITECTURES = {
    "dino_wm": "rayprh.models.dino_wm.model:DinoWorldModel",
    "adaln": "rayprh.models.adaln:AdaLnWorldModel",
}
_MIN_ROTARY_HEAD_DIM = 6  # One pair of channels for each of frame, row and column.


def _validate_architecture(name: str) -> str:
    name = name.strip()
    if name.lower() in BUILTIN_ARCHITECTURES:
        return name.lower()
    if not PLUGIN_PATTERN.fullmatch(name):
        hint = format_suggestion(name, BUILTIN_ARCHITECTURES)
        raise ValueError(f"unknown architecture {name!r}; {hint} (a plugin is FILE.py:CLASS)")
    return name


class ModelSpec(Spec):
    """The `model` section: a predictor's class and size. The defaults are DINO-WM's."""

    architecture: Annotated[str, AfterValidator(_validate_architecture), OmitFromKey(when="dino_wm")] = (
        "dino_wm"
    )
    arguments: Annotated[dict[str, JsonValue], OmitFromKey(when={})] = Field(
        {}, description="keyword arguments of a plugin's constructor"
    )
    depth: int = Field(6, ge=1, le=64)
    heads: int = Field(16, ge=1, le=128)
    head_dim: int = Field(64, ge=1, le=512)
    mlp_dim: int = Field(2048, ge=1, le=65536)
    dropout: float = Field(0.1, ge=0, lt=1)
    embed_dim: int = Field(10, ge=1, le=1024, description="dimension of the action and proprio embeddings")
    use_proprio: bool = True
    standardise_features: bool = False
    predict_change: bool = False
    learn_skip_gain: Annotated[bool, OmitFromKey(when=False)] = Field(
        False, description="with predict_change, scale the previous features by a trained scalar"
    )
    inner_width: int | None = Field(None, ge=1, le=8192)
    fixed_proprio: bool = False
    conditioning_mlp_dim: Annotated[int | None, OmitFromKey(when=None)] = Field(
        None, ge=1, le=65536, description="hidden dimension of an MLP on action and proprio"
    )

    @property
    def is_plugin(self) -> bool:
        """Whether `architecture` is FILE.py:CLASS."""
        return self.architecture not in BUILTIN_ARCHITECTURES

    def __hash__(self) -> int:
        # Pydantic's hash fails on the `arguments` dictionary.
        return hash(json.dumps(self.model_dump(exclude={"arguments"})))

    @model_validator(mode="after")
    def _validate_architecture_settings(self) -> Self:
        if self.arguments and not self.is_plugin:
            raise ValueError(f"arguments apply to FILE.py:CLASS only, but architecture={self.architecture!r}")
        if self.architecture == "adaln" and self.head_dim < _MIN_ROTARY_HEAD_DIM:
            raise ValueError(f"adaln requires head_dim >= {_MIN_ROTARY_HEAD_DIM}, got {self.head_dim}")
        try:
            json.dumps(self.arguments, allow_nan=False)
        except ValueError:
            raise ValueError("arguments must not contain NaN or infinity") from None
        return self


class NamedModelConfig(Spec):
    """An entry of the `models` section: a named predictor with overrides of the `model` section."""

    encoder: Name
    model: dict[str, JsonValue] = Field({}, description="overrides of the sweep's `model` section")
    pretrained: bool = Field(False, description="the plugin loads its own weights, and is not trained")

    def resolve_spec(self, defaults: ModelSpec) -> ModelSpec:
        """Apply the overrides to `defaults`, the sweep's `model` section.

        A pretrained model inherits nothing, and `arguments` are inherited only with `architecture`.

        Raises:
            ValueError: The resulting settings are invalid.
        """
        excluded = {"arguments"} if "architecture" in self.model else set()
        inherited = {} if self.pretrained else defaults.model_dump(exclude=excluded)
        spec = ModelSpec.model_validate(inherited | self.model)
        if self.pretrained and not spec.is_plugin:
            raise ValueError("pretrained=true requires model.architecture to be FILE.py:CLASS")
        if self.pretrained and spec.standardise_features:
            raise ValueError("a pretrained model sets its own statistics: remove standardise_features")
        return spec
