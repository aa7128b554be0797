"""Selection of the feature columns of a table with one scalar per cell."""

import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase

import numpy as np

from rayprh.data.feature_files.base import FeatureMatrix, find_label_names, format_names
from rayprh.errors import InputError

_ROW_INDEX_PATTERN = re.compile(
    r"#|unnamed: ?\d+(\.\d+)?|_*index(_level_\d+__)?|level_\d+|idx|no\.?"
    r"|row([ _-]?(id|index|n[or]|num|number))?",
    re.IGNORECASE,
)
_METADATA_PATTERN = re.compile(
    r"(.*[ _.-])?(id|idx|index)|(time[ _-]?)?step|frame|time(stamp)?|label|class|target|split|episode",
    re.IGNORECASE,
)
_MIN_ROW_NUMBER_COUNT = 5  # Fewer values can be consecutive by chance.


def _is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "fiu"


def _is_row_number(values: np.ndarray) -> bool:
    """Return whether `values` are consecutive integers in any order."""
    if not _is_numeric(values) or len(values) < _MIN_ROW_NUMBER_COUNT or np.ptp(values) != len(values) - 1:
        return False
    return bool((np.diff(np.sort(values)) == 1).all())


def _get_stem(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _reject_ambiguous_integers(columns: Mapping[str, np.ndarray], has_names: bool) -> None:
    """Reject an integer column among float columns, unless it is zero or is named like one of them."""
    float_names = [name for name, values in columns.items() if values.dtype.kind == "f"]
    stems = set(map(_get_stem, float_names)) if has_names else set()
    for name, values in columns.items():
        if float_names and values.dtype.kind != "f" and values.any() and _get_stem(name) not in stems:
            raise InputError(
                f"column {name!r} contains integers among float columns, so it may not be a feature; "
                f"exclude it with 'FILE:*,!{name}', or include every numeric column with 'FILE:*'"
            )


def _match_columns(names: list[str], automatic_names: list[str], selector: str) -> list[str]:
    """Apply `selector`: comma-separated names or glob patterns, each optionally negated by `!`.

    A name can select any of `names`. A pattern selects only among `automatic_names`.
    """
    if selector in names:
        return [selector]
    selected: dict[str, None] = {}
    for item in map(str.strip, selector.split(",")):
        pattern = item.removeprefix("!")
        matches = [pattern] if pattern in names else [n for n in automatic_names if fnmatchcase(n, pattern)]
        if not matches:
            raise InputError(f"has no numeric column that matches {pattern!r}, only {format_names(names)}")
        if item.startswith("!"):
            selected = {name: None for name in selected if name not in matches}
        else:
            selected |= dict.fromkeys(matches)
    return list(selected)


def select_columns(
    columns: Mapping[str, np.ndarray],
    selector: str | None,
    describe_missing: Callable[[str], str | None],
    index_names: Collection[str] = (),
    has_names: bool = True,
) -> FeatureMatrix:
    """Stack the feature columns of a table. Labels, row indices, metadata and text are not features.

    Args:
        columns: The (N,) values by name. A missing or invalid number is NaN.
        selector: The NAME of FILE:NAME, or None to select automatically.
        describe_missing: Returns the error message for a feature column that contains NaN.
        index_names: Columns that the file declares as its row index.
        has_names: False if the names were generated, because the file has no header.

    Raises:
        InputError: No column is selected, a selected value is missing, or an integer column is ambiguous.
    """
    labels = find_label_names(list(columns))
    other_names = [name for name in columns if name not in labels.values()]
    row_index_names = [
        name
        for name in other_names
        if name in index_names or _ROW_INDEX_PATTERN.fullmatch(name) or _is_row_number(columns[name])
    ]
    numeric_names = [name for name in other_names if _is_numeric(columns[name])]
    selected = [
        name
        for name in numeric_names
        if name not in row_index_names and not _METADATA_PATTERN.fullmatch(name)
    ]
    if selector is None:
        _reject_ambiguous_integers({name: columns[name] for name in selected}, has_names)
    else:
        selected = _match_columns(numeric_names, selected, selector)
    if not selected:
        raise InputError(f"contains no features among its columns: {format_names(list(columns))}")
    for name in selected:
        if np.isnan(columns[name]).any():
            raise InputError(describe_missing(name))
    selected_names = set(selected)
    return FeatureMatrix(
        np.column_stack([columns[name] for name in selected]),
        ids=columns[labels["id"]] if "id" in labels else None,
        episodes=columns[labels["episode"]] if "episode" in labels else None,
        row_numbers=next((columns[name] for name in row_index_names if name not in selected_names), None),
        columns=selected,
        ignored_columns=[name for name in other_names if name not in selected_names],
    )
