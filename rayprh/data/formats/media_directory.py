"""A directory of videos or images, with actions and other vectors in NPY, NPZ or CSV files.

Each video, image directory and NPY file is one array, named by its path without the episode's name.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rayprh.data.formats.archives import NpyArray, open_archive
from rayprh.data.formats.array_groups import ArrayGroup, LazyArrays, build_source_dataset
from rayprh.data.formats.array_keys import ROLE_NAMES, ArrayKeys
from rayprh.data.formats.base import (
    SPLIT_NAMES,
    ReadOptions,
    SourceDataset,
    compute_natural_sort_key,
    get_default_name,
    list_directory,
    translate_read_errors,
)
from rayprh.data.formats.csv_table import read_csv_columns
from rayprh.data.formats.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, ImageArray, VideoArray
from rayprh.errors import InputError

DESCRIPTION = "a directory of videos or images with actions in NPY or CSV files"
_TABLE_SUFFIXES = (".npy", ".npz", ".csv", ".tsv")
_MAX_DEPTH = 3
_ALL_ROLE_NAMES = {name for names in ROLE_NAMES.values() for name in names}
_VECTOR_NAME = "|".join(name for role in ("actions", "proprio", "states") for name in ROLE_NAMES[role])
_ROLE_AFFIX = re.compile(rf"^({_VECTOR_NAME})[-_. ]+|[-_. ]+({_VECTOR_NAME})$", re.IGNORECASE)
_COMPONENT_COLUMN = re.compile(rf"({_VECTOR_NAME})([-_.\[ ].*|\d+)?", re.IGNORECASE)  # action_0, state.x
_METADATA_COLUMN = re.compile(
    r"unnamed: \d+|i|t|id|idx|index|rewards?|success|(frame|step|time|timestep|timestamp)s?([-_ ]\W?\w+\W?)?",
    re.IGNORECASE,
)

type _Files = dict[str, Path]  # By array name.


class _CsvArray:
    """Several CSV columns as one array, with a `description` that lists them for the user."""

    def __init__(self, path: Path, columns: dict[str, np.ndarray]) -> None:
        self._values = np.stack(list(columns.values()), axis=1)
        self.shape, self.dtype = self._values.shape, self._values.dtype
        self.description = f"{path.name} ({', '.join(columns)})"

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._values[index]


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def _list_images(directory: Path) -> list[Path]:
    return [path for path in list_directory(directory) if path.suffix.lower() in IMAGE_SUFFIXES]


def _find_files(directory: Path, depth: int = _MAX_DEPTH, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Yield each video, table and image directory, with its relative path without the suffix."""
    if len(_list_images(directory)) > 1:  # A single image is a thumbnail.
        yield prefix.rstrip("/"), directory
    for path in list_directory(directory):
        if path.is_dir():
            yield from _find_files(path, depth - 1, f"{prefix}{path.name}/") if depth else ()
        elif _is_table(path) or path.suffix.lower() in VIDEO_SUFFIXES:
            yield prefix + path.stem, path


def _assign_array_names(files: list[tuple[str, Path]]) -> _Files:
    """Return one episode's files by array name. A table that is the only one contains the actions."""
    has_one_table = sum(_is_table(path) for _, path in files) == 1
    result: _Files = {}
    for name, path in files:
        if _is_table(path) and (
            not name or (has_one_table and name.rpartition("/")[2].lower() not in _ALL_ROLE_NAMES)
        ):
            name = "actions"
        name = name or ("images" if path.is_dir() else "video")
        if result.setdefault(name, path) != path:
            raise InputError(
                f"{result[name]} and {path} would both be the array {name!r}; remove one of them"
            )
    return result


def _remove_episode_name(name: str, episodes: set[str]) -> tuple[str, str] | None:
    """Return the longest of `episodes` that is a prefix or suffix of a `name` component, and the rest."""
    components, candidates = name.split("/"), []
    for index, text in enumerate(components):
        pairs = [(text, "")]
        for separator in re.finditer(r"[-_. ]+", text):
            before, after = text[: separator.start()], text[separator.end() :]
            pairs += [(before, after), (after, before)]
        for episode, rest in pairs:
            if episode in episodes:
                candidates.append(
                    (episode, "/".join(filter(None, [*components[:index], rest, *components[index + 1 :]])))
                )
    return max(candidates, key=lambda candidate: len(candidate[0]), default=None)


def _group_files(source: Path, files: list[tuple[str, Path]]) -> dict[str | None, list[tuple[str, Path]]]:
    """Return the files of each episode by its name, or under None if the episodes are concatenated."""
    groups: dict[str | None, list[tuple[str, Path]]] = defaultdict(list)
    for name, path in files:
        if (parent := path.relative_to(source).parts[:1]) and (source / parent[0]).is_dir():
            groups[parent[0]].append((name.partition("/")[2], path))
    if any(len({_is_table(path) for _, path in members}) == 2 for members in groups.values()):
        return groups  # One subdirectory per episode.
    stems = [path.stem for _, path in files if _is_table(path)]
    if len(stems) == 1 or any(stem.lower() in ROLE_NAMES["actions"] for stem in stems):
        return {None: files}
    groups, episodes = defaultdict(list), {_ROLE_AFFIX.sub("", stem, count=1) for stem in stems}
    for name, path in files:
        if match := _remove_episode_name(name, episodes):
            groups[match[0]].append((match[1], path))
        elif path != source:
            raise InputError(f"{path} has no actions; expected an NPY or CSV file with the episode's name")
    return groups


def _read_csv_arrays(name: str, path: Path) -> dict[str, Any]:
    """Return each column, the columns of each role such as action_0 and action_1, and the other columns."""
    columns, groups = read_csv_columns(path), defaultdict(list)
    for column in columns:
        if match := _COMPONENT_COLUMN.fullmatch(column):
            groups[f"{name}/{match[1].lower()}"].append(column)
        elif column.lower() not in _ALL_ROLE_NAMES and not _METADATA_COLUMN.fullmatch(column):
            groups[name].append(column)
    # In actions.csv, columns called action_* are the actions, and the other columns are ignored.
    role_names = next(
        (names for names in ROLE_NAMES.values() if name.rpartition("/")[2].lower() in names), ()
    )
    if any(f"{name}/{role_name}" in groups for role_name in role_names):
        groups.pop(name, None)
    arrays: dict[str, Any] = {
        f"{name}/{column.lower()}": values
        for column, values in columns.items()
        if column.lower() not in ROLE_NAMES["frames"]  # A frame number.
    }
    return arrays | {
        group: _CsvArray(path, {column: columns[column] for column in members})
        for group, members in groups.items()
    }


def _open_arrays(files: _Files, stack: contextlib.ExitStack) -> LazyArrays:
    def open_npy(path: Path) -> NpyArray:
        with translate_read_errors(path):
            return NpyArray(stack.enter_context(path.open("rb")))

    openers: dict[str, Callable[[], Any]] = {}
    for name, path in files.items():
        if path.is_dir():
            openers[name] = functools.partial(ImageArray.from_files, _list_images(path))
        elif path.suffix.lower() == ".npy":
            openers[name] = functools.partial(open_npy, path)
        elif not _is_table(path):
            openers[name] = functools.partial(VideoArray, path)
        elif path.suffix.lower() == ".npz":
            archive = stack.enter_context(open_archive(path, path))
            for member in archive:
                array_name = name if member == "arr_0" else f"{name}/{member}"
                openers[array_name] = functools.partial(archive.__getitem__, member)
        else:
            arrays = _read_csv_arrays(name, path)
            openers |= {column: functools.partial(arrays.__getitem__, column) for column in arrays}
    return LazyArrays(openers, lambda name: openers[name]())


def open_dataset(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Implement `DatasetFormat.open_dataset`."""
    if not source.is_dir() or any((source / name).is_dir() for name in SPLIT_NAMES):
        return None
    files = list(_find_files(source))
    if not any(not _is_table(path) or path.suffix.lower() == ".npy" for _, path in files):
        return None
    if not any(_is_table(path) for _, path in files):
        raise InputError(f"{source} has frames but no actions; add an NPY or CSV file for each episode")
    groups = _group_files(source, files)

    def iterate_groups() -> Iterator[ArrayGroup]:
        for episode in sorted(groups, key=compute_natural_sort_key):
            with contextlib.ExitStack() as stack:
                yield ArrayGroup(source, _open_arrays(_assign_array_names(groups[episode]), stack), episode)

    return build_source_dataset(get_default_name(source), iterate_groups, ArrayKeys(options.keys), options)
