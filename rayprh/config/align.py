"""Alignment settings."""

from typing import Self

from pydantic import Field, model_validator

from rayprh.config.base import Numbers, Pooling, Spec, require_distinct
from rayprh.config.names import Name, Names


class AlignConfig(Spec):
    """Which representations are compared, on which held-out samples, and by which measures."""

    anchor: Name | None = Field(
        None, description="a model, or 'best' by planning; default: the first encoder"
    )
    other_anchors: Names = ()
    samples: int = Field(1000, ge=4, le=200_000)
    k: int = Field(10, ge=1, le=1000)
    pooling: Pooling = "mean"
    other_k: Numbers = (5, 20, 50)
    null_draws: int = Field(200, ge=20, le=100_000)
    distinct_samples: bool = Field(False, description="sample only windows whose current frames differ")
    dynamics: bool = Field(False, description="measure dynamics alignment")
    flatten: bool = Field(False, description="also compare flattened tokens")
    probes: bool = Field(False, description="fit a linear probe of the next state to each layer")

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        require_distinct("other_k", self.other_k, 1, 1000)
        if self.k >= self.samples:
            raise ValueError(f"k ({self.k}) must be less than samples ({self.samples})")
        return self
