"""The reader of Parquet files: one column of lists, or one scalar column per feature."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayprh.data.feature_files.base import FeatureMatrix, find_label_names, select_name
from rayprh.data.feature_files.columns import select_columns
from rayprh.errors import InputError


def _is_list(data_type: pa.DataType) -> bool:
    return any(
        test(data_type) for test in (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    )


def _is_numeric_list(data_type: pa.DataType) -> bool:
    if not _is_list(data_type):
        return False
    item_type = data_type.value_type
    return pa.types.is_floating(item_type) or pa.types.is_integer(item_type) or _is_numeric_list(item_type)


def _convert_column(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Return (N,) for a scalar column, with one further axis for each level of lists."""
    if column.null_count:
        raise InputError(f"column {name!r} has {column.null_count} missing values")
    if not _is_list(column.type):
        return column.to_numpy()
    lengths = pc.list_value_length(column).to_numpy()
    if lengths.min() != lengths.max() or lengths.min() == 0:
        raise InputError(
            f"the lists in column {name!r} vary in length or are empty: {lengths.min()} to {lengths.max()}"
        )
    items = _convert_column(pc.list_flatten(column), name)
    return items.reshape(len(column), lengths[0], *items.shape[1:])


def read_parquet(path: Path, name: str | None) -> FeatureMatrix:
    """Read the list column `name` or the only list column. If there is none, see `select_columns`."""
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        if file.metadata.num_rows == 0:
            raise InputError("contains no rows")
        label_names = find_label_names(schema.names)
        list_names = [field.name for field in schema if _is_numeric_list(field.type)]
        scalar_names = [field.name for field in schema if not pa.types.is_nested(field.type)]
        # A NAME that is neither a scalar column nor a pattern is reported against the list columns.
        selects_scalars = name is not None and (name in scalar_names or any(c in name for c in "*?[,"))
        is_list = bool(list_names) and (name in list_names or not selects_scalars)
        names = [select_name(list_names, name)] if is_list else scalar_names
        table = file.read(columns=list(dict.fromkeys([*names, *label_names.values()])))

    labels = {label: _convert_column(table[column], column) for label, column in label_names.items()}
    if is_list:
        ignored = [column for column in schema.names if column not in table.column_names]
        values = _convert_column(table[names[0]], names[0])
        return FeatureMatrix(values, labels.get("id"), labels.get("episode"), None, names, ignored)
    columns = {column: table[column].to_numpy() for column in names}
    index_names = [
        item for item in (schema.pandas_metadata or {}).get("index_columns", []) if isinstance(item, str)
    ]
    return select_columns(
        columns,
        name,
        lambda column: f"column {column!r} has {np.isnan(columns[column]).sum()} missing or NaN values",
        index_names,
    )
