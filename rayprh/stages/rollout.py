"""The rollout stage: a model's open-loop prediction error at each step, on held-out episodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from rayprh.config import TrainSpec
from rayprh.config.base import Precision, Spec
from rayprh.config.environment import WindowSpec
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.store.parquet import serialize_table

if TYPE_CHECKING:
    from torch import Tensor

    from rayprh.data.windows import Batch
    from rayprh.models import WorldModel

_ERROR_COLUMNS = ("visual_error", "proprio_error", "copy_visual_error", "copy_proprio_error")


class RolloutJobSpec(Spec):
    """At most `samples` rollouts, each of `windows.history` steps from a single frame."""

    windows: WindowSpec
    samples: int
    precision: Precision


def compute_rollout_errors(model: WorldModel, batch: Batch, precision: str) -> Tensor:
    """Roll `model` out from the first frame of each window in `batch`.

    Returns:
        Mean squared errors (windows, steps, 4) in normalized units: visual and proprio for the
        model, then the same for copying the first frame.
    """
    import torch

    from rayprh.kernels import autocast

    visual, proprio, actions = model.normaliser(*batch.to(model.device))
    latent = model.latent(visual, proprio)
    with autocast(model.device, precision):
        predicted = torch.stack(tuple(model.iterate_rollout(latent[:, 0], actions[:, :-1])), dim=1)
    errors = [
        channels.mean(dim=(2, 3))
        for prediction in (predicted, latent[:, :1])
        for channels in model.split((prediction - latent[:, 1:]).square())
    ]
    return torch.stack(errors, dim=-1)


def compute_partitions(job: Job[RolloutJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store one row per step for each of `partitions`, which are checkpoints of the input model."""
    import torch

    from rayprh.models.acceleration import accelerate
    from rayprh.stages.features import FeatureLoader

    spec = job.spec
    loader = FeatureLoader(job.inputs["features"], spec.windows, context).create_loader("val", TrainSpec())
    for partition in partitions:
        model = accelerate(context.load_model(job.inputs["model"], partition), enabled=False)
        batch_errors: list[Tensor] = []
        with torch.no_grad():
            for batch, _ in loader.iterate_batches(0):
                batch_errors.append(compute_rollout_errors(model, batch, spec.precision))
                if len(batch_errors) * loader.batch_size >= spec.samples:
                    break
        errors = torch.cat(batch_errors)[: spec.samples].double()
        rows = [
            {"step": step, "sample_count": len(errors)} | dict(zip(_ERROR_COLUMNS, means, strict=True))
            for step, means in enumerate(errors.mean(dim=0).tolist(), start=1)
        ]
        for row in rows:
            copy_error = row["copy_visual_error"]
            row["relative_error"] = row["visual_error"] / copy_error if copy_error else float("nan")
        context.get_artifact(job).write(
            partition, {"rows.parquet": serialize_table(pa.Table.from_pylist(rows))}
        )


STAGE = Stage("rollout", version=1, run=compute_partitions, startup_seconds=1.0)
