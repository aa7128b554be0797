"""A grid of panels under a legend, at the width of a paper's column.

Positions are computed in inches, since a Matplotlib layout engine measures every label and is slow.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rayprh.report.formatting import truncate_middle

DPI = 200
NARROW_WIDTH = 3.25  # In inches: one column of a two-column paper, for a figure with one panel.
FULL_WIDTH = 5.5  # The text width of a one-column paper.
CHARACTER_WIDTH = 0.054  # An upper estimate of the mean for 8-point text.
_LINE_HEIGHT = 0.14
_MAX_LEGEND_LABEL_LENGTH = 42
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A name may contain dollar signs.
    # STIX is bundled with Matplotlib, matches Times, and embeds in a PDF four times as fast as DejaVu Sans.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # A fixed position avoids measuring the tick labels.
    "axes.titlepad": 3,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "figure.labelsize": 8.5,
    "lines.linewidth": 1.0,
    "lines.markersize": 3,
    "lines.markeredgewidth": 0.7,
    "legend.frameon": False,
    "xtick.major.size": 2,
    "ytick.major.size": 2,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
    "pdf.fonttype": 42,  # Slower to embed than Type 3, which conferences reject.
}

type PanelTitle = tuple[str, ...]  # Its parts, such as the environment and the facet.


class Layout(NamedTuple):
    """A figure's geometry, in inches. `panel_height` None means `aspect` x the panel's width."""

    column_count: int
    aspect: float = 0.75
    panel_height: float | None = None
    column_gap: float = 0.38
    row_gap: float = 0.22
    left_margin: float = 0.55
    right_margin: float = 0.16
    is_full_width: bool = False


def _format_titles(titles: Sequence[PanelTitle], width: float) -> list[str]:
    """Return each title on one line if all of them fit in `width` inches, or else with a line per part."""
    max_length = int(width / CHARACTER_WIDTH)
    joined_titles = [", ".join(filter(None, title)) for title in titles]
    if max(map(len, joined_titles)) <= max_length:
        return joined_titles
    return [
        "\n".join(
            truncate_middle(line, max_length)
            for part in title
            for line in textwrap.wrap(part, max_length, break_long_words=False, break_on_hyphens=False)
        )
        for title in titles
    ]


def create_panels(
    titles: Sequence[PanelTitle], x_label: str, y_label: str, layout: Layout, legend: Sequence[Line2D] = ()
) -> tuple[Figure, list[Axes]]:
    """Return a figure with one panel per title, in row-major order, and the entries of `legend` on top."""
    column_count = min(layout.column_count, len(titles))
    figure_width = FULL_WIDTH if column_count > 1 or layout.is_full_width else NARROW_WIDTH
    available_width = figure_width - layout.left_margin - layout.right_margin + layout.column_gap
    width = available_width / column_count - layout.column_gap
    height = layout.panel_height or (
        width if layout.aspect == 1 else min(max(width * layout.aspect, 0.9), 1.7)
    )

    labels = [truncate_middle(str(handle.get_label()), _MAX_LEGEND_LABEL_LENGTH) for handle in legend]
    entry_width = 0.45 + 0.9 * CHARACTER_WIDTH * max(map(len, labels), default=0)
    legend_row_count = math.ceil(len(legend) / max(1, int(figure_width / entry_width)))
    texts = _format_titles(titles, width + min(layout.column_gap, 2 * layout.right_margin))
    title_height = 0.06 + _LINE_HEIGHT * max(text.count("\n") + 1 for text in texts)
    top_margin, row_height = 0.08 + 0.165 * legend_row_count, title_height + height + layout.row_gap
    figure_height = top_margin + math.ceil(len(titles) / column_count) * row_height + 0.18

    figure, panels = Figure((figure_width, figure_height), DPI), []
    for index, text in enumerate(texts):
        row, column = divmod(index, column_count)
        x = layout.left_margin + column * (width + layout.column_gap)
        y = figure_height - top_margin - row * row_height - title_height - height
        axes = figure.add_axes(
            (x / figure_width, y / figure_height, width / figure_width, height / figure_height)
        )
        axes.set_title(text, linespacing=1.15)
        for axis, length in ((axes.xaxis, width), (axes.yaxis, 1.5 * height)):
            axis.set_major_locator(MaxNLocator(max(2, min(5, int(length / 0.35))), steps=[1, 2, 5, 10]))
            axis.set_label_coords(0, 0)  # A fixed position avoids measuring the tick labels.
        panels.append(axes)
    center_x = (layout.left_margin + figure_width - layout.right_margin) / 2
    center_y = (figure_height - top_margin - title_height + layout.row_gap + 0.18) / 2
    figure.supxlabel(x_label, x=center_x / figure_width, y=0.04 / figure_height)
    figure.supylabel(y_label, x=0.04 / figure_width, y=center_y / figure_height)
    if legend:
        ncols = math.ceil(len(legend) / legend_row_count)
        box = figure.legend(
            legend, ["-"] * len(legend), loc="upper center", ncols=ncols, columnspacing=1.2, borderaxespad=0.1
        )
        for text_artist, label in zip(box.get_texts(), labels, strict=True):
            text_artist.set_text(label)  # Passed to `legend`, a label with a leading underscore is dropped.
    return figure, panels


def render_figure(draw_figure: Callable[[], Figure]) -> dict[str, bytes]:
    """Return the result of `draw_figure` as "png" and "pdf", independent of the user's matplotlibrc."""
    save_options: dict[str, dict[str, Any]] = {
        "png": {"pil_kwargs": {"compress_level": 3}},
        "pdf": {"metadata": {"CreationDate": None}},
    }
    files = {}
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # For a name in a script that the font lacks.
        figure = draw_figure()
        for extension, options in save_options.items():
            figure.savefig(file := io.BytesIO(), format=extension, **options)
            files[extension] = file.getvalue()
    return files
