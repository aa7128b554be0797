"""Antialiased 2-D rendering in environment coordinates, without a display or OpenGL."""

import copy

import cv2
import numpy as np
from numpy.typing import ArrayLike

from rayprh.envs.base import FRAME_SIZE

type Color = tuple[int, int, int]

# Supersampling: OpenCV rasterizes a circle of a few pixels as a diamond.
_CANVAS_SIZE = 2 * FRAME_SIZE
# OpenCV takes fixed-point coordinates; the fractional bits preserve subpixel motion.
_FRACTION_BITS = 4
# Far outside the frame, and within the range of OpenCV's 32-bit arithmetic.
_PIXEL_LIMIT = 1e4


def resize_frame(frame: np.ndarray) -> np.ndarray:
    """Resize `frame` (H, W, 3) to (224, 224, 3)."""
    interpolation = cv2.INTER_AREA if min(frame.shape[:2]) > FRAME_SIZE else cv2.INTER_LINEAR
    return cv2.resize(frame, (FRAME_SIZE, FRAME_SIZE), interpolation=interpolation)


class Canvas:
    """An image of the square [low, high] x [low, high]. x points right, and y down unless `y_up`."""

    def __init__(self, background: Color, low: float, high: float, y_up: bool = False) -> None:
        self._pixels = np.full((_CANVAS_SIZE, _CANVAS_SIZE, 3), background, np.uint8)
        self._pixels_per_unit = _CANVAS_SIZE / (high - low)
        self._top_left = np.array([low, high if y_up else low])
        self._axis_scales = self._pixels_per_unit * np.array([1, -1 if y_up else 1])

    def copy(self) -> "Canvas":
        """Return a canvas with an independent copy of the pixel array."""
        other = copy.copy(self)
        other._pixels = self._pixels.copy()
        return other

    def fill_circles(self, centers: ArrayLike, radius: float, color: Color) -> None:
        """Fill a circle of `radius` at each of `centers` (M, 2)."""
        fixed_radius = round(radius * self._pixels_per_unit * 2**_FRACTION_BITS)
        for center in self._to_fixed_point(centers).tolist():
            cv2.circle(self._pixels, center, fixed_radius, color, cv2.FILLED, cv2.LINE_AA, _FRACTION_BITS)

    def fill_polygon(self, vertices: ArrayLike, color: Color) -> None:
        """Fill the convex polygon with `vertices` (M, 2)."""
        cv2.fillConvexPoly(self._pixels, self._to_fixed_point(vertices), color, cv2.LINE_AA, _FRACTION_BITS)

    def to_frame(self) -> np.ndarray:
        """Return the image as uint8 (224, 224, 3)."""
        return resize_frame(self._pixels)

    def _to_fixed_point(self, points: ArrayLike) -> np.ndarray:
        # In OpenCV, integer coordinates are pixel centers.
        pixels = (np.asarray(points) - self._top_left) * self._axis_scales - 0.5
        return (pixels.clip(-_PIXEL_LIMIT, _PIXEL_LIMIT) * 2**_FRACTION_BITS).round().astype(np.int32)
