"""Verify that two processes use the same store: one writes a sentinel file and the other reads it.

Without this check, a node that lacks a shared directory would create a separate store under the same path.
"""

import contextlib
import functools
import os
import socket
import uuid
from collections.abc import Iterator

from rayprh.errors import InputError
from rayprh.store.filesystem import FileSystem

SENTINEL_VARIABLE = "RAYPRH_STORE_SENTINEL"


def _get_sentinel_path(name: str) -> str:
    return f"marks/{name}"


def write_sentinel(filesystem: FileSystem, name: str) -> None:
    """Create the sentinel file `name` in `filesystem`."""
    filesystem.write(_get_sentinel_path(name), b"")


def delete_sentinel(filesystem: FileSystem, name: str) -> None:
    """Delete the sentinel file `name`. A storage error is ignored: a stale sentinel has no effect."""
    with contextlib.suppress(OSError):
        filesystem.delete(_get_sentinel_path(name))


@contextlib.contextmanager
def create_temporary_sentinel(filesystem: FileSystem) -> Iterator[str]:
    """Yield the name of a unique sentinel file that exists for the duration of the block."""
    write_sentinel(filesystem, name := uuid.uuid4().hex)
    try:
        yield name
    finally:
        delete_sentinel(filesystem, name)


@functools.cache
def require_sentinel(uri: str, name: str) -> None:
    """Raise `InputError` unless this machine can read the sentinel file `name` in the store at `uri`."""
    if (filesystem := FileSystem(uri)).read(_get_sentinel_path(name)) is None:
        raise InputError(
            f"the node {socket.gethostname()} cannot access the store {filesystem}; set --storage to an "
            "s3:// URI, or to a directory that every node and the submitting machine share"
        )


def require_shared_store(filesystem: FileSystem) -> None:
    """On a cluster worker, raise `InputError` unless `filesystem` has the driver's sentinel file."""
    if name := os.environ.get(SENTINEL_VARIABLE):
        require_sentinel(filesystem.uri, name)


def check_nodes(filesystem: FileSystem) -> None:
    """Run `require_shared_store` on every node that has a CPU, and raise the first `InputError`.

    If there is no such node and the store is a directory, this waits for the autoscaler to start one.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    @ray.remote(max_retries=0)
    def get_error_message() -> str | None:
        try:
            require_shared_store(filesystem)
        except (InputError, OSError) as error:
            return str(error)
        return None

    # With soft affinity, the task does not wait for a node that has left the cluster.
    results = [
        get_error_message.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    if not results and filesystem.is_local:
        results = [get_error_message.remote()]
    for result in results:
        with contextlib.suppress(ray.exceptions.RayError):
            if error_message := ray.get(result):
                raise InputError(error_message)
