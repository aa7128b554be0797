"""Readers of NPY, NPZ, safetensors and PyTorch files. None of them unpickles arbitrary objects."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from rayprh.data.feature_files.base import FeatureMatrix, find_label_names, select_name
from rayprh.errors import InputError
from rayprh.metrics.features import to_numpy

_PLATONIC_REP_KEY = "feats"


def _select_array(ranks: Mapping[str, int], load: Callable[[str], Any], name: str | None) -> FeatureMatrix:
    """Load the features and labels among named arrays. `ranks` maps each name to its number of axes."""
    labels = find_label_names(list(ranks))
    other_names = [key for key in ranks if key not in labels.values()]
    candidates = [key for key in other_names if ranks[key] >= 2] or other_names
    if name is None and _PLATONIC_REP_KEY in candidates:
        name = _PLATONIC_REP_KEY
    selected = select_name(candidates, name)
    ids, episodes = (to_numpy(load(labels[key])) if key in labels else None for key in ("id", "episode"))
    ignored = [key for key in other_names if key != selected]
    return FeatureMatrix(to_numpy(load(selected)), ids, episodes, columns=[selected], ignored_columns=ignored)


def _reject_name(name: str | None) -> None:
    if name is not None:
        raise InputError(f"contains one unnamed array, so {name!r} cannot be selected")


def read_npy(path: Path, name: str | None) -> FeatureMatrix:
    """Read the array of `numpy.save`."""
    _reject_name(name)
    # Memory mapping rejects pickled objects, and a header whose shape exceeds the file size.
    return FeatureMatrix(np.array(np.lib.format.open_memmap(path, mode="r")))


def read_npz(path: Path, name: str | None) -> FeatureMatrix:
    """Read one array of `numpy.savez` or `numpy.savez_compressed`."""
    with zipfile.ZipFile(path) as archive:

        def read_rank(member: str) -> int:
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    return len(np.lib.format.read_array_header_1_0(file)[0])
                return len(np.lib.format.read_array_header_2_0(file)[0])

        def load(key: str) -> np.ndarray:
            with archive.open(f"{key}.npy") as file:
                return np.lib.format.read_array(file, allow_pickle=False)

        try:
            members = [member for member in archive.namelist() if member.endswith(".npy")]
            return _select_array({m.removesuffix(".npy"): read_rank(m) for m in members}, load, name)
        except zlib.error as error:
            raise ValueError(str(error)) from error


def read_safetensors(path: Path, name: str | None) -> FeatureMatrix:
    """Read one tensor of a safetensors file."""
    with safe_open(path, framework="pt") as file:  # The NumPy reader cannot load bfloat16.
        keys = file.keys()
        return _select_array(
            {key: len(file.get_slice(key).get_shape()) for key in keys}, file.get_tensor, name
        )


def read_torch(path: Path, name: str | None) -> FeatureMatrix:
    """Read a tensor, a list of per-layer tensors, or a dictionary of them, from `torch.save`."""
    import torch

    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            "cannot be read with torch.load(weights_only=True); save only tensors, in a dictionary or a list"
        ) from error
    except (RuntimeError, KeyError, IndexError) as error:
        raise ValueError(str(error).partition(". ")[0]) from error

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value
        if not isinstance(value, list | tuple) or not value:
            return None
        if all(isinstance(item, str) for item in value) or all(isinstance(item, int) for item in value):
            return np.array(value)
        if all(isinstance(item, torch.Tensor) and item.shape == value[0].shape for item in value):
            # Vectors are samples, and matrices are layers.
            return torch.stack(list(value), dim=1 if value[0].ndim == 2 else 0)
        return None

    if isinstance(contents, Mapping):
        arrays = {str(key): array for key, value in contents.items() if (array := convert(value)) is not None}
        return _select_array({key: array.ndim for key, array in arrays.items()}, arrays.__getitem__, name)
    _reject_name(name)
    if (array := convert(contents)) is None:
        raise InputError(
            f"contains a {type(contents).__name__}; expected a tensor, a list of "
            "tensors of one shape, or a dictionary"
        )
    return FeatureMatrix(to_numpy(array))
