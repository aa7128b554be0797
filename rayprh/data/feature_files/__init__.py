"""Reading users' feature files for `rayprh align`: arrays, tensor dictionaries and tables."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from safetensors import SafetensorError

from rayprh.data.feature_files.arrays import read_npy, read_npz, read_safetensors, read_torch
from rayprh.data.feature_files.base import FeatureMatrix
from rayprh.data.feature_files.parquet import read_parquet
from rayprh.data.feature_files.text import read_delimited
from rayprh.errors import InputError
from rayprh.metrics.features import validate_features

__all__ = ["FeatureMatrix", "read_features"]

_READERS: dict[str, Callable[[Path, str | None], FeatureMatrix]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".safetensors": read_safetensors,
    ".pt": read_torch,
    ".pth": read_torch,
    ".parquet": read_parquet,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
}
_READ_ERRORS = (OSError, ValueError, EOFError, SafetensorError, pa.ArrowException, zipfile.BadZipFile)


def read_features(reference: str) -> FeatureMatrix:
    """Read `FILE`, or `FILE:NAME` to select an array or columns.

    Raises:
        InputError: The file is missing, unreadable or ambiguous, or its features are not finite.
    """
    path, name = _split_reference(reference)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path}: expected a file ending in {', '.join(_READERS)}")
    if not path.exists():
        raise InputError(f"{path}: no such file")
    try:
        features = reader(path, name)
        _validate_matrix(features)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _READ_ERRORS as error:
        raise InputError(f"{path}: cannot be read as {path.suffix.lower()}: {error}") from error
    return features


def _validate_matrix(features: FeatureMatrix) -> None:
    values = features.values
    if values.ndim not in (2, 3) or values.size == 0:
        raise InputError(
            f"expected (samples, features) or (samples, layers, features), got shape {values.shape}; "
            "reshape or pool the array"
        )
    validate_features(values.reshape(len(values), -1))
    for label, column in (("id", features.ids), ("episode", features.episodes)):
        if column is not None and column.shape != (len(values),):
            raise InputError(f"'{label}' has shape {column.shape}, but there are {len(values)} rows")
    if features.ids is not None:
        ids, counts = np.unique(features.ids, return_counts=True)
        if counts.max() > 1:
            raise InputError(f"id {ids[counts.argmax()]} occurs {counts.max()} times; ids must be unique")


def _split_reference(reference: str) -> tuple[Path, str | None]:
    # Splitting after the extension allows colons in directory names and in NAME.
    match = re.fullmatch(rf"(.+(?:{'|'.join(map(re.escape, _READERS))})):(.+)", reference, re.IGNORECASE)
    if match is None or Path(reference).exists():
        return Path(reference).expanduser(), None
    return Path(match[1]).expanduser(), match[2]
