"""Values with confidence intervals, against a number or a category."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayprh.config.planner import BASELINES
from rayprh.report.charts.base import (
    REFERENCE_STYLE,
    Chart,
    Palette,
    create_legend_entry,
    draw_intervals,
    get_line_options,
    list_series,
    use_log_x_scale,
)
from rayprh.report.formatting import truncate_middle
from rayprh.report.layout import CHARACTER_WIDTH, DPI

_MAX_CATEGORY_LENGTH = 44
_NARROW_PANEL_WIDTH = 1.5  # In inches. A narrower panel has fewer and shorter tick labels.

type _SeriesOptions = dict[tuple[str, str], dict[str, Any]]  # By (series name, variant).


def _set_y_limits(axes: Axes, rows: pd.DataFrame) -> None:
    values = rows.filter(["value", "high", "null_95"]).to_numpy(float)
    bottom, top = min(np.nanmin(rows.filter(["value", "low"]).to_numpy(float)), 0), max(np.nanmax(values), 0)
    if "measure" in rows and (rows["measure"] == "success").all():
        top = 1.0
    padding = 0.04 * (top - bottom or 1.0)
    axes.set_ylim(bottom - padding, top + padding)


@dataclass(kw_only=True)
class CurveChart(Chart):
    """`value`, `low` and `high` against `x`, with one legend entry per series and `variant`.

    A numeric `x` gives lines to scale, with bands for models and bars for baselines. Any other `x` gives
    unconnected points side by side.

    Attributes:
        series: The column that selects the color. Rows with a `variant` have unfilled markers.
        null_x_label: With a numeric `x`, the tick label of the rows where it is null, left of the lines.
        shares_y_scale: Whether all panels have the same y limits.
        is_log_x: Whether a wide range of `x` gets a logarithmic axis.
    """

    x: str
    series: str = "model"
    null_x_label: str = ""
    shares_y_scale: bool = True
    is_log_x: bool = False

    def _draw_lines(self, axes: Axes, rows: pd.DataFrame, options: _SeriesOptions) -> None:
        x_values = np.unique(rows[self.x].dropna())
        is_narrow = axes.bbox.width < _NARROW_PANEL_WIDTH * DPI
        null_x = -(0.5 if is_narrow else 0.3) * (x_values.max(initial=0) or 1)
        for key, points in rows.sort_values(self.x).groupby([self.series, "variant"]):
            line, separate = points[points[self.x].notna()], points[points[self.x].isna()]
            x, color = line[self.x].to_numpy(float), options[key]["color"]
            if len(line) > 1 and "low" in line and line["low"].notna().all() and key[0] not in BASELINES:
                axes.fill_between(x, line["low"], line["high"], color=color, alpha=0.13, linewidth=0)
            else:
                draw_intervals(axes, x, line, color)
            axes.plot(x, line["value"].to_numpy(), **options[key])
            if len(separate):
                draw_intervals(axes, np.full(len(separate), null_x), separate, color)
                axes.plot(np.full(len(separate), null_x), separate["value"].to_numpy(), **options[key])
        if "null_95" in rows:
            null = rows.groupby(self.x)["null_95"].max()
            axes.plot(null.index.to_numpy(), null.to_numpy(), **get_line_options(REFERENCE_STYLE))
        if self.is_log_x:
            use_log_x_scale(axes, rows[self.x])
        elif rows[self.x].isna().any():
            ticks = np.unique(x_values[[0, -1]]) if len(x_values) else x_values
            null_label = f"{self.null_x_label[:3]}." if is_narrow else self.null_x_label
            axes.set_xticks([null_x, *ticks], [null_label, *(f"{tick:g}" for tick in ticks)])
        else:
            axes.xaxis.set_major_locator(
                MaxNLocator(3 if is_narrow else 6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
            )

    def _draw_points(
        self, axes: Axes, rows: pd.DataFrame, options: _SeriesOptions, categories: list[str]
    ) -> None:
        groups = dict(iter(rows.groupby([self.series, "variant"])))
        keys = [key for key in options if key in groups]
        for index, key in enumerate(keys):
            x = groups[key][self.x].map(categories.index).to_numpy() + 0.7 * ((index + 0.5) / len(keys) - 0.5)
            draw_intervals(axes, x, groups[key], options[key]["color"])
            axes.plot(x, groups[key]["value"].to_numpy(), **options[key])
        axes.set_xticks(range(len(categories)), categories, rotation=30, ha="right", rotation_mode="anchor")
        axes.set_xlim(-0.5, len(categories) - 0.5)

    def draw(self, data: pd.DataFrame, palette: Palette) -> Figure:
        data = data.assign(variant=data["variant"].fillna("") if "variant" in data else "")
        is_numeric = pd.api.types.is_numeric_dtype(data[self.x])
        variants = data.groupby(self.series)["variant"].unique()
        options = {
            (name, variant): get_line_options(palette[name], bool(variant), is_numeric)
            for name in list_series(data[self.series], palette)
            for variant in sorted(variants[name])
        }
        legend = [create_legend_entry(", ".join(filter(None, key)), line) for key, line in options.items()]
        if is_numeric and "null_95" in data:
            legend.append(create_legend_entry("null, 95th percentile", get_line_options(REFERENCE_STYLE)))
        categories = [] if is_numeric else list(data[self.x].unique())
        row_gap = 0.22 + 0.5 * CHARACTER_WIDTH * max(map(len, categories), default=0)
        figure, panels = self.create_figure(
            data, legend, max_column_count=6 if is_numeric else 3, row_gap=row_gap
        )
        for axes, rows in panels:
            if is_numeric:
                self._draw_lines(axes, rows, options)
            else:
                self._draw_points(axes, rows, options, categories)
            _set_y_limits(axes, data if self.shares_y_scale else rows)
        return figure


@dataclass(kw_only=True)
class DotChart(Chart):
    """`value`, `low` and `high` along x, with one line of the y axis per value of `category`."""

    category: str

    def draw(self, data: pd.DataFrame, palette: Palette) -> Figure:
        categories, models = list(data[self.category].unique()), list_series(data["model"], palette)
        labels = [truncate_middle(category, _MAX_CATEGORY_LENGTH) for category in categories]
        options = {model: get_line_options(palette[model], is_connected=False) for model in models}
        figure, panels = self.create_figure(
            data,
            [create_legend_entry(*entry) for entry in options.items()],
            envs_across=False,
            max_column_count=3,
            panel_height=max(0.7, len(categories) * max(0.15, 0.06 * len(models))),
            column_gap=0.2,
            left_margin=0.3 + CHARACTER_WIDTH * max(map(len, labels)),
            is_full_width=True,
        )
        left_edge = min(axes.get_position().x0 for axes, _ in panels)
        for axes, rows in panels:
            for model, points in rows.groupby("model"):
                offset = 0.6 * ((models.index(model) + 0.5) / len(models) - 0.5)
                y = points[self.category].map(categories.index).to_numpy() + offset
                draw_intervals(axes, y, points, palette[model].color, is_horizontal=True)
                axes.plot(points["value"].to_numpy(), y, **options[model])
            axes.set_yticks(range(len(categories)), labels)
            axes.tick_params(labelleft=axes.get_position().x0 == left_edge)
            axes.set_ylim(len(categories) - 0.5, -0.5)
            axes.grid(axis="y", color="#eeeeee", linewidth=0.6)
        return figure
