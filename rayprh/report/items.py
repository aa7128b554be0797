"""The elements of a report: tables, plots and image galleries, grouped in sections."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from rayprh.analysis.run_data import IncompleteJob
from rayprh.analysis.statistics import Effect
from rayprh.report.charts import Chart
from rayprh.report.formatting import MISSING, format_number
from rayprh.tables import Row

type ColumnFormatter = Callable[[Row], str]


@dataclass
class Item:
    """A titled element. The caption must be valid for every grid cell, so it names no setting's value.

    Attributes:
        name: The stem of its files, and its anchor on the page.
        data: The contents of its CSV file. An item without rows is omitted from the page.
        incomplete_jobs: The incomplete jobs whose rows are missing from `data`.
        paper_item: The table or figure of the paper that it reproduces, such as "Figure 3".
    """

    name: str
    title: str
    caption: str
    data: pd.DataFrame
    incomplete_jobs: Sequence[IncompleteJob] = field(default=(), kw_only=True)
    paper_item: str = field(default="", kw_only=True)


@dataclass
class Table(Item):
    """`display` has the text of each cell by heading. A collapsed table opens with a click on the page."""

    display: pd.DataFrame
    is_collapsed: bool = False

    def get_visible_cells(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows, without the columns that are empty in every row."""
        display = self.display.astype(object).fillna(MISSING)
        display = display.loc[:, ~display.isin(("", MISSING)).all()]
        return list(display.columns), display.to_numpy().tolist()


@dataclass
class Plot(Item):
    """A figure, or only its CSV data if `chart` is None. In a grid, most plots have only CSV data."""

    chart: Chart | None
    is_drawn_in_grid: bool = field(default=False, kw_only=True)


class ImageGroup(NamedTuple):
    """Rows of images in `media_type`. Each row is a label and a list of (caption, contents)."""

    title: str
    media_type: str
    rows: list[tuple[str, list[tuple[str, bytes]]]]


@dataclass
class Gallery(Item):
    """Images that appear only on the page. `data` is unused."""

    groups: list[ImageGroup]


@dataclass
class Section:
    """A heading, introductory paragraphs and items."""

    name: str
    title: str
    paragraphs: list[str]
    items: list[Item]


@dataclass(frozen=True)
class NumberColumn:
    """A `ColumnFormatter` for one number."""

    column: str
    format_spec: str = ".2f"

    def __call__(self, row: Row) -> str:
        return format_number(row[self.column], self.format_spec)


@dataclass(frozen=True)
class IntervalColumn:
    """A `ColumnFormatter` for a value and its bounds, by default `COLUMN_low` and `COLUMN_high`."""

    column: str
    format_spec: str = ".2f"
    bounds: tuple[str, str] | None = None

    def __call__(self, row: Row) -> str:
        low, high = self.bounds or (f"{self.column}_low", f"{self.column}_high")
        return format(Effect(row[self.column], row[low], row[high]), self.format_spec)


def build_table(
    name: str,
    title: str,
    caption: str,
    rows: Iterable[Row],
    columns: Mapping[str, ColumnFormatter | str],
    **attributes: Any,
) -> Table:
    """Return a table of `rows`. `columns` maps each heading to a formatter, or to the name of a column."""

    def format_cell(row: Row, column: ColumnFormatter | str) -> str:
        if isinstance(column, str):
            return MISSING if pd.isna(row[column]) else str(row[column])
        return column(row)

    rows = list(rows)
    cells = [[format_cell(row, column) for column in columns.values()] for row in rows]
    return Table(
        name, title, caption, pd.DataFrame(rows), pd.DataFrame(cells, columns=list(columns)), **attributes
    )
