"""Load a validated sweep from a preset or a YAML file, and expand its grid."""

import itertools
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rayprh.config.base import format_suggestion
from rayprh.config.grid import format_axes
from rayprh.config.overrides import RawSettings, apply_overrides, nest_setting, parse_override
from rayprh.config.sweep import Sweep
from rayprh.config.yaml_parser import MAX_FILE_BYTES, format_yaml, parse_yaml
from rayprh.errors import InputError

PRESETS = ("smoke", "demo", "laptop", "workstation", "paper")

type Overrides = Sequence[str] | Mapping[str, Any]


def get_preset_path(name: str) -> Path:
    """Return the file of the preset `name`. Raises `InputError` if there is none."""
    if name.lower() not in PRESETS:
        raise InputError(f"unknown preset {name!r}; {format_suggestion(name, PRESETS)}")
    return Path(str(files("rayprh.config") / "presets" / f"{name.lower()}.yaml"))


def locate_sweep(sweep: str | Path) -> Path:
    """Return the file for a preset's name or a path. An existing file takes precedence."""
    is_preset = str(sweep).lower() in PRESETS and not Path(sweep).is_file()
    return get_preset_path(str(sweep)) if is_preset else Path(sweep)


def get_base_directory(sweep: str | Path) -> Path:
    """Return the base of a sweep's relative paths: its file's directory, or the working directory."""
    return Path(sweep).resolve().parent if Path(sweep).is_file() else Path.cwd()


def _read_settings(path: Path, preset: str | None = None) -> RawSettings:
    if not path.is_file():
        raise InputError(f"no sweep file {path}; the presets are {', '.join(PRESETS)}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds the 1 MiB size limit of a sweep file")
    settings = parse_yaml(path.read_bytes(), path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} must contain `key: value` settings")
    parent = preset or settings.get("extends")
    settings.pop("extends", None)
    base = _read_settings(get_preset_path(str(parent))) if parent else {}
    return apply_overrides(base | {"name": path.stem}, settings)


def validate_sweep(settings: RawSettings) -> Sweep:
    """Validate raw settings. Raises `InputError` with one line for each invalid setting."""
    try:
        return Sweep.model_validate(settings)
    except ValidationError as error:
        # An invalid item also makes its list too short; only the item is reported.
        details = [detail for detail in error.errors() if detail["type"] != "too_short"] or error.errors()
        lines = []
        for detail in details:
            key, message = ".".join(map(str, detail["loc"])), detail["msg"].removeprefix("Value error, ")
            if detail["type"] not in ("value_error", "missing"):
                message += f" (got {detail['input']!r:.60})"
            lines.append(f"{key}: {message}" if key else message)
        raise InputError("\n".join(lines)) from None


def expand_grid(sweep: Sweep) -> list[tuple[dict[str, Any], Sweep]]:
    """Return the axis values and the sweep of each grid cell; without a grid, `sweep` alone.

    Raises:
        InputError: A cell's settings are invalid.
    """
    if not sweep.grid:
        return [({}, sweep)]
    base, cells = sweep.model_dump(mode="json", exclude={"grid", "tune"}), []
    # A cell that names another solver must not inherit the defaults of this one.
    planner = sweep.plan.planner
    defaults = type(planner)(name=planner.name).model_dump(mode="json", exclude={"name"})
    base["plan"]["planner"] = {
        name: value
        for name, value in base["plan"]["planner"].items()
        if (name, value) not in defaults.items()
    }
    for values in itertools.product(*sweep.grid.values()):
        axes, settings = dict(zip(sweep.grid, values, strict=True)), base
        try:
            # A whole section is replaced before a setting within it.
            for key in sorted(axes, key=lambda key: key.count(".")):
                settings = apply_overrides(settings, nest_setting(key, axes[key]))
            cells.append((axes, validate_sweep(settings)))
        except InputError as error:
            raise InputError(f"in the grid cell {format_axes(axes)}: {error}") from None
    return cells


def load_sweep(sweep: str | Path, overrides: Overrides = (), preset: str | None = None) -> Sweep:
    """Load a sweep.

    Args:
        sweep: A preset's name or a YAML file.
        overrides: KEY=VALUE strings, or a mapping from dotted keys to values, applied in order.
        preset: A preset that replaces the file's `extends`.

    Raises:
        InputError: The file or a setting is invalid.
    """
    if not isinstance(sweep, str | Path):
        raise InputError(f"sweep must be a preset's name or a path, and is {sweep!r:.60}")
    if isinstance(overrides, str) or not isinstance(overrides, Sequence | Mapping):
        raise InputError(f"overrides must be a mapping or a list of KEY=VALUE, and is {overrides!r:.60}")
    settings = _read_settings(locate_sweep(sweep), preset)
    pairs = list(overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides))
    for key, value in pairs:
        settings = apply_overrides(settings, nest_setting(key, value))
        # Setting `data` discards inherited sizes, but an explicit override is not inherited.
        if match := re.fullmatch(r"(worlds\..+)\.data", key):
            for size_key, size in pairs:
                if re.fullmatch(rf"{re.escape(match[1])}\.(episodes|steps|frame_stride|held_out)", size_key):
                    settings = apply_overrides(settings, nest_setting(size_key, size))
        # An explicit override replaces an inherited axis, which would otherwise shadow it.
        if isinstance(settings.get("grid"), dict):
            settings["grid"].pop(key, None)
    expand_grid(result := validate_sweep(settings))
    return result


def format_sweep(sweep: Sweep) -> str:
    """Return every setting of `sweep` as YAML that `load_sweep` parses to an equal sweep."""
    return format_yaml(sweep.model_dump(mode="json"))
