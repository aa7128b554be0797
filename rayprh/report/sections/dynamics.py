"""Measurements that are specific to learned dynamics: dynamics alignment and linear probes."""

import math
from collections.abc import Iterator

import pandas as pd

from rayprh import tables
from rayprh.analysis.alignment_results import SHUFFLED_ACTIONS
from rayprh.analysis.claims.dynamics import MIN_DYNAMICS_MARGIN
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import CellData
from rayprh.analysis.statistics import combine_seed_estimates, estimate_mean
from rayprh.report.charts import CurveChart
from rayprh.report.items import IntervalColumn, NumberColumn, Plot, Section, build_table
from rayprh.tables import Row


def _iterate_dynamics_rows(analysis: CellAnalysis) -> Iterator[Row]:
    for results, model, anchor in analysis.iterate_anchor_pairs():
        statistics = {
            condition: combine_seed_estimates(
                results.collect_estimates(results.build_dynamics([model], anchor, condition))
            )
            for condition in ("trained", "untrained", SHUFFLED_ACTIONS)
        }
        if (trained := statistics["trained"]).seed_count:
            ceiling = combine_seed_estimates(results.get_dynamics_upper_bound(anchor))
            row: Row = {"env": results.env, "anchor": anchor, "model": model}
            for condition, statistic in (statistics | {"ceiling": ceiling}).items():
                row |= statistic.compute_effect().to_columns(condition)
            fraction = trained.value / ceiling.value if ceiling.value >= MIN_DYNAMICS_MARGIN else math.nan
            yield row | {"fraction_of_ceiling": fraction, "seeds": trained.seed_count}


def _iterate_probe_rows(data: CellData) -> Iterator[Row]:
    probes = data.get_table(tables.PROBES).dropna(subset="value")
    for env in data.envs:
        rows = probes[
            (probes["env"] == env) & probes["control"].isna() & probes["seed"].isin(data.sweep.get_seeds(env))
        ]
        for (target, model), model_rows in rows.groupby(["target", "model"]):
            for variant, epoch in (("", data.get_final_epoch(env, model)), ("untrained", 0)):
                if (model_rows["epoch"] == epoch).any():
                    selected = model_rows[(model_rows["epoch"] == epoch) | model_rows["epoch"].isna()]
                    tags = {
                        "env": env,
                        "target": target.replace("_", " "),
                        "model": model,
                        "variant": variant,
                    }
                    for layer, layer_rows in selected.groupby("layer"):
                        yield (
                            tags
                            | {"layer": layer}
                            | estimate_mean(layer_rows["value"]).clip(-math.inf, 1)._asdict()
                        )


def build_section(analysis: CellAnalysis) -> Section:
    """Return the dynamics alignment table and the probe figure of one cell."""
    data = analysis.data
    table = build_table(
        "dynamics_alignment",
        "Dynamics alignment with the anchor",
        "Both models are trained, untrained, or trained on shuffled actions. The ceiling is the value for "
        "two seeds of the anchor; the fraction is omitted where the ceiling is near zero.",
        _iterate_dynamics_rows(analysis),
        {
            "Environment": "env",
            "Model": "model",
            "Trained": IntervalColumn("trained", ".3f"),
            "Untrained": IntervalColumn("untrained", ".3f"),
            "Shuffled actions": IntervalColumn(SHUFFLED_ACTIONS, ".3f"),
            "Ceiling": IntervalColumn("ceiling", ".3f"),
            "Fraction of ceiling": NumberColumn("fraction_of_ceiling"),
            "Seeds": "seeds",
        },
        incomplete_jobs=data.find_incomplete_jobs(tables.DYNAMICS),
    )
    probes = Plot(
        "probes",
        "Linear probes by layer",
        "Cross-validated R² of a linear map from each layer to the true next state, and to the change in "
        "state. Layer 0 is the encoder. Intervals are over seeds.",
        pd.DataFrame(_iterate_probe_rows(data)),
        CurveChart(x="layer", x_label="layer", y_label="probe R²", facet="target", shares_y_scale=False),
        incomplete_jobs=data.find_incomplete_jobs(tables.PROBES),
    )
    introduction = (
        "An untrained residual network passes its inputs through, and all models get the same action and "
        "proprio, so m-kNN alone does not show that models learn the same dynamics."
    )
    return Section("dynamics", "Dynamics", [introduction], [table, probes])
