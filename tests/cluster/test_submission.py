"""Job submission: target resolution, working directory packaging, and input validation."""

import contextlib
import shutil
from unittest.mock import Mock

import pytest
from cluster.processes import ROOT, find_free_port
from cluster.servers import write_cluster_file
from cluster.studies import TINY_SWEEP_PATH
from rich.console import Console

from rayprh.config import load_sweep
from rayprh.engine.cluster import submission
from rayprh.engine.cluster.address import JobsCluster, resolve_execution_target
from rayprh.engine.cluster.working_directory import build_working_directory
from rayprh.engine.driver import PARTIAL_REPORT_MESSAGE
from rayprh.engine.shared_storage import write_sentinel
from rayprh.errors import InputError
from rayprh.store.filesystem import FileSystem
from rayprh.study import Study
from rayprh.study.status import StudyStatus


@pytest.fixture(autouse=True)
def _use_empty_home(shell, tmp_path, monkeypatch):
    for name, value in shell.environment.items():
        if name.startswith(("HOME", "AWS_")):
            monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def test_cluster_file_address_targets_its_tunnel_and_bucket(tmp_path):
    path = write_cluster_file(tmp_path, bucket="results")
    target = resolve_execution_target(str(path))
    assert (target.url, target.file, target.storage) == (None, path, "s3://results/store?region=us-west-2")


def test_default_address_on_head_node_targets_its_jobs_api_and_bucket(tmp_path):
    assert resolve_execution_target(None) is None
    write_cluster_file(tmp_path, bucket="results").rename(tmp_path / "home" / "ray_bootstrap_config.yaml")
    target = resolve_execution_target(None)
    assert (target.url, target.storage) == ("http://127.0.0.1:8265", "s3://results/store?region=us-west-2")
    assert resolve_execution_target("local") is None


@pytest.mark.parametrize("sweep", [TINY_SWEEP_PATH, ROOT / "examples" / "my_sweep.yaml"])
def test_moved_working_directory_gives_equal_jobs(sweep, tmp_path):
    packed_path = build_working_directory(load_sweep(sweep), sweep.parent, tmp_path / "job")
    moved_directory = shutil.move(tmp_path / "job", tmp_path / "home")
    expected, actual = Study.open(sweep), Study.open(f"{moved_directory}/{packed_path}")
    assert [(repr(job), job.key) for job in actual.jobs] == [(repr(job), job.key) for job in expected.jobs]


def test_packed_paper_preset_loads_unchanged(tmp_path):
    packed_path = build_working_directory(load_sweep("paper"), tmp_path, tmp_path / "job")
    assert load_sweep(tmp_path / "job" / packed_path) == load_sweep("paper")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--address", "ray://head:10001"], "--address"),
        (["--address", "missing.yaml"], "cannot read the cluster file"),
        (["--address", TINY_SWEEP_PATH], "not a cluster file"),
        (["--address", ROOT / "cluster.yaml"], "provider.bucket"),
        (["--set", "train.epoch=3"], "epoch"),
        (["--set", "encoders=broken.py:Broken"], "broken.py"),
        (["--set", f"encoders={ROOT}/examples/my_encoder.py:Edges"], "relative"),
        (["--storage", "s3://key:hunter2@bucket/store?region=us-west-2"], "cannot hold credentials"),
    ],
)
def test_invalid_input_is_rejected_without_connecting(run_command, arguments, message):
    exit_code, printed = run_command(
        "run", TINY_SWEEP_PATH, "--address", f"http://127.0.0.1:{find_free_port()}", *arguments
    )
    assert exit_code == 2
    assert message in printed
    assert "hunter2" not in printed
    assert "Connecting" not in printed


def test_submitted_job_rejects_store_without_submitter_sentinel(tmp_path):
    write_sentinel(FileSystem(tmp_path / "submitter"), "job")
    study = Study.open(TINY_SWEEP_PATH, storage=tmp_path / "head")
    with pytest.raises(InputError, match="cannot access the store"):
        submission.run_submitted_study(study, "job", tmp_path / "run", Console(quiet=True), verbose=False)


def test_submitter_downloads_report_after_each_partial_report_log_line(tmp_path, monkeypatch):
    events = []

    async def tail_job_logs(job_id):
        for text in ("started\n", f"wall has results; {PARTIAL_REPORT_MESSAGE} report.html\n", "finished\n"):
            events.append(text.split()[0])
            yield text

    client = Mock(tail_job_logs=tail_job_logs, **{"list_jobs.return_value": []})
    client.get_job_info.return_value.message = ""
    monkeypatch.setattr(submission, "open_jobs_client", lambda cluster: contextlib.nullcontext(client))
    monkeypatch.setattr(submission.ReportArchive, "download_report", lambda *_: events.append("download"))
    status = StudyStatus(Study.open(TINY_SWEEP_PATH, storage=tmp_path / "store"))

    submission.run_as_job(
        status, TINY_SWEEP_PATH.parent, JobsCluster("test"), tmp_path / "run", Console(quiet=True)
    )

    assert events == ["started", "wall", "download", "finished", "download"]
