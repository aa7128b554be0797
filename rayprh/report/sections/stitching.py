"""Stitching: the paper's Table 2, its controls, the interchange test, and the adapter trials."""

import math
from collections.abc import Iterator

import pandas as pd

from rayprh import tables
from rayprh.analysis.claims.dynamics import TRAINED_CONDITION
from rayprh.analysis.paper import assess_comparability, get_paper_stitched_success
from rayprh.analysis.planning_results import PlanningResults
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import CellData, compute_relative_loss
from rayprh.analysis.statistics import Effect, combine_seed_estimates, estimate_task_mean
from rayprh.analysis.stitching_results import (
    InterchangeResults,
    estimate_retention,
    estimate_retention_over_random,
    get_endpoint_outcomes,
    get_stitch_policy,
)
from rayprh.config.stitch import StitchId
from rayprh.report.charts import CurveChart, HeatmapChart
from rayprh.report.formatting import MISSING
from rayprh.report.items import (
    ColumnFormatter,
    IntervalColumn,
    Item,
    NumberColumn,
    Plot,
    Section,
    Table,
    build_table,
)
from rayprh.tables import Row

_STITCH_KEY = ["env", "front", "back", "depth", "control"]
_NAME_COLUMNS: dict[str, ColumnFormatter | str] = {
    "Environment": "env",
    "Front": "front",
    "Back": "back",
    "Depth": "depth",
}


def _estimate_endpoint_mean(planning: PlanningResults, stitch: StitchId, model: str, column: str) -> float:
    return estimate_task_mean(
        get_endpoint_outcomes(planning, stitch, model, column), column == "success"
    ).value


def _summarize_stitch(planning: PlanningResults, stitch: StitchId, trials: pd.DataFrame) -> Row:
    """Return a row of Table 2. `trials` are the first seed's."""
    data, policy = planning.data, get_stitch_policy(stitch)
    best_trial = trials.loc[trials["val_loss"].idxmin()] if len(trials) else {}
    trial_count = 1 if stitch.control == "linear" else len(data.sweep.stitch.widths)
    trial_status = data.describe_status(
        tables.STITCH_TRIALS, len(trials), trial_count, env=stitch.env, model=stitch.name
    )
    planning_status = planning.describe_status(policy) if stitch.env in data.simulated_envs else ""
    return {name: getattr(stitch, name) for name in _STITCH_KEY} | {
        "width": best_trial.get("width", math.nan),
        "relative_loss": best_trial.get("relative_loss", math.nan),
        **planning.estimate_success(policy).to_columns("success_rate"),
        "front_success": _estimate_endpoint_mean(planning, stitch, stitch.front, "success"),
        "back_success": _estimate_endpoint_mean(planning, stitch, stitch.back, "success"),
        **estimate_retention(planning, [stitch]).compute_effect().to_columns("retention"),
        **planning.estimate_distance(policy).to_columns("distance"),
        "planner": planning.get_planner(policy),
        "paper": get_paper_stitched_success(data, stitch),
        "comparable": assess_comparability(data.sweep, stitch.env).comparable,
        "status": f"trials {trial_status}" if trial_status else planning_status,
        **estimate_retention_over_random(planning, stitch)
        .compute_effect()
        .to_columns("retention_over_random"),
        "seeds": planning.get_episodes(policy)["seed"].nunique(),
    }


def _iterate_stitch_rows(planning: PlanningResults, trials: pd.DataFrame) -> Iterator[Row]:
    trials_by_stitch = dict(iter(trials.groupby(_STITCH_KEY)))
    for env in planning.data.envs:
        stitches = planning.data.sweep.get_stitch_ids(env)
        for stitch in stitches:
            key = tuple(getattr(stitch, name) for name in _STITCH_KEY)
            row = _summarize_stitch(planning, stitch, trials_by_stitch.get(key, trials[:0]))
            if stitch.control != "none":  # A control belongs to the first pair.
                original = stitches[0]._replace(depth=stitch.depth)
                statistic = planning.estimate_advantage(
                    get_stitch_policy(original), get_stitch_policy(stitch)
                )
                row |= statistic.compute_effect().to_columns("lead")
            yield row


def _format_retention(row: Row) -> str:
    return (
        "undefined" if 0 in (row["front_success"], row["back_success"]) else IntervalColumn("retention")(row)
    )


_SCORE_COLUMNS: dict[str, ColumnFormatter | str] = {
    "Relative\nloss": NumberColumn("relative_loss"),
    "Success": IntervalColumn("success_rate"),
    "Distance": lambda row: IntervalColumn("distance")(row) if math.isnan(row["success_rate"]) else MISSING,
    "Retention": _format_retention,
    "Retention\nover random": IntervalColumn("retention_over_random"),
}


def _iterate_direction_rows(planning: PlanningResults) -> Iterator[Row]:
    for env in planning.data.simulated_envs:
        stitches = [stitch for stitch in planning.data.sweep.get_stitch_ids(env) if stitch.control == "none"]
        for index, stitch in enumerate(stitches):
            if (reverse := stitch._replace(front=stitch.back, back=stitch.front)) in stitches[index + 1 :]:
                policies = get_stitch_policy(stitch), get_stitch_policy(reverse)
                statistic = planning.estimate_advantage(*policies)
                yield {"env": env, "a": stitch.front, "b": stitch.back, "depth": stitch.depth} | {
                    "a_to_b": planning.estimate_score(policies[0]).value,
                    "b_to_a": planning.estimate_score(policies[1]).value,
                    **statistic.compute_effect().to_columns("lead"),
                    "p_value": statistic.p_value,
                    "tasks": statistic.unit_count,
                    "planner": planning.get_planner(policies[0]),
                    "status": planning.describe_status(policies[0]) or planning.describe_status(policies[1]),
                }


def _iterate_depth_rows(planning: PlanningResults) -> Iterator[Row]:
    for env in planning.data.simulated_envs:
        measure = planning.get_score_name(env)
        for front, back, depths in planning.data.sweep.get_stitch_pairs(env):
            for depth in sorted(depths) if len(depths) > 1 else ():
                stitch = StitchId(env, front, back, depth)
                policy = get_stitch_policy(stitch)
                tags = {"env": env, "pair": f"{front} to {back}", "depth": depth, "measure": measure}
                tags["planner"] = planning.get_planner(policy)
                if (score := planning.estimate_score(policy)).is_known:
                    yield tags | {"model": "stitched", "variant": ""} | score._asdict()
                    for model in dict.fromkeys((front, back)):
                        if (
                            own_score := Effect(_estimate_endpoint_mean(planning, stitch, model, measure))
                        ).is_known:
                            yield tags | {"model": model, "variant": "unstitched"} | own_score._asdict()


def _get_trial_losses(data: CellData, trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials of the pairs that were trained with several adapter widths."""
    rows = (
        trials[trials["control"] == "none"].rename(columns={"relative_loss": "value"}).dropna(subset="value")
    )
    if rows.empty or len(data.sweep.stitch.widths) == 1:
        return pd.DataFrame()
    rows = rows.assign(pair=rows["front"] + " to " + rows["back"])
    return rows[["env", "pair", "depth", "width", "val_loss", "copy_loss", "value"]]


def _build_interchange_table(data: CellData) -> Table:
    rows, conditions = (
        [],
        dict.fromkeys([TRAINED_CONDITION, *data.get_table(tables.INTERCHANGE)["condition"].unique()]),
    )
    for env in data.envs:
        results = InterchangeResults(data, env)
        for stitch in results.stitches:
            estimates = results.get_estimates([stitch])
            row: Row = {"env": env, "front": stitch.front, "back": stitch.back, "depth": stitch.depth}
            for condition in conditions:
                row |= (
                    combine_seed_estimates(estimates.get(condition, []))
                    .compute_effect()
                    .to_columns(condition)
                )
            rows.append(row | {"seeds": len(estimates.get(TRAINED_CONDITION, []))})
    return build_table(
        "interchange",
        "Interchange test",
        "The interchange score of the trained front model, and of each control that replaces it. The models "
        "share dynamics only if the trained front exceeds every control.",
        rows,
        _NAME_COLUMNS
        | {name.replace("_", " ").capitalize(): IntervalColumn(name) for name in conditions}
        | {"Seeds": "seeds"},
        incomplete_jobs=data.find_incomplete_jobs(tables.INTERCHANGE),
    )


def build_section(analysis: CellAnalysis) -> Section:
    """Return the stitching results of one cell."""
    data, planning = analysis.data, analysis.planning
    trials = data.get_table(tables.STITCH_TRIALS)
    trials = trials.assign(relative_loss=compute_relative_loss(trials))[trials["seed"] == data.first_seed]
    rows = list(_iterate_stitch_rows(planning, trials))
    jobs = data.find_incomplete_jobs(tables.STITCH_TRIALS) + data.find_incomplete_jobs(
        tables.EPISODES, role="stitch"
    )
    items: list[Item] = [
        build_table(
            "table2",
            "Planning with stitched models",
            "The paper's retention can exceed 1 even if success falls. Retention over random is (stitched "
            "- random) / (front - random): 1 at the front model's score, and 0 at the level of random "
            "actions.",
            (row for row in rows if row["control"] == "none"),
            _NAME_COLUMNS
            | {"Front\nalone": NumberColumn("front_success"), "Back\nalone": NumberColumn("back_success")}
            | _SCORE_COLUMNS
            | {"Paper": lambda row: MISSING if row["comparable"] == "no" else NumberColumn("paper")(row)}
            | {"Seeds": "seeds", "Incomplete": "status"},
            incomplete_jobs=jobs,
            paper_item="Table 2",
        ),
        build_table(
            "stitch_controls",
            "Stitching controls",
            "self: a model stitched to itself. linear: adapters without a hidden layer. untrained_front "
            "and untrained_back: that model is at epoch 0. no_back: no back blocks. If the real stitch has "
            "no advantage over the last two, its success does not depend on what the back model learned.",
            (row for row in rows if row["control"] != "none"),
            _NAME_COLUMNS
            | {"Control": "control"}
            | {heading: column for heading, column in _SCORE_COLUMNS.items() if heading != "Retention"}
            | {"Advantage of\nthe real stitch": IntervalColumn("lead"), "Incomplete": "status"},
            incomplete_jobs=jobs,
        ),
        _build_interchange_table(data),
        build_table(
            "stitch_directions",
            "Both directions",
            "Each pair's score with A in front and with B in front, and the paired advantage of the first.",
            _iterate_direction_rows(planning),
            {
                "Environment": "env",
                "A": "a",
                "B": "b",
                "Depth": "depth",
                "A to B": NumberColumn("a_to_b"),
                "B to A": NumberColumn("b_to_a"),
                "Advantage": IntervalColumn("lead"),
                "p": NumberColumn("p_value", ".2g"),
                "Incomplete": "status",
            },
            incomplete_jobs=jobs,
            is_collapsed=True,
        ),
        Plot(
            "stitch_depth",
            "Planning score by split depth",
            "The pairs that were stitched at several depths.",
            pd.DataFrame(_iterate_depth_rows(planning)),
            CurveChart(
                x="depth", x_label="split depth", y_label="planning score", facet="pair", subtitle="{measure}"
            ),
            incomplete_jobs=jobs,
        ),
        Plot(
            "stitch_depth_by_width",
            "Relative loss by split depth and adapter width",
            "The first seed's trials; lower is better. Each depth plans with its best width.",
            _get_trial_losses(data, trials),
            HeatmapChart(
                x="width",
                y="depth",
                x_label="adapter width",
                y_label="split depth",
                value_label="relative loss",
                facet="pair",
            ),
            incomplete_jobs=jobs,
        ),
    ]
    introduction = (
        "Only the adapters of a stitched model are trained, and their width is chosen by validation loss."
    )
    return Section("stitching", "Stitching", [introduction], items)
