"""The run loop: compute a study's pending jobs on Ray, then write its tables and report."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rayprh.engine.capacity import Capacity
from rayprh.engine.cluster.nodes import RayCluster, get_node_groups
from rayprh.engine.fork_server.control import list_worker_modules
from rayprh.engine.log_files import RunLog, get_log_directory
from rayprh.engine.monitoring.metric_writers import MetricWriter, open_metric_writers
from rayprh.engine.monitoring.monitor import RunMonitor
from rayprh.engine.monitoring.partial_reports import PartialReporter
from rayprh.engine.progress import ProgressDisplay, format_duration
from rayprh.engine.publishing import publish_report
from rayprh.engine.scheduling.event_loop import run_scheduler
from rayprh.engine.scheduling.protocols import BudgetExceededError
from rayprh.engine.scheduling.scheduler import Scheduler
from rayprh.engine.session import open_ray_session
from rayprh.engine.shared_storage import check_nodes
from rayprh.errors import InputError
from rayprh.stages import train
from rayprh.stages.job import Job
from rayprh.store import ChecksumError
from rayprh.store.artifact import FAILURE
from rayprh.study import Study
from rayprh.study.cost_model import Rates, estimate_seconds
from rayprh.study.preflight import run_preflight_checks
from rayprh.study.status import StudyStatus, save_sweep_record

MAX_HOURS_WITHOUT_GPU = 72
PARTIAL_REPORT_MESSAGE = "wrote a partial report to"
_MAX_PRINTED_RESTARTS = 5


class RuntimeLimitError(InputError):
    """Without a GPU, the estimated runtime exceeds `MAX_HOURS_WITHOUT_GPU`."""


def _estimate_remaining_seconds(status: StudyStatus, on_gpu: bool, threads: int = 1) -> dict[Job, float]:
    rates = Rates.from_resources(status.study.sweep.resources)
    return {
        job: estimate_seconds(job, rates, on_gpu, threads) * len(missing) / len(job.partitions)
        for job, missing in status.pending.items()
    }


def check_estimated_runtime(status: StudyStatus, core_count: int) -> None:
    """Raise `RuntimeLimitError` if `core_count` cores are too few, unless `resources.gpus` is 0."""
    seconds = sum(_estimate_remaining_seconds(status, on_gpu=False).values()) / core_count
    if seconds > MAX_HOURS_WITHOUT_GPU * 3600 and status.study.sweep.resources.gpus != 0:
        raise RuntimeLimitError(
            f"with no GPU this would take about {format_duration(seconds)} on {core_count} cores, "
            "so it was not started.\nStart a cluster (`ray up cluster.yaml`), "
            "or choose a smaller preset: --preset laptop, demo or smoke.\n"
            "To run it on this machine anyway, add --set resources.gpus=0."
        )


class Driver:
    """Runs one study. `run_study` describes the arguments."""

    def __init__(
        self,
        study: Study,
        run_directory: Path,
        address: str | None,
        log: RunLog,
        after_publish: Callable[[], None] | None = None,
    ) -> None:
        self._study, self._run_directory, self._address = study, run_directory, address
        self._log, self._after_publish = log, after_publish
        self._writers: list[MetricWriter] | None = None  # None until Ray is connected.
        self._corruptions: set[str] = set()

    def _publish(self, status: StudyStatus) -> None:
        if archive := publish_report(status, self._run_directory):
            self._log.write_message(f"The earlier report is kept in {archive}")
        if self._after_publish:
            self._after_publish()

    def _publish_partial_report(self, reason: str) -> None:
        try:
            self._publish(StudyStatus(self._study))
        except Exception as error:  # The jobs continue, and the final report is attempted again.
            self._corruptions |= {str(error)} if isinstance(error, ChecksumError) else set()
            self._log.write_message(f"cannot write the partial report: {error}", "yellow")
        else:
            self._log.write_message(
                f"{reason}; {PARTIAL_REPORT_MESSAGE} {self._run_directory / 'report.html'}"
            )

    def _connect(self, stack: contextlib.ExitStack, status: StudyStatus) -> None:
        """Open the metric writers and the Ray session in `stack`, unless they are open."""
        if self._writers is None:
            sweep, log_directory = self._study.sweep, get_log_directory(self._run_directory)
            self._writers = open_metric_writers(sweep, self._run_directory)
            for writer in self._writers:
                stack.callback(writer.close)
            filesystem = self._study.store.filesystem
            modules = list_worker_modules(status.pending)
            stack.enter_context(
                open_ray_session(self._address, sweep.resources, filesystem, log_directory, modules)
            )

    def _check_cluster(self, status: StudyStatus) -> Capacity:
        resources = self._study.sweep.resources
        capacity = Capacity.from_node_groups(
            get_node_groups(resources, is_embedded=not self._address), resources
        )
        if not capacity.gpus:
            check_estimated_runtime(status, capacity.cpus)
        location = "on the cluster, with up to" if self._address else "on this machine, with"
        self._log.write_message(
            f"Running {len(status.pending)} jobs {location} {capacity.cpus} cores and {capacity.gpus} GPUs"
        )
        if self._address:
            check_nodes(self._study.store.filesystem)
        return capacity

    def _explain_restarts(self, status: StudyStatus) -> None:
        """Log why each training job that has stored epochs cannot resume from them."""
        trainings = ((job, missing) for job, missing in status.pending.items() if job.stage is train.STAGE)
        explanations = (train.explain_restart(job, missing, self._study.store) for job, missing in trainings)
        for index, explanation in enumerate(filter(None, explanations)):
            (self._log.write_message if index < _MAX_PRINTED_RESTARTS else self._log.write_detail)(
                explanation
            )

    def _execute_jobs(self, status: StudyStatus) -> None:
        """Run the pending jobs of `status` in the open Ray session."""
        from rayprh.engine.runners.runner_set import RunnerSet

        study, store, capacity = self._study, self._study.store, self._check_cluster(status)
        self._explain_restarts(status)
        for job in status.read_failures():  # Of an earlier run.
            store.filesystem.delete(f"{study.get_artifact(job).directory}/{FAILURE}")
        estimates = _estimate_remaining_seconds(status, capacity.gpus > 0, capacity.threads)
        display = ProgressDisplay(
            self._log.console, estimates, capacity.gpus or capacity.cpus / capacity.threads
        )
        reporter = PartialReporter(estimates, lambda env: self._publish_partial_report(f"{env} has results"))
        monitor = RunMonitor(store, self._log, display, self._writers or (), reporter)
        runners = RunnerSet(study, capacity, not self._address, self._run_directory, monitor.record_metrics)
        try:
            with display, RayCluster() as cluster:
                scheduler = Scheduler(
                    status.pending,
                    store,
                    capacity,
                    study.sweep.resources,
                    monitor,
                    cluster,
                    runners.trial_jobs,
                )
                failures = run_scheduler(scheduler, runners.get_runner)
        except BudgetExceededError as error:
            reporter.close()
            self._publish_partial_report("The budget is spent")
            self._log.write_detail(str(error))
            print(f"error: {error}", file=sys.stderr, flush=True)
            sys.exit(1)  # Runner threads are inside Ray calls, which only process exit interrupts.
        runners.close()
        reporter.close()
        self._corruptions |= {failure.cause for failure in failures.values() if failure.kind == "corrupt"}

    def run(self) -> StudyStatus:
        """Compute and publish, and repeat both for as long as a new corrupt partition is found."""
        study = self._study
        with contextlib.ExitStack() as stack:
            while True:
                status, known_corruptions = StudyStatus(study), set(self._corruptions)
                if status.pending:
                    run_preflight_checks(status, download=not self._address)
                save_sweep_record(study)
                if status.pending:
                    self._connect(stack, status)
                    self._execute_jobs(status)
                    status = StudyStatus(study)
                else:
                    job_count = len(study.jobs) - len(status.stopped)
                    self._log.console.print(
                        Text(f"Nothing to compute: {study.store} has all {job_count} jobs.")
                    )
                if self._corruptions != known_corruptions:
                    continue
                try:
                    self._publish(status)
                    return status
                except ChecksumError as error:
                    if str(error) in self._corruptions:
                        raise
                    self._corruptions.add(str(error))
                    self._log.write_message(f"{error}; computing it again", "yellow")


def run_study(
    study: Study,
    run_directory: Path,
    *,
    address: str | None = None,
    console: Console | None = None,
    verbose: bool = False,
    after_publish: Callable[[], None] | None = None,
) -> StudyStatus:
    """Compute the pending jobs of `study`, and write its tables and report to `run_directory`.

    A job that fails is recorded in the store and blocks only its dependents. A corrupt partition is
    invalidated and computed again, once. Ray starts only if a job is pending. SIGINT, SIGTERM and
    reaching `resources.max_dollars` terminate the process.

    Args:
        study: The jobs and their store.
        run_directory: The directory of this sweep's report, logs and metrics.
        address: `auto` or HOST:PORT of a Ray cluster to join. None starts an embedded Ray.
        console: The console for progress output. None disables it.
        verbose: Whether to show every line of the log file on `console` too.
        after_publish: Called after each partial or final report is written.

    Returns:
        The final status. Its `pending` jobs have failed, or depend on one that has.

    Raises:
        InputError: A preflight check failed, or the cluster cannot run the study.
        ChecksumError: A partition that the report reads is corrupt again after its recomputation.
    """
    log = RunLog(run_directory, console or Console(quiet=True), verbose)
    return Driver(study, run_directory, address, log, after_publish).run()
