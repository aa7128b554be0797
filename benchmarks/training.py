"""Ten epochs on stored SigLIP features at the paper's size, against encoding every window at each epoch."""

import dataclasses
import tempfile
from unittest import mock

import numpy as np

from benchmarks.harness import ON_GPU, Row, run_pending_jobs, time_call
from benchmarks.step import BaselineTrainer
from rayprh.config import TrainSpec
from rayprh.kernels import onednn
from rayprh.models import Architecture, build_model
from rayprh.stages.context import StageContext
from rayprh.stages.features import FeatureLoader
from rayprh.study import Study
from rayprh.training.trainer import Trainer

EPOCH_COUNT = 10
DATA_SIZE = "{episodes: 40, steps: 50}" if ON_GPU else "{episodes: 3, steps: 14, held_out: 0.3}"


def compare_training(storage_directory: str) -> Row:
    """Alternate the epochs of both implementations."""
    overrides = ["worlds=wall", f"worlds.wall={DATA_SIZE}", "encoders=siglip", "align.k=2"]
    study = Study.open("paper", overrides, storage_directory)
    run_pending_jobs(study, ["collect"])
    job, context, spec = study.models[0].weights, StageContext(study.store), TrainSpec()
    encoder = context.load_encoder(study.encoders["siglip"], "auto")
    (encoding_seconds,) = run_pending_jobs(study, ["encode"]).values()
    features = FeatureLoader(job.inputs["features"], job.spec.windows, context)
    loader = features.create_loader("train", spec)
    architecture = Architecture(tokens=196, visual_dim=768, proprio_dim=2, action_dim=10, history=1)
    model = context.move_to_device(build_model(architecture))
    trainer, peer = Trainer(model, spec, seed=0), BaselineTrainer(model)
    peer.require_same_loss(model, next(loader.iterate_batches(0))[0])

    # The baseline's frames are already decoded and in memory, which favors it.
    frame_shards = {
        name: features.load_shard(name)._replace(
            features=np.concatenate(list(features.dataset.iterate_frames(name, 256)))
        )
        for name in loader.episode_lengths
    }
    frame_loader = dataclasses.replace(
        loader, load=lambda names: [frame_shards[name] for name in names], device_features=None
    )

    def train_baseline_epoch(epoch: int) -> None:
        with mock.patch.object(onednn, "IS_ENABLED", False):
            for batch, _ in frame_loader.iterate_batches(epoch):
                visual = encoder(batch.visual.flatten(0, 1)).unflatten(0, batch.visual.shape[:2])
                peer.step(batch._replace(visual=visual))

    training_seconds = waiting_fraction = baseline_seconds = 0.0
    for epoch in range(1, EPOCH_COUNT + 1):
        metrics, seconds = time_call(trainer.train_epoch, loader, epoch)
        training_seconds += seconds
        waiting_fraction += metrics["seconds_waiting"] / metrics["seconds"] / EPOCH_COUNT
        baseline_seconds += time_call(train_baseline_epoch, epoch)[1]
    return {
        "case": f"ten epochs of {study.datasets[0].count_windows('train')} windows, encoding included",
        "seconds": encoding_seconds + training_seconds,
        "baseline_seconds": baseline_seconds,
        "ratio": baseline_seconds / (encoding_seconds + training_seconds),
        "fraction_waiting_for_data": waiting_fraction,
    }


def run() -> list[Row]:
    """Run `compare_training` in a temporary store."""
    with tempfile.TemporaryDirectory() as directory:
        return [compare_training(directory)]
