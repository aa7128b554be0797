"""The record that `ray up` writes and `ray down` deletes, so that finding a cluster needs no cloud call."""

import json
from pathlib import Path
from typing import Any

from rayprh.store.filesystem import write_atomically


def get_record_path() -> Path:
    """Return the path of the record, which is a cluster file with every setting resolved."""
    return Path.home() / ".ray" / "rayprh-cluster.yaml"


def save_cluster_record(config: dict[str, Any]) -> None:
    """Record `config` as the running cluster."""
    write_atomically(get_record_path(), json.dumps(config, indent=1).encode())


def delete_cluster_record(cluster_name: str) -> None:
    """Delete the record if it describes the cluster named `cluster_name`."""
    path = get_record_path()
    if path.is_file() and json.loads(path.read_bytes())["cluster_name"] == cluster_name:
        path.unlink()
