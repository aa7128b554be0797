"""A DINO-WM training run: its checkpoint file and the settings in its hydra.yaml."""

import re
from pathlib import Path
from typing import Any

from rayprh.config.loading import MAX_FILE_BYTES, parse_yaml
from rayprh.errors import InputError

RESNET = "timm:resnet18.tv_in1k"  # torchvision's weights.
_CONFIG_FILE = "hydra.yaml"
_ENV_NAMES = {"wall": "wall", "point_maze": "pointmaze", "pusht": "pusht"}
# The only value of each setting that rayprh's predictor and preprocessing reproduce.
_REQUIRED_SETTINGS = {
    "concat_dim": 1,
    "num_action_repeat": 1,
    "num_proprio_repeat": 1,
    "num_pred": 1,
    "img_size": 224,
    "model.train_encoder": False,
    "encoder.feature_key": "x_norm_patchtokens",
    "encoder.pretrained": True,
    "encoder.unit_norm": False,
    "predictor.dim_head": 64,
}


def is_checkpoint(source: Path) -> bool:
    """Return whether `source` is a checkpoint file or a run's directory, rather than a dataset."""
    if source.is_dir():
        return (source / _CONFIG_FILE).exists() or (source / "checkpoints").is_dir()
    return source.suffix.lower() in (".pth", ".pt")


def _find_latest_checkpoint(directory: Path) -> Path:
    paths = {path.stem.removeprefix("model_"): path for path in directory.glob("checkpoints/model_*.pth")}
    epochs = sorted(filter(str.isdecimal, paths), key=int)
    if "latest" not in paths and not epochs:
        raise InputError(f"{directory} has no checkpoints/model_latest.pth or checkpoints/model_EPOCH.pth")
    return paths.get("latest") or paths[epochs[-1]]


class DinoWmRun:
    """The run that `source`, a checkpoint file or a run's directory, belongs to.

    Attributes:
        weights_path: The checkpoint file.
        config_path: The hydra.yaml file, or None.
        name: The default name of the import.

    Raises:
        InputError: There is no checkpoint, or rayprh cannot reproduce one of the settings.
    """

    def __init__(self, source: Path) -> None:
        self.weights_path = _find_latest_checkpoint(source) if source.is_dir() else source
        parent = self.weights_path.parent.resolve()
        directories = [parent, parent.parent] if parent.name == "checkpoints" else [parent]
        self.config_path = next(
            (directory / _CONFIG_FILE for directory in directories if (directory / _CONFIG_FILE).is_file()),
            None,
        )
        self.name = directories[-1].name if self.config_path or len(directories) > 1 else source.stem
        self._settings = self._read_settings(self.config_path) if self.config_path else {}
        required = _REQUIRED_SETTINGS | {
            "proprio_emb_dim": self.get_setting("action_emb_dim", self.get_setting("proprio_emb_dim"))
        }
        for key, value in required.items():
            if (actual := self.get_setting(key, value)) != value:
                raise InputError(
                    f"{self.config_path} has {key}: {actual}; rayprh can reproduce only {key}: {value}"
                )

    @staticmethod
    def _read_settings(path: Path) -> dict[str, Any]:
        settings = parse_yaml(path.read_bytes(), path) if path.stat().st_size <= MAX_FILE_BYTES else None
        if not isinstance(settings, dict):
            raise InputError(f"{path} must hold `key: value` settings, in at most 1 MiB")
        return settings

    def get_setting(self, key: str, default: Any = None) -> Any:
        """Return the value of the dotted `key`, or `default` if it is absent or null."""
        value: Any = self._settings
        for component in key.split("."):
            value = value.get(component) if isinstance(value, dict) else None
        return default if value is None else value

    def get_count(self, key: str) -> int | None:
        """Return the positive integer at `key`, or None. Raises `InputError` for any other value."""
        value = self.get_setting(key)
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"{self.config_path} has {key}: {value}, which must be a positive integer")
        return value

    @property
    def env(self) -> str | None:
        """The built-in environment on which the run trained, if any."""
        return _ENV_NAMES.get(str(self.get_setting("env.name")))

    @property
    def encoder(self) -> str | None:
        """The encoder's name in a sweep. Raises `InputError` if rayprh has no equivalent."""
        name = self.get_setting("encoder.name", self.get_setting("encoder._target_"))
        if name is None:
            return None
        if size := re.fullmatch("dinov2_vit([sblg])14", str(name)):
            return f"dinov2-{size[1]}"
        if str(name).endswith("resnet.resnet18"):
            return RESNET
        raise InputError(
            f"{self.config_path} has the encoder {name}, which rayprh does not support; "
            "name an equivalent with --encoder"
        )
