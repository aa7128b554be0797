"""Write the stored results of a study as the tables and the run record that the analysis reads."""

import contextlib
import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rayprh import __version__, tables
from rayprh.errors import RayprhError
from rayprh.stages.job import Job
from rayprh.store import FORMAT_VERSION, compute_cache_key
from rayprh.store.generated_files import replace_generated_files
from rayprh.store.parquet import serialize_table
from rayprh.study.alignment import get_anchor_names
from rayprh.study.cell import Cell
from rayprh.study.graph import Entry, Graph
from rayprh.study.row_readers import ROW_READERS
from rayprh.study.status import StudyStatus
from rayprh.tables import CELL_COLUMN, Row, TableSchema

_REMOTE_READ_THREADS = 32
_RECORD_NAME, _MANIFEST_NAME = "run.json", "table_files.json"
# The tables of a run directory that has no manifest.
_FORMAT_1_TABLES = "datasets training episodes clips stitch_trials diagnosis alignment eigenmaps"


def _find_job_cells(graph: Graph) -> dict[Job, set[int]]:
    """Return, for each job, the indices of the grid cells whose tables depend on it."""
    job_cells: dict[Job, set[int]] = defaultdict(set)
    for entry in graph.entries:
        if CELL_COLUMN in entry.tags:
            job_cells[entry.job].add(entry.tags[CELL_COLUMN])
    for job in reversed(graph.jobs):
        for dependency in job.inputs.values():
            job_cells[dependency] |= job_cells[job]
    # Jobs that only a comparison of two cells requires are listed under the first of them.
    stack = [(entry.job, entry.tags["a_cell"]) for entry in graph.entries if "a_cell" in entry.tags]
    while stack:
        job, index = stack.pop()
        if not job_cells[job]:
            job_cells[job].add(index)
            stack += [(dependency, index) for dependency in job.inputs.values()]
    return job_cells


def _read_provenance(status: StudyStatus, job: Job) -> list[Row]:
    """Return one row for each distinct provenance among the stored partitions of `job`."""
    artifact, missing_partitions = status.study.get_artifact(job), set(status.get_missing_partitions(job))
    counts: Counter[tuple[object, ...]] = Counter()
    fields = ("device", "precision", "world_size")
    for partition in job.partitions:
        # A corrupt partition that a table requires raises when its rows are read.
        with contextlib.suppress(RayprhError):
            if partition not in missing_partitions and (metadata := artifact.find_metadata(partition)):
                versions = metadata.provenance.get("versions")
                values = [metadata.provenance.get(name) for name in fields]
                counts[*values, json.dumps(versions) if versions else None] += 1
    tags = {"env": job.tags.env, "model": job.tags.model, "seed": job.tags.seed, "stage": job.stage.name}
    return [
        tags | dict(zip((*fields, "versions"), values, strict=True)) | {"partition_count": count}
        for values, count in counts.items()
    ]


def _collect_rows(status: StudyStatus, job_cells: Mapping[Job, set[int]]) -> dict[str, list[Row]]:
    """Return the rows of every stored partition that the graph registers, by table name."""
    study = status.study

    @functools.cache  # Grid cells share jobs.
    def read_partition(table_name: str, job: Job, partition: str) -> list[tuple[TableSchema, Row]]:
        schema = tables.SCHEMAS[table_name]
        return list(ROW_READERS[schema.source](schema, study.get_artifact(job), partition))

    def read_entry(entry: Entry) -> list[tuple[str, Row]]:
        missing_partitions = set(status.get_missing_partitions(entry.job))
        return [
            (schema.name, {**entry.tags, **partition_tags, **row})
            for partition, partition_tags in entry.partition_tags.items()
            if partition not in missing_partitions
            for schema, row in read_partition(entry.table, entry.job, partition)
        ]

    rows_by_table: dict[str, list[Row]] = defaultdict(list)
    with ThreadPoolExecutor(1 if study.store.filesystem.is_local else _REMOTE_READ_THREADS) as pool:
        for named_rows in pool.map(read_entry, study.graph.entries):
            for table_name, row in named_rows:
                rows_by_table[table_name].append(row)
        for job, rows in zip(
            study.jobs, pool.map(functools.partial(_read_provenance, status), study.jobs), strict=True
        ):
            cell_tags = (
                [{CELL_COLUMN: index} for index in sorted(job_cells[job])] if study.sweep.grid else [{}]
            )
            rows_by_table[tables.PROVENANCE.name] += [row | tags for tags in cell_tags for row in rows]
    # The history of a continued training job repeats the epochs of the job that it continues.
    key_columns = (CELL_COLUMN, *tables.TRAINING.key_columns)
    epochs = {tuple(map(row.get, key_columns)): row for row in rows_by_table[tables.TRAINING.name]}
    rows_by_table[tables.TRAINING.name] = list(epochs.values())
    return rows_by_table


def _serialize_rows(schema: TableSchema, rows: Iterable[Row], cell_axes: list[Row]) -> bytes:
    """Return `rows` as Parquet, with a column per grid axis; "a." and "b." prefix those of two cells."""
    axis_columns = {CELL_COLUMN: [tables.name_axis_columns(axes, schema.columns) for axes in cell_axes]}
    for prefix in "ab":
        axis_columns[f"{prefix}_cell"] = [
            {f"{prefix}.{key}": value for key, value in axes.items()} for axes in cell_axes
        ]
    rows = list(rows)
    for row in rows:
        for column, values in axis_columns.items():
            if column in row:
                row.update(values[row[column]])
    return serialize_table(schema.build_table(rows))


def _list_incomplete_jobs(status: StudyStatus, job_cells: Mapping[Job, set[int]]) -> list[Row]:
    failures, table_names = status.read_failures(), defaultdict(set)
    for entry in status.study.graph.entries:
        table_names[entry.job].add(entry.table)
    failed_ancestors: dict[Job, Job | None] = {}  # For each pending job: itself, a dependency, or None.
    for job in status.pending:
        blockers = (failed_ancestors.get(dependency) for dependency in job.dependencies)
        failed_ancestors[job] = job if job in failures else next(filter(None, blockers), None)
    states = {job: ("stopped", cause) for job, cause in status.stopped.items()}
    for job, failed in failed_ancestors.items():
        if failed is job:
            states[job] = "failed", failures[job]["cause"]
        else:
            states[job] = ("blocked", f"requires {failed}") if failed else ("not run", "")
    return [
        {
            "stage": job.stage.name,
            "label": job.label,
            "tags": job.tags._asdict(),
            "tables": sorted(table_names[job]),
            "cells": sorted(job_cells[job]) if status.study.sweep.grid else [0],
            "status": state,
            "cause": cause,
        }
        for job, (state, cause) in states.items()
    ]


def _describe_cell(cell: Cell) -> Row:
    return {
        "sweep": cell.sweep.model_dump(mode="json"),
        "anchors": {env: get_anchor_names(cell.sweep, env) for env in cell.sweep.worlds},
        "models": [model.tags | {"epoch": model.epoch, "key": model.weights.key} for model in cell.models],
        "encoders": {
            model.name: model.features.spec.encoder.model_dump(mode="json") for model in cell.models
        },
    }


def _summarize_versions(provenance_rows: Iterable[Row]) -> dict[str, str]:
    """Return the recorded versions of each library, joined by commas."""
    versions = defaultdict(set)
    for text in sorted({row["versions"] for row in provenance_rows if row["versions"]}):
        for library, version in json.loads(text).items():
            versions[library].add(version)
    return {library: ", ".join(sorted(values)) for library, values in versions.items()}


def compute_study_signature(status: StudyStatus) -> str:
    """Return a hash that is equal for two complete studies whose tables are equal."""
    study = status.study
    jobs = [(job.key, job.partitions) for job in study.jobs if job.stage.name != "encode"]
    return compute_cache_key(
        [__version__, study.sweep.model_dump(mode="json", exclude={"resources", "logging"}), jobs]
    )


def write_tables(status: StudyStatus, directory: Path) -> None:
    """Write one Parquet file per non-empty table of `tables.SCHEMAS` into `directory`, then `run.json`.

    Tables that an earlier call wrote and that now have no rows are removed. No other file is.

    Raises:
        ChecksumError: A partition is corrupt. It has been invalidated, so the next run recomputes it.
    """
    study, job_cells = status.study, _find_job_cells(status.study.graph)
    rows_by_table = _collect_rows(status, job_cells)
    cell_axes = tables.normalize_axis_values([cell.axes for cell in study.cells])
    files = {
        schema.file_name: _serialize_rows(schema, rows, cell_axes)
        for schema in tables.SCHEMAS.values()
        if (rows := rows_by_table[schema.name])
    }
    record: Row = {"format": FORMAT_VERSION, "sweep": study.sweep.model_dump(mode="json")}
    if study.sweep.grid:
        record["cells"] = [{"axes": cell.axes} | _describe_cell(cell) for cell in study.cells]
        record["skipped_alignments"] = [pair._asdict() for pair in study.skipped_alignments]
    else:
        record |= _describe_cell(study.cells[0])
    record["holes"] = _list_incomplete_jobs(status, job_cells)
    record["versions"] = _summarize_versions(rows_by_table[tables.PROVENANCE.name])
    files[_RECORD_NAME] = json.dumps(record, indent=1).encode()
    format_1_names = [_RECORD_NAME, *(tables.SCHEMAS[name].file_name for name in _FORMAT_1_TABLES.split())]
    is_run_directory = (directory / _RECORD_NAME).is_file()
    replace_generated_files(directory, files, _MANIFEST_NAME, format_1_names if is_run_directory else ())
