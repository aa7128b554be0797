"""Whole files under one root, local or remote, each written atomically."""

import contextlib
import errno
import functools
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from pyarrow import ArrowException, fs

from rayprh.errors import InputError, RayprhError

# Delays before each retry of a remote call, in addition to the client's built-in retries.
RETRY_DELAYS_SECONDS = (0.5, 2.0, 8.0)
# Additional delays after one successful call to a store: a failure is then an outage, not an invalid URI.
OUTAGE_DELAYS_SECONDS = (15.0,) * 12

_connected_uris: set[str] = set()


def redact_uri(uri: str) -> str:
    """Return `uri` without its credentials and query options."""
    scheme, separator, remainder = uri.partition("://")
    return scheme + separator + remainder.partition("?")[0].rpartition("@")[2]


@functools.cache
def _open_remote(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        backend, root = fs.FileSystem.from_uri(uri)
    except (ArrowException, OSError) as error:
        message = str(error).replace(uri, redact_uri(uri))
        raise InputError(f"cannot open the storage {redact_uri(uri)}: {message}") from None
    return backend, root.rstrip("/")


class FileSystem:
    """The files under `location`, a directory or a URI. Every `name` is relative to it.

    The first access raises `InputError` if `location` is not a valid URI.
    """

    def __init__(self, location: str | Path) -> None:
        location = str(location).removeprefix("file://")
        self.is_local = "://" not in location
        self.uri = str(Path(location).expanduser().resolve()) if self.is_local else location

    def __str__(self) -> str:
        return redact_uri(self.uri)

    @property
    def has_secrets(self) -> bool:
        """Whether the URI contains credentials."""
        return not self.is_local and bool(re.search("@|[?&](access|secret)_key=", self.uri))

    @property
    def backend(self) -> fs.FileSystem:
        """The PyArrow file system."""
        return fs.LocalFileSystem() if self.is_local else _open_remote(self.uri)[0]

    def get_path(self, name: str) -> str:
        """Return the path of `name` in `backend`."""
        return f"{self.uri if self.is_local else _open_remote(self.uri)[1]}/{name}".rstrip("/")

    def _call_with_retries[T](self, operation: Callable[[], T]) -> T:
        """Call `operation`. On a remote store, retry `OSError`, except a missing file or denied access."""
        if self.is_local:
            return operation()
        for delay in RETRY_DELAYS_SECONDS + OUTAGE_DELAYS_SECONDS * (self.uri in _connected_uris):
            try:
                result = operation()
            except OSError as error:
                if isinstance(error, FileNotFoundError) or "ACCESS_DENIED" in str(error):
                    raise
                time.sleep(delay)
            else:
                _connected_uris.add(self.uri)
                return result
        return operation()

    def read(self, name: str) -> bytes | None:
        """Return the contents of `name`, or None if it does not exist."""

        def download() -> bytes:
            with self.backend.open_input_file(self.get_path(name)) as file:
                return file.read()

        try:
            return self._call_with_retries(download)
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        """Create or replace `name`. A full local disk raises `RayprhError`."""

        def upload() -> None:  # An object becomes visible only when its upload completes.
            with self.backend.open_output_stream(self.get_path(name), compression=None) as file:
                file.write(data)

        if self.is_local:
            write_atomically(Path(self.get_path(name)), data)
        else:
            self._call_with_retries(upload)

    def list_entries(self, directory: str, recursive: bool = False) -> list[fs.FileInfo]:
        """List `directory`; the result is empty if it does not exist."""
        selector = fs.FileSelector(self.get_path(directory), True, recursive)
        return self._call_with_retries(lambda: self.backend.get_file_info(selector))

    def delete(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self._call_with_retries(lambda: self.backend.delete_file(self.get_path(name)))

    def delete_directory(self, name: str) -> None:
        """Delete the directory `name` and its contents, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self._call_with_retries(lambda: self.backend.delete_dir(self.get_path(name)))


def write_atomically(path: Path, data: bytes, sync: bool = True) -> None:
    """Write `data` to a temporary file, flush it to disk if `sync`, and rename it to `path`.

    Raises:
        RayprhError: The disk is full.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RayprhError(
                f"the disk of {path.parent} is full; free some space (see `rayprh prune`) "
                "and run again: finished work is kept"
            ) from error
        raise
