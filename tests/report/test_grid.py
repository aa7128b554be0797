"""A grid's report compares cells in one section, and reports them separately in all others."""

import pandas as pd
import pytest
from analysis.synthetic_alignment import build_side_columns
from analysis.synthetic_run import SyntheticRun, create_sweep, write_grid_directory
from scipy import stats

from rayprh.report import build_report
from rayprh.report.formatting import serialize_csv
from rayprh.tables import name_axis_columns, normalize_axis_values

AXES = [{"model.depth": 2, "plan.planner": "cem"}, {"model.depth": 6, "plan.planner": "cem"}]


def create_cell(seed, success_rate):
    sweep = create_sweep(
        encoders=["dinov2-s"], seeds=[0, 1, 2], align={}, stitch={}, plan={"tasks": 12, "replans": 2}
    )
    run = SyntheticRun(sweep, seed).add_training().add_planning({"dinov2-s": success_rate})
    for row in run.tables["training"]:
        row["val_loss"] += 0.01 * row["seed"] + 0.1 * seed
    return run


@pytest.fixture(scope="module")
def cells():
    return [create_cell(0, 0.0), create_cell(1, 1.0)]


@pytest.fixture(scope="module")
def grid_directory(cells, tmp_path_factory):
    constants = {
        "env": "wall",
        "a_cell": 0,
        "b_cell": 1,
        "metric": "mutual_knn",
        "pooling": "mean",
        "neighbours": "all",
        "k": 10,
    }
    rows = [
        constants
        | build_side_columns("a", ("dinov2-s", seed, "predictor", 3))
        | build_side_columns("b", ("dinov2-s", seed, "predictor", 3))
        | {"value": 0.4 + 0.1 * seed, "influence": [0.001, -0.001] * 5}
        for seed in range(3)
    ]
    directory = write_grid_directory(
        tmp_path_factory.mktemp("grid"), list(zip(AXES, cells, strict=True)), {"grid_alignment": rows}
    )
    return build_report(directory).parent


def test_grid_table_has_axes_then_scores(grid_directory):
    table = pd.read_csv(grid_directory / "tables" / "grid.csv")
    assert list(table.columns[:5]) == ["model.depth", "plan.planner", "env", "model", "success_rate"]
    assert table[["model.depth", "success_rate", "seeds"]].to_numpy().tolist() == [[2, 0, 3], [6, 1, 3]]


def test_grid_loss_interval_is_over_seeds(grid_directory):
    row, losses = pd.read_csv(grid_directory / "tables" / "grid.csv").iloc[1], [0.4, 0.41, 0.42]
    expected = stats.t.interval(0.95, 2, 0.41, stats.sem(losses))
    assert list(row[["val_loss_low", "val_loss_high"]]) == pytest.approx(expected, abs=1e-5)


def test_grid_figures_are_rendered(grid_directory):
    names = {path.stem for path in grid_directory.glob("figures/*.png")}
    assert names == {"grid_scores", "success_by_rollouts", "success_by_seconds", "grid_alignment_matrix"}


def test_alignment_between_cells_names_both_cells(grid_directory):
    (row,) = pd.read_csv(grid_directory / "tables" / "grid_alignment.csv").to_dict("records")
    assert [row[name] for name in ("a.model.depth", "b.model.depth", "value", "seeds")] == [2, 6, 0.5, 3]


def test_cell_rows_equal_rows_of_standalone_run(cells, grid_directory, build_items):
    grid_items, compared_count = build_items(grid_directory), 0
    for name, item in build_items(cells[1]).items():
        if len(item.data):
            rows = grid_items[name].data.query("`model.depth` == 6")
            assert serialize_csv(rows[item.data.columns]) == serialize_csv(item.data), name
            compared_count += 1
    assert compared_count > 10


def test_stopped_cell_keeps_its_row_and_is_not_a_failure(cells, tmp_path):
    stopped = SyntheticRun(cells[0].sweep)
    job = {"stage": "train", "label": "", "status": "stopped", "cause": "by ASHA", "tables": ["training"]}
    stopped.record["holes"] = [job | {"tags": {"env": "wall", "model": "dinov2-s"}}]
    page = build_report(write_grid_directory(tmp_path, list(zip(AXES, [stopped, cells[1]], strict=True))))
    statuses = pd.read_csv(tmp_path / "tables" / "grid.csv", keep_default_na=False)["status"]
    assert list(statuses) == ["stopped: has 0 of 3 trainings", ""] and "is incomplete" not in page.read_text()


def test_axis_of_mixed_types_becomes_text():
    cells = [{"a": 1, "b": "cem", "c": [1]}, {"a": 0.5, "b": {"name": "mppi"}, "c": None}]
    expected = [{"a": 1, "b": "cem", "c": "[1]"}, {"a": 0.5, "b": '{"name": "mppi"}', "c": "null"}]
    assert normalize_axis_values(cells) == expected


def test_axis_does_not_replace_a_column_of_the_same_name():
    assert name_axis_columns({"seeds": 1, "model.depth": 2}, ["seeds"]) == {"grid.seeds": 1, "model.depth": 2}
