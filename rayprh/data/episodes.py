"""Stored datasets: shards of whole episodes, named train-NNNNN and val-NNNNN.

An episode of L steps has L rows of action, proprio and state; action t transitions from row t to row t + 1.
Its frames are those of steps 0, stride, 2 x stride, ..., each stored as a PNG.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow as pa

from rayprh.prefetch import prefetch_map
from rayprh.store.artifact import Artifact
from rayprh.store.parquet import from_parquet, read_table, serialize_table, to_parquet

STEPS_FILE, FRAMES_FILE = "steps.parquet", "frames.parquet"


class Episode(NamedTuple):
    """One episode as it is stored."""

    frames: Sequence[bytes]  # From `compress_frame`.
    actions: np.ndarray  # (L, action_dim)
    proprio: np.ndarray  # (L, proprio_dim)
    states: np.ndarray | None  # (L, state_dim)


def compress_frame(frame: np.ndarray) -> bytes:
    """Return the PNG of `frame`, uint8 (height, width, 3) RGB."""
    return cv2.imencode(".png", cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))[1].tobytes()


def _decompress_frame(png: bytes) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR_RGB))


def _compute_moments(values: np.ndarray) -> dict[str, list[float]]:
    return {"mean": values.mean(0, dtype=float).tolist(), "variance": values.var(0, dtype=float).tolist()}


def write_shard(
    artifact: Artifact,
    shard: str,
    first_episode: int,
    episodes: Sequence[Episode],
    stride: int,
    **extra_info: Any,
) -> None:
    """Store `episodes`, numbered from `first_episode`, as the partition `shard` of `artifact`.

    `stride` is the number of steps between their frames, and `extra_info` is added to the shard's summary.
    """
    lengths = [len(episode.actions) for episode in episodes]
    steps: dict[str, np.ndarray] = {
        "episode": np.repeat(first_episode + np.arange(len(episodes)), lengths),
        "action": np.concatenate([episode.actions for episode in episodes], dtype=np.float32),
        "proprio": np.concatenate([episode.proprio for episode in episodes], dtype=np.float32),
    }
    if states := [episode.states for episode in episodes if episode.states is not None]:
        steps["state"] = np.concatenate(states, dtype=np.float64)
    frames = pa.array([frame for episode in episodes for frame in episode.frames], pa.large_binary())
    info = {
        "first_episode": first_episode,
        "lengths": lengths,
        "frames": len(frames),
        "frame_stride": stride,
        "has_state": bool(states),
        "action": _compute_moments(steps["action"]),
        "proprio": _compute_moments(steps["proprio"]),
    }
    files = {STEPS_FILE: to_parquet(steps), FRAMES_FILE: serialize_table(pa.table({"png": frames}))}
    artifact.write(shard, files, info | extra_info)


class Dataset:
    """A reader of the partitions `shards` of `artifact`. Reading a corrupt shard raises `RayprhError`."""

    def __init__(self, artifact: Artifact, shards: Sequence[str]) -> None:
        self.artifact, self.shards = artifact, list(shards)

    @cached_property
    def infos(self) -> dict[str, dict[str, Any]]:
        """The summary of each shard."""
        return self.artifact.read_infos(self.shards)

    @property
    def frame_stride(self) -> int:
        """The number of steps between stored frames."""
        return self.infos[self.shards[0]]["frame_stride"]

    def list_shards(self, split: str) -> list[str]:
        """Return the shards of `split`, "train" or "val"."""
        return [shard for shard in self.shards if shard.startswith(split)]

    def read_steps(self, shard: str) -> dict[str, np.ndarray]:
        """Return the columns episode, action, proprio and, if stored, state, with one row per step."""
        return from_parquet(self.artifact.read(shard, STEPS_FILE))

    def read_compressed_frames(self, shard: str) -> pa.ChunkedArray:
        """Return the PNG of each frame, in the order of `iterate_frames`."""
        return read_table(self.artifact.read(shard, FRAMES_FILE))["png"]

    def read_frame_shape(self, shard: str) -> tuple[int, int]:
        """Return the (height, width) in the header of the shard's first PNG."""
        width, height = struct.unpack(">II", self.read_compressed_frames(shard)[0].as_py()[16:24])
        return height, width

    def read_episodes(self, shard: str, with_frames: bool = True) -> list[Episode]:
        """Return the shard's episodes, with empty `frames` unless `with_frames`."""
        info, steps = self.artifact.read_metadata(shard).info, self.read_steps(shard)
        pngs = self.read_compressed_frames(shard).to_pylist() if with_frames else []
        episodes, first_step, first_frame = [], 0, 0
        for length in info["lengths"]:
            rows, frame_count = slice(first_step, first_step + length), -(-length // info["frame_stride"])
            states = steps["state"][rows] if info["has_state"] else None
            frames = pngs[first_frame : first_frame + frame_count]
            episodes.append(Episode(frames, steps["action"][rows], steps["proprio"][rows], states))
            first_step, first_frame = first_step + length, first_frame + frame_count
        return episodes

    def iterate_frames(self, shard: str, batch_size: int) -> Iterator[np.ndarray]:
        """Yield uint8 (at most `batch_size`, height, width, 3) in order, decoded in a background thread."""
        pngs = self.read_compressed_frames(shard)

        def decode_batch(start: int) -> np.ndarray:
            return np.stack([_decompress_frame(png) for png in pngs[start : start + batch_size].to_pylist()])

        return prefetch_map(decode_batch, range(0, len(pngs), batch_size), 2)

    def compute_statistics(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and sample standard deviation of "action" or "proprio" over the training split.

        A constant dimension gets a standard deviation of 1.
        """
        infos = [self.infos[shard] for shard in self.list_shards("train")]
        counts = np.array([sum(info["lengths"]) for info in infos])
        means, variances = (np.array([info[column][kind] for info in infos]) for kind in ("mean", "variance"))
        mean = np.average(means, axis=0, weights=counts)
        std = np.sqrt(counts @ (variances + (means - mean) ** 2) / max(1, counts.sum() - 1))
        return mean, np.where(std > 1e-7 * np.abs(mean), std, 1.0)
