"""From a real store to tables: provenance, grid axes and incomplete jobs."""

import importlib.metadata
import json

import pandas as pd
import pytest

from rayprh.store import Artifact
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import write_tables

pytestmark = pytest.mark.integration

OVERRIDES = (
    "encoders=[my_encoder.py:Pixels]",
    "stitch.pairs=[]",
    "worlds.puck.episodes=10",
    "model.depth=2",
    "train.epochs=1",
    "controls.second_seed=false",
    "grid={train.learning_rate: [0.001, 0.002]}",
)


@pytest.fixture(scope="module")
def study(example, compute, tmp_path_factory):
    """A grid study with only the collect, encode and train stages computed."""
    study = example(tmp_path_factory.mktemp("store"), *OVERRIDES)
    compute(study, stages=("collect", "encode", "train"))
    return study


@pytest.fixture
def run_directory(study, tmp_path):
    write_tables(StudyStatus(study), tmp_path / "data")
    return tmp_path


def test_versions_are_those_that_computed_the_partitions(study, tmp_path, monkeypatch, build_items):
    expected_version = importlib.metadata.version("torch")
    (metadata_directory := tmp_path / "upgraded" / "torch-99.0.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 99.0\n")
    monkeypatch.syspath_prepend(metadata_directory.parent)
    assert importlib.metadata.version("torch") == "99.0"
    write_tables(StudyStatus(study), tmp_path / "data")
    assert set(build_items(tmp_path)["versions"].data.query("library == 'torch'")["version"]) == {
        expected_version
    }


def test_provenance_has_the_resolved_device_precision_and_rank_count(run_directory, build_items):
    rows = build_items(run_directory)["provenance"].data.query("stage == 'train'")
    assert len(rows) == 2 and set(rows["precision"]) <= {"float32", "bfloat16"}
    assert set(rows["device"]) == {"cpu"} and set(rows["world_size"]) == {"1"}


def test_partitions_without_provenance_are_shown_as_not_recorded(study, tmp_path, monkeypatch, build_items):
    find_metadata = Artifact.find_metadata
    monkeypatch.setattr(Artifact, "find_metadata", lambda *args: find_metadata(*args)._replace(provenance={}))
    write_tables(StudyStatus(study), tmp_path / "data")
    items = build_items(tmp_path)
    assert (
        set(items["versions"].data["version"]) == set(items["provenance"].data["device"]) == {"not recorded"}
    )


def test_every_table_has_the_axis_column(run_directory):
    paths = list(run_directory.rglob("*.parquet"))
    assert {"datasets", "training", "provenance"} <= {path.stem for path in paths}
    for path in paths:
        assert set(pd.read_parquet(path)["train.learning_rate"]) == {0.001, 0.002}, path


def test_incomplete_jobs_have_tags_tables_and_cells(run_directory):
    jobs = json.loads((run_directory / "data" / "run.json").read_text())["holes"]
    plans = [(job["tags"]["role"], job["cells"]) for job in jobs if job["tables"] == ["episodes"]]
    assert all(item in plans for item in [("baseline", [0, 1]), ("model", [0]), ("model", [1])])


def test_every_incomplete_job_belongs_to_a_cell(run_directory):
    jobs = json.loads((run_directory / "data" / "run.json").read_text())["holes"]
    assert ["grid_alignment"] in [job["tables"] for job in jobs] and all(job["cells"] for job in jobs)


def test_user_file_with_the_name_of_an_empty_table_is_kept(study, run_directory):
    (path := run_directory / "data" / "episodes.parquet").write_bytes(b"user")
    write_tables(StudyStatus(study), run_directory / "data")
    assert path.read_bytes() == b"user"
