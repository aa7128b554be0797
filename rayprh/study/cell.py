"""Build the jobs of one grid cell. A sweep without a grid has one cell."""

from collections.abc import Callable
from typing import Any

from rayprh.config import EncoderSpec, FeatureSpec, Sweep
from rayprh.stages.job import Job
from rayprh.store import Store
from rayprh.study.alignment import AlignmentBuilder, get_anchor_names
from rayprh.study.cost_model import EncoderSize
from rayprh.study.env_data import EnvData, add_env_data, read_import_record
from rayprh.study.feature_storage import allocate_feature_storage
from rayprh.study.features import add_features, get_encoder_size
from rayprh.study.graph import Graph
from rayprh.study.models import ModelJobs, add_checkpoint, add_model, add_pretrained_model
from rayprh.study.planning import add_baselines, add_model_plans
from rayprh.study.predictions import add_predictions
from rayprh.study.stitching import add_stitches

type EncoderResolver = Callable[[str, FeatureSpec | None], EncoderSpec]


class Cell:
    """One combination of a grid's axis values. Constructing it adds its jobs to `graph`.

    Attributes:
        axes: The value of each axis, by dotted key.
        sweep: The settings with those values applied.
        datasets: The data of each environment.
        encoders: The pinned encoders, by name.
        models: Every trained, pretrained or imported model.
    """

    def __init__(
        self,
        axes: dict[str, Any],
        sweep: Sweep,
        graph: Graph,
        store: Store,
        resolve_encoder: EncoderResolver,
        must_resolve: bool,
    ) -> None:
        self.axes, self.sweep = axes, sweep
        self._graph, self._store, self._resolve_encoder = graph, store, resolve_encoder
        self.datasets = [
            add_env_data(graph, env, config, store, graph.directory) for env, config in sweep.worlds.items()
        ]
        encoder_names = dict.fromkeys(map(sweep.get_encoder_name, (*sweep.encoders, *sweep.models)))
        self.encoders = {name: resolve_encoder(name, sweep.features) for name in encoder_names}
        self._encoder_sizes = {
            name: get_encoder_size(name, spec, store, must_resolve) for name, spec in self.encoders.items()
        }
        training_encoders = map(sweep.get_encoder_name, sweep.trained_model_names)
        training_sizes = {name: self._encoder_sizes[name] for name in training_encoders}
        self._stored_shard_counts = allocate_feature_storage(sweep, self.datasets, training_sizes, store)
        self.models: list[ModelJobs] = []
        for env_data in self.datasets:
            self._add_env_jobs(env_data)

    def _add_features(self, env_data: EnvData, model_name: str) -> tuple[Job, EncoderSize]:
        name = self.sweep.get_encoder_name(model_name)
        size, shard_count = self._encoder_sizes[name], self._stored_shard_counts.get((env_data.env, name))
        encoder = self.encoders[name].model_copy(update={"whole_frame": env_data.whole_frame})
        return add_features(self._graph, self.sweep, env_data, name, encoder, size, shard_count), size

    def _add_trained_model(self, env_data: EnvData, name: str, seed: int) -> ModelJobs:
        return add_model(self._graph, self.sweep, env_data, name, seed, *self._add_features(env_data, name))

    def _add_imported_model(self, env_data: EnvData, name: str) -> ModelJobs:
        record = read_import_record(self._store, "checkpoint", name)
        output = "pooled" if record["architecture"]["tokens"] == 1 else "patches"
        encoder = self._resolve_encoder(record["encoder"], None)
        encoder = encoder.model_copy(update={"preprocessing": "dino_wm", "output": output})
        return add_checkpoint(self._graph, self.sweep, env_data, name, record, encoder)

    def _add_env_jobs(self, env_data: EnvData) -> None:
        sweep, graph, seeds = self.sweep, self._graph, self.sweep.get_seeds(env_data.env)
        trained_names = sweep.trained_model_names
        models = [self._add_trained_model(env_data, name, seed) for seed in seeds for name in trained_names]
        models += [
            add_pretrained_model(graph, sweep, env_data, name, *self._add_features(env_data, name))
            for name, config in sweep.models.items()
            if config.pretrained
        ]
        models += [self._add_imported_model(env_data, name) for name in env_data.config.checkpoints]
        anchors = [name for name in get_anchor_names(sweep, env_data.env) if name in trained_names]
        seed_replicates = [model for model in models if model.name in anchors and model.seed in seeds[1:2]]
        if len(seeds) == 1 and sweep.controls.second_seed:
            seed_replicates = [self._add_trained_model(env_data, name, seeds[0] + 1) for name in anchors]
        self.models += dict.fromkeys([*models, *seed_replicates])
        if env_data.simulator:
            add_baselines(graph, sweep, env_data)
            for model in models:
                add_model_plans(graph, sweep, model)
        for model in models:
            add_predictions(graph, sweep, model)
        AlignmentBuilder(graph, sweep, env_data).add(models, seed_replicates)
        for seed in seeds[: sweep.stitch.seeds]:
            add_stitches(graph, sweep, env_data.env, {m.name: m for m in models if m.seed == seed})
