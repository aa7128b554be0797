"""The numbers in the report's tables and figures."""

import random

import numpy as np
import pandas as pd
import pytest
from analysis.synthetic_run import SyntheticRun, create_sweep

from rayprh.analysis.paper import assess_comparability, find_departures
from rayprh.analysis.run_data import RunData
from rayprh.config import load_sweep
from rayprh.metrics.intervals import wilson
from rayprh.report.build import build_sections
from rayprh.report.formatting import serialize_csv


def set_solved_count(run, count, **tags):
    """Make the policy with `tags` solve its first `count` tasks, each with its second plan."""
    for row in run.tables["episodes"]:
        if tags.items() <= row.items():
            solved = row["task"] < count
            row |= {"solved": solved, "distances": [9.0, 5.0, 1.0] if solved else [9.0] * 11}


def collect_frames(run, directory):
    sections = build_sections(RunData(run.write(directory) / "data"))
    return {item.name: item.data for section in sections for item in section.items}


@pytest.fixture(scope="module")
def planning_frames(tmp_path_factory):
    plan = {"baselines": ["no-op", "proprio"]}
    run = SyntheticRun(
        create_sweep(worlds={"wall": {}, "rope": {}}, seeds=[0, 1], stitch={}, plan=plan)
    ).add_planning()
    run.tables["episodes"] = [
        row for row in run.tables["episodes"] if (row["env"], row["model"]) != ("rope", "proprio")
    ]
    set_solved_count(run, 40, env="wall", model="siglip", role="model")
    set_solved_count(run, 10, env="wall", model="siglip", role="alpha0")
    for row in run.tables["episodes"]:
        if (row["env"], row["model"]) == ("wall", "dinov2-s"):
            row |= {"block_solved_at_start": row["task"] < 10, "block_solved": row["task"] < 20}
            row |= {"solved": row["task"] < 30, "distances": [9.0] * (2 if row["task"] < 5 else 3)}
    return collect_frames(run, tmp_path_factory.mktemp("planning"))


@pytest.fixture(scope="module")
def complete_run():
    return SyntheticRun(create_sweep()).add_all_tables(episode_count=10)


@pytest.fixture(scope="module")
def complete_frames(complete_run, tmp_path_factory):
    return collect_frames(complete_run, tmp_path_factory.mktemp("complete"))


def test_planning_row_has_the_scores_of_its_episodes(planning_frames):
    row = planning_frames["planning"].set_index(["env", "model"]).loc["wall", "siglip"]
    columns = ["success_rate", "low", "high", "distance", "success_rate_alpha0"]
    assert list(row[columns]) == pytest.approx([0.8, *wilson(40, 50), 2.6, 0.2])
    assert list(row[["tasks", "seeds", "planner", "paper", "status"]]) == [50, 2, "cem 50x30", 0.86, ""]


def test_first_plan_and_block_success_count_only_their_episodes(planning_frames):
    row = planning_frames["planning"].set_index(["env", "model"]).loc["wall", "dinov2-s"]
    assert list(row[["first_plan_success", "block_success"]]) == pytest.approx([5 / 50, 10 / 40])


def test_environment_without_success_criterion_has_only_distances(planning_frames):
    rows = planning_frames["planning"].query("env == 'rope'")
    assert rows["success_rate"].isna().all() and rows["distance_high"].notna().all()


def test_proprio_baseline_is_listed_only_where_it_exists(planning_frames):
    assert set(planning_frames["planning"].query("model == 'proprio'")["env"]) == {"wall"}
    assert set(planning_frames["paired_tests"].query("against == 'proprio'")["env"]) == {"wall"}


def test_score_by_plan_keeps_the_last_result(planning_frames):
    curve = planning_frames["success_by_replan"].query("env == 'wall' and model == 'siglip'")
    assert list(curve["value"]) == pytest.approx([0, 0, *[0.8] * 9])


def test_cost_plots_scale_plans_by_their_cost(planning_frames):
    for unit, cost in (("rollouts", 1500), ("seconds", 0.5)):
        curve = planning_frames[f"success_by_{unit}"].query("env == 'wall' and model == 'resnet18'")
        assert list(curve[unit]) == pytest.approx(cost * np.arange(1, 11))


def test_advantage_is_positive_for_the_better_policy(planning_frames):
    rows = planning_frames["paired_tests"].query("model == 'siglip' and against == 'no-op'")
    rows = rows.drop_duplicates("env").set_index("env")  # Success is listed before distance.
    assert rows.loc["wall", "lead"] == pytest.approx(0.8) and rows.loc["rope", "lead_low"] > 0


def test_p_values_agree_with_intervals(planning_frames):
    rows = planning_frames["paired_tests"]
    excludes_zero = (rows["lead_low"] > 0) | (rows["lead_high"] < 0)
    assert excludes_zero.nunique() == 2 and excludes_zero.equals(rows["p_value"] < 0.05)


def create_stitched_run(back_solved_count):
    stitch = {"pairs": [{"front": "dinov2-s", "back": "siglip"}], "widths": [8, 16], "controls": ["no_back"]}
    run = SyntheticRun(create_sweep(seeds=[0, 1], stitch=stitch)).add_planning()
    set_solved_count(run, 40, model="dinov2-s", seed=0)
    set_solved_count(run, back_solved_count, model="siglip", seed=0)
    set_solved_count(run, 15, control="none")
    set_solved_count(run, 10, control="no_back")
    set_solved_count(run, 5, model="random")
    return run


def test_retention_uses_the_stitched_seeds(build_items):
    items = build_items(create_stitched_run(back_solved_count=25))
    row = items["table2"].data.iloc[0]
    assert list(row[["retention", "retention_over_random", "width", "paper"]]) == pytest.approx(
        [0.3 / (0.8 * 0.5), (0.3 - 0.1) / (0.8 - 0.1), 16, 0.62]
    )
    assert list(items["stitch_controls"].data["lead"]) == pytest.approx([0.1])


def test_retention_is_undefined_if_a_model_solves_nothing(build_items):
    table = build_items(create_stitched_run(back_solved_count=0))["table2"]
    assert table.data["retention"].isna().all() and list(table.display["Retention"]) == ["undefined"]


def test_directions_pair_each_stitch_with_its_reverse(build_items):
    pairs = [{"front": "dinov2-s", "back": "siglip"}, {"front": "siglip", "back": "dinov2-s"}]
    run = SyntheticRun(create_sweep(stitch={"pairs": pairs, "controls": []})).add_planning()
    set_solved_count(run, 45, front="dinov2-s")
    set_solved_count(run, 20, front="siglip")
    (row,) = build_items(run)["stitch_directions"].data.to_dict("records")
    assert [row["a_to_b"], row["b_to_a"], row["lead"]] == pytest.approx([0.9, 0.4, 0.5])


@pytest.mark.parametrize("env", ["wall", "rope"])
def test_best_anchor_is_the_best_planner(env):
    run = SyntheticRun(create_sweep(worlds={env: {}}, align={"anchor": "best"}, stitch={}))
    assert run.add_planning({"dinov2-s": 0.5}).analyze().planning.get_anchor(env) == "siglip"


@pytest.mark.parametrize(
    ("name", "figure_query", "table_query"),
    [
        ("figure3_anchored", "epoch == 1", "b_model == 'dinov2-s' and b_epoch == 3"),
        ("control_same_epoch", "epoch == 1", "b_model == 'dinov2-s' and b_epoch == 1"),
        (
            "figure5_encoder_predictor",
            "epoch == 1 and comparison == 'same epoch'",
            "b_model == 'dinov2-s' and b_epoch == 1",
        ),
        (
            "figure5_encoder_predictor",
            "epoch == 1 and comparison == 'final anchor'",
            "b_model == 'dinov2-s' and b_epoch == 3",
        ),
        ("figure6_within_model", "epoch == 1", "b_space == 'encoder'"),
        ("control_references", "epoch == 1 and reference == 'true state'", "b_space == 'state'"),
    ],
)
def test_figure_compares_the_representations_that_it_names(
    complete_run, complete_frames, name, figure_query, table_query
):
    stored = pd.DataFrame(complete_run.tables["alignment"]).query("neighbours == 'all' and null_mean.notna()")
    expected = stored.query(f"a_model == 'siglip' and a_epoch == 1 and {table_query}")[
        ["value", "low", "high"]
    ]
    actual = complete_frames[name].query(f"model == 'siglip' and {figure_query}")[list(expected)]
    assert len(expected) == 1
    np.testing.assert_allclose(actual, expected)


def test_dynamics_alignment_is_given_as_a_fraction_of_the_ceiling(complete_frames):
    fractions = complete_frames["dynamics_alignment"].set_index("model")["fraction_of_ceiling"]
    assert dict(fractions) == pytest.approx({"siglip": 0.75, "resnet18": 0}, abs=0.06)


def test_eigenmaps_are_rotated_onto_the_anchor(complete_frames):
    points = complete_frames["figure4_eigenmaps"].set_index(["model", "id"])[["x", "y"]]
    offsets = points.loc["siglip"] - points.loc["dinov2-s"]
    assert np.hypot(offsets["x"], offsets["y"]).mean() < 0.15  # As stored, they are one radian apart.


def test_diagnosis_finds_no_distortion_in_an_isometric_model(complete_frames):
    rows = complete_frames["appendix_f_errors"].set_index("model")
    columns = ["geometry_error", "rank_real_task", "kappa_visual_low", "kappa_visual_high"]
    assert list(rows.loc["dinov2-s", columns]) == pytest.approx([0, 1, 0.5, 0.5], abs=1e-9)
    assert rows.loc["siglip", "geometry_error"] > 0.01


def test_diagnosis_counts_bound_violations(build_items):
    run = SyntheticRun(create_sweep(stitch={})).add_descriptive_tables(sample_count=5)
    run.tables["diagnosis"][-1]["predicted_cost"] += 100
    assert list(build_items(run)["appendix_f_errors"].data["bound_violations"]) == [0, 0, 1]


def test_coverage_counts_each_visited_cell_once(complete_frames):
    row = complete_frames["datasets"].set_index("split").loc["train"]
    assert list(row[["episodes", "coverage", "contact_rate"]]) == [20, 4 / 16, 0.25]


@pytest.mark.parametrize(
    ("job_fields", "expected_status"),
    [
        (
            {
                "tags": {"env": "wall", "model": "resnet18", "seed": 0, "role": "model"},
                "tables": ["episodes"],
            },
            "blocked",
        ),
        ({}, "missing"),
    ],
    ids=["tagged", "without tags"],
)
def test_incomplete_job_is_found_by_its_tags(build_items, job_fields, expected_status):
    run = SyntheticRun(create_sweep(stitch={})).add_planning()
    run.tables["episodes"] = [
        row for row in run.tables["episodes"] if row["model"] != "resnet18" and row["task"] < 49
    ]
    run.record["holes"] = [
        {"stage": "plan", "label": "any text", "status": "blocked", "cause": ""} | job_fields
    ]
    items = build_items(run)
    statuses = items["planning"].data.set_index("model")["status"]
    assert list(statuses[["resnet18", "siglip"]]) == [
        f"{expected_status}: has 0 of 50",
        "missing: has 49 of 50",
    ]
    assert items["table1"].incomplete_jobs and not items["table2"].incomplete_jobs


def test_row_order_changes_no_file(complete_run, complete_frames, tmp_path):
    for rows in complete_run.tables.values():
        random.Random(0).shuffle(rows)
    for name, frame in collect_frames(complete_run, tmp_path).items():
        assert serialize_csv(frame) == serialize_csv(complete_frames[name]), name


def test_paper_preset_has_no_departures():
    assert find_departures(load_sweep("paper")) == []


def test_any_departure_makes_scores_incomparable():
    sweep = load_sweep("paper", ["worlds.wall.episodes=10"])
    assert [departure[:2] for departure in find_departures(sweep)] == [("wall", "episodes")]
    assert [assess_comparability(sweep, env).comparable for env in ("wall", "pointmaze", "rope")] == [
        "no",
        "roughly",
        "no",
    ]
