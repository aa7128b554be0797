"""Import a DINO-WM checkpoint: its predictor's weights, with the statistics that the file lacks."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from rayprh.config import FeatureSpec
from rayprh.config.builtin_encoders import BUILTIN_ENCODERS, PLUGIN_PATTERN, is_path
from rayprh.config.names import normalize_name
from rayprh.config.planner import BASELINES
from rayprh.data.catalog import CatalogEntry, ImportResult
from rayprh.data.episodes import Dataset
from rayprh.data.formats.base import translate_read_errors
from rayprh.data.training_run import RESNET, DinoWmRun
from rayprh.data.unpickling import ForbiddenGlobalError, load_checkpoint
from rayprh.encoders.encoder import check_encoder, load_encoder
from rayprh.errors import InputError
from rayprh.models import Architecture, WorldModel
from rayprh.models.checkpoint import serialize_model
from rayprh.store import Store, compute_cache_key
from rayprh.store.artifact import compute_digest
from rayprh.store.partition_names import format_epoch_name


class NormalizationStatistics(NamedTuple):
    """The statistics of one simulator step, under the names that the model's normalizer uses."""

    action_mean: ArrayLike
    action_std: ArrayLike
    proprio_mean: ArrayLike
    proprio_std: ArrayLike


# PushT's are in DINO-WM's source; jepa-wms records the others for the published data.
PUBLISHED_STATISTICS = {
    "wall": NormalizationStatistics(
        (-0.005565, 0.013198), (0.752333, 0.746690), (31.8945, 31.8140), (17.6635, 17.2752)
    ),
    "pointmaze": NormalizationStatistics(
        (0.000078, 0.000600),
        (0.576913, 0.577588),
        (1.81306, 1.93771, -0.00393, -0.01978),
        (1.00550, 0.96301, 1.68028, 1.93193),
    ),
    "pusht": NormalizationStatistics(
        (-0.0087, 0.0068),
        (0.2019, 0.2002),
        (236.6155, 264.5674, -2.93032, 2.54308),
        (101.1202, 87.0112, 74.84556, 74.14009),
    ),
}


def read_weights(path: Path) -> tuple[int, dict[str, Tensor]]:
    """Return the epoch, and the weights as `WorldModel.from_dino_wm` takes them.

    Raises:
        InputError: `path` is not a valid DINO-WM checkpoint with a frozen encoder.
    """
    trained_encoder_message = "contains a trained encoder, and rayprh can reproduce only frozen ones"
    try:
        checkpoint, weights = load_checkpoint(path, ("predictor", "action_encoder", "proprio_encoder"))
    except ForbiddenGlobalError as error:
        if error.name.startswith(("models.dino.", "models.encoder.")):
            raise InputError(f"{path} {trained_encoder_message} (it references {error.name})") from None
        raise
    if checkpoint.get("encoder") is not None:
        raise InputError(f"{path} {trained_encoder_message}")
    if type(checkpoint.get("epoch")) is not int or checkpoint["epoch"] < 0:
        raise InputError(f"{path} is not a DINO-WM checkpoint: it contains no epoch")
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise InputError(f"{path}: {name} contains NaN or infinity")
    return checkpoint["epoch"], weights


def _require_matching_encoder(path: Path, architecture: Architecture, encoder: str) -> None:
    if builtin := BUILTIN_ENCODERS.get("resnet18" if encoder == RESNET else encoder):
        token_count = 1 if builtin.output == "pooled" else FeatureSpec().grid_size ** 2
        feature_dim = builtin.width
    else:
        token_count, feature_dim = check_encoder(load_encoder(encoder, "cpu"))
    if (architecture.tokens, architecture.visual_dim) != (token_count, feature_dim):
        raise InputError(
            f"with a history of {architecture.history}, {path} predicts "
            f"{architecture.tokens} tokens of dimension {architecture.visual_dim}, "
            f"but {encoder} gives {token_count} of dimension {feature_dim}; check --history and --encoder"
        )


def _set_normalization(
    model: WorldModel, statistics: NormalizationStatistics, frameskip: int, origin: str
) -> None:
    architecture = model.architecture
    action_dim, proprio_dim = np.size(statistics.action_mean), np.size(statistics.proprio_mean)
    if (frameskip * action_dim, proprio_dim) != (architecture.action_dim, architecture.proprio_dim):
        raise InputError(
            f"the checkpoint takes actions of dimension {architecture.action_dim} "
            f"and proprio of width {architecture.proprio_dim}, "
            f"but {origin} give {action_dim} x a frameskip of {frameskip}, and {proprio_dim}"
        )
    repeats = {name: frameskip if name.startswith("action") else 1 for name in statistics._fields}
    model.normaliser.set(
        **{name: np.tile(value, repeats[name]) for name, value in statistics._asdict().items()}
    )


def _read_dataset_record(store: Store, data: str, action_scale: float | None) -> dict[str, Any]:
    if (record := store.read_record("dataset", data)) is None:
        names = ", ".join(store.list_names("dataset")) or "none"
        raise InputError(f"--data: {store} has no dataset {data!r}; it has {names}")
    if action_scale not in (None, record["action_scale"]):
        raise InputError(
            f"{data} was imported with --action-scale {record['action_scale']:g}, "
            "and a checkpoint takes its data's scale"
        )
    return record


def _compute_statistics(
    store: Store, dataset: dict[str, Any], env: str | None, action_scale: float, is_normalized: bool
) -> NormalizationStatistics:
    """Return statistics in the simulator's units. They scale with the actions, so model inputs do not."""
    if dataset:  # Its actions are already scaled.
        stored = Dataset(store.get_artifact("dataset", dataset["key"]), dataset["lengths"])
        mean, std, proprio_mean, proprio_std = (
            *stored.compute_statistics("action"),
            *stored.compute_statistics("proprio"),
        )
    else:
        mean, std, proprio_mean, proprio_std = map(np.array, PUBLISHED_STATISTICS[str(env)])
        mean, std = mean * action_scale, std * action_scale
    if is_normalized:
        return NormalizationStatistics(mean, std, proprio_mean, proprio_std)
    # DINO-WM's normalize_action applies to proprio too.
    return NormalizationStatistics(
        0 * mean, np.full_like(std, action_scale), 0 * proprio_mean, np.ones_like(proprio_std)
    )


def _list_warnings(dataset: dict[str, Any], env: str | None, has_explicit_scale: bool) -> list[str]:
    if reason := dataset.get("unfit_simulators", {}).get(env):
        return [f"WARNING: do not plan in {env} with this checkpoint's dataset: {reason}."]
    if env == "wall" and dataset.get("world") != env and not has_explicit_scale:
        return [
            "WARNING: this assumes that its training data moves by 2 x action, as the simulator does. "
            "If the data moves by 1 x, every plan overshoots. Import the data with --world wall, which "
            "measures this, and pass --data; or state it with --action-scale 0.5 (1 x) or 1 (2 x)."
        ]
    if env == "pointmaze" and not dataset:
        return ["WARNING: the simulator's frames differ from the published ones; expect low success."]
    return []


def _make_path_absolute(encoder: str) -> str:
    """Return `encoder` with an absolute path, because a sweep resolves paths relative to its directory."""
    encoder = normalize_name(encoder)
    return (
        str(Path(encoder).expanduser().resolve())
        if PLUGIN_PATTERN.fullmatch(encoder) or is_path(encoder)
        else encoder
    )


def import_checkpoint(
    store: Store,
    source: Path,
    *,
    name: str | None = None,
    env: str | None = None,
    data: str | None = None,
    history: int | None = None,
    frameskip: int | None = None,
    encoder: str | None = None,
    action_scale: float | None = None,
    replace: bool = False,
) -> ImportResult:
    """Copy the checkpoint file or run directory `source` into `store`.

    The keyword arguments are the options of `rayprh import`, and take precedence over hydra.yaml.

    Raises:
        InputError: The checkpoint is invalid or cannot be reproduced, or a required option is missing.
    """
    run = DinoWmRun(source)
    entry = CatalogEntry(store, "checkpoint", run.name if name is None else name, replace)
    if entry.name in (*BASELINES, "best"):
        raise InputError(f"sweeps reserve the name {entry.name!r}; choose another with --name")
    epoch, weights = read_weights(run.weights_path)

    data = data and normalize_name(data)
    dataset = _read_dataset_record(store, data, action_scale) if data else {}
    env = env or dataset.get("world") or run.env
    history, frameskip = history or run.get_count("num_hist"), frameskip or run.get_count("frameskip")
    encoder = _make_path_absolute(encoder) if encoder else run.encoder
    required_options = {
        "--history": history,
        "--frameskip": frameskip,
        "--encoder": encoder,
        f"--data or --world ({', '.join(PUBLISHED_STATISTICS)}) for its statistics": data
        or env in PUBLISHED_STATISTICS,
    }
    if missing := [option for option, value in required_options.items() if not value]:
        reason = (
            f"{run.config_path} lacks required settings"
            if run.config_path
            else f"{run.weights_path} has no hydra.yaml in its directory"
        )
        raise InputError(f"{reason}; pass {', '.join(missing)}")
    assert history and frameskip and encoder

    with translate_read_errors(run.weights_path):
        model = WorldModel.from_dino_wm(weights, history)
    architecture, scale = model.architecture, dataset.get("action_scale", action_scale or 1.0)
    _require_matching_encoder(run.weights_path, architecture, encoder)
    is_normalized = bool(run.get_setting("normalize_action", True))
    origin = f"the statistics of the dataset {data}" if data else f"the published statistics of {env}"
    _set_normalization(
        model, _compute_statistics(store, dataset, env, scale, is_normalized), frameskip, origin
    )

    files = serialize_model(model)
    record: dict[str, Any] = {"epoch": epoch, "encoder": encoder, "frameskip": frameskip}
    record |= {
        "key": compute_cache_key(
            [record, {file: compute_digest(content) for file, content in files.items()}]
        ),
        "architecture": architecture.model_dump(mode="json"),
        "action_scale": scale,
        "data": data,
        "simulator": None if env in dataset.get("unfit_simulators", ()) else env,
    }
    entry.publish(record, [(format_epoch_name(epoch), files, {})])
    messages = [
        f"Imported the checkpoint {entry.name} into {store}.",
        f"Epoch {epoch} of {run.weights_path}: {sum(map(Tensor.numel, weights.values())):,} parameters in "
        f"{architecture.model.depth} blocks, on {encoder}, with history {history} and frameskip {frameskip}.",
        (
            f"Actions and proprio are normalized by {origin}"
            if is_normalized
            else "Actions and proprio are not normalized"
        )
        + f", at an action scale of {scale:g}.",
    ]
    return ImportResult(entry.name, record, messages + _list_warnings(dataset, env, action_scale is not None))
