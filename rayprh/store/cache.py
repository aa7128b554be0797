"""A node-local, least-recently-used cache of remote files, so that they can be memory-mapped."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rayprh.store.filesystem import write_atomically

_ENTRY_GLOB = "[0-9a-f]" * 24
_SCANS_PER_CAPACITY = 100  # Each process scans the directory after adding this fraction of the limit.

_bytes_since_scan: dict[Path, float] = {}


def get_cache_directory() -> Path:
    """Return this node's cache directory: `RAYPRH_CACHE`, or `rayprh` in the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rayprh"
    return Path(os.environ.get("RAYPRH_CACHE") or default)


@dataclass(frozen=True)
class NodeCache:
    """Files named by their digest, of about `limit_bytes` in total, shared by a node's processes."""

    limit_bytes: float

    @property
    def directory(self) -> Path:
        """The cache directory. It is node-specific, so it is resolved at each access."""
        return get_cache_directory() / "files"

    def fetch_file(self, digest: str, download: Callable[[], bytes]) -> Path:
        """Return the path of the cached file. On a miss, only one process of the node calls `download`."""
        path, lock_path = self.directory / digest, self.directory / ".locks" / digest[:3]
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        with lock_path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            except FileNotFoundError:
                data = download()
                self._evict_files(len(data))
                write_atomically(path, data, sync=False)
        return path

    def _evict_files(self, incoming_bytes: int) -> None:
        """Delete the least recently used files. Existing memory mappings of them remain valid."""
        added_bytes = _bytes_since_scan.get(self.directory, float("inf")) + incoming_bytes
        should_scan = added_bytes >= self.limit_bytes / _SCANS_PER_CAPACITY
        _bytes_since_scan[self.directory] = 0 if should_scan else added_bytes
        if not should_scan:
            return
        entries = []
        for path in self.directory.glob(_ENTRY_GLOB):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_atime_ns, status.st_size, path))
        used_bytes = incoming_bytes + sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used_bytes <= self.limit_bytes:
                break
            path.unlink(missing_ok=True)
            used_bytes -= size
