"""Resumable training checkpoints: weights, optimizer state, metric history and position."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from rayprh.models.checkpoint import WEIGHTS_FILE, read_tensors, serialize_model, serialize_tensors
from rayprh.seeding import derive_seed
from rayprh.store import Artifact
from rayprh.store.partition_names import RESUME_PREFIX
from rayprh.training.checkpoint_index import STEP_PREFIX, Checkpoint
from rayprh.training.trainer import EpochProgress, Trainer

_OPTIMIZER_FILE, _HISTORY_FILE = "optimiser.safetensors", "history.json"
_GENERATORS_FILE = "generators.safetensors"

type History = list[dict[str, Any]]  # One row of metrics per completed epoch.


def _get_generator_key(trainer: Trainer) -> str:
    return f"{trainer.model.device.type}/{trainer.rank}/{trainer.world_size}"


def _gather_generator_states(trainer: Trainer) -> Mapping[str, torch.Tensor]:
    device = trainer.model.device
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    entries = [(_get_generator_key(trainer), state)] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(entries, entries[0])
    return dict(entries)


def write_checkpoint(
    artifact: Artifact, trainer: Trainer, history: History, progress: EpochProgress, step_count: int | None
) -> Checkpoint:
    """Store the state of `trainer`. Every rank must call this; rank 0 writes.

    Args:
        artifact: The job's artifact.
        trainer: The model and optimizer.
        history: The metrics of the completed epochs.
        progress: The position in the following epoch.
        step_count: The global step, which names a temporary checkpoint. None makes it permanent.
    """
    completed_epochs = history[-1]["epoch"] if history else 0
    is_temporary = step_count is not None
    partition = (
        f"{STEP_PREFIX}{step_count:010d}" if is_temporary else f"{RESUME_PREFIX}{completed_epochs:04d}"
    )
    generator_states = _gather_generator_states(trainer) if progress.batch_count else {}
    if trainer.rank == 0:
        files = serialize_model(trainer.model) | {
            _OPTIMIZER_FILE: serialize_tensors(trainer.optimizer.state_dict()),
            _HISTORY_FILE: json.dumps(history).encode(),
        }
        if generator_states:
            files[_GENERATORS_FILE] = serialize_tensors(generator_states)
        info = {"completed_epochs": completed_epochs, "progress": dataclasses.asdict(progress)}
        artifact.write(partition, files, info)
    return Checkpoint(completed_epochs, progress.batch_count, partition, is_temporary)


def restore_checkpoint(
    artifact: Artifact, checkpoint: Checkpoint, trainer: Trainer
) -> tuple[History, EpochProgress | None]:
    """Load `checkpoint` into `trainer` and torch's generator.

    Returns:
        The metric history, and the position within the next epoch, or None at the start of an epoch.
    """
    partition, device = checkpoint.partition, trainer.model.device
    trainer.model.load_state_dict(read_tensors(artifact, partition, WEIGHTS_FILE))
    trainer.optimizer.load_state_dict(read_tensors(artifact, partition, _OPTIMIZER_FILE))
    history = json.loads(artifact.read(partition, _HISTORY_FILE))
    if not checkpoint.batch_count:
        return history, None
    state = read_tensors(artifact, partition, _GENERATORS_FILE).get(_get_generator_key(trainer))
    if state is None:  # The device type or world size has changed, so no RNG state can be restored.
        torch.manual_seed(derive_seed(trainer.seed, "resume", *checkpoint.position, trainer.rank))
    elif device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
    return history, EpochProgress(**artifact.read_metadata(partition).info["progress"])
