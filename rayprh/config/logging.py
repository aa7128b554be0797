"""Settings for where training metrics are written. No cache key includes them."""

from pydantic import Field

from rayprh.config.base import Spec


class LoggingConfig(Spec):
    """The `logging` section of a sweep."""

    tensorboard: bool = Field(True, description="write event files to the run's tensorboard/ directory")
    wandb: bool = Field(False, description="log to Weights & Biases; requires the `wandb` extra")
