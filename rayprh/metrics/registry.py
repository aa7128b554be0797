"""The metric protocol and registry. A metric is one decorated function, imported in `__init__.py`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from rayprh.metrics.features import Array


class Metric(Protocol):
    """A similarity score for features (N, Da) and (N, Db) of the same samples. Higher is more similar."""

    __name__: str

    def __call__(self, a: Array, b: Array, /) -> float: ...


class FeaturePair(NamedTuple):
    """Features (N, D) of the same samples, and their precomputed neighbor graphs (N, k)."""

    a: Array
    b: Array
    graph_a: np.ndarray
    graph_b: np.ndarray


METRICS: dict[str, Callable[..., float]] = {}
METRIC_LABELS: dict[str, str] = {}
_PAIR_FUNCTIONS: dict[str, Callable[[FeaturePair], float]] = {}


def register_metric[M: Metric](
    label: str, from_pair: Callable[[FeaturePair], float] | None = None
) -> Callable[[M], M]:
    """Return a decorator that adds a metric to `METRICS` under its function name.

    Args:
        label: The display name in tables and figures.
        from_pair: What `compute_all_metrics` calls instead of the metric, for example to reuse the graphs.
    """

    def register(metric: M) -> M:
        name = metric.__name__
        METRICS[name], METRIC_LABELS[name] = metric, label
        _PAIR_FUNCTIONS[name] = from_pair or (lambda pair: metric(pair.a, pair.b))
        return metric

    return register


def compute_all_metrics(
    a: Array, b: Array, graph_a: np.ndarray, graph_b: np.ndarray, names: Iterable[str] | None = None
) -> dict[str, float]:
    """Compute the metrics `names`, by default all, from features (N, D) and their graphs (N, k)."""
    pair = FeaturePair(a, b, graph_a, graph_b)
    return {name: _PAIR_FUNCTIONS[name](pair) for name in (METRICS if names is None else names)}
