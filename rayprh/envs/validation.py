"""Validation of arrays that come from user code."""

import numpy as np
from numpy.typing import ArrayLike

from rayprh.errors import InputError


def validate_array(values: ArrayLike, shape: tuple[int | str, ...], name: str) -> np.ndarray:
    """Return a float64 copy of `values`. A string in `shape` matches any length.

    Raises:
        InputError: `values` is not numeric, not finite, or not of `shape`. The message contains `name`.
    """
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a numeric array: {error}") from error
    if array.ndim != len(shape) or any(
        isinstance(expected, int) and expected != actual
        for expected, actual in zip(shape, array.shape, strict=True)
    ):
        expected_shape = str(shape).replace("'", "")
        raise InputError(f"{name} must have shape {expected_shape}, not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, but contains NaN or infinity")
    return array


def validate_image(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as an array. Raise `InputError` naming `name` unless it is uint8 (H, W, 3)."""
    try:
        image = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be uint8 of shape (H, W, 3): {error}") from error
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"{name} must be uint8 of shape (H, W, 3), not {image.dtype} {image.shape}")
    return image
