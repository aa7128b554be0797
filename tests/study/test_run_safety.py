"""A run never discards an earlier result, and never stores one under the wrong key."""

import io
import json
import shutil
import zipfile
from importlib.metadata import version

import pytest
import torch

from rayprh.encoders.hub import fetch_weights, resolve_encoder
from rayprh.engine.cluster.report_transfer import ReportArchive
from rayprh.engine.publishing import publish_report
from rayprh.errors import DeviceError, RayprhError
from rayprh.stages.context import StageContext
from rayprh.store import Store
from rayprh.study.status import StudyStatus

BASELINES_ONLY = ("encoders=my_encoder.py:Pixels", "plan.baselines=[random]", "worlds.puck.episodes=12")


@pytest.fixture(autouse=True)
def skip_rendering(monkeypatch):
    monkeypatch.setattr(
        "rayprh.report.build_report", lambda directory: (directory / "report.html").write_text("")
    )


@pytest.fixture
def published_run(tmp_path, example, compute):
    """A study of which the data is collected, with its run directory."""
    compute(study := example(tmp_path / "store", *BASELINES_ONLY), ["collect"])
    publish_report(StudyStatus(study), run_directory := tmp_path / "my_sweep")
    return study, run_directory


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_report_on_the_wrong_store_changes_nothing(published_run, tmp_path, run_command):
    study, run_directory = published_run
    expected, overrides = read_files(run_directory), [f"--set={text}" for text in BASELINES_ONLY]
    status, output = run_command(
        "report",
        study.directory / "my_sweep.yaml",
        *overrides,
        "--output",
        tmp_path,
        "--storage",
        tmp_path / "no",
    )
    assert (status, read_files(run_directory)) == (2, expected)
    assert "--storage" in output


def test_other_settings_under_one_name_archive_the_earlier_tables(published_run, tmp_path, example):
    _, run_directory = published_run
    expected = read_files(run_directory / "data")
    other = example(tmp_path / "store", *BASELINES_ONLY, "worlds.puck.steps=22")
    archive = publish_report(StudyStatus(other), run_directory)
    assert archive.parent == run_directory / "history"
    assert read_files(archive / "data") == expected


def test_progress_of_one_run_archives_nothing(published_run, compute):
    study, run_directory = published_run
    compute(study, ["encode"])
    assert publish_report(StudyStatus(study), run_directory) is None


def test_downloaded_report_keeps_user_files_and_earlier_tables(published_run):
    study, run_directory = published_run
    expected = read_files(run_directory / "data")
    (run_directory / "figures").mkdir()
    (run_directory / "figures" / "mine.png").write_text("mine")
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("data/run.json", "{}")
    study.store.filesystem.write("reports/job.zip", data.getvalue())
    assert ReportArchive(study.store.filesystem, "job").download_report(run_directory)
    assert (run_directory / "figures" / "mine.png").read_text() == "mine"
    assert not list(run_directory.glob("data/*.parquet"))
    assert read_files(next(run_directory.glob("history/*/data"))) == expected


def test_partitions_record_what_computed_them(published_run, compute):
    study, _ = published_run
    compute(study, ["encode"])
    job = study.models[0].features
    provenance = study.get_artifact(job).read_metadata(job.partitions[0]).provenance
    assert provenance["versions"]["torch"] == version("torch")
    assert (provenance["device"], provenance["precision"], provenance["world_size"]) == ("cpu", "float32", 1)


def test_weights_directory_replaced_after_resolution_raises(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    (tmp_path / "model.safetensors").write_bytes(b"first")
    spec = resolve_encoder(str(tmp_path))
    assert fetch_weights(spec) == tmp_path
    shutil.copy(tmp_path / "config.json", tmp_path / "model.safetensors")
    with pytest.raises(RayprhError, match="changed after the run started"):
        fetch_weights(spec)


def test_gpu_worker_without_cuda_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="CUDA is unavailable"):
        StageContext(Store(tmp_path), use_gpu=True).device  # noqa: B018
