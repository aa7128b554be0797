"""Merge the sections of a grid's cells: rows are concatenated under axis columns, and never aggregated."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from rayprh import tables
from rayprh.report.charts import CELL_LABEL_COLUMN
from rayprh.report.items import Gallery, Item, Plot, Section, Table
from rayprh.tables import Row

MAX_DRAWN_CELL_COUNT = 12  # A larger grid has no per-cell panels or images.


def _format_axis_value(value: object) -> str:
    """Return `value` as text. The JSON of a mapping with a `name` becomes "NAME (KEY=VALUE; ...)"."""
    with contextlib.suppress(ValueError):
        if isinstance(settings := json.loads(str(value)), dict) and (name := settings.pop("name", None)):
            arguments = "; ".join(f"{key}={setting}" for key, setting in settings.items())
            return f"{name} ({arguments})" if arguments else str(name)
    return str(value)


def format_cell_labels(cell_axes: Sequence[Row]) -> list[str]:
    """Return a label such as "depth=2, planner=cem" per cell. Keys are shortened if they stay distinct."""
    short_keys = {key: key.rpartition(".")[2] for key in cell_axes[0]}
    if len(set(short_keys.values())) < len(short_keys):
        short_keys = {key: key for key in short_keys}
    return [
        ", ".join(f"{short_keys[key]}={_format_axis_value(value)}" for key, value in axes.items())
        for axes in cell_axes
    ]


def concatenate_cells(frames: Sequence[pd.DataFrame], cell_axes: Sequence[Row]) -> pd.DataFrame:
    """Return the rows of all `frames`, with each cell's axis values as the first columns."""
    column_names = list(dict.fromkeys(name for frame in frames for name in frame.columns))
    cell_columns = [tables.name_axis_columns(axes, column_names) for axes in cell_axes]
    labeled = [frame.assign(**axes) for frame, axes in zip(frames, cell_columns, strict=True) if len(frame)]
    if not column_names:
        return pd.DataFrame()
    merged = pd.concat(labeled, ignore_index=True) if labeled else pd.DataFrame()
    return merged.reindex(columns=[*cell_columns[0], *column_names])


def merge_items(items: Sequence[Item], cell_axes: Sequence[Row]) -> Item:
    """Return one item from the same item of every cell."""
    labels, is_small = format_cell_labels(cell_axes), len(items) <= MAX_DRAWN_CELL_COUNT
    jobs = {(job.stage, job.label): job for item in items for job in item.incomplete_jobs}
    data = concatenate_cells([item.data for item in items], cell_axes)
    merged = replace(items[0], data=data, incomplete_jobs=list(jobs.values()))
    if isinstance(merged, Table):
        axis_texts = [{key: _format_axis_value(value) for key, value in axes.items()} for axes in cell_axes]
        displays = [item.display for item in items if isinstance(item, Table)]
        return replace(merged, display=concatenate_cells(displays, axis_texts), is_collapsed=True)
    if isinstance(merged, Gallery):
        groups = [
            group._replace(title=f"{group.title}, {label}")
            for item, label in zip(items, labels, strict=True)
            if isinstance(item, Gallery) and is_small
            for group in item.groups
        ]
        return replace(merged, groups=groups)
    assert isinstance(merged, Plot)
    if not (merged.is_drawn_in_grid and is_small and len(data)):
        return replace(merged, chart=None)
    row_labels = [label for item, label in zip(items, labels, strict=True) for _ in range(len(item.data))]
    return replace(merged, data=data.assign(**{CELL_LABEL_COLUMN: row_labels}))


def merge_sections(sections: Sequence[Section], cell_axes: Sequence[Row]) -> Section:
    """Return one section from the same section of every cell. Paragraphs that differ are dropped."""
    paragraphs = [
        text for text in sections[0].paragraphs if all(text in other.paragraphs for other in sections)
    ]
    same_items = zip(*(section.items for section in sections), strict=True)
    return replace(
        sections[0], paragraphs=paragraphs, items=[merge_items(items, cell_axes) for items in same_items]
    )
