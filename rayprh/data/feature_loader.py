"""Stored features: their file format, and loading them for training and measurement.

Shapes: P tokens, C feature dimension.
"""

import dataclasses
import functools
import io
import itertools
import mmap
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rayprh.config import TrainSpec
from rayprh.config.environment import WindowSpec
from rayprh.data.episodes import Dataset
from rayprh.data.windows import DeviceFeatures, Shard, Windowing, WindowLoader
from rayprh.errors import InputError
from rayprh.store import Artifact

FEATURES_FILE = "features.npy"
LOAD_THREADS = 16  # Concurrent shard loads. One S3 connection has a throughput of about 90 MB/s.
_STATISTICS_FRAME_COUNT = 4096
_MAX_NPY_HEADER_BYTES = 4096
_GPU_MEMORY_FRACTION = 0.5  # Of the free memory. The rest is for the model, and for other jobs on the GPU.
_ACTIVATION_BYTES_PER_TOKEN = 1 << 19  # Memory reserved for each token of a training batch.


def serialize_features(batches: Sequence[torch.Tensor]) -> memoryview:
    """Return the bytes of `FEATURES_FILE` for the concatenation of float16 `batches` (frames, P, C).

    Each batch is copied once, from its device directly into the returned buffer.
    """
    shape = (sum(map(len, batches)), *batches[0].shape[1:])
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f2", "fortran_order": False, "shape": shape}
    )
    byte_count = header.tell() + sum(batch.nbytes for batch in batches)
    buffer = torch.empty(byte_count, dtype=torch.uint8, pin_memory=batches[0].is_cuda)
    buffer.numpy()[: header.tell()] = np.frombuffer(header.getvalue(), np.uint8)
    destinations = buffer[header.tell() :].view(torch.float16).view(shape).split([len(b) for b in batches])
    for destination, batch in zip(destinations, batches, strict=True):
        destination.copy_(batch)
    return buffer.numpy().data


def _parse_features(data: bytes | mmap.mmap) -> np.ndarray:
    np.lib.format.read_magic(header := io.BytesIO(data[:_MAX_NPY_HEADER_BYTES]))
    shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(data, dtype, offset=header.tell()).reshape(shape)


class DeviceFeatureCache:
    """Caches the features of some shards on a device, so that each shard is read or encoded only once.

    Args:
        frame_counts: The number of frames of each shard.
        feature_shape: (P, C).
        device: Memory for all frames is allocated on it at once.
    """

    def __init__(
        self,
        frame_counts: Mapping[str, int],
        feature_shape: Sequence[int],
        device: torch.device,
    ) -> None:
        *first_rows, row_count = itertools.accumulate(frame_counts.values(), initial=0)
        features = torch.empty(row_count, *feature_shape, dtype=torch.float16, device=device)
        self.device_features = DeviceFeatures(features, dict(zip(frame_counts, first_rows, strict=True)))
        self._shards: dict[str, Shard] = {}

    def load_shards(self, load: Callable[[list[str]], list[Shard]], names: list[str]) -> list[Shard]:
        """Return the shards `names` without their features, which are copied to the device on first use.

        `load` reads the missing shards. Storing it would form a reference cycle that delays freeing memory.
        """
        features, first_rows = self.device_features
        missing_names = [name for name in names if name not in self._shards]
        for name, shard in zip(missing_names, load(missing_names), strict=True):
            staged = torch.empty(shard.features.shape, dtype=torch.float16, pin_memory=features.is_cuda)
            np.copyto(staged.numpy(), shard.features)
            features[first_rows[name] : first_rows[name] + len(staged)].copy_(staged, non_blocking=True)
            self._shards[name] = Shard(np.empty(0), shard.actions, shard.proprio, shard.lengths)
        return [self._shards[name] for name in names]


class ShardFeatureLoader:
    """The features of a dataset: memory-mapped for stored shards, and encoded on demand for the others.

    Under DDP, every rank must construct it, and call `create_loader` in the same order.

    Args:
        dataset: The episodes.
        artifact: The artifact that contains `FEATURES_FILE` for each of `stored_shards`.
        stored_shards: The names of the shards whose features are stored.
        encode_shard: Returns the float16 features (frames, P, C) of any other shard. It must be thread-safe.
        windows: The history and frameskip of a window.
        device: The device that consumes the batches.
    """

    def __init__(
        self,
        dataset: Dataset,
        artifact: Artifact,
        stored_shards: Collection[str],
        encode_shard: Callable[[str], np.ndarray],
        windows: WindowSpec,
        device: torch.device,
    ) -> None:
        self.dataset, self.device = dataset, device
        self.windowing = Windowing(windows.history, windows.frameskip, dataset.frame_stride)
        self._artifact, self._stored_shards, self._encode_shard = artifact, set(stored_shards), encode_shard
        self._device_caches: dict[str, DeviceFeatureCache | None] = {}
        # On a CPU with a local store, loader threads would only contend with training for cores.
        self._thread_count = LOAD_THREADS if device.type == "cuda" or not artifact.filesystem.is_local else 1
        self._world_size = dist.get_world_size() if dist.is_initialized() else 1
        # The loader's thread requires a process group separate from the one that reduces gradients.
        self._process_group: Any = dist.new_group(backend="gloo") if self._world_size > 1 else None

    def load_shard(self, name: str, features: np.ndarray | None = None) -> Shard:
        """Return the shard `name`. If it is not stored, use `features` or else encode it.

        Raises:
            ChecksumError: A stored file is missing or corrupt.
        """
        steps, lengths = self.dataset.read_steps(name), np.array(self.dataset.infos[name]["lengths"])
        columns = steps["action"], steps["proprio"], lengths
        if name not in self._stored_shards:
            return Shard(self._encode_shard(name) if features is None else features, *columns)
        data = self._artifact.map(name, FEATURES_FILE)

        def release_pages() -> None:
            if isinstance(data, mmap.mmap):
                data.madvise(mmap.MADV_DONTNEED)

        release_pages()  # Verifying the checksum maps every page.
        return Shard(_parse_features(data), *columns, release_pages)

    def _map_concurrently[R](self, function: Callable[[str], R], names: Sequence[str]) -> list[R]:
        with ThreadPoolExecutor(self._thread_count) as pool:
            return list(pool.map(function, names))

    def _encode_across_ranks(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        local_names = names[dist.get_rank() :: self._world_size]
        local_features = dict(
            zip(local_names, self._map_concurrently(self._encode_shard, local_names), strict=True)
        )
        gathered: list[dict[str, np.ndarray]] = [{}] * self._world_size
        dist.all_gather_object(gathered, local_features, self._process_group)
        return {name: features for by_name in gathered for name, features in by_name.items()}

    def load_shards(self, names: Sequence[str]) -> list[Shard]:
        """Load the shards `names` concurrently. DDP ranks divide the encoding of unstored shards."""
        unstored_names = [name for name in names if name not in self._stored_shards]
        encoded = self._encode_across_ranks(unstored_names) if self._world_size > 1 and unstored_names else {}
        return self._map_concurrently(lambda name: self.load_shard(name, encoded.get(name)), names)

    def _create_device_cache(self, split: str, batch_frame_count: int) -> DeviceFeatureCache | None:
        """Return a cache for all features of `split`, or None if they do not fit in GPU memory."""
        if self.device.type != "cuda":
            return None
        frame_counts = {name: self.dataset.infos[name]["frames"] for name in self.dataset.list_shards(split)}
        # Ranks that differ in having a cache would not call `_encode_across_ranks` with the same shards.
        if self._world_size > 1 and not self._stored_shards.issuperset(frame_counts):
            return None
        frame = self.load_shard(next(iter(frame_counts))).features[0]
        free_bytes = torch.cuda.mem_get_info(self.device)[0]
        free_bytes += torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        activation_bytes = batch_frame_count * len(frame) * _ACTIVATION_BYTES_PER_TOKEN
        available_bytes = min(_GPU_MEMORY_FRACTION * free_bytes, free_bytes - activation_bytes)
        if frame.nbytes * sum(frame_counts.values()) > available_bytes:
            return None
        try:
            return DeviceFeatureCache(frame_counts, frame.shape, self.device)
        except torch.OutOfMemoryError:  # Another process allocated the memory first.
            return None

    def create_loader(self, split: str, spec: TrainSpec) -> WindowLoader:
        """Return a loader of the windows of `split`, which is "train" or "val".

        `spec.rollout_steps`, `spec.window_stride` and `spec.shuffle_actions` apply to "train" only.

        Raises:
            InputError: No episode of `split` is as long as one window.
        """
        windowing = self.windowing
        if split == "train":
            history = windowing.history + spec.rollout_steps - 1
            windowing = dataclasses.replace(windowing, history=history, window_stride=spec.window_stride)
        lengths = {name: self.dataset.infos[name]["lengths"] for name in self.dataset.list_shards(split)}
        if not any(len(windowing.compute_starts(shard_lengths)) for shard_lengths in lengths.values()):
            raise InputError(
                f"no {split} episode is as long as one window: {windowing.history + 1} frames x "
                f"frameskip {windowing.frameskip} steps"
            )
        if split not in self._device_caches:
            self._device_caches[split] = self._create_device_cache(
                split, spec.batch_size * (windowing.history + 1)
            )
        cache = self._device_caches[split]
        return WindowLoader(
            functools.partial(cache.load_shards, self.load_shards) if cache else self.load_shards,
            lengths,
            windowing,
            spec.batch_size,
            spec.shuffle_frames,
            shuffle_actions=spec.shuffle_actions and split == "train",
            pin=self.device.type == "cuda",
            device_features=cache.device_features if cache else None,
        )

    def compute_statistics(self) -> tuple[np.ndarray, float]:
        """Return each token's mean (P, C) and one overall scale, from evenly spaced training shards."""
        names = self.dataset.list_shards("train")
        total_frames = sum(self.dataset.infos[name]["frames"] for name in names)
        count, sums, squares = 0, np.zeros(()), np.zeros(())
        for name in names[:: -(-total_frames // _STATISTICS_FRAME_COUNT)]:
            for frame in self.load_shard(name).features:
                values = frame.astype(float)
                count, sums, squares = count + 1, sums + values, squares + values**2
        mean = sums / count
        return mean, float(np.sqrt(max(0.0, (squares / count - mean**2).mean()))) or 1.0
