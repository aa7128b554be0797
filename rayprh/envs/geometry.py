"""Planar geometry."""

import math

import numpy as np
from numpy.typing import ArrayLike


def make_rectangle(min_x: float, min_y: float, max_x: float, max_y: float) -> np.ndarray:
    """Return the vertices (4, 2) of an axis-aligned rectangle, in boundary order from (min_x, min_y)."""
    return np.array([[min_x, min_y], [max_x, min_y], [max_x, max_y], [min_x, max_y]], np.float64)


def rotate_points(points: np.ndarray, angle: float) -> np.ndarray:
    """Rotate `points` (..., 2) about the origin by `angle` radians, from the x axis toward the y axis."""
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([[cos, sin], [-sin, cos]])


def normalize_points(points: np.ndarray, low: ArrayLike, high: ArrayLike) -> np.ndarray:
    """Rescale `points` so that `low` maps to 0 and `high` to 1, and clip them to [0, 1]."""
    return ((points - np.asarray(low)) / np.maximum(np.asarray(high) - low, 1e-12)).clip(0, 1)


def wrap_angles(angles: ArrayLike) -> np.ndarray:
    """Return `angles`, in radians, wrapped to [-pi, pi)."""
    return (np.asarray(angles) + math.pi) % math.tau - math.pi


def clip_norm(vector: np.ndarray, max_norm: float) -> np.ndarray:
    """Return `vector`, scaled down if its Euclidean norm exceeds `max_norm`."""
    return vector * (max_norm / max(float(np.linalg.norm(vector)), max_norm))


def compute_chamfer_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return the mean nearest-neighbor distance from `a` (M, 2) to `b` (N, 2) plus that from `b` to `a`."""
    from scipy.spatial.distance import cdist

    distances = cdist(a, b)
    return float(distances.min(axis=0).mean() + distances.min(axis=1).mean())
