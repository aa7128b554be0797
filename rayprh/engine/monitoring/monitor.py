"""The scheduler's observer: it forwards each event to the store, the log, the display and the writers."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rayprh.engine.log_files import RunLog
from rayprh.engine.monitoring.metric_writers import MetricWriter
from rayprh.engine.monitoring.partial_reports import PartialReporter
from rayprh.engine.progress import ProgressDisplay, format_duration, format_metrics
from rayprh.engine.scheduling.protocols import RunState
from rayprh.engine.work_items import Failure
from rayprh.errors import RayprhError
from rayprh.stages.job import Job
from rayprh.store import Store

_SUMMARY_INTERVAL_SECONDS = 15


class RunMonitor:
    """Implements `Observer`, and receives training metrics through `record_metrics`.

    Args:
        store: Receives each final failure at once, so that `rayprh status` shows it during the run.
        log: The run's log.
        display: The progress of the pending jobs.
        writers: The destinations of metrics.
        reporter: Is notified of each job that ends.
    """

    def __init__(
        self,
        store: Store,
        log: RunLog,
        display: ProgressDisplay,
        writers: Sequence[MetricWriter],
        reporter: PartialReporter,
    ) -> None:
        self._store, self._log, self._display, self._reporter = store, log, display, reporter
        self._writers, self._writer_lock = list(writers), threading.Lock()
        self._dependents: dict[Job, list[Job]] = defaultdict(list)
        for job in display.fractions:
            for dependency in job.dependencies:
                self._dependents[dependency].append(job)
        self._start_times: dict[Job, float] = {}
        self._printed_messages: set[str] = set()
        self._summary_time = time.monotonic()

    def _describe_device(self, job: Job) -> str:
        with contextlib.suppress(OSError, RayprhError):
            if job.cost.gpu_fraction:
                artifact = self._store.get_artifact(job.stage.name, job.key)
                provenance = artifact.read_metadata(job.partitions[-1]).provenance
                return "".join(f", {key} {value}" for key, value in provenance.items() if key != "versions")
        return ""

    def on_progress(self, job: Job, fraction: float) -> None:
        """Record that `fraction` of `job` is stored."""
        if job in self._display.fractions:
            self._display.fractions[job] = fraction
        if fraction == 1:
            duration = format_duration(time.monotonic() - self._start_times.get(job, time.monotonic()))
            self._log.write_detail(f"finished {job} in {duration}{self._describe_device(job)}")
            self._reporter.record_ended_jobs([job])

    def _remove_with_dependents(self, job: Job) -> None:
        removed_jobs, stack = [], [job]
        while stack:
            if self._display.fractions.pop(current := stack.pop(), None) is not None:
                removed_jobs.append(current)
                stack += self._dependents[current]
        self._reporter.record_ended_jobs(removed_jobs)

    def on_failure(self, job: Job, failure: Failure, is_final: bool) -> None:
        """Show and log `failure`, and record it in the store if it is final."""
        if failure.kind == "stopped":
            message, style = f"{job}: {failure.cause}", ""
        elif failure.kind == "corrupt":
            message, style = f"{job} will be recomputed: {failure.cause}", "yellow"
        elif is_final:
            message, style = f"{job} failed: {failure.cause}", "red"
        else:
            message, style = f"{job} will be retried: {failure.cause}", "yellow"
        if is_final and failure.kind != "stopped":
            with contextlib.suppress(OSError, RayprhError):  # The store may be the cause of the failure.
                self._store.get_artifact(job.stage.name, job.key).record_failure(failure.cause, failure.log)
        if is_final and failure.kind != "corrupt":
            self._remove_with_dependents(job)
        if message not in self._printed_messages:  # Every item of a lost submission has the same message.
            self._printed_messages.add(message)
            self._log.write_message(message, style)
            if failure.log:
                self._log.write_detail(failure.log.rstrip())

    def on_tick(self, state: RunState) -> None:
        """Update the display, and log a summary every `_SUMMARY_INTERVAL_SECONDS`."""
        self._display.state, now = state, time.monotonic()
        for job in state.running_jobs:
            if job not in self._start_times:
                self._start_times[job] = now
                self._log.write_detail(f"started {job}")
        if now - self._summary_time >= _SUMMARY_INTERVAL_SECONDS:
            self._summary_time = now
            write = self._log.write_detail if self._log.console.is_terminal else self._log.write_message
            write(self._display.format_text())

    def on_warning(self, text: str) -> None:
        """Show and log a warning."""
        self._log.write_message(text, "yellow")

    def get_fraction_done(self, job: Job) -> float:
        """Return the completed fraction of `job`, including the epochs of a running training."""
        return self._display.fractions.get(job, 0.0)

    def record_metrics(self, job: Job, metrics: Mapping[str, float]) -> None:
        """Show and write one report of `job`. It may be called from any thread."""
        latest_metrics = {**self._display.metrics.get(job, {}), **metrics}
        if "train_loss" in metrics:
            latest_metrics["loss"] = metrics["train_loss"]
        self._display.metrics[job] = latest_metrics
        if "epoch" in metrics:
            self._log.write_detail(f"{job}: {format_metrics(latest_metrics)}")
        if "epoch" in metrics and job.stage.runner == "train" and job in self._display.fractions:
            first_epoch = job.continues.get_number(job.continues.partitions[-1]) if job.continues else 0
            epoch_count = max(1, job.get_number(job.partitions[-1]) - first_epoch)
            self._display.fractions[job] = min(0.99, max(0.0, (metrics["epoch"] - first_epoch) / epoch_count))
        scalars = {name: value for name, value in metrics.items() if name != "step"}
        with self._writer_lock:
            for writer in list(self._writers):
                try:
                    writer.write_metrics(job, int(metrics.get("step", 0)), scalars)
                except Exception as error:  # Logging must not end a training.
                    self._writers.remove(writer)
                    self.on_warning(f"{type(writer).__name__} is disabled for the rest of the run: {error}")
