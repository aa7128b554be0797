"""The paper's Appendix F: decomposition of planning cost error into rollout error and geometry distortion."""

import math

import numpy as np
import pandas as pd

from rayprh.tables import Row

_RELATIVE_TOLERANCE = 1e-4  # For the rounding of float32 costs.
_TRUE_DISTANCE_COLUMNS = {"visual": "task_distance", "proprio": "proprio_distance"}


def compute_cost_error(rows: pd.DataFrame) -> pd.Series:
    """Return |predicted cost - real cost| for each row of the diagnosis table."""
    return (rows["predicted_cost"] - rows["real_cost"]).abs()


def _compute_task_cost(rows: pd.DataFrame) -> np.ndarray:
    """Return the paper's J in latent units: each squared true distance is scaled by least squares."""
    terms = []
    for modality, column in _TRUE_DISTANCE_COLUMNS.items():
        true, latent = rows[column].to_numpy() ** 2, rows[f"{modality}_latent_distance"].to_numpy() ** 2
        terms.append(true * (true @ latent) / (true @ true or 1.0))
    return terms[0] + rows["alpha"].to_numpy() * terms[1]


def _compute_rank_correlations(rows: pd.DataFrame) -> Row:
    """Return Spearman correlations among one task's candidate plans, averaged over tasks."""
    ranks = rows.groupby("task")[["predicted_cost", "real_cost", "task_distance"]].rank()
    correlations = ranks.groupby(rows["task"]).corr().groupby(level=1).mean()
    return {
        "rank_predicted_real": correlations.loc["predicted_cost", "real_cost"],
        "rank_real_task": correlations.loc["real_cost", "task_distance"],
        "rank_predicted_task": correlations.loc["predicted_cost", "task_distance"],
    }


def _compute_distortion_constants(rows: pd.DataFrame) -> Row:
    constants: Row = {}
    for modality, column in _TRUE_DISTANCE_COLUMNS.items():
        ratios = (rows[f"{modality}_latent_distance"] / rows[column].where(rows[column] > 0)).dropna()
        minimum, percentile_5, percentile_95, maximum = ratios.quantile([0, 0.05, 0.95, 1])
        constants |= {f"kappa_{modality}_low": minimum, f"kappa_{modality}_high": maximum}
        constants[f"kappa_{modality}_spread"] = percentile_95 / percentile_5 if percentile_5 > 0 else math.nan
    return constants


def summarize_diagnosis(rows: pd.DataFrame) -> Row:
    """Return the errors, rank correlations and distortion constants of one model's diagnosis `rows`."""
    task_cost, cost_error = _compute_task_cost(rows), compute_cost_error(rows)
    mean_cost = rows["real_cost"].mean() or math.nan
    tolerance = _RELATIVE_TOLERANCE * rows[["predicted_cost", "real_cost"]].max(axis=1)
    return {
        **rows.iloc[0][["env", "model", "planner"]],
        "tasks": rows["task"].nunique(),
        "plans": len(rows),
        "rollout_error": cost_error.mean() / mean_cost,
        "geometry_error": (rows["real_cost"] - task_cost).abs().mean() / mean_cost,
        "total_error": (rows["predicted_cost"] - task_cost).abs().mean() / mean_cost,
        **_compute_rank_correlations(rows),
        "bound_violations": int((cost_error > rows["bound"] + tolerance).sum()),
        "bound_tightness": (cost_error / rows["bound"].where(rows["bound"] > 0)).max(),
        **_compute_distortion_constants(rows),
    }
