"""stable-worldmodel's directory formats: one NPZ file per column, and one subdirectory per camera.

A camera has the images ep_I_step_J.jpeg or the videos ep_I.mp4. The library's HDF5 and Lance formats are
read by `arrays` and `lance`.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rayprh.data.formats.archives import open_archive
from rayprh.data.formats.array_groups import ArrayGroup, LazyArrays, build_source_dataset
from rayprh.data.formats.array_keys import ArrayKeys
from rayprh.data.formats.base import (
    ReadOptions,
    RowRange,
    SourceDataset,
    convert_to_integers,
    get_default_name,
    list_directory,
)
from rayprh.data.formats.media import ImageArray, VideoArray
from rayprh.errors import InputError

DESCRIPTION = "a stable-worldmodel directory"
_INDEX_COLUMNS = ("ep_len", "ep_offset")


def _open_camera(directory: Path, episode: int, length: int) -> Any:
    if (video := directory / f"ep_{episode}.mp4").exists():
        return VideoArray(video)
    suffix = ".jpg" if (directory / f"ep_{episode}_step_0.jpg").exists() else ".jpeg"
    return ImageArray.from_files([directory / f"ep_{episode}_step_{step}{suffix}" for step in range(length)])


def _iterate_groups(source: Path) -> Iterator[ArrayGroup]:
    entries = {
        path.name.removesuffix(".npz"): path
        for path in list_directory(source)
        if path.is_dir() or path.suffix == ".npz"
    }
    with contextlib.ExitStack() as stack:

        @functools.cache
        def open_column(name: str) -> Any:
            return stack.enter_context(open_archive(entries[name], entries[name]))["arr_0"]

        def read_rows(name: str, start: int, length: int) -> np.ndarray:
            if start + length > (array := open_column(name)).shape[0]:
                raise InputError(
                    f"{entries[name]} has {array.shape[0]} rows; expected {start + length} or more"
                )
            return np.concatenate(list(RowRange(str(entries[name]), array, length, start).read_blocks()))

        def open_array(episode: int, start: int, length: int, name: str) -> Any:
            if entries[name].is_dir():
                return _open_camera(entries[name], episode, length)
            return read_rows(name, start, length)

        lengths, offsets = (
            convert_to_integers(
                read_rows(name, 0, open_column("ep_len").shape[0]), str(entries[name])
            ).tolist()
            for name in _INDEX_COLUMNS
        )
        names = [name for name in entries if name not in _INDEX_COLUMNS]
        for episode, (start, length) in enumerate(zip(offsets, lengths, strict=True)):
            arrays = LazyArrays(names, functools.partial(open_array, episode, start, length))
            yield ArrayGroup(source, arrays, f"ep_{episode}")


def open_dataset(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Implement `DatasetFormat.open_dataset`."""
    if not all((source / f"{name}.npz").is_file() for name in _INDEX_COLUMNS):
        return None
    keys = ArrayKeys(options.keys)
    return build_source_dataset(get_default_name(source), lambda: _iterate_groups(source), keys, options)
