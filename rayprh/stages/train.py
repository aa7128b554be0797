"""The train stage: train one predictor to the required epochs, from the nearest usable checkpoint."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from rayprh.config import ModelSpec, TrainSpec
from rayprh.config.architecture import Architecture
from rayprh.config.base import OmitFromKey, Precision, Spec
from rayprh.config.environment import WindowSpec
from rayprh.config.train import DEFAULT_CHECKPOINT_SECONDS
from rayprh.plugins import Plugin
from rayprh.seeding import derive_seed
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.store import Store, compute_cache_key
from rayprh.training.checkpoint_index import list_checkpoints

if TYPE_CHECKING:
    from rayprh.models import WorldModel
    from rayprh.stages.features import FeatureLoader
    from rayprh.training.run import TrainingRun

_MAX_COMPARED_SCHEDULES = 100


class TrainJobSpec(Spec):
    """The settings of a training job.

    Attributes:
        plugin: The resolved class, if `model.architecture` is FILE.py:CLASS.
        independent_init: Derive the initial weights from `model` as well as from the encoder and seed.
        checkpoint_seconds: The training time between checkpoints. It does not affect the result.
    """

    windows: WindowSpec
    model: ModelSpec
    train: TrainSpec
    seed: int
    precision: Precision
    plugin: Annotated[Plugin | None, OmitFromKey(when=None)] = None
    independent_init: Annotated[bool, OmitFromKey(when=False)] = False
    checkpoint_seconds: float = Field(DEFAULT_CHECKPOINT_SECONDS, exclude=True)


def infer_architecture(spec: ModelSpec, windows: WindowSpec, features: FeatureLoader) -> Architecture:
    """Return the dimensions of a predictor with the settings `spec` on the data of `features`."""
    shard = features.load_shard(features.dataset.shards[-1])
    token_count, visual_dim = shard.features.shape[1:]
    return Architecture(
        tokens=token_count,
        visual_dim=visual_dim,
        proprio_dim=shard.proprio.shape[1],
        action_dim=shard.actions.shape[1] * windows.frameskip,
        history=windows.history,
        model=spec,
    )


def _compute_statistics(spec: TrainJobSpec, features: FeatureLoader) -> dict[str, Any]:
    statistics: dict[str, Any] = {}
    for column, repeat_count in (("action", spec.windows.frameskip), ("proprio", 1)):
        mean, std = features.dataset.compute_statistics(column)
        statistics |= {
            f"{column}_mean": np.tile(mean, repeat_count),
            f"{column}_std": np.tile(std, repeat_count),
        }
    if spec.model.standardise_features:
        statistics["visual_mean"], statistics["visual_scale"] = features.compute_statistics()
    return statistics


def _create_untrained_model(job: Job[TrainJobSpec], features: FeatureLoader) -> WorldModel:
    import torch

    from rayprh.models import build_model
    from rayprh.models.checker import require_valid_model

    spec, encoder = job.spec, features.job.spec.encoder
    architecture = infer_architecture(spec.model, spec.windows, features)
    statistics = _compute_statistics(spec, features)
    # Equal initial weights would make different models have high alignment before training.
    local_revision = encoder.revision if encoder.path or encoder.plugin else ""
    identity: list[int | str] = [encoder.source, encoder.output, encoder.random_weights, local_revision]
    if spec.independent_init:
        identity.append(compute_cache_key(spec.model))
    torch.manual_seed(derive_seed(spec.seed, "init", *identity))
    model = build_model(architecture, spec.plugin)
    if spec.plugin:
        require_valid_model(model, spec.train.rollout_steps)
    model.normaliser.set(**statistics)
    return model


def create_training_run(
    job: Job, model: WorldModel, features: FeatureLoader, seed: int, context: StageContext
) -> TrainingRun:
    """Return the run that trains `model` for `job`, a training or stitching job."""
    from rayprh.training.run import TrainingRun
    from rayprh.training.trainer import Trainer

    spec = job.spec
    return TrainingRun(
        Trainer(model, spec.train, seed, spec.precision),
        features.create_loader("train", spec.train),
        features.create_loader("val", spec.train),
        context.get_artifact(job),
        spec.checkpoint_seconds,
        functools.partial(context.report_metrics, job),
    )


def compute_partitions(job: Job[TrainJobSpec], partitions: list[str], context: StageContext) -> None:
    """Train, and store the weights and metric history at the epoch of each of `partitions`."""
    from rayprh.models.checkpoint import serialize_model
    from rayprh.stages.features import FeatureLoader

    features = FeatureLoader(job.inputs["features"], job.spec.windows, context)
    model = context.move_to_device(_create_untrained_model(job, features))
    run = create_training_run(job, model, features, job.spec.seed, context)
    run.final_epoch = job.get_number(job.partitions[-1])
    partitions_by_epoch = {job.get_number(partition): partition for partition in partitions}
    for epoch in run.iterate_epochs(partitions_by_epoch):
        if run.trainer.rank == 0:
            info = {"history": run.history, "device": model.device.type}
            run.artifact.write(partitions_by_epoch[epoch], serialize_model(model), info)


def explain_restart(job: Job[TrainJobSpec], partitions: Sequence[str], store: Store) -> str | None:
    """Return why `job` cannot resume a stored run to compute the missing `partitions`.

    Returns None if it can, or if `store` has no such run.
    """
    if not (epochs := [epoch for epoch in map(job.get_number, partitions) if epoch]):
        return None
    if checkpoints := list_checkpoints(store.get_artifact(STAGE.name, job.key)):
        if checkpoints[0].is_usable_for(min(epochs)):
            return None
        return (
            f"{job} restarts from epoch 0 to reach epoch {min(epochs)}: "
            f"the earliest stored optimizer state is that of epoch {checkpoints[0].completed_epochs}"
        )
    spec, schedule_epochs = job.spec, job.spec.train.schedule_epochs or 0
    for shorter_epochs in range(1, min(schedule_epochs, _MAX_COMPARED_SCHEDULES)):
        train_spec = spec.train.model_copy(update={"schedule_epochs": shorter_epochs})
        shorter_job = dataclasses.replace(job, spec=spec.model_copy(update={"train": train_spec}))
        if store.get_artifact(STAGE.name, shorter_job.key).list_partitions():
            return (
                f"{job} restarts from epoch 0: the stored run's learning rate decays over {shorter_epochs} "
                f"epochs, not {schedule_epochs}; set train.schedule_epochs in advance to allow extension"
            )
    return None


STAGE = Stage(
    "train", version=1, run=compute_partitions, runner="train", partitions_per_item=None, startup_seconds=2.0
)
