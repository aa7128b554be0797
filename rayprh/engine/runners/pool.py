"""A runner that keeps its workers between submissions, so that each starts and imports torch once."""

import abc
import dataclasses
import time
from collections.abc import Callable
from typing import Protocol

from rayprh.engine.capacity import Demand
from rayprh.engine.runners.worker import WorkerSettings
from rayprh.engine.scheduling.protocols import ReportResult, Submission
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.stages.job import Job

MAX_IDLE_SECONDS = 60.0  # Of a worker that reserves no resources. It still occupies memory.


class PooledWorker(Protocol):
    """The driver's handle to a long-lived process, or to the processes of one DDP group."""

    def run_item(self, item: WorkItem, settings: WorkerSettings) -> Failure | None:
        """Run `item` and return its failure. Raises if the worker dies."""

    def close(self) -> None:
        """End the worker, without waiting."""


@dataclasses.dataclass(eq=False)
class _PoolEntry:
    worker: PooledWorker
    demand: Demand
    world_size: int
    job: Job
    is_healthy: bool = False
    idle_start_time: float = 0.0


class PoolRunner(abc.ABC):
    """Runs each single-item submission on an idle worker with equal demand, or else on a new one.

    A worker whose item failed is closed, because its process or its node may be the cause. An idle
    worker that reserves Ray resources would block other work, so it is closed unless the next
    submission takes it. In an embedded Ray the scheduler alone limits CPU use: CPU workers reserve
    nothing there, and stay for `MAX_IDLE_SECONDS`.
    """

    def __init__(self, settings: WorkerSettings, is_embedded: bool) -> None:
        self._settings, self._is_embedded = settings, is_embedded
        self._idle_entries: list[_PoolEntry] = []
        self._busy_entries: dict[Submission, _PoolEntry] = {}

    @abc.abstractmethod
    def _create_worker(self, request: Demand, world_size: int) -> PooledWorker:
        """Start `world_size` processes that each reserve `request`, without waiting for them."""

    def _get_request(self, demand: Demand) -> Demand:
        return demand._replace(cpus=0) if self._is_embedded and not demand.gpus else demand

    def _acquire_entry(self, job: Job, demand: Demand, world_size: int) -> _PoolEntry:
        matches = [e for e in self._idle_entries if (e.demand, e.world_size) == (demand, world_size)]
        if not matches:
            worker = self._create_worker(self._get_request(demand), world_size)
            return _PoolEntry(worker, demand, world_size, job)
        # A worker keeps the state of its last job, and the encoder of its last model.
        entry = max(matches, key=lambda entry: (entry.job is job, entry.job.tags.model == job.tags.model))
        self._idle_entries.remove(entry)
        return _PoolEntry(entry.worker, demand, world_size, job)

    def prepare(self, submission: Submission) -> Callable[[ReportResult], None]:
        """Assign a worker to the one item of `submission`."""
        (item,), demand = submission.items, submission.demand
        entry = self._busy_entries[submission] = self._acquire_entry(
            item.job, demand, submission.worker_count
        )

        def run_submission(report_result: ReportResult) -> None:
            failure = entry.worker.run_item(item, self._settings.apply_demand(demand))
            entry.is_healthy = failure is None
            report_result(item, failure)

        return run_submission

    def release(self, submission: Submission) -> None:
        """Make the worker of `submission` idle if its item succeeded, and close it otherwise."""
        entry = self._busy_entries.pop(submission)
        if entry.is_healthy:
            entry.idle_start_time = time.monotonic()
            self._idle_entries.append(entry)
        else:
            entry.worker.close()

    def release_idle(self) -> None:
        """Close the idle workers that reserve resources or have been idle for `MAX_IDLE_SECONDS`."""
        for entry in list(self._idle_entries):
            is_expired = time.monotonic() - entry.idle_start_time > MAX_IDLE_SECONDS
            if is_expired or self._get_request(entry.demand).amount:
                self._idle_entries.remove(entry)
                entry.worker.close()

    def close(self) -> None:
        """Close every idle worker."""
        while self._idle_entries:
            self._idle_entries.pop().worker.close()
