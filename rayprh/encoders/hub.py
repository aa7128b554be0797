"""Locate an encoder's weights and pin their revision, without loading them."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayprh.config import EncoderSpec, FeatureSpec
from rayprh.config.builtin_encoders import is_path, parse_encoder
from rayprh.config.names import normalize_name
from rayprh.errors import InputError, RayprhError
from rayprh.plugins import resolve_plugin
from rayprh.plugins.dependencies import compute_file_digest

UNRESOLVED = "unresolved"
_CONFIG_FILES = {"hf": "config.json", "timm": "config.json", "open_clip": "open_clip_config.json"}
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
# A new upstream commit must not change the cache keys of the built-in encoders.
_PINNED_COMMITS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "facebook/dinov2-giant": "611a9d42f2335e0f921f1e313ad3c1b7178d206d",
    "facebook/vit-mae-base": "25b184bea5538bf5c4c852c79d221195fdd2778d",
    "timm/ViT-B-16-SigLIP": "41f575766f40e752fdd1383e9565b7f02388c1c4",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}


class DownloadError(InputError):
    """A download failed. A worker retries it, because the driver has already found the weights."""


@contextlib.contextmanager
def _open_hub(repository: str) -> Iterator[Any]:
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    huggingface_hub.utils.logging.set_verbosity_error()
    try:
        yield huggingface_hub
    except Exception as error:
        message = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise DownloadError(f"cannot download the weights of {repository}: {message[:200]}") from error


def list_weight_files(directory: Path) -> list[Path]:
    """Return the sorted safetensors files of `directory`, or else its .bin files."""
    return sorted(directory.glob("*.safetensors")) or sorted(directory.glob("*.bin"))


def has_processor(directory: Path) -> bool:
    """Return whether `directory` contains the settings of a transformers image or video processor."""
    return any((directory / name).is_file() for name in _PROCESSOR_FILES)


def _is_download_complete(directory: Path, spec: EncoderSpec) -> bool:
    if spec.family == "hf" and not spec.features.normalization and not has_processor(directory):
        return False
    required_names = {_CONFIG_FILES[spec.family]}
    for index in directory.glob("*.safetensors.index.json"):
        required_names |= set(json.loads(index.read_bytes())["weight_map"].values())
    return bool(list_weight_files(directory)) and all((directory / name).is_file() for name in required_names)


def _hash_directory(directory: Path) -> str:
    paths = (*sorted(directory.glob("*config.json")), *list_weight_files(directory))
    return hashlib.sha256(b"".join(bytes.fromhex(compute_file_digest(path)) for path in paths)).hexdigest()


def _pin_directory(directory: Path, family: str) -> dict[str, Any]:
    if not list_weight_files(directory):
        raise InputError(f"{directory} is not a directory with .safetensors or .bin weights")
    if family not in _CONFIG_FILES:
        config_path = directory / "config.json"
        is_hf = config_path.is_file() and "model_type" in json.loads(config_path.read_bytes())
        is_open_clip = (directory / _CONFIG_FILES["open_clip"]).is_file()
        family = "open_clip" if is_open_clip else "hf" if is_hf else "timm"
    if not (directory / _CONFIG_FILES[family]).is_file():
        raise InputError(f"{directory} has no {_CONFIG_FILES[family]}")
    return {"family": family, "source": "", "revision": _hash_directory(directory), "path": str(directory)}


def _resolve_repository(family: str, name: str) -> str:
    """Map timm's and OpenCLIP's native model names to hub repositories."""
    name = name.removeprefix("hf-hub:")
    if family == "timm" and "/" not in name:
        if "." in name:
            return f"timm/{name}"
        import timm

        config = timm.get_pretrained_cfg(name)
        if config is None or not config.hf_hub_id:
            raise InputError(f"timm has no pretrained model {name!r}")
        return config.hf_hub_id
    if family == "open_clip" and ":" in name:
        import open_clip

        if not (hub_id := open_clip.get_pretrained_cfg(*name.split(":", 1)).get("hf_hub")):
            raise InputError(f"OpenCLIP has no pretrained model {name!r}")
        return str(hub_id).rstrip("/")
    return name


def _resolve_commit(repository: str, config_file: str, revision: str | None) -> str:
    with _open_hub(repository) as hub:
        # A cached commit takes precedence, so that keys are stable and a rerun requires no network.
        path = hub.try_to_load_from_cache(repository, config_file, revision=revision)
        if not isinstance(path, str):
            path = hub.hf_hub_download(repository, config_file, revision=revision)
        return Path(path).parent.name


def _pin_repository(family: str, name: str, must_resolve: bool) -> dict[str, Any]:
    name, _, revision = name.partition("@")
    repository = _resolve_repository(family, name)
    pinned_commit = None if revision else _PINNED_COMMITS.get(repository)
    try:
        commit = pinned_commit or _resolve_commit(repository, _CONFIG_FILES[family], revision or None)
    except DownloadError:
        if must_resolve:
            raise
        commit = UNRESOLVED
    return {"family": family, "source": repository, "revision": commit}


def _is_processor_missing(spec: EncoderSpec) -> bool:
    if spec.family != "hf" or spec.source in _PINNED_COMMITS:
        return False
    if spec.path:
        return not has_processor(Path(spec.path))
    if spec.revision == UNRESOLVED:
        return True
    with _open_hub(spec.source) as hub:
        for name in _PROCESSOR_FILES:
            # The cache also records a missing file, so only the first call requires the network.
            path = hub.try_to_load_from_cache(spec.source, name, revision=spec.revision)
            if path is None:
                with contextlib.suppress(hub.errors.RemoteEntryNotFoundError):
                    path = hub.hf_hub_download(spec.source, name, revision=spec.revision)
            if isinstance(path, str):
                return False
    return True


def resolve_encoder(
    name: str, features: FeatureSpec | None = None, directory: Path = Path(), must_resolve: bool = True
) -> EncoderSpec:
    """Pin an encoder's name in a sweep to exact weights.

    Args:
        name: A built-in name, hf:ID, timm:ID, open_clip:ID, a directory or FILE.py:CLASS.
        features: The token grid; by default 14 x 14.
        directory: The base of relative paths.
        must_resolve: If false, an unreachable repository gets the revision `UNRESOLVED`.

    Raises:
        InputError: The name is invalid, or the weights cannot be found.
    """
    try:
        parsed = parse_encoder(normalize_name(name))
    except ValueError as error:
        raise InputError(str(error)) from None
    fields: dict[str, Any]
    if parsed.family == "file":
        plugin = resolve_plugin(parsed.source, directory)
        fields = {"family": "file", "source": plugin.name, "revision": plugin.digest, "plugin": plugin}
    elif is_path(parsed.source):
        fields = _pin_directory((directory / Path(parsed.source).expanduser()).resolve(), parsed.family)
    else:
        fields = _pin_repository(parsed.family, parsed.source, must_resolve)
    options = {"output": parsed.output, "random_weights": parsed.random_weights}
    spec = EncoderSpec.model_validate(fields | options | {"features": features or FeatureSpec()})
    if spec.features.normalization and not _is_processor_missing(spec):
        # The published statistics apply, so the setting must not change this encoder's cache key.
        return spec.model_copy(update={"features": spec.features.model_copy(update={"normalization": None})})
    return spec


def verify_local_weights(spec: EncoderSpec) -> None:
    """Raise `RayprhError` if the weights directory of `spec`, if any, is missing or has changed."""
    if not spec.path:
        return
    if not list_weight_files(Path(spec.path)):
        raise InputError(f"the encoder's directory {spec.path} is missing on this node; copy it to each node")
    if _hash_directory(Path(spec.path)) != spec.revision:
        raise RayprhError(f"the weights in {spec.path} changed after the run started; run again")


def fetch_weights(spec: EncoderSpec) -> Path:
    """Return the weights directory, after downloading the weights if this node has not cached them.

    Raises:
        DownloadError: The download failed.
        RayprhError: As `verify_local_weights`.
    """
    if spec.path:
        verify_local_weights(spec)
        return Path(spec.path)
    with _open_hub(spec.source) as hub:
        path = hub.try_to_load_from_cache(spec.source, _CONFIG_FILES[spec.family], revision=spec.revision)
        if isinstance(path, str) and _is_download_complete(Path(path).parent, spec):
            return Path(path).parent
        for pattern in ("*.safetensors", "*pytorch_model*.bin"):
            patterns = ["*config.json", "*.index.json", pattern]
            directory = Path(
                hub.snapshot_download(spec.source, revision=spec.revision, allow_patterns=patterns)
            )
            if list_weight_files(directory):
                return directory
        raise FileNotFoundError("the repository contains no weight files")
