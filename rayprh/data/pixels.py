"""Convert frames of any numeric dtype and channel order to uint8 RGB."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from rayprh.data.formats.base import FrameSource, SourceDataset
from rayprh.errors import InputError

MIN_FRAME_SIZE, MAX_FRAME_SIZE = 8, 2048
_UNIT_RANGE_LIMIT = 255.5 / 255  # The largest value that still rounds to 255.
# A maximum between 1 and this may mean dark frames in [0, 255], or out-of-range values in [0, 1].
_BYTE_RANGE_THRESHOLD = 16


def _move_channels_last(block: np.ndarray, origin: str) -> np.ndarray:
    for candidate in (block, np.moveaxis(block, 1, -1)) if block.ndim == 4 else ():
        if candidate.shape[3] in (1, 3) and all(
            MIN_FRAME_SIZE <= n <= MAX_FRAME_SIZE for n in candidate.shape[1:3]
        ):
            return candidate
    raise InputError(
        f"{origin} has frames of shape {block.shape[1:]}; expected 1 or 3 channels, first or last, "
        f"and {MIN_FRAME_SIZE} to {MAX_FRAME_SIZE} pixels per side"
    )


def _compute_maximum(block: np.ndarray, pixel_max: int, origin: str) -> float:
    """Return the largest value. Raises `InputError` for NaN or a value outside [0, `pixel_max`]."""
    low, high, tolerance = float(block.min()), float(block.max()), pixel_max * (_UNIT_RANGE_LIMIT - 1)
    if np.isnan(high):
        raise InputError(f"{origin} contains NaN")
    if low < -tolerance or high > pixel_max + tolerance:
        raise InputError(f"{origin} has pixels from {low:g} to {high:g}, outside 0 to {pixel_max}")
    return high


class FrameConverter:
    """Converts the frames of `dataset`, which must share one shape and one value range.

    Args:
        dataset: The source. Its float frames are scanned to infer the range.
        pixel_max: The value of white in float frames: 1, 255, or None to infer it.

    Attributes:
        frame_shape: (height, width), once a frame has been converted.

    Raises:
        InputError: `pixel_max` has another value.
    """

    def __init__(self, dataset: SourceDataset, pixel_max: int | None) -> None:
        if pixel_max not in (None, 1, 255):
            raise InputError(f"--pixel-max must be 1 or 255, and is {pixel_max}")
        self._dataset, self._explicit_max = dataset, pixel_max
        self.frame_shape: tuple[int, ...] = ()

    @cached_property
    def _inferred_max(self) -> int:
        maximum, origin = 0.0, ""
        for frames in filter(None, (episode.frames for episode in self._dataset.iterate_episodes())):
            for block in frames.read_blocks():
                if (
                    block.dtype.kind == "f"
                    and (high := _compute_maximum(block, 255, frames.origin)) > maximum
                ):
                    maximum, origin = high, frames.origin
                if maximum >= _BYTE_RANGE_THRESHOLD:
                    return 255
        if maximum > _UNIT_RANGE_LIMIT:
            raise InputError(
                f"{origin} has the maximum value, {maximum:g}, which is too high for a range of 0 to 1 "
                "and very low for 0 to 255; if the frames are that dark, pass --pixel-max 255"
            )
        return 1

    def _read_uint8_blocks(self, frames: FrameSource) -> Iterator[np.ndarray]:
        maximum, has_fractions = 0.0, False
        for block in frames.read_blocks():
            block = _move_channels_last(block, frames.origin)
            if block.dtype != np.uint8:
                pixel_max = 1 if block.dtype == bool else 255
                if block.dtype.kind == "f":
                    pixel_max = self._explicit_max or self._inferred_max
                maximum = max(maximum, _compute_maximum(block, pixel_max, frames.origin))
                has_fractions |= pixel_max == 255 and maximum <= _UNIT_RANGE_LIMIT and bool((block % 1).any())
                block = np.rint(block.astype(np.float32) * (255 / pixel_max)).clip(0, 255).astype(np.uint8)
            yield block
        if has_fractions and maximum <= _UNIT_RANGE_LIMIT and not self._explicit_max:
            raise InputError(
                f"{frames.origin} seems to range from 0 to 1, while other episodes range to 255; "
                "if it is that dark, pass --pixel-max 255"
            )

    def iterate_frames(self, frames: FrameSource) -> Iterator[np.ndarray]:
        """Yield each whole frame as uint8 (height, width, 3). Raises `InputError` for invalid pixels."""
        for block in self._read_uint8_blocks(frames):
            self.frame_shape = self.frame_shape or block.shape[1:3]
            if block.shape[1:3] != self.frame_shape:
                raise InputError(
                    f"{frames.origin} has frames of {block.shape[1:3]} pixels, "
                    f"and earlier ones {self.frame_shape}"
                )
            for frame in block:
                yield np.ascontiguousarray(np.broadcast_to(frame, (*self.frame_shape, 3)))
