"""ASHA over the training jobs of a grid, and its effect on a study's status."""

import pytest
from cluster.studies import TINY_SWEEP_PATH

from rayprh.engine.runners.asha import EarlyStopper
from rayprh.errors import InputError
from rayprh.study.status import StudyStatus

GRID = ("grid={train.learning_rate: [1e-2, 1e-3, 1e-4]}", "train.epochs=8")
TUNE = "tune={scheduler: asha}"


def create_stopper(study):
    stopper = EarlyStopper(study)
    return stopper, list(stopper.trials)


def test_trial_is_stopped_only_at_rung_below_median(open_tiny_study):
    stopper, (first, second, third) = create_stopper(open_tiny_study(*GRID, TUNE))
    assert not any(stopper.record_epoch(first, epoch, 1.0) for epoch in range(1, 9))
    assert stopper.record_epoch(second, 1, 2.0) == "stopped by ASHA after epoch 1 of 8, at validation loss 2"
    # The rungs are epochs 1, 2 and 4.
    decisions = [
        stopper.record_epoch(third, epoch, loss) for epoch, loss in enumerate([0.5, 0.5, 3, 3], start=1)
    ]
    assert list(map(bool, decisions)) == [False, False, False, True]


def test_trial_is_not_stopped_within_grace_epochs_or_at_last_epoch(open_tiny_study):
    stopper, (first, second, _) = create_stopper(open_tiny_study(*GRID, "tune={grace_epochs: 8}"))
    for job, val_loss in ((first, 1.0), (second, 2.0)):
        assert not any(stopper.record_epoch(job, epoch, val_loss) for epoch in range(1, 9))


def test_rungs_persist_across_driver_restart(open_tiny_study):
    stopper, jobs = create_stopper(open_tiny_study(*GRID, TUNE))
    stopper.record_epoch(jobs[0], 1, 1.0)
    stopper, jobs = create_stopper(open_tiny_study(*GRID, TUNE))
    assert stopper.record_epoch(jobs[1], 1, 2.0)


def test_trials_of_different_seeds_are_not_compared(open_tiny_study):
    stopper, jobs = create_stopper(open_tiny_study(*GRID, TUNE, "seeds=[0, 1]"))
    first, second = (next(job for job in jobs if job.tags.seed == seed) for seed in (0, 1))
    stopper.record_epoch(first, 1, 1.0)
    assert not stopper.record_epoch(second, 1, 2.0)


@pytest.fixture
def stopped_study(open_tiny_study):
    stopper, jobs = create_stopper(study := open_tiny_study(*GRID, TUNE))
    stopper.record_epoch(jobs[0], 1, 1.0)
    stopper.record_epoch(jobs[1], 1, 2.0)
    return study, jobs[1]


def test_stopped_training_and_its_dependents_are_not_pending(stopped_study):
    study, stopped_job = stopped_study
    expected = {stopped_job}
    for job in study.jobs:
        if expected.intersection(job.dependencies):
            expected.add(job)
    status = StudyStatus(study)
    assert set(status.stopped) == expected
    assert set(status.pending) == set(study.jobs) - expected


def test_status_command_shows_stopped_and_not_failed(stopped_study, run_command, tmp_path):
    _, printed = run_command(
        "status", TINY_SWEEP_PATH, "--output", tmp_path, *(f"--set={text}" for text in (*GRID, TUNE))
    )
    assert "stopped by ASHA after epoch 1 of 8" in printed
    assert "FAILED" not in printed


def test_sweep_without_tune_resumes_stopped_training(stopped_study, open_tiny_study):
    assert stopped_study[1].key in {job.key for job in StudyStatus(open_tiny_study(*GRID)).pending}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["grid={plan.tasks: [2, 4]}"], "nothing to compare"),
        ([*GRID, "resources.ddp.wall=2"], "resources.ddp"),
    ],
)
def test_tune_that_cannot_apply_is_rejected(open_tiny_study, overrides, message):
    with pytest.raises(InputError, match=message):
        StudyStatus(open_tiny_study(*overrides, TUNE))
