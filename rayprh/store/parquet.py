"""Arrays as Parquet columns. A matrix becomes a column of fixed-size lists."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def serialize_table(table: pa.Table, compression: str = "zstd") -> bytes:
    """Return `table` as the bytes of a Parquet file."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression=compression, use_dictionary=False)
    return sink.getvalue().to_pybytes()


def read_table(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    """Parse the Parquet file `data`, or only its `columns`."""
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def _to_column(array: np.ndarray) -> Any:
    return array if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])


def _to_array(column: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)


def to_parquet(columns: Mapping[str, np.ndarray]) -> bytes:
    """Serialize arrays of shape (N,) or (N, D) as a Parquet file with N rows."""
    return serialize_table(pa.table({name: _to_column(array) for name, array in columns.items()}))


def from_parquet(data: bytes) -> dict[str, np.ndarray]:
    """Parse a file written by `to_parquet`."""
    table = read_table(data)
    return {name: _to_array(table[name].combine_chunks()) for name in table.column_names}
