"""Find and delete the artifacts that no sweep uses."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rayprh.errors import InputError
from rayprh.store.artifact import IMPORTED_STAGES
from rayprh.store.inventory import StoredArtifact, is_past_grace_period, list_artifacts
from rayprh.store.store import Store
from rayprh.store.sweep_records import read_artifacts_by_sweep


class Garbage(NamedTuple):
    """An artifact that can be deleted, or a temporary file at `path` if `artifact` is None."""

    path: str
    label: str
    size_bytes: int
    reason: str
    artifact: StoredArtifact | None = None


def _iterate_temporary_files(stored: StoredArtifact) -> Iterator[Garbage]:
    for name, entry in stored.files.items():
        if name.endswith(".tmp") and is_past_grace_period(entry):
            yield Garbage(name, stored.label, entry.size, "interrupted write")


def find_garbage(store: Store, features: bool = False, forget: Sequence[str] = ()) -> list[Garbage]:
    """Return the unreferenced artifacts. Imports are excluded, as are trained weights outside `forget`.

    Args:
        store: The store to scan. One without sweep records or imports has no garbage.
        features: Also include the encoded features that sweeps use.
        forget: Sweeps whose artifacts, trained weights included, count as unused.

    Raises:
        InputError: `forget` names an unknown sweep.
    """
    by_sweep = read_artifacts_by_sweep(store, optional=forget)
    if unknown_names := set(forget) - set(by_sweep):
        raise InputError(
            f"{store} has no sweep {unknown_names.pop()!r}; it has {', '.join(by_sweep) or 'none'}"
        )
    if not store.filesystem.list_entries("names"):
        return []
    referenced_directories = {directory for name in by_sweep.keys() - forget for directory in by_sweep[name]}
    deletable_directories = {directory for name in forget for directory in by_sweep[name]}
    garbage = []
    for stored in list_artifacts(store):
        stage, directory = stored.artifact.stage, stored.artifact.directory
        is_finished = bool(stored.manifest) and stage != "scratch"
        is_inactive = is_finished or all(map(is_past_grace_period, stored.files.values()))
        is_protected = stage in IMPORTED_STAGES or (
            stored.has_weights and directory not in deletable_directories
        )
        if directory not in referenced_directories and is_inactive and not is_protected:
            garbage.append(Garbage(directory, stored.label, stored.size_bytes, "no sweep uses it", stored))
        elif stage == "encode" and features and is_finished:
            garbage.append(Garbage(directory, stored.label, stored.size_bytes, "features", stored))
        else:
            garbage += _iterate_temporary_files(stored)
    return garbage


def delete_garbage(store: Store, garbage: Sequence[Garbage], forget: Sequence[str] = ()) -> None:
    """Delete the result of `find_garbage`, and the records of the sweeps in `forget`."""
    for item in garbage:
        if item.artifact:
            item.artifact.delete()
        else:
            store.filesystem.delete(item.path)
    for name in forget:
        store.delete_record("sweep", name)
