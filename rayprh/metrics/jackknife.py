"""Jackknife estimates whose independent unit is the episode, not the sample."""

import math
from dataclasses import dataclass

import numpy as np

from rayprh.errors import InputError
from rayprh.metrics.features import Array, encode_groups
from rayprh.metrics.graphs import broadcast_graphs, find_shared_edges
from rayprh.metrics.intervals import compute_t_interval


@dataclass(frozen=True, eq=False)
class Estimate:
    """A value, and each episode's contribution to its sampling error.

    Linear combinations of estimates from the same episodes are estimates, so a difference is a paired
    contrast. A scalar operand has no error. Combining unequal episode counts raises `InputError`.
    """

    value: float
    influence: np.ndarray  # (E,) in sorted episode order

    __array_ufunc__ = None  # Makes a NumPy left operand defer to the reflected operators.

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", float(self.value))
        object.__setattr__(self, "influence", np.asarray(self.influence, np.float64))

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.influence @ self.influence)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return Student's t interval at confidence `level`, or (nan, nan) for a single episode."""
        return compute_t_interval(self.value, self.standard_error, len(self.influence), level)

    def __add__(self, other: "Estimate | float") -> "Estimate":
        if not isinstance(other, Estimate):
            return Estimate(self.value + other, self.influence)
        if len(other.influence) != len(self.influence):
            raise InputError(
                f"cannot combine estimates from {len(self.influence)} and {len(other.influence)} episodes"
            )
        return Estimate(self.value + other.value, self.influence + other.influence)

    def __mul__(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.influence * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Estimate":
        return self * -1

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        return self + -other

    def __rsub__(self, other: float) -> "Estimate":
        return -self + other

    def __truediv__(self, divisor: float) -> "Estimate":
        return Estimate(self.value / divisor, self.influence / divisor)


def build_jackknife_estimate(value: float, leave_one_out: np.ndarray) -> Estimate:
    """Return `value` with the influence implied by `leave_one_out` (E,), its values without each episode."""
    return Estimate(value, (leave_one_out.mean() - leave_one_out) * math.sqrt(1 - 1 / len(leave_one_out)))


def overlap_estimate(graphs_a: Array, graphs_b: Array, episodes: "Array | None") -> Estimate:
    """Estimate layer-averaged m-kNN of two (L, N, k) stacks. `episodes` is (N,); None: independent rows.

    Leaving out an episode removes every edge that starts or ends in it. Removing only its queries would
    ignore its contribution as a neighbor, and underestimate the variance.

    Raises:
        InputError: The shapes are incompatible.
    """
    a, b = broadcast_graphs(graphs_a, graphs_b)
    sample_count = a.shape[1]
    groups = np.arange(sample_count) if episodes is None else encode_groups(episodes, sample_count)
    episode_count = groups.max() + 1
    is_shared = find_shared_edges(a, b)
    sources = np.broadcast_to(groups[:, None], a.shape)

    def count_remaining_edges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        incident_episodes = np.concatenate([starts.ravel(), ends[ends != starts]])
        return starts.size - np.bincount(incident_episodes, minlength=episode_count)

    shared_counts = count_remaining_edges(sources[is_shared], groups[a[is_shared]])
    edge_counts = (count_remaining_edges(sources, groups[a]) + count_remaining_edges(sources, groups[b])) / 2
    # The variance is undefined if one episode is incident to every edge.
    leave_one_out = np.full(episode_count, np.nan)
    np.divide(shared_counts, edge_counts, out=leave_one_out, where=edge_counts > 0)
    return build_jackknife_estimate(is_shared.mean(), leave_one_out)


def estimate_explained_fraction(errors: np.ndarray, totals: np.ndarray, episodes: "Array | None") -> Estimate:
    """Estimate 1 - sum(errors) / sum(totals) from per-sample squared norms (N,). NaN if sum(totals) is 0."""
    groups = np.arange(len(errors)) if episodes is None else encode_groups(episodes, len(errors))
    # The first entry is the full sum, and each later entry leaves out one episode.
    error_sums, total_sums = (
        sums.sum() - np.append(0, sums) for sums in (np.bincount(groups, errors), np.bincount(groups, totals))
    )
    ratios = np.divide(error_sums, total_sums, out=np.full(len(total_sums), np.nan), where=total_sums > 0)
    return build_jackknife_estimate(1 - ratios[0], 1 - ratios[1:])
