"""A Lance table with one row per step, as stable-worldmodel writes by default."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rayprh.data.formats.archives import BufferedArray
from rayprh.data.formats.array_groups import ArrayGroup, LazyArrays, build_source_dataset
from rayprh.data.formats.array_keys import ArrayKeys
from rayprh.data.formats.arrow_columns import convert_column
from rayprh.data.formats.base import (
    BLOCK_BYTES,
    ReadOptions,
    SourceDataset,
    get_default_name,
    list_directory,
    translate_read_errors,
)
from rayprh.errors import InputError

DESCRIPTION = "a Lance table"
_MAX_BLOCK_ROWS = 1024


def _is_table(path: Path) -> bool:
    return (path / "_versions").is_dir()


def _open_column(table: Any, name: str) -> BufferedArray:
    def read_rows(start: int, stop: int) -> np.ndarray:
        return convert_column(table.take(range(start, stop), columns=[name])[name])

    first_row = table.take([0], columns=[name])
    values = convert_column(first_row[name])
    block_rows = min(_MAX_BLOCK_ROWS, max(1, BLOCK_BYTES // max(1, first_row.nbytes)))
    return BufferedArray((table.count_rows(), *values.shape[1:]), values.dtype, block_rows, read_rows)


def open_dataset(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Implement `DatasetFormat.open_dataset`, for a table or a LanceDB directory that has one table."""
    candidates = [source] if _is_table(source) or not source.is_dir() else list_directory(source)
    if not (tables := list(filter(_is_table, candidates))):
        return None
    if len(tables) > 1:
        raise InputError(f"{source} has {len(tables)} Lance tables; import one, such as {tables[0]}")
    try:
        import lance
    except ImportError:
        raise InputError(f"{source} is a Lance table; run `pip install pylance` to read it") from None

    def iterate_groups() -> Iterator[ArrayGroup]:
        with translate_read_errors(tables[0]):
            table = lance.dataset(tables[0])
        yield ArrayGroup(tables[0], LazyArrays(table.schema.names, lambda name: _open_column(table, name)))

    return build_source_dataset(get_default_name(tables[0]), iterate_groups, ArrayKeys(options.keys), options)
