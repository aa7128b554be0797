"""The names of imports. A name refers to a complete import or to none, even after an interruption."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from rayprh.config.names import normalize_name
from rayprh.errors import InputError
from rayprh.store import Store
from rayprh.store.artifact import KEY_PATTERN, MANIFEST

_MAX_QUOTED_NAME_LENGTH = 200  # The quoted name becomes a file name.

type PartitionContents = tuple[str, Mapping[str, bytes], Mapping[str, Any]]  # Name, files and info.


class ImportResult(NamedTuple):
    """An import's name, its record in the store, and the messages for the user."""

    name: str
    record: dict[str, Any]
    messages: list[str]


class CatalogEntry:
    """The name under which an import will be stored.

    Args:
        store: The destination.
        kind: "dataset" or "checkpoint".
        name: The identifier of the import in sweeps.
        replace: Whether different content may reuse the name of an earlier import, which is then deleted.

    Raises:
        InputError: `name` is empty, too long or not printable.
    """

    def __init__(self, store: Store, kind: str, name: str, replace: bool) -> None:
        self._store, self._kind, self._replace, self.name = store, kind, replace, normalize_name(name)
        if not self.name.isprintable() or not 0 < len(quote(self.name, safe="")) <= _MAX_QUOTED_NAME_LENGTH:
            raise InputError(
                f"the name {name!r} is empty, too long or not printable; choose another with --name"
            )

    def _read_record(self) -> dict[str, Any]:
        return self._store.read_record(self._kind, self.name) or {}

    def require_available(self, **fields: Any) -> None:
        """Raise `InputError` if the name has a record that differs in `fields` and may not be replaced."""
        previous = self._read_record()
        if (
            previous
            and not self._replace
            and any(previous.get(key) != value for key, value in fields.items())
        ):
            raise InputError(
                f"{self._store} already has a different {self._kind} called {self.name!r}; "
                "choose another --name, or pass --replace to delete that one"
            )

    def publish(self, record: dict[str, Any], partitions: Iterable[PartitionContents]) -> None:
        """Write `partitions` under `record["key"]`, then `record`. Rewriting repairs a corrupt copy."""
        self.require_available(key=record["key"])
        artifact = self._store.get_artifact(self._kind, record["key"])
        deletable_keys = {self._read_record().get("key")}
        if artifact.read_record(MANIFEST) is None:  # A failure must not delete a complete earlier copy.
            deletable_keys.add(record["key"])
        try:
            for partition in partitions:
                artifact.write(*partition)
            artifact.write_manifest(self.name, {"stage": self._kind})
            self._store.write_record(self._kind, self.name, record)
        finally:
            self._delete_unreferenced({key for key in deletable_keys if KEY_PATTERN.fullmatch(str(key))})

    def _delete_unreferenced(self, keys: set[Any]) -> None:
        """Delete the unreferenced artifacts among `keys`, because `rayprh prune` keeps all imports."""
        records = [self._store.read_record(self._kind, name) for name in self._store.list_names(self._kind)]
        if None in records:  # A corrupt record may refer to any of them.
            return
        for key in keys - {record.get("key") for record in records if record}:
            directory = self._store.get_artifact(self._kind, key).directory
            self._store.filesystem.delete(f"{directory}/{MANIFEST}")
            self._store.filesystem.delete_directory(directory)
