"""Read table rows from one stored partition, for each `TableSchema.source`."""

from collections.abc import Callable, Iterator

from rayprh import tables
from rayprh.store import Artifact
from rayprh.store.parquet import read_table
from rayprh.tables import Row, RowSource, TableSchema

# It yields each row with its table: the registered one, or a derived one.
type _RowReader = Callable[[TableSchema, Artifact, str], Iterator[tuple[TableSchema, Row]]]

_TIMING_FIELDS = ("seconds", "seconds_waiting")  # Omitted, so that equal studies give equal tables.


def _drop_timings(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in _TIMING_FIELDS}


def _read_rows(schema: TableSchema, artifact: Artifact, partition: str) -> Iterator[tuple[TableSchema, Row]]:
    for row in read_table(artifact.read(partition, "rows.parquet")).to_pylist():
        yield schema, row


def _read_summary(
    schema: TableSchema, artifact: Artifact, partition: str
) -> Iterator[tuple[TableSchema, Row]]:
    yield schema, _drop_timings(artifact.read_metadata(partition).info)


def _read_shard(schema: TableSchema, artifact: Artifact, partition: str) -> Iterator[tuple[TableSchema, Row]]:
    info = artifact.read_metadata(partition).info
    sizes = {"episodes": len(info["lengths"]), "steps": sum(info["lengths"]), "frames": info["frames"]}
    coverage = {name: info.get(name) for name in ("contacts", "cells", "grid_cells")}
    yield schema, {"split": partition.partition("-")[0]} | sizes | coverage


def _read_history(
    schema: TableSchema, artifact: Artifact, partition: str
) -> Iterator[tuple[TableSchema, Row]]:
    info = artifact.read_metadata(partition).info
    for row in info["history"]:
        yield schema, _drop_timings(row) | {"device": info["device"]}


def _read_episode(
    schema: TableSchema, artifact: Artifact, partition: str
) -> Iterator[tuple[TableSchema, Row]]:
    metadata = artifact.read_metadata(partition)
    yield schema, _drop_timings(metadata.info)
    yield tables.TIMINGS, {"seconds": metadata.info.get("seconds")}
    if "clip.webp" in metadata.files:
        yield tables.CLIPS, {"solved": metadata.info["solved"], "webp": artifact.read(partition, "clip.webp")}


ROW_READERS: dict[RowSource, _RowReader] = {
    "rows": _read_rows,
    "summary": _read_summary,
    "shard": _read_shard,
    "history": _read_history,
    "episode": _read_episode,
}
