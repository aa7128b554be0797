"""The tables, figures and HTML page that present a run's analysis."""

from rayprh.report.build import build_report

__all__ = ["build_report"]
