"""Read the input shards of a work item in advance, and serve them to its stage."""

import copy
from collections.abc import Mapping

from rayprh.engine.work_items import WorkItem
from rayprh.errors import RayprhError
from rayprh.prefetch import prefetch_map
from rayprh.store import Store
from rayprh.store.artifact import RECORD_SUFFIX
from rayprh.store.filesystem import FileSystem

MAX_ITEM_BYTES = 1 << 30  # Beyond this size, the stage reads the item's remaining shards itself.
_REMOTE_READ_THREADS = 8


def list_input_shards(item: WorkItem) -> list[str]:
    """Return the distinct partitions of the job's `Stage.input_file` role that `item` reads."""
    tags = item.job.partition_tags
    names = (tags[name].inputs[0] if name in tags and tags[name].inputs else name for name in item.partitions)
    return list(dict.fromkeys(names))


def read_input_shards(item: WorkItem, store: Store) -> dict[str, bytes]:
    """Return the contents of the input shards of `item`, by path in `store`.

    An unreadable shard is omitted and no checksum is verified: the stage's own read does both, so that
    an error is attributed to its item.
    """
    if item.job.stage.input_file is None:
        return {}
    role, file_name = item.job.stage.input_file
    source = item.job.inputs[role]
    artifact = store.get_artifact(source.stage.name, source.key)

    def read_shard(shard: str) -> tuple[str, bytes | None]:
        try:
            record = artifact.read_record(f"{shard}{RECORD_SUFFIX}") or {}
            path = artifact.get_file_path(shard, file_name, record["files"][file_name])
            return path, store.filesystem.read(path)
        except (OSError, RayprhError, LookupError, TypeError):
            return "", None

    thread_count = 1 if store.filesystem.is_local else _REMOTE_READ_THREADS
    shards: dict[str, bytes] = {}
    for path, data in prefetch_map(read_shard, list_input_shards(item), thread_count - 1, thread_count):
        if data is not None:
            shards[path] = data
        if sum(map(len, shards.values())) >= MAX_ITEM_BYTES:
            break
    return shards


class _PreloadedFileSystem(FileSystem):
    def __init__(self, uri: str, files: Mapping[str, bytes]) -> None:
        super().__init__(uri)
        self._files = files

    def read(self, name: str) -> bytes | None:
        return self._files[name] if name in self._files else super().read(name)


def attach_shards(store: Store, shards: Mapping[str, bytes]) -> Store:
    """Return a copy of `store` that reads the paths in `shards` from memory."""
    preloaded_store = copy.copy(store)
    preloaded_store.filesystem = _PreloadedFileSystem(store.filesystem.uri, shards)
    return preloaded_store
