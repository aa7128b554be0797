"""Import a dataset: validate its vectors, write shards to scratch, check them in the simulator, and publish.

Episodes are read in the source's order, and at most two shards are buffered in memory.
"""

import hashlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rayprh.data.action_offset import ActionOffsetDetector
from rayprh.data.catalog import CatalogEntry, ImportResult, PartitionContents
from rayprh.data.episodes import Dataset, Episode, compress_frame, write_shard
from rayprh.data.formats.base import FrameSource, RawEpisode, SourceDataset, Split
from rayprh.data.pixels import FrameConverter
from rayprh.data.sharding import assign_shards, compute_first_episodes
from rayprh.data.simulator_check import Simulator, check_simulator
from rayprh.errors import InputError
from rayprh.store import Artifact, Store, compute_cache_key

MAX_EPISODES = 1_000_000
MAX_EPISODE_BYTES = 1 << 30  # Of compressed frames.
_SPLIT_SEED, _DEFAULT_HELD_OUT = 42, 0.1  # As in DINO-WM.


class _SourceIndex(NamedTuple):
    lengths: list[int]
    splits: list[Split | None]
    dims: str
    offset_detector: ActionOffsetDetector


def _describe_dims(episode: RawEpisode) -> str:
    columns = {"actions": episode.actions, "proprio": episode.proprio, "states": episode.states}
    if episode.frames is None and episode.proprio is None:  # The simulator provides it.
        del columns["proprio"]
    return ", ".join(
        f"no {name}" if rows is None else f"{name} of dim {rows.shape[1]}" for name, rows in columns.items()
    )


def _index_source(source: SourceDataset) -> _SourceIndex:
    """Read and validate all vectors without decoding the frames, so that most errors are reported early."""
    lengths, splits, dims, detector = list[int](), list[Split | None](), "", ActionOffsetDetector()
    for episode in source.iterate_episodes():
        dims = dims or _describe_dims(episode)
        if _describe_dims(episode) != dims:
            raise InputError(
                f"{episode.origin} has {_describe_dims(episode)}, but the first episode has {dims}"
            )
        lengths.append(len(episode.actions))
        splits.append(episode.split)
        detector.add_episode(episode)
        if len(lengths) > MAX_EPISODES:
            raise InputError(f"{episode.origin} exceeds the limit of {MAX_EPISODES:,} episodes")
    if len(lengths) < 2:
        raise InputError(
            f"{source.name} needs an episode to train on and one to hold out, and has {len(lengths)}; "
            "concatenated episodes need an array episode_ends, lengths, episode_index or terminals"
        )
    return _SourceIndex(lengths, splits, dims, detector)


def _get_stored_split(splits: Sequence[Split | None]) -> dict[str, list[int]] | None:
    """Return the stored split, if it has both subsets. A test split is held out only without "val"."""
    held_out = "val" if "val" in splits else "test"
    result = {
        "train": [index for index, split in enumerate(splits) if split in ("train", None)],
        "val": [index for index, split in enumerate(splits) if split == held_out],
    }
    return result if all(result.values()) else None


def _split_randomly(episode_count: int, held_out: float) -> dict[str, list[int]]:
    import torch

    order = torch.randperm(episode_count, generator=torch.Generator().manual_seed(_SPLIT_SEED)).tolist()
    train_count = min(max(1, int(round((1 - held_out) * episode_count, 6))), episode_count - 1)
    return {"train": sorted(order[:train_count]), "val": sorted(order[train_count:])}


class _EpisodeEncoder(NamedTuple):
    converter: FrameConverter
    simulator: Simulator | None
    frame_stride: int
    action_scale: float

    def _render_episode(self, raw: RawEpisode) -> tuple[FrameSource, np.ndarray]:
        """Return the simulator's frames, already strided, and its proprio for the episode's states."""
        assert self.simulator is not None and raw.states is not None
        env, states = self.simulator.env, raw.states
        if states.shape[1] != env.state_size:
            raise InputError(
                f"{raw.origin} has no frames, and {self.simulator.name} cannot render its states: "
                f"their dimension is {states.shape[1]}, not {env.state_size}"
            )

        def restore_states(stride: int) -> Iterator[None]:
            for state in states[::stride]:
                env.restore(state)
                yield

        frames = FrameSource(
            raw.origin, lambda: (env.draw()[None] for _ in restore_states(self.frame_stride))
        )
        return frames, np.array([env.proprio() for _ in restore_states(1)])

    def encode(self, raw: RawEpisode) -> tuple[Episode, bytes]:
        """Return the stored episode, and a digest of its values that is independent of library versions."""
        source, proprio, stride = raw.frames, raw.proprio, self.frame_stride
        if source is None:
            source, simulated_proprio = self._render_episode(raw)
            proprio, stride = simulated_proprio if proprio is None else proprio, 1
        digest, frames, byte_count = hashlib.sha256(), [], 0
        for frame in itertools.islice(self.converter.iterate_frames(source), 0, None, stride):
            digest.update(frame.data)
            frames.append(compress_frame(frame))
            if (byte_count := byte_count + len(frames[-1])) > MAX_EPISODE_BYTES:
                raise InputError(
                    f"{source.origin} compresses to more than the limit of 1 GiB; increase --frame-stride"
                )
        actions = (raw.actions * self.action_scale).astype(np.float32)
        proprio = (np.zeros((len(actions), 1)) if proprio is None else proprio).astype(np.float32)
        for column in (actions, proprio, raw.states):
            digest.update(b"" if column is None else repr(column.shape).encode() + column.tobytes())
        return Episode(frames, actions, proprio, raw.states), digest.digest()


def _write_shards(
    artifact: Artifact,
    shards: dict[str, list[int]],
    episodes: Iterable[RawEpisode],
    encoder: _EpisodeEncoder,
    on_progress: Callable[[int, int], None],
) -> str:
    """Write the episodes that `shards` lists, and return a digest of their contents."""
    episode_shards = {episode: shard for shard, members in shards.items() for episode in members}
    first_episodes = compute_first_episodes(shards)
    content_digest, buffers = hashlib.sha256(), dict[str, list[Episode]]()
    selected = ((index, raw) for index, raw in enumerate(episodes) if index in episode_shards)
    for done_count, (index, raw) in enumerate(selected, start=1):
        episode, digest = encoder.encode(raw)
        content_digest.update(digest)
        buffers.setdefault(shard := episode_shards[index], []).append(episode)
        if index == shards[shard][-1]:
            write_shard(artifact, shard, first_episodes[shard], buffers.pop(shard), encoder.frame_stride)
        on_progress(done_count, len(episode_shards))
    return content_digest.hexdigest()


def _move_shards(dataset: Dataset) -> Iterator[PartitionContents]:
    """Yield each shard and then delete it, so that the store never contains the dataset twice."""
    artifact = dataset.artifact
    for shard in dataset.shards:
        metadata = artifact.read_metadata(shard)
        yield shard, {name: artifact.read(shard, name) for name in metadata.files}, metadata.info
        for name, digest in metadata.files.items():
            artifact.filesystem.delete(artifact.get_file_path(shard, name, digest))


def import_dataset(
    store: Store,
    source: SourceDataset,
    simulator: Simulator | None = None,
    *,
    name: str | None = None,
    held_out: float | None = None,
    frame_stride: int = 1,
    action_scale: float = 1.0,
    action_offset: int = 0,
    pixel_max: int | None = None,
    replace: bool = False,
    on_progress: Callable[[int, int], None] = lambda done_count, total_count: None,
) -> ImportResult:
    """Copy `source` into `store`, and check it against `simulator`.

    The keyword arguments are the options of `rayprh import`. `action_offset` is the one with which `source`
    was opened. `on_progress` receives the numbers of written and total episodes.

    Raises:
        InputError: The source or an option is invalid, or the name is in use. The store is unchanged.
    """
    entry = CatalogEntry(store, "dataset", source.name if name is None else name, replace)
    if held_out is not None and source.is_split_fixed:
        raise InputError(f"--held-out does not apply to {source.name}, which is already split")
    if held_out is not None and not 0 < held_out < 1:
        raise InputError(f"--held-out must be between 0 and 1, and is {held_out}")
    encoder = _EpisodeEncoder(FrameConverter(source, pixel_max), simulator, frame_stride, action_scale)
    index = _index_source(source)
    stored_split = _get_stored_split(index.splits) if held_out is None else None
    splits = stored_split or _split_randomly(len(index.lengths), held_out or _DEFAULT_HELD_OUT)
    shards = assign_shards(splits, index.lengths, frame_stride)
    lengths = {shard: [index.lengths[episode] for episode in members] for shard, members in shards.items()}
    entry.require_available(lengths=lengths, frame_stride=frame_stride)

    # It has no manifest, so `rayprh prune` deletes it only once it is too old to be in use.
    scratch = Dataset(store.get_artifact("scratch", secrets.token_hex(12)), list(shards))
    try:
        digest = _write_shards(scratch.artifact, shards, source.iterate_episodes(), encoder, on_progress)
        known_reason = (
            source.incompatibility_reason if not simulator or simulator.name == source.env else None
        )
        check = check_simulator(scratch, simulator, action_scale, action_offset, known_reason)
        frame_shape, infos = encoder.converter.frame_shape, scratch.infos
        record = {
            "key": compute_cache_key([digest, shards, frame_shape, frame_stride]),
            "lengths": lengths,
            "frame_stride": frame_stride,
            "frame_shape": frame_shape,
            "has_state": infos[scratch.shards[0]]["has_state"],
            "is_split_fixed": source.is_split_fixed,
            "action_scale": action_scale,
            "world": simulator.name if simulator else None,
            "unfit_simulators": {simulator.name: check.incompatibility_reason}
            if simulator and check.incompatibility_reason
            else {},
        }
        entry.publish(record, _move_shards(scratch))
    finally:
        store.filesystem.delete_directory(scratch.artifact.directory)

    episode_count = sum(map(len, splits.values()))
    messages = [
        f"Imported the dataset {entry.name} into {store}.",
        *source.notes,
        f"{episode_count:,} episodes ({len(splits['val']):,} held out), "
        f"{sum(map(sum, lengths.values())):,} steps, "
        f"{sum(info['frames'] for info in infos.values()):,} frames of {frame_shape[0]} x {frame_shape[1]}; "
        f"{index.dims}.",
    ]
    if stored_split:
        skipped_count = len(index.lengths) - episode_count
        suffix = f", and skipped {skipped_count:,} episodes in neither split" if skipped_count else ""
        messages.append(f"Used the source's training and validation split{suffix}.")
    if frame_shape[0] != frame_shape[1]:
        messages.append(
            "Encoders receive the whole frame, resized to a square; center_crop: true crops it instead."
        )
    if not check.is_replayed and index.offset_detector.has_previous_actions():
        messages.append(
            "WARNING: each change of state follows the action of the next row more closely than its own. If "
            f"row t contains the action before observation t, "
            f"pass --action-offset {action_offset + 1} --replace."
        )
    return ImportResult(entry.name, record, messages + check.messages)
