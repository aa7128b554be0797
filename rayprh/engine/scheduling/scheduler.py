"""The dependency scheduler: a state machine with no threads and no clock of its own.

Work is admitted only while it fits in the cluster. Ray's libraries hold resources while they wait for
more, so submitting everything at once would deadlock them against each other.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from rayprh.config import Resources
from rayprh.engine.capacity import Capacity, Pool
from rayprh.engine.scheduling.batching import MAX_SUBMISSIONS
from rayprh.engine.scheduling.cluster_monitor import NODE_TIMEOUT_SECONDS, ClusterMonitor
from rayprh.engine.scheduling.priorities import LONG_JOB_SECONDS, Phase, plan_jobs
from rayprh.engine.scheduling.protocols import Cluster, Observer, RunState, Submission
from rayprh.engine.scheduling.ready_queue import ReadyQueue
from rayprh.engine.scheduling.retries import RetryPolicy
from rayprh.engine.scheduling.throughput import ThroughputMonitor
from rayprh.engine.timing import TimingModel
from rayprh.engine.work_items import Failure, WorkItem, split_job
from rayprh.stages.job import Job
from rayprh.store import Store


class Scheduler:
    """Decides what runs next. `run_scheduler` drives it in real time, and the simulation in virtual time.

    A driver repeats three steps until `is_finished`: `advance_clock`, then `handle_result` and
    `handle_end` for each event, then `create_submissions`.

    Args:
        pending: The missing partitions of each job, in dependency order.
        store: Receives each job's manifest.
        capacity: The cluster at its maximum size.
        resources: Limits, retries and prices.
        observer: Receives progress, failures and warnings.
        cluster: The live nodes.
        trial_jobs: The trainings that run as Tune trials, with early stopping.

    Attributes:
        failures: The final failure of each failed job.
        stopped_jobs: The jobs that were stopped early. Their dependents are skipped.
        monitor: The live nodes and the cost.
    """

    def __init__(
        self,
        pending: Mapping[Job, list[str]],
        store: Store,
        capacity: Capacity,
        resources: Resources,
        observer: Observer,
        cluster: Cluster,
        trial_jobs: Collection[Job] = (),
    ) -> None:
        self.failures: dict[Job, Failure] = {}
        self.stopped_jobs: set[Job] = set()
        self.monitor = ClusterMonitor(cluster, capacity, resources, observer.on_warning)
        self._pending, self._store, self._capacity = pending, store, capacity
        self._observer, self._cluster = observer, cluster
        timing = TimingModel(resources, is_store_remote=not store.filesystem.is_local)
        self._plans = plan_jobs(pending, capacity, timing, trial_jobs)
        self._retries = RetryPolicy(resources, store.filesystem.is_local)
        run_seconds = sum(plan.seconds for plan in self._plans.values())
        self._throughput = ThroughputMonitor(timing, run_seconds, observer.on_warning)
        self._missing_partitions = {job: set(partitions) for job, partitions in pending.items()}
        self._pending_dependencies = {job: {d for d in job.dependencies if d in pending} for job in pending}
        self._dependents: dict[Job, list[Job]] = defaultdict(list)
        for job, dependencies in self._pending_dependencies.items():
            for dependency in dependencies:
                self._dependents[dependency].append(job)
        self._ready = ReadyQueue(self._plans)
        self._delayed_items: list[tuple[float, WorkItem]] = []
        self._unreported_items: dict[Submission, set[WorkItem]] = {}
        self._unstarted_main_trainings = {
            job
            for job, plan in self._plans.items()
            if plan.phase == Phase.MAIN and job.stage.runner == "train"
        }
        self._used: dict[Pool, float] = {"cpu": 0.0, "gpu": 0.0}
        self._submission_counts: Counter[str] = Counter()
        self._ddp_gpus = 0  # Of running submissions.
        self._ddp_request_times: dict[Job, float] = {}  # Of the jobs that are waiting for a DDP node.
        self._now = 0.0
        for job in [job for job in pending if not self._pending_dependencies[job]]:
            self._enqueue_job(job)

    @property
    def is_finished(self) -> bool:
        """Whether every job has finished, failed, or is blocked by a failure."""
        return not (self._ready or self._unreported_items or self._delayed_items)

    @property
    def requested_gpus(self) -> float:
        """The GPUs of running submissions and of jobs that are waiting for a DDP node."""
        return self._used["gpu"] + sum(self._plans[job].replica_count for job in self._ddp_request_times)

    def advance_clock(self, now: float) -> None:
        """Set the time to `now` seconds, read the live nodes, and requeue the retries that are due.

        Raises:
            BudgetExceededError: The cost has reached `resources.max_dollars`.
        """
        self._now = now
        self.monitor.refresh(now)
        for due_time, item in self._delayed_items:
            if due_time <= now:
                self._ready.add_items(item.job, [item])
        self._delayed_items = [entry for entry in self._delayed_items if entry[0] > now]

    def create_submissions(self) -> list[Submission]:
        """Return the submissions that fit now. The caller must start each, and later call `handle_end`."""
        request_times, self._ddp_request_times = self._ddp_request_times, {}
        submissions = [
            *self._fill_pool("gpu", self.monitor.gpu_limit, request_times),
            *self._fill_pool("cpu", self._capacity.cpus, request_times),
        ]
        if self._capacity.has_ddp_pool:
            ddp_gpus = self._ddp_gpus + self.requested_gpus - self._used["gpu"]
            self._cluster.request_ddp_nodes(math.ceil(ddp_gpus / self._capacity.node_gpus))
        self.monitor.record_request(self._now, self.requested_gpus)
        return submissions

    def report_state(self) -> None:
        """Pass the run's state to the observer, and sample the throughput of running trainings."""
        jobs: dict[Job, None] = {}
        for submission, items in self._unreported_items.items():
            for item in (item for item in submission.items if item in items):
                jobs[job := item.job] = None
                if job.stage.runner == "train":
                    fraction = self._observer.get_fraction_done(job)
                    pending_fraction = len(self._pending[job]) / len(job.partitions)
                    self._throughput.record_fraction(submission, job, self._now, fraction * pending_fraction)
        state = RunState(list(jobs), self.monitor.live_gpus, self.requested_gpus, self.monitor.dollars)
        self._observer.on_tick(state)

    def handle_result(self, submission: Submission, item: WorkItem, failure: Failure | None) -> None:
        """Record the result of `item`. Only the first report of an item counts."""
        unreported_items, job = self._unreported_items.get(submission, set()), item.job
        if item not in unreported_items:
            return
        unreported_items.remove(item)
        # Ray Data and Tune release a worker once no item is left for it.
        if not submission.is_ddp and 0 < len(unreported_items) < submission.worker_count:
            self._used[submission.demand.pool] -= submission.demand.amount
        self._throughput.record_result(submission, item, self._now, len(unreported_items), failure is None)
        if failure:
            return self._handle_failure(item, failure)
        missing_partitions = self._missing_partitions[job]
        missing_partitions.difference_update(item.partitions)
        if not missing_partitions:
            return self._finish_job(job)
        if job.stage.partitions_per_item is None:  # The item was a prefix of the job's partitions.
            self._enqueue_job(job)
        return self._observer.on_progress(job, 1 - len(missing_partitions) / len(self._pending[job]))

    def handle_end(self, submission: Submission, failure: Failure) -> None:
        """Free the resources of `submission`. `failure` is the result of each item that it did not report."""
        for item in submission.items:
            self.handle_result(submission, item, failure)
        del self._unreported_items[submission]
        demand, worker_count = submission.demand, submission.worker_count if submission.is_ddp else 1
        self._used[demand.pool] -= worker_count * demand.amount
        self._ddp_gpus -= worker_count if submission.is_ddp and demand.gpus else 0
        self._submission_counts[self._plans[submission.items[0].job].policy.runner] -= 1

    def _fill_pool(self, pool: Pool, limit: float, request_times: Mapping[Job, float]) -> list[Submission]:
        submissions: list[Submission] = []
        reserved_gpus = 0  # For the jobs that are waiting for a DDP node.
        for job in self._ready.list_jobs(pool):
            plan = self._plans[job]
            if self._unstarted_main_trainings and plan.phase > Phase.MAIN and plan.seconds > LONG_JOB_SECONDS:
                continue  # Work is not preempted, so this job would delay those trainings for hours.
            while (
                job in self._ready
                and self._submission_counts[plan.policy.runner] < plan.policy.max_submissions
            ):
                replica_count = min(plan.replica_count, int(limit))
                demand = self._capacity.get_demand(job, replica_count) if replica_count > 1 else plan.demand
                worker_count = int((limit - reserved_gpus - self._used[pool]) / demand.amount + 1e-9)
                if worker_count < max(1, replica_count) or len(self._unreported_items) >= MAX_SUBMISSIONS:
                    return submissions  # No backfilling: lower-priority jobs would starve this one.
                if plan.replica_count == 1:
                    submission = self._ready.pop_submission(job, worker_count)
                elif replica_count > 1 and self._has_free_ddp_gpus(replica_count):
                    submission = Submission([self._ready.pop_item(job)], demand, replica_count, is_ddp=True)
                elif (
                    replica_count > 1 and self._now - request_times.get(job, self._now) < NODE_TIMEOUT_SECONDS
                ):
                    self._ddp_request_times[job] = request_times.get(job, self._now)
                    reserved_gpus += replica_count
                    break
                else:
                    submission = self._create_fallback_submission(job)
                self._register_submission(submission)
                submissions.append(submission)
        return submissions

    def _has_free_ddp_gpus(self, replica_count: int) -> bool:
        return not self._capacity.has_ddp_pool or self._ddp_gpus + replica_count <= self.monitor.live_ddp_gpus

    def _create_fallback_submission(self, job: Job) -> Submission:
        """Run a DDP job on one worker up to its next measured epoch, when it requests a node again."""
        item = self._ready.pop_item(job)
        self._observer.on_warning(
            f"no node with {self._plans[job].replica_count} GPUs is available: {job} continues on one GPU. "
            + self.monitor.describe_launch_error()
        )
        # Epoch 0 is the untrained model.
        count = 2 if item.partitions and job.get_number(item.partitions[0]) == 0 else 1
        return Submission(
            [WorkItem(job, item.partitions[:count], item.estimated_seconds)], self._plans[job].demand, 1
        )

    def _register_submission(self, submission: Submission) -> None:
        demand = submission.demand
        self._unreported_items[submission] = set(submission.items)
        self._used[demand.pool] += submission.worker_count * demand.amount
        self._ddp_gpus += submission.worker_count if submission.is_ddp and demand.gpus else 0
        self._submission_counts[self._plans[submission.items[0].job].policy.runner] += 1
        self._unstarted_main_trainings.difference_update(item.job for item in submission.items)
        used = self._used[demand.pool] - (
            self._ddp_gpus if demand.gpus and self._capacity.has_ddp_pool else 0
        )
        if used <= self.monitor.get_live_size(demand.pool):  # It will not wait for a node.
            runner = self._plans[submission.items[0].job].policy.runner
            self._throughput.start_timing(submission, runner, self._now)

    def _enqueue_job(self, job: Job) -> None:
        if partitions := [name for name in job.partitions if name in self._missing_partitions[job]]:
            plan = self._plans[job]
            seconds = plan.seconds * len(partitions) / len(self._pending[job])
            self._ready.add_items(job, split_job(job, partitions, plan.demand.gpus > 0, seconds))
        else:
            self._finish_job(job)

    def _finish_job(self, job: Job) -> None:
        try:
            self._store.get_artifact(job.stage.name, job.key).write_manifest(job.label, job.cache_key_fields)
        except OSError as error:
            return self._handle_failure(WorkItem(job, ()), Failure.from_exception(error))
        self._observer.on_progress(job, 1.0)
        self._unstarted_main_trainings.discard(job)
        for dependent in self._dependents[job]:
            self._pending_dependencies[dependent].discard(job)
            if not self._pending_dependencies[dependent]:
                self._enqueue_job(dependent)
        return None

    def _find_descendants(self, job: Job) -> set[Job]:
        descendants, stack = set(), [job]
        while stack:
            if (other := stack.pop()) not in descendants:
                descendants.add(other)
                stack += self._dependents[other]
        return descendants

    def _list_checkpoints(self, job: Job) -> frozenset[str]:
        if job.stage.runner not in ("train", "tune"):
            return frozenset()
        try:
            return frozenset(self._store.get_artifact(job.stage.name, job.key).list_partitions())
        except OSError:
            return frozenset()

    def _handle_failure(self, item: WorkItem, failure: Failure) -> None:
        job = item.job
        if job in self.failures or job in self.stopped_jobs:
            return
        if failure.kind == "error" and failure.node_id:
            self.monitor.record_error(self._now, failure.node_id)
        delay_seconds = self._retries.record_failure(item, failure, self._list_checkpoints(job))
        self._observer.on_failure(job, failure, is_final=delay_seconds is None)
        if delay_seconds is not None:
            self._delayed_items.append((self._now + delay_seconds, item))
            return
        self._unstarted_main_trainings -= self._find_descendants(job)
        if failure.kind == "stopped":
            self.stopped_jobs.add(job)
        else:
            self.failures[job] = failure
        if failure.kind != "corrupt":  # The job's other items may have valid inputs.
            self._ready.remove_job(job)
            self._delayed_items = [entry for entry in self._delayed_items if entry[1].job is not job]
