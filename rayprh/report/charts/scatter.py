"""Point clouds: scatter plots and two-dimensional embeddings."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from rayprh.report.charts.base import (
    COLOR_BAR_MARGIN,
    REFERENCE_STYLE,
    Chart,
    Palette,
    add_color_bar,
    create_legend_entry,
    draw_intervals,
    get_line_options,
    list_series,
    use_log_x_scale,
)
from rayprh.report.palette import GRAY

_MAX_VECTOR_POINT_COUNT = 500  # In one panel. A larger number of points is rasterized in a PDF.
_INTERLEAVE_COUNT = 4  # Models are drawn in this many alternating passes, to balance occlusion among them.


@dataclass(kw_only=True)
class ScatterChart(Chart):
    """`y` against `x`, colored by model. If `diagonal_label` is set, the line y = x is drawn."""

    x: str
    y: str
    is_log_x: bool = False
    diagonal_label: str = ""

    def draw(self, data: pd.DataFrame, palette: Palette) -> Figure:
        options = {
            name: get_line_options(palette[name], is_connected=False)
            for name in list_series(data["model"], palette)
        }
        legend = [create_legend_entry(*entry) for entry in options.items()]
        if self.diagonal_label:
            legend.append(create_legend_entry(self.diagonal_label, get_line_options(REFERENCE_STYLE)))
        figure, panels = self.create_figure(data, legend, column_gap=0.42)
        for axes, rows in panels:
            size = float(np.clip(35 / np.sqrt(len(rows)), 2, 4.5))
            for model, points in rows.groupby("model", sort=False):
                x, y = points[self.x].to_numpy(), points[self.y].to_numpy()
                draw_intervals(axes, x, points, palette[model].color)
                alpha = 1 if len(points) == 1 else 0.6
                axes.plot(x, y, markersize=size, markeredgewidth=0, alpha=alpha, **options[model])
            if self.diagonal_label:
                axes.axline((0, 0), slope=1, **get_line_options(REFERENCE_STYLE))
            if self.is_log_x:
                use_log_x_scale(axes, rows[self.x])
        return figure


@dataclass(kw_only=True)
class EmbeddingChart(Chart):
    """The points (`x`, `y`), with equal limits for all panels of an environment.

    Points are colored by model, or, if `color_label` is set, by the column `color` in [0, 1].
    """

    color_label: str = ""

    def _draw_points(self, axes: Axes, rows: pd.DataFrame, palette: Palette) -> None:
        size = float(np.clip(axes.bbox.width / 6 / np.sqrt(len(rows)), 1, 3))
        options: dict[str, Any] = {"rasterized": len(rows) > _MAX_VECTOR_POINT_COUNT}
        if self.color_label:
            axes.scatter(
                rows["x"], rows["y"], size**2, rows["color"], vmin=0, vmax=1, linewidths=0, **options
            )
            return
        options |= {"markersize": size, "markeredgewidth": 0, "alpha": 0.6}
        points = {model: group[["x", "y"]].to_numpy() for model, group in rows.groupby("model")}
        pass_count = _INTERLEAVE_COUNT if options["rasterized"] else 1
        for index, model in product(range(pass_count), list_series(rows["model"], palette)):
            axes.plot(*points[model][index::pass_count].T, "o", color=palette[model].color, **options)

    def draw(self, data: pd.DataFrame, palette: Palette) -> Figure:
        legend = [
            create_legend_entry(name, {"color": palette[name].color, "marker": "o", "linestyle": ""})
            for name in ([] if self.color_label else list_series(data["model"], palette))
        ]
        right_margin = COLOR_BAR_MARGIN if self.color_label else 0.05
        figure, panels = self.create_figure(
            data,
            legend,
            False,
            aspect=1,
            column_gap=0.08,
            row_gap=0.14,
            left_margin=0.22,
            right_margin=right_margin,
        )
        coordinates = data.groupby("env")[["x", "y"]]
        minimum, maximum = coordinates.min(), coordinates.max()
        for axes, rows in panels:
            self._draw_points(axes, rows, palette)
            env = rows["env"].iloc[0]
            x, y = (minimum.loc[env] + maximum.loc[env]) / 2
            radius = 0.53 * (maximum.loc[env] - minimum.loc[env]).max() or 1.0
            axes.set(xticks=[], yticks=[], xlim=(x - radius, x + radius), ylim=(y - radius, y + radius))
            axes.spines[:].set(visible=True, color="#bbbbbb")
            if (component_count := rows["components"].max()) > 1:
                note = f"{component_count} components"
                axes.text(
                    0.5, -0.02, note, transform=axes.transAxes, ha="center", va="top", size=6, color=GRAY
                )
        if self.color_label:
            add_color_bar(figure, panels, Normalize(0, 1), self.color_label)
        return figure
