"""A grid is one job graph, in which cells share every job that they have in common."""

from collections import Counter

import pytest

from rayprh.config import load_sweep
from rayprh.config.loading import expand_grid
from rayprh.errors import InputError

PIXELS = "my_encoder.py:Pixels"


def count_jobs_by_stage(study):
    return Counter(job.stage.name for job in study.jobs)


def test_cells_are_the_product_of_the_axes():
    sweep = load_sweep("demo", {"grid": {"train.learning_rate": [3e-4, 1e-3], "model": {"depth": [4, 6]}}})
    actual = [(cell.train.learning_rate, cell.model.depth) for _, cell in expand_grid(sweep)]
    assert actual == [(3e-4, 4), (3e-4, 6), (1e-3, 4), (1e-3, 6)]


def test_cell_has_the_keys_of_the_same_settings_without_a_grid(tmp_path, example):
    grid = example(tmp_path, "grid.train.learning_rate=[0.01, 0.02]")
    assert {job.key for job in example(tmp_path, "train.learning_rate=0.02").jobs} < {
        job.key for job in grid.jobs
    }


def test_planner_axis_adds_only_planning_jobs(tmp_path, example):
    single, grid = example(tmp_path), example(tmp_path, "grid.plan.planner=[cem, fast]")
    assert set(count_jobs_by_stage(grid) - count_jobs_by_stage(single)) == {"plan", "diagnose"}


def test_jobs_of_different_cells_have_different_labels(tmp_path, example):
    jobs = example(tmp_path, "grid.train.learning_rate=[0.01, 0.02]").jobs
    assert len(set(map(repr, jobs))) == len(jobs)


def test_epochs_axis_continues_one_training_run(tmp_path, example):
    study = example(tmp_path, "grid.train.epochs=[2, 4]")
    short, long = (study.find_model("puck", PIXELS, cell={"train.epochs": n})[1].weights for n in (2, 4))
    assert (long.key, long.continues) == (short.key, short)


def test_model_of_an_unspecified_cell_raises(tmp_path, example):
    with pytest.raises(InputError, match="2 grid cells have this model"):
        example(tmp_path, "grid.train.learning_rate=[0.01, 0.02]").model("puck", PIXELS)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"plan.seed": list(range(50)), "plan.tasks": list(range(1, 51))}, "50 x 50 = 2,500 cells"),
        ({"train.learning_rat": [0.1]}, "did you mean 'learning_rate'"),
        ({"model.depth": [6, 0]}, "in the grid cell model.depth=0"),
        ({"model.depth": 6}, "non-empty list"),
        ({"model.depth": [6, 6]}, "contains a duplicate value"),
        ({"resources.cpus": [1, 2]}, "cannot be an axis"),
    ],
)
def test_invalid_grid_raises_with_its_cause(grid, message):
    with pytest.raises(InputError, match=message):
        load_sweep("demo", {"grid": grid})
