import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from training.synthetic import create_loader, create_trainer

from rayprh.models import acceleration
from rayprh.store import Store
from rayprh.training import run as run_module
from rayprh.training.checkpoint_index import list_checkpoints
from rayprh.training.run import TrainingRun

MUON_SETTINGS = {"optimizer": "muon", "schedule": "linear", "schedule_epochs": 3, "warmup_steps": 2}
STEPS_PER_EPOCH = 3


class InjectedFailure(Exception):
    pass


def create_run(storage, checkpoint_seconds=0.0, fail_after_steps=None, final_epoch=3, **settings):
    """Return a run whose `step_count` and `reports` attributes record its activity."""
    trainer, loader = create_trainer(**settings), create_loader(episode_count=4)
    artifact, reports, take_step = Store(storage).get_artifact("train", "0" * 24), [], trainer.step
    run = TrainingRun(trainer, loader, loader, artifact, checkpoint_seconds, reports.append, final_epoch)
    run.step_count, run.reports = 0, reports

    def count_step(*arguments):
        if run.step_count == fail_after_steps:
            raise InjectedFailure
        run.step_count += 1
        return take_step(*arguments)

    trainer.step = count_step
    return run


def train_until(run, *epochs):
    assert list(run.iterate_epochs(epochs)) == list(epochs)
    return run


def assert_equal_results(actual, expected):
    torch.testing.assert_close(
        actual.trainer.model.state_dict(), expected.trainer.model.state_dict(), atol=0, rtol=0
    )
    for actual_row, expected_row in zip(actual.history, expected.history, strict=True):
        assert all(actual_row[name] == value for name, value in expected_row.items() if "seconds" not in name)


def verify_resume(directory, fail_after_steps, **settings):
    expected = train_until(create_run(directory / "uninterrupted", 600, **settings), 3)
    with pytest.raises(InjectedFailure):
        train_until(create_run(directory / "resumed", 0, fail_after_steps, **settings), 3)
    actual = train_until(create_run(directory / "resumed", **settings), 3)
    assert actual.step_count == 3 * STEPS_PER_EPOCH - fail_after_steps
    assert_equal_results(actual, expected)


@pytest.mark.parametrize("settings", [{}, MUON_SETTINGS], ids=["adamw", "muon"])
@pytest.mark.parametrize("fail_after_steps", [1, 3, 5])
def test_resumed_run_equals_uninterrupted_run(tmp_path, fail_after_steps, settings):
    verify_resume(tmp_path, fail_after_steps, **settings)


def test_no_checkpoint_is_written_within_interval(tmp_path):
    with pytest.raises(InjectedFailure):
        train_until(run := create_run(tmp_path, 600, fail_after_steps=5), 3)
    assert [checkpoint.position for checkpoint in list_checkpoints(run.artifact)] == [(1, 0)]


def test_only_final_checkpoints_remain(tmp_path):
    train_until(create_run(tmp_path, final_epoch=1), 1)
    run = train_until(create_run(tmp_path, final_epoch=3), 3)
    assert run.artifact.list_partitions() == {"resume-0001", "resume-0003"}


def test_each_required_epoch_starts_from_nearest_checkpoint(tmp_path):
    train_until(create_run(tmp_path / "a", final_epoch=3), 3)
    run = train_until(create_run(tmp_path / "a", final_epoch=4), 1, 4)
    assert run.step_count == 2 * STEPS_PER_EPOCH
    assert_equal_results(run, train_until(create_run(tmp_path / "b", 600), 4))


def test_run_stopped_before_final_epoch_continues(tmp_path):
    train_until(create_run(tmp_path), 0, 2)
    assert train_until(create_run(tmp_path), 3).step_count == STEPS_PER_EPOCH


def test_metrics_are_reported_within_and_after_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "REPORT_INTERVAL_SECONDS", 0)
    run = train_until(create_run(tmp_path, 600), 2)
    assert [report["step"] for report in run.reports] == [1, 2, 3, 4, 5, 6]
    assert run.reports[0].keys() == {"step", "loss", "windows_per_second"}
    assert (run.reports[-1]["epoch"], run.reports[-1]["val_loss"]) == (2, run.history[-1]["val_loss"])


def run_rank(directory, rank):
    """The entry point of one process of `test_two_ranks_resume_exactly_and_match_one_rank`."""
    single = train_until(create_run(directory / f"single-{rank}", 600, dropout=0), 3)
    torch.distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    distributed = train_until(create_run(directory / "distributed", 600, dropout=0), 3)
    assert distributed.history[-1]["val_loss"] == pytest.approx(single.history[-1]["val_loss"], rel=1e-3)
    assert distributed.history[-1]["train_loss"] == pytest.approx(single.history[-1]["train_loss"], rel=1e-3)
    verify_resume(directory, fail_after_steps=4)
    compiled = create_run(directory / "compiled", 600)
    compiled.trainer.model.blocks.__class__ = acceleration.CompiledBlockStack
    with mock.patch.object(
        acceleration, "compile_function", side_effect=lambda function: function
    ) as compiler:
        compiled.trainer.train_epoch(compiled.train_loader, 1)
    assert compiler.call_count == STEPS_PER_EPOCH
    torch.distributed.destroy_process_group()


@pytest.mark.integration
def test_two_ranks_resume_exactly_and_match_one_rank(tmp_path):
    program = (
        "import pathlib, sys, training.test_run as t; t.run_rank(pathlib.Path(sys.argv[1]), int(sys.argv[2]))"
    )
    test_directory = Path(__file__).parents[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(map(str, (test_directory, test_directory.parent))),
    }
    processes = [
        subprocess.Popen([sys.executable, "-c", program, tmp_path, str(rank)], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
