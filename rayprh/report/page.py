"""Render the report as one self-contained HTML page."""

import base64
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jinja2 import Environment, PackageLoader, StrictUndefined

from rayprh.analysis.claims import Verdict
from rayprh.analysis.paper import CONTROL_SETTINGS, PAPER_TITLE, PAPER_URL, find_departures
from rayprh.analysis.run_data import RunData
from rayprh.report.glossary import assign_definitions
from rayprh.report.items import Gallery, Item, Section, Table
from rayprh.report.layout import DPI
from rayprh.report.palette import Style

_CSS_PIXELS_PER_INCH = 150


def _has_content(item: Item) -> bool:
    return bool(item.groups) if isinstance(item, Gallery) else not item.data.empty


def _get_display_width(png: bytes) -> int:
    """Return the width in CSS pixels, from the pixel width in the PNG header."""
    return struct.unpack(">I", png[16:20])[0] * _CSS_PIXELS_PER_INCH // DPI


def render_page(
    run: RunData, sections: Sequence[Section], palette: Mapping[str, Style], files: Mapping[str, bytes]
) -> str:
    """Return the page, without the items and sections that have no data. `files` has each figure by path."""
    filtered = (replace(section, items=list(filter(_has_content, section.items))) for section in sections)
    visible_sections = [section for section in filtered if section.items or section.name == "summary"]
    departures = {departure.setting for cell in run.cells for departure in find_departures(cell.sweep)}
    templates = Environment(
        loader=PackageLoader("rayprh.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"base64": lambda data: base64.b64encode(data).decode(), "width": _get_display_width}
    templates.tests["table"] = lambda item: isinstance(item, Table)
    templates.tests["gallery"] = lambda item: isinstance(item, Gallery)
    return templates.get_template("report.html.j2").render(
        run=run,
        sections=visible_sections,
        definitions=assign_definitions(visible_sections),
        files=files,
        model_colors={name: palette[name].color for name in run.model_names},
        verdicts=list(Verdict),
        paper_title=PAPER_TITLE,
        paper_url=PAPER_URL,
        departure_count=len(departures),
        controls=[text for setting, text in CONTROL_SETTINGS.items() if setting in departures],
    )
