"""The reader of CSV and other delimited text files."""

from pathlib import Path

from rayprh.data.delimited import read_delimited_table
from rayprh.data.feature_files.base import LABEL_PATTERNS, FeatureMatrix, find_label_names
from rayprh.data.feature_files.columns import select_columns
from rayprh.errors import InputError


def read_delimited(path: Path, name: str | None) -> FeatureMatrix:
    """Read a table with one sample per row. See `select_columns` for `name`."""
    table = read_delimited_table(path, text_names=LABEL_PATTERNS["id"])  # Preserves leading zeros.
    for column in find_label_names(list(table.columns)).values():
        if (is_missing := table.cells[column].isna()).any():
            raise InputError(f"line {is_missing.idxmax()} has no value in column {column!r}")
    return select_columns(table.columns, name, table.describe_nan, has_names=table.has_header)
