"""The store that every sweep shares: artifacts by cache key, and JSON records by name."""

from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from rayprh.store.artifact import FORMAT_VERSION, Artifact, parse_record, to_canonical_json
from rayprh.store.cache import NodeCache
from rayprh.store.filesystem import FileSystem


def _get_record_path(kind: str, name: str) -> str:
    return f"names/{kind}/{quote(name, safe='')}.json"


class Store:
    """The store at `location`, a directory or a URI, with a node-local cache of `cache_gb` gigabytes.

    A record's `kind` is "dataset" or "checkpoint" for an import, "encoder" for an encoder's output
    shape, or "sweep" for the artifacts that a sweep uses.
    """

    def __init__(self, location: str | Path, cache_gb: float = 100) -> None:
        self.filesystem = FileSystem(location)
        self.cache = NodeCache(cache_gb * 1e9)

    def __str__(self) -> str:
        return str(self.filesystem)

    def get_artifact(self, stage: str, key: str) -> Artifact:
        """Return a handle to the artifact, which need not exist."""
        return Artifact(self.filesystem, self.cache, stage, key)

    def read_record(self, kind: str, name: str) -> dict[str, Any] | None:
        """Read a record; None if it is absent or malformed."""
        return parse_record(self.filesystem.read(_get_record_path(kind, name)), f"the {kind} {name}")

    def write_record(self, kind: str, name: str, record: dict[str, Any]) -> None:
        """Create or replace a record."""
        data = to_canonical_json(record | {"format": FORMAT_VERSION})
        self.filesystem.write(_get_record_path(kind, name), data)

    def delete_record(self, kind: str, name: str) -> None:
        """Delete a record, if it exists."""
        self.filesystem.delete(_get_record_path(kind, name))

    def list_names(self, kind: str) -> list[str]:
        """Return the sorted names of the records of `kind`."""
        file_names = (entry.base_name for entry in self.filesystem.list_entries(f"names/{kind}"))
        return sorted(unquote(name.removesuffix(".json")) for name in file_names if name.endswith(".json"))
