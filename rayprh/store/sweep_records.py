"""Records of the artifacts that each sweep uses.

Sweeps with one name can come from different files or overrides. Each of these origins references the
artifacts of its latest run.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rayprh.errors import RayprhError
from rayprh.store.cache_keys import compute_cache_key
from rayprh.store.store import Store


def _get_runs(record: Mapping[str, Any]) -> dict[str, list[str]]:
    return record.get("runs") or {"unknown origin": record["artifacts"]}


def write_sweep_record(
    store: Store, name: str, origin: str, directories: Iterable[str], key_fields: Mapping[str, Any]
) -> None:
    """Record the latest run of the sweep `name` from `origin`.

    Args:
        store: The store that the run uses.
        name: The sweep's name.
        origin: Identifies its file and overrides.
        directories: The directories of its artifacts.
        key_fields: The cache key fields of each job, by display name.
    """
    previous = store.read_record("sweep", name)
    runs = (_get_runs(previous) if previous else {}) | {compute_cache_key(origin): sorted(set(directories))}
    artifacts = sorted({directory for run in runs.values() for directory in run})
    store.write_record("sweep", name, {"artifacts": artifacts, "runs": runs, "recipes": key_fields})


def read_artifacts_by_sweep(store: Store, optional: Iterable[str] = ()) -> dict[str, set[str]]:
    """Return the artifact directories that each sweep uses.

    Raises:
        RayprhError: The record of a sweep that is not in `optional` is corrupt.
    """
    result = {}
    for name in store.list_names("sweep"):
        if (record := store.read_record("sweep", name)) is None and name not in optional:
            raise RayprhError(f"the record of the sweep {name!r} is corrupt; run it again, or pass --forget")
        result[name] = set(record["artifacts"] if record else ())
    return result
