"""List the artifacts in a store, and delete them. Files that rayprh did not write are not modified."""

import contextlib
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs

from rayprh.store.artifact import MANIFEST, RECORD_SUFFIX, Artifact
from rayprh.store.store import Store

# An uncommitted file modified within this period may belong to a run that is in progress.
GRACE_SECONDS = 3600
_ARTIFACT_FILE_PATTERN = re.compile(
    r"(?P<stage>[a-z_]+)/(?P<key>[0-9a-f]{24}|import-[0-9a-f]{32})/"
    r"((manifest|failure|summaries|stopped)\.json|[^/]+\.receipt|files/[^/]+\.[0-9a-f]{24}\.[^/]+"
    r"|(files/)?\.[0-9a-f]{32}\.tmp)"
)


def is_past_grace_period(entry: fs.FileInfo) -> bool:
    """Return whether a file was last modified more than `GRACE_SECONDS` ago."""
    return time.time() - entry.mtime.timestamp() > GRACE_SECONDS


@dataclass(frozen=True, eq=False)
class StoredArtifact:
    """An artifact with its manifest (empty if it is unfinished) and its files, by path in the store."""

    artifact: Artifact
    manifest: dict[str, Any]
    files: dict[str, fs.FileInfo]

    @property
    def label(self) -> str:
        """The label of the job that wrote it, or empty."""
        return self.manifest.get("label", "")

    @property
    def size_bytes(self) -> int:
        """The total size of its files."""
        return sum(entry.size for entry in self.files.values())

    @property
    def input_keys(self) -> dict[str, str]:
        """The keys of the artifacts from which it was computed, by role."""
        return self.manifest.get("recipe", {}).get("inputs", {})

    @property
    def partitions(self) -> list[str]:
        """The sorted names of its partitions."""
        names = (entry.base_name for entry in self.files.values())
        return sorted(name.removesuffix(RECORD_SUFFIX) for name in names if name.endswith(RECORD_SUFFIX))

    @property
    def has_weights(self) -> bool:
        """Whether it contains trained weights: any safetensors file other than a neighbor graph."""
        return any(
            name.endswith(".safetensors") and not name.endswith(".graphs.safetensors") for name in self.files
        )

    def delete(self) -> None:
        """Delete its files, in an order that never leaves a record without its data."""
        filesystem, directory = self.artifact.filesystem, self.artifact.directory
        for name in sorted(self.files, key=lambda name: (not name.endswith(MANIFEST), "/files/" in name)):
            filesystem.delete(name)
        for name in (f"{directory}/files", directory) if filesystem.is_local else ():
            with contextlib.suppress(OSError):  # The directory still contains a user's file.
                Path(filesystem.get_path(name)).rmdir()


def list_artifacts(store: Store) -> list[StoredArtifact]:
    """Return the artifacts of `store`, sorted by directory; none if `store` is some other directory."""
    root, files = store.filesystem.get_path(""), defaultdict[tuple[str, str], dict[str, fs.FileInfo]](dict)
    for entry in store.filesystem.list_entries("", recursive=True):
        name = entry.path.removeprefix(root).lstrip("/")
        if entry.is_file and (match := _ARTIFACT_FILE_PATTERN.fullmatch(name)):
            files[match["stage"], match["key"]][name] = entry
    result = []
    for (stage, key), entries in sorted(files.items()):
        artifact = store.get_artifact(stage, key)
        manifest = (f"{artifact.directory}/{MANIFEST}" in entries and artifact.read_record(MANIFEST)) or {}
        stored = StoredArtifact(artifact, manifest if "rayprh" in manifest else {}, entries)
        if stored.manifest or stored.partitions:
            result.append(stored)
    return result
