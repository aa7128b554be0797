"""The first section of a grid's report: a comparison of the cells, and alignment between cells."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from rayprh import tables
from rayprh.analysis.grid_results import summarize_cell, summarize_grid_alignment
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import RunData
from rayprh.report.cell_merging import MAX_DRAWN_CELL_COUNT, format_cell_labels, merge_items
from rayprh.report.charts import CurveChart, DotChart, HeatmapChart
from rayprh.report.formatting import format_count, format_list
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
from rayprh.report.sections.planning import build_cost_plots
from rayprh.tables import Row

_MAX_COMPARED_CELL_COUNT = 100  # For the figure. The table has every cell.
# Name: (value, low, high) columns of the grid table.
_MEASURES = {
    "success": ("success_rate", "low", "high"),
    "distance": ("distance", "distance_low", "distance_high"),
    "relative loss": ("relative_loss", "relative_loss_low", "relative_loss_high"),
}


def _build_score_table(run: RunData, rows_by_cell: Sequence[list[Row]]) -> Table:
    caption = (
        "Intervals of planning scores are over tasks and seeds; those of losses and errors are over seeds. "
        "Rollout error is at the last step, relative to predicting that nothing changes."
    )
    columns: dict[str, ColumnFormatter | str] = {
        "Environment": "env",
        "Model": "model",
        "Success": IntervalColumn("success_rate", bounds=("low", "high")),
        "Distance": lambda row: IntervalColumn("distance")(row) if math.isnan(row["success_rate"]) else "",
        "Relative loss": IntervalColumn("relative_loss"),
        "Rollout error": IntervalColumn("rollout_error"),
        "Rollouts per plan": NumberColumn("rollouts_per_plan", ".0f"),
        "Seeds": "seeds",
        "Incomplete": "status",
    }
    table = merge_items(
        [build_table("grid", "Scores by cell", caption, rows, columns) for rows in rows_by_cell], run.axes
    )
    assert isinstance(table, Table)
    return replace(table, is_collapsed=False)


def _iterate_points(labels: Sequence[str], rows_by_cell: Sequence[list[Row]]) -> Iterator[Row]:
    for label, rows in zip(labels, rows_by_cell, strict=True):
        for row in rows:
            for measure in ("distance" if math.isnan(row["success_rate"]) else "success", "relative loss"):
                value, low, high = (row[column] for column in _MEASURES[measure])
                if not math.isnan(value):
                    tags = {"cell": label, "env": row["env"], "model": row["model"], "measure": measure}
                    yield tags | {"value": value, "low": low, "high": high}


def _describe_ranges(points: pd.DataFrame) -> Iterator[str]:
    for env, env_rows in points.groupby("env", sort=False) if len(points) else ():
        sentences = []
        for measure, rows in env_rows.groupby("measure", sort=False):
            extremes = (rows.loc[index] for index in (rows["value"].idxmin(), rows["value"].idxmax()))
            lowest, highest = (f"{row['value']:.2f} ({row['model']}, {row['cell']})" for row in extremes)
            if rows["value"].nunique() == 1:
                sentences.append(f"{measure} is {rows['value'].iloc[0]:.2f} throughout")
            else:
                sentences.append(f"{measure} ranges from {lowest} to {highest}")
        yield f"In {env}, {'; '.join(sentences)}."


def _build_cost_plots(run: RunData, analyses: Sequence[CellAnalysis]) -> Iterator[Item]:
    """Yield the planning cost plots with one series per cell and one panel per model."""
    for plots in zip(*map(build_cost_plots, analyses), strict=True):
        merged = merge_items(plots, run.axes)
        assert isinstance(merged, Plot)
        if isinstance(merged.chart, CurveChart):
            merged.data = merged.data.rename(columns={"cell_label": "cell"})
            merged.chart = replace(merged.chart, series="cell", facet="model")
        yield merged


def _build_alignment_items(run: RunData, labels: Sequence[str]) -> list[Item]:
    rows = [
        {f"{side}.{key}": value for side in "ab" for key, value in run.axes[row[f"{side}_cell"]].items()}
        | row
        for row in summarize_grid_alignment(run)
    ]
    table = build_table(
        "grid_alignment",
        "All compared pairs of cells",
        "m-kNN of two cells' predictors at their final epochs, on the same held-out samples. Cells are "
        "numbered from 0.",
        rows,
        {
            "Environment": "env",
            "Cell A": lambda row: f"{row['a_cell']}: {labels[row['a_cell']]}",
            "Model A": "a_model",
            "Cell B": lambda row: f"{row['b_cell']}: {labels[row['b_cell']]}",
            "Model B": "b_model",
            "m-kNN": IntervalColumn("value", bounds=("low", "high")),
            "Null": NumberColumn("null_mean"),
            "Seeds": "seeds",
        },
        is_collapsed=True,
    )
    chart = HeatmapChart(
        x="b_cell", y="a_cell", x_label="cell B", y_label="cell A", value_label="m-kNN", facet="a_model"
    )
    same_model_rows = pd.DataFrame([row for row in rows if row["a_model"] == row["b_model"]])
    cell_key = "; ".join(f"{index}: {label}" for index, label in enumerate(labels))
    caption = "m-kNN of one model in two cells." + f" {cell_key}." * (len(labels) <= MAX_DRAWN_CELL_COUNT)
    plot = Plot("grid_alignment_matrix", "Alignment between cells", caption, same_model_rows, chart)
    plot.incomplete_jobs = [
        job for job in run.incomplete_jobs if tables.GRID_ALIGNMENT.name in job.table_names
    ]
    skipped_pairs = build_table(
        "grid_alignment_skipped",
        "Cells that cannot be aligned",
        "Alignment requires samples that are held out from both models.",
        run.skipped_alignments,
        {
            "Cell A": "a_cell",
            "Model A": "a_label",
            "Cell B": "b_cell",
            "Model B": "b_label",
            "Reason": "reason",
        },
        is_collapsed=True,
    )
    return [plot, table, skipped_pairs]


def build_section(run: RunData, analyses: Sequence[CellAnalysis]) -> Section:
    """Return the only section that compares the cells of `run`. `analyses` has one entry per cell."""
    labels, rows_by_cell = (
        format_cell_labels(run.axes),
        [list(summarize_cell(analysis)) for analysis in analyses],
    )
    points = pd.DataFrame(_iterate_points(labels, rows_by_cell))
    measures = " or ".join(points["measure"].unique()) if len(points) else ""
    chart = DotChart(category="cell", x_label=measures, y_label="grid cell", facet="measure")
    comparison = Plot(
        "grid_scores",
        "Cells compared",
        "Higher success is better; lower distance and relative loss are better.",
        points,
        chart if len(labels) <= _MAX_COMPARED_CELL_COUNT else None,
    )
    paragraphs = [
        f"This run is a grid of {format_count(len(labels), 'cell')} over {format_list(run.axes[0])}. A cell "
        "is one combination of those settings.",
        *_describe_ranges(points),
        "The best cell is selected on the reported tasks, so its score is optimistic. Later sections list "
        "each cell separately.",
    ]
    items = [
        _build_score_table(run, rows_by_cell),
        comparison,
        *_build_cost_plots(run, analyses),
        *_build_alignment_items(run, labels),
    ]
    return Section("summary", "Summary", paragraphs, items)
