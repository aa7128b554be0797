"""The held-out windows on which every model of an environment is measured, and their stored vectors.

Shapes: N samples, L layers, D features.
"""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np

from rayprh.config.base import OmitFromKey, Spec
from rayprh.config.environment import WindowSpec
from rayprh.errors import InputError
from rayprh.store import Artifact
from rayprh.store.parquet import from_parquet, read_table, to_parquet

if TYPE_CHECKING:
    from rayprh.data.episodes import Dataset
    from rayprh.data.windows import Batch
    from rayprh.stages.features import FeatureLoader

VECTORS_FILE = "hidden.parquet"
BATCH_SIZE = 32
MIN_EPISODE_COUNT = 100
MIN_DISTINCT_SAMPLE_COUNT = 4
_EPISODE_ID_STRIDE = 1_000_000  # A sample's ID is episode * _EPISODE_ID_STRIDE + first step.


class SampleSpec(Spec):
    """A random sample of at most `samples` windows. With `distinct`, their current frames all differ."""

    windows: WindowSpec
    samples: int
    distinct: Annotated[bool, OmitFromKey(when=False)] = False


class ShardSamples(NamedTuple):
    """The selected windows of one shard: their first step and first frame in the shard, and their IDs."""

    shard: str
    steps: np.ndarray
    frames: np.ndarray
    ids: np.ndarray


def get_episodes(sample_ids: np.ndarray) -> np.ndarray:
    """Return the (N,) episode index of each sample ID."""
    return sample_ids // _EPISODE_ID_STRIDE


def _find_new_frames(dataset: "Dataset", shard: str, frames: np.ndarray, digests: set[bytes]) -> np.ndarray:
    """Return a mask of the indices `frames` whose images are not yet in `digests`, and add them to it."""
    pngs, is_new = dataset.read_compressed_frames(shard), np.zeros(len(frames), bool)
    for index, frame in enumerate(frames):
        digest = sha256(pngs[int(frame)].as_py()).digest()
        is_new[index] = digest not in digests
        digests.add(digest)
    return is_new


def select_samples(dataset: "Dataset", spec: SampleSpec, split: str = "val") -> list[ShardSamples]:
    """Select the windows of `spec`, in episode and time order, from the first shards of `split`.

    Shards are added until they contain `spec.samples` windows and `MIN_EPISODE_COUNT` episodes.

    Raises:
        InputError: `spec.distinct` is set, and almost all frames are identical.
    """
    from rayprh.data.windows import Windowing

    history, frameskip = spec.windows.history, spec.windows.frameskip
    windowing = Windowing(history, frameskip, dataset.frame_stride)
    starts: dict[str, np.ndarray] = {}
    digests: set[bytes] = set()
    window_count = episode_count = 0
    for shard in dataset.list_shards(split):
        rows = windowing.compute_starts(dataset.infos[shard]["lengths"])
        if spec.distinct:
            current_frames = rows[:, 2] + (history - 1) * frameskip // dataset.frame_stride
            rows = rows[_find_new_frames(dataset, shard, current_frames, digests)]
        starts[shard] = rows
        window_count, episode_count = window_count + len(rows), episode_count + len(np.unique(rows[:, 0]))
        if window_count >= spec.samples and episode_count >= MIN_EPISODE_COUNT:
            break
    if spec.distinct and window_count < min(spec.samples, MIN_DISTINCT_SAMPLE_COUNT):
        raise InputError(
            f"the {split} split has only {window_count} distinct frames; "
            "add episodes, or set align.distinct_samples=false"
        )

    is_selected = np.random.default_rng(0).permutation(window_count) < spec.samples
    masks = np.split(is_selected, np.cumsum([len(rows) for rows in starts.values()])[:-1])
    selection = []
    for (shard, rows), mask in zip(starts.items(), masks, strict=True):
        if mask.any():
            info, (episodes, steps, frames) = dataset.infos[shard], rows[mask].T
            episode_steps = steps - np.cumsum([0, *info["lengths"]])[episodes]
            ids = (info["first_episode"] + episodes) * _EPISODE_ID_STRIDE + episode_steps
            selection.append(ShardSamples(shard, steps, frames, ids))
    return selection


def get_sample_ids(selection: list[ShardSamples]) -> np.ndarray:
    """Return the (N,) IDs of `selection`."""
    return np.concatenate([samples.ids for samples in selection])


def iterate_sample_batches(features: "FeatureLoader", selection: list[ShardSamples]) -> Iterator["Batch"]:
    """Yield the `history` context frames of each selected window, in raw units on the loader's device."""
    from rayprh.data.windows import Batch, collate

    for samples in selection:
        shard = features.load_shard(samples.shard)
        windows = [
            features.windowing.slice_window(shard, step, frame)
            for step, frame in zip(samples.steps, samples.frames, strict=True)
        ]
        for start in range(0, len(windows), BATCH_SIZE):
            batch = collate(windows[start : start + BATCH_SIZE]).to(features.device)
            yield Batch(*(tensor[:, :-1] for tensor in batch))


def read_sample_steps(dataset: "Dataset", spec: SampleSpec) -> dict[str, np.ndarray]:
    """Return the dataset's columns at the last context frame of each held-out sample.

    The keys are `id` (N,), `action` (N, frameskip * action_dim), `proprio`, `next_proprio` and, if the
    dataset has states, `state` and `next_state`. A `next_` column is `frameskip` steps later.
    """
    history, frameskip = spec.windows.history, spec.windows.frameskip
    shards = []
    for samples in select_samples(dataset, spec):
        steps, rows = dataset.read_steps(samples.shard), samples.steps + (history - 1) * frameskip
        actions = steps["action"][rows[:, None] + np.arange(frameskip)]
        columns = {"id": samples.ids, "action": actions.reshape(len(rows), -1)}
        for name in steps.keys() & {"state", "proprio"}:
            columns |= {name: steps[name][rows], f"next_{name}": steps[name][rows + frameskip]}
        shards.append(columns)
    return {name: np.concatenate([columns[name] for columns in shards]) for name in shards[0]}


def write_vectors(
    artifact: Artifact, partition: str, ids: np.ndarray, pooled: Mapping[str, np.ndarray]
) -> None:
    """Store `pooled`, which maps each pooling to (L, N, D) vectors, with the (N,) sample `ids`."""
    layers = {
        f"{pooling}_{layer}": vectors.astype(np.float32)
        for pooling, stack in pooled.items()
        for layer, vectors in enumerate(stack, start=1)
    }
    artifact.write(partition, {VECTORS_FILE: to_parquet({"id": ids, "episode": get_episodes(ids)} | layers)})


def read_sample_ids(artifact: Artifact, partition: str) -> np.ndarray:
    """Return the (N,) sample IDs of a partition that `write_vectors` stored."""
    return read_table(artifact.read(partition, VECTORS_FILE), ["id"])["id"].to_numpy()


class Vectors:
    """A partition that `write_vectors` stored. `ids` and `episodes` are (N,)."""

    def __init__(self, artifact: Artifact, partition: str) -> None:
        self._columns = from_parquet(artifact.read(partition, VECTORS_FILE))
        self.ids, self.episodes = self._columns["id"], self._columns["episode"]

    def get_layers(self, pooling: str) -> list[np.ndarray]:
        """Return the (N, D) vectors of each layer under `pooling`, "mean" or "max"."""
        return [column for name, column in self._columns.items() if name.startswith(f"{pooling}_")]
