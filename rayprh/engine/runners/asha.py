"""Asynchronous successive halving (ASHA) over the trainings of a grid."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from rayprh.stages.job import Job
from rayprh.study import Study
from rayprh.study.early_stopping import Trial, TrialHistory, list_trials

METRIC = "val_loss"
_MAX_EPOCHS = 1 << 20  # Above every rung that a training can reach. Each training ends by itself.


class EarlyStopper:
    """One `ASHAScheduler` per group of comparable trials, restored from the history in the store.

    It outlives each Tune run, so trials of different submissions and different drivers share rungs.

    Attributes:
        trials: The trial of each job that can be stopped.
    """

    def __init__(self, study: Study) -> None:
        config = study.sweep.tune
        assert config is not None
        self.trials = list_trials(study)
        self._history = TrialHistory(study)
        create_scheduler = functools.partial(
            ASHAScheduler,
            time_attr="epoch",
            metric=METRIC,
            mode="min",
            max_t=max(_MAX_EPOCHS, config.grace_epochs),
            grace_period=config.grace_epochs,
            reduction_factor=config.reduction_factor,
            stop_last_trials=False,
        )
        self._schedulers: dict[Hashable, ASHAScheduler] = defaultdict(create_scheduler)
        for trial in self.trials.values():
            self._schedulers[trial.group].on_trial_add(None, SimpleNamespace(trial_id=trial.trial_id))
            for epoch, val_loss in self._history.get_val_losses(trial).items():
                self._is_below_cutoff(trial, epoch, val_loss)

    def _is_below_cutoff(self, trial: Trial, epoch: int, val_loss: float) -> bool:
        decision = self._schedulers[trial.group].on_trial_result(
            None, SimpleNamespace(trial_id=trial.trial_id), {"epoch": epoch, METRIC: val_loss}
        )
        return decision == ASHAScheduler.STOP

    def record_epoch(self, job: Job, epoch: int, val_loss: float) -> str | None:
        """Record an epoch of `job`, and return the reason to stop it, or None if it continues."""
        trial = self.trials[job]
        is_stopped = self._is_below_cutoff(trial, epoch, val_loss) and epoch < trial.epoch_count
        self._history.record_epoch(trial, epoch, val_loss, is_stopped)
        return self._history.describe_stop(trial)


class EarlyStoppingScheduler(FIFOScheduler):
    """The Tune scheduler of one run, which queries `stopper` after each epoch.

    Args:
        stopper: Decides which trials stop.
        jobs: The run's jobs, indexed by the `item_index` of a trial's config.

    Attributes:
        stop_causes: Why each stopped trial was stopped, by `item_index`.
    """

    def __init__(self, stopper: EarlyStopper, jobs: list[Job]) -> None:
        super().__init__()
        self._stopper, self._jobs = stopper, jobs
        self.stop_causes: dict[int, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FIFOScheduler, ()  # Tune pickles its settings into the results directory.

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        """Return `STOP` or `CONTINUE` for a report of `trial`."""
        index = trial.config["item_index"]
        if METRIC not in result or result.get("done"):
            return self.CONTINUE
        if cause := self._stopper.record_epoch(self._jobs[index], int(result["epoch"]), result[METRIC]):
            self.stop_causes[index] = cause
            return self.STOP
        return self.CONTINUE
