"""The jobs of a study, and the table to which each contributes rows."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rayprh.errors import InputError
from rayprh.stages.job import Job

MAX_JOBS = 200_000


class Entry(NamedTuple):
    """Partitions of a job that supply rows of a table, with the columns that identify those rows."""

    table: str
    job: Job
    tags: Mapping[str, Any]
    partition_tags: Mapping[str, Mapping[str, Any]]


class Graph:
    """A study's jobs in topological order, without duplicates.

    Attributes:
        directory: The base of the sweep's relative paths.
        entries: The registered table rows.
        cell_index: The grid cell whose jobs are being added, or None outside a grid cell.
        cell_label: That cell's axis values. They, or else the key, distinguish jobs with equal labels.
    """

    def __init__(self, directory: Path = Path()) -> None:
        self.directory = directory
        self.entries: list[Entry] = []
        self.cell_index: int | None = None
        self.cell_label = ""
        self._jobs: dict[tuple[str, tuple[str, ...]], Job] = {}
        self._latest_jobs: dict[str, tuple[Job, int | None]] = {}  # By key, with the cell that added each.
        self._display_names: set[str] = set()

    @property
    def jobs(self) -> list[Job]:
        """Every job, after its dependencies."""
        return list(self._jobs.values())

    def add(self, job: Job) -> Job:
        """Add `job`, and return the graph's instance of it, which callers must use from then on.

        Raises:
            InputError: The graph would exceed `MAX_JOBS`.
        """
        if existing := self._jobs.get((job.key, job.partitions)):
            return existing
        if len(self._jobs) >= MAX_JOBS:
            raise InputError(
                f"this sweep has more than {MAX_JOBS:,} jobs; split it into sweeps that share a store"
            )
        if repr(job) in self._display_names:
            label = f"{job.label} ({self.cell_label or job.key[:8]})"
            job = dataclasses.replace(job, label=label)
        latest, latest_cell = self._latest_jobs.get(job.key, (None, self.cell_index))
        if latest_cell != self.cell_index and job.continues is None:
            # Cells that differ in epochs or tasks share an artifact, so their jobs must run sequentially.
            job = dataclasses.replace(job, continues=latest)
        self._jobs[job.key, job.partitions], self._latest_jobs[job.key] = job, (job, self.cell_index)
        self._display_names.add(repr(job))
        return job

    def register_table_rows(
        self,
        table: str,
        job: Job,
        tags: Mapping[str, Any],
        partition_tags: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Register partitions of `job` as rows of `table`.

        Every row gets the columns `tags`, and `cell` in a grid. `partition_tags` selects the
        partitions, by default all, and maps each to its additional columns.
        """
        if self.cell_index is not None:
            tags = {**tags, "cell": self.cell_index}
        self.entries.append(Entry(table, job, tags, partition_tags or {name: {} for name in job.partitions}))
