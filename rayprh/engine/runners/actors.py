"""Long-lived Ray actors, for planning and for other short work on a GPU."""

from typing import Any

import ray

from rayprh.engine.capacity import Demand
from rayprh.engine.runners.pool import PoolRunner
from rayprh.engine.runners.worker import WorkerSettings, run_work_item
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job


class PlanningActor:
    """Owns the world model and the simulator of one job at a time.

    Attributes:
        job_key: The cache key of that job.
        job_state: The result of its stage's `load_state`: the policy, the simulator and the task set.
    """

    def __init__(self) -> None:
        self.job_key: str | None = None
        self.job_state: Any = None

    def get_job_state(self, job: Job, context: StageContext) -> Any:
        """Return the state of `job`, which is loaded only if the previous item had another job."""
        if job.key != self.job_key:
            self.job_key = self.job_state = None  # Frees the previous model before the next is loaded.
            self.job_state = job.stage.load_state(job, context) if job.stage.load_state else None
            self.job_key = job.key
        return self.job_state

    def run_item(self, item: WorkItem, settings: WorkerSettings) -> Failure | None:
        """Run `item` with this actor's state."""
        return run_work_item(item, settings, self.get_job_state)


_RemotePlanningActor = ray.remote(PlanningActor)


class _ActorWorker:
    def __init__(self, request: Demand) -> None:
        self._actor = _RemotePlanningActor.options(**request.remote_options).remote()

    def run_item(self, item: WorkItem, settings: WorkerSettings) -> Failure | None:
        return ray.get(self._actor.run_item.remote(item, settings))

    def close(self) -> None:
        ray.kill(self._actor)


class ActorRunner(PoolRunner):
    """Runs work items on a pool of `PlanningActor`."""

    def _create_worker(self, request: Demand, world_size: int) -> _ActorWorker:
        return _ActorWorker(request)
