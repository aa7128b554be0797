"""The run loop and its failure handling, with the real scheduler and no Ray."""

import errno
import io
import json
import os
import re
import threading
from collections import Counter
from pathlib import Path

import pytest
from cluster.studies import TINY_SWEEP_PATH, copy_store, read_tables
from rich.console import Console

from rayprh.engine.driver import RuntimeLimitError, run_study
from rayprh.errors import RayprhError
from rayprh.study.status import StudyStatus


def run_and_capture(study, run_directory, **options):
    status = run_study(
        study, run_directory, console=Console(file=(stream := io.StringIO()), width=300), **options
    )
    return status, stream.getvalue()


def fail_stage(stage, error):
    def raise_error(item):
        if item.job.stage.name == stage:
            raise error

    return raise_error


def test_failing_job_is_retried_then_blocks_only_its_dependents(
    without_ray, reference_output, open_tiny_study, tmp_path
):
    copy_store(reference_output, tmp_path, ["encode", "train", "plan"])
    without_ray.before_item = fail_stage("encode", OSError(errno.EIO, "Input/output error"))

    run_study(open_tiny_study("resources.retries=1", "resources.retry_delay_seconds=0"), tmp_path / "tiny")

    assert (
        max(
            Counter(item.partitions for item in without_ray.items if item.job.stage.name == "encode").values()
        )
        == 2
    )
    assert {row["model"] for row in read_tables(tmp_path / "tiny")["episodes"]} == {"random"}
    incomplete_jobs = json.loads((tmp_path / "tiny" / "data" / "run.json").read_text())["holes"]
    expected = {("encode", "failed"), ("train", "blocked"), ("plan", "blocked")}
    assert {(job["stage"], job["status"]) for job in incomplete_jobs} == expected


def test_status_shows_failure_while_run_continues(without_ray, reference_output, open_tiny_study, tmp_path):
    copy_store(reference_output, tmp_path, ["plan"])
    study, failure_counts = open_tiny_study(), []

    def fail_first_item(item):
        failure_counts.append(len(StudyStatus(study).read_failures()))
        if len(failure_counts) == 1:
            raise RayprhError("solver diverged")

    without_ray.before_item = fail_first_item
    run_study(study, tmp_path / "tiny")
    assert failure_counts[:2] == [0, 1]


def test_rerun_clears_earlier_failure_before_retrying(
    without_ray, reference_output, open_tiny_study, tmp_path
):
    copy_store(reference_output, tmp_path, ["eigenmap"])
    study, failure_counts = open_tiny_study(), []
    without_ray.before_item = fail_stage("eigenmap", RayprhError("solver diverged"))
    assert run_study(study, tmp_path / "tiny").read_failures()
    without_ray.before_item = lambda item: failure_counts.append(len(StudyStatus(study).read_failures()))

    assert not run_study(study, tmp_path / "tiny").pending
    assert set(failure_counts) == {0}


def test_status_command_writes_traceback_without_replacing_user_file(run_command, open_tiny_study, tmp_path):
    job = (study := open_tiny_study()).jobs[0]
    study.get_artifact(job).record_failure("solver diverged", "Traceback")
    (user_file := tmp_path / "tiny" / "logs" / f"collect-{job.key}.log").parent.mkdir(parents=True)
    user_file.write_text("not written by rayprh")

    outputs = [run_command("status", TINY_SWEEP_PATH, "--output", tmp_path)[1] for _ in range(2)]

    log_path = Path(re.search(r"FAILED collect wall: solver diverged\n  log: (.*)", outputs[0])[1])
    assert log_path.read_text() == "Traceback"
    assert user_file.read_text() == "not written by rayprh"
    assert set(user_file.parent.iterdir()) == {user_file, log_path}


def test_enospc_is_reported_and_leaves_no_temporary_file(
    without_ray, reference_output, open_tiny_study, tmp_path, monkeypatch
):
    store = copy_store(reference_output, tmp_path, ["eigenmap"])
    replace = os.replace

    def fail_commit(source, target):
        if str(target).endswith(".receipt"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_commit)
    status, printed = run_and_capture(open_tiny_study(), tmp_path / "tiny")

    assert {job.stage.name for job in status.pending} == {"eigenmap"}
    assert "is full; free some space" in printed
    assert not list(store.rglob("*.tmp"))


@pytest.mark.parametrize(
    ("pattern", "excluded_stages"),
    [("collect/*/files/val-*.steps.parquet", ["train"]), ("eigenmap/*/files/*", [])],
    ids=["read by a worker", "read by the table writer"],
)
def test_corrupt_partition_is_recomputed_in_same_run(
    without_ray, reference_output, open_tiny_study, tmp_path, pattern, excluded_stages
):
    path = next(copy_store(reference_output, tmp_path, excluded_stages).glob(pattern))
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])

    status, printed = run_and_capture(open_tiny_study(), tmp_path / "tiny")

    assert not status.pending
    assert "corrupt" in printed
    assert path.read_bytes() == content
    assert read_tables(tmp_path / "tiny") == read_tables(reference_output / "tiny")


@pytest.mark.parametrize("verbose", [False, True])
def test_details_are_always_logged_and_printed_only_if_verbose(
    without_ray, reference_output, open_tiny_study, tmp_path, verbose
):
    copy_store(reference_output, tmp_path, ["eigenmap"])
    _, printed = run_and_capture(open_tiny_study(), tmp_path / "tiny", verbose=verbose)
    (log_path,) = tmp_path.glob("tiny/logs/run-*.log")
    assert "finished eigenmap" in log_path.read_text()
    assert ("finished eigenmap" in printed) == verbose


@pytest.mark.parametrize("tensorboard", [False, True])
def test_tensorboard_setting_controls_event_files(
    without_ray, reference_output, open_tiny_study, tmp_path, tensorboard
):
    copy_store(reference_output, tmp_path, ["train"])
    run_study(open_tiny_study(f"logging.tensorboard={tensorboard}"), tmp_path / "tiny")
    assert len(list(tmp_path.glob("tiny/tensorboard/train/*/events.*"))) == tensorboard


def test_cpu_run_over_runtime_limit_is_rejected(without_ray, open_tiny_study, tmp_path):
    with pytest.raises(RuntimeLimitError, match=r"resources\.gpus=0"):
        run_study(
            open_tiny_study(
                "train.epochs=1000", "worlds.wall.episodes=20000", "resources.rates.core_gflops=0.01"
            ),
            tmp_path,
        )
    assert not without_ray.items


def test_partial_report_is_published_before_second_environment_ends(
    without_ray, reference_output, open_tiny_study, tmp_path
):
    copy_store(reference_output, tmp_path, ["eigenmap"])
    study = open_tiny_study("worlds.second={simulator: wall, episodes: 10, steps: 30, held_out: 0.4}")
    published_job_statuses, has_published = [], threading.Event()

    def record_incomplete_jobs():
        incomplete_jobs = json.loads((tmp_path / "tiny" / "data" / "run.json").read_text())["holes"]
        published_job_statuses.append({(job["tags"]["env"], job["status"]) for job in incomplete_jobs})
        has_published.set()

    def fail_second_environment_after_report(item):
        if item.job.tags.env == "second" and item.job.stage.name == "train":
            has_published.wait(60)
            raise RayprhError("ends the run")

    without_ray.before_item = fail_second_environment_after_report
    run_study(study, tmp_path / "tiny", after_publish=record_incomplete_jobs)
    assert published_job_statuses[0] == {("second", "not run")}
