"""The four layouts in which DINO-WM publishes its datasets.

Shapes: N episodes, T padded length. Rows past an episode's length are padding, and are not read.
"""

import dataclasses
import itertools
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rayprh.data.formats.base import (
    FrameSource,
    RawEpisode,
    ReadOptions,
    RowRange,
    SourceDataset,
    Split,
    convert_to_integers,
    require_finite,
    translate_read_errors,
)
from rayprh.data.formats.media import VideoArray
from rayprh.errors import InputError

DESCRIPTION = "one of DINO-WM's directories wall_single, point_maze, pusht_noise or deformable/NAME"
_PUSHT_PIXELS_PER_ACTION = 100


def _load_tensor(path: Path, origin: object = None) -> np.ndarray:
    """Return the tensor in `path`, memory-mapped unless the file is in torch's legacy format."""
    import torch

    with translate_read_errors(origin or path):
        try:
            tensor = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:  # torch's message recommends unrestricted loading.
            tensor = None
        if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
            raise InputError(f"{origin or path} does not hold a single tensor")
        return tensor.detach().numpy()


def _load_list(path: Path) -> list:
    from rayprh.data.unpickling import load_values

    with translate_read_errors(path):
        return list(load_values(path) if path.suffix == ".pkl" else _load_tensor(path))


class _PaddedTensor:
    """A file with a tensor of shape (N, T, ...), checked against `dim` and `episode_count` if given."""

    def __init__(self, path: Path, dim: int | None = None, episode_count: int | None = None) -> None:
        self._path, self._array = path, _load_tensor(path)
        shape = self._array.shape
        if len(shape) < 3 or episode_count not in (None, shape[0]) or (dim and shape[2:] != (dim,)):
            raise InputError(
                f"{path} has shape {shape}, not ({episode_count or 'episodes'}, steps, {dim or '...'})"
            )
        self.episode_count, self.padded_length = shape[:2]

    def read_vectors(self, episode: int, length: int) -> np.ndarray:
        origin = f"{self._path}, episode {episode}"
        if length > self.padded_length:
            raise InputError(f"{origin} has {self.padded_length} rows for a length of {length}")
        return require_finite(RowRange(origin, self._array, length, prefix=(episode,)).read_vectors(), origin)


def _open_frames(path: Path, episode: int, length: int, padded_length: int) -> FrameSource:
    origin = f"{path}, episode {episode}"
    if not path.is_file():
        raise InputError(f"{origin} is missing")

    def read_blocks() -> Iterator[np.ndarray]:
        frames = VideoArray(path) if path.suffix == ".mp4" else _load_tensor(path, origin)
        if not length <= frames.shape[0] <= padded_length + 1:
            raise InputError(f"{origin} has {frames.shape[0]} frames for a length of {length}")
        yield from RowRange(origin, frames, length).read_blocks()

    return FrameSource(origin, read_blocks)


def _read_lengths(path: Path) -> list[int]:
    return convert_to_integers(_load_list(path), str(path)).tolist()


def _iterate_navigation_episodes(
    directory: Path, state_dim: int, lengths: list[int] | None
) -> Iterator[RawEpisode]:
    """Yield the episodes of Wall or PointMaze, whose proprio is the whole state."""
    actions = _PaddedTensor(directory / "actions.pth", 2, len(lengths) if lengths else None)
    states = _PaddedTensor(directory / "states.pth", state_dim, actions.episode_count)
    for episode, length in enumerate(lengths or [actions.padded_length] * actions.episode_count):
        path = directory / "obses" / f"episode_{episode:03d}.pth"
        frames = _open_frames(path, episode, length, actions.padded_length)
        rows = states.read_vectors(episode, length)
        yield RawEpisode(
            f"{directory}, episode {episode}", frames, actions.read_vectors(episode, length), rows, rows
        )


def _check_wall_layout(directory: Path) -> str | None:
    """Return how the data's wall or door position differs from the simulator's, or None."""
    from rayprh.envs.wall import DOOR_CENTER, WALL_CENTER

    for name, expected in (("wall", WALL_CENTER), ("door", DOOR_CENTER)):
        actual = _load_tensor(directory / f"{name}_locations.pth")
        if len(mismatches := actual[actual != expected]):
            return f"the data has the {name} at {mismatches[0]:g}, and the simulator at {expected}"
    return None


def _iterate_pusht_episodes(directory: Path, split: Split) -> Iterator[RawEpisode]:
    lengths = _read_lengths(directory / "seq_lengths.pkl")
    if (path := directory / "shapes.pkl").exists():
        for episode, shape in enumerate(_load_list(path)):
            if str(shape) != "T":
                raise InputError(
                    f"{path}, episode {episode} has the block {str(shape)!r}; only 'T' is supported"
                )
    tensors = [
        _PaddedTensor(directory / f"{name}.pth", dim, len(lengths))
        for name, dim in (("rel_actions", 2), ("states", 5), ("velocities", 2))
    ]
    for episode, length in enumerate(lengths):
        actions, poses, velocities = (tensor.read_vectors(episode, length) for tensor in tensors)
        path = directory / "obses" / f"episode_{episode:03d}.mp4"
        yield RawEpisode(
            f"{directory}, episode {episode}",
            _open_frames(path, episode, length, tensors[0].padded_length),
            actions / _PUSHT_PIXELS_PER_ACTION,
            np.hstack([poses[:, :2], velocities]),
            np.hstack([poses, velocities]),
            split,
        )


def _iterate_deformable_episodes(directory: Path) -> Iterator[RawEpisode]:
    states = _PaddedTensor(directory / "states.pth")  # Determines the length, and is not imported.
    actions = _PaddedTensor(directory / "actions.pth", 4, states.episode_count)
    length = states.padded_length
    for episode in range(states.episode_count):
        frames = _open_frames(directory / f"{episode:06d}" / "obses.pth", episode, length, length)
        yield RawEpisode(
            f"{directory}, episode {episode}", frames, actions.read_vectors(episode, length), None, None
        )


def _open_layout(directory: Path) -> SourceDataset | None:
    """Return a dataset whose only note is the layout's name. The files determine the layout."""
    name = directory.resolve().name
    if (directory / "train" / "rel_actions.pth").exists():
        splits: tuple[Split, ...] = ("train", "val")
        return SourceDataset(
            name,
            lambda: itertools.chain.from_iterable(_iterate_pusht_episodes(directory / s, s) for s in splits),
            ["pusht_noise"],
            "pusht",
            is_split_fixed=True,  # Replays of one demonstration must belong to one split.
        )
    if (directory / "door_locations.pth").exists():
        reason = _check_wall_layout(directory)
        return SourceDataset(
            name, lambda: _iterate_navigation_episodes(directory, 2, None), ["wall_single"], "wall", reason
        )
    if (directory / "seq_lengths.pth").exists():
        lengths = _read_lengths(directory / "seq_lengths.pth")
        return SourceDataset(
            name, lambda: _iterate_navigation_episodes(directory, 4, lengths), ["point_maze"], "pointmaze"
        )
    if (directory / "000000" / "obses.pth").exists():
        env = next((env for env in ("rope", "granular") if env in name.lower()), None)
        return SourceDataset(
            # A sweep would resolve an environment named "rope" to the built-in simulator.
            f"deformable_{name}" if name.lower() == env else name,
            lambda: _iterate_deformable_episodes(directory),
            ["deformable"],
            env,
            "DINO-WM's states are FleX particles in 3-D, which cannot be restored here",
        )
    return None


def open_dataset(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Implement `DatasetFormat.open_dataset`."""
    if (dataset := _open_layout(source)) is None:
        return None
    if options.keys or options.action_offset:
        option = "--key" if options.keys else "--action-offset"
        raise InputError(f"{option} does not apply to {source}, which is in one of DINO-WM's layouts")
    return dataclasses.replace(dataset, notes=[f"Read DINO-WM's {dataset.notes[0]} layout."])
