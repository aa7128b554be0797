"""Checks that require more than the sweep file, and run before any job starts."""

import shutil
from pathlib import Path

from rayprh.config import EncoderSpec
from rayprh.config.builtin_envs import BUILTIN_ENVS
from rayprh.encoders.hub import fetch_weights
from rayprh.errors import InputError
from rayprh.study.env_data import EnvData, fetch_demonstrations, read_import_record
from rayprh.study.models import require_valid_plugin
from rayprh.study.status import StudyStatus
from rayprh.study.study import Study
from rayprh.timeouts import limit_duration


def estimate_disk_bytes(status: StudyStatus) -> float:
    """Return the bytes that the pending jobs are expected to add to the store."""
    pending = status.pending.items()
    return sum(job.cost.disk_bytes * len(missing) / len(job.partitions) for job, missing in pending)


def get_free_disk_bytes(status: StudyStatus) -> float | None:
    """Return the free space on the store's disk; None for a remote store."""
    filesystem = status.study.store.filesystem
    if not filesystem.is_local:
        return None
    root = Path(filesystem.uri)
    return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def _check_disk_space(status: StudyStatus) -> None:
    required_bytes, free_bytes = estimate_disk_bytes(status), get_free_disk_bytes(status)
    if free_bytes is not None and required_bytes > free_bytes:
        raise InputError(
            f"this run requires about {required_bytes / 1e9:,.1f} GB in {status.study.store}, "
            f"which has {free_bytes / 1e9:,.1f} GB free; "
            "lower resources.feature_disk_gb, run `rayprh prune`, or choose another --storage"
        )


def _check_environment(study: Study, env_data: EnvData) -> None:
    """Check a user's simulator and predictors, and that the simulator and imports have equal dimensions."""
    config, dimensions = env_data.config, {}
    is_builtin = config.simulator in BUILTIN_ENVS
    plugin_models = {
        (model.size, model.weights.stage.name): model
        for model in study.models
        if model.env_data.data is env_data.data and model.size.spec.is_plugin
    }
    if env_data.simulator and (config.data or config.checkpoints or plugin_models or not is_builtin):
        from rayprh.envs import check_world, open_simulator

        with limit_duration(f"the simulator {config.simulator}", study.sweep.resources.call_timeout_seconds):
            env = open_simulator(env_data.simulator)
            if not is_builtin:
                check_world(env)
            env.reset(seed=0)
        dimensions["the simulator"] = (env.action_size, len(env.proprio()))
    if config.data:
        record = read_import_record(study.store, "dataset", config.data)
        info = study.store.get_artifact("dataset", record["key"]).read_metadata(min(record["lengths"])).info
        dimensions["the data"] = (len(info["action"]["mean"]), len(info["proprio"]["mean"]))
    for name in config.checkpoints:
        architecture = read_import_record(study.store, "checkpoint", name)["architecture"]
        dimensions[name] = (architecture["action_dim"] // config.frameskip, architecture["proprio_dim"])
    if len(set(dimensions.values())) > 1:
        actual = "; ".join(f"{source} has {pair}" for source, pair in dimensions.items())
        raise InputError(f"in {env_data.env}, the dimensions of (action, proprio) differ: {actual}")
    for model in plugin_models.values():
        with limit_duration(f"the predictor of {model.label}", study.sweep.resources.call_timeout_seconds):
            require_valid_plugin(model, *next(iter(dimensions.values())))


def _list_required_encoders(status: StudyStatus) -> set[EncoderSpec]:
    specs = (reader.spec for job in status.pending for reader in (job, *job.inputs.values()))
    encoders = (getattr(getattr(spec, "agent", spec), "encoder", None) for spec in specs)
    return {encoder for encoder in encoders if isinstance(encoder, EncoderSpec)}


def run_preflight_checks(status: StudyStatus, download: bool = True) -> None:
    """Check the disk space, the demonstrations, the environments and the weights of the pending jobs.

    Without `download`, the download of hub weights is deferred to the driver process.

    Raises:
        InputError: A check failed.
    """
    _check_disk_space(status)
    fetch_demonstrations(status.study.store, status.pending)
    required_data = {job.inputs.get("data", job) for job in status.pending}
    distinct = {(data.data, data.config.checkpoints): data for data in status.study.datasets}
    for env_data in distinct.values():
        if env_data.data in required_data:
            _check_environment(status.study, env_data)
    for encoder in _list_required_encoders(status):
        if not encoder.plugin and (download or encoder.path):
            fetch_weights(encoder)
