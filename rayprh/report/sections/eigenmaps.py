"""The paper's Figures 4 and 10: hidden states in two dimensions, in the anchor's coordinate frame."""

import math
from collections.abc import Iterator

import pandas as pd

from rayprh import tables
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.metrics import procrustes
from rayprh.report.charts import EmbeddingChart
from rayprh.report.items import Plot, Section, build_table

MAX_POINT_COUNT = 1000  # Of one model in one panel.
_COORDINATES = ["x", "y"]
_AXIS_LABELS = {"x_label": "first eigenmap coordinate", "y_label": "second coordinate"}


def _iterate_aligned_maps(analysis: CellAnalysis) -> Iterator[pd.DataFrame]:
    data = analysis.data
    maps = dict(iter(data.get_table(tables.EIGENMAPS).groupby(["env", "model", "epoch"])))
    for env in data.envs:
        anchor, models = analysis.planning.get_anchor(env), data.sweep.get_model_names(env)
        if (anchor_map := maps.get((env, anchor, data.get_final_epoch(env, anchor)))) is None:
            continue
        target = anchor_map.set_index("id")[_COORDINATES]
        for key in sorted(
            (key for key in maps if key[0] == env), key=lambda key: (key[2], models.index(key[1]))
        ):
            rows = maps[key][maps[key]["id"].isin(target.index)]
            if len(rows) > 1:
                x, y = procrustes(rows[_COORDINATES].to_numpy(), target.loc[rows["id"]].to_numpy()).T
                rows = rows.assign(
                    x=x.round(4), y=y.round(4), is_final=key[2] == data.get_final_epoch(env, key[1])
                )
                yield rows[:: math.ceil(len(rows) / MAX_POINT_COUNT)]


def _build_final_plot(points: pd.DataFrame) -> Plot:
    """Return one panel per model, colored by state; or an overlay if some environment has no state."""
    caption, chart = "All models in one frame.", EmbeddingChart(**_AXIS_LABELS)
    if len(points) and points["state_0"].notna().all():
        caption = (
            "Color is the rank of the first coordinate of the true state. A smooth gradient means that the "
            "hidden states are ordered by it."
        )
        chart = EmbeddingChart(**_AXIS_LABELS, facet="model", color_label="true state (quantile)")
        points = points.assign(color=points.groupby(["env", "model"])["state_0"].rank(pct=True))
    return Plot(
        "figure4_eigenmaps", "Eigenmaps at the final epoch", caption, points, chart, paper_item="Figure 4"
    )


def build_section(analysis: CellAnalysis) -> Section:
    """Return the eigenmaps of one cell."""
    maps, data = list(_iterate_aligned_maps(analysis)), analysis.data
    points = (
        pd.concat(maps, ignore_index=True)
        if maps
        else data.get_table(tables.EIGENMAPS)[:0].assign(is_final=False)
    )
    final_plot = _build_final_plot(points[points.pop("is_final")])
    by_epoch_plot = Plot(
        "figure10_eigenmaps_by_epoch",
        "Eigenmaps by epoch",
        "Every map, the anchor's included, is fitted to the anchor's at its final epoch.",
        points,
        EmbeddingChart(**_AXIS_LABELS, facet="epoch", facet_title="epoch {}"),
        paper_item="Figure 10",
    )
    final_plot.incomplete_jobs = by_epoch_plot.incomplete_jobs = data.find_incomplete_jobs(tables.EIGENMAPS)
    graphs = points.drop_duplicates(["env", "model", "epoch"])[
        ["env", "model", "epoch", "layer", "components"]
    ]
    components = build_table(
        "eigenmap_components",
        "Connected components of each neighbor graph",
        "Each component has its own eigenmap, positioned by the first two principal components of the "
        "features. A panel gives the largest count among its models.",
        graphs.to_dict("records"),
        {
            "Environment": "env",
            "Model": "model",
            "Epoch": "epoch",
            "Layer": "layer",
            "Components": "components",
        },
        is_collapsed=True,
    )
    introduction = (
        "A Laplacian eigenmap embeds a neighbor graph in two dimensions. These are of one layer of the first "
        "seed's predictors, rotated and scaled onto the anchor's by Procrustes analysis, so a map that fits "
        "badly shrinks toward the center. No verdict depends on them."
    )
    return Section("eigenmaps", "Eigenmaps", [introduction], [final_plot, by_epoch_plot, components])
