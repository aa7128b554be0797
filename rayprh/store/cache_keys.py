"""The serialization of settings into cache keys, which is part of the storage format."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from rayprh.config.base import OmitFromKey
from rayprh.store.artifact import compute_digest, to_canonical_json

_PLAN_FIELDS = "agent simulator planner frameskip horizon replans seed"
# The fields that each settings class had in format 1, as ATTRIBUTE or ATTRIBUTE:STORED_NAME.
# Rename a class or an attribute here together with its definition; never change a stored name.
_FORMAT_1_FIELDS = {
    "FeatureSpec": "patches grid",
    "EncoderSpec": "family source revision features output preprocessing random_weights",
    "SimulatorSpec": "name code",
    "WindowSpec": "history frameskip",
    "ModelSpec": "depth heads head_dim mlp_dim dropout embed_dim use_proprio "
    "standardise_features predict_change inner_width fixed_proprio",
    "TrainSpec": "batch_size learning_rate weight_decay shuffle_frames shuffle_actions",
    "PlannerSpec": "name candidates iterations elites correlation shrink momentum keep_elites",
    "ModelPolicySpec": "encoder partition:part alpha precision",
    "CollectJobSpec": "simulator episodes steps frame_stride held_out",
    "EncodeJobSpec": "encoder precision",
    "TrainJobSpec": "windows model train seed precision",
    "StitchJobSpec": "windows front_partition:front_part back_partition:back_part "
    "depth width epochs train seed precision",
    "PlanJobSpec": _PLAN_FIELDS,
    "DiagnoseJobSpec": f"{_PLAN_FIELDS} candidates",
    "SampleSpec": "windows samples",
    "HiddenJobSpec": "windows samples precision",
    "GraphsJobSpec": "k pooling",
    "EigenmapJobSpec": "layer k pooling",
    "AlignJobSpec": "samples k pooling null_draws",
    "DetailedAlignJobSpec": "samples k pooling other_k",
}
_STORED_NAMES = {
    class_name: {field.partition(":")[0]: field.rpartition(":")[2] for field in fields.split()}
    for class_name, fields in _FORMAT_1_FIELDS.items()
}


def _serialize_model(spec: BaseModel) -> dict[str, Any]:
    class_name, fields = type(spec).__name__, type(spec).model_fields
    stored_names = _STORED_NAMES.get(class_name, {})
    result = {stored: serialize_spec(getattr(spec, name)) for name, stored in stored_names.items()}
    for name, field in fields.items():
        if name in stored_names or field.exclude:
            continue
        marker = next((item for item in field.metadata if isinstance(item, OmitFromKey)), None)
        if marker is None and stored_names:
            raise TypeError(
                f"{class_name}.{name} is not a format-1 field: annotate it with OmitFromKey(when=VALUE), "
                "where VALUE reproduces the behavior without the field"
            )
        if marker is None or getattr(spec, name) != marker.when:
            result[name] = serialize_spec(getattr(spec, name))
    return result


def serialize_spec(value: Any) -> Any:
    """Convert settings to the JSON value that a cache key hashes.

    Format-1 fields keep their stored names. A later field is omitted while it has the value of its
    `OmitFromKey` annotation, and a field declared with `exclude=True` is always omitted.

    Raises:
        TypeError: A format-1 class has a later field without `OmitFromKey`.
    """
    if isinstance(value, BaseModel):
        return _serialize_model(value)
    if isinstance(value, Mapping):
        return {key: serialize_spec(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize_spec(item) for item in value]
    return value


def compute_cache_key(value: Any) -> str:
    """Return the 24 hexadecimal digits that identify `value`, a JSON value or a settings object."""
    return compute_digest(to_canonical_json(serialize_spec(value)))
