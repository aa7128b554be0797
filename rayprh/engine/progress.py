"""The progress display: a bar per stage, a line per running training job, GPUs, cost and remaining time."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rayprh.engine.scheduling.protocols import RunState
from rayprh.stages.job import Job

_PRIOR_SECONDS = 60  # The elapsed time at which measured and estimated throughput have equal weight.
_MAX_TRAINING_LINES = 8


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which it has at least two, such as "3.5 h"."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.{1 if seconds < 10 * unit_seconds else 0}f} {unit}"
    return f"{seconds:.0f} s"


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Return the epoch, losses and throughput among the `metrics` of a training job."""
    templates = {
        "epoch": "epoch {:.0f}",
        "loss": "loss {:.4g}",
        "val_loss": "validation loss {:.4g}",
        "windows_per_second": "{:,.0f} windows/s",
    }
    return ", ".join(
        template.format(metrics[name]) for name, template in templates.items() if name in metrics
    )


class ProgressDisplay:
    """The state of a run, rendered on `console` while the context is active if that is a terminal.

    Args:
        console: The output console.
        estimated_seconds: The time of each pending job on one worker.
        worker_count: The number of workers that share the jobs.

    Attributes:
        fractions: The completed fraction of each job. A failed or skipped job is removed.
        metrics: The latest value of each metric of each training job.
        state: The running jobs, GPU counts and accumulated cost.
    """

    def __init__(self, console: Console, estimated_seconds: Mapping[Job, float], worker_count: float) -> None:
        self.fractions = dict.fromkeys(estimated_seconds, 0.0)
        self.metrics: dict[Job, Mapping[str, float]] = {}
        self.state = RunState([], 0, 0, 0.0)
        self._console, self._estimated_seconds, self._worker_count = console, estimated_seconds, worker_count
        self._start_time = time.monotonic()
        self._live = Live(console=console, get_renderable=self.render, refresh_per_second=1, transient=True)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._live.stop()

    def _format_summary(self) -> str:
        jobs = [(fraction, self._estimated_seconds[job]) for job, fraction in self.fractions.copy().items()]
        total_seconds = sum(seconds for _, seconds in jobs) or 1.0
        done_seconds = sum(fraction * seconds for fraction, seconds in jobs)
        elapsed_seconds = time.monotonic() - self._start_time
        time_ratio = (elapsed_seconds + _PRIOR_SECONDS) / (done_seconds + _PRIOR_SECONDS * self._worker_count)
        remaining = format_duration((total_seconds - done_seconds) * time_ratio)
        summary = f"{done_seconds / total_seconds:.0%} in {format_duration(elapsed_seconds)}"
        summary += f", about {remaining} left"
        if self.state.live_gpus or self.state.requested_gpus:
            summary += f"; GPUs: {self.state.live_gpus:g} live, {self.state.requested_gpus:g} requested"
        return summary + (f"; ${self.state.dollars:,.2f} spent" if self.state.dollars >= 0.01 else "")

    def _format_trainings(self) -> list[str]:
        jobs = [job for job in self.state.running_jobs if job in self.metrics]
        return [f"  {job}: {format_metrics(self.metrics[job])}" for job in jobs[:_MAX_TRAINING_LINES]]

    def format_text(self) -> str:
        """Return the state as plain text, for a log."""
        counts = Counter(job.stage.name for job in self.state.running_jobs)
        running = ", ".join(f"{stage} {count}" for stage, count in counts.items()) or "nothing yet"
        return "\n".join([f"{self._format_summary()}; running: {running}", *self._format_trainings()])

    def render(self) -> RenderableType:
        """Return the state for a terminal."""
        fractions_by_stage = defaultdict(list)
        for job, fraction in self.fractions.copy().items():
            fractions_by_stage[job.stage.name].append(fraction)
        table = Table.grid(padding=(0, 2))
        for stage, fractions in fractions_by_stage.items():
            labels = ", ".join(job.label for job in self.state.running_jobs if job.stage.name == stage)
            table.add_row(
                stage,
                ProgressBar(len(fractions), sum(fractions), width=24),
                f"{fractions.count(1.0)}/{len(fractions)}",
                Text(labels[: max(0, self._console.width - 52)], "dim", no_wrap=True),
            )
        return Group(table, *map(Text, self._format_trainings()), Text(self._format_summary()))
