"""Training settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rayprh.config.base import AnyCase, Numbers, OmitFromKey, Spec, require_distinct
from rayprh.config.names import Names

MAX_EPOCHS = 9999
DEFAULT_CHECKPOINT_SECONDS = 300.0


class TrainSpec(Spec):
    """The optimization settings in a cache key.

    The number of epochs is not among them, so a longer run continues a shorter one. A linear
    schedule adds its length, `schedule_epochs`, because every step's learning rate depends on it.
    """

    batch_size: int = Field(32, ge=1, le=65536)
    learning_rate: float = Field(5e-4, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    shuffle_frames: int = Field(8192, ge=1, description="frames whose windows are shuffled together")
    shuffle_actions: bool = Field(False, description="control: permute the actions across windows")
    optimizer: Annotated[Literal["adamw", "muon"], AnyCase, OmitFromKey(when="adamw")] = "adamw"
    schedule: Annotated[Literal["constant", "linear"], AnyCase, OmitFromKey(when="constant")] = "constant"
    schedule_epochs: Annotated[int | None, OmitFromKey(when=None)] = Field(
        None, ge=1, le=MAX_EPOCHS, description="epoch at which a linear schedule reaches zero"
    )
    warmup_steps: Annotated[int, OmitFromKey(when=0)] = Field(0, ge=0, le=10**9)
    max_gradient_norm: Annotated[float | None, OmitFromKey(when=None)] = Field(None, gt=0)
    rollout_steps: Annotated[int, OmitFromKey(when=1)] = Field(
        1, ge=1, le=32, description="autoregressive steps in the training loss"
    )
    window_stride: Annotated[int, OmitFromKey(when=1)] = Field(
        1, ge=1, le=10_000, description="train on every n-th window of an episode"
    )


class TrainConfig(TrainSpec):
    """The `train` section: a `TrainSpec`, the epochs to train and store, and the checkpoint interval."""

    epochs: int = Field(10, ge=1, le=MAX_EPOCHS)
    keep: Numbers = Field((0, 1, 3, 5, 7, 10), description="epochs to measure; 0, 1 and the last always are")
    later_epochs: Numbers = Field((), description="continue training to these, for alignment only")
    later_encoders: Names = Field((), description="models that continue to later_epochs; default: all")
    checkpoint_seconds: float = Field(DEFAULT_CHECKPOINT_SECONDS, ge=0, le=600)

    @property
    def measured_epochs(self) -> list[int]:
        """The epochs up to `epochs` whose weights are stored, in increasing order."""
        return sorted({0, 1, self.epochs, *(epoch for epoch in self.keep if epoch <= self.epochs)})

    @property
    def last_epoch(self) -> int:
        """The highest of `epochs` and `later_epochs`."""
        return max((self.epochs, *self.later_epochs))

    def build_spec(self, schedule_epochs: int | None = None) -> TrainSpec:
        """Return the settings in a job's key. `schedule_epochs` overrides a linear schedule's length."""
        settings = self.model_dump(include=set(TrainSpec.model_fields))
        if self.schedule == "linear":
            settings["schedule_epochs"] = schedule_epochs or self.schedule_epochs or self.last_epoch
        return TrainSpec(**settings)

    @model_validator(mode="after")
    def _validate_epochs(self) -> Self:
        require_distinct("keep", self.keep, 0, MAX_EPOCHS)
        require_distinct("later_epochs", self.later_epochs, 1, MAX_EPOCHS)
        if self.schedule_epochs is None:
            return self
        if self.schedule != "linear":
            raise ValueError(f"schedule_epochs requires schedule='linear', got {self.schedule!r}")
        if self.schedule_epochs < self.last_epoch:
            raise ValueError(
                f"schedule_epochs={self.schedule_epochs} must be at least the last epoch, {self.last_epoch}"
            )
        return self
