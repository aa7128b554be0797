import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from metrics import reference

from rayprh.errors import InputError
from rayprh.metrics import (
    METRICS,
    cka,
    compute_all_metrics,
    graph_overlap,
    mutual_knn,
    nearest_neighbours,
    registry,
    svcca,
)

VECTORS = np.load(Path(__file__).parents[1] / "data" / "alignment.npz")
for_each_metric = pytest.mark.parametrize("name", METRICS)


def generate_correlated_pair(sample_count, feature_dims, mean=0.0):
    rng = np.random.default_rng(0)
    state = rng.standard_normal((sample_count, 6))
    return [np.tanh(state @ rng.standard_normal((6, feature_dim))) + mean for feature_dim in feature_dims]


@pytest.mark.parametrize("key", sorted(set(VECTORS) - {"a", "b"}))
def test_metric_matches_platonic_rep_output(key):
    name, _, k = key.rpartition("_") if key[-1].isdigit() else (key, "", "")
    value = METRICS[name](VECTORS["a"], torch.from_numpy(VECTORS["b"]), *([int(k)] if k else []))
    assert type(value) is float
    assert value == pytest.approx(VECTORS[key], abs=1e-6)


@for_each_metric
@pytest.mark.parametrize(("feature_dims", "mean"), [((20, 30), 0), ((200, 30), 0), ((20, 30), 100)])
def test_metric_matches_dense_reference(name, feature_dims, mean):
    a, b = generate_correlated_pair(120, feature_dims, mean)
    assert METRICS[name](a, b) == pytest.approx(getattr(reference, name)(a, b), abs=3e-4)


@for_each_metric
def test_metric_is_invariant_to_row_norms_and_sample_order(name):
    rng = np.random.default_rng(1)
    a, b = generate_correlated_pair(80, (16, 24))
    order, row_scales = rng.permutation(80), rng.uniform(0.01, 100, (80, 1))
    assert METRICS[name]((a * row_scales)[order], b[order]) == pytest.approx(METRICS[name](a, b), abs=1e-9)


@for_each_metric
def test_metric_uses_subquadratic_memory_on_read_only_input(name):
    a, b = generate_correlated_pair(2500, (8, 12))
    a.flags.writeable = b.flags.writeable = False
    METRICS[name](a[:50], b[:50])  # Excludes imports from the peak.
    tracemalloc.start()
    METRICS[name](a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2500 * 2500 * 2


@pytest.mark.parametrize("name", ["cka", "unbiased_cka", "svcca"])
def test_linear_metric_is_zero_for_constant_features(name):
    assert METRICS[name](np.full((200, 7), 0.3), VECTORS["b"]) == 0


def test_svcca_limits_components_to_matrix_rank():
    low_rank = VECTORS["a"][:, :3]
    rotation = np.linalg.qr(np.random.default_rng(2).standard_normal((20, 3)))[0].T
    embedded = (low_rank @ rotation).astype(np.float32)
    assert svcca(low_rank, embedded) == pytest.approx(1)
    assert svcca(embedded, VECTORS["b"]) == pytest.approx(svcca(low_rank, VECTORS["b"]), abs=1e-5)
    assert cka(low_rank, embedded) == pytest.approx(1)


def test_compute_all_metrics_matches_individual_metrics():
    a, b = VECTORS["a"], VECTORS["b"]
    actual = compute_all_metrics(a, b, nearest_neighbours(a, 10), nearest_neighbours(b, 10))
    assert actual == {name: metric(a, b) for name, metric in METRICS.items()}


@for_each_metric
def test_metric_rejects_invalid_features(name):
    a, b = generate_correlated_pair(30, (4, 4))
    with pytest.raises(InputError, match="30 and 29 rows"):
        METRICS[name](a, b[1:])
    with pytest.raises(InputError, match="at least"):
        METRICS[name](a[:1], b[:1])
    b[3, 1] = np.nan
    with pytest.raises(InputError, match=r"NaN .* second features"):
        METRICS[name](a, b)


def test_graph_overlap_rejects_invalid_graphs():
    graph = nearest_neighbours(VECTORS["a"], 4)
    for a, b, message in [
        (graph, graph[:, :3], "same samples and k"),
        (graph[:50], graph[:50], "outside 0..49"),
        (graph, graph * 1.0, "neighbor indices"),
        (np.stack([graph] * 2), np.stack([graph] * 3), "2 layers with 3"),
    ]:
        with pytest.raises(InputError, match=message):
            graph_overlap(a, b)


def test_registered_metric_is_included_in_compute_all_metrics(monkeypatch):
    for name in ("METRICS", "METRIC_LABELS", "_PAIR_FUNCTIONS"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))

    @registry.register_metric("Dimension ratio")
    def dimension_ratio(a, b):
        return a.shape[1] / b.shape[1]

    a, b = generate_correlated_pair(30, (4, 8))
    scores = compute_all_metrics(a, b, nearest_neighbours(a, 5), nearest_neighbours(b, 5))
    assert (scores["dimension_ratio"], registry.METRIC_LABELS["dimension_ratio"]) == (0.5, "Dimension ratio")


def test_duplicate_samples_do_not_inflate_mutual_knn():
    a, b = np.random.default_rng(3).standard_normal((2, 270, 64))
    a[:30], b[:30] = a[0], b[0]
    assert mutual_knn(a, b, keep_duplicates=True) == pytest.approx(reference.mutual_knn(a, b))
    assert mutual_knn(a, b, keep_duplicates=True) > 0.12
    assert mutual_knn(a, b) == pytest.approx(reference.mutual_knn(a[29:], b[29:]), abs=1e-3)
    assert mutual_knn(a, b) == pytest.approx(10 / 240, abs=0.015)


def test_rows_that_repeat_in_one_matrix_are_retained():
    a, b = np.random.default_rng(4).standard_normal((2, 100, 40))
    a[:30] = a[0]
    b[:30, :-1] = b[0, :-1]  # Only a column outside the fingerprint differs.
    assert mutual_knn(a, b) == mutual_knn(a, b, keep_duplicates=True)


def test_too_few_distinct_samples_raise_input_error():
    x = np.eye(4).repeat(10, axis=0)
    with pytest.raises(InputError, match="distinct samples, got 4 of 40"):
        mutual_knn(x, x)
