"""Publish a partial report whenever an environment finishes while others are still running."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from rayprh.engine.scheduling.priorities import Phase, assign_phases
from rayprh.stages.job import Job

_MIN_LATER_PHASE_SECONDS = 600  # Less later work than this does not justify a separate report.


class PartialReporter:
    """Calls `publish(env)` in a background thread when an environment ends before the run does.

    An environment with long supporting or extended work is also published when its main results end.

    Args:
        estimated_seconds: The time of each pending job, in dependency order.
        publish: Writes the report. Calls do not overlap, and queued calls are coalesced.
    """

    def __init__(self, estimated_seconds: Mapping[Job, float], publish: Callable[[str], None]) -> None:
        self._publish, self._executor = publish, ThreadPoolExecutor(1)
        self._is_queued = threading.Event()
        self._unfinished_jobs = set(estimated_seconds)
        phases = assign_phases(estimated_seconds)
        jobs_by_env: dict[str, set[Job]] = defaultdict(set)
        for job in estimated_seconds:
            jobs_by_env[job.tags.env].add(job)
        self._milestones = {env: [jobs] for env, jobs in jobs_by_env.items()}
        for env, jobs in jobs_by_env.items():
            main_jobs = {job for job in jobs if phases[job] == Phase.MAIN}
            if sum(estimated_seconds[job] for job in jobs - main_jobs) >= _MIN_LATER_PHASE_SECONDS:
                self._milestones[env].append(main_jobs)

    def record_ended_jobs(self, jobs: Iterable[Job]) -> None:
        """Record that `jobs` finished, failed or were skipped."""
        finished_envs = []
        for job in jobs:
            self._unfinished_jobs.discard(job)
            for remaining_jobs in self._milestones[job.tags.env]:
                if job in remaining_jobs and len(remaining_jobs) == 1:
                    finished_envs.append(job.tags.env)
                remaining_jobs.discard(job)
        if finished_envs and self._unfinished_jobs and not self._is_queued.is_set():
            self._is_queued.set()
            self._executor.submit(self._publish_queued, finished_envs[0])

    def _publish_queued(self, env: str) -> None:
        self._is_queued.clear()
        self._publish(env)

    def close(self) -> None:
        """Wait for the report in progress, and cancel a queued one."""
        self._executor.shutdown(cancel_futures=True)
