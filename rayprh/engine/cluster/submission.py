"""Run a study as a Ray job: submit it or attach to it, stream its log, and download its report."""

import asyncio
import functools
import shlex
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console

from rayprh.engine.cluster.address import JobsCluster
from rayprh.engine.cluster.connection import open_jobs_client
from rayprh.engine.cluster.report_transfer import ReportArchive
from rayprh.engine.cluster.working_directory import build_working_directory
from rayprh.engine.driver import PARTIAL_REPORT_MESSAGE, run_study
from rayprh.engine.shared_storage import delete_sentinel, require_sentinel, write_sentinel
from rayprh.errors import InputError, RayprhError
from rayprh.store import compute_cache_key
from rayprh.store.filesystem import FileSystem
from rayprh.study import Study
from rayprh.study.preflight import run_preflight_checks
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import compute_study_signature

if TYPE_CHECKING:
    from ray.job_submission import JobDetails, JobSubmissionClient

_REATTACH_HINT = "The job continues, and the same command attaches to it again."


class JobResult(NamedTuple):
    """The exit code for the submitting command, and whether the job produced a report."""

    exit_code: int
    has_report: bool


def check_storage(location: str, cluster: JobsCluster) -> None:
    """Raise `InputError` if the store `location` has credentials, or `cluster` cannot reach it."""
    filesystem = FileSystem(location)
    if filesystem.has_secrets:
        raise InputError(
            "a job's command is visible to every user of the cluster, so --storage cannot hold credentials; "
            "give the nodes a role, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in their environment"
        )
    if filesystem.is_local and cluster.storage and cluster.file:
        raise InputError(
            f"the nodes of {cluster.name} cannot reach the directory {filesystem}; "
            "omit --storage to use the cluster's bucket, or add --address local"
        )


def _find_running_job(client: "JobSubmissionClient", prefix: str) -> str | None:
    job_ids = (job.submission_id for job in client.list_jobs() if not job.status.is_terminal())
    return next((job_id for job_id in job_ids if job_id and job_id.startswith(prefix)), None)


def _stream_job_log(
    client: "JobSubmissionClient", job_id: str, console: Console, download_report: Callable[[], object]
) -> "JobDetails":
    """Print the job's log until the job ends, and download each partial report that the log announces."""

    async def print_log() -> None:
        async for text in client.tail_job_logs(job_id):
            console.print(text, end="")
            if PARTIAL_REPORT_MESSAGE in text:
                try:
                    await asyncio.to_thread(download_report)
                except Exception as error:  # The job continues, and its final report is downloaded later.
                    console.print(f"cannot download the partial report: {error}")

    while True:
        asyncio.run(print_log())
        if (details := client.get_job_info(job_id)).status.is_terminal():
            return details


def run_as_job(
    status: StudyStatus,
    base_directory: Path,
    cluster: JobsCluster,
    run_directory: Path,
    console: Console,
    verbose: bool = False,
) -> JobResult:
    """Submit the study of `status` to `cluster`, unless it is running there, and wait for the job to end.

    Args:
        status: The study and its pending jobs.
        base_directory: The directory that the sweep's relative paths start from.
        cluster: The cluster to submit to.
        run_directory: The directory into which the job's report is extracted.
        console: The console that prints the job's log.
        verbose: Whether a newly submitted job runs with `--verbose`.

    Raises:
        RayprhError: The submission failed, or the connection was lost.
    """
    from aiohttp import ClientError

    sweep, filesystem = status.study.sweep, status.study.store.filesystem
    run_preflight_checks(status, download=False)
    # The name excludes `resources`, because two jobs for one study would duplicate each other's work.
    name = f"{sweep.slug}-{compute_cache_key([compute_study_signature(status), filesystem.uri])[:12]}"
    archive = ReportArchive(filesystem, name)
    with tempfile.TemporaryDirectory(prefix="rayprh-job-") as working_directory:
        command = [
            "python",
            "-m",
            "rayprh",
            "run",
            str(build_working_directory(sweep, base_directory, Path(working_directory))),
        ]
        command += ["--storage", filesystem.uri, "--address", "auto", "--archive", name]
        command += ["--verbose"] if verbose else []
        console.print(f"Connecting to {cluster.name}; results are stored in {filesystem}")
        with open_jobs_client(cluster) as client:
            job_id = None
            try:
                if job_id := _find_running_job(client, name):
                    console.print(f"Following job {job_id}, which is already running on {cluster.name}")
                else:
                    write_sentinel(filesystem, name)
                    archive.clear()
                    job_id = client.submit_job(
                        entrypoint=shlex.join(command),
                        submission_id=f"{name}-{uuid.uuid4().hex[:6]}",
                        runtime_env={"working_dir": working_directory},
                    )
                    console.print(f"Submitted job {job_id} to {cluster.name}; Ctrl-C leaves it running")
                details = _stream_job_log(
                    client, job_id, console, lambda: archive.download_report(run_directory)
                )
            except KeyboardInterrupt:
                if job_id:
                    console.print(
                        f"\nDetached. {_REATTACH_HINT} To end it: `ray job stop {job_id}` on the head."
                    )
                raise
            except (OSError, RuntimeError, ClientError) as error:
                if job_id:
                    raise RayprhError(f"lost the connection to {cluster.name}. {_REATTACH_HINT}") from error
                raise RayprhError(f"cannot submit a job to {cluster.name}: {error}") from error
    has_report, exit_code = archive.download_report(run_directory), details.driver_exit_code
    if details.status == "SUCCEEDED":
        return JobResult(0, has_report)
    if exit_code not in (1, 2):  # With these codes, the driver has printed the cause.
        cause = (details.message or "").partition(", last available logs")[0]
        console.print(f"Job {job_id} ended as {details.status}: {cause}\nThe same command resumes it.")
    return JobResult(2 if exit_code == 2 else 1, has_report)


def run_submitted_study(
    study: Study, name: str, run_directory: Path, console: Console, verbose: bool
) -> StudyStatus:
    """On the head node, run the job `name` that `run_as_job` submitted, and upload each of its reports.

    Raises:
        InputError: The head node and the submitting machine use different stores.
    """
    filesystem = study.store.filesystem
    require_sentinel(filesystem.uri, name)
    delete_sentinel(filesystem, name)
    upload_report = functools.partial(ReportArchive(filesystem, name).upload_report, run_directory)
    return run_study(
        study, run_directory, address="auto", console=console, verbose=verbose, after_publish=upload_report
    )
