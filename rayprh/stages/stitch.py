"""The stitch stage: train the adapters of one stitched model, at one split depth and one width."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from rayprh.config import TrainSpec
from rayprh.config.base import OmitFromKey, Precision, Spec
from rayprh.config.environment import WindowSpec
from rayprh.config.train import DEFAULT_CHECKPOINT_SECONDS
from rayprh.seeding import derive_seed
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.train import create_training_run

if TYPE_CHECKING:
    from rayprh.models import WorldModel

_ADAPTERS_FILE = "adapters.safetensors"


class StitchJobSpec(Spec):
    """The settings of one trial. `depth`, `width` and `back_blocks` are passed to `rayprh.models.stitch`."""

    windows: WindowSpec
    front_partition: str
    back_partition: str
    depth: int
    width: int | None
    epochs: int
    train: TrainSpec
    seed: int
    precision: Precision
    back_blocks: Annotated[bool, OmitFromKey(when=True)] = True
    checkpoint_seconds: float = Field(DEFAULT_CHECKPOINT_SECONDS, exclude=True)


def _build_stitched_model(job: Job[StitchJobSpec], context: StageContext) -> WorldModel:
    import torch

    from rayprh.models import stitch

    spec = job.spec
    front = context.load_model(job.inputs["front"], spec.front_partition)
    back = context.load_model(job.inputs["back"], spec.back_partition)
    torch.manual_seed(derive_seed(spec.seed, "adapters"))
    return context.move_to_device(stitch(front, back, spec.depth, spec.width, spec.back_blocks))


def compute_partitions(job: Job[StitchJobSpec], partitions: list[str], context: StageContext) -> None:
    """Train the adapters, and store them with the last epoch's metrics as the job's only partition."""
    from rayprh.models.checkpoint import serialize_tensors
    from rayprh.stages.features import FeatureLoader

    spec = job.spec
    features = FeatureLoader(job.inputs["features"], spec.windows, context)
    model = _build_stitched_model(job, context)
    run = create_training_run(job, model, features, derive_seed(spec.seed, "stitch"), context)
    for _ in run.iterate_epochs([spec.epochs], validate_untrained=False):
        metrics = {name: value for name, value in run.history[-1].items() if name != "epoch"}
        run.artifact.write(
            partitions[0], {_ADAPTERS_FILE: serialize_tensors(run.trainer.parameters)}, metrics
        )
        run.delete_temporary_checkpoints()


def load_best_trial(trials: Iterable[Job[StitchJobSpec]], context: StageContext) -> WorldModel:
    """Load the stitched model with the lowest validation loss. Planning results do not affect the choice."""
    from rayprh.models.checkpoint import read_tensors

    def read_validation_loss(trial: Job[StitchJobSpec]) -> float:
        return context.get_artifact(trial).read_metadata(trial.partitions[0]).info["val_loss"]

    best_trial = min(trials, key=read_validation_loss)
    model = _build_stitched_model(best_trial, context)
    adapters = read_tensors(context.get_artifact(best_trial), best_trial.partitions[0], _ADAPTERS_FILE)
    model.load_state_dict(model.state_dict() | adapters)
    return model.eval()


STAGE = Stage("stitch", version=1, run=compute_partitions, runner="tune", startup_seconds=0.5)
