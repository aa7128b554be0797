"""A run's provenance: departures from the paper, data, settings, library versions and devices."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from rayprh import tables
from rayprh.analysis.paper import find_departures
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import CellData
from rayprh.report.items import NumberColumn, Section, Table, build_table
from rayprh.tables import Row

_NOT_RECORDED = "not recorded"
_DATASET_CREDITS = {
    "pusht-demonstrations": "The replayed actions are the PushT demonstrations of Diffusion Policy "
    "(Chi et al., 2023; MIT license)."
}
_HEADINGS = {"env": "Environment", "world": "Environment", "ours": "This run", "world_size": "Ranks"}


def _iterate_dataset_rows(data: CellData) -> Iterator[Row]:
    for (env, split), shards in data.get_table(tables.DATASETS).groupby(["env", "split"]):
        sizes = {name: int(shards[name].sum()) for name in ("episodes", "steps", "frames")}
        collected = shards.dropna(subset=["cells", "contacts"])  # Imported shards have neither.
        coverage = contact_rate = math.nan
        if len(collected):
            coverage = (
                len(np.unique(np.concatenate(collected["cells"].tolist()))) / collected["grid_cells"].max()
            )
            contact_rate = collected["contacts"].sum() / collected["steps"].sum()
        yield {"env": env, "split": split} | sizes | {"coverage": coverage, "contact_rate": contact_rate}


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[Row]:
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield {"setting": prefix + name, "value": json.dumps(value, ensure_ascii=False)}


def _iterate_encoder_rows(data: CellData) -> Iterator[Row]:
    for name, spec in data.encoders.items():
        fields = {column: spec[column] for column in ("source", "revision", "output", "preprocessing")}
        yield {"model": name, "family": str(data.get_family(name))} | fields


def _iterate_version_rows(provenance: pd.DataFrame) -> Iterator[Row]:
    """Yield each recorded version of each library, with its stages if some partition has another."""
    stages: dict[tuple[str, str], set[str]] = defaultdict(set)
    for stage, text in provenance[["stage", "versions"]].drop_duplicates().itertuples(index=False):
        for version in ({"all": _NOT_RECORDED} if pd.isna(text) else json.loads(text)).items():
            stages[version].add(stage)
    is_uniform = provenance["versions"].nunique(dropna=False) <= 1
    for library, version in sorted(stages) or [("all", _NOT_RECORDED)]:
        yield {
            "library": library,
            "version": version,
            "stages": "all" if is_uniform else ", ".join(sorted(stages[library, version])),
        }


def _iterate_device_rows(provenance: pd.DataFrame) -> Iterator[Row]:
    key_columns = ["env", "stage", "device", "precision", "world_size"]
    for (env, stage, device, precision, world_size), rows in provenance.groupby(key_columns, dropna=False):
        is_recorded = not pd.isna(device)
        yield {
            "env": env,
            "stage": stage,
            "device": device if is_recorded else _NOT_RECORDED,
            "precision": precision if is_recorded else _NOT_RECORDED,
            "world_size": f"{world_size:.0f}" if is_recorded else _NOT_RECORDED,
            "models": ", ".join(sorted(rows["model"].dropna().unique())),
        }


def _build_text_table(
    name: str, title: str, caption: str, rows: Iterable[Row], is_collapsed: bool = True
) -> Table:
    """Return a table that shows every column of `rows` as text."""
    rows = list(rows)
    columns = {_HEADINGS.get(column, column.capitalize()): column for column in (rows[0] if rows else ())}
    return build_table(name, title, caption, rows, columns, is_collapsed=is_collapsed)


def build_section(analysis: CellAnalysis) -> Section:
    """Return the settings and provenance of one cell."""
    data = analysis.data
    provenance, departure_columns = (
        data.get_table(tables.PROVENANCE),
        ("world", "setting", "ours", "paper", "meaning"),
    )
    settings = data.sweep.model_dump(mode="json", exclude={"name", "resources", "logging"})
    items = [
        _build_text_table(
            "holes",
            "Jobs without results",
            "",
            (
                {name: getattr(job, name) for name in ("stage", "label", "status", "cause")}
                for job in data.incomplete_jobs
            ),
            is_collapsed=False,
        ),
        _build_text_table(
            "departures",
            "Departures from DINO-WM and the paper",
            "Every setting that differs from the paper preset, which follows DINO-WM's code where the "
            "paper specifies no value.",
            (
                dict(zip(departure_columns, departure, strict=True))
                for departure in find_departures(data.sweep)
            ),
            is_collapsed=False,
        ),
        build_table(
            "datasets",
            "Data",
            "Coverage is the fraction of a regular grid over the environment, walls included, that was "
            "visited. The contact rate is the fraction of steps with a collision or push.",
            _iterate_dataset_rows(data),
            {
                "Environment": "env",
                "Split": "split",
                "Episodes": "episodes",
                "Steps": "steps",
                "Frames": "frames",
                "Coverage": NumberColumn("coverage"),
                "Contact rate": NumberColumn("contact_rate"),
            },
            incomplete_jobs=data.find_incomplete_jobs(tables.DATASETS),
            is_collapsed=True,
        ),
        _build_text_table(
            "encoders", "Encoders", "The family selects the claims that apply.", _iterate_encoder_rows(data)
        ),
        _build_text_table(
            "models", "Models", "The key identifies a model's weights in the store.", data.models
        ),
        _build_text_table("settings", "Settings", "", _flatten_settings(settings)),
        _build_text_table(
            "provenance",
            "Devices and precision",
            "As recorded with each stored partition. Ranks is the number of data-parallel workers.",
            _iterate_device_rows(provenance),
        ),
        _build_text_table(
            "versions",
            "Library versions",
            "As recorded with each stored partition, by the process that computed it.",
            _iterate_version_rows(provenance),
        ),
    ]
    replayed = {config.replay for config in data.sweep.worlds.values()}
    credits = [text for name, text in _DATASET_CREDITS.items() if name in replayed]
    return Section("provenance", "Settings and provenance", credits, list(items))
