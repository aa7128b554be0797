"""The decode stage: images of a model's open-loop rollouts, with the ground-truth frames."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rayprh.config.base import Spec
from rayprh.config.environment import WindowSpec
from rayprh.stages.context import StageContext
from rayprh.stages.decoder import load_decoder, read_resized_frames
from rayprh.stages.job import Job, Stage
from rayprh.store.parquet import serialize_table

if TYPE_CHECKING:
    from rayprh.stages.features import FeatureLoader


class DecodeJobSpec(Spec):
    """Rollouts of `windows.history` steps from the start of the first `examples` held-out episodes."""

    windows: WindowSpec
    examples: int


def _iterate_examples(loader: FeatureLoader, image_size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the images, features, proprio and actions of each held-out episode's first window."""
    for name in loader.dataset.list_shards("val"):
        shard, images = loader.load_shard(name), read_resized_frames(loader.dataset, name, image_size)
        starts = loader.windowing.compute_starts(shard.lengths)
        for _, step, frame in starts[np.unique(starts[:, 0], return_index=True)[1]]:
            window_images = loader.windowing.slice_window(shard._replace(features=images), step, frame)[0]
            yield window_images, *loader.windowing.slice_window(shard, step, frame)


def compute_partitions(job: Job[DecodeJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store one row per image for each of `partitions`, which are checkpoints of the input model."""
    import torch

    from rayprh.data.episodes import compress_frame
    from rayprh.models.acceleration import accelerate
    from rayprh.stages.features import FeatureLoader

    loader = FeatureLoader(job.inputs["features"], job.spec.windows, context)
    decoder, image_size = load_decoder(job.inputs["decoder"], context), job.inputs["decoder"].spec.image_size
    examples = list(itertools.islice(_iterate_examples(loader, image_size), job.spec.examples))
    for partition in partitions:
        model = accelerate(context.load_model(job.inputs["model"], partition), enabled=False)
        rows = []
        for example_index, (real_images, *window) in enumerate(examples):
            visual, proprio, actions = (torch.tensor(array, device=model.device).float() for array in window)
            with torch.no_grad():
                predicted = model.rollout_raw(visual[0], proprio[0], actions[None, :-1])[0][0]
            images_by_kind = {
                "real": real_images,
                "reconstructed": decoder.decode_features(visual).cpu().numpy(),
                "predicted": decoder.decode_features(torch.cat([visual[:1], predicted])).cpu().numpy(),
            }
            rows += [
                {"example": example_index, "step": step, "kind": kind, "png": compress_frame(image)}
                for kind, images in images_by_kind.items()
                for step, image in enumerate(images)
            ]
        context.get_artifact(job).write(
            partition, {"rows.parquet": serialize_table(pa.Table.from_pylist(rows))}
        )


STAGE = Stage("decode", version=1, run=compute_partitions, startup_seconds=1.0)
