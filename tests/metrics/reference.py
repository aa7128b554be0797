"""Dense float64 reference implementations of the metrics, and a generator of synthetic episodes."""

import numpy as np
from scipy.spatial.distance import cdist


def normalize_rows(x):
    x = np.asarray(x, np.float64)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def find_neighbors(x, k, groups=None):
    distances = cdist(normalize_rows(x), normalize_rows(x), "sqeuclidean")
    groups = np.arange(len(x)) if groups is None else np.asarray(groups)
    distances[groups[:, None] == groups] = np.inf
    return np.argsort(distances, axis=1, kind="stable")[:, :k]


def compute_overlap(graph_a, graph_b):
    return np.mean([len(set(a) & set(b)) / len(a) for a, b in zip(graph_a, graph_b, strict=True)])


def compute_hsic(first, second):
    n = len(first)
    first, second = first - np.diag(np.diag(first)), second - np.diag(np.diag(second))
    matmul = first @ second
    total = np.trace(matmul) + first.sum() * second.sum() / (n - 1) / (n - 2) - 2 * matmul.sum() / (n - 2)
    return total / n / (n - 3)


def mutual_knn(a, b, k=10):
    return compute_overlap(find_neighbors(a, k), find_neighbors(b, k))


def cycle_knn(a, b, k=10):
    graph_a, graph_b = find_neighbors(a, k), find_neighbors(b, k)
    return np.mean([sample in graph_a[graph_b[sample]] for sample in range(len(a))])


def cka(a, b):
    centering = np.eye(len(a)) - 1 / len(a)
    first, second = (centering @ normalize_rows(x) @ normalize_rows(x).T @ centering for x in (a, b))
    return np.sum(first * second) / np.linalg.norm(first) / np.linalg.norm(second)


def unbiased_cka(a, b):
    first, second = (normalize_rows(x) @ normalize_rows(x).T for x in (a, b))
    return compute_hsic(first, second) / np.sqrt(compute_hsic(first, first) * compute_hsic(second, second))


def cknna(a, b, k=10):
    def compute_similarity(x, y):
        mask = np.eye(len(x))[find_neighbors(x, k)].sum(axis=1) * np.eye(len(x))[find_neighbors(y, k)].sum(
            axis=1
        )
        return compute_hsic(
            mask * (normalize_rows(x) @ normalize_rows(x).T), mask * (normalize_rows(y) @ normalize_rows(y).T)
        )

    return compute_similarity(a, b) / np.sqrt(compute_similarity(a, a) * compute_similarity(b, b))


def svcca(a, b, components=10):
    from sklearn.cross_decomposition import CCA
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import scale

    reduced = (
        PCA(components, svd_solver="full", whiten=True).fit_transform(scale(normalize_rows(x)))
        for x in (a, b)
    )
    first, second = CCA(components, max_iter=20_000, tol=1e-10).fit_transform(*reduced)
    return np.mean([np.corrcoef(first[:, i], second[:, i])[0, 1] for i in range(components)])


def generate_states(rng, lengths, feature_dim=4, autocorrelation=0.9):
    """Return (N, feature_dim) states: one Gaussian AR(1) sequence for each of `lengths`."""
    states = rng.standard_normal((len(lengths), max(lengths), feature_dim))
    for step in range(1, max(lengths)):
        states[:, step] = (
            autocorrelation * states[:, step - 1] + np.sqrt(1 - autocorrelation**2) * states[:, step]
        )
    return states[np.arange(max(lengths)) < np.asarray(lengths)[:, None]]


def build_unordered_graph(x, k=10, groups=None):
    """Return unordered neighbors of a small, well-conditioned matrix, fast enough for simulations."""
    cosines = normalize_rows(x) @ normalize_rows(x).T
    np.fill_diagonal(cosines, -2)
    if groups is not None:
        cosines[groups[:, None] == groups] = -2
    return np.argpartition(cosines, -k, axis=1)[:, -k:]
