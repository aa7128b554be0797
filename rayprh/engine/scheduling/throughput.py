"""The comparison of measured with estimated throughput during a run."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from rayprh.engine.scheduling.protocols import Submission
from rayprh.engine.timing import TimingModel
from rayprh.engine.work_items import WorkItem
from rayprh.stages.job import Job

_MIN_MEASURED_SECONDS = 600  # Of one stage, summed over its workers, before any warning.
_MIN_RUN_FRACTION = 0.002  # The same, relative to the estimated worker time of the whole run.
_WARNING_RATIO = 1.5


@dataclass
class _Timer:
    """The worker time of one submission up to `last_time`, and its estimate for all items."""

    last_time: float
    estimated_seconds: float
    measured_seconds: float = 0.0


class ThroughputMonitor:
    """Warns through `notify` when a stage's time differs from that of `timing` by over `_WARNING_RATIO`.

    A further warning requires the stage's ratio to change by that factor again. A training is timed
    while it runs, and any other submission when its last item succeeds. `run_seconds` is the estimated
    worker time of the whole run.
    """

    def __init__(self, timing: TimingModel, run_seconds: float, notify: Callable[[str], None]) -> None:
        self._timing, self._notify = timing, notify
        self._min_measured_seconds = max(_MIN_MEASURED_SECONDS, _MIN_RUN_FRACTION * run_seconds)
        self._measured_seconds: dict[str, float] = defaultdict(float)
        self._estimated_seconds: dict[str, float] = defaultdict(float)
        self._reported_ratios: dict[str, float] = {}
        self._timers: dict[Submission, _Timer] = {}
        self._samples: dict[Job, tuple[float | None, float]] = {}  # (time, fraction)

    def start_timing(self, submission: Submission, runner: str, now: float) -> None:
        """Time `submission`, which `runner` starts at `now` without waiting for a node."""
        if (job := submission.items[0].job).stage.runner != "train":
            startup_seconds = submission.worker_count * self._timing.estimate_startup_seconds(
                runner, job, submission.demand
            )
            seconds = sum(item.estimated_seconds for item in submission.items)
            self._timers[submission] = _Timer(now, startup_seconds + seconds)

    def record_result(
        self, submission: Submission, item: WorkItem, now: float, remaining_count: int, succeeded: bool
    ) -> None:
        """Record the end of `item`, which leaves `remaining_count` items in `submission`."""
        self._samples.pop(item.job, None)
        if (timer := self._timers.pop(submission, None)) and succeeded:
            timer.measured_seconds += (now - timer.last_time) * min(
                submission.worker_count, remaining_count + 1
            )
            timer.last_time = now
            if remaining_count:
                self._timers[submission] = timer
            else:
                self._record_interval(item.job.stage.name, timer.measured_seconds, timer.estimated_seconds)

    def record_fraction(self, submission: Submission, job: Job, now: float, fraction: float) -> None:
        """Sample a running training, which has computed `fraction` of its partitions.

        Timing starts at the first change of `fraction`, which excludes node and worker startup.
        """
        sample_time, sample_fraction = self._samples.setdefault(job, (None, fraction))
        if fraction > sample_fraction:
            self._samples[job] = now, fraction
            if sample_time is not None:
                replica_count = submission.worker_count if submission.is_ddp else 1
                seconds = self._timing.estimate_job_seconds(job, submission.demand, replica_count)
                self._record_interval(
                    job.stage.name, now - sample_time, (fraction - sample_fraction) * seconds
                )

    def _record_interval(self, stage: str, measured_seconds: float, estimated_seconds: float) -> None:
        self._measured_seconds[stage] += measured_seconds
        self._estimated_seconds[stage] += estimated_seconds
        if self._measured_seconds[stage] < self._min_measured_seconds or not self._estimated_seconds[stage]:
            return
        ratio = self._measured_seconds[stage] / self._estimated_seconds[stage]
        if not 1 / _WARNING_RATIO < ratio / self._reported_ratios.get(stage, 1.0) < _WARNING_RATIO:
            self._reported_ratios[stage] = ratio
            self._notify(
                f"the {stage} stage is taking {ratio:.1f} times the time estimated from resources.rates; "
                "expect its duration and cost to differ from the estimate by that factor"
            )
