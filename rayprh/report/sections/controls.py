"""Alternative explanations of alignment, and its sensitivity to the way it is measured."""

import math
from collections.abc import Iterator

import pandas as pd

from rayprh import tables
from rayprh.analysis.alignment_results import OTHER_EPISODES, SHUFFLED_ACTIONS, RepresentationId
from rayprh.analysis.claims.alignment import build_check, check_increase
from rayprh.analysis.claims.decision_rules import decide_verdict
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.statistics import Effect
from rayprh.metrics import METRIC_LABELS
from rayprh.report.charts import CurveChart, HeatmapChart
from rayprh.report.items import IntervalColumn, Item, NumberColumn, Section, build_table
from rayprh.report.sections.alignment import (
    ANCHOR_SUBTITLE,
    build_alignment_plot,
    create_epoch_chart,
    iterate_anchored_rows,
    iterate_compared_models,
)
from rayprh.tables import Row

_REFERENCE_LABELS = {"state": "true state", "inputs": "action and proprio"}


def _get_effect(summary: Row) -> Effect:
    return Effect(*(summary.get(name, math.nan) for name in Effect._fields))


def _iterate_control_rows(analysis: CellAnalysis) -> Iterator[Row]:
    for results, tags, representation in iterate_compared_models(analysis):
        if results.is_empty:
            continue
        anchor = results.get_final(tags["anchor"])
        trained = results.summarize_pair(representation, anchor)
        untrained = results.summarize_pair(representation._replace(epoch=0), anchor._replace(epoch=0))
        other_episodes = results.summarize_pair(representation, anchor, OTHER_EPISODES)
        shuffled = results.summarize_pair(
            representation._replace(control=SHUFFLED_ACTIONS), anchor._replace(control=SHUFFLED_ACTIONS)
        )
        yield tags | {
            **_get_effect(untrained).to_columns("untrained"),
            **_get_effect(trained).to_columns("trained"),
            **{name: trained.get(name, math.nan) for name in ("null_mean", "p_value")},
            **_get_effect(other_episodes).to_columns("other_episodes"),
            "other_episodes_null_mean": other_episodes.get("null_mean", math.nan),
            "status": "" if trained else "missing",
            **_get_effect(shuffled).to_columns(SHUFFLED_ACTIONS),
        }


def _iterate_convergence_rows(analysis: CellAnalysis) -> Iterator[Row]:
    for results, model, anchor in analysis.iterate_anchor_pairs():
        if results.is_empty:
            continue
        row: Row = {
            "env": results.env,
            "anchor": anchor,
            "model": model,
            "family": str(analysis.data.get_family(model)),
        }
        contrasts = {
            "gain": results.build_gain([model], anchor),
            "gain_other_episodes": results.build_gain([model], anchor, OTHER_EPISODES),
            "rise": results.build_increase([model], anchor, start_epoch=0),
        }
        for name, contrast in contrasts.items():
            row |= build_check(results, name, contrast).effect.to_columns(name)
        increase = check_increase(results, [model], anchor, model)
        row |= {
            "converges": str(decide_verdict([increase]).verdict),
            "status": "missing" if increase.missing else "",
        }
        yield (
            row | increase.effect.to_columns("rise_from_epoch_1") | {"seeds": increase.estimator.seed_count}
        )


def _iterate_reference_rows(analysis: CellAnalysis) -> Iterator[Row]:
    for results, model in analysis.iterate_models():
        for space, label in _REFERENCE_LABELS.items():
            for epoch in results.list_epochs(model):
                tags = {"env": results.env, "reference": label, "model": model, "epoch": epoch}
                yield tags | results.summarize_pair(
                    RepresentationId(model, epoch), RepresentationId(None, space=space)
                )


def _collect_detail_rows(analysis: CellAnalysis) -> pd.DataFrame:
    """Return each model's rows with the anchor for every metric, k and pooling, trained and untrained."""
    columns = [
        "env",
        "anchor",
        "model",
        "variant",
        "metric",
        "pooling",
        "k",
        "a_layer",
        "b_layer",
        "value",
        "low",
        "high",
    ]
    frames = []
    for results, model, anchor in analysis.iterate_anchor_pairs():
        trained = results.get_final(model), results.get_final(anchor)
        for variant, pair in (
            ("", trained),
            ("untrained", (RepresentationId(model, 0), RepresentationId(anchor, 0))),
        ):
            if len(rows := results.get_detail_rows(*pair)) > 1:
                frames.append(rows.assign(anchor=anchor, model=model, variant=variant)[columns])
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)


def _build_sensitivity_plots(analysis: CellAnalysis) -> list[Item]:
    align, details = analysis.data.sweep.align, _collect_detail_rows(analysis)
    layers = details[details["a_layer"].notna() & (details["variant"] == "")]
    layers = layers.astype({"a_layer": int, "b_layer": int}).drop(columns=["variant", "low", "high"])
    means = details[details["a_layer"].isna()].drop(columns=["a_layer", "b_layer"])
    has_main_pooling = means["pooling"] == align.pooling
    settings = means.assign(is_other=~has_main_pooling)[means["metric"] == "mutual_knn"].sort_values(
        ["is_other", "k"]
    )
    settings["setting"] = [
        f"{row.pooling} pooling" if row.is_other else f"k = {row.k}" for row in settings.itertuples()
    ]
    settings = settings.sort_values("env", key=lambda envs: envs.map(analysis.data.envs.index), kind="stable")
    metrics = means[has_main_pooling & (means["k"] == align.k)]
    return [
        build_alignment_plot(
            analysis,
            "other_metrics",
            "Other metrics",
            "The first seed's models against the anchor, both trained and both untrained.",
            metrics.assign(label=metrics["metric"].replace(METRIC_LABELS)).to_dict("records"),
            CurveChart(
                x="label", x_label="metric", y_label="similarity to the anchor", subtitle=ANCHOR_SUBTITLE
            ),
        ),
        build_alignment_plot(
            analysis,
            "sensitivity",
            "Sensitivity to k and pooling",
            "The first seed's m-kNN with one setting changed. Flatten keeps the position of each token.",
            settings.drop(columns="is_other").to_dict("records"),
            CurveChart(
                x="setting", x_label="setting", y_label="m-kNN with the anchor", subtitle=ANCHOR_SUBTITLE
            ),
        ),
        build_alignment_plot(
            analysis,
            "layer_matrix",
            "Every layer against every layer",
            "The first seed's trained models. The main score is the mean of the diagonal.",
            layers.to_dict("records"),
            HeatmapChart(
                x="b_layer",
                y="a_layer",
                x_label="anchor's layer",
                y_label="model's layer",
                value_label="m-kNN",
                facet="model",
            ),
        ),
    ]


def build_section(analysis: CellAnalysis) -> Section:
    """Return the alignment controls of one cell."""
    jobs, is_collapsed = analysis.data.find_incomplete_jobs(tables.ALIGNMENT), len(analysis.data.envs) > 1
    controls = build_table(
        "alignment_controls",
        "m-kNN with the anchor, beside its controls",
        "The p-value is that of a one-sided permutation test against the null, and the largest over seeds.",
        _iterate_control_rows(analysis),
        {
            "Environment": "env",
            "Model": lambda row: ", ".join(filter(None, (row["model"], row["variant"]))),
            "Both trained": IntervalColumn("trained"),
            "Both untrained": IntervalColumn("untrained"),
            "Both on\nshuffled actions": IntervalColumn(SHUFFLED_ACTIONS),
            "Neighbors from\nother episodes": IntervalColumn("other_episodes"),
            "Null": NumberColumn("null_mean"),
            "p": NumberColumn("p_value", ".2g"),
            "Incomplete": "status",
        },
        incomplete_jobs=jobs,
        is_collapsed=is_collapsed,
    )
    convergence = build_table(
        "convergence",
        "The change in m-kNN of each model",
        "The verdict is on the increase, per model and without correction. The gain is m-kNN of "
        "the trained pair minus that of the untrained pair. It does not measure learned dynamics, and no "
        "verdict uses it.",
        _iterate_convergence_rows(analysis),
        {
            "Environment": "env",
            "Model": "model",
            "Family": "family",
            "Increase": IntervalColumn("rise_from_epoch_1", ".3f"),
            "Since epoch 0": IntervalColumn("rise", ".3f"),
            "Gain": IntervalColumn("gain", ".3f"),
            "Seeds": "seeds",
            "Verdict": "converges",
            "Incomplete": "status",
        },
        incomplete_jobs=jobs,
        is_collapsed=True,
    )
    items = [
        controls,
        convergence,
        build_alignment_plot(
            analysis,
            "control_same_epoch",
            "Both models at the same epoch",
            "Epoch 0 compares two untrained predictors.",
            iterate_anchored_rows(analysis, same_epoch=True),
            create_epoch_chart(),
        ),
        build_alignment_plot(
            analysis,
            "control_other_episodes",
            "Neighbors from other episodes only",
            "Both models at the same epoch, without neighbors that are merely close in time.",
            iterate_anchored_rows(analysis, OTHER_EPISODES, same_epoch=True),
            create_epoch_chart(),
        ),
        build_alignment_plot(
            analysis,
            "control_references",
            "Alignment with the true state and the shared inputs",
            "Every model gets the same action and proprio, so models can agree by copying them.",
            _iterate_reference_rows(analysis),
            create_epoch_chart("m-kNN with the reference", facet="reference"),
        ),
        *_build_sensitivity_plots(analysis),
    ]
    return Section("controls", "Alignment controls", ["These measurements are not in the paper."], items)
