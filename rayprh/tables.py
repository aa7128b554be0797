"""The schema of each table in a run directory's `data/`, shared by its writer and its readers.

To add a table whose partitions contain a `rows.parquet`, add a `TableSchema` to `SCHEMAS` and call
`Graph.register_table_rows` with its name. Column names are a storage format, and never change.
"""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

type Row = dict[str, Any]
type Columns = Mapping[str, pa.DataType]
type RowSource = Literal["rows", "summary", "shard", "history", "episode", "derived"]

CELL_COLUMN = "cell"  # In a grid, the index of the row's cell.


@dataclass(frozen=True)
class TableSchema:
    """The columns of one table, and where its rows are stored.

    A row is the union of its graph entry's tags, its partition's tags and the stored values.

    Attributes:
        name: The stem of the Parquet file.
        key_columns: The columns that identify a row, in sort order.
        value_columns: The other columns that rayprh writes. Any column may be null.
        source: The content of a registered partition. "rows" is a `rows.parquet` file, and "summary" is one
            row in the partition's metadata. "shard", "history" and "episode" are the metadata of the
            collect, train and plan stages. A "derived" table is populated while other tables are read.
        is_deterministic: Whether the settings alone determine the rows. Other tables describe one
            execution, and are stored in `data/execution/`.
    """

    name: str
    key_columns: Columns
    value_columns: Columns
    source: RowSource = "rows"
    is_deterministic: bool = True

    @property
    def columns(self) -> dict[str, pa.DataType]:
        """Every declared column, keys first."""
        return {**self.key_columns, **self.value_columns}

    @property
    def file_name(self) -> str:
        """The table's path relative to `data/`."""
        return f"{self.name}.parquet" if self.is_deterministic else f"execution/{self.name}.parquet"

    def build_table(self, rows: Sequence[Mapping[str, Any]]) -> pa.Table:
        """Return `rows` with every declared column, then undeclared ones (grid axes) with inferred types.

        Raises:
            pyarrow.ArrowException: A value does not have its column's type.
        """
        types = self.columns
        names = dict.fromkeys([*types, *(name for row in rows for name in row)])
        return pa.table({name: pa.array([row.get(name) for row in rows], types.get(name)) for name in names})


def normalize_axis_values(cells: Sequence[Mapping[str, Any]]) -> list[Row]:
    """Return the axis values of each grid cell, converted so that each axis has one column type.

    An axis of numbers, of booleans or of strings is unchanged. In any other, non-strings become JSON text.
    """
    rows = [dict(axes) for axes in cells]
    for key in rows[0]:
        types = {type(row[key]) for row in rows}
        if not (types <= {int, float} or types in ({bool}, {str})):
            for row in rows:
                row[key] = row[key] if isinstance(row[key], str) else json.dumps(row[key], ensure_ascii=False)
    return rows


def name_axis_columns(axes: Mapping[str, Any], column_names: Container[str]) -> Row:
    """Return `axes` by column name: the dotted key, prefixed with "grid." if it is in `column_names`."""
    return {f"grid.{key}" if key in column_names else key: value for key, value in axes.items()}


def _declare_columns(data_type: pa.DataType, names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names.split(), data_type)


_STRING, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()
_MODEL = {"env": _STRING, "model": _STRING, "seed": _INT}
_EPISODE = {"env": _STRING, "role": _STRING, "model": _STRING, "seed": _INT, "task": _INT}
_STITCH = {"front": _STRING, "back": _STRING, "depth": _INT, "control": _STRING}
_PLANNER = {"planner": _STRING, "rollouts_per_plan": _INT, "alpha": _FLOAT}
_LOSSES = _declare_columns(_FLOAT, "train_loss val_loss copy_loss val_visual copy_visual")
# A statistic of the held-out windows. `influence` has one entry per episode: see `metrics.Estimate`.
_ESTIMATE = (
    _declare_columns(_INT, "samples episodes")
    | _declare_columns(_FLOAT, "value low high")
    | {"influence": pa.list_(_FLOAT)}
)
# The two representations that a row compares. `control` is "shuffled_actions" for a control model, or null.
_REPRESENTATION_PAIR = (
    {"env": _STRING}
    | {"a_model": _STRING, "a_seed": _INT, "a_space": _STRING, "a_epoch": _INT, "a_control": _STRING}
    | {"b_model": _STRING, "b_seed": _INT, "b_space": _STRING, "b_epoch": _INT, "b_control": _STRING}
)

DATASETS = TableSchema(
    "datasets",
    _declare_columns(_STRING, "env split") | _declare_columns(_INT, "episodes steps"),
    _declare_columns(_INT, "frames contacts grid_cells") | {"cells": pa.list_(_INT)},
    source="shard",
)
TRAINING = TableSchema(
    "training", _MODEL | {"epoch": _INT, "control": _STRING}, _LOSSES | {"device": _STRING}, source="history"
)
EPISODES = TableSchema(
    "episodes",
    _EPISODE,
    _PLANNER
    | {"distances": pa.list_(_FLOAT), "rollouts": _INT}
    | _declare_columns(pa.bool_(), "solved block_solved block_solved_at_start")
    | _STITCH,
    source="episode",
)
CLIPS = TableSchema(
    "clips", _EPISODE, _PLANNER | {"solved": pa.bool_(), "webp": pa.binary()} | _STITCH, source="derived"
)
STITCH_TRIALS = TableSchema(
    "stitch_trials",
    {"env": _STRING} | _STITCH | {"width": _INT, "seed": _INT},
    {"model": _STRING} | _LOSSES,
    source="summary",
)
DIAGNOSIS = TableSchema(
    "diagnosis",
    _MODEL | {"task": _INT, "predicted_cost": _FLOAT},
    _PLANNER
    | _declare_columns(_FLOAT, "real_cost visual_error proprio_error bound")
    | _declare_columns(
        _FLOAT, "visual_latent_distance proprio_latent_distance task_distance proprio_distance"
    ),
)
ALIGNMENT = TableSchema(
    "alignment",
    _REPRESENTATION_PAIR
    | _declare_columns(_STRING, "metric pooling neighbours")
    | _declare_columns(_INT, "k a_layer b_layer"),
    _ESTIMATE | _declare_columns(_FLOAT, "null_mean null_95 p_value"),
)
EIGENMAPS = TableSchema(
    "eigenmaps",
    _MODEL | _declare_columns(_INT, "epoch id"),
    _declare_columns(_FLOAT, "x y state_0 state_1") | _declare_columns(_INT, "layer components"),
)
# Alignment between the models of two grid cells, which `a_cell` and `b_cell` index.
GRID_ALIGNMENT = TableSchema(
    "grid_alignment",
    _declare_columns(_INT, "a_cell b_cell") | dict(ALIGNMENT.key_columns),
    ALIGNMENT.value_columns,
)
# Dynamics alignment. `layer` is null for the mean over layers.
DYNAMICS = TableSchema(
    "dynamics",
    _REPRESENTATION_PAIR
    | _declare_columns(_STRING, "pooling neighbours")
    | _declare_columns(_INT, "k layer"),
    _ESTIMATE,
)
# `condition` is "trained", or the control that replaces the front model.
INTERCHANGE = TableSchema(
    "interchange",
    _declare_columns(_STRING, "env front back") | {"depth": _INT, "condition": _STRING, "seed": _INT},
    _ESTIMATE,
)
# `value` is the cross-validated R squared of a linear probe of `target`. Layer 0 is the encoder.
PROBES = TableSchema(
    "probes", _MODEL | {"control": _STRING, "epoch": _INT, "target": _STRING, "layer": _INT}, _ESTIMATE
)
# Open-loop prediction error after `step` steps. "copy" is the error of predicting the first frame.
ROLLOUT_ERRORS = TableSchema(
    "rollout_errors",
    _MODEL | _declare_columns(_INT, "epoch step"),
    {"sample_count": _INT}
    | _declare_columns(
        _FLOAT, "visual_error copy_visual_error relative_error proprio_error copy_proprio_error"
    ),
)
# One frame per row. `kind` is "real", "reconstructed" (decoded real features) or "predicted".
DECODED_ROLLOUTS = TableSchema(
    "decoded_rollouts",
    _MODEL | _declare_columns(_INT, "epoch example step") | {"kind": _STRING},
    {"png": pa.binary()},
)
# The wall time of each planning episode.
TIMINGS = TableSchema("timings", _EPISODE, {"seconds": _FLOAT}, source="derived", is_deterministic=False)
# The provenance of each job. `versions` is JSON. All but the count are null if nothing was recorded.
PROVENANCE = TableSchema(
    "provenance",
    _MODEL | _declare_columns(_STRING, "stage device precision versions") | {"world_size": _INT},
    {"partition_count": _INT},
    source="derived",
    is_deterministic=False,
)

SCHEMAS = {
    schema.name: schema
    for schema in (
        DATASETS,
        TRAINING,
        EPISODES,
        CLIPS,
        STITCH_TRIALS,
        DIAGNOSIS,
        ALIGNMENT,
        EIGENMAPS,
        GRID_ALIGNMENT,
        DYNAMICS,
        INTERCHANGE,
        PROBES,
        ROLLOUT_ERRORS,
        DECODED_ROLLOUTS,
        TIMINGS,
        PROVENANCE,
    )
}
