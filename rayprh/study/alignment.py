"""The alignment jobs of one environment: which representations are compared, and by which measures."""

from collections.abc import Iterator, Sequence
from typing import Any

from rayprh.config import Sweep
from rayprh.config.base import format_suggestion
from rayprh.errors import InputError
from rayprh.stages import align, dynamics, eigenmap, probe
from rayprh.stages.align import AlignJobSpec, DetailedAlignJobSpec, PairSpec
from rayprh.stages.eigenmap import EigenmapJobSpec
from rayprh.stages.flat_graphs import FLATTEN
from rayprh.stages.hidden import ENCODER_PARTITION
from rayprh.stages.job import Job
from rayprh.stages.probe import ProbeJobSpec
from rayprh.study import cost_model
from rayprh.study.comparisons import ComparisonGroup
from rayprh.study.env_data import EnvData
from rayprh.study.graph import Graph
from rayprh.study.interchange import add_interchange_tests
from rayprh.study.models import ModelJobs, add_shuffled_model
from rayprh.study.representations import (
    RepresentationBuilder,
    Representations,
    get_final_partition,
    list_checkpoints,
)


def get_anchor_names(sweep: Sweep, env: str) -> tuple[str, ...]:
    """Return the names of the models that the report may select as the anchor of `env`."""
    names = sweep.get_model_names(env)
    if sweep.anchor == "best":
        return names
    return (sweep.anchor if sweep.anchor in names else names[0],)


class AlignmentBuilder:
    """Adds the jobs of `sweep.align`, and of the related `sweep.controls`, for one environment.

    Raises:
        InputError: The settings exceed the held-out data, or name an unknown environment.
    """

    def __init__(self, graph: Graph, sweep: Sweep, env_data: EnvData) -> None:
        self._graph, self._sweep, self._env = graph, sweep, env_data.env
        self._builder = RepresentationBuilder(graph, sweep, env_data)
        self._pair_settings: dict[str, Any] = {"samples": self._builder.sample_count, "k": sweep.align.k}
        self._anchor_names = get_anchor_names(sweep, env_data.env)
        self._models: list[ModelJobs] = []
        self._shuffled_models: dict[ModelJobs, ModelJobs] = {}
        self._representations: dict[ModelJobs, Representations] = {}
        self._references: Representations = {}

    def add(self, models: Sequence[ModelJobs], seed_replicates: Sequence[ModelJobs]) -> None:
        """Add every measurement of `models`. `seed_replicates` are anchors trained with a second seed."""
        config, builder = self._sweep.align, self._builder
        self._models = list(dict.fromkeys([*models, *seed_replicates]))
        for model in self._models:
            representations = builder.add_hidden_states(model, (ENCODER_PARTITION, *model.weights.partitions))
            if later := model.later_weights:
                representations |= builder.add_hidden_states(model, later.partitions, weights=later)
            self._representations[model] = representations
        self._references = builder.add_references()
        self._add_shuffled_models(models)

        anchor_pairs = list(self._iterate_anchor_pairs(models, seed_replicates))
        main_pairs = [(model, anchor) for model, anchor in anchor_pairs if anchor.name in self._anchor_names]
        for model in models:
            if model.seed == self._sweep.seeds[0]:
                self._add_eigenmaps(model)
        self._add_pooled_comparisons(models, anchor_pairs)
        self._add_detailed_comparisons(main_pairs)
        if config.flatten:
            self._add_flattened_comparisons(main_pairs)
        if config.dynamics:
            self._add_dynamics_alignment(anchor_pairs, config.pooling)
        if config.dynamics and config.flatten:
            self._add_dynamics_alignment(main_pairs, FLATTEN)
        if config.probes:
            for model in (*models, *self._shuffled_models.values()):
                self._add_probes(model)
        if self._sweep.controls.interchange:
            add_interchange_tests(builder, models, self._shuffled_models)

    def _add_shuffled_models(self, models: Sequence[ModelJobs]) -> None:
        controls, envs = self._sweep.controls, self._sweep.worlds
        selected_envs = tuple(envs) if controls.shuffled_worlds is None else controls.shuffled_worlds
        for env in selected_envs:
            if env not in envs:
                raise InputError(f"invalid controls.shuffled_worlds={env!r}; {format_suggestion(env, envs)}")
        for model in models if controls.shuffled_actions and self._env in selected_envs else ():
            if shuffled := add_shuffled_model(self._graph, self._sweep, model):
                self._shuffled_models[model] = shuffled
                partitions = list_checkpoints(shuffled, 1)
                self._representations[shuffled] = self._builder.add_hidden_states(shuffled, partitions)

    def _iterate_anchor_pairs(
        self, models: Sequence[ModelJobs], seed_replicates: Sequence[ModelJobs]
    ) -> Iterator[tuple[ModelJobs, ModelJobs]]:
        """Pair each anchor with every model of its seed, itself included, and with its seed replicates."""
        for anchor in models:
            if anchor.name in (*self._anchor_names, *self._sweep.align.other_anchors):
                yield from ((model, anchor) for model in models if model.seed == anchor.seed)
                if anchor.seed == self._sweep.seeds[0]:
                    yield from ((model, anchor) for model in seed_replicates if model.name == anchor.name)

    def _list_shuffled_pairs(
        self, pairs: Sequence[tuple[ModelJobs, ModelJobs]]
    ) -> list[tuple[ModelJobs, ModelJobs]]:
        shuffled = self._shuffled_models
        return [
            (shuffled[model], shuffled[anchor])
            for model, anchor in pairs
            if model in shuffled and anchor in shuffled and model.name != anchor.name
        ]

    def _create_align_batch(self, pooling: Any, label_suffix: str = "") -> ComparisonGroup:
        spec = AlignJobSpec(**self._pair_settings, pooling=pooling, null_draws=self._sweep.align.null_draws)
        return ComparisonGroup(align.STAGE, spec, 0.2, label_suffix)

    def _add_pooled_comparisons(
        self, models: Sequence[ModelJobs], anchor_pairs: Sequence[tuple[ModelJobs, ModelJobs]]
    ) -> None:
        batch = self._create_align_batch(self._sweep.align.pooling)
        for model in models:
            representations = self._representations[model]
            for representation in representations.values():
                for baseline in (representations[ENCODER_PARTITION], *self._references.values()):
                    batch.add_pair(representation, baseline)
        for model, anchor in (*anchor_pairs, *self._list_shuffled_pairs(anchor_pairs)):
            anchor_representations = self._representations[anchor]
            for partition, representation in self._representations[model].items():
                if representation.epoch is not None:
                    batch.add_pair(representation, anchor_representations[get_final_partition(anchor)])
                # Equal epochs, and encoder against encoder.
                batch.add_pair(representation, anchor_representations.get(partition))
        batch.add_jobs(self._graph, "alignment", {"env": self._env})

    def _add_detailed_comparisons(self, pairs: Sequence[tuple[ModelJobs, ModelJobs]]) -> None:
        from rayprh.metrics import METRICS

        spec = DetailedAlignJobSpec(
            **self._pair_settings,
            pooling=self._sweep.align.pooling,
            other_k=self._builder.other_k,
            metrics=tuple(name for name in METRICS if name != "mutual_knn"),
        )
        batch = ComparisonGroup(align.STAGE, spec, 1.5, " (in detail)")
        for model, anchor in pairs:
            if anchor.seed == self._sweep.seeds[0]:
                for name, anchor_name in _pair_checkpoints(model, anchor):
                    batch.add_pair(
                        self._representations[model][name], self._representations[anchor][anchor_name]
                    )
        batch.add_jobs(self._graph, "alignment", {"env": self._env})

    def _add_flattened(self, representations: Representations, partitions: Sequence[str]) -> Representations:
        return self._builder.add_flattened(
            [representations[name] for name in partitions if name in representations]
        )

    def _add_flattened_states(self, model: ModelJobs) -> Representations:
        return self._add_flattened(
            self._representations[model], (ENCODER_PARTITION, *_list_endpoint_checkpoints(model))
        )

    def _add_flattened_comparisons(self, pairs: Sequence[tuple[ModelJobs, ModelJobs]]) -> None:
        batch = self._create_align_batch(FLATTEN, " (flattened)")
        for model, anchor in (*pairs, *self._list_shuffled_pairs(pairs)):
            flattened, anchor_flattened = (
                self._add_flattened_states(model),
                self._add_flattened_states(anchor),
            )
            for name, anchor_name in ((ENCODER_PARTITION,) * 2, *_pair_checkpoints(model, anchor)):
                batch.add_pair(flattened.get(name), anchor_flattened.get(anchor_name))
                batch.add_pair(flattened.get(name), self._references.get("state"))
        batch.add_jobs(self._graph, "alignment", {"env": self._env})

    def _add_dynamics_states(self, model: ModelJobs, pooling: str) -> tuple[Representations, Representations]:
        """Return the representations of `model` with the original and with the negated action."""
        negated = self._builder.add_hidden_states(
            model, _list_endpoint_checkpoints(model), negate_action=True
        )
        if pooling == FLATTEN:
            return self._add_flattened_states(model), self._add_flattened(
                negated, _list_endpoint_checkpoints(model)
            )
        return self._representations[model], negated

    def _add_dynamics_alignment(self, pairs: Sequence[tuple[ModelJobs, ModelJobs]], pooling: Any) -> None:
        """Add `pairs`, their shuffled-action controls, and each anchor against its other seeds."""
        anchors = dict.fromkeys(anchor for _, anchor in pairs if anchor.seed == self._sweep.seeds[0])
        seed_pairs = [
            (model, anchor) for anchor in anchors for model in self._models if model.name == anchor.name
        ]
        spec = PairSpec(**self._pair_settings, pooling=pooling)
        batch = ComparisonGroup(dynamics.STAGE, spec, 0.1, " (flattened)" if pooling == FLATTEN else "")
        for model, anchor in (*pairs, *seed_pairs, *self._list_shuffled_pairs(pairs)):
            if model is anchor:
                continue
            (a, a_negated), (b, b_negated) = (self._add_dynamics_states(m, pooling) for m in (model, anchor))
            for name, anchor_name in _pair_checkpoints(model, anchor):
                batch.add_pair(
                    a[name],
                    b[anchor_name],
                    a_negated_graphs=a_negated[name].graphs,
                    b_negated_graphs=b_negated[anchor_name].graphs,
                )
        batch.add_jobs(self._graph, "dynamics", {"env": self._env})

    def _add_eigenmaps(self, model: ModelJobs) -> None:
        partitions, representations = model.weights.partitions, self._representations[model]
        job = self._graph.add(
            Job(
                eigenmap.STAGE,
                model.label,
                EigenmapJobSpec(pooling=self._sweep.align.pooling),
                partitions,
                {"vectors": representations[partitions[0]].vectors},
                cost_model.estimate_analysis_cost(self._builder.sample_count, len(partitions), 0.2),
                tags=model.job_tags,
            )
        )
        columns = {name: {"epoch": representations[name].epoch} for name in partitions}
        self._graph.register_table_rows("eigenmaps", job, model.tags, columns)

    def _add_probes(self, model: ModelJobs) -> None:
        representations = self._representations[model]
        partitions = tuple(
            name
            for name in (ENCODER_PARTITION, *_list_endpoint_checkpoints(model))
            if name in representations
        )
        seconds = (
            0.1 * model.size.spec.depth * max(1.0, min(model.size.architecture.hidden_dim, 1000) / 250) ** 2
        )
        job = self._graph.add(
            Job(
                probe.STAGE,
                model.label,
                ProbeJobSpec(pooling=self._sweep.align.pooling),
                partitions,
                {"data": model.env_data.data, "vectors": representations[partitions[-1]].vectors},
                cost_model.estimate_analysis_cost(self._builder.sample_count, len(partitions), seconds),
                tags=model.job_tags,
            )
        )
        columns = {name: {"epoch": representations[name].epoch} for name in partitions}
        self._graph.register_table_rows("probes", job, model.tags | {"control": model.control}, columns)


def _list_endpoint_checkpoints(model: ModelJobs) -> list[str]:
    """Return the untrained and final checkpoints. A control's untrained weights equal its model's."""
    return list_checkpoints(model) if model.control else list_checkpoints(model, 0)


def _pair_checkpoints(model: ModelJobs, anchor: ModelJobs) -> list[tuple[str, str]]:
    """Pair the untrained checkpoints, if both models have one, and the final checkpoints."""
    untrained = zip(
        _list_endpoint_checkpoints(model)[:-1], _list_endpoint_checkpoints(anchor)[:-1], strict=False
    )
    return [*untrained, (get_final_partition(model), get_final_partition(anchor))]
