"""Write a study's tables and report into its run directory, and archive an earlier run's."""

import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayprh.errors import InputError
from rayprh.store.artifact import compute_digest, parse_record
from rayprh.store.filesystem import write_atomically
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import compute_study_signature, write_tables

PUBLICATION_FILE = "data/publication.json"
REPORT_ENTRIES = ("data", "tables", "figures", "report.html")


def _read_publication(run_directory: Path) -> dict[str, Any]:
    path = run_directory / PUBLICATION_FILE
    return (parse_record(path.read_bytes(), str(path)) if path.is_file() else None) or {}


def _describe_publication(status: StudyStatus) -> dict[str, Any]:
    return {
        "signature": compute_study_signature(status),
        "storage": compute_digest(str(status.study.store).encode()),
        "pending_partitions": sum(max(1, len(missing)) for missing in status.pending.values()),
    }


def archive_superseded_report(run_directory: Path, publication: Mapping[str, Any]) -> Path | None:
    """Copy the report in `run_directory` to `history/`, unless `publication` only adds results to it.

    Returns:
        The copy's directory, or None if no copy was required.
    """
    current = _read_publication(run_directory)
    is_same_run = all(current.get(key, ...) == publication.get(key) for key in ("signature", "storage"))
    markers = [path for name in ("data/run.json", "report.html") if (path := run_directory / name).is_file()]
    if not markers or (is_same_run and publication["pending_partitions"] <= current["pending_partitions"]):
        return None
    sources = [markers[0], *sorted(run_directory.glob("data/*.parquet"))]
    digest = compute_digest("".join(compute_digest(path.read_bytes()) for path in sources).encode())[:8]
    if existing := next(run_directory.glob(f"history/2*-{digest}"), None):
        return existing
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(markers[0].stat().st_mtime))
    staging_directory = run_directory / "history" / f".{digest}.tmp"
    staging_directory.mkdir(parents=True, exist_ok=True)
    for source in (run_directory / name for name in REPORT_ENTRIES):
        if source.is_dir():
            shutil.copytree(source, staging_directory / source.name, dirs_exist_ok=True)
        elif source.is_file():
            shutil.copy2(source, staging_directory)
    return staging_directory.rename(staging_directory.with_name(f"{timestamp}-{digest}"))


def require_results_in_store(status: StudyStatus, run_directory: Path) -> None:
    """Raise `InputError` if rebuilding from `status` would remove results from `run_directory`.

    That indicates a wrong `--storage`: the store has fewer of this study's results, or none at all.
    """
    current, publication = _read_publication(run_directory), _describe_publication(status)
    is_same_study = current.get("signature") == publication["signature"]
    has_fewer_results = is_same_study and publication["pending_partitions"] > current["pending_partitions"]
    jobs = {entry.job for entry in status.study.graph.entries if not entry.job.stage.is_imported}
    is_empty = all(len(status.get_missing_partitions(job)) == len(job.partitions) for job in jobs)
    if (run_directory / "data" / "run.json").is_file() and (has_fewer_results or is_empty):
        raise InputError(
            f"{status.study.store} lacks results that {run_directory} holds, so that was left unchanged; "
            f"pass the run's --storage, or rebuild from its own tables: rayprh report {run_directory}"
        )


def publish_report(status: StudyStatus, run_directory: Path, force: bool = False) -> Path | None:
    """Write the tables and the report of a finished or partial study.

    Nothing is written if `run_directory` already has the complete report of this study, unless `force`.

    Returns:
        The directory under `history/` to which a different, earlier report was copied, or None.

    Raises:
        ChecksumError: A partition is corrupt, and must be recomputed.
    """
    publication, path = _describe_publication(status), run_directory / PUBLICATION_FILE
    has_outputs = all((run_directory / name).exists() for name in REPORT_ENTRIES)
    finished_publication = publication | {"is_built": True}
    if (
        has_outputs
        and not (force or status.pending)
        and _read_publication(run_directory) == finished_publication
    ):
        return None
    from rayprh.report import build_report

    archive = archive_superseded_report(run_directory, publication)
    write_atomically(path, json.dumps(publication).encode())
    write_tables(status, run_directory / "data")
    build_report(run_directory)
    write_atomically(path, json.dumps(finished_publication).encode())
    return archive
