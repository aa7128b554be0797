"""Encode each frame once, and store the features by shard."""

import os
from typing import TYPE_CHECKING, cast

from rayprh.config import EncoderSpec
from rayprh.config.base import Precision, Spec
from rayprh.prefetch import prefetch_map
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage

if TYPE_CHECKING:
    from torch import Tensor

    from rayprh.data.episodes import Dataset
    from rayprh.encoders.encoder import Encoder

# Concurrent shards per GPU. Decoding, hashing and writing a frame take longer than encoding it.
_MAX_GPU_THREADS = 16


class EncodeJobSpec(Spec):
    """The settings that determine the features of a dataset."""

    encoder: EncoderSpec
    precision: Precision


def encode_shard(encoder: "Encoder", dataset: "Dataset", shard: str) -> list["Tensor"]:
    """Return the float16 features of `shard` in batches (frames, tokens, feature_dim), on the device."""
    return [encoder(frames) for frames in dataset.iterate_frames(shard, encoder.batch_size)]


def compute_partitions(job: Job[EncodeJobSpec], partitions: list[str], context: StageContext) -> None:
    """Encode the shards `partitions` of the job's dataset, and store each as a partition."""
    from rayprh.data.feature_loader import FEATURES_FILE, serialize_features

    dataset, artifact = context.load_dataset(job.inputs["data"]), context.get_artifact(job)
    encoder = context.load_encoder(job.spec.encoder, job.spec.precision)

    def store_shard(shard: str) -> None:
        data = serialize_features(encode_shard(encoder, dataset, shard))
        artifact.write(shard, {FEATURES_FILE: cast(bytes, data)})  # A buffer, which avoids another copy.

    thread_count = min(_MAX_GPU_THREADS, os.cpu_count() or 1) if encoder.device.type == "cuda" else 1
    list(prefetch_map(store_shard, partitions, ahead=2 * thread_count - 2, threads=thread_count))


STAGE = Stage(
    "encode",
    version=1,
    run=compute_partitions,
    runner="data",
    input_file=("data", "frames.parquet"),
    gpu_partitions_per_item=96,
    startup_seconds=10.0,
)
