"""Choose the store of a command that was given no `--storage`."""

from pathlib import Path


def resolve_store_location(
    storage: str | Path | None, output: Path, address: str | None = None
) -> str | Path:
    """Return `storage`; or else the bucket of the cluster at `address`; or else `output`/store.

    Without `address`, the cluster is the one that `ray up` started, if it is running.
    """
    from rayprh.engine.cluster.address import JobsCluster, resolve_execution_target

    if not storage and isinstance(target := resolve_execution_target(address), JobsCluster):
        storage = target.storage
    return storage or output / "store"
