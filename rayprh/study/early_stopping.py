"""The training jobs of a grid that `tune` compares, and their early-stopping state."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from rayprh.errors import InputError
from rayprh.stages.job import Job
from rayprh.store import compute_cache_key
from rayprh.study.study import Study


class Trial(NamedTuple):
    """A training job that early stopping may terminate.

    Attributes:
        trial_id: Identifies it across runs.
        group: Equal for the trials whose validation losses are compared.
        epoch_count: The epochs that it trains if it is not stopped.
        axes: The axis values of its first grid cell.
    """

    trial_id: str
    group: Hashable
    epoch_count: int
    axes: dict[str, Any]


def list_trials(study: Study) -> dict[Job, Trial]:
    """Return the trial of each training job in a group of two or more; none if the sweep has no `tune`.

    Validation losses are comparable only between predictors of the same targets: equal data, features,
    frameskip and feature scaling. Trials with different seeds are in different groups.

    Raises:
        InputError: No two training jobs are comparable, or a cell sets `resources.ddp`.
    """
    if study.sweep.tune is None:
        return {}
    groups: dict[Hashable, dict[Job, Trial]] = defaultdict(dict)
    for cell in study.cells:
        if any(replica_count > 1 for replica_count in cell.sweep.resources.ddp.values()):
            raise InputError("tune runs each training on one worker, so resources.ddp cannot be set")
        for model in cell.models:
            if model.is_trained:
                job = model.weights
                targets = model.features.key, job.spec.windows.frameskip, job.spec.model.standardise_features
                group = (*targets, model.seed)
                groups[group].setdefault(
                    job, Trial(f"{job.key}-{model.epoch}", group, model.epoch, cell.axes)
                )
    trials = {job: trial for group in groups.values() if len(group) > 1 for job, trial in group.items()}
    if not trials:
        raise InputError(
            "tune has nothing to compare: no two cells of the grid train different predictors on the same "
            "data and features; add an axis under `model` or `train`, or remove `tune`"
        )
    return trials


class TrialHistory:
    """The validation losses and stop decisions of a sweep's trials, persisted in its store across runs."""

    def __init__(self, study: Study) -> None:
        self._store = study.store
        self._name = compute_cache_key([study.sweep.name, study.sweep.tune])
        self._trials: dict[str, Any] = (self._store.read_record("tune", self._name) or {}).get("trials", {})

    def get_val_losses(self, trial: Trial) -> dict[int, float]:
        """Return the validation loss of `trial` by epoch, in ascending order."""
        return dict(sorted(self._trials.get(trial.trial_id, {}).get("val_losses", [])))

    def describe_stop(self, trial: Trial) -> str | None:
        """Return why `trial` was stopped, or None if it was not."""
        if not self._trials.get(trial.trial_id, {}).get("is_stopped"):
            return None
        epoch, val_loss = self.get_val_losses(trial).popitem()
        return (
            f"stopped by ASHA after epoch {epoch} of {trial.epoch_count}, at validation loss {val_loss:.4g}"
        )

    def record_epoch(self, trial: Trial, epoch: int, val_loss: float, is_stopped: bool) -> None:
        """Store the result of an epoch of `trial`, and whether it is the last one."""
        val_losses = self.get_val_losses(trial) | {epoch: val_loss}
        self._trials[trial.trial_id] = {"val_losses": list(val_losses.items()), "is_stopped": is_stopped}
        self._store.write_record("tune", self._name, {"trials": self._trials})


def find_stopped_jobs(study: Study, is_incomplete: Callable[[Job], object]) -> dict[Job, str]:
    """Return the reason for each stopped training job, and for each job that is skipped because of one.

    `is_incomplete` returns whether a job has a missing partition. Complete jobs are never listed.
    """
    if not (trials := list_trials(study)):
        return {}
    history, reasons = TrialHistory(study), {}
    stopped_ancestors: dict[Job, Job] = {}
    for job in filter(is_incomplete, study.jobs):
        ancestors = (stopped_ancestors[other] for other in job.dependencies if other in stopped_ancestors)
        if job in trials and (reason := history.describe_stop(trials[job])):
            stopped_ancestors[job], reasons[job] = job, reason
        elif ancestor := next(ancestors, None):
            stopped_ancestors[job], reasons[job] = ancestor, f"requires {ancestor}, which was stopped early"
    return reasons
