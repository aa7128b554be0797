"""The runners of one run, and the choice of a runner for each job."""

from pathlib import Path

from rayprh.engine.capacity import Capacity
from rayprh.engine.runners.actors import ActorRunner
from rayprh.engine.runners.asha import EarlyStopper
from rayprh.engine.runners.data import DataRunner
from rayprh.engine.runners.tasks import TaskRunner
from rayprh.engine.runners.train import TrainRunner
from rayprh.engine.runners.tune import TuneRunner
from rayprh.engine.runners.worker import RecordMetrics, WorkerSettings
from rayprh.engine.scheduling.batching import get_runner_kind
from rayprh.engine.scheduling.protocols import Runner
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, RunnerKind
from rayprh.study import Study


class RunnerSet:
    """One runner of each kind, for the connected Ray cluster.

    Args:
        study: Gives the store and the settings.
        capacity: The cluster at its maximum size.
        is_embedded: Whether this process started Ray.
        run_directory: Tune keeps its results in the subdirectory `tune`.
        record_metrics: Receives the reports of trainings and Tune trials, in the runners' threads.

    Attributes:
        trial_jobs: The trainings that run as Tune trials, with early stopping.
    """

    def __init__(
        self,
        study: Study,
        capacity: Capacity,
        is_embedded: bool,
        run_directory: Path,
        record_metrics: RecordMetrics,
    ) -> None:
        resources, stopper = study.sweep.resources, EarlyStopper(study) if study.sweep.tune else None
        settings = WorkerSettings(
            StageContext(study.store, compile=resources.compile), resources.call_timeout_seconds
        )
        self.trial_jobs = set(stopper.trials) if stopper else set()
        self._capacity = capacity
        self._actor_runner = ActorRunner(settings, is_embedded)
        self._train_runner = TrainRunner(settings, is_embedded, record_metrics)
        self._runners: dict[RunnerKind, Runner] = {
            "task": TaskRunner(settings),
            "actor": self._actor_runner,
            "data": DataRunner(settings),
            "train": self._train_runner,
            "tune": TuneRunner(settings, run_directory / "tune", record_metrics, stopper),
        }

    def get_runner(self, job: Job) -> Runner:
        """Return the runner of `job`."""
        kind = get_runner_kind(job, job in self.trial_jobs)
        # After a task on a GPU, Ray would keep the idle process and its GPU memory.
        return self._runners["actor" if kind == "task" and self._capacity.get_demand(job).gpus else kind]

    def close(self) -> None:
        """Terminate the long-lived workers, once no submission is running."""
        self._actor_runner.close()
        self._train_runner.close()
