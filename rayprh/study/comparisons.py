"""Batching of representation pairs into comparison jobs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rayprh.stages.align import PairSpec
from rayprh.stages.job import Job, PartitionTags, Stage
from rayprh.study import cost_model
from rayprh.study.graph import Graph
from rayprh.study.representations import Representation


class ComparisonGroup:
    """Collects pairs that share a stage and settings. Pairs with equal inputs become one job.

    Args:
        stage: The align or dynamics stage.
        spec: The settings of every job.
        seconds_per_pair: The estimated cost for 1,000 samples.
        label_suffix: Appended to each job's label.
    """

    def __init__(self, stage: Stage, spec: PairSpec, seconds_per_pair: float, label_suffix: str = "") -> None:
        self._stage, self._spec = stage, spec
        self._seconds_per_pair, self._label_suffix = seconds_per_pair, label_suffix
        self._pairs: dict[tuple[tuple[str, Job], ...], dict[str, tuple[Representation, Representation]]] = (
            defaultdict(dict)
        )

    def add_pair(self, a: Representation | None, b: Representation | None, **extra_inputs: Job) -> None:
        """Compare `a` with `b`, unless one is None or they are the same representation."""
        if a and b and a != b:
            inputs = {
                "a_vectors": a.vectors,
                "a_graphs": a.graphs,
                "b_vectors": b.vectors,
                "b_graphs": b.graphs,
            }
            self._pairs[tuple((inputs | extra_inputs).items())][f"{a.partition}~{b.partition}"] = (a, b)

    def add_jobs(self, graph: Graph, table: str, columns: Mapping[str, Any]) -> None:
        """Add the jobs to `graph`, and register their rows in `table` with the additional `columns`."""
        for inputs, pairs in self._pairs.items():
            first_a, first_b = next(iter(pairs.values()))
            job = graph.add(
                Job(
                    self._stage,
                    f"{first_a.vectors.label} ~ {first_b.vectors.label}{self._label_suffix}",
                    self._spec,
                    tuple(pairs),
                    dict(inputs),
                    cost_model.estimate_analysis_cost(self._spec.samples, len(pairs), self._seconds_per_pair),
                    tags=first_a.vectors.tags,
                    partition_tags={
                        name: PartitionTags(inputs=(a.partition, b.partition))
                        for name, (a, b) in pairs.items()
                    },
                )
            )
            pair_columns = {name: a.get_columns("a") | b.get_columns("b") for name, (a, b) in pairs.items()}
            graph.register_table_rows(table, job, columns, pair_columns)
