import numpy as np
import pytest
from metrics import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from rayprh.metrics import count_components, eigenmap, embedding, procrustes


@pytest.mark.parametrize("dense_limit", [0, 1000])
def test_eigenmap_solves_generalized_eigenproblem(dense_limit, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_DENSE_SAMPLE_COUNT", dense_limit)
    x = np.random.default_rng(0).standard_normal((150, 4))
    weights = np.eye(150)[reference.find_neighbors(x, 10)].sum(axis=1) * (
        reference.normalize_rows(x) @ reference.normalize_rows(x).T
    )
    weights = np.maximum(weights, weights.T)
    degrees = np.diag(weights.sum(axis=1))
    expected = linalg.eigh(degrees - weights, degrees)[1][:, 1:3]

    points = eigenmap(x)
    assert count_components(x) == 1
    assert_allclose(np.abs(np.diag(np.corrcoef(points.T, expected.T), 2)), 1, atol=1e-8)
    assert_array_equal(points, eigenmap(x))


def test_eigenmap_separates_components_without_distortion():
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    ring = 0.2 * np.column_stack([np.cos(angles), np.sin(angles)])
    x = np.vstack([np.column_stack([ring + center, np.full(60, 5)]) for center in ([0, 0], [2, 0], [0, 2])])
    assert count_components(x) == 3
    rings = eigenmap(x).reshape(3, 60, 2)
    centers = rings.mean(axis=1, keepdims=True)
    radii = np.linalg.norm(rings - centers, axis=2)
    assert radii.min() > 0.05 and radii.max() < 1.3 * radii.min()
    assert np.linalg.norm(centers - np.roll(centers, 1, axis=0), axis=2).min() > 4 * radii.max()


@pytest.mark.parametrize("x", [np.ones((30, 3)), np.eye(30), np.eye(2), np.eye(3).repeat(2, axis=0)])
def test_eigenmap_is_finite_for_degenerate_features(x):
    points = eigenmap(x, k=1)
    assert points.shape == (len(x), 2)
    assert np.isfinite(points).all()


def test_procrustes_inverts_similarity_transform_with_reflection():
    target = np.random.default_rng(1).standard_normal((50, 2)) + 3
    transformed = 7 * target @ np.array([[0.6, 0.8], [0.8, -0.6]]) - 2
    assert_allclose(procrustes(transformed, target), target)
    assert_allclose(procrustes(np.ones((50, 2)), target), np.tile(target.mean(axis=0), (50, 1)))
