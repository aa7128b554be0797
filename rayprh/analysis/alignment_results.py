"""The m-kNN and dynamics alignment tables, indexed by the two representations that each row compares."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rayprh import tables
from rayprh.analysis.run_data import CellData
from rayprh.analysis.statistics import average_estimates, combine_seed_estimates
from rayprh.metrics import Estimate
from rayprh.tables import Row

OTHER_EPISODES = "other_episodes"
SHUFFLED_ACTIONS = "shuffled_actions"
FIRST_TRAINED_EPOCH = 1  # The first epoch of the paper's figures.

type Contrast = Callable[[int], Estimate]  # Of a training seed. It may raise MissingComparisonError.


class RepresentationId(NamedTuple):
    """A predictor's hidden states at an epoch, an encoder's features, or a reference (`model` None).

    If `seed` is None, `bind_seed` supplies it for each query.
    """

    model: str | None
    epoch: int | None = None
    space: str = "predictor"
    seed: int | None = None
    control: str | None = None

    @classmethod
    def from_encoder(cls, model: str) -> "RepresentationId":
        """Return the frozen features of `model`."""
        return cls(model, space="encoder")

    def bind_seed(self, seed: int) -> "RepresentationId":
        """Return the representation at `seed`, unless it has a seed or has no model."""
        return self._replace(seed=seed) if self.model is not None and self.seed is None else self

    def __str__(self) -> str:
        if self.space != "predictor":
            return f"the encoder of {self.model}"
        return f"{self.model} at epoch {self.epoch}" + (f" ({self.control})" if self.control else "")


class MissingComparisonError(LookupError):
    """The run has no row for a pair of representations."""


def subtract_contrasts(first: Contrast, second: Contrast) -> Contrast:
    """Return `first` - `second`, paired by seed and episode."""
    return lambda seed: first(seed) - second(seed)


def _iterate_pairs(rows: pd.DataFrame) -> Iterator[tuple[RepresentationId, RepresentationId, Any]]:
    rows = rows.dropna(subset="value")
    for row in rows.astype(object).where(rows.notna(), None).itertuples(index=False):
        a = RepresentationId(row.a_model, row.a_epoch, row.a_space, row.a_seed, row.a_control)
        yield a, RepresentationId(row.b_model, row.b_epoch, row.b_space, row.b_seed, row.b_control), row


class AlignmentResults:
    """The comparisons of one environment. Both representations share a training seed unless one sets it."""

    def __init__(self, data: CellData, env: str) -> None:
        self.data, self.env, self.seeds = data, env, data.sweep.get_seeds(env)
        self._main_rows: dict[tuple[RepresentationId, RepresentationId, str], Any] = {}
        self._dynamics_rows: dict[tuple[RepresentationId, RepresentationId], Any] = {}
        self._rows_by_pair: dict[tuple[RepresentationId, RepresentationId], list[Any]] = defaultdict(list)
        self._epochs: dict[str, set[int]] = defaultdict(set)
        pooling, alignment = data.sweep.align.pooling, data.get_table(tables.ALIGNMENT)
        for a, b, row in _iterate_pairs(alignment[alignment["env"] == env]):
            if row.neighbours == "all":
                self._rows_by_pair[a, b].append(row)
            if row.null_mean is not None and row.pooling == pooling:
                self._main_rows[a, b, row.neighbours] = self._main_rows[b, a, row.neighbours] = row
                if a.epoch is not None and a.control is None:
                    self._epochs[row.a_model].add(int(a.epoch))
        dynamics = data.get_table(tables.DYNAMICS)
        dynamics = dynamics[
            (dynamics["env"] == env) & (dynamics["pooling"] == pooling) & dynamics["layer"].isna()
        ]
        # Neighbors in the query's episode are temporally adjacent, so they are excluded if possible.
        if (from_other_episodes := dynamics["neighbours"] == OTHER_EPISODES).any():
            dynamics = dynamics[from_other_episodes]
        for a, b, row in _iterate_pairs(dynamics):
            self._dynamics_rows[a, b] = self._dynamics_rows[b, a] = row

    @property
    def is_empty(self) -> bool:
        """Whether the environment has no m-kNN result yet."""
        return not self._main_rows

    @property
    def has_dynamics(self) -> bool:
        """Whether dynamics alignment is measured in this environment, finished or not."""
        return bool(self._dynamics_rows or self.data.find_incomplete_jobs(tables.DYNAMICS, env=self.env))

    def get_final(self, model: str, control: str | None = None) -> RepresentationId:
        """Return the hidden states of `model`, or of its `control` model, at its final epoch."""
        return RepresentationId(model, self.data.get_final_epoch(self.env, model), control=control)

    def list_epochs(self, model: str) -> list[int]:
        """Return the measured epochs of `model`, up to its final one."""
        return sorted(e for e in self._epochs[model] if e <= self.data.get_final_epoch(self.env, model))

    def find_replicate_seed(self, model: str) -> int | None:
        """Return the second seed with which `model` was trained, if any."""
        seeds = (row["seed"] for row in self.data.models if (row["env"], row["model"]) == (self.env, model))
        return next((seed for seed in seeds if seed != self.data.first_seed), None)

    def summarize_pair(self, a: RepresentationId, b: RepresentationId, neighbors: str = "all") -> Row:
        """Return m-kNN with its interval and null distribution over seeds; empty if no seed has it."""
        seeds = self.seeds if a.seed is None else self.seeds[:1]
        keys = ((a.bind_seed(seed), b.bind_seed(seed), neighbors) for seed in seeds)
        if not (rows := [self._main_rows[key] for key in keys if key in self._main_rows]):
            return {}
        statistic = combine_seed_estimates([Estimate(row.value, row.influence) for row in rows])
        return statistic.compute_effect().clip(0, 1)._asdict() | {
            "null_mean": np.mean([row.null_mean for row in rows]),
            "null_95": max(row.null_95 for row in rows),
            "p_value": max(row.p_value for row in rows),
            "seeds": len(rows),
        }

    def get_detail_rows(self, a: RepresentationId, b: RepresentationId) -> pd.DataFrame:
        """Return the first seed's rows for every metric, k, pooling and pair of layers."""
        seed = self.data.first_seed
        rows = self._rows_by_pair.get((a.bind_seed(seed), b.bind_seed(seed)), [])
        frame = pd.DataFrame(rows, columns=list(tables.ALIGNMENT.columns))
        return frame.astype(dict.fromkeys(("value", "low", "high"), float))

    def get_estimate(
        self, a: RepresentationId, b: RepresentationId, seed: int, neighbors: str = "all"
    ) -> Estimate:
        """Return the m-kNN of `a` and `b` at `seed`, or raise `MissingComparisonError`."""
        if (row := self._main_rows.get((a.bind_seed(seed), b.bind_seed(seed), neighbors))) is None:
            raise MissingComparisonError(f"{a} was not compared with {b}")
        return Estimate(row.value, row.influence)

    def collect_estimates(self, contrast: Contrast) -> list[Estimate]:
        """Return `contrast` at each seed that has all of its terms."""
        estimates = []
        for seed in self.seeds:
            with contextlib.suppress(MissingComparisonError):
                estimates.append(contrast(seed))
        return estimates

    def build_mean(
        self, representations: Sequence[RepresentationId], other: RepresentationId, neighbors: str = "all"
    ) -> Contrast:
        """Return the mean m-kNN of `representations` with `other`."""
        return lambda seed: average_estimates(
            [self.get_estimate(a, other, seed, neighbors) for a in representations]
        )

    def build_anchored(
        self, models: Sequence[str], anchor: str, epoch: int | None = None, neighbors: str = "all"
    ) -> Contrast:
        """Return the mean m-kNN of `models` at `epoch` (default: final) with `anchor` at its final epoch."""
        representations = [self.get_final(m) if epoch is None else RepresentationId(m, epoch) for m in models]
        return self.build_mean(representations, self.get_final(anchor), neighbors)

    def build_increase(
        self,
        models: Sequence[str],
        anchor: str,
        start_epoch: int = FIRST_TRAINED_EPOCH,
        end_epoch: int | None = None,
    ) -> Contrast:
        """Return the paper's measure of convergence: the change in anchored m-kNN between two epochs."""
        return subtract_contrasts(
            self.build_anchored(models, anchor, end_epoch), self.build_anchored(models, anchor, start_epoch)
        )

    def build_gain(self, models: Sequence[str], anchor: str, neighbors: str = "all") -> Contrast:
        """Return the m-kNN of trained pairs minus that of untrained pairs."""
        untrained = [RepresentationId(model, 0) for model in models]
        return subtract_contrasts(
            self.build_anchored(models, anchor, None, neighbors),
            self.build_mean(untrained, RepresentationId(anchor, 0), neighbors),
        )

    def build_dynamics(self, models: Sequence[str], anchor: str, condition: str = "trained") -> Contrast:
        """Return the mean dynamics alignment of `models` with `anchor`.

        `condition` applies to both models: "trained", "untrained" or "shuffled_actions".
        """

        def get_representation(model: str, seed: int) -> RepresentationId:
            final = self.get_final(model, SHUFFLED_ACTIONS if condition == SHUFFLED_ACTIONS else None)
            return (final._replace(epoch=0) if condition == "untrained" else final).bind_seed(seed)

        def get_pair_estimate(model: str, seed: int) -> Estimate:
            a, b = get_representation(model, seed), get_representation(anchor, seed)
            if (row := self._dynamics_rows.get((a, b))) is None:
                raise MissingComparisonError(f"{a} has no dynamics alignment with {b}")
            return Estimate(row.value, row.influence)

        return lambda seed: average_estimates([get_pair_estimate(model, seed) for model in models])

    def get_dynamics_upper_bound(self, anchor: str) -> list[Estimate]:
        """Return the dynamics alignment of each measured pair of differently seeded runs of `anchor`."""
        final = self.get_final(anchor)
        return [
            Estimate(row.value, row.influence)
            for (a, b), row in self._dynamics_rows.items()
            if a._replace(seed=None) == b._replace(seed=None) == final and (a.seed or 0) < (b.seed or 0)
        ]
