import numpy as np
import pytest
import torch
from metrics import reference
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from rayprh.errors import InputError
from rayprh.metrics import knn_candidates, nearest_neighbours
from rayprh.metrics.features import UnitRows


def generate_features(distribution, rng, sample_count=250, feature_dim=48):
    noise = rng.standard_normal((sample_count, feature_dim))
    centers = rng.standard_normal((3, feature_dim))
    features = {
        "gaussian": noise,
        "shared mean": centers[0] + 1e-4 * noise,
        "tight clusters": centers[rng.integers(3, size=sample_count)] + 1e-5 * noise,
        "outlier": np.vstack([centers[1], centers[0] + 1e-5 * noise[1:]]),
        "some duplicates": noise[rng.integers(sample_count // 3, size=sample_count)],
        "many duplicates": noise[rng.integers(3, size=sample_count)],
        "constant": np.ones_like(noise),
    }
    return features[distribution].astype(np.float32)


DISTRIBUTIONS = [
    "gaussian",
    "shared mean",
    "tight clusters",
    "outlier",
    "some duplicates",
    "many duplicates",
    "constant",
]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("group_count", [None, 2, 30])
def test_graph_matches_float64_sort(distribution, group_count):
    rng = np.random.default_rng(0)
    x = generate_features(distribution, rng)
    groups = group_count and np.sort(rng.integers(group_count, size=len(x))) * 7 - 5
    graph = nearest_neighbours(x, 10, groups=groups)
    assert graph.dtype == np.int32
    assert_array_equal(graph, reference.find_neighbors(x, 10, groups))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("feature_dim", [1025, 5003])
def test_high_dimensional_graph_matches_float64_sort(distribution, feature_dim):
    x = generate_features(
        distribution, np.random.default_rng(feature_dim), sample_count=70, feature_dim=feature_dim
    )
    expected = reference.find_neighbors(x, 10)
    assert_array_equal(nearest_neighbours(x, 10), expected)
    assert_array_equal(np.sort(nearest_neighbours(x, 10, ordered=False)), np.sort(expected))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, "gram"])
@pytest.mark.parametrize("feature_dim", [3, 1024, 1025, 20_000])
@pytest.mark.parametrize("signs", [[1, -1], [1]])
def test_distance_bounds_hold_and_are_tight_for_any_dimension(dtype, feature_dim, signs):
    rng = np.random.default_rng(feature_dim)
    # All terms of a dot product have the same sign, so rounding errors accumulate.
    x = rng.uniform(1, 1.001, (20, feature_dim)) * np.resize(signs, (20, 1))
    unit_rows, rows = UnitRows(x.astype(np.float32)), np.arange(20)
    candidate_filter = (
        knn_candidates.GramFilter(unit_rows, rows, "cpu")
        if dtype == "gram"
        else knn_candidates.BlockedFilter(unit_rows, rows, dtype, "cpu")
    )
    indices, lower, upper = candidate_filter.find_candidates(rows, 19)
    exact = np.take_along_axis(cdist(unit_rows[:], unit_rows[:], "sqeuclidean"), indices, axis=1)
    assert (lower <= exact).all()
    assert (exact <= upper).all()
    assert (upper - lower).max() < 6e-4


@pytest.mark.parametrize("scale", [1e-35, 1e-20, 1e20, 1e35])
def test_high_dimensional_graph_with_groups_matches_reference_across_panels(scale):
    rng = np.random.default_rng(7)
    x, groups = generate_features("gaussian", rng, 150, 1100) * np.float32(scale), np.arange(150) // 7
    assert_array_equal(nearest_neighbours(x, 10, groups=groups), reference.find_neighbors(x, 10, groups))


@pytest.mark.parametrize("seed", range(20))
def test_graph_matches_reference_for_random_shapes_and_k(seed):
    rng = np.random.default_rng(seed)
    x = generate_features(
        rng.choice(DISTRIBUTIONS), rng, sample_count=rng.integers(4, 140), feature_dim=rng.integers(3, 20)
    )
    groups = rng.permutation(len(x)) % rng.integers(2, len(x) + 1)
    max_k = len(x) - np.bincount(groups).max()
    for k in (1, rng.integers(1, max_k + 1), max_k):
        expected = reference.find_neighbors(x, k, groups)
        assert_array_equal(nearest_neighbours(x, k, groups=groups), expected)
        assert_array_equal(np.sort(nearest_neighbours(x, k, groups=groups, ordered=False)), np.sort(expected))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_graph_is_independent_of_query_blocks(distribution, monkeypatch):
    x = generate_features(distribution, np.random.default_rng(1))
    full_graph = nearest_neighbours(x, 12)
    monkeypatch.setattr(knn_candidates, "MAX_BLOCK_CANDIDATE_COUNT", 500)
    blocks = [slice(0, 1), slice(1, 1), slice(1, 130), slice(130, 999)]
    assert_array_equal(
        np.vstack([nearest_neighbours(x, 5, queries=rows) for rows in blocks]), full_graph[:, :5]
    )


def test_ties_are_ordered_by_index():
    signs = np.random.default_rng(2).choice([-1, 1], (300, 11))
    dot_products = signs @ signs.T - 100 * np.eye(300, dtype=int)
    row_scales = np.random.default_rng(3).uniform(0.1, 9, (300, 1))
    expected = np.argsort(-dot_products, axis=1, kind="stable")[:, :10]
    assert_array_equal(nearest_neighbours(signs * row_scales, 10), expected)
    assert_array_equal(np.sort(nearest_neighbours(signs * row_scales, 10, ordered=False)), np.sort(expected))


def test_zero_rows_are_mutual_neighbors_and_orthogonal_to_others():
    x = np.array([[1, 0], [0, 0], [1, 1], [-1, 0.1], [0, 0]])
    assert nearest_neighbours(x, 4)[:2].tolist() == [[2, 1, 4, 3], [4, 0, 2, 3]]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_graph_is_invariant_to_extreme_scales(scale):
    x = np.random.default_rng(4).standard_normal((50, 8))
    assert_array_equal(nearest_neighbours(x * scale, 5), reference.find_neighbors(x, 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_graph_is_exact_for_each_tensor_dtype_under_autocast(dtype):
    x = torch.from_numpy(generate_features("gaussian", np.random.default_rng(5))).to(dtype)
    with torch.autocast("cpu"):
        graph = nearest_neighbours(x.clone().requires_grad_(), 10)
    assert_array_equal(graph, reference.find_neighbors(x.double().numpy(), 10))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_cuda_graph_matches_reference(distribution, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    x = generate_features(distribution, np.random.default_rng(6))
    assert_array_equal(nearest_neighbours(torch.from_numpy(x).cuda(), 10), reference.find_neighbors(x, 10))


@pytest.mark.parametrize(
    ("x", "k", "groups", "message"),
    [
        (np.eye(5), 5, None, "more than 5 samples"),
        (np.eye(5), 0, None, "positive integer"),
        (np.eye(5), 2.5, None, "positive integer"),
        (np.eye(5), 2, list("aaaab"), "only 1 samples are outside"),
        (np.eye(5), 2, [0, 1], "each of 5 rows"),
        (np.ones(5), 2, None, r"shape \(5,\)"),
        (np.eye(5) * 1j, 2, None, "real numbers"),
        (np.diag([1, 1, np.nan, np.inf, 1]), 2, None, "2 of 5 rows .* first in row 2"),
    ],
)
def test_invalid_arguments_raise_input_error(x, k, groups, message):
    with pytest.raises(InputError, match=message):
        nearest_neighbours(x, k, groups=groups)
