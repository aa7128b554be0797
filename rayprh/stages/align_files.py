"""Every alignment metric for two feature files, with the interval and the permutation test of m-kNN.

Shapes: N samples, L layers, D features.
"""

from typing import Any

import numpy as np

from rayprh.data.feature_files import FeatureMatrix, read_features
from rayprh.errors import InputError
from rayprh.metrics import (
    compute_all_metrics,
    graph_overlap,
    nearest_neighbours,
    null_p_value,
    overlap_estimate,
    permutation_null,
)
from rayprh.metrics.duplicates import find_distinct_rows
from rayprh.seeding import derive_seed

MAX_LAYER_PAIR_COUNT = 2500  # The permutation test takes time proportional to this count.
_POOLINGS = {
    "mean": lambda values: values.mean(axis=1, dtype=np.result_type(values, np.float32)),
    "max": lambda values: values.max(axis=1),
    "flatten": lambda values: values.reshape(len(values), -1),
}


def align_files(
    a: str,
    b: str,
    k: int = 10,
    seed: int = 0,
    *,
    pool: str | None = None,
    layer_a: int | None = None,
    layer_b: int | None = None,
    keep_duplicates: bool = False,
) -> dict[str, Any]:
    """Compare the features of two files, and return a JSON-serializable dictionary of scores.

    If an array is (N, L, D), the scores are those of the pair of layers with the highest m-kNN, and the
    result includes `layer_matrix`, `a_layer` and `b_layer`. The permutation test accounts for that selection.

    Args:
        a: `FILE`, or `FILE:NAME` to select an array or columns.
        b: The same for the second file.
        k: The number of neighbors.
        seed: Of the permutation test.
        pool: "mean", "max" or "flatten", to reduce axis 1 of each (N, L, D) array.
        layer_a: An index into axis 1 of `a`, to use only that layer.
        layer_b: The same for `b`.
        keep_duplicates: Retain samples that duplicate an earlier sample in both files.

    Raises:
        InputError: A file is unreadable or ambiguous, the files describe different samples, or an option
            does not apply to them.
    """
    first, second = read_features(str(a)), read_features(str(b))
    rows_a, rows_b = _match_rows(first, second, a, b)
    episodes = _get_shared_episodes(first, second, rows_a, rows_b)
    x, y = _select_layer(first.values, layer_a, a)[rows_a], _select_layer(second.values, layer_b, b)[rows_b]
    if pool is not None:
        x, y = _pool_layers(x, y, pool)
    if not keep_duplicates:
        rows = find_distinct_rows(x.reshape(len(x), -1), y.reshape(len(y), -1))
        if len(rows) <= k < len(x):
            raise InputError(f"k={k} requires more than {k} distinct samples, got {len(rows)} of {len(x)}")
        x, y, episodes = x[rows], y[rows], None if episodes is None else episodes[rows]
    return _compute_scores(x, y, episodes, k, seed) | {
        "duplicates_removed": len(rows_a) - len(x),
        "a_columns": list(first.columns),
        "b_columns": list(second.columns),
        "a_ignored_columns": list(first.ignored_columns),
        "b_ignored_columns": list(second.ignored_columns),
    }


def _compute_scores(
    x: np.ndarray, y: np.ndarray, episodes: np.ndarray | None, k: int, seed: int
) -> dict[str, Any]:
    layers_a, layers_b = (values.swapaxes(0, 1) if values.ndim == 3 else values[None] for values in (x, y))
    if len(layers_a) * len(layers_b) > MAX_LAYER_PAIR_COUNT:
        raise InputError(
            f"{len(layers_a)} x {len(layers_b)} layers exceed the limit of {MAX_LAYER_PAIR_COUNT} pairs; "
            "reduce axis 1 with --pool, or select layers with --layer-a and --layer-b"
        )
    graphs_a, graphs_b = (
        [nearest_neighbours(layer, k, ordered=False) for layer in layers] for layers in (layers_a, layers_b)
    )
    matrix = np.array([[graph_overlap(graph_a, graph_b) for graph_b in graphs_b] for graph_a in graphs_a])
    index_a, index_b = map(int, np.unravel_index(matrix.argmax(), matrix.shape))
    estimate = overlap_estimate(graphs_a[index_a], graphs_b[index_b], episodes)
    low, high = (None if np.isnan(bound) else float(np.clip(bound, 0, 1)) for bound in estimate.interval())
    # Every pair gets the same permutations, so this is the null distribution of the maximum.
    null = np.max(
        [
            permutation_null(graph_a, graph_b, episodes, np.random.default_rng(derive_seed(seed, "null")))
            for graph_a in graphs_a
            for graph_b in graphs_b
        ],
        axis=0,
    )
    scores = {
        "samples": len(x),
        "episodes": None if episodes is None else len(estimate.influence),
        "k": k,
        **compute_all_metrics(layers_a[index_a], layers_b[index_b], graphs_a[index_a], graphs_b[index_b]),
        "mutual_knn_low": low,
        "mutual_knn_high": high,
        "chance": k / (len(x) - 1),
        "null_mean": float(null.mean()),
        "null_95": float(np.quantile(null, 0.95)),
        "p_value": null_p_value(estimate.value, null),
    }
    if 3 in (x.ndim, y.ndim):
        return scores | {"a_layer": index_a, "b_layer": index_b, "layer_matrix": matrix.tolist()}
    return scores


def _select_layer(values: np.ndarray, layer: int | None, reference: str) -> np.ndarray:
    if layer is None:
        return values
    if values.ndim != 3 or not -values.shape[1] <= layer < values.shape[1]:
        raise InputError(f"{reference} has shape {values.shape}, so it has no layer {layer}")
    return values[:, layer]


def _pool_layers(x: np.ndarray, y: np.ndarray, pool: str) -> tuple[np.ndarray, np.ndarray]:
    if pool not in _POOLINGS:
        raise InputError(f"invalid pool={pool!r}: expected one of {', '.join(_POOLINGS)}")
    if 3 not in (x.ndim, y.ndim):
        raise InputError(
            f"pool={pool!r} requires a (samples, layers, features) array, got {x.shape} and {y.shape}"
        )
    first, second = (_POOLINGS[pool](values) if values.ndim == 3 else values for values in (x, y))
    return first, second


def _format_labels(labels: np.ndarray) -> list[str]:
    """Return `labels` as text, so that 7, 7.0 and "7" are equal."""
    return [
        str(int(label) if isinstance(label, float) and label.is_integer() else label)
        for label in labels.tolist()
    ]


def _match_rows(first: FeatureMatrix, second: FeatureMatrix, a: str, b: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of each file that describe the same samples: by ID, or else by position."""
    rows = np.arange(len(first.values))
    if first.ids is None or second.ids is None:
        if len(second.values) != len(rows):
            raise InputError(f"{a} has {len(rows)} rows, but {b} has {len(second.values)}")
        keys_a, keys_b = (
            matrix.row_numbers if matrix.ids is None else matrix.ids for matrix in (first, second)
        )
        if keys_a is not None and keys_b is not None:
            labels_a, labels_b = _format_labels(keys_a), _format_labels(keys_b)
            if labels_a != labels_b and sorted(labels_a) == sorted(labels_b):
                raise InputError(
                    f"the row indices of {a} and {b} are in different orders; name that column 'id' in both "
                    "files to join on it, or remove it to pair rows by position"
                )
        return rows, rows
    ids_a, ids_b = _format_labels(first.ids), _format_labels(second.ids)
    for name, ids, other_ids in ((a, ids_a, set(ids_b)), (b, ids_b, set(ids_a))):
        if unmatched := [sample_id for sample_id in ids if sample_id not in other_ids]:
            raise InputError(
                f"different samples: {len(unmatched)} ids, such as {unmatched[0]!r}, are only in {name}"
            )
    row_by_id = {sample_id: row for row, sample_id in enumerate(ids_b)}
    matched_rows = np.array([row_by_id[sample_id] for sample_id in ids_a])
    # The permutation test requires time order within episodes, so the file with episodes sets the order.
    if first.episodes is None and second.episodes is not None:
        return np.argsort(matched_rows), rows
    return rows, matched_rows


def _get_shared_episodes(
    first: FeatureMatrix, second: FeatureMatrix, rows_a: np.ndarray, rows_b: np.ndarray
) -> np.ndarray | None:
    labels = [
        matrix.episodes[rows]
        for matrix, rows in ((first, rows_a), (second, rows_b))
        if matrix.episodes is not None
    ]
    if len(labels) == 2 and _format_labels(labels[0]) != _format_labels(labels[1]):
        raise InputError("the files disagree on which episode each sample belongs to")
    return labels[0] if labels else None
