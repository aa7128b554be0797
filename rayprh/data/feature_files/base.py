"""The contents of a feature file, and the names that denote sample labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayprh.errors import InputError

LABEL_PATTERNS = {
    "id": re.compile(r"(sample[ _-]?)?id", re.IGNORECASE),
    "episode": re.compile(r"episode([ _-]?(id|idx|index))?", re.IGNORECASE),
}
_MAX_LISTED_NAMES = 12


@dataclass(frozen=True, eq=False)
class FeatureMatrix:
    """The features of N samples.

    Attributes:
        values: (N, D), or (N, L, D) with a layer axis.
        ids: (N,) unique sample identifiers.
        episodes: (N,) episode labels.
        row_numbers: (N,) a table's row index column.
        columns: The columns or the array that `values` was read from.
        ignored_columns: The other columns or arrays, apart from the labels.
    """

    values: np.ndarray
    ids: np.ndarray | None = None
    episodes: np.ndarray | None = None
    row_numbers: np.ndarray | None = None
    columns: Sequence[str] = ()
    ignored_columns: Sequence[str] = ()


def find_label_names(names: Sequence[str]) -> dict[str, str]:
    """Map "id" and "episode" to their spelling in `names`. The exact spelling takes precedence."""
    return {
        label: label if label in matches else matches[0]
        for label, pattern in LABEL_PATTERNS.items()
        if (matches := list(filter(pattern.fullmatch, names)))
    }


def format_names(names: Sequence[str]) -> str:
    """Join `names` with commas, abbreviating a long list to its first and last three and its length."""
    if len(names) <= _MAX_LISTED_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[:3])}, ..., {', '.join(names[-3:])} ({len(names)} in total)"


def select_name(candidates: Sequence[str], name: str | None) -> str:
    """Return `name`, or the only one of `candidates`. Raise `InputError` if it is missing or ambiguous."""
    if not candidates:
        raise InputError("contains no features")
    if name is None and len(candidates) > 1:
        raise InputError(f"contains several features; select one with FILE:NAME from {', '.join(candidates)}")
    if name is not None and name not in candidates:
        raise InputError(f"has no features named {name!r}, only {', '.join(candidates)}")
    return name or candidates[0]
