"""One stage's output: immutable partitions, each with a commit record, and a manifest written last.

STAGE/KEY/files/PARTITION.DIGEST.NAME   content-addressed, so concurrent writers cannot conflict
STAGE/KEY/PARTITION.receipt             the commit record; the partition exists once this does
STAGE/KEY/manifest.json                 the format version and the cache key's fields
"""

import contextlib
import hashlib
import json
import mmap
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rayprh import __version__
from rayprh.errors import RayprhError
from rayprh.store.cache import NodeCache
from rayprh.store.filesystem import FileSystem

FORMAT_VERSION = 1
KEY_PATTERN = re.compile("[0-9a-f]{24}")
IMPORTED_STAGES = ("dataset", "checkpoint")  # The only artifacts that cannot be recomputed.
MANIFEST, FAILURE, SUMMARIES, RECORD_SUFFIX = "manifest.json", "failure.json", "summaries.json", ".receipt"
_MIN_SUMMARIZED_PARTITIONS = 64

_verified_files: set[tuple[str, int, int]] = set()  # (path, size, version) of the files already hashed.


class ChecksumError(RayprhError):
    """A partition is missing or corrupt. It has been invalidated, so the next run recomputes it."""


class PartitionMetadata(NamedTuple):
    """A partition's commit record."""

    files: dict[str, str]  # File name -> digest.
    info: dict[str, Any]  # The stage's summary of the partition.
    provenance: dict[str, Any]  # Library versions, device and precision; empty if not recorded.


def to_canonical_json(value: Any) -> bytes:
    """Serialize a JSON value with sorted keys and no whitespace. NaN raises `ValueError`."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def compute_digest(data: bytes | mmap.mmap) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:24]


def parse_record(data: bytes | None, origin: str) -> dict[str, Any] | None:
    """Parse a JSON record of the store; None if it is absent or malformed.

    Raises:
        RayprhError: The record, named `origin` in the message, has a later format version.
    """
    try:
        record = json.loads(data or b"")
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    if record.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise RayprhError(f"{origin} is in store format {record['format']}; upgrade rayprh to read it")
    return record


def _serialize_with_checksum(body: Mapping[str, Any]) -> bytes:
    parsed = json.loads(to_canonical_json(body))
    return to_canonical_json(parsed | {"digest": compute_digest(to_canonical_json(parsed))})


def _parse_with_checksum(data: bytes | None, origin: str) -> dict[str, Any] | None:
    body = parse_record(data, origin) or {}
    return body if body.pop("digest", None) == compute_digest(to_canonical_json(body)) else None


@dataclass(frozen=True)
class Artifact:
    """The directory `stage`/`key` of a store.

    Every read verifies a checksum and raises `ChecksumError` on a mismatch, or `RayprhError` for an
    imported artifact. `get_provenance` is called at each write, and its result is stored with it.
    """

    filesystem: FileSystem
    cache: NodeCache
    stage: str
    key: str
    get_provenance: Callable[[], Mapping[str, Any]] | None = field(default=None, compare=False)

    @property
    def directory(self) -> str:
        """The path relative to the store's root."""
        return f"{self.stage}/{self.key}"

    def get_file_path(self, partition: str, name: str, digest: str) -> str:
        """Return the path of a partition's file, relative to the store's root."""
        return f"{self.directory}/files/{partition}.{digest}.{name}"

    def _get_record_path(self, partition: str) -> str:
        return f"{self.directory}/{partition}{RECORD_SUFFIX}"

    def list_partitions(self) -> set[str]:
        """Return the names of the committed partitions."""
        names = (entry.base_name for entry in self.filesystem.list_entries(self.directory))
        return {name.removesuffix(RECORD_SUFFIX) for name in names if name.endswith(RECORD_SUFFIX)}

    def write(
        self, partition: str, contents: Mapping[str, bytes], info: Mapping[str, Any] | None = None
    ) -> None:
        """Write the files `contents`, then commit `partition` with the JSON summary `info`."""
        digests = {name: compute_digest(data) for name, data in contents.items()}
        for name, data in contents.items():
            self.filesystem.write(self.get_file_path(partition, name, digests[name]), data)
        provenance = {"provenance": self.get_provenance()} if self.get_provenance else {}
        record = _serialize_with_checksum({"files": digests, "info": {**(info or {}), **provenance}})
        self.filesystem.write(self._get_record_path(partition), record)

    def _invalidate(self, partition: str, reason: str) -> NoReturn:
        message = f"{self.filesystem}/{self.directory}: {partition} {reason}"
        if self.stage in IMPORTED_STAGES:
            raise RayprhError(f"{message}; run `rayprh import` on its source again")
        self.filesystem.delete(f"{self.directory}/{SUMMARIES}")
        self.filesystem.delete(self._get_record_path(partition))
        raise ChecksumError(message)

    def find_metadata(self, partition: str) -> PartitionMetadata | None:
        """Read the commit record of `partition`; None if it is not committed."""
        if (data := self.filesystem.read(self._get_record_path(partition))) is None:
            return None
        if (body := _parse_with_checksum(data, self.directory)) is None:
            self._invalidate(partition, "has a corrupt commit record")
        return PartitionMetadata(body["files"], body["info"], body["info"].pop("provenance", {}))

    def read_metadata(self, partition: str) -> PartitionMetadata:
        """Read the commit record of `partition`, which must exist."""
        return self.find_metadata(partition) or self._invalidate(partition, "is missing")

    def read_infos(self, partitions: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Read the `info` of each partition.

        On a remote store the first reader of many partitions saves them in one file for later readers.
        """
        partitions, path = list(partitions), f"{self.directory}/{SUMMARIES}"
        use_summaries = not self.filesystem.is_local and len(partitions) >= _MIN_SUMMARIZED_PARTITIONS
        summaries = use_summaries and _parse_with_checksum(self.filesystem.read(path), self.directory)
        infos = summaries["infos"] if summaries else {}
        if unread := [partition for partition in partitions if partition not in infos]:
            with ThreadPoolExecutor(1 if self.filesystem.is_local else 16) as pool:
                records = pool.map(self.read_metadata, unread)
                infos |= {name: record.info for name, record in zip(unread, records, strict=True)}
            if use_summaries:
                with contextlib.suppress(OSError):  # The store may be read-only.
                    self.filesystem.write(path, _serialize_with_checksum({"infos": infos}))
        return {partition: infos[partition] for partition in partitions}

    def _read_verified(self, partition: str, name: str, digest: str) -> bytes:
        data = self.filesystem.read(self.get_file_path(partition, name, digest))
        if data is None or compute_digest(data) != digest:
            self._invalidate(partition, f"has a corrupt {name}")
        return data

    def read(self, partition: str, name: str) -> bytes:
        """Read the file `name` of `partition`."""
        return self._read_verified(partition, name, self.read_metadata(partition).files[name])

    def map(self, partition: str, name: str) -> bytes | mmap.mmap:
        """Memory-map the file `name` of `partition`, from this node's cache if the store is remote.

        A process hashes each file once. If the file cannot be mapped, its bytes are returned.
        """
        digest, is_downloaded = self.read_metadata(partition).files[name], False

        def download() -> bytes:
            nonlocal is_downloaded
            is_downloaded = True
            return self._read_verified(partition, name, digest)

        if self.filesystem.is_local:
            path = Path(self.filesystem.get_path(self.get_file_path(partition, name, digest)))
        else:
            path = self.cache.fetch_file(digest, download)
        with contextlib.suppress(FileNotFoundError, ValueError):  # Evicted, or empty.
            with path.open("rb") as file:
                mapped, status = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), path.stat()
            # The cache records each use in the access time, which also changes ctime.
            version = status.st_ctime_ns if self.filesystem.is_local else status.st_mtime_ns
            identity = (str(path), status.st_size, version)
            if is_downloaded or identity in _verified_files or compute_digest(mapped) == digest:
                _verified_files.add(identity)
                return mapped
        if not self.filesystem.is_local:
            path.unlink(missing_ok=True)
        return self._read_verified(partition, name, digest)

    def remove(self, partition: str) -> None:
        """Delete the commit record and the files of `partition`."""
        self.filesystem.delete(self._get_record_path(partition))
        for entry in self.filesystem.list_entries(f"{self.directory}/files"):
            if entry.base_name.startswith(f"{partition}."):
                self.filesystem.delete(f"{self.directory}/files/{entry.base_name}")

    def read_record(self, name: str) -> dict[str, Any] | None:
        """Read the JSON file `name`, such as `MANIFEST` or `FAILURE`; None if it is absent or malformed."""
        data = self.filesystem.read(f"{self.directory}/{name}")
        return parse_record(data, f"{self.filesystem}/{self.directory}")

    def write_manifest(self, label: str, key_fields: Mapping[str, Any]) -> None:
        """Mark the artifact as complete, and delete its failure record."""
        manifest = {"format": FORMAT_VERSION, "rayprh": __version__, "label": label, "recipe": key_fields}
        self.filesystem.write(f"{self.directory}/{MANIFEST}", to_canonical_json(manifest))
        self.filesystem.delete(f"{self.directory}/{FAILURE}")

    def record_failure(self, cause: str, log: str) -> None:
        """Store the one-line `cause` and the traceback `log` of the latest failure."""
        self.filesystem.write(f"{self.directory}/{FAILURE}", to_canonical_json({"cause": cause, "log": log}))
