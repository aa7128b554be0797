"""Settings for measuring and decoding open-loop rollouts."""

from typing import Literal

from pydantic import Field

from rayprh.config.base import Spec


class PredictionsConfig(Spec):
    """The `predictions` section."""

    horizon: int = Field(5, ge=1, le=100, description="model steps in a rollout")
    samples: int = Field(0, ge=0, le=100_000, description="held-out rollouts per model; 0 disables them")
    decoder: bool = Field(False, description="train a decoder per encoder, and decode predicted rollouts")
    decoder_steps: int = Field(600, ge=1, le=1_000_000)
    decoder_frames: int = Field(2048, ge=1, le=8192, description="training frames, held in memory")
    image_size: Literal[32, 64, 128] = 64
    examples: int = Field(3, ge=1, le=32, description="decoded rollouts per model")
