"""Serialization of a world model as safetensors weights and a JSON architecture."""

import json
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from rayprh.config.architecture import Architecture
from rayprh.models.base import WorldModel
from rayprh.models.registry import build_model
from rayprh.plugins import Plugin
from rayprh.store.artifact import Artifact
from rayprh.store.cache_keys import serialize_spec

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return `tensors` in safetensors format. Tensors that share memory are stored separately."""
    return safetensors.torch.save(
        {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    )


def read_tensors(artifact: Artifact, partition: str, file_name: str) -> dict[str, Tensor]:
    """Read a safetensors file of `partition` onto the CPU."""
    return safetensors.torch.load(artifact.read(partition, file_name))


def serialize_model(model: WorldModel) -> dict[str, bytes]:
    """Return the contents of a model's files, by file name."""
    # An imported checkpoint's key hashes these bytes, so later settings are omitted at their legacy values.
    config = json.dumps(serialize_spec(model.architecture), indent=2)
    return {CONFIG_FILE: config.encode(), WEIGHTS_FILE: serialize_tensors(model.state_dict())}


def deserialize_model(files: Mapping[str, bytes], plugin: Plugin | None = None) -> WorldModel:
    """Invert `serialize_model`. The model is on the CPU, in evaluation mode.

    The files contain no code, so a plugin's model also requires `plugin`, as `build_model` does.
    """
    model = build_model(Architecture.model_validate_json(files[CONFIG_FILE]), plugin)
    model.load_state_dict(safetensors.torch.load(files[WEIGHTS_FILE]))
    return model.eval()


def read_model(artifact: Artifact, partition: str, plugin: Plugin | None = None) -> WorldModel:
    """Read the model stored in `partition`, as `deserialize_model` does."""
    files = {name: artifact.read(partition, name) for name in (CONFIG_FILE, WEIGHTS_FILE)}
    return deserialize_model(files, plugin)
