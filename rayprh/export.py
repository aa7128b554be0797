"""Export a trained model as a self-describing directory, and load it as a policy without a store."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayprh import __version__
from rayprh.encoders.hub import fetch_weights, list_weight_files
from rayprh.errors import InputError
from rayprh.plugins import Plugin, resolve_plugin
from rayprh.plugins.packaging import copy_files, list_plugin_files
from rayprh.store.artifact import compute_digest
from rayprh.study.policy import PolicySettings, get_policy_settings
from rayprh.study.study import CellSelector, Study

if TYPE_CHECKING:
    from rayprh.planning import ModelPolicy

EXPORT_FORMAT_VERSION = 1
DESCRIPTION_FILE = "policy.json"
_ENCODER_DIRECTORY = "encoder"


def _export_plugin(plugin: Plugin, role: str, directory: Path) -> dict[str, str]:
    base = copy_files(list_plugin_files(plugin), directory / "plugins" / role)
    path = (base / Path(plugin.path).name).relative_to(directory)
    return {"reference": f"{path.as_posix()}:{plugin.name}", "digest": plugin.digest}


def export_policy(
    study: Study,
    directory: Path,
    env: str,
    name: str,
    seed: int | None = None,
    epoch: int | None = None,
    cell: CellSelector = None,
) -> None:
    """Write the model that `Study.agent` selects with these arguments to `directory`.

    Plugins and local encoder weights are copied. An encoder from the hub is recorded by its commit.

    Raises:
        InputError: `directory` is not empty, or the model is not in the store.
    """
    from rayprh.models.checkpoint import serialize_model

    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} exists and is not an empty directory; choose another destination")
    selected_cell, jobs = study.find_model(env, name, seed, cell)
    model, settings = (
        study.model(env, name, seed, epoch, cell),
        get_policy_settings(study.graph, selected_cell.sweep, jobs),
    )
    plugins = {"encoder": settings.encoder.plugin, "solver": settings.solver, "objective": settings.objective}
    plugins["predictor"] = getattr(jobs.weights.spec, "plugin", None)
    files = serialize_model(model)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".rayprh-export-") as temporary_directory:
        (staging_directory := Path(temporary_directory) / "policy").mkdir()
        for file_name, data in files.items():
            (staging_directory / file_name).write_bytes(data)
        if settings.encoder.path:
            source = fetch_weights(settings.encoder)
            (staging_directory / _ENCODER_DIRECTORY).mkdir()
            for path in (*source.glob("*.json"), *list_weight_files(source)):
                shutil.copy(path, staging_directory / _ENCODER_DIRECTORY)
        description = {
            "format": EXPORT_FORMAT_VERSION,
            "rayprh": __version__,
            "source": jobs.tags | {"epoch": jobs.epoch if epoch is None else epoch, "key": jobs.weights.key},
            "architecture": model.architecture.model_dump(mode="json"),
            "policy": settings.model_dump(mode="json", exclude={"solver", "objective"}),
            "plugins": {role: _export_plugin(p, role, staging_directory) for role, p in plugins.items() if p},
            "files": {file_name: compute_digest(data) for file_name, data in files.items()},
        }
        (staging_directory / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2))
        staging_directory.replace(directory)


def _read_export(directory: Path) -> tuple[PolicySettings, dict[str, bytes], Plugin | None]:
    description: dict[str, Any] = json.loads((directory / DESCRIPTION_FILE).read_bytes())
    if description["format"] > EXPORT_FORMAT_VERSION:
        raise ValueError(f"it has format {description['format']}; upgrade rayprh to read it")
    files = {name: (directory / name).read_bytes() for name in description["files"]}
    for name, digest in description["files"].items():
        if compute_digest(files[name]) != digest:
            raise ValueError(f"{name} fails its checksum")
    plugins = {}
    for role, record in description["plugins"].items():
        plugins[role] = resolve_plugin(record["reference"], directory, instantiate=role == "encoder")
        if plugins[role].digest != record["digest"]:
            raise ValueError(f"{record['reference']}, or a file that it reads, has changed since the export")
    has_local_weights = (directory / _ENCODER_DIRECTORY).is_dir()
    location = {
        "plugin": plugins.get("encoder"),
        "path": str(directory / _ENCODER_DIRECTORY) * has_local_weights,
    }
    policy = description["policy"] | {"solver": plugins.get("solver"), "objective": plugins.get("objective")}
    settings = PolicySettings.model_validate(policy | {"encoder": policy["encoder"] | location})
    return settings, files, plugins.get("predictor")


def load_policy(directory: str | Path, device: str | None = None) -> "ModelPolicy":
    """Load a directory written by `rayprh export`. Its plugins, if it has any, are executed.

    Args:
        directory: The exported directory.
        device: A torch device; by default the GPU if there is one.

    Returns:
        A policy whose `act(observation, goal)` returns one plan.

    Raises:
        InputError: The directory is incomplete or modified, or its encoder cannot be downloaded.
    """
    from rayprh.models import load_encoder
    from rayprh.models.checkpoint import deserialize_model

    try:
        settings, files, predictor_plugin = _read_export(Path(directory).expanduser().resolve())
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot load a policy from {directory}: {error}") from None
    encoder = load_encoder(settings.encoder, device, settings.precision)
    return settings.create_policy(deserialize_model(files, predictor_plugin).to(encoder.device), encoder)
