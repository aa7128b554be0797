"""Load a run's `data/` directory, with every declared column present and rows in a fixed order."""

import json
from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from rayprh import tables
from rayprh.config import Sweep
from rayprh.config.builtin_encoders import BUILTIN_ENCODERS
from rayprh.errors import InputError
from rayprh.store import FORMAT_VERSION
from rayprh.tables import Row, TableSchema

# The table that each stage writes, for a run record that does not list the `tables` of incomplete jobs.
_TABLE_BY_STAGE = {
    "collect": tables.DATASETS.name,
    "train": tables.TRAINING.name,
    "plan": tables.EPISODES.name,
    "stitch": tables.STITCH_TRIALS.name,
    "diagnose": tables.DIAGNOSIS.name,
    "align": tables.ALIGNMENT.name,
    "eigenmap": tables.EIGENMAPS.name,
}


class EncoderFamily(StrEnum):
    """The groups of models that the paper's claims distinguish."""

    VIT = "ViT"
    RESNET = "ResNet"
    SPATIAL = "ResNet with patch tokens"
    RANDOM = "random weights"
    IMPORTED = "imported checkpoint"
    OTHER = "not in the paper"


class IncompleteJob(NamedTuple):
    """A job with missing partitions. `tags` are its `JobTags`, or empty if the run record has none."""

    stage: str
    label: str
    status: str
    cause: str
    tags: Mapping[str, Any]
    table_names: tuple[str, ...]

    @property
    def is_stopped(self) -> bool:
        """Whether early stopping terminated or skipped the job, so that no result is expected."""
        return self.status == "stopped"

    @classmethod
    def from_record(cls, record: Row) -> "IncompleteJob":
        """Parse one entry of `holes` in `run.json`."""
        stage = record["stage"]
        table_names = tuple(record.get("tables", [_TABLE_BY_STAGE.get(stage, "")]))
        return cls(
            stage, record["label"], record["status"], record["cause"], record.get("tags", {}), table_names
        )


def compute_relative_loss(rows: pd.DataFrame) -> pd.Series:
    """Return `val_loss` / `copy_loss`, which does not depend on the scale of the encoder's features."""
    return rows["val_loss"] / rows["copy_loss"].where(rows["copy_loss"] > 0)


class CellData:
    """The settings and tables of one grid cell. A sweep without a grid has one cell.

    Args:
        record: The cell's `sweep`, `anchors`, `models`, `encoders` and any `axes`, as in `run.json`.
        frames: The cell's rows of each table in `tables.SCHEMAS`, by name.
        incomplete_jobs: The cell's jobs with missing partitions.
    """

    def __init__(
        self, record: Row, frames: Mapping[str, pd.DataFrame], incomplete_jobs: Iterable[IncompleteJob]
    ) -> None:
        self.sweep = Sweep.model_validate(record["sweep"])
        self.envs, self.first_seed = list(self.sweep.worlds), self.sweep.seeds[0]
        self.is_grid_cell = bool(record.get("axes"))
        self.anchors: dict[str, list[str]] = record.get("anchors", {})
        self.models: list[Row] = record.get("models", [])
        self.encoders: dict[str, Row] = record.get("encoders", {})
        self.incomplete_jobs, self._frames = list(incomplete_jobs), frames
        self._final_epochs = {(model["env"], model["model"]): model["epoch"] for model in self.models}
        training = frames[tables.TRAINING.name]
        training = training[training["control"].isna()].drop(columns="control")
        self.training = training.assign(relative_loss=compute_relative_loss(training))
        final_rows = self.training[self.training["epoch"] == self.sweep.train.epochs]
        self._final_losses = dict(iter(final_rows.groupby(["env", "model"])))

    @property
    def model_names(self) -> list[str]:
        """The models of all environments, in the sweep's order."""
        return list(dict.fromkeys(name for env in self.envs for name in self.sweep.get_model_names(env)))

    @property
    def simulated_envs(self) -> list[str]:
        """The environments that have a simulator, and therefore planning results."""
        return [env for env, config in self.sweep.worlds.items() if config.simulator]

    def get_table(self, schema: TableSchema) -> pd.DataFrame:
        """Return this cell's rows of a table, sorted by its key columns."""
        return self._frames[schema.name]

    def get_final_epoch(self, env: str, model: str) -> int:
        """Return the epoch of the checkpoint used for planning and stitching."""
        return self._final_epochs.get((env, model), self.sweep.train.epochs)

    def get_final_losses(self, env: str, model: str) -> pd.DataFrame:
        """Return one training row for each of the sweep's seeds that reached the final epoch."""
        rows = self._final_losses.get((env, model), self.training.iloc[:0])
        return rows[rows["seed"].isin(self.sweep.get_seeds(env))]

    def find_builtin_encoder(self, model: str) -> str | None:
        """Return the built-in encoder with the weights and output of `model`'s, under any alias."""
        spec = self.encoders.get(model)
        if model not in self.sweep.encoders or spec is None or spec["random_weights"]:
            return None
        identity = (spec["source"], spec["output"])
        return next(
            (name for name, entry in BUILTIN_ENCODERS.items() if (entry.source, entry.output) == identity),
            None,
        )

    def get_family(self, model: str) -> EncoderFamily:
        """Return the group that `model` belongs to in the paper's claims."""
        if any(model in config.checkpoints for config in self.sweep.worlds.values()):
            return EncoderFamily.IMPORTED
        if name := self.find_builtin_encoder(model):
            families = {
                "patches": EncoderFamily.VIT,
                "pooled": EncoderFamily.RESNET,
                "dilated": EncoderFamily.SPATIAL,
            }
            return families[BUILTIN_ENCODERS[name].output]
        is_random = self.encoders.get(model, {}).get("random_weights")
        return EncoderFamily.RANDOM if is_random else EncoderFamily.OTHER

    def find_incomplete_jobs(self, *schemas: TableSchema, **tags: object) -> list[IncompleteJob]:
        """Return the incomplete jobs that write to any of `schemas` and have all of `tags`."""
        names = {schema.name for schema in schemas}
        return [
            job
            for job in self.incomplete_jobs
            if names.intersection(job.table_names) and tags.items() <= job.tags.items()
        ]

    def describe_status(
        self, schema: TableSchema, row_count: int, expected_count: int, **tags: object
    ) -> str:
        """Return "" if no row is missing, or else the counts and the status of the jobs with `tags`."""
        if row_count >= expected_count:
            return ""
        statuses = sorted({job.status for job in self.find_incomplete_jobs(schema, **tags)})
        return f"{', '.join(statuses) or 'missing'}: has {row_count} of {expected_count}"


def conform_table(frame: pd.DataFrame, schema: TableSchema) -> pd.DataFrame:
    """Return `frame` with exactly the columns of `schema` and the cell index, sorted by the key columns."""
    frame = frame.reindex(columns=[*schema.columns, tables.CELL_COLUMN])
    return frame.sort_values(list(schema.key_columns), ignore_index=True)


def _read_table(directory: Path, schema: TableSchema) -> pd.DataFrame:
    path = directory / schema.file_name
    try:
        frame = pd.read_parquet(path) if path.is_file() else pd.DataFrame()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    return conform_table(frame, schema)


class RunData:
    """The contents of a run's `data/` directory.

    Attributes:
        name: The sweep's name.
        cells: One entry per grid cell.
        axes: For each cell, its value of each grid axis by dotted key; empty without a grid.
        incomplete_jobs: The jobs of all cells that have missing partitions.
        grid_alignment: The comparisons between cells.
        skipped_alignments: The pairs of models in different cells that cannot be compared, with the reason.

    Raises:
        InputError: `run.json` or a table in `directory` is unreadable, or has a later format.
    """

    def __init__(self, directory: Path) -> None:
        frames = {name: _read_table(directory, schema) for name, schema in tables.SCHEMAS.items()}
        self.grid_alignment = frames[tables.GRID_ALIGNMENT.name]
        path = directory / "run.json"
        try:
            self._parse_record(json.loads(path.read_bytes()), frames)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {path}: {error}") from None

    def _parse_record(self, record: Row, frames: Mapping[str, pd.DataFrame]) -> None:
        if record["format"] > FORMAT_VERSION:
            raise ValueError(f"its format is {record['format']}, and this rayprh reads {FORMAT_VERSION}")
        cell_records, job_records = record.get("cells", [record]), record.get("holes", [])
        self.name: str = record["sweep"]["name"]
        self.skipped_alignments: list[Row] = record.get("skipped_alignments", [])
        self.axes = tables.normalize_axis_values([cell.get("axes", {}) for cell in cell_records])
        self.incomplete_jobs = [IncompleteJob.from_record(job) for job in job_records]
        indices = {name: frame.pop(tables.CELL_COLUMN).fillna(0) for name, frame in frames.items()}
        self.cells = [
            CellData(
                cell_record,
                {name: frame[indices[name] == index] for name, frame in frames.items()},
                (IncompleteJob.from_record(job) for job in job_records if index in job.get("cells", [0])),
            )
            for index, cell_record in enumerate(cell_records)
        ]

    @property
    def is_grid(self) -> bool:
        """Whether the sweep has a `grid`."""
        return bool(self.axes[0])

    @property
    def model_names(self) -> list[str]:
        """The models of all cells, in the sweep's order."""
        return list(dict.fromkeys(name for cell in self.cells for name in cell.model_names))
