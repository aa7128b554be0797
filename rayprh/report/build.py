"""Write a run's report."""

import functools
import re
from pathlib import Path

from rayprh.analysis.claims import evaluate_claims
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import RunData
from rayprh.report.cell_merging import format_cell_labels, merge_sections
from rayprh.report.formatting import serialize_csv
from rayprh.report.items import Item, Plot, Section, Table
from rayprh.report.latex import render_latex
from rayprh.report.layout import render_figure
from rayprh.report.page import render_page
from rayprh.report.palette import Style, build_palette
from rayprh.report.sections import (
    alignment,
    claims,
    controls,
    diagnosis,
    dynamics,
    eigenmaps,
    grid,
    planning,
    prediction,
    provenance,
    stitching,
    summary,
)
from rayprh.store.generated_files import replace_generated_files

_PAGE_NAME, _MANIFEST_NAME = "report.html", "data/report_files.json"
_CELL_SECTION_MODULES = (
    planning,
    prediction,
    alignment,
    dynamics,
    controls,
    eigenmaps,
    stitching,
    diagnosis,
    provenance,
)


def build_sections(run: RunData) -> list[Section]:
    """Return the sections of the report of `run`, without rendering any figure."""
    analyses = [CellAnalysis(cell) for cell in run.cells]
    claim_results = [evaluate_claims(analysis) for analysis in analyses]
    sections_by_cell = [
        [claims.build_section(results), *(module.build_section(analysis) for module in _CELL_SECTION_MODULES)]
        for analysis, results in zip(analyses, claim_results, strict=True)
    ]
    if run.is_grid:
        merged = [merge_sections(sections, run.axes) for sections in zip(*sections_by_cell, strict=True)]
        return [grid.build_section(run, analyses), *merged]
    return summary.prepend_summary(analyses[0], claim_results[0], sections_by_cell[0])


def _render_item(item: Item, palette: dict[str, Style]) -> dict[str, bytes]:
    """Return the files of `item` by path. A table without rows has a CSV file only if it has columns."""
    files = {}
    if isinstance(item, Table) and len(item.data.columns):
        files[f"tables/{item.name}.csv"] = serialize_csv(item.data)
        if len(item.data):
            files[f"tables/{item.name}.tex"] = render_latex(item).encode()
    elif isinstance(item, Plot) and len(item.data):
        images = render_figure(functools.partial(item.chart.draw, item.data, palette)) if item.chart else {}
        for extension, contents in (images | {"csv": serialize_csv(item.data)}).items():
            files[f"figures/{item.name}.{extension}"] = contents
    return files


def _list_linked_files(page_path: Path) -> list[str]:
    """Return the files of a report that has no manifest: its page, and those that the page links to."""
    page = page_path.read_text("utf-8", "replace") if page_path.is_file() else ""
    if ": rayprh report</title>" not in page:
        return []
    return [_PAGE_NAME, "tables/planning.csv", *re.findall(r'<a href="((?:tables|figures)/\w+\.\w+)">', page)]


def build_report(folder: str | Path) -> Path:
    """Write `tables/`, `figures/` and `report.html` in the run directory `folder`, from its `data/`.

    Only files that rayprh wrote are replaced or removed: see `replace_generated_files`.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: `data/` has no readable `run.json`, or a table is corrupt.
    """
    directory = Path(folder)
    run = RunData(directory / "data")
    sections = build_sections(run)
    palette = build_palette([*run.model_names, *(format_cell_labels(run.axes) if run.is_grid else ())])
    files: dict[str, bytes] = {}
    for section in sections:
        for item in section.items:
            files |= _render_item(item, palette)
    files[_PAGE_NAME] = render_page(run, sections, palette, files).encode()
    (directory / "figures").mkdir(exist_ok=True)
    replace_generated_files(directory, files, _MANIFEST_NAME, _list_linked_files(directory / _PAGE_NAME))
    return directory / _PAGE_NAME
