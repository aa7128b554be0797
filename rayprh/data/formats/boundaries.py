"""Compute episode lengths from an array of ends, lengths, episode indices, starts or terminal flags.

Shapes: N episodes, T rows of actions (per episode, if the arrays are padded).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rayprh.data.formats.array_keys import ROLE_NAMES, ArrayKeys
from rayprh.data.formats.base import RowRange, convert_to_integers
from rayprh.errors import InputError

BOUNDARY_ROLES = ("ends", "lengths", "episode", "starts", "terminals")  # In order of precedence.


def _read_array(array: Any, origin: str) -> np.ndarray:
    return np.concatenate(list(RowRange(origin, array, array.shape[0]).read_blocks()) or [np.empty(0)])


def _read_flags(arrays: Mapping[str, Any], shape: tuple[int, ...], origin: str) -> np.ndarray:
    """Return the logical OR of `arrays`, as booleans of `shape`."""
    flags = np.zeros(shape, bool)
    for path, array in arrays.items():
        values = _read_array(array, f"{origin}: {path}")
        if values.size != flags.size or not np.isin(values, (0, 1)).all():
            raise InputError(
                f"{origin}: {path} must hold one 0 or 1 for each of the {flags.size} rows of actions; "
                "if it does not mark episode ends, pass --key terminals="
            )
        flags |= values.reshape(shape) != 0
    return flags


def _convert_flags_to_ends(flags: np.ndarray) -> np.ndarray:
    """Return the row after each episode, from the terminal flags (T,). The last row is terminal."""
    ends = np.flatnonzero(flags) + 1
    if not len(ends) or flags[ends[0] :].all():  # One episode, whose flag may remain set after success.
        return np.array([len(flags)])
    return np.union1d(ends, [len(flags)])


def _compute_flat_lengths(role: str, arrays: Mapping[str, Any], row_count: int, origin: str) -> np.ndarray:
    path, array = next(iter(arrays.items()))
    has_flag_type = array.dtype == bool or path.lower().rpartition("/")[2] in ROLE_NAMES["terminals"]
    if role == "terminals" or (role != "starts" and has_flag_type):
        return np.diff(_convert_flags_to_ends(_read_flags(arrays, (row_count,), origin)), prepend=0)
    values = _read_array(array, origin := f"{origin}: {path}")
    values = convert_to_integers(values.astype(np.int8) if values.dtype == bool else values, origin)
    if role == "episode":
        values = np.append(np.flatnonzero(np.diff(values)) + 1, len(values))
    elif role == "starts" and len(values) >= row_count and np.isin(values, (0, 1)).all():
        values = np.append(np.flatnonzero(values[1:]) + 1, row_count)
    elif role == "starts":
        return np.diff(values, append=row_count)
    return values if role == "lengths" else np.diff(values, prepend=0)


def _compute_padded_lengths(
    role: str, arrays: Mapping[str, Any], shape: tuple[int, ...], origin: str
) -> np.ndarray:
    if role == "terminals":
        flags = _read_flags(arrays, shape, origin)
        return np.where(flags.any(axis=1), flags.argmax(axis=1) + 1, shape[1])
    path, array = next(iter(arrays.items()))
    lengths = convert_to_integers(_read_array(array, f"{origin}: {path}"), f"{origin}: {path}")
    if len(lengths) != shape[0]:
        raise InputError(f"{origin}: {path} has {len(lengths)} entries for {shape[0]} episodes")
    return lengths


def _validate_lengths(lengths: np.ndarray, shape: tuple[int, ...], origin: str) -> None:
    is_padded, row_count = len(shape) == 2, shape[-1]
    ends = lengths if is_padded else np.cumsum(lengths)
    for index in np.flatnonzero((lengths < 1) | (ends > row_count))[:1]:
        raise InputError(
            f"{origin} gives episode {index} {lengths[index]} steps, "
            f"ending at row {ends[index]} of {row_count} rows of actions"
        )
    if not is_padded and ends[-1] != row_count:
        raise InputError(
            f"{origin} ends the last episode, {len(lengths) - 1}, "
            f"at row {ends[-1]} of {row_count} rows of actions"
        )


def compute_episode_lengths(
    arrays: Mapping[str, Any], keys: ArrayKeys, shape: tuple[int, ...], origin: str, is_episode: bool
) -> tuple[np.ndarray, list[str]]:
    """Return the number of actions in each episode (N,), and the paths of the arrays that determine it.

    Args:
        arrays: All arrays of one file or group, by path.
        keys: The user's selections, which take precedence over default names.
        shape: The leading axes of the actions: (N, T) if padded, else (T,).
        origin: The file or group, for messages.
        is_episode: Whether the format stores one episode per group. Flags then apply only if selected,
            because they may mark success instead.

    Raises:
        InputError: The boundaries are malformed or do not cover the actions.
    """
    is_padded = len(shape) == 2
    selected_roles = [role for role in BOUNDARY_ROLES if keys.selected.get(role)]
    supported_roles = ("lengths", "terminals") if is_padded else BOUNDARY_ROLES
    if len(selected_roles) > 1 or set(selected_roles) - set(supported_roles):
        raise InputError(f"{origin}: --key can select the boundaries by one of {', '.join(supported_roles)}")
    default_roles = [role for role in supported_roles if not is_episode or role not in BOUNDARY_ROLES[3:]]
    for role in selected_roles or default_roles:
        paths = keys.find_paths(role, list(arrays), origin)
        if boundaries := {path: arrays[path] for path in paths if arrays[path].shape}:
            if is_padded:
                lengths = _compute_padded_lengths(role, boundaries, shape, origin)
            else:
                lengths = _compute_flat_lengths(role, boundaries, shape[0], origin)
            _validate_lengths(lengths, shape, f"{origin}: {', '.join(boundaries)}")
            return lengths, list(boundaries)
    return np.full(shape[0] if is_padded else 1, shape[-1]), []
