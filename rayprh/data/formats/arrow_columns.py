"""Arrow columns as NumPy arrays, for the formats built on Parquet, Arrow or Lance."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayprh.data.formats.array_groups import LazyArrays


def convert_column(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return `column` with one axis per level of lists. Binary values and Hugging Face images become bytes.

    Raises:
        ValueError: The lists differ in length.
    """
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(column, pa.ExtensionArray):
        values = convert_column(column.storage)
        is_tensor = isinstance(column.type, pa.FixedShapeTensorType)
        return values.reshape(len(column), *column.type.shape) if is_tensor else values
    if _is_image_struct(column.type):
        return convert_column(pc.struct_field(column, "bytes"))
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        if column.null_count or len(pc.unique(pc.list_value_length(column))) > 1:
            raise ValueError("a list column has null rows or rows of different lengths")
        values = convert_column(column.flatten())
        return values.reshape(len(column), len(values) // max(1, len(column)), *values.shape[1:])
    return column.to_numpy(zero_copy_only=False)


def _is_image_struct(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0


def convert_table(table: pa.Table) -> LazyArrays:
    """Return the columns of `table` by name. The fields of a struct column have paths COLUMN/FIELD."""
    columns: dict[str, Any] = {}

    def add_column(path: str, column: pa.ChunkedArray) -> None:
        if pa.types.is_struct(column.type) and not _is_image_struct(column.type):
            for field in column.type:
                add_column(f"{path}/{field.name}", pc.struct_field(column, [field.name]))
        else:
            columns[path] = column

    for name in table.column_names:
        add_column(name, table[name])
    return LazyArrays(columns, lambda path: convert_column(columns[path]))
