"""The paper's alignment figures: 3, 5, 6, 8 and 9."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import pandas as pd

from rayprh import tables
from rayprh.analysis.alignment_results import AlignmentResults, RepresentationId
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.report.charts import Chart, CurveChart
from rayprh.report.items import Plot, Section
from rayprh.tables import Row

ANCHOR_SUBTITLE = "anchor {anchor}"
SECOND_SEED = "second seed"


def build_alignment_plot(
    analysis: CellAnalysis,
    name: str,
    title: str,
    caption: str,
    rows: Iterable[Row],
    chart: Chart,
    **attributes: Any,
) -> Plot:
    """Return a plot of the `rows` that have a `value`. The others are comparisons that the run lacks."""
    jobs = analysis.data.find_incomplete_jobs(tables.ALIGNMENT)
    data = pd.DataFrame([row for row in rows if "value" in row])
    return Plot(name, title, caption, data, chart, incomplete_jobs=jobs, **attributes)


def create_epoch_chart(y_label: str = "m-kNN with the anchor", **attributes: Any) -> CurveChart:
    """Return a chart against the training epoch. Without a facet, its subtitles name the anchor."""
    attributes.setdefault("subtitle", "" if "facet" in attributes else ANCHOR_SUBTITLE)
    return CurveChart(x="epoch", x_label="epoch", y_label=y_label, **attributes)


def iterate_compared_models(
    analysis: CellAnalysis,
) -> Iterator[tuple[AlignmentResults, Row, RepresentationId]]:
    """Yield (results, tags, final representation) of each other model and the anchor's second seed."""
    for env, results in analysis.alignment.items():
        anchor = analysis.planning.get_anchor(env)
        tags = {"env": env, "anchor": anchor}
        for model in analysis.data.sweep.get_model_names(env):
            if model != anchor:
                yield results, tags | {"model": model, "variant": ""}, results.get_final(model)
        if (seed := results.find_replicate_seed(anchor)) is not None:
            yield (
                results,
                tags | {"model": anchor, "variant": SECOND_SEED},
                results.get_final(anchor).bind_seed(seed),
            )


def iterate_anchored_rows(
    analysis: CellAnalysis, neighbors: str = "all", same_epoch: bool = False
) -> Iterator[Row]:
    """Yield m-kNN with the anchor by epoch. The anchor is at its final epoch unless `same_epoch`."""
    for results, tags, representation in iterate_compared_models(analysis):
        for epoch in results.list_epochs(tags["model"]):
            anchor = (
                RepresentationId(tags["anchor"], epoch) if same_epoch else results.get_final(tags["anchor"])
            )
            yield (
                tags
                | {"epoch": epoch}
                | results.summarize_pair(representation._replace(epoch=epoch), anchor, neighbors)
            )


def _iterate_encoder_predictor_rows(analysis: CellAnalysis) -> Iterator[Row]:
    for (results, model, anchor), is_final in product(analysis.iterate_anchor_pairs(), (True, False)):
        tags = {
            "env": results.env,
            "anchor": anchor,
            "model": model,
            "comparison": "final anchor" if is_final else "same epoch",
        }
        encoders = RepresentationId.from_encoder(model), RepresentationId.from_encoder(anchor)
        yield tags | {"space": "encoder", "epoch": float("nan")} | results.summarize_pair(*encoders)
        for epoch in results.list_epochs(model):
            other = results.get_final(anchor) if is_final else RepresentationId(anchor, epoch)
            summary = results.summarize_pair(RepresentationId(model, epoch), other)
            yield tags | {"space": f"epoch {epoch}", "epoch": epoch} | summary


def _iterate_own_encoder_rows(analysis: CellAnalysis) -> Iterator[Row]:
    for results, model in analysis.iterate_models():
        for epoch in results.list_epochs(model):
            tags = {"env": results.env, "model": model, "space": f"epoch {epoch}", "epoch": epoch}
            yield tags | results.summarize_pair(
                RepresentationId(model, epoch), RepresentationId.from_encoder(model)
            )


def _iterate_other_anchor_rows(analysis: CellAnalysis) -> Iterator[Row]:
    for env, results in analysis.alignment.items():
        anchors = analysis.planning.list_anchors(env)
        for anchor, model in product(
            anchors if len(anchors) > 1 else (), analysis.data.sweep.get_model_names(env)
        ):
            for epoch in results.list_epochs(model) if model != anchor else ():
                tags = {"env": env, "anchor": anchor, "model": model, "epoch": epoch}
                yield tags | results.summarize_pair(RepresentationId(model, epoch), results.get_final(anchor))


def _iterate_later_epoch_rows(analysis: CellAnalysis) -> Iterator[Row]:
    train, seed = analysis.data.sweep.train, analysis.data.first_seed
    for results, model in analysis.iterate_models():
        anchor = analysis.planning.get_anchor(results.env)
        rows = [
            {"env": results.env, "anchor": anchor, "model": model, "epoch": epoch}
            | results.summarize_pair(RepresentationId(model, epoch, seed=seed), results.get_final(anchor))
            for epoch in (
                train.epochs,
                *sorted(later for later in train.later_epochs if later > train.epochs),
            )
        ]
        if any("value" in row for row in rows[1:]):
            yield from rows


def build_section(analysis: CellAnalysis) -> Section:
    """Return the paper's alignment figures for one cell."""
    plots = [
        build_alignment_plot(
            analysis,
            "figure3_anchored",
            "Alignment with the trained anchor",
            "Each model by epoch, against the anchor at its final epoch. A second seed of the anchor shows "
            "how much two runs can agree. The dotted line is the null. Models that learn no dynamics can "
            "improve here too.",
            iterate_anchored_rows(analysis),
            create_epoch_chart(),
            paper_item="Figure 3",
            is_drawn_in_grid=True,
        ),
        build_alignment_plot(
            analysis,
            "figure5_encoder_predictor",
            "Encoders and predictors",
            "m-kNN of the two frozen encoders (left of epoch 0), then of the two predictors, with the "
            "anchor at its final epoch and at the model's own epoch.",
            _iterate_encoder_predictor_rows(analysis),
            create_epoch_chart(facet="comparison", null_x_label="encoder"),
            paper_item="Figure 5",
        ),
        build_alignment_plot(
            analysis,
            "figure6_within_model",
            "Each predictor and its own encoder",
            "If models aligned by returning to their encoders' geometry, these curves would increase too.",
            _iterate_own_encoder_rows(analysis),
            create_epoch_chart("m-kNN with own encoder", subtitle=""),
            paper_item="Figure 6",
        ),
        build_alignment_plot(
            analysis,
            "figure9_longer_training",
            "Longer training",
            "The first seed's runs, continued, against the anchor at the end of the main training.",
            _iterate_later_epoch_rows(analysis),
            create_epoch_chart(),
            paper_item="Figure 9",
        ),
        build_alignment_plot(
            analysis,
            "figure8_anchors",
            "Other anchors",
            "Each model by epoch, against each anchor at its final epoch.",
            _iterate_other_anchor_rows(analysis),
            create_epoch_chart(facet="anchor", facet_title="anchor {}"),
            paper_item="Figure 8",
        ),
    ]
    align = analysis.data.sweep.align
    introduction = (
        f"m-kNN uses k = {align.k} and {align.pooling} pooling of tokens. Intervals are over held-out "
        "episodes and, if there are several, training seeds."
    )
    return Section("alignment", "Alignment", [introduction], list(plots))
