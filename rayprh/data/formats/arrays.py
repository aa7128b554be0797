"""Episodes in HDF5, NPZ or Zarr containers: robomimic, OGBench, D4RL, Diffusion Policy and others."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rayprh.data.formats.archives import is_archive, is_zipped_zarr, open_archive
from rayprh.data.formats.array_groups import ArrayGroup, LazyArrays, build_source_dataset
from rayprh.data.formats.array_keys import ArrayKeys
from rayprh.data.formats.base import (
    SPLIT_NAMES,
    ReadOptions,
    SourceDataset,
    Split,
    compute_natural_sort_key,
    get_default_name,
    list_directory,
)
from rayprh.errors import InputError

DESCRIPTION = "an HDF5, NPZ or Zarr container, or a directory of them"


def _group_paths(paths: list[str], keys: ArrayKeys) -> dict[str, list[str]]:
    """Return the relative paths under each episode's prefix. Without such groups, the prefix is empty."""
    prefixes = {path[: -len(suffix)] for path in paths if (suffix := keys.match_suffix("actions", path))}
    if len(prefixes) < 2 or "" in prefixes:
        return {"": paths}
    # A group that is numbered like the others is an episode, so that missing actions are reported.
    patterns, groups = {re.sub(r"\d+", "0", prefix) for prefix in prefixes}, defaultdict(list)
    for path in paths:
        parents = itertools.accumulate(f"{component}/" for component in path.split("/")[:-1])
        if prefix := next((parent for parent in parents if re.sub(r"\d+", "0", parent) in patterns), None):
            groups[prefix].append(path.removeprefix(prefix))
    return {prefix: groups[prefix] for prefix in sorted(groups, key=compute_natural_sort_key)}


def _read_split_masks(arrays: Mapping[str, Any], origin: Path) -> dict[str, Split]:
    """Return the split of each group that robomimic's `mask/train` and `mask/valid` name."""
    splits: dict[str, Split] = {}
    for path in arrays:
        split = SPLIT_NAMES.get(path.removeprefix("mask/")) if path.startswith("mask/") else None
        if split and (array := arrays[path]).dtype.kind in "SUOT" and not getattr(array, "is_pickled", False):
            for name in array[(slice(0, array.shape[0]),)].tolist():
                name = name.decode() if isinstance(name, bytes) else name
                if {splits.setdefault(name, split), split} == {"train", "val"}:
                    raise InputError(f"{origin}: mask/ lists {name} for both training and validation")
    return splits


def _infer_split(name: str) -> Split | None:
    """Return the split that a file or group name contains as a word, as in OGBench's `NAME-val.npz`."""
    words = re.split(r"[^a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def _iterate_file_groups(file: Path, arrays: Mapping[str, Any], keys: ArrayKeys) -> Iterator[ArrayGroup]:
    masks, file_split = _read_split_masks(arrays, file), _infer_split(file.name)
    for prefix, paths in _group_paths(list(arrays), keys).items():
        name = prefix.rstrip("/")
        group_arrays = LazyArrays(paths, lambda path, prefix=prefix: arrays[prefix + path])  # type: ignore[misc]
        if masks and name:
            yield ArrayGroup(file, group_arrays, name, masks.get(name.rpartition("/")[2], "unlisted"))
        else:  # A group called "train" contains a whole split, not one episode.
            is_episode = name and name.lower() not in SPLIT_NAMES
            yield ArrayGroup(
                file, group_arrays, name if is_episode else None, _infer_split(name) or file_split
            )


def open_files(name: str, files: list[Path], options: ReadOptions) -> SourceDataset:
    """Return the dataset called `name` that consists of the containers `files`, in that order."""
    keys, verified_files = ArrayKeys(options.keys), set[Path]()

    def iterate_groups() -> Iterator[ArrayGroup]:
        for file in files:
            with open_archive(file, file, verify=file not in verified_files) as arrays:
                verified_files.add(file)
                yield from _iterate_file_groups(file, arrays, keys)

    return build_source_dataset(name, iterate_groups, keys, options)


def open_dataset(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Implement `DatasetFormat.open_dataset`."""
    if is_archive(source) or is_zipped_zarr(source):
        files = [source]
    else:
        files = list(filter(is_archive, list_directory(source))) if source.is_dir() else []
    return open_files(get_default_name(source), files, options) if files else None
