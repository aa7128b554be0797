"""Grid settings: axes of values whose Cartesian product gives the cells of a sweep."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rayprh.config.base import AnyCase, Spec

MAX_GRID_CELLS = 1000
# These apply to the run as a whole, so they cannot differ between cells.
_RUN_SETTINGS = ("name", "extends", "grid", "tune", "resources", "logging")


class TuneConfig(Spec):
    """Early stopping of a grid's training runs on validation loss, through Ray Tune."""

    scheduler: Annotated[Literal["asha"], AnyCase] = "asha"
    grace_epochs: int = Field(1, ge=1, description="epochs that every run trains before it can be stopped")
    reduction_factor: int = Field(2, ge=2, le=100, description="1/n of the runs are promoted at each rung")


def _iterate_axes(raw_grid: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, values in raw_grid.items():
        if isinstance(values, Mapping):
            yield from _iterate_axes(values, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", values


def flatten_grid(raw_grid: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `raw_grid` with nested mappings written as dotted keys."""
    return dict(_iterate_axes(raw_grid))


def _validate_grid(raw_grid: Any) -> dict[str, Any]:
    if not isinstance(raw_grid, Mapping | None):
        raise ValueError("must map settings to lists of values, as in {model.depth: [2, 6]}")
    axes = {key: values for key, values in flatten_grid(raw_grid or {}).items() if values is not None}
    for key, values in axes.items():
        if key.partition(".")[0] in _RUN_SETTINGS:
            raise ValueError(f"{key} applies to the whole run, so it cannot be an axis")
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f"{key} must be a non-empty list of values, and is {values!r:.60}")
        if len({json.dumps(value, sort_keys=True, default=str) for value in values}) < len(values):
            raise ValueError(f"{key} contains a duplicate value")
    if (cell_count := math.prod(map(len, axes.values()))) > MAX_GRID_CELLS:
        sizes = " x ".join(str(len(values)) for values in axes.values())
        raise ValueError(
            f"has {sizes} = {cell_count:,} cells, and the limit is {MAX_GRID_CELLS:,}; "
            "split it into sweeps that share a store"
        )
    return axes


Grid = Annotated[dict[str, list[Any]], BeforeValidator(_validate_grid)]


def format_axes(axes: Mapping[str, Any]) -> str:
    """Return a cell's axis values as text, such as "model.depth=2, plan.planner=cem"."""
    return ", ".join(f"{key}={value}" for key, value in axes.items())
