"""m-kNN against a baseline that fully sorts every row and compares dense masks."""

from itertools import combinations

import torch
import torch.nn.functional as F

from benchmarks.harness import DEVICE, Row, get_peak_memory_gib, require_valid, time_call, time_interleaved
from rayprh.metrics import graph_overlap, mutual_knn, nearest_neighbours

K = 10
SAMPLE_COUNT = 10_000
LARGE_SAMPLE_COUNT = 100_000
# Hidden dimensions of predictors on DINOv2-S, -B, -L and -G, SigLIP, MAE and ResNet-18.
FEATURE_DIMS = (404, 788, 1044, 1556, 788, 788, 532)
# The baseline takes minutes for all 21 pairs. These three have a mean dimension of 852, against 843.
BASELINE_PAIRS = ((0, 3), (1, 6), (2, 4))
# (sample_count, feature_dim): the default of a study, then flattened tokens of a small and a full frame.
OTHER_SHAPES = ((1000, 404), (1000, 16 * 384), (1000, 196 * 384))
# The baseline ranks in float32, which reorders a few near ties.
TOLERANCE = 1e-3


def generate_features(sample_count: int, feature_dims: tuple[int, ...]) -> list[torch.Tensor]:
    """Return one random nonlinear function of a shared 16-dimensional state for each of `feature_dims`."""
    generator = torch.Generator().manual_seed(0)
    state = torch.randn(sample_count, 16, generator=generator)
    return [
        (state @ torch.randn(16, feature_dim, generator=generator)).sin_() for feature_dim in feature_dims
    ]


def compute_baseline_mutual_knn(a: torch.Tensor, b: torch.Tensor) -> float:
    masks = []
    for features in (a, b):
        unit_rows = F.normalize(features, dim=1)
        graph = (unit_rows @ unit_rows.T).fill_diagonal_(-torch.inf).argsort(dim=1, descending=True)[:, :K]
        masks.append(
            torch.zeros(len(unit_rows), len(unit_rows), device=unit_rows.device).scatter_(1, graph, 1.0)
        )
    return float((masks[0] * masks[1]).sum(dim=1).mean()) / K


def compute_all_pairs(models: list[torch.Tensor]) -> dict[frozenset[int], float]:
    graphs = [nearest_neighbours(features, K) for features in models]
    return {
        frozenset((i, j)): graph_overlap(graphs[i], graphs[j]) for i, j in combinations(range(len(graphs)), 2)
    }


def build_row(case: str, seconds: float, baseline_seconds: float) -> Row:
    return {
        "case": case,
        "seconds": seconds,
        "baseline_seconds": baseline_seconds,
        "ratio": baseline_seconds / seconds,
    }


def require_agreement(value: float, expected: float) -> None:
    require_valid(abs(value - expected) <= TOLERANCE, f"m-kNN is {value}, but the baseline gives {expected}")


def benchmark_shape(sample_count: int, feature_dim: int) -> Row:
    a, b = (features.to(DEVICE) for features in generate_features(sample_count, (feature_dim, feature_dim)))
    require_agreement(mutual_knn(a, b), compute_baseline_mutual_knn(a, b))
    seconds = time_interleaved(
        {"seconds": lambda: mutual_knn(a, b), "baseline_seconds": lambda: compute_baseline_mutual_knn(a, b)}
    )
    return build_row(f"m-kNN, one pair, N = {sample_count:,}, D = {feature_dim:,}", **seconds)


def benchmark_pairs() -> list[Row]:
    models = [features.to(DEVICE) for features in generate_features(SAMPLE_COUNT, FEATURE_DIMS)]
    for function in (mutual_knn, compute_baseline_mutual_knn):  # Warm-up.
        function(models[0][:500], models[1][:500])

    overlaps, all_pairs_seconds = time_call(compute_all_pairs, models)
    mean_seconds = baseline_seconds = 0.0
    for i, j in BASELINE_PAIRS:
        value, seconds = time_call(mutual_knn, models[i], models[j])
        mean_seconds += seconds / len(BASELINE_PAIRS)
        expected, seconds = time_call(compute_baseline_mutual_knn, models[i], models[j])
        baseline_seconds += seconds / len(BASELINE_PAIRS)
        require_agreement(value, expected)
        require_valid(
            value == overlaps[frozenset((i, j))], "mutual_knn differs from the overlap of precomputed graphs"
        )
    return [
        build_row(f"m-kNN, one pair, N = {SAMPLE_COUNT:,} (mean of 3 pairs)", mean_seconds, baseline_seconds),
        build_row(
            f"m-kNN, 21 pairs of 7 models, N = {SAMPLE_COUNT:,} (baseline scaled from 3 pairs)",
            all_pairs_seconds,
            baseline_seconds * len(overlaps),
        ),
    ]


def benchmark_large_graph() -> Row:
    """Time one graph. The baseline is omitted, because its N x N matrices would require over 100 GB."""
    (features,) = generate_features(LARGE_SAMPLE_COUNT, FEATURE_DIMS[:1])
    _, seconds = time_call(nearest_neighbours, features, K)
    return {
        "case": f"one graph, N = {LARGE_SAMPLE_COUNT:,}, D = {FEATURE_DIMS[0]}",
        "seconds": seconds,
        "peak_gib": get_peak_memory_gib(),
    }


def run() -> list[Row]:
    large_row = benchmark_large_graph()  # Runs first, so that it determines the peak memory.
    return [large_row, *benchmark_pairs(), *(benchmark_shape(*shape) for shape in OTHER_SHAPES)]
