"""The paper's Appendix F: the sources of error in a planning cost, and loss against planning score."""

import math
from collections.abc import Iterator

import pandas as pd

from rayprh import tables
from rayprh.analysis.diagnosis import compute_cost_error, summarize_diagnosis
from rayprh.analysis.planning_results import PolicyId
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.report.charts import CurveChart, ScatterChart
from rayprh.report.formatting import format_number
from rayprh.report.items import ColumnFormatter, NumberColumn, Plot, Section, build_table
from rayprh.tables import Row


def _iterate_error_terms(summaries: list[Row]) -> Iterator[Row]:
    for row in summaries:
        for term in ("rollout", "geometry", "total"):
            if not math.isnan(value := row[f"{term}_error"]):
                yield {"env": row["env"], "model": row["model"], "term": term, "value": value}


def _iterate_loss_score_rows(analysis: CellAnalysis) -> Iterator[Row]:
    planning = analysis.planning
    for kind, column in (("raw loss", "val_loss"), ("relative loss", "relative_loss")):
        for results, model in analysis.iterate_models() if len(analysis.data.model_names) > 1 else ():
            policy = PolicyId(results.env, model)
            loss, score = (
                analysis.data.get_final_losses(results.env, model)[column].mean(),
                planning.estimate_score(policy),
            )
            if score.is_known and not math.isnan(loss):
                tags = {"env": results.env, "model": model, "planner": planning.get_planner(policy)}
                yield (
                    tags
                    | {"measure": planning.get_score_name(results.env), "kind": kind, "loss": loss}
                    | score._asdict()
                )


def _build_distortion_columns(modality: str) -> dict[str, ColumnFormatter]:
    def format_range(row: Row) -> str:
        return " to ".join(
            dict.fromkeys(format_number(row[f"kappa_{modality}_{end}"], ".3g") for end in ("low", "high"))
        )

    return {
        f"Kappa, {modality}": format_range,
        f"Ratio, {modality}": NumberColumn(f"kappa_{modality}_spread"),
    }


def build_section(analysis: CellAnalysis) -> Section:
    """Return the planning cost diagnosis of one cell."""
    data = analysis.data
    groups, jobs = (
        dict(iter(data.get_table(tables.DIAGNOSIS).groupby(["env", "model"]))),
        data.find_incomplete_jobs(tables.DIAGNOSIS),
    )
    frames = [
        groups[key] for results, model in analysis.iterate_models() if (key := (results.env, model)) in groups
    ]
    summaries = [summarize_diagnosis(rows) for rows in frames]
    plans = pd.concat(frames, ignore_index=True) if frames else data.get_table(tables.DIAGNOSIS)[:0]
    plans = plans.assign(cost_error=compute_cost_error(plans))
    name_columns: dict[str, ColumnFormatter | str] = {
        "Environment": "env",
        "Model": "model",
        "Plans": "plans",
    }
    items = [
        build_table(
            "appendix_f_errors",
            "Rollout error and geometry distortion",
            "Mean absolute differences, as fractions of the mean real cost. Rollout: predicted against "
            "real latent cost. Geometry: real latent cost against squared task distance, rescaled by least "
            "squares. Total: predicted cost against that distance. Ranks are Spearman correlations among "
            "one task's plans.",
            summaries,
            name_columns
            | {
                "Rollout": NumberColumn("rollout_error"),
                "Geometry": NumberColumn("geometry_error"),
                "Total": NumberColumn("total_error"),
                "Rank: predicted, real": NumberColumn("rank_predicted_real"),
                "Rank: real, task": NumberColumn("rank_real_task"),
                "Rank: predicted, task": NumberColumn("rank_predicted_task"),
            },
            incomplete_jobs=jobs,
            is_collapsed=len(data.envs) > 1,
        ),
        build_table(
            "appendix_f_lemmas",
            "The cost error bound and the distortion constants",
            "Tightness is the largest cost error over its bound. Kappa is the range of root-mean-square "
            "latent distance over true distance; the ratio of its 95th to its 5th percentile is 1 without "
            "distortion.",
            summaries,
            {
                **name_columns,
                "Above the bound": "bound_violations",
                "Tightness": NumberColumn("bound_tightness", ".2g"),
                **_build_distortion_columns("visual"),
                **_build_distortion_columns("proprio"),
            },
            incomplete_jobs=jobs,
            is_collapsed=True,
        ),
        Plot(
            "appendix_f_error_split",
            "The terms of the cost error",
            "The total cannot exceed the sum of the other two.",
            pd.DataFrame(_iterate_error_terms(summaries)),
            CurveChart(
                x="term", x_label="error term", y_label="error / mean real cost", shares_y_scale=False
            ),
            incomplete_jobs=jobs,
        ),
        Plot(
            "appendix_f_lemma1",
            "Cost error against its bound",
            "One point per candidate plan. The bound holds if no point lies above the dotted line.",
            plans[["env", "model", "task", "bound", "cost_error"]],
            ScatterChart(
                x="bound",
                y="cost_error",
                x_label="bound",
                y_label="|predicted - real cost|",
                diagonal_label="error = bound",
            ),
            incomplete_jobs=jobs,
            paper_item="Lemma 1",
        ),
        Plot(
            "appendix_f_distortion",
            "Latent distance against task distance",
            "Without distortion, a model's points would lie on one line through the origin.",
            plans[["env", "model", "task", "task_distance", "visual_latent_distance"]],
            ScatterChart(
                x="task_distance",
                y="visual_latent_distance",
                x_label="task distance to the goal",
                y_label="visual latent distance",
            ),
            incomplete_jobs=jobs,
        ),
        Plot(
            "loss_against_success",
            "Planning score against validation loss",
            "A raw loss is in the units of its encoder's features; the relative loss has no unit.",
            pd.DataFrame(_iterate_loss_score_rows(analysis)),
            ScatterChart(
                x="loss",
                y="value",
                x_label="validation loss",
                y_label="planning score",
                facet="kind",
                subtitle="{measure}",
                is_log_x=True,
            ),
            incomplete_jobs=data.find_incomplete_jobs(tables.TRAINING, tables.EPISODES),
        ),
    ]
    introduction = (
        "As in the paper's Appendix F, candidate plans near the planner's solution were both rolled out by "
        "the first seed's model (predicted cost) and executed in the simulator (real cost)."
    )
    return Section("appendix-f", "Planning cost", [introduction] if frames else [], items)
