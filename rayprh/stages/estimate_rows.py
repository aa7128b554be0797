"""Serialization of `Estimate` values as the rows of a table partition."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rayprh.store import Artifact
from rayprh.store.parquet import serialize_table

if TYPE_CHECKING:
    from rayprh.metrics import Estimate

type Row = dict[str, Any]


def format_estimate(estimate: "Estimate", minimum: float, maximum: float) -> Row:
    """Return the columns of `estimate`, with its 95% interval clipped to [minimum, maximum]."""
    low, high = np.clip(estimate.interval(), minimum, maximum)
    return {"value": estimate.value, "low": low, "high": high, "influence": list(estimate.influence)}


def write_rows(artifact: Artifact, partition: str, rows: Iterable[Row], episodes: np.ndarray) -> None:
    """Store `rows` with the sample and episode counts of `episodes` (N,). Missing values are null."""
    counts = {"samples": len(episodes), "episodes": len(np.unique(episodes))}
    records = [row | counts for row in rows]
    names = dict.fromkeys(name for record in [*records, counts] for name in record)
    table = pa.table({name: [record.get(name) for record in records] for name in names})
    artifact.write(partition, {"rows.parquet": serialize_table(table)})
