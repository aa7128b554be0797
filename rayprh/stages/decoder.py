"""The decoder stage: train a decoder on one encoder's frozen features. No predictor is involved."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rayprh.config.base import Spec
from rayprh.config.environment import WindowSpec
from rayprh.seeding import derive_seed
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage

if TYPE_CHECKING:
    from rayprh.data.episodes import Dataset
    from rayprh.models.decoder import FeatureDecoder

_WEIGHTS_FILE = "decoder.safetensors"
_READ_BATCH_SIZE = 32


class DecoderJobSpec(Spec):
    """Train for `steps` steps on at most `frames` training frames, resized to side length `image_size`."""

    steps: int
    frames: int
    image_size: int


def read_resized_frames(dataset: Dataset, shard: str, image_size: int) -> np.ndarray:
    """Return every frame of `shard` as uint8 (frames, image_size, image_size, 3)."""
    import cv2

    frames = (frame for batch in dataset.iterate_frames(shard, _READ_BATCH_SIZE) for frame in batch)
    return np.stack([cv2.resize(frame, (image_size,) * 2, interpolation=cv2.INTER_AREA) for frame in frames])


def compute_partitions(job: Job[DecoderJobSpec], partitions: list[str], context: StageContext) -> None:
    """Train on a random sample of training shards, and store the weights as the job's only partition."""
    import torch

    from rayprh.models.checkpoint import serialize_tensors
    from rayprh.stages.features import FeatureLoader
    from rayprh.training.decoder import train_decoder

    spec = job.spec
    loader = FeatureLoader(job.inputs["features"], WindowSpec(history=1, frameskip=1), context)
    feature_arrays, image_arrays, remaining_count = [], [], spec.frames
    for shard in np.random.default_rng(0).permutation(loader.dataset.list_shards("train")).tolist():
        feature_arrays.append(loader.load_shard(shard).features[:remaining_count])
        image_arrays.append(read_resized_frames(loader.dataset, shard, spec.image_size)[:remaining_count])
        if not (remaining_count := remaining_count - len(image_arrays[-1])):
            break
    features, images = (torch.from_numpy(np.concatenate(arrays)) for arrays in (feature_arrays, image_arrays))
    torch.manual_seed(derive_seed("decoder"))
    decoder = train_decoder(features, images, spec.steps, context.device)
    context.get_artifact(job).write(partitions[0], {_WEIGHTS_FILE: serialize_tensors(decoder.state_dict())})


def load_decoder(job: Job[DecoderJobSpec], context: StageContext) -> FeatureDecoder:
    """Load the decoder that `job` has stored, on the context's device."""
    from rayprh.models.checkpoint import read_tensors
    from rayprh.models.decoder import FeatureDecoder

    state = read_tensors(context.get_artifact(job), job.partitions[0], _WEIGHTS_FILE)
    token_count, visual_dim = state["feature_mean"].shape
    decoder = FeatureDecoder(token_count, visual_dim, job.spec.image_size)
    decoder.load_state_dict(state)
    return decoder.to(context.device).eval()


STAGE = Stage("decoder", version=1, run=compute_partitions, startup_seconds=3.0)
