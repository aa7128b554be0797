"""Read a study's episodes, planning tasks and hidden states as arrays."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rayprh.errors import InputError
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job
from rayprh.stages.samples import Vectors

if TYPE_CHECKING:
    from rayprh.data.episodes import Dataset


class EpisodeArrays(NamedTuple):
    """One episode of L steps. Action t is the transition from row t to row t + 1."""

    frames: np.ndarray  # uint8 (ceil(L / frame_stride), height, width, 3)
    actions: np.ndarray  # (L, action_dim)
    proprio: np.ndarray  # (L, proprio_dim)
    states: np.ndarray | None  # (L, state_dim)


class EpisodeSequence(Sequence[EpisodeArrays]):
    """The episodes of one split of a dataset. Each is read and decoded on access."""

    def __init__(self, dataset: "Dataset", split: str) -> None:
        self._dataset, self.frame_stride = dataset, dataset.frame_stride
        self._locations = [
            (shard, offset)
            for shard in dataset.list_shards(split)
            for offset in range(len(dataset.infos[shard]["lengths"]))
        ]

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: Any) -> Any:
        from PIL import Image

        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        shard, offset = self._locations[index]
        episode = self._dataset.read_episodes(shard)[offset]
        frames = np.stack([np.asarray(Image.open(io.BytesIO(png))) for png in episode.frames])
        return EpisodeArrays(frames, episode.actions, episode.proprio, episode.states)


class HiddenStates(NamedTuple):
    """A model's pooled hidden states on N held-out windows."""

    layers: np.ndarray  # (layers, N, hidden_dim)
    ids: np.ndarray  # (N,) episode x 1,000,000 + first step; equal for all models of an environment.
    episodes: np.ndarray  # (N,)


def require_partitions(context: StageContext, job: Job, partitions: Sequence[str]) -> None:
    """Raise `InputError` unless the store has these partitions of `job`."""
    if missing := sorted(set(partitions) - context.get_artifact(job).list_partitions()):
        raise InputError(f"{context.store} has no {missing[0]} of {job}; run the sweep first")


def read_hidden_states(context: StageContext, job: Job, partition: str, pooling: str) -> HiddenStates:
    """Read one partition of a `hidden` job. Raises `InputError` if it or `pooling` is not stored."""
    require_partitions(context, job, [partition])
    vectors = Vectors(context.get_artifact(job), partition)
    if not (layers := vectors.get_layers(pooling)):
        raise InputError(f"invalid pooling={pooling!r}: expected 'mean' or 'max'")
    return HiddenStates(np.stack(layers), vectors.ids, vectors.episodes)
