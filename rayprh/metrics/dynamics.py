"""Dynamics alignment: the m-kNN component that depends on how two models combine state and action.

Each model is evaluated on the same windows twice: unchanged (+), and with the last normalized action
negated (-). With m for m-kNN, D = [m(A+, B+) + m(A-, B-) - m(A+, B-) - m(A-, B+)] / 2. Negation preserves
the distances between inputs, so inputs that a model only passes through contribute equally to all terms.
"""

from rayprh.metrics.features import Array
from rayprh.metrics.graphs import graph_overlap
from rayprh.metrics.jackknife import Estimate, overlap_estimate
from rayprh.metrics.neighborhood import build_graphs


def compute_dynamics_alignment(a: Array, a_negated: Array, b: Array, b_negated: Array, k: int = 10) -> float:
    """Return D, in [-1, 1]: positive for shared dynamics, about 0 for none, negative for opposite dynamics.

    Args:
        a: (N, Da) hidden states of the first model.
        a_negated: (N, Da) the same with the last normalized action negated.
        b: (N, Db) hidden states of the second model on the same windows.
        b_negated: (N, Db) the same with the action negated.
        k: The number of neighbors.

    Raises:
        InputError: An argument is not a finite matrix, the row counts differ, or `k` is outside [1, N).
    """
    matrices = {"a": a, "a_negated": a_negated, "b": b, "b_negated": b_negated}
    _, (graph_a, negated_a, graph_b, negated_b) = build_graphs(matrices, k)
    matched = graph_overlap(graph_a, graph_b) + graph_overlap(negated_a, negated_b)
    mismatched = graph_overlap(graph_a, negated_b) + graph_overlap(negated_a, graph_b)
    return (matched - mismatched) / 2


def estimate_dynamics_alignment(
    graphs_a: Array, negated_a: Array, graphs_b: Array, negated_b: Array, episodes: "Array | None"
) -> Estimate:
    """Estimate D from four (N, k) graphs or (L, N, k) stacks. For `episodes`, see `overlap_estimate`."""
    matched = overlap_estimate(graphs_a, graphs_b, episodes) + overlap_estimate(
        negated_a, negated_b, episodes
    )
    mismatched = overlap_estimate(graphs_a, negated_b, episodes) + overlap_estimate(
        negated_a, graphs_b, episodes
    )
    return (matched - mismatched) / 2
