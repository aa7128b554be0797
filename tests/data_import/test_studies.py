"""Studies on imports. Each sweep uses the `worlds` section that the import printed."""

import math

import pyarrow.parquet as pq
import pytest
from data_import import source_files as sources
from data_import.mock_dino_wm import write_run

from rayprh.config.loading import validate_sweep
from rayprh.study import Study
from rayprh.study.preflight import run_preflight_checks
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import write_tables

TINY_SWEEP = {
    "name": "imported",
    "encoders": ["dinov2-s"],
    "model": {"depth": 2, "heads": 1, "head_dim": 8, "mlp_dim": 8, "inner_width": 8},
    "train": {"epochs": 1},
    "align": {"k": 2, "other_k": [], "null_draws": 20},
    "controls": {"second_seed": False, "without_proprio_cost": False, "diagnosis_tasks": 0},
}


pytestmark = pytest.mark.integration


@pytest.fixture
def run_study(store, compute, tmp_path):
    """Compute a tiny study with the given settings, and return its tables as lists of rows."""

    def compute_tables(**settings):
        study = Study(validate_sweep(TINY_SWEEP | settings), store)
        run_preflight_checks(StudyStatus(study))
        compute(study)
        write_tables(StudyStatus(study), tmp_path / "tables")
        return {path.stem: pq.read_table(path).to_pylist() for path in tmp_path.glob("tables/*.parquet")}

    return compute_tables


@pytest.mark.slow
def test_checkpoint_plans_aligns_and_stitches(tmp_path, run_import, run_study):
    data = sources.write_wall(tmp_path / "walks", sources.simulate_episodes("wall", [20] * 3))
    run_import(data, "--held-out", 0.6, "--frame-stride", 5)
    run = write_run(tmp_path / "imported", {"env": {"name": "wall"}, "num_hist": 1}, history=1, proprio_dim=2)
    _, worlds = run_import(run, "--data", "walks")
    planner = {"candidates": 4, "iterations": 1, "elites": 2}
    tables = run_study(
        worlds=worlds,
        plan={"planner": planner, "tasks": 1, "horizon": 1, "replans": 1, "baselines": []},
        stitch={
            "pairs": [{"front": "imported", "back": "dinov2-s"}],
            "depths": [1],
            "widths": [4],
            "epochs": 1,
            "controls": [],
        },
    )
    assert {row["model"] for row in tables["episodes"]} == {"dinov2-s", "imported", "imported(1-1)+dinov2-s"}
    assert all(math.isfinite(row["distances"][-1]) for row in tables["episodes"])
    assert ("imported", 7, "dinov2-s") in {
        (r["a_model"], r["a_epoch"], r["b_model"]) for r in tables["alignment"]
    }
    assert [math.isfinite(row["val_loss"]) for row in tables["stitch_trials"]] == [True]


def test_data_with_no_simulator_trains_and_aligns(tmp_path, run_import, run_study):
    episodes = [
        {name: episode[name] for name in ("frames", "actions")} for episode in sources.generate_episodes()
    ]
    # A built-in environment's name must not select its simulator.
    _, worlds = run_import(sources.write_groups(tmp_path / "rope.h5", episodes), "--held-out", 0.4)
    tables = run_study(worlds=worlds, features={"patches": 2})
    assert "episodes" not in tables
    assert [math.isfinite(row["val_loss"]) for row in tables["training"]] == [True, True]
    assert {row["b_space"] for row in tables["alignment"]} == {"encoder", "inputs", "predictor"}
