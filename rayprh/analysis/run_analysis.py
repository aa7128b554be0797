"""The results of one grid cell, indexed once for the claim tests and the report."""

from collections.abc import Iterator

from rayprh.analysis.alignment_results import AlignmentResults
from rayprh.analysis.planning_results import PlanningResults
from rayprh.analysis.run_data import CellData


class CellAnalysis:
    """A cell's `data`, its `planning` results, and its `alignment` results by environment."""

    def __init__(self, data: CellData) -> None:
        self.data = data
        self.planning = PlanningResults(data)
        self.alignment = {env: AlignmentResults(data, env) for env in data.envs}

    def iterate_models(self) -> Iterator[tuple[AlignmentResults, str]]:
        """Yield each environment's alignment results with each of its model names."""
        for env, results in self.alignment.items():
            for model in self.data.sweep.get_model_names(env):
                yield results, model

    def iterate_anchor_pairs(self) -> Iterator[tuple[AlignmentResults, str, str]]:
        """Yield (results, model, anchor) for each model other than its environment's anchor."""
        for results, model in self.iterate_models():
            if model != (anchor := self.planning.get_anchor(results.env)):
                yield results, model, anchor
