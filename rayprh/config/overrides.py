"""Apply one layer of raw settings over another: a file over its preset, or an override over a file."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from rayprh.config.environment import drop_superseded_settings
from rayprh.config.grid import flatten_grid
from rayprh.config.names import normalize_name
from rayprh.config.yaml_parser import parse_yaml
from rayprh.errors import InputError

type RawSettings = dict[str, Any]


def _merge_mappings(base: Any, overrides: Any) -> Any:
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {key: _merge_mappings(base.get(key), value) for key, value in overrides.items()}
    return overrides


def _select_envs(inherited: RawSettings, selection: Any) -> tuple[RawSettings, RawSettings]:
    """Return the inherited environments that remain under `selection`, and the overrides of each."""
    if isinstance(selection, str | list):
        names = selection.split(",") if isinstance(selection, str) else selection
        return {}, {name: inherited.get(name, {}) for name in (normalize_name(str(name)) for name in names)}
    if not isinstance(selection, dict):
        raise InputError("worlds must be a list of names, or a mapping from names to settings")
    by_name = {normalize_name(str(name)): settings for name, settings in selection.items()}
    if len(by_name) < len(selection):
        raise InputError("worlds names one environment twice, in different letter case")
    overrides = {name: settings or {} for name, settings in by_name.items() if settings is not False}
    remaining = {name: settings for name, settings in inherited.items() if by_name.get(name) is not False}
    for name, settings in overrides.items():
        if isinstance(settings, dict) and isinstance(remaining.get(name), dict):
            remaining[name] = drop_superseded_settings(remaining[name], settings)
    return remaining, overrides


def _drop_stale_references(base: RawSettings, overrides: RawSettings) -> RawSettings:
    """Remove the references in `base` to the environments and encoders that `overrides` deselects."""
    if not base.get("encoders") or not {"worlds", "encoders"} & overrides.keys():
        return base
    encoders = overrides.get("encoders", base["encoders"])
    names = (
        encoders.split(",") if isinstance(encoders, str) else encoders if isinstance(encoders, list) else []
    )
    removed = set(map(str, base["encoders"])) - {normalize_name(str(name)) for name in names}
    envs = {*base.get("worlds", {}), *overrides.get("worlds", {})}

    def filter_references(value: Any, key: str) -> Any:
        if key in ("other_anchors", "later_encoders") and isinstance(value, list):
            return [name for name in value if str(name) not in removed]
        if key == "pairs" and isinstance(value, list):
            return [p for p in value if not (isinstance(p, dict) and removed & set(map(str, p.values())))]
        if key == "anchor":
            return None if str(value) in removed else value
        if key in ("worlds", "shuffled_worlds") and isinstance(value, list):
            return [name for name in value if str(name) in envs]
        if key in ("more_seeds", "ddp") and isinstance(value, dict):
            return {name: item for name, item in value.items() if name in envs}
        return (
            {k: filter_references(item, k) for k, item in value.items()} if isinstance(value, dict) else value
        )

    result = filter_references(base, "")
    train = result.get("train")
    if isinstance(train, dict) and train.get("later_encoders") == [] != base["train"]["later_encoders"]:
        train["later_epochs"] = []  # An empty list of encoders would select all of them.
    return result


def apply_overrides(base: RawSettings, overrides: RawSettings) -> RawSettings:
    """Return `base` with `overrides` applied: mappings merge, and all other values replace.

    A list in `worlds` selects environments and preserves their settings; `false` removes one.

    Raises:
        InputError: `worlds` is malformed.
    """
    base, overrides = dict(base), dict(overrides)
    if "worlds" in overrides:
        base["worlds"], overrides["worlds"] = _select_envs(base.get("worlds", {}), overrides["worlds"])
    if isinstance(overrides.get("grid"), dict):
        overrides["grid"] = flatten_grid(overrides["grid"])
    plan = base.get("plan")
    if isinstance(plan, dict) and isinstance(plan.get("planner"), str):
        base = _merge_mappings(base, {"plan": {"planner": {"name": plan["planner"]}}})
    return _merge_mappings(_drop_stale_references(base, overrides), overrides)


def convert_to_raw(value: Any) -> Any:
    """Convert tuples, paths and NumPy values to the types that the YAML parser returns."""
    if isinstance(value, Mapping):
        return {key: convert_to_raw(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [convert_to_raw(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def nest_setting(dotted_key: str, value: Any) -> RawSettings:
    """Return {"a": {"b": value}} for the key "a.b"."""
    value = convert_to_raw(value)
    for name in reversed(str(dotted_key).strip().split(".")):
        value = {name: value}
    return value


def parse_override(text: str) -> tuple[str, Any]:
    """Split KEY=VALUE, and parse VALUE as YAML. Raises `InputError` if `text` has another form."""
    key, separator, value = str(text).partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, such as train.epochs=3, and got {text!r}")
    return key.strip(), value if key.strip() == "name" else parse_yaml(value, f"--set {key}")
