"""The progress display, metric writers and partial reports."""

import importlib.util
import io
import struct
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
from cluster.processes import create_isolated_environment
from cluster.studies import TINY_SWEEP_PATH
from rich.console import Console

from rayprh.engine.log_files import RunLog
from rayprh.engine.monitoring.metric_writers import open_metric_writers
from rayprh.engine.monitoring.monitor import RunMonitor
from rayprh.engine.monitoring.partial_reports import PartialReporter
from rayprh.engine.monitoring.tensorboard import TensorBoardWriter
from rayprh.engine.progress import ProgressDisplay
from rayprh.engine.scheduling.protocols import RunState
from rayprh.engine.session import copy_crash_logs
from rayprh.errors import InputError


def find_training(study):
    return next(job for job in study.jobs if job.stage.name == "train")


def create_monitor(study, run_directory, writers=()):
    console = Console(file=io.StringIO(), width=300)
    display = ProgressDisplay(console, dict.fromkeys(study.jobs, 1.0), worker_count=1)
    return RunMonitor(study.store, RunLog(run_directory, console), display, writers, Mock()), display, console


def test_display_shows_loss_throughput_gpus_and_cost(open_tiny_study, tmp_path):
    job = find_training(study := open_tiny_study())
    monitor, display, console = create_monitor(study, tmp_path)
    monitor.record_metrics(job, {"epoch": 1, "step": 10, "train_loss": 0.75, "val_loss": 0.5})
    monitor.record_metrics(job, {"step": 15, "loss": 0.25, "windows_per_second": 1200})
    monitor.on_tick(RunState([job], live_gpus=3, requested_gpus=16, dollars=12.5))
    console.print(display.render())

    for text in (display.format_text(), console.file.getvalue()):
        assert "epoch 1, loss 0.25, validation loss 0.5, 1,200 windows/s" in text
        assert "GPUs: 3 live, 16 requested; $12.50 spent" in text
    assert monitor.get_fraction_done(job) == 0.5


def test_failing_writer_is_disabled_without_raising(open_tiny_study, tmp_path):
    job = find_training(study := open_tiny_study())
    writer = Mock(**{"write_metrics.side_effect": OSError("disk full")})
    monitor, _, console = create_monitor(study, tmp_path, [writer])
    for step in (1, 2):
        monitor.record_metrics(job, {"step": step, "loss": 1.0})
    assert writer.write_metrics.call_count == 1
    assert "disk full" in console.file.getvalue()


def test_tensorboard_file_parses_with_tensorboardx(open_tiny_study, tmp_path):
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    writer, job = TensorBoardWriter(tmp_path / "events"), find_training(open_tiny_study())
    expected = [(0, {"val_loss": 0.5}), (70_000, {"loss": 0.25, "x" * 200: -3.0})]
    for step, metrics in expected:
        writer.write_metrics(job, step, metrics)

    (path,) = tmp_path.glob("events/train/*/events.out.tfevents.*")
    stream, events = io.BytesIO(path.read_bytes()), []
    while header := stream.read(8):
        assert stream.read(4) == struct.pack("<I", masked_crc32c(header))
        events.append(Event.FromString(data := stream.read(*struct.unpack("<Q", header))))
        assert stream.read(4) == struct.pack("<I", masked_crc32c(data))
    assert events[0].file_version == "brain.Event:2"
    assert [(e.step, {v.tag: v.simple_value for v in e.summary.value}) for e in events[1:]] == expected


@pytest.mark.integration
def test_wandb_offline_run_holds_metrics(tmp_path):
    pytest.importorskip("wandb")
    script = """
import sys
from pathlib import Path
from rayprh.engine.monitoring.metric_writers import WandbWriter
from rayprh.study import Study
study = Study.open(sys.argv[1], storage="store", must_resolve=False)
writer = WandbWriter(study.sweep, Path("run"))
writer.write_metrics(next(job for job in study.jobs if job.stage.name == "train"), 7, {"val_loss": 0.314159})
writer.close()
"""
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TMPDIR": "/tmp"}
    environment = create_isolated_environment(tmp_path / "home") | variables
    subprocess.run(
        [sys.executable, "-c", script, TINY_SWEEP_PATH],
        cwd=tmp_path,
        env=environment,
        check=True,
        timeout=300,
    )

    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert b"seed0/val_loss" in path.read_bytes()
    assert b"0.314159" in path.read_bytes()


def test_wandb_without_package_is_rejected(open_tiny_study, tmp_path, monkeypatch):
    sweep = open_tiny_study("logging.wandb=true").sweep
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"rayprh\[wandb\]"):
        open_metric_writers(sweep, tmp_path)


def test_partial_report_follows_each_environment_but_the_last(open_tiny_study):
    jobs = open_tiny_study("worlds.pointmaze={episodes: 20, steps: 30}").jobs
    published_envs, has_published = [], threading.Event()
    reporter = PartialReporter(
        dict.fromkeys(jobs, 1.0), lambda env: (published_envs.append(env), has_published.set())
    )
    *other_wall_jobs, last_wall_job = (job for job in jobs if job.tags.env == "wall")

    reporter.record_ended_jobs(other_wall_jobs)
    reporter.record_ended_jobs([last_wall_job])
    assert has_published.wait(60)
    reporter.record_ended_jobs(job for job in jobs if job.tags.env != "wall")
    reporter.close()

    assert published_envs == ["wall"]


def test_crash_logs_are_copied_beside_user_files(tmp_path):
    (ray_logs := tmp_path / "ray" / "session_latest" / "logs").mkdir(parents=True)
    (ray_logs / "worker-1.err").write_text("Fatal Python error: Segmentation fault")
    (ray_logs / "worker-2.err").write_text("a warning")
    (log_directory := tmp_path / "logs").mkdir()
    (log_directory / "console.log").write_text("not written by rayprh")

    copy_crash_logs(tmp_path / "ray", log_directory)

    assert {path.name for path in log_directory.iterdir()} == {"console.log", "worker-1.err"}
