"""Describe the trained models in a store, and select them for deletion."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rayprh.errors import InputError
from rayprh.store.artifact import IMPORTED_STAGES
from rayprh.store.inventory import StoredArtifact, list_artifacts
from rayprh.store.store import Store
from rayprh.store.sweep_records import read_artifacts_by_sweep

ID_LENGTH = 8
_MAX_VALUE_LENGTH = 24


class ModelSummary(NamedTuple):
    """One row of `rayprh list`. `settings` has the values that differ among models of this name."""

    id: str
    stage: str
    name: str
    checkpoints: list[str]
    size_bytes: int
    sweeps: list[str]
    settings: dict[str, Any]


def flatten_settings(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested mappings."""
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from flatten_settings(item, f"{prefix}.{key}" if prefix else key)
    else:
        yield prefix, value


def _collect_settings(stored: StoredArtifact, by_key: Mapping[str, StoredArtifact]) -> dict[str, Any]:
    """Return the settings of an artifact, and of each direct input under its role."""
    settings = dict(flatten_settings(stored.manifest.get("recipe", {}).get("spec")))
    for role, key in stored.input_keys.items():
        spec = by_key[key].manifest.get("recipe", {}).get("spec") if key in by_key else None
        settings |= dict(flatten_settings(spec or key[:ID_LENGTH], role))
    return settings


def _get_base_name(stored: StoredArtifact) -> str:
    """Return the label without the suffixes that only some of an artifact's jobs have."""
    return stored.label.partition(" (")[0].removesuffix("/later") or "(unfinished)"


def _truncate_value(value: Any) -> Any:
    is_long = isinstance(value, str) and len(value) > _MAX_VALUE_LENGTH
    return value[:_MAX_VALUE_LENGTH] + "..." if is_long else value


def list_models(store: Store) -> list[ModelSummary]:
    """Return every artifact of `store` that contains trained or imported weights, sorted by name."""
    artifacts, by_sweep = list_artifacts(store), read_artifacts_by_sweep(store, store.list_names("sweep"))
    by_key, groups = {stored.artifact.key: stored for stored in artifacts}, defaultdict(list)
    for stored in artifacts:
        if stored.has_weights:
            groups[_get_base_name(stored), stored.artifact.stage].append(stored)
    summaries = []
    for (name, stage), group in sorted(groups.items()):
        settings = [_collect_settings(stored, by_key) for stored in group]
        keys = sorted({key for values in settings for key in values})
        keys = [key for key in keys if len({json.dumps(values.get(key)) for values in settings}) > 1]
        for stored, values in zip(group, settings, strict=True):
            sweeps = [
                sweep for sweep, directories in by_sweep.items() if stored.artifact.directory in directories
            ]
            differences = {key: _truncate_value(values[key]) for key in keys if key in values}
            model_id = stored.artifact.key[:ID_LENGTH]
            summaries.append(
                ModelSummary(model_id, stage, name, stored.partitions, stored.size_bytes, sweeps, differences)
            )
    return summaries


def select_for_deletion(store: Store, names: Sequence[str]) -> list[StoredArtifact]:
    """Return the models with these IDs or names, and everything computed from them, dependents first.

    Retraining need not reproduce the weights exactly, so their results must not outlive them.

    Raises:
        InputError: A name matches no trained model, or several.
    """
    artifacts = list_artifacts(store)
    models = [item for item in artifacts if item.has_weights and item.artifact.stage not in IMPORTED_STAGES]
    selected: dict[str, StoredArtifact] = {}
    for name in names:
        matches = [
            m for m in models if name in (m.artifact.key[:ID_LENGTH], m.artifact.key, _get_base_name(m))
        ]
        if not matches:
            raise InputError(f"{store} has no trained model {name!r}; `rayprh list` shows IDs and names")
        if len(matches) > 1:
            ids = ", ".join(model.artifact.key[:ID_LENGTH] for model in matches)
            raise InputError(f"{len(matches)} models have the name {name!r}; select by ID: {ids}")
        selected[matches[0].artifact.key] = matches[0]
    while dependents := {
        item.artifact.key: item
        for item in artifacts
        if item.artifact.key not in selected and selected.keys() & item.input_keys.values()
    }:
        selected |= dependents
    return list(reversed(selected.values()))
