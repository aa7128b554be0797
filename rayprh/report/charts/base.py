"""The base class of charts: splitting rows into panels, series styles, legends and color bars."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from rayprh.report.layout import Layout, PanelTitle, create_panels
from rayprh.report.palette import GRAY, Style

CELL_LABEL_COLUMN = "cell_label"  # If the data have this column, each of its values has separate panels.
REFERENCE_STYLE = Style(GRAY, "", ":")
COLOR_BAR_MARGIN = 0.62  # In inches.
_MAX_COLUMN_COUNT = 6

type Palette = Mapping[str, Style]
type Panels = list[tuple[Axes, pd.DataFrame]]


def get_line_options(style: Style, is_hollow: bool = False, is_connected: bool = True) -> dict[str, Any]:
    """Return the Matplotlib options of a series. If `is_hollow`, markers are unfilled and lines dashed."""
    line_style = ("--" if is_hollow else style.line_style) if is_connected else ""
    face_color = "white" if is_hollow else style.color
    return {
        "color": style.color,
        "marker": style.marker,
        "linestyle": line_style,
        "markerfacecolor": face_color,
    }


def create_legend_entry(label: str, options: Mapping[str, Any]) -> Line2D:
    """Return a legend handle for a series that is drawn with `options`."""
    return Line2D([], [], label=label, **options)


def draw_intervals(
    axes: Axes, positions: np.ndarray, rows: pd.DataFrame, color: str, is_horizontal: bool = False
) -> None:
    """Draw `low` to `high` at `positions` as one line with gaps, which is faster than an artist each."""
    if "low" in rows:
        bounds = np.column_stack([rows["low"], rows["high"], np.full(len(rows), np.nan)]).ravel()
        coordinates = (
            (bounds, np.repeat(positions, 3)) if is_horizontal else (np.repeat(positions, 3), bounds)
        )
        axes.plot(*coordinates, color=color, linewidth=0.7, alpha=0.6)


def use_log_x_scale(axes: Axes, values: pd.Series) -> None:
    """Make the x axis logarithmic if `values` are positive and span more than a factor of 10."""
    if 0 < 10 * values.min() < values.max():
        axes.set_xscale("log")
        axes.set_xlim(
            10 ** np.floor(np.log10(0.9 * values.min())), 10 ** np.ceil(np.log10(1.1 * values.max()))
        )
        axes.xaxis.set_major_locator(LogLocator(numticks=4))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def add_color_bar(figure: Figure, panels: Panels, norm: Normalize, label: str) -> None:
    """Add a viridis color bar beside the first row, in a right margin of `COLOR_BAR_MARGIN`."""
    box, inch = panels[0][0].get_position(), 1 / figure.get_figwidth()
    height = min(max(box.height, 1.3 / figure.get_figheight()), box.y1 - 0.02)
    bar_axes = figure.add_axes((1 - (COLOR_BAR_MARGIN - 0.07) * inch, box.y1 - height, 0.07 * inch, height))
    figure.colorbar(
        ScalarMappable(norm, "viridis"), bar_axes, label=label, ticks=MaxNLocator(4, steps=[1, 2, 5, 10])
    )


@dataclass(kw_only=True)
class Chart(ABC):
    """How to draw a table that has an `env` column.

    Attributes:
        facet: The column whose values each get a panel.
        facet_title: A template for that value.
        subtitle: A template over the columns that are constant within a panel.
    """

    x_label: str
    y_label: str
    facet: str | None = None
    facet_title: str = "{}"
    subtitle: str = ""

    def _split_rows(
        self, data: pd.DataFrame, envs_across: bool
    ) -> tuple[list[PanelTitle], list[pd.DataFrame], int]:
        """Return the title and the rows of each panel, and the number of columns."""
        blank = pd.Series("", data.index)
        keys = [data["env"], data.get(CELL_LABEL_COLUMN, blank), data[self.facet] if self.facet else blank]
        groups = dict(iter(data.groupby(keys, sort=False)))
        envs, facets = list(dict.fromkeys(key[:2] for key in groups)), list(keys[2].unique())
        if len(envs) == 1 or len(facets) == 1:
            panel_keys, column_count = list(groups), {4: 2 if envs_across else 4}.get(len(groups), 3)
        elif envs_across:
            panel_keys, column_count = [(*env, facet) for facet in facets for env in envs], len(envs)
        else:
            panel_keys, column_count = [(*env, facet) for env in envs for facet in facets], len(facets)
        if column_count > _MAX_COLUMN_COUNT + (not envs_across) or 2 * len(groups) <= len(panel_keys):
            panel_keys, column_count = [key for key in panel_keys if key in groups], 4
        frames = [groups.get(key, data.iloc[:0]) for key in panel_keys]
        titles = [
            (
                env,
                *cell_label.split(", "),
                self.facet_title.format(facet),
                self.subtitle.format_map(rows.iloc[0]) if len(rows) else "",
            )
            for (env, cell_label, facet), rows in zip(panel_keys, frames, strict=True)
        ]
        return titles, frames, column_count

    def create_figure(
        self,
        data: pd.DataFrame,
        legend: Sequence[Line2D],
        envs_across: bool = True,
        max_column_count: int = _MAX_COLUMN_COUNT + 1,
        **layout_options: Any,
    ) -> tuple[Figure, Panels]:
        """Return the figure and its non-empty panels. `envs_across` gives each environment a column."""
        titles, frames, column_count = self._split_rows(data, envs_across)
        layout = Layout(min(column_count, max_column_count), **layout_options)
        figure, all_axes = create_panels(titles, self.x_label, self.y_label, layout, legend)
        for axes, rows in zip(all_axes, frames, strict=True):
            axes.set_visible(not rows.empty)
        return figure, [(axes, rows) for axes, rows in zip(all_axes, frames, strict=True) if len(rows)]

    @abstractmethod
    def draw(self, data: pd.DataFrame, palette: Palette) -> Figure:
        """Return the figure of the non-empty `data`."""


def list_series(names: pd.Series, palette: Palette) -> list[str]:
    """Return the distinct `names` in the palette's order."""
    present_names = set(names.unique())
    return [name for name in palette if name in present_names]
