"""Figures are checked through their Matplotlib artists, without rendering."""

import numpy as np
import pandas as pd
import pytest

from rayprh.report.charts import CurveChart, EmbeddingChart
from rayprh.report.palette import build_palette

PALETTE = build_palette(["dinov2-s", "siglip"])


def render_curves(env_count=1):
    rows = [
        {
            "env": f"env{index}",
            "model": model,
            "variant": variant,
            "epoch": epoch,
            "value": 0.5,
            "null_95": 0.1,
        }
        for index in range(env_count)
        for model, variant in (("siglip", ""), ("dinov2-s", "second seed"))
        for epoch in (0, 1, 10)
    ]
    return CurveChart(x="epoch", x_label="epoch", y_label="m-kNN").draw(pd.DataFrame(rows), PALETTE)


def get_line_style(line):
    return line.get_color(), line.get_marker(), line.get_linestyle(), line.get_markerfacecolor()


def test_legend_entries_match_the_lines():
    figure = render_curves()
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == [
        "dinov2-s, second seed",
        "siglip",
        "null, 95th percentile",
    ]
    assert set(map(get_line_style, legend.legend_handles)) == set(map(get_line_style, figure.axes[0].lines))


def test_x_coordinates_equal_epochs():
    assert {tuple(line.get_xdata()) for line in render_curves().axes[0].lines} == {(0, 1, 10)}


@pytest.mark.parametrize(("env_count", "expected_width"), [(1, 3.25), (2, 5.5), (7, 5.5)])
def test_figure_has_a_column_width(env_count, expected_width):
    assert render_curves(env_count).get_figwidth() == expected_width


def test_embedding_is_colored_by_the_color_column():
    colors = np.linspace(0, 1, 5)
    rows = pd.DataFrame(
        {"env": "wall", "model": "siglip", "x": colors, "y": 0, "color": colors[::-1], "components": 1}
    )
    figure = EmbeddingChart(x_label="x", y_label="y", color_label="state").draw(rows, PALETTE)
    np.testing.assert_array_equal(figure.axes[0].collections[0].get_array(), colors[::-1])
