"""Comparisons between the cells of a grid. No other module of the analysis reads more than one cell."""

from collections.abc import Iterator

import numpy as np

from rayprh import tables
from rayprh.analysis.planning_results import PolicyId
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import CellData, RunData
from rayprh.analysis.statistics import Effect, combine_seed_estimates, estimate_mean
from rayprh.metrics import Estimate
from rayprh.tables import Row


def _estimate_rollout_error(data: CellData, env: str, model: str) -> Effect:
    """Return the relative rollout error at the last step, over seeds."""
    rows = data.get_table(tables.ROLLOUT_ERRORS)
    rows = rows[
        (rows["env"] == env) & (rows["model"] == model) & rows["seed"].isin(data.sweep.get_seeds(env))
    ]
    return estimate_mean(rows.loc[rows["step"] == rows["step"].max(), "relative_error"]).clip(0, np.inf)


def summarize_cell(analysis: CellAnalysis) -> Iterator[Row]:
    """Yield the scores of each environment and model of one cell, with intervals that include seeds."""
    data, planning = analysis.data, analysis.planning
    for results, model in analysis.iterate_models():
        env, policy = results.env, PolicyId(results.env, model)
        losses, anchor = data.get_final_losses(env, model), planning.get_anchor(env)
        random_policy = PolicyId(env, "random", "baseline")
        alignment = results.summarize_pair(results.get_final(model), results.get_final(anchor))
        expected_seed_count = len(results.seeds) if model in data.sweep.trained_model_names else 0
        training_status = data.describe_status(
            tables.TRAINING, len(losses), expected_seed_count, env=env, model=model
        )
        yield {
            "env": env,
            "model": model,
            **dict(zip(("success_rate", "low", "high"), planning.estimate_success(policy), strict=True)),
            **planning.estimate_distance(policy).to_columns("distance"),
            **estimate_mean(losses["val_loss"]).clip(0, np.inf).to_columns("val_loss"),
            **estimate_mean(losses["relative_loss"]).clip(0, np.inf).to_columns("relative_loss"),
            **_estimate_rollout_error(data, env, model).to_columns("rollout_error"),
            **Effect(*(alignment.get(name, np.nan) for name in Effect._fields)).to_columns(
                "anchor_alignment"
            ),
            "random_success_rate": planning.estimate_success(random_policy).value,
            "random_distance": planning.estimate_distance(random_policy).value,
            "rollouts_per_plan": planning.compute_cost_per_plan(policy)["rollouts"],
            "planner": planning.get_planner(policy),
            "tasks": planning.get_episodes(policy)["task"].nunique(),
            "seeds": len(losses),
            "status": f"{training_status} trainings"
            if training_status
            else planning.describe_status(policy) * (env in data.simulated_envs),
        }


def summarize_grid_alignment(run: RunData) -> Iterator[Row]:
    """Yield the m-kNN of each compared pair of cells and models, over seeds."""
    rows = run.grid_alignment
    rows = rows[(rows["metric"] == "mutual_knn") & rows["a_layer"].isna() & (rows["a_space"] == "predictor")]
    key_columns = ["env", "a_cell", "b_cell", "a_model", "b_model", "pooling", "k"]
    for key, pair_rows in rows[rows["neighbours"] == "all"].groupby(key_columns):
        estimates = [Estimate(row.value, row.influence) for row in pair_rows.itertuples()]
        effect = combine_seed_estimates(estimates).compute_effect().clip(0, 1)
        yield (
            dict(zip(key_columns, key, strict=True))
            | effect._asdict()
            | {"null_mean": pair_rows["null_mean"].mean(), "seeds": len(pair_rows)}
        )
