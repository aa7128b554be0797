"""Two-dimensional Laplacian eigenmaps, and Procrustes alignment between them."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh

from rayprh.errors import InputError
from rayprh.metrics.features import (
    Array,
    compute_edge_cosines,
    normalize_and_center,
    validate_features,
    validate_pair,
)
from rayprh.metrics.graphs import build_sparse_graph
from rayprh.metrics.knn import nearest_neighbours
from rayprh.metrics.linear import compute_principal_components

MIN_EDGE_WEIGHT = 1e-3  # Replaces smaller cosines, because the Laplacian requires positive weights.
MAX_DENSE_SAMPLE_COUNT = 1500


def eigenmap(x: Array, k: int = 10) -> np.ndarray:
    """Return the (N, 2) Laplacian eigenmap of the cosine-weighted `k`-neighbor graph of `x` (N, D).

    The result has mean 0 and root mean square radius 1. In a disconnected graph, each component is
    embedded separately and aligned with its samples' first two principal components.

    Raises:
        InputError: See `nearest_neighbours`.
    """
    features = validate_features(x)
    weights = _compute_affinities(features, k)
    component_count, labels = connected_components(weights, directed=False)
    if component_count == 1:
        points = _embed_connected_graph(weights)
    else:
        points = _canonicalize_axes(compute_principal_components(normalize_and_center(features), 2))
        for label in range(component_count):
            members = np.flatnonzero(labels == label)
            points[members] = procrustes(
                _embed_connected_graph(weights[members][:, members]), points[members]
            )
    points -= points.mean(axis=0)
    return points * np.sqrt(len(points)) / (np.linalg.norm(points) or 1.0)


def count_components(x: Array, k: int = 10) -> int:
    """Return the number of connected components of the graph that `eigenmap(x, k)` embeds."""
    graph = nearest_neighbours(x, k)
    return int(connected_components(build_sparse_graph(graph, np.ones(graph.shape)), directed=False)[0])


def procrustes(points: Array, reference: Array) -> np.ndarray:
    """Return the least-squares similarity transform of `points` (N, D) onto `reference` (N, D).

    The transform may include a reflection. Raises `InputError` if the shapes differ.
    """
    source, target = (matrix.astype(np.float64) for matrix in validate_pair(points, reference))
    if source.shape != target.shape:
        raise InputError(f"cannot align points of shape {source.shape} with a reference of {target.shape}")
    source -= source.mean(axis=0)
    center = target.mean(axis=0)
    rotation, singular_value_sum = linalg.orthogonal_procrustes(source, target - center)
    return source @ rotation * (singular_value_sum / (np.square(source).sum() or 1.0)) + center


def _compute_affinities(x: np.ndarray, k: int) -> sparse.csr_array:
    graph = nearest_neighbours(x, k)
    directed = build_sparse_graph(graph, np.maximum(compute_edge_cosines(x, graph), MIN_EDGE_WEIGHT))
    return directed.maximum(directed.T)


def _embed_connected_graph(weights: sparse.csr_array) -> np.ndarray:
    """Return the two non-constant solutions of L v = lambda D v with the smallest eigenvalues."""
    sample_count = weights.shape[0]
    scaling = sparse.diags_array(weights.sum(axis=1) ** -0.5)
    adjacency = scaling @ weights @ scaling  # Its largest eigenvalues are the Laplacian's smallest.
    if sample_count <= MAX_DENSE_SAMPLE_COUNT:
        index_range = (max(0, sample_count - 3), sample_count - 1)
        _, vectors = linalg.eigh(adjacency.toarray(), subset_by_index=index_range)
    else:
        initial_vector = np.random.default_rng(0).standard_normal(sample_count)
        _, vectors = eigsh(adjacency, k=3, which="LA", v0=initial_vector, ncv=64, tol=1e-10)
    return _canonicalize_axes(scaling @ vectors[:, -2::-1])


def _canonicalize_axes(vectors: np.ndarray) -> np.ndarray:
    """Zero-pad `vectors` to two columns, and make each column's largest-magnitude entry positive."""
    points = np.pad(vectors, ((0, 0), (0, 2 - vectors.shape[1])))
    return points * np.sign(points[np.abs(points).argmax(axis=0), [0, 1]])
