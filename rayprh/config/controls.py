"""Settings of the control experiments."""

from pydantic import Field

from rayprh.config.base import Spec
from rayprh.config.names import Names


class ControlsConfig(Spec):
    """The control models and measurements that accompany the main results."""

    second_seed: bool = Field(True, description="train the anchor twice, for an alignment upper bound")
    without_proprio_cost: bool = Field(True, description="also plan with alpha = 0 where alpha is not 0")
    diagnosis_tasks: int = Field(5, ge=0, le=10_000, description="tasks whose candidate plans are simulated")
    diagnosis_candidates: int = Field(30, ge=4, le=10_000)
    shuffled_actions: bool = Field(False, description="also train each model on shuffled actions")
    shuffled_worlds: Names | None = Field(None, description="where shuffled_actions applies; default: all")
    interchange: bool = Field(False, description="run the interchange test on each stitched pair and depth")
