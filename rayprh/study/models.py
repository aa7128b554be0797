"""The jobs that produce each model's weights: training, a pretrained plugin, or an imported checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rayprh.config import EncoderSpec, FeatureSpec, ModelSpec, Sweep, TrainSpec
from rayprh.config.base import Spec
from rayprh.errors import InputError
from rayprh.stages import pretrained, train
from rayprh.stages.encode import EncodeJobSpec
from rayprh.stages.job import IMPORTED_CHECKPOINT, CostEstimate, Job, JobTags, PartitionTags, Stage
from rayprh.stages.pretrained import PretrainedJobSpec
from rayprh.stages.train import TrainJobSpec
from rayprh.store.partition_names import format_epoch_name
from rayprh.study.cost_model import EncoderSize, ModelSize
from rayprh.study.env_data import EnvData
from rayprh.study.features import add_features
from rayprh.study.graph import Graph
from rayprh.study.model_plugins import resolve_model_plugin

_CHECKPOINT_WEIGHT_COPIES = 3  # The weights, and AdamW's two moments.


@dataclass(frozen=True, eq=False)
class ModelJobs:
    """One model in one environment at one seed.

    Attributes:
        name: The model's name in tables: that of an encoder, a `models` entry or a checkpoint.
        encoder_name: The name of the encoder that `features` uses.
        weights: The job that stores the weights of the measured epochs.
        epoch: The epoch that is used for planning and stitching.
        later_weights: The job that continues to `train.later_epochs`, if any.
        control: "shuffled_actions" for a control of the model with the same name and seed.
    """

    env_data: EnvData
    name: str
    seed: int
    size: ModelSize
    features: Job[EncodeJobSpec]
    weights: Job
    epoch: int
    encoder_name: str
    later_weights: Job | None = None
    control: str | None = None

    @property
    def label(self) -> str:
        """The name for display."""
        suffix = f"/{self.control}" if self.control else ""
        return f"{self.env_data.env}/{self.name}/seed{self.seed}{suffix}"

    @property
    def job_tags(self) -> JobTags:
        """The tags of this model's jobs."""
        return JobTags(self.env_data.env, self.name, self.seed)

    @property
    def tags(self) -> dict[str, Any]:
        """The columns that identify this model in a table."""
        return {"env": self.env_data.env, "model": self.name, "seed": self.seed}

    @property
    def is_trained(self) -> bool:
        """Whether the study trains this model, so that it has an epoch 0."""
        return self.weights.stage.name == train.STAGE.name

    @property
    def unstored_frame_count(self) -> int:
        """The number of frames that are encoded again in each epoch."""
        return self.env_data.count_frames_outside(self.features.partitions)


def _count_training_windows(env_data: EnvData, spec: TrainSpec) -> int:
    windows = env_data.windows.model_copy(
        update={"history": env_data.windows.history + spec.rollout_steps - 1}
    )
    window_count = sum(
        -(-windows.count_windows(length, env_data.frame_stride) // spec.window_stride)
        for shard, lengths in env_data.lengths.items()
        if shard.startswith("train")
        for length in lengths
    )
    if not window_count:
        raise InputError(
            f"train.rollout_steps={spec.rollout_steps} requires training episodes of at least "
            f"{(windows.history + 1) * windows.frameskip} steps, and {env_data.env} has none"
        )
    return window_count


def estimate_training_cost(
    env_data: EnvData, size: ModelSize, features: Job, spec: TrainSpec, epoch_count: int, copy_count: int
) -> CostEstimate:
    """Return the cost of training for `epoch_count` epochs, and of storing `copy_count` sets of weights.

    Raises:
        InputError: No training episode is long enough for `spec.rollout_steps`.
    """
    pass_count = _count_training_windows(env_data, spec) * spec.rollout_steps
    unstored_frame_count = env_data.count_frames_outside(features.partitions)
    return size.estimate_training_cost(
        pass_count, spec.batch_size, unstored_frame_count, epoch_count, copy_count
    )


def _build_weights_job(
    stage: Stage, label: str, spec: Spec, epochs: Sequence[int], tags: JobTags, **fields: Any
) -> Job:
    partitions = {format_epoch_name(epoch): PartitionTags(epoch) for epoch in epochs}
    return Job(stage, label, spec, tuple(partitions), tags=tags, partition_tags=partitions, **fields)


def add_model(
    graph: Graph, sweep: Sweep, env_data: EnvData, name: str, seed: int, features: Job, encoder: EncoderSize
) -> ModelJobs:
    """Add the training jobs of the model `name`, an encoder or an entry of `sweep.models`, at `seed`."""
    config, tags = sweep.train, JobTags(env_data.env, name, seed)
    model_spec, plugin = resolve_model_plugin(sweep.get_model_spec(name), graph)
    size = ModelSize(encoder, model_spec, env_data.config.history)
    spec = TrainJobSpec(
        windows=env_data.windows,
        model=model_spec,
        train=config.build_spec(),
        seed=seed,
        precision=sweep.precision,
        plugin=plugin,
        independent_init=name in sweep.models,
        checkpoint_seconds=config.checkpoint_seconds,
    )

    def add_training(label: str, epochs: list[int], previous_job: Job | None = None) -> Job:
        epoch_count = epochs[-1] - (config.epochs if previous_job else 0)
        copy_count = len(epochs) + _CHECKPOINT_WEIGHT_COPIES
        cost = estimate_training_cost(env_data, size, features, spec.train, epoch_count, copy_count)
        cost = cost._replace(replicas=sweep.resources.ddp.get(env_data.env, 1))
        inputs = {"data": env_data.data, "features": features}
        job = graph.add(
            _build_weights_job(
                train.STAGE, label, spec, epochs, tags, inputs=inputs, cost=cost, continues=previous_job
            )
        )
        columns = {"env": env_data.env, "model": name, "seed": seed}
        graph.register_table_rows("training", job, columns, {job.partitions[-1]: {}})
        return job

    label = f"{env_data.env}/{name}/seed{seed}"
    weights, later_weights = add_training(label, config.measured_epochs), None
    later_epochs = sorted(epoch for epoch in config.later_epochs if epoch > config.epochs)
    if later_epochs and name in (config.later_encoders or (name,)) and seed == sweep.seeds[0]:
        later_weights = add_training(f"{label}/later", later_epochs, weights)
    encoder_name = sweep.get_encoder_name(name)
    return ModelJobs(
        env_data, name, seed, size, features, weights, config.epochs, encoder_name, later_weights
    )


def add_shuffled_model(graph: Graph, sweep: Sweep, model: ModelJobs) -> ModelJobs | None:
    """Add a control that differs from `model` only in being trained on shuffled actions.

    Returns:
        The control, with weights at epochs 0 and `model.epoch`; None if the study does not train `model`.
    """
    if not model.is_trained:
        return None
    control = dataclasses.replace(model, later_weights=None, control="shuffled_actions")
    job = model.weights
    spec = job.spec.model_copy(update={"train": job.spec.train.model_copy(update={"shuffle_actions": True})})
    weights = _build_weights_job(
        train.STAGE, control.label, spec, (0, model.epoch), job.tags, inputs=job.inputs, cost=job.cost
    )
    return dataclasses.replace(control, weights=graph.add(weights))


def add_pretrained_model(
    graph: Graph, sweep: Sweep, env_data: EnvData, name: str, features: Job, encoder: EncoderSize
) -> ModelJobs:
    """Add the pretrained plugin `sweep.models[name]`. Tables list it at the first seed and `train.epochs`."""
    model_spec, plugin = resolve_model_plugin(sweep.get_model_spec(name), graph)
    assert plugin is not None
    spec = PretrainedJobSpec(windows=env_data.windows, model=model_spec, plugin=plugin)
    seed, epoch = sweep.seeds[0], sweep.train.epochs
    tags, inputs = JobTags(env_data.env, name, seed), {"data": env_data.data, "features": features}
    job = _build_weights_job(pretrained.STAGE, f"{env_data.env}/{name}", spec, [epoch], tags, inputs=inputs)
    size = ModelSize(encoder, model_spec, env_data.config.history)
    return ModelJobs(
        env_data, name, seed, size, features, graph.add(job), epoch, sweep.get_encoder_name(name)
    )


def add_checkpoint(
    graph: Graph, sweep: Sweep, env_data: EnvData, name: str, record: Mapping[str, Any], encoder: EncoderSpec
) -> ModelJobs:
    """Add the imported checkpoint that `record` describes. Tables list it at the first seed.

    Raises:
        InputError: The checkpoint's history, frameskip or action scale differs from the environment's.
    """
    shape, config = record["architecture"], env_data.config
    if (shape["history"], record["frameskip"]) != (config.history, config.frameskip):
        raise InputError(
            f"the checkpoint {name} has history {shape['history']} and frameskip {record['frameskip']}, "
            f"but {env_data.env} has {config.history} and {config.frameskip}"
        )
    if env_data.action_scale not in (None, record["action_scale"]):
        raise InputError(
            f"the checkpoint {name} was imported with --action-scale {record['action_scale']:g}, "
            f"but the data of {env_data.env} with {env_data.action_scale:g}"
        )
    encoder_size = EncoderSize.from_name(record["encoder"], FeatureSpec())._replace(
        tokens=shape["tokens"], width=shape["visual_dim"], is_estimated=False
    )
    features = add_features(graph, sweep, env_data, name, encoder, encoder_size)
    seed, epoch, label = sweep.seeds[0], record["epoch"], f"{env_data.env}/{name}"
    tags = JobTags(env_data.env, name, seed)
    job = _build_weights_job(IMPORTED_CHECKPOINT, label, Spec(), [epoch], tags, imported_key=record["key"])
    size = ModelSize(encoder_size, ModelSpec(**shape["model"]), config.history)
    return ModelJobs(env_data, name, seed, size, features, graph.add(job), epoch, record["encoder"])


def require_valid_plugin(model: ModelJobs, action_dim: int, proprio_dim: int) -> None:
    """Construct the plugin of `model` with the actual dimensions, and check it against the protocol.

    Args:
        model: A model whose architecture is FILE.py:CLASS.
        action_dim: The length of one environment step's action.
        proprio_dim: The length of the environment's proprio.

    Raises:
        InputError: Construction fails, or the model has violations, all of which the message lists.
    """
    from rayprh.models import Architecture, build_model
    from rayprh.models.checker import require_valid_model

    spec, encoder = model.weights.spec, model.size.encoder
    architecture = Architecture(
        tokens=encoder.tokens,
        visual_dim=encoder.width,
        proprio_dim=proprio_dim,
        action_dim=action_dim * spec.windows.frameskip,
        history=spec.windows.history,
        model=spec.model,
    )
    rollout_steps = spec.train.rollout_steps if model.is_trained else None
    require_valid_model(build_model(architecture, spec.plugin), rollout_steps)
