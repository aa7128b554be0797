"""The kinds of figure. Each draws a long-format table, with one panel per environment and facet."""

from rayprh.report.charts.base import CELL_LABEL_COLUMN, Chart
from rayprh.report.charts.curves import CurveChart, DotChart
from rayprh.report.charts.heatmap import HeatmapChart
from rayprh.report.charts.scatter import EmbeddingChart, ScatterChart

__all__ = [
    "CELL_LABEL_COLUMN",
    "Chart",
    "CurveChart",
    "DotChart",
    "EmbeddingChart",
    "HeatmapChart",
    "ScatterChart",
]
