"""Read the numeric columns of a CSV file."""

from pathlib import Path

import numpy as np

from rayprh.data.delimited import read_delimited_table
from rayprh.data.formats.base import translate_read_errors
from rayprh.errors import InputError


def read_csv_columns(path: Path) -> dict[str, np.ndarray]:
    """Return the numeric and boolean columns of `path` as float64 (rows,), by name, with NaN for empty cells.

    Raises:
        InputError: `read_delimited_table` rejects the file, or a column mixes numbers and text.
    """
    with translate_read_errors(path):
        try:
            table = read_delimited_table(path)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    columns = {name: values for name, values in table.columns.items() if values.dtype.kind in "fiub"}
    for name in columns:
        if message := table.describe_nan(name, allow_empty=True):
            raise InputError(f"{path}: {message}")
    return {name: values.astype(np.float64) for name, values in columns.items()}
