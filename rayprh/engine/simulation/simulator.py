"""The event loop of the simulation: it substitutes for the runners, the observer and the store."""

import heapq
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self, cast

from rayprh.config import Resources
from rayprh.engine.capacity import Capacity, Demand
from rayprh.engine.scheduling.batching import get_batch_policy
from rayprh.engine.scheduling.protocols import RunState, Submission
from rayprh.engine.scheduling.scheduler import Scheduler
from rayprh.engine.simulation.result import SimulationResult
from rayprh.engine.simulation.virtual_cluster import ClusterModel, VirtualCluster, VirtualNode
from rayprh.engine.timing import Loader, TimingModel
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.errors import RayprhError
from rayprh.stages.job import Job
from rayprh.store import Store

type InjectFailure = Callable[[WorkItem, str, float], Failure | None]

# The autoscaler steps often while the cluster is reacting to an event, and rarely otherwise.
_ACTIVE_TICK_SECONDS, _IDLE_TICK_SECONDS, _ACTIVE_PERIOD_SECONDS = 30.0, 600.0, 1200.0
_STALL_TIMEOUT_SECONDS = 7 * 86400
_FAILURE_SECONDS = 1.0
_INTERRUPTION_FAILURE = Failure("lost", "the node was interrupted", "")


@dataclass(eq=False)
class _Worker:
    """One independent worker of a submission, or all the ranks of a DDP submission."""

    submission: Submission
    queue: deque[WorkItem]  # Shared by the submission's workers.
    demand: Demand
    node: VirtualNode | None = None
    item: WorkItem | None = None
    assignment_time: float = 0.0
    item_start_time: float = 0.0  # After the worker's startup.
    is_stopped: bool = False


class _VirtualStore:
    """The parts of `Store`, `FileSystem` and `Artifact` that the scheduler uses. It writes nothing."""

    def __init__(self, is_local: bool) -> None:
        self.is_local, self.filesystem = is_local, self
        self.checkpoints: dict[str, str] = {}  # The name of each artifact's latest checkpoint, by key.
        self._key = ""

    def get_artifact(self, stage: str, key: str) -> Self:
        self._key = key
        return self

    def list_partitions(self) -> set[str]:
        return {self.checkpoints.get(self._key, "")}

    def write_manifest(self, *arguments: object) -> None:
        pass


class RunSimulator:
    """Simulates one run.

    Args:
        pending: The missing partitions of each job, in dependency order.
        resources: Limits, prices and assumed rates.
        cluster: The nodes.
        checkpoint_seconds: The interval between a training's checkpoints.
        loader: How features are downloaded.
        inject_failure: `inject_failure(item, node_id, time)` returns the failure of an attempt, or None.

    Attributes:
        timing: The durations that the simulated workers take. The scheduler has its own estimates.
        result: The outcome so far.
    """

    def __init__(
        self,
        pending: Mapping[Job, list[str]],
        resources: Resources,
        cluster: ClusterModel,
        checkpoint_seconds: float = 300.0,
        loader: Loader | None = None,
        inject_failure: InjectFailure | None = None,
    ) -> None:
        self.result, self._now = SimulationResult(), 0.0
        self._resources, self._checkpoint_seconds, self._inject_failure = (
            resources,
            checkpoint_seconds,
            inject_failure,
        )
        self.timing = TimingModel(resources, cluster.is_store_remote, loader or Loader())
        self._cluster, self._store = (
            VirtualCluster(cluster, resources),
            _VirtualStore(not cluster.is_store_remote),
        )
        self._interruption_rate = cluster.is_autoscaled * resources.rates.interruptions_per_node_day / 86400
        self._expected_interruptions, self._random = 0.5, random.Random(0)
        self._events: list[tuple[float, int, _Worker, Failure | None]] = []
        self._event_numbers = itertools.count()
        self._workers: dict[Submission, list[_Worker]] = {}
        self._unplaced_workers: list[_Worker] = []
        self._job_seconds: dict[tuple[Job, int], float] = {}
        self._checkpoint_fractions: dict[Job, float] = defaultdict(float)
        self._training_workers: dict[Job, _Worker] = {}
        self._last_event_time = 0.0
        self.capacity = Capacity.from_node_groups(cluster.groups, resources)
        self.scheduler = Scheduler(
            pending, cast(Store, self._store), self.capacity, resources, self, self._cluster
        )

    def on_progress(self, job: Job, fraction: float) -> None:
        """Record the time at which `job` finishes."""
        if fraction == 1:
            self.result.finish_times[job] = self._now

    def on_failure(self, job: Job, failure: Failure, is_final: bool) -> None:
        """Do nothing: the scheduler keeps the final failures."""

    def on_tick(self, state: RunState) -> None:
        """Do nothing: a simulation has no display."""

    def on_warning(self, text: str) -> None:
        """Record a warning."""
        self.result.notices.append(text)

    def get_fraction_done(self, job: Job) -> float:
        """Return the fraction of `job` that is computed, including the progress of its running item."""
        fraction = self._checkpoint_fractions[job]
        if worker := self._training_workers.get(job):
            elapsed_seconds = max(0.0, self._now - worker.item_start_time)
            fraction += elapsed_seconds / self._get_job_seconds(job, worker.submission)
        return fraction

    def run(self) -> SimulationResult:
        """Run the scheduler to its end.

        Raises:
            BudgetExceededError: The spend reached `resources.max_dollars`.
            RayprhError: Work is pending, but no node can run it.
        """
        tick_time = last_tick_time = 0.0
        self.scheduler.advance_clock(0.0)
        while not self.scheduler.is_finished:
            for submission in self.scheduler.create_submissions():
                self._add_workers(submission)
            self._place_workers()
            if self._now >= tick_time:
                self._interrupt_nodes(self._now - last_tick_time)
                self._cluster.update_nodes(self._now, [worker.demand for worker in self._unplaced_workers])
                self._place_workers()
                self.scheduler.report_state()
                last_tick_time = self._now
            is_active = self._now - self._last_event_time < _ACTIVE_PERIOD_SECONDS
            tick_time = last_tick_time + (_ACTIVE_TICK_SECONDS if is_active else _IDLE_TICK_SECONDS)
            tick_time = max(self._now, min(tick_time, self._cluster.get_next_join_time()))
            if not self._events and self._now - self._last_event_time > _STALL_TIMEOUT_SECONDS:
                raise RayprhError("the simulated run cannot finish: no available node fits its pending work")
            self._now = min(tick_time, self._events[0][0]) if self._events else tick_time
            self.scheduler.advance_clock(self._now)
            while self._events and self._events[0][0] <= self._now:
                self._last_event_time, _, worker, failure = heapq.heappop(self._events)
                if not worker.is_stopped:
                    self._finish_item(worker, failure)
        result, cluster = self.result, self._cluster
        cluster.shut_down(self._now)
        result.wall_seconds, result.failures = self._now, self.scheduler.failures
        result.gpu_seconds, result.peak_gpus = cluster.gpu_seconds, cluster.peak_gpus
        result.worker_dollars, result.head_dollars = cluster.worker_dollars, cluster.head_dollars
        return result

    def _add_workers(self, submission: Submission) -> None:
        queue, demand, count = deque(submission.items), submission.demand, submission.worker_count
        if submission.is_ddp:
            demand, count = demand._replace(cpus=count * demand.cpus, gpus=count * demand.gpus), 1
        self._workers[submission] = [_Worker(submission, queue, demand) for _ in range(count)]
        self._unplaced_workers += self._workers[submission]

    def _place_workers(self) -> None:
        workers, self._unplaced_workers, unplaceable_demands = self._unplaced_workers, [], set()
        for worker in workers:
            if worker.is_stopped:
                continue
            if not worker.queue:
                self._stop_worker(worker)
            elif worker.demand not in unplaceable_demands and (
                node := self._cluster.place_worker(worker.demand)
            ):
                worker.node, job = node, worker.queue[0].job
                runner = get_batch_policy(job, worker.submission.demand, self._resources).runner
                self._start_item(worker, self.timing.estimate_startup_seconds(runner, job, worker.demand))
            else:
                unplaceable_demands.add(worker.demand)
                self._unplaced_workers.append(worker)

    def _get_job_seconds(self, job: Job, submission: Submission) -> float:
        replica_count = submission.worker_count if submission.is_ddp else 1
        if (job, replica_count) not in self._job_seconds:
            self._job_seconds[job, replica_count] = self.timing.estimate_job_seconds(
                job, submission.demand, replica_count
            )
            self.result.replica_counts[job] = max(replica_count, self.result.replica_counts.get(job, 1))
        return self._job_seconds[job, replica_count]

    def _get_item_fraction(self, item: WorkItem) -> float:
        """Return the fraction of its job that `item` has left to compute."""
        job = item.job
        if not job.cost.epochs:
            return len(item.partitions) / len(job.partitions)
        if item.partitions[-1] == job.partitions[-1]:
            return 1.0 - self._checkpoint_fractions[job]
        remaining_epochs = job.get_number(job.partitions[-1]) - job.get_number(item.partitions[-1])
        return max(0.0, 1.0 - remaining_epochs / job.cost.epochs - self._checkpoint_fractions[job])

    def _start_item(self, worker: _Worker, delay_seconds: float) -> None:
        assert worker.node is not None
        worker.item, worker.item_start_time = worker.queue.popleft(), self._now + delay_seconds
        worker.assignment_time = self._now
        item, node_id = worker.item, worker.node.node.node_id
        self.result.start_times.setdefault(item.job, self._now)
        if item.job.cost.epochs:
            self._training_workers[item.job] = worker
        seconds = self._get_item_fraction(item) * self._get_job_seconds(item.job, worker.submission)
        if failure := self._inject_failure and self._inject_failure(item, node_id, self._now):
            failure, seconds = failure._replace(node_id=node_id), _FAILURE_SECONDS
        heapq.heappush(
            self._events,
            (worker.item_start_time + seconds, next(self._event_numbers), worker, failure or None),
        )

    def _finish_item(self, worker: _Worker, failure: Failure | None) -> None:
        assert worker.item is not None
        self._record_item_end(worker)
        if worker.item.job.cost.epochs and not failure:
            self._checkpoint_fractions[worker.item.job] += self._get_item_fraction(worker.item)
        self.scheduler.handle_result(worker.submission, worker.item, failure)
        if worker.queue:
            self._start_item(worker, 0.0)
        else:
            self._stop_worker(worker)

    def _record_item_end(self, worker: _Worker) -> None:
        if worker.item:
            self._training_workers.pop(worker.item.job, None)
            self.result.busy_seconds[worker.item.job] += (
                self._now - worker.assignment_time
            ) * worker.demand.amount

    def _stop_worker(self, worker: _Worker) -> None:
        worker.is_stopped = True
        if worker.node:
            self._cluster.release_worker(worker.node, worker.demand, self._now)
        workers = self._workers[worker.submission]
        workers.remove(worker)
        if not workers:
            del self._workers[worker.submission]
            self.scheduler.handle_end(worker.submission, _INTERRUPTION_FAILURE)

    def _interrupt_nodes(self, elapsed_seconds: float) -> None:
        """Terminate a random worker node each time the expected number of interruptions reaches one."""
        nodes = (
            [node for node in self._cluster.live_nodes if node.node.cpus] if self._interruption_rate else []
        )
        self._expected_interruptions += len(nodes) * self._interruption_rate * elapsed_seconds
        if self._expected_interruptions < 1 or not nodes:
            return
        self._expected_interruptions -= 1
        self._last_event_time = self._now
        self.result.interruption_count += 1
        node = self._random.choice(nodes)
        # The loss of one worker ends its whole submission, as it does in Ray Data.
        for workers in [
            list(group) for group in self._workers.values() if any(w.node is node for w in group)
        ]:
            for worker in workers:
                self._record_item_end(worker)
                self._save_checkpoint(worker)
                self._stop_worker(worker)
        self._cluster.terminate_node(node, self._now)

    def _save_checkpoint(self, worker: _Worker) -> None:
        """Keep the progress that an interrupted training had checkpointed."""
        if worker.item and (job := worker.item.job).cost.epochs:
            elapsed_seconds = max(0.0, self._now - worker.item_start_time)
            saved_seconds = elapsed_seconds - elapsed_seconds % self._checkpoint_seconds
            self._checkpoint_fractions[job] += saved_seconds / self._get_job_seconds(job, worker.submission)
            self._store.checkpoints[job.key] = str(self._checkpoint_fractions[job])
