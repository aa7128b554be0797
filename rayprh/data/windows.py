"""Training windows, sliced on demand from shards that store each frame once.

Shapes: B windows, F = history + 1 frames, P tokens, C feature dimension, a action dimension,
p proprio dimension.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayprh.config.environment import WindowSpec
from rayprh.prefetch import prefetch_map

_GPU_COLLATE_THREADS = 3


class Shard(NamedTuple):
    """The concatenated episodes of one shard."""

    features: np.ndarray  # (frames, P, C) float16, often memory-mapped.
    actions: np.ndarray  # (steps, a)
    proprio: np.ndarray  # (steps, p)
    lengths: np.ndarray  # (episodes,) in steps.
    release: Callable[[], None] = lambda: None  # Unmaps the pages of `features`, which stay readable.


class Batch(NamedTuple):
    """Windows before normalization."""

    visual: Tensor  # (B, F, P, C)
    proprio: Tensor  # (B, F, p)
    actions: Tensor  # (B, F, frameskip x a)

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`. The copy is asynchronous from pinned memory."""
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True)
class Windowing:
    """The positions of windows in episodes.

    Attributes:
        history: A window has `history` + 1 frames.
        frameskip: Steps between consecutive frames of a window.
        frame_stride: Steps between stored frames. It divides `frameskip`.
        window_stride: Only every n-th window of an episode is used, starting with the first.
    """

    history: int
    frameskip: int
    frame_stride: int = 1
    window_stride: int = 1

    def count_frames(self, lengths: Sequence[int] | np.ndarray) -> int:
        """Return the number of stored frames in episodes of `lengths` steps."""
        return int(sum(-(-length // self.frame_stride) for length in lengths))

    def compute_starts(self, lengths: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return (windows, 3): each window's episode, first step and first stored frame within its shard."""
        spec = WindowSpec(history=self.history, frameskip=self.frameskip)
        rows, first_step, first_frame = [np.empty((0, 3), int)], 0, 0
        for episode, length in enumerate(lengths):
            frames = np.arange(0, spec.count_windows(length, self.frame_stride), self.window_stride)
            steps = first_step + frames * self.frame_stride
            rows.append(np.stack([np.full_like(frames, episode), steps, first_frame + frames], axis=1))
            first_step += length
            first_frame += self.count_frames([length])
        return np.concatenate(rows)

    def slice_features[A: (np.ndarray, Tensor)](self, features: A, frame: int) -> A:
        """Return a view (F, P, C) of the window whose first stored frame is `frame`."""
        skip = self.frameskip // self.frame_stride
        return features[frame : frame + self.history * skip + 1 : skip]

    def gather_proprio(self, proprio: np.ndarray, steps: int | np.ndarray) -> np.ndarray:
        """Return the proprio (..., F, p) of the windows that start at `steps` (...)."""
        return proprio[np.add.outer(steps, self.frameskip * np.arange(self.history + 1))]

    def gather_actions(self, actions: np.ndarray, steps: int | np.ndarray) -> np.ndarray:
        """Return the actions (..., F, frameskip x a) of the windows that start at `steps` (...)."""
        gathered = actions[np.add.outer(steps, np.arange((self.history + 1) * self.frameskip))]
        return gathered.reshape(*np.shape(steps), self.history + 1, self.frameskip * actions.shape[1])

    def slice_window(self, shard: Shard, step: int, frame: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the features, proprio and actions of the window that starts at `step` and `frame`."""
        return (
            self.slice_features(shard.features, frame),
            self.gather_proprio(shard.proprio, step),
            self.gather_actions(shard.actions, step),
        )


def _stack_arrays(arrays: Sequence[np.ndarray], pin: bool) -> Tensor:
    dtype = getattr(torch, arrays[0].dtype.name)
    tensor = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=pin)
    np.stack(arrays, out=tensor.numpy())
    return tensor


def _concatenate_arrays(arrays: Sequence[np.ndarray], pin: bool) -> Tensor:
    tensor = torch.from_numpy(np.concatenate(arrays))
    return tensor.pin_memory() if pin else tensor


def collate(windows: Sequence[Sequence[np.ndarray]], pin: bool = False) -> Batch:
    """Stack results of `Windowing.slice_window` into a batch, in pinned memory if `pin`."""
    return Batch(*(_stack_arrays(column, pin) for column in zip(*windows, strict=True)))


class DeviceFeatures(NamedTuple):
    """The features of all shards of a `WindowLoader` in one tensor, normally in GPU memory."""

    features: Tensor  # (frames, P, C) float16
    first_rows: Mapping[str, int]  # By shard name.


class _ShuffleGroup(NamedTuple):
    """Shards whose windows are shuffled together. The last four arrays have one row per window."""

    names: list[str]
    shards: list[Shard]
    actions: np.ndarray  # Of all shards, concatenated.
    proprio: np.ndarray
    shard_indices: np.ndarray
    frames: np.ndarray  # Within the window's shard.
    steps: np.ndarray  # Rows of `proprio`.
    action_steps: np.ndarray  # Rows of `actions`. They differ from `steps` if actions are shuffled.


type _BatchIndices = list[tuple[_ShuffleGroup, np.ndarray]]  # A batch can span several groups.


@dataclass(frozen=True)
class WindowLoader:
    """Shuffled batches of windows. It contains the current shuffle group of shards, and loads the next.

    The order depends only on the seed and the episode lengths.

    Attributes:
        load: Returns the shards with the given names. It is called in a background thread.
        episode_lengths: The lengths in steps of the episodes of each shard.
        windowing: The positions of the windows.
        batch_size: Windows in one batch, summed over all ranks.
        shuffle_frames: The approximate number of frames in a shuffle group.
        shuffle_actions: Assign each window the actions of a random window in its group.
        pin: Return batches in pinned memory.
        device_features: If given, batches read their features from it, and `load` must populate it.
    """

    load: Callable[[list[str]], list[Shard]]
    episode_lengths: Mapping[str, Sequence[int]]
    windowing: Windowing
    batch_size: int
    shuffle_frames: int
    shuffle_actions: bool = False
    pin: bool = False
    device_features: DeviceFeatures | None = None

    def _count_windows(self, names: Sequence[str]) -> int:
        return sum(len(self.windowing.compute_starts(self.episode_lengths[name])) for name in names)

    @property
    def batch_count(self) -> int:
        """The number of batches in one epoch. The last can be smaller than `batch_size`."""
        return -(-self._count_windows(list(self.episode_lengths)) // self.batch_size)

    def _sample_groups(self, rng: np.random.Generator) -> list[list[str]]:
        """Partition the shards at random into groups of nearly equal size."""
        frame_count = sum(map(self.windowing.count_frames, self.episode_lengths.values()))
        group_count = min(len(self.episode_lengths), -(-frame_count // self.shuffle_frames))
        names = rng.permutation(list(self.episode_lengths))
        return [group.tolist() for group in np.array_split(names, group_count)]

    def _sample_orders(self, rng: np.random.Generator, window_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the order of a group's windows, and the order of their actions."""
        order = rng.permutation(window_count)
        return order, rng.permutation(window_count) if self.shuffle_actions else order

    def _shuffle_group(
        self, names: list[str], shards: list[Shard], rng: np.random.Generator
    ) -> _ShuffleGroup:
        starts = [self.windowing.compute_starts(shard.lengths) for shard in shards]
        shard_indices = np.repeat(np.arange(len(shards)), [len(rows) for rows in starts])
        _, steps, frames = np.concatenate(starts).T
        steps = steps + np.cumsum([0, *(len(shard.actions) for shard in shards)])[shard_indices]
        order, action_order = self._sample_orders(rng, len(steps))
        return _ShuffleGroup(
            names,
            shards,
            actions=np.concatenate([shard.actions for shard in shards]),
            proprio=np.concatenate([shard.proprio for shard in shards]),
            shard_indices=shard_indices[order],
            frames=frames[order],
            steps=steps[order],
            action_steps=steps[action_order],
        )

    def _iterate_batch_indices(self, seed: int, first_batch: int) -> Iterator[_BatchIndices]:
        rng = np.random.default_rng(seed)
        groups, first_window = self._sample_groups(rng), first_batch * self.batch_size
        while first_window and groups and (count := self._count_windows(groups[0])) <= first_window:
            self._sample_orders(rng, count)  # Advances the generator as if the group had been used.
            groups, first_window = groups[1:], first_window - count
        batch: _BatchIndices = []
        missing_count = self.batch_size
        for names, shards in zip(groups, prefetch_map(self.load, groups, ahead=1), strict=True):
            group = self._shuffle_group(names, shards, rng)
            indices, first_window = np.arange(first_window, len(group.steps)), 0
            while len(indices):
                selected, indices = indices[:missing_count], indices[missing_count:]
                batch.append((group, selected))
                missing_count -= len(selected)
                if not missing_count:
                    yield batch
                    batch, missing_count = [], self.batch_size
        if batch:
            yield batch

    def _gather_device_features(self, batch: _BatchIndices, source: DeviceFeatures) -> Tensor:
        skip = self.windowing.frameskip // self.windowing.frame_stride
        rows = []
        for group, indices in batch:
            first_rows = np.array([source.first_rows[name] for name in group.names])
            first_frames = first_rows[group.shard_indices[indices]] + group.frames[indices]
            rows.append(np.add.outer(first_frames, skip * np.arange(self.windowing.history + 1)))
        return source.features[
            _concatenate_arrays(rows, self.pin).to(source.features.device, non_blocking=True)
        ]

    def _gather_features(self, batch: _BatchIndices) -> Tensor:
        if self.device_features is not None:
            return self._gather_device_features(batch, self.device_features)
        windows = [
            (group.shards[shard_index], frame)
            for group, indices in batch
            for shard_index, frame in zip(group.shard_indices[indices], group.frames[indices], strict=True)
        ]
        views = [self.windowing.slice_features(shard.features, frame) for shard, frame in windows]
        features = _stack_arrays(views, self.pin)
        if not self.pin:  # For a GPU, mapping the pages again for each batch would be too slow.
            for release in {shard.release for shard, _ in windows}:
                release()
        return features

    def _gather_batch(self, batch: _BatchIndices, rank: int, world_size: int) -> tuple[Batch, float]:
        local_batch, global_count = [], 0
        for group, indices in batch:
            local_batch.append((group, indices[(rank - global_count) % world_size :: world_size]))
            global_count += len(indices)
        local_count = sum(len(indices) for _, indices in local_batch)
        if not local_count:  # Every DDP rank must join the all-reduce, so it runs a duplicate with weight 0.
            local_batch = [(batch[0][0], batch[0][1][:1])]
        proprio = [self.windowing.gather_proprio(group.proprio, group.steps[i]) for group, i in local_batch]
        actions = [
            self.windowing.gather_actions(group.actions, group.action_steps[i]) for group, i in local_batch
        ]
        tensors = (_concatenate_arrays(arrays, self.pin) for arrays in (proprio, actions))
        return Batch(self._gather_features(local_batch), *tensors), local_count / global_count

    def iterate_batches(
        self, seed: int, rank: int = 0, world_size: int = 1, first_batch: int = 0
    ) -> Iterator[tuple[Batch, float]]:
        """Yield this rank's windows of each batch of one epoch, and their fraction of the batch.

        Args:
            seed: Determines the order.
            rank: The index of this DDP worker.
            world_size: The number of DDP workers.
            first_batch: The number of batches to skip. Shuffle groups that end before it are not loaded.
        """
        thread_count = _GPU_COLLATE_THREADS if self.pin and self.device_features is None else 1
        return prefetch_map(
            lambda batch: self._gather_batch(batch, rank, world_size),
            self._iterate_batch_indices(seed, first_batch),
            ahead=4 * thread_count,
            threads=thread_count,
        )
