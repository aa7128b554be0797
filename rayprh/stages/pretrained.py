"""The pretrained stage: validate and store a plugin's externally trained model."""

from rayprh.config import ModelSpec
from rayprh.config.base import Spec
from rayprh.config.environment import WindowSpec
from rayprh.plugins import Plugin
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.train import infer_architecture


class PretrainedJobSpec(Spec):
    """A plugin whose constructor loads its weights and sets its normalizer."""

    windows: WindowSpec
    model: ModelSpec
    plugin: Plugin


def compute_partitions(job: Job[PretrainedJobSpec], partitions: list[str], context: StageContext) -> None:
    """Construct the model, check it against the protocol, and store it as a checkpoint."""
    import torch

    from rayprh.models import build_model
    from rayprh.models.checker import require_valid_model
    from rayprh.models.checkpoint import serialize_model
    from rayprh.stages.features import FeatureLoader

    spec = job.spec
    features = FeatureLoader(job.inputs["features"], spec.windows, context)
    architecture = infer_architecture(spec.model, spec.windows, features)
    torch.manual_seed(0)
    model = build_model(architecture, spec.plugin)
    require_valid_model(model, rollout_steps=None)
    context.get_artifact(job).write(partitions[0], serialize_model(model))


STAGE = Stage("pretrained", version=1, run=compute_partitions, startup_seconds=2.0)
