"""Alignment between the final checkpoints of models in different grid cells."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

from rayprh.config import Sweep
from rayprh.stages import align
from rayprh.stages.align import AlignJobSpec
from rayprh.stages.collect import CollectJobSpec
from rayprh.stages.job import Job
from rayprh.stages.subset import SubsetJobSpec
from rayprh.study.comparisons import ComparisonGroup
from rayprh.study.env_data import EnvData
from rayprh.study.graph import Graph
from rayprh.study.models import ModelJobs
from rayprh.study.representations import RepresentationBuilder, get_final_partition

MAX_ALL_PAIRS_CELL_COUNT = 12  # With more cells, each is compared only with the last.


class GridCell(NamedTuple):
    """One cell's resolved settings and its models."""

    sweep: Sweep
    models: Sequence[ModelJobs]


class SkippedPair(NamedTuple):
    """Two models, by cell index and label, that have no held-out samples in common."""

    a_cell: int
    b_cell: int
    a_label: str
    b_label: str
    reason: str


def _get_split_id(job: Job) -> tuple[str, float | None]:
    """Return a value that is equal for datasets whose splits come from the same source episodes."""
    if isinstance(job.spec, SubsetJobSpec):
        return job.inputs["source"].key, job.spec.held_out
    return job.key, None


def _is_held_out(evaluation: EnvData, training: EnvData) -> bool:
    """Return whether models trained on `training` can be measured on the held-out split of `evaluation`."""
    if evaluation.simulator != training.simulator:
        return False
    if _get_split_id(evaluation.data) == _get_split_id(training.data):
        return True
    if not all(isinstance(env_data.data.spec, CollectJobSpec) for env_data in (evaluation, training)):
        return False
    # A collected episode is seeded by its index, and the held-out episodes have the highest indices.
    return _count_training_episodes(evaluation) >= _count_training_episodes(training)


def _count_training_episodes(env_data: EnvData) -> int:
    return sum(len(lengths) for shard, lengths in env_data.lengths.items() if shard.startswith("train"))


def _find_features(cell: GridCell, model: ModelJobs) -> tuple[EnvData, Job] | None:
    """Return a dataset of `cell` on which `model` can be measured, and its features under that encoder."""
    for other in cell.models:
        env_data = other.env_data
        if (
            (env_data.env, env_data.windows) == (model.env_data.env, model.env_data.windows)
            and other.features.spec == model.features.spec
            and _is_held_out(env_data, model.env_data)
        ):
            return env_data, other.features
    return None


def _pair_models(
    first: Sequence[ModelJobs], second: Sequence[ModelJobs]
) -> list[tuple[ModelJobs, ModelJobs]]:
    """Pair models by name and by seed. An attribute on which no pair agrees is an axis, and is ignored."""
    pairs = list(product(first, second))
    pairs = [(a, b) for a, b in pairs if a.name == b.name] or pairs
    return [(a, b) for a, b in pairs if a.seed == b.seed] or pairs


def _get_checkpoint_id(model: ModelJobs) -> tuple[str, int]:
    return model.weights.key, model.epoch


def _iterate_pairs(cells: Sequence[GridCell], env: str) -> Iterator[tuple[int, int, ModelJobs, ModelJobs]]:
    """Yield cell indices and models. Of cells that have the same models in `env`, only the first is used."""
    distinct_cells: dict[frozenset[tuple[str, int]], tuple[int, list[ModelJobs]]] = {}
    for index, cell in enumerate(cells):
        if models := [model for model in cell.models if model.env_data.env == env]:
            distinct_cells.setdefault(frozenset(map(_get_checkpoint_id, models)), (index, models))
    entries = list(distinct_cells.values())
    is_large = len(entries) > MAX_ALL_PAIRS_CELL_COUNT
    for (a_index, a_models), (b_index, b_models) in (
        product(entries[:-1], entries[-1:]) if is_large else combinations(entries, 2)
    ):
        for a, b in _pair_models(a_models, b_models):
            if _get_checkpoint_id(a) != _get_checkpoint_id(b):
                yield a_index, b_index, a, b


def _add_pair(graph: Graph, cells: Sequence[GridCell], a: ModelJobs, b: ModelJobs, columns: dict) -> bool:
    """Compare `a` and `b` on the largest dataset that is held out from both. Return whether one exists."""
    candidates = []
    for cell in cells:
        if (first := _find_features(cell, a)) and (second := _find_features(cell, b)):
            candidates.append((cell.sweep, first[0], first[1], second[1]))
    if not candidates:
        return False
    sweep, env_data, *features = max(candidates, key=lambda candidate: candidate[1].count_windows("train"))
    builder, config = RepresentationBuilder(graph, sweep, env_data), sweep.align
    spec = AlignJobSpec(
        samples=builder.sample_count, k=config.k, pooling=config.pooling, null_draws=config.null_draws
    )
    representations = [
        builder.add_hidden_states(model, [get_final_partition(model)], features=job)[
            get_final_partition(model)
        ]
        for model, job in zip((a, b), features, strict=True)
    ]
    batch = ComparisonGroup(align.STAGE, spec, 0.2, f" (cells {columns['a_cell']} and {columns['b_cell']})")
    batch.add_pair(representations[0], representations[1])
    batch.add_jobs(graph, "grid_alignment", columns)
    return True


def add_grid_alignment(graph: Graph, cells: Sequence[GridCell]) -> list[SkippedPair]:
    """Add the jobs of the `grid_alignment` table for `cells`, and return the pairs that were skipped."""
    skipped_pairs = []
    for env in dict.fromkeys(model.env_data.env for cell in cells for model in cell.models):
        for a_cell, b_cell, a, b in _iterate_pairs(cells, env):
            if not _add_pair(graph, cells, a, b, {"env": env, "a_cell": a_cell, "b_cell": b_cell}):
                reason = (
                    "their history or frameskip differs"
                    if a.env_data.windows != b.env_data.windows
                    else "no cell has held-out episodes that neither was trained on, with features for both"
                )
                skipped_pairs.append(SkippedPair(a_cell, b_cell, a.label, b.label, reason))
    return skipped_pairs
