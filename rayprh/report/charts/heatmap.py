"""A value over two discrete variables."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from rayprh.report.charts.base import COLOR_BAR_MARGIN, Chart, Palette, add_color_bar

_MIN_TICK_SPACING, _MIN_ANNOTATED_WIDTH = 0.16, 0.28  # In inches.


@dataclass(kw_only=True)
class HeatmapChart(Chart):
    """`value` by the numeric columns `x` and `y`, on one color scale. Cells are annotated if wide enough."""

    x: str
    y: str
    value_label: str

    def draw(self, data: pd.DataFrame, palette: Palette) -> Figure:
        figure, panels = self.create_figure(
            data, (), False, aspect=1, column_gap=0.2, left_margin=0.4, right_margin=COLOR_BAR_MARGIN
        )
        norm = Normalize(data["value"].min(), data["value"].max())
        add_color_bar(figure, panels, norm, self.value_label)
        for axes, rows in panels:
            matrix = rows.pivot(index=self.y, columns=self.x, values="value")
            values, width = matrix.to_numpy(float), axes.bbox.width / figure.dpi
            axes.pcolormesh(*(np.arange(count + 1) - 0.5 for count in values.shape[::-1]), values, norm=norm)
            for axis, labels in ((axes.xaxis, matrix.columns), (axes.yaxis, matrix.index)):
                indices = range(0, len(labels), math.ceil(len(labels) * _MIN_TICK_SPACING / width))
                axis.set_ticks(indices, [f"{labels[index]:g}" for index in indices])
            if width / max(values.shape) >= _MIN_ANNOTATED_WIDTH:
                for row, column in np.argwhere(~np.isnan(values)).tolist():
                    color = "black" if norm(float(values[row, column])) > 0.55 else "white"
                    axes.text(
                        column,
                        row,
                        f"{values[row, column]:.2f}",
                        ha="center",
                        va="center",
                        color=color,
                        size=6,
                    )
        return figure
