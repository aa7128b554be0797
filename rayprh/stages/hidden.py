"""A model's hidden states on the held-out samples: the last frame's tokens after each block, pooled.

A partition is a checkpoint of `inputs["model"]`, or `ENCODER_PARTITION` for the predictor's input features.
Shapes: L layers, B windows, P tokens, D features.
"""

import dataclasses
from typing import TYPE_CHECKING, Annotated

from rayprh.config.base import OmitFromKey, Precision
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import (
    SampleSpec,
    get_sample_ids,
    iterate_sample_batches,
    select_samples,
    write_vectors,
)

if TYPE_CHECKING:
    import torch

    from rayprh.data.windows import Batch
    from rayprh.models import WorldModel

ENCODER_PARTITION = "encoder"


class HiddenJobSpec(SampleSpec):
    """With `negate_action`, each window's last normalized action is negated."""

    precision: Precision
    negate_action: Annotated[bool, OmitFromKey(when=False)] = False


def load_eager_model(job: Job, partition: str, context: StageContext) -> "WorldModel":
    """Load a checkpoint without compilation or CUDA graphs, whose cost one pass would not amortize."""
    return dataclasses.replace(context, compile=False).load_model(job, partition)


def load_predictor(job: Job, partition: str, context: StageContext) -> "WorldModel | None":
    """Load the checkpoint `partition` of `job.inputs["model"]`. Return None for `ENCODER_PARTITION`."""
    return (
        None if partition == ENCODER_PARTITION else load_eager_model(job.inputs["model"], partition, context)
    )


def compute_tokens(model: "WorldModel | None", batch: "Batch", spec: HiddenJobSpec) -> "torch.Tensor":
    """Return the last frame's float32 tokens (L, B, P, D) after each block; without `model`, its features."""
    import torch

    from rayprh.kernels import autocast

    if model is None:
        return batch.visual[None, :, -1].float()
    with torch.no_grad():
        visual, proprio, actions = model.normaliser(*batch)
        if spec.negate_action:
            actions = torch.cat([actions[:, :-1], -actions[:, -1:]], dim=1)
        latent = model.latent(visual, proprio)
        with autocast(model.device, spec.precision):
            layers = [tokens[:, -1] for tokens in model.hidden_states(latent, actions)]
    return torch.stack(layers).float()


def compute_partitions(job: Job[HiddenJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store the mean-pooled and max-pooled tokens of each of `partitions`."""
    import torch

    from rayprh.stages.features import FeatureLoader

    features = FeatureLoader(job.inputs["features"], job.spec.windows, context)
    models = {partition: load_predictor(job, partition, context) for partition in partitions}
    selection = select_samples(features.dataset, job.spec)
    pooled: dict[str, list[torch.Tensor]] = {partition: [] for partition in partitions}
    for batch in iterate_sample_batches(features, selection):
        for partition, model in models.items():
            tokens = compute_tokens(model, batch, job.spec)
            pooled[partition].append(torch.stack([tokens.mean(dim=2), tokens.amax(dim=2)]).cpu())
    for partition in partitions:
        mean, maximum = torch.cat(pooled.pop(partition), dim=2).numpy()
        vectors = {"mean": mean, "max": maximum}
        write_vectors(context.get_artifact(job), partition, get_sample_ids(selection), vectors)


STAGE = Stage("hidden", version=1, run=compute_partitions, partitions_per_item=None, startup_seconds=2.0)
