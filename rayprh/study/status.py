"""The complete and pending jobs of a study, and the reason that each is pending."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rayprh.errors import InputError
from rayprh.stages.job import Job
from rayprh.store import Artifact
from rayprh.store.artifact import FAILURE, MANIFEST
from rayprh.store.model_catalog import flatten_settings
from rayprh.store.sweep_records import write_sweep_record
from rayprh.study.early_stopping import find_stopped_jobs
from rayprh.study.study import Study

_REMOTE_READ_THREADS = 32


def _scan_artifact(artifact: Artifact) -> tuple[set[str], bool]:
    return artifact.list_partitions(), artifact.read_record(MANIFEST) is not None


def _describe_changes(previous_fields: dict[str, Any], current_fields: dict[str, Any]) -> str:
    previous, current = dict(flatten_settings(previous_fields)), dict(flatten_settings(current_fields))
    keys = sorted(key for key in previous.keys() | current.keys() if previous.get(key) != current.get(key))
    settings = [
        f"{key.removeprefix('spec.')}: {previous.get(key)!r:.40} -> {current.get(key)!r:.40}"
        for key in keys
        if not key.startswith("inputs.")
    ]
    if settings:
        return "changed " + "; ".join(settings)
    return "changed input " + ", ".join(key.removeprefix("inputs.") for key in keys) if keys else ""


class StudyStatus:
    """A snapshot of the store for one study.

    Attributes:
        pending: The missing partitions of each job that must run, in topological order. A pruned
            intermediate artifact is pending only if a pending job reads it.
        stopped: The cause of each job that early stopping terminated or skipped. These are not pending.

    Raises:
        InputError: An imported artifact is incomplete.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        artifacts = {job.key: study.get_artifact(job) for job in study.jobs}
        with ThreadPoolExecutor(1 if study.store.filesystem.is_local else _REMOTE_READ_THREADS) as pool:
            scans = dict(zip(artifacts, pool.map(_scan_artifact, artifacts.values()), strict=True))
        self._stored_partitions = {key: partitions for key, (partitions, _) in scans.items()}
        self.stopped = find_stopped_jobs(study, self.get_missing_partitions)
        required_jobs, pending = {entry.job for entry in study.graph.entries} - self.stopped.keys(), {}
        for job in reversed(study.jobs):
            missing, has_manifest = self.get_missing_partitions(job), scans[job.key][1]
            if job in required_jobs and job.partitions and (missing or not has_manifest):
                if job.stage.is_imported:
                    raise InputError(f"the imported {job} is incomplete in {study.store}; import it again")
                pending[job] = missing
                required_jobs.update(job.dependencies if missing else ())
        self.pending: dict[Job, list[str]] = dict(reversed(pending.items()))

    def get_missing_partitions(self, job: Job) -> list[str]:
        """Return the partitions of `job` that were not in the store at the time of the snapshot."""
        return [name for name in job.partitions if name not in self._stored_partitions[job.key]]

    def read_failures(self) -> dict[Job, dict[str, str]]:
        """Read the `cause` and `log` of the latest failure of each pending job that has one."""
        records = ((job, self.study.get_artifact(job).read_record(FAILURE)) for job in self.pending)
        return {job: record for job, record in records if record}

    def explain_pending(self) -> dict[Job, str]:
        """Return why each pending job must run, relative to the latest run of a sweep with this name."""
        record = self.study.store.read_record("sweep", self.study.sweep.name) or {}
        reasons = {}
        for job, missing in self.pending.items():
            previous_fields = record.get("recipes", {}).get(repr(job))
            if previous_fields and (changes := _describe_changes(previous_fields, job.cache_key_fields)):
                reasons[job] = changes
            elif previous_fields or len(missing) < len(job.partitions):
                reasons[job] = f"{len(missing)} of {len(job.partitions)} partitions are missing"
            else:
                reasons[job] = "new"
        return reasons


def save_sweep_record(study: Study) -> None:
    """Record the artifacts that `study` uses, so that `prune` keeps them and `status` can explain changes."""
    directories = (study.get_artifact(job).directory for job in study.jobs)
    key_fields = {repr(job): job.cache_key_fields for job in study.jobs}
    write_sweep_record(study.store, study.sweep.name, study.origin, directories, key_fields)
