"""The encode stage with DINOv2-S, from stored PNG frames to stored features, without Ray.

The weights are random, so that the case runs offline. The store is in the temporary directory (TMPDIR).
"""

import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import transformers

from benchmarks.harness import ON_GPU, Row, time_call
from rayprh.prefetch import prefetch_map
from rayprh.stages.context import StageContext
from rayprh.study import Study

EPISODE_COUNT = 960 if ON_GPU else 4
STEP_COUNT = 50 if ON_GPU else 14


def write_random_encoder(directory: Path) -> None:
    """Write a weights directory with DINOv2-S's architecture and normalization."""
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformers.logging.disable_progress_bar()
    transformers.Dinov2Model(config).save_pretrained(directory)
    normalization = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (directory / "preprocessor_config.json").write_text(json.dumps(normalization))


def measure_encoding(directory: Path) -> Iterator[Row]:
    """Collect Wall in `directory`, then time the encoder alone, the whole stage, and the disk alone."""
    write_random_encoder(directory / "encoder")
    overrides = [
        "worlds=wall",
        f"worlds.wall={{episodes: {EPISODE_COUNT}, steps: {STEP_COUNT}, held_out: 0.3}}",
    ]
    study = Study.open(
        "paper", [*overrides, f"encoders={directory / 'encoder'}", "align.k=2"], directory / "store"
    )
    job, context = study.models[0].features, StageContext(study.store)
    data_job = job.inputs["data"]
    with ProcessPoolExecutor(None if ON_GPU else 1, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(context.run, data_job, [shard]) for shard in data_job.partitions]:
            future.result()

    encoder, dataset = (
        context.load_encoder(job.spec.encoder, job.spec.precision),
        context.load_dataset(data_job),
    )
    frames = np.concatenate(list(dataset.iterate_frames(job.partitions[0], encoder.batch_size)))
    repeat_count = 20 if ON_GPU else 1
    frame_bytes = encoder(frames)[0].nbytes  # Also the warm-up.
    _, seconds = time_call(encoder, np.tile(frames, (repeat_count, 1, 1, 1)))
    yield {"case": "decoded frames to features", "frames_per_second": repeat_count * len(frames) / seconds}

    frame_count = sum(dataset.infos[shard]["frames"] for shard in job.partitions)
    _, seconds = time_call(context.run, job, job.partitions, wall=True)
    yield {
        "case": f"{frame_count} stored frames to stored features",
        "frames_per_second": frame_count / seconds,
    }

    data = np.random.default_rng(0).bytes(frame_bytes * len(frames))
    writes = prefetch_map(
        lambda index: study.store.filesystem.write(f"probe/{index}", data), range(48), 32, 16
    )
    _, seconds = time_call(list, writes, wall=True)
    yield {"case": "disk write throughput, same byte count", "frames_per_second": 48 * len(frames) / seconds}


def run() -> Iterator[Row]:
    """Run `measure_encoding` in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_encoding(Path(directory))
