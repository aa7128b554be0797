"""The registry of dataset formats."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from rayprh.data.formats import arrays, dino_wm, lance, lerobot, media_directory, minari, stable_worldmodel
from rayprh.data.formats.base import (
    SPLIT_NAMES,
    DatasetFormat,
    RawEpisode,
    ReadOptions,
    SourceDataset,
    get_default_name,
    list_directory,
)
from rayprh.errors import InputError

# The first format that recognizes a source reads it, so the specific ones precede the generic ones.
FORMATS: dict[str, DatasetFormat] = {
    "dino_wm": dino_wm,
    "lerobot": lerobot,
    "minari": minari,
    "stable_worldmodel": stable_worldmodel,
    "arrays": arrays,
    "lance": lance,
    "media_directory": media_directory,
}


def _open_split_directories(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Return the concatenation of the datasets in subdirectories such as train/ and val/, or None."""
    entries = list_directory(source) if source.is_dir() else []
    directories = [path for path in entries if path.is_dir() and path.name.lower() in SPLIT_NAMES]
    if not directories:
        return None
    datasets = [(SPLIT_NAMES[path.name.lower()], open_source_dataset(path, options)) for path in directories]

    def iterate_episodes() -> Iterator[RawEpisode]:
        for split, dataset in datasets:
            yield from (episode._replace(split=split) for episode in dataset.iterate_episodes())

    return dataclasses.replace(
        datasets[0][1], name=get_default_name(source), iterate_episodes=iterate_episodes
    )


def open_source_dataset(source: Path, options: ReadOptions) -> SourceDataset:
    """Return the dataset at `source`. Raises `InputError` if no format recognizes it."""
    readers = (*(dataset_format.open_dataset for dataset_format in FORMATS.values()), _open_split_directories)
    for open_dataset in readers:
        if dataset := open_dataset(source, options):
            return dataset
    descriptions = "; ".join(dataset_format.DESCRIPTION for dataset_format in FORMATS.values())
    raise InputError(
        f"cannot identify the format of {source}. Expected {descriptions}; or a DINO-WM checkpoint"
    )
