"""The work items whose dependencies are complete, in priority order."""

import bisect
from collections import deque
from collections.abc import Iterable, Mapping

from rayprh.engine.capacity import Pool
from rayprh.engine.scheduling.batching import MIN_SECONDS_PER_WORKER
from rayprh.engine.scheduling.priorities import JobPlan
from rayprh.engine.scheduling.protocols import Submission
from rayprh.engine.work_items import WorkItem
from rayprh.stages.job import Job


class ReadyQueue:
    """Holds work items by job. `plans` must have every job that is added."""

    def __init__(self, plans: Mapping[Job, JobPlan]) -> None:
        self._plans = plans
        self._items: dict[Job, deque[WorkItem]] = {}
        self._jobs: dict[Pool, list[Job]] = {"gpu": [], "cpu": []}

    def __bool__(self) -> bool:
        return bool(self._items)

    def __contains__(self, job: Job) -> bool:
        return job in self._items

    def list_jobs(self, pool: Pool) -> list[Job]:
        """Return the jobs that have items for `pool`, in priority order."""
        return list(self._jobs[pool])

    def add_items(self, job: Job, items: Iterable[WorkItem]) -> None:
        """Append `items` to those of `job`."""
        if job not in self._items:
            self._items[job] = deque()
            bisect.insort(
                self._jobs[self._plans[job].demand.pool], job, key=lambda j: self._plans[j].priority
            )
        self._items[job].extend(items)

    def remove_job(self, job: Job) -> None:
        """Discard the items of `job`, if it has any."""
        if self._items.pop(job, None) is not None:
            self._jobs[self._plans[job].demand.pool].remove(job)

    def pop_item(self, job: Job) -> WorkItem:
        """Remove and return the first item of `job`."""
        item = self._items[job].popleft()
        if not self._items[job]:
            self.remove_job(job)
        return item

    def pop_submission(self, first_job: Job, max_worker_count: int) -> Submission:
        """Remove the next item of `first_job`, and the items that its policy batches with it."""
        plan = self._plans[first_job]
        items = [self.pop_item(first_job)]
        if plan.policy.key is None:
            return Submission(items, plan.demand, 1)
        seconds, target_seconds = items[0].estimated_seconds, plan.policy.target_seconds * max_worker_count
        for job in self.list_jobs(plan.demand.pool):
            if (self._plans[job].policy, self._plans[job].demand) == (plan.policy, plan.demand):
                while job in self and (seconds < target_seconds or len(items) < max_worker_count):
                    items.append(self.pop_item(job))
                    seconds += items[-1].estimated_seconds
        useful_worker_count = max(1, int(seconds / MIN_SECONDS_PER_WORKER))
        return Submission(items, plan.demand, min(max_worker_count, len(items), useful_worker_count))
