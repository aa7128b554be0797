"""Similarity of two representations of the same samples, with confidence intervals and null distributions.

Shapes: N samples, D features, k neighbors, L layers, E episodes.
torch is imported by the first neighbor search, so code that only computes intervals never loads it.
"""

# isort: off
# Importing a module registers its metrics. The import order is the order of `METRICS`.
from rayprh.metrics.neighborhood import cknna, cycle_knn, mutual_knn
from rayprh.metrics.linear import cka, svcca, unbiased_cka

# isort: on
from rayprh.metrics.dynamics import compute_dynamics_alignment, estimate_dynamics_alignment
from rayprh.metrics.embedding import count_components, eigenmap, procrustes
from rayprh.metrics.graphs import graph_overlap
from rayprh.metrics.interchange import PairedWindows, compute_interchange
from rayprh.metrics.jackknife import Estimate, overlap_estimate
from rayprh.metrics.knn import nearest_neighbours
from rayprh.metrics.permutation_test import null_p_value, permutation_null
from rayprh.metrics.probes import estimate_probe_scores
from rayprh.metrics.registry import METRIC_LABELS, METRICS, compute_all_metrics

__all__ = [
    "METRICS",
    "METRIC_LABELS",
    "Estimate",
    "PairedWindows",
    "cka",
    "cknna",
    "compute_all_metrics",
    "compute_dynamics_alignment",
    "compute_interchange",
    "count_components",
    "cycle_knn",
    "eigenmap",
    "estimate_dynamics_alignment",
    "estimate_probe_scores",
    "graph_overlap",
    "mutual_knn",
    "nearest_neighbours",
    "null_p_value",
    "overlap_estimate",
    "permutation_null",
    "procrustes",
    "svcca",
    "unbiased_cka",
]
