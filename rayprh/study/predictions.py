"""Jobs that measure open-loop rollouts, and decode them into images."""

from rayprh.config import Sweep
from rayprh.config.environment import WindowSpec
from rayprh.stages import decode, decoder, rollout
from rayprh.stages.decode import DecodeJobSpec
from rayprh.stages.decoder import DecoderJobSpec
from rayprh.stages.job import CostEstimate, Job, JobTags
from rayprh.stages.rollout import RolloutJobSpec
from rayprh.store.partition_names import format_epoch_name
from rayprh.study.cost_model import SMALL_GPU_FRACTION
from rayprh.study.env_data import EnvData
from rayprh.study.graph import Graph
from rayprh.study.models import ModelJobs

_DECODER_STEP_FLOPS = 2e9  # Approximate, for one batch.


def _get_rollout_windows(sweep: Sweep, env_data: EnvData) -> WindowSpec:
    """Return windows of `predictions.horizon` steps, or of as many as the longest held-out episode has."""
    frameskip = env_data.config.frameskip
    max_length = max(max(lengths) for shard, lengths in env_data.lengths.items() if shard.startswith("val"))
    return WindowSpec(
        history=min(sweep.predictions.horizon, max_length // frameskip - 1), frameskip=frameskip
    )


def _add_decoder(graph: Graph, sweep: Sweep, model: ModelJobs) -> Job:
    config, env_data = sweep.predictions, model.env_data
    spec = DecoderJobSpec(
        steps=config.decoder_steps, frames=config.decoder_frames, image_size=config.image_size
    )
    job = Job(
        decoder.STAGE,
        f"{env_data.env}/{model.encoder_name}",
        spec,
        ("decoder",),
        {"data": env_data.data, "features": model.features},
        CostEstimate(flops=spec.steps * _DECODER_STEP_FLOPS, gpu_fraction=SMALL_GPU_FRACTION),
        tags=JobTags(env_data.env, model.encoder_name),
    )
    return graph.add(job)


def add_predictions(graph: Graph, sweep: Sweep, model: ModelJobs) -> None:
    """Add the rollout errors of `model`, and at the first seed its decoded rollouts, if enabled."""
    config, windows = sweep.predictions, _get_rollout_windows(sweep, model.env_data)
    inputs = {"data": model.env_data.data, "features": model.features, "model": model.weights}
    # Each job's partition has the name of the checkpoint that it reads.
    partitions, columns = (format_epoch_name(model.epoch),), model.tags | {"epoch": model.epoch}
    if config.samples:
        rollout_spec = RolloutJobSpec(windows=windows, samples=config.samples, precision=sweep.precision)
        cost = model.size.estimate_hidden_state_cost(config.samples * windows.history, 1)._replace(
            disk_bytes=0.0
        )
        job = Job(rollout.STAGE, model.label, rollout_spec, partitions, inputs, cost, tags=model.job_tags)
        graph.register_table_rows("rollout_errors", graph.add(job), columns)
    if config.decoder and model.seed == sweep.seeds[0]:
        decode_spec = DecodeJobSpec(windows=windows, examples=config.examples)
        cost = model.size.estimate_hidden_state_cost(config.examples * windows.history, 1)._replace(
            disk_bytes=0.0
        )
        inputs = inputs | {"decoder": _add_decoder(graph, sweep, model)}
        decode_job = Job(
            decode.STAGE, model.label, decode_spec, partitions, inputs, cost, tags=model.job_tags
        )
        graph.register_table_rows("decoded_rollouts", graph.add(decode_job), columns)
