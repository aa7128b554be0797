"""A run's execution target, from `--address` or the record of `ray up`. Nothing here uses the network."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rayprh.engine.cluster import launch_record
from rayprh.errors import InputError
from rayprh.store.filesystem import redact_uri

_HEAD_JOBS_URL = "http://127.0.0.1:8265"


@dataclass(frozen=True)
class JobsCluster:
    """A cluster that accepts runs through the Ray Jobs API.

    Attributes:
        name: A description for messages.
        url: The address of the API, if it is reachable directly.
        file: Otherwise the cluster file, with which to open a tunnel to the head node.
        storage: The URI of the store in the cluster's bucket, if it has one.
    """

    name: str
    url: str | None = None
    file: Path | None = None
    storage: str | None = None


def _read_optional_cluster_file(path: Path) -> dict[str, Any] | None:
    """Return the contents of `path`, or None if it is YAML without a `provider` section."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read the cluster file {path}: {error}") from None
    return config if isinstance(config, dict) and isinstance(config.get("provider"), dict) else None


def read_cluster_file(path: Path) -> dict[str, Any]:
    """Return the contents of the cluster file at `path`. Raises `InputError` if it is not one."""
    if (config := _read_optional_cluster_file(path)) is None:
        raise InputError(f"{path} is not a cluster file: it has no `provider`")
    return config


def _get_head_config_path() -> Path:
    return Path.home() / "ray_bootstrap_config.yaml"


def get_current_cluster_file() -> Path | None:
    """Return the file of the cluster whose head this machine is, or else of the one that it launched."""
    paths = _get_head_config_path(), launch_record.get_record_path()
    return next((path for path in paths if path.is_file() and _read_optional_cluster_file(path)), None)


def _load_cluster(path: Path) -> JobsCluster:
    config = read_cluster_file(path)
    bucket, region = (config["provider"].get(key) for key in ("bucket", "region"))
    if bucket == "FILL-IN":
        raise InputError(f"fill in provider.bucket and provider.ssh_from in {path}, then `ray up` it")
    name = f"the cluster {config.get('cluster_name', 'default')}"
    storage = f"s3://{bucket}/store?region={region}" if bucket else None
    if path == _get_head_config_path():
        return JobsCluster(name, url=_HEAD_JOBS_URL, storage=storage)
    return JobsCluster(name, file=path, storage=storage)


def get_current_cluster() -> JobsCluster | None:
    """Return the cluster of `get_current_cluster_file`, if there is one."""
    return _load_cluster(path) if (path := get_current_cluster_file()) else None


def resolve_execution_target(address: str | None) -> JobsCluster | str | None:
    """Return a cluster to submit to, the address of one to join as a driver, or None for an embedded Ray.

    Raises:
        InputError: `address` has none of the accepted forms, or names an invalid cluster file.
    """
    if not address:
        return get_current_cluster()
    if address == "local":
        return None
    if address.startswith(("http://", "https://")):
        return JobsCluster(f"the cluster at {redact_uri(address)}", url=address)
    if address.endswith((".yaml", ".yml")):
        return _load_cluster(Path(address))
    if address == "auto" or re.fullmatch(r"[\w.\[\]:-]+:\d+", address):
        return address
    raise InputError(
        "--address takes `local`, a cluster file (cluster.yaml), a Jobs URL (http://HOST:8265), "
        f"`auto` or HOST:PORT, and got {redact_uri(address)!r}"
    )
