"""A Minari dataset directory, in HDF5, Arrow or Parquet storage."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rayprh.data.formats.array_groups import ArrayGroup, LazyArrays, build_source_dataset
from rayprh.data.formats.array_keys import ArrayKeys
from rayprh.data.formats.arrays import open_files
from rayprh.data.formats.arrow_columns import convert_table
from rayprh.data.formats.base import (
    ReadOptions,
    SourceDataset,
    get_default_name,
    list_directory,
    translate_read_errors,
)

DESCRIPTION = "a Minari dataset"
_HDF5_FILE = "main_data.hdf5"


def _read_arrow_episode(directory: Path) -> ArrayGroup:
    import pyarrow.dataset

    with translate_read_errors(directory):
        files = [path for path in list_directory(directory) if path.suffix in (".arrow", ".parquet")]
        if not files:
            raise FileNotFoundError
        columns = convert_table(pyarrow.dataset.dataset(files, format=files[0].suffix[1:]).to_table())

    def open_array(path: str) -> np.ndarray:  # All but the observations and infos have a row of padding.
        return columns[path] if path.startswith(("observations", "infos")) else columns[path][:-1]

    return ArrayGroup(directory.parent, LazyArrays(columns, open_array), directory.name)


def open_dataset(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Implement `DatasetFormat.open_dataset`, for the directory that contains `data/`."""
    name, data_directory = get_default_name(source), source / "data"
    if (data_directory / _HDF5_FILE).is_file():
        return open_files(name, [data_directory / _HDF5_FILE], options)
    if not (
        (data_directory / "metadata.json").is_file() and (data_directory / "0" / "metadata.json").is_file()
    ):
        return None

    def iterate_groups() -> Iterator[ArrayGroup]:
        return (_read_arrow_episode(path) for path in list_directory(data_directory) if path.name.isdecimal())

    return build_source_dataset(name, iterate_groups, ArrayKeys(options.keys), options)
