"""Which features are stored within a budget."""

import math
from unittest.mock import Mock

import pytest

from rayprh.config import Resources
from rayprh.store import Store
from rayprh.study.feature_storage import count_feature_passes, get_feature_budget_bytes

ENCODER_GB = 1920 * 50 * 196 * 768 * 2 / 1e9  # Of Wall's frames, for each of the two encoders.


@pytest.fixture
def get_stored_gigabytes(tmp_path, open_preset):
    """Two encoders of equal size and FLOPs, of which the second is trained for 50 epochs."""
    sweep = "{worlds: [wall], encoders: [dinov2-b, mae], train: {later_epochs: [50], later_encoders: [mae]}}"
    (path := tmp_path / "sweep.yaml").write_text(sweep)

    def get_gigabytes(budget):
        jobs = open_preset(path, f"resources.feature_disk_gb={budget}").jobs
        return {job.tags.model: job.cost.disk_bytes / 1e9 for job in jobs if job.stage.name == "encode"}

    return get_gigabytes


def test_features_read_for_more_epochs_are_stored_first(get_stored_gigabytes):
    assert get_stored_gigabytes(ENCODER_GB + 0.001) == pytest.approx({"mae": ENCODER_GB, "dinov2-b": 0})


@pytest.mark.parametrize("budget", [0, 1, 40])
def test_stored_features_fill_the_budget(get_stored_gigabytes, budget):
    assert budget - 0.1 <= sum(get_stored_gigabytes(budget).values()) <= budget


@pytest.mark.parametrize(
    ("env", "encoder", "expected_count"), [("pusht", "dinov2-b", 10), ("pusht", "mae", 50)]
)
def test_pass_count_includes_later_epochs(paper, env, encoder, expected_count):
    assert count_feature_passes(paper.sweep, env, encoder) == expected_count


def test_default_budget_is_50_gb_for_a_local_store(tmp_path):
    assert get_feature_budget_bytes(Resources(), Store(tmp_path)) == 50e9


def test_default_budget_is_unlimited_for_a_remote_store():
    store = Mock(**{"filesystem.is_local": False})
    assert get_feature_budget_bytes(Resources(), store) == math.inf


def test_default_resources_validate_after_serialization():
    assert Resources.model_validate(Resources().model_dump()) == Resources()


def test_paper_preset_stores_every_shard(paper):
    jobs = [job for job in paper.jobs if job.stage.name == "encode"]
    assert all(len(job.partitions) == len(job.inputs["data"].partitions) for job in jobs)
