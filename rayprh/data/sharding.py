"""Assign episodes to splits and shards from their lengths alone. Imports no numerical library."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rayprh.seeding import derive_seed
from rayprh.store.partition_names import FRAMES_PER_SHARD, format_shard_name


def count_frames(episode_length: int, frame_stride: int) -> int:
    """Return the number of stored frames of an episode."""
    return -(-episode_length // frame_stride)


def count_held_out(episode_count: int, fraction: float) -> int:
    """Return `fraction` of `episode_count`, rounded so that neither split is empty."""
    return min(episode_count - 1, max(1, round(episode_count * fraction)))


def assign_shards(
    splits: Mapping[str, Iterable[int]], lengths: Sequence[int], frame_stride: int
) -> dict[str, list[int]]:
    """Return the episodes of each shard. A shard is full once it has `FRAMES_PER_SHARD` frames.

    Args:
        splits: The episode indices of "train" and "val", in storage order.
        lengths: The number of steps, by episode index.
        frame_stride: The number of steps between stored frames.
    """
    shards: dict[str, list[int]] = {}
    for split, episodes in splits.items():
        shard_index = frame_count = 0
        for episode in episodes:
            if frame_count >= FRAMES_PER_SHARD:
                shard_index, frame_count = shard_index + 1, 0
            shards.setdefault(format_shard_name(split, shard_index), []).append(episode)
            frame_count += count_frames(lengths[episode], frame_stride)
    return shards


def compute_first_episodes(shards: Mapping[str, Sequence[object]]) -> dict[str, int]:
    """Return the number of each shard's first episode, counting episodes in the order of `shards`."""
    result, episode_count = {}, 0
    for shard, episodes in shards.items():
        result[shard], episode_count = episode_count, episode_count + len(episodes)
    return result


class SourceEpisode(NamedTuple):
    """An episode of an existing dataset: its shard, its index within the shard, and its length."""

    shard: str
    shard_index: int
    length: int


def resplit_episodes(
    shard_lengths: Mapping[str, Sequence[int]], held_out: float | None
) -> dict[str, list[SourceEpisode]]:
    """Return the episodes of "train" and "val" in a fixed pseudorandom order, so that a prefix is a sample.

    Args:
        shard_lengths: The episode lengths of each shard of an existing dataset.
        held_out: The fraction of episodes in "val"; None keeps the dataset's split. As few episodes as
            possible change their split.
    """
    episodes = sorted(
        (
            SourceEpisode(shard, *item)
            for shard, lengths in shard_lengths.items()
            for item in enumerate(lengths)
        ),
        key=lambda episode: (episode.shard.startswith("val"), derive_seed("order", *episode[:2])),
    )
    val_count = sum(episode.shard.startswith("val") for episode in episodes)
    if held_out is not None:
        val_count = count_held_out(len(episodes), held_out)
    return {"train": episodes[:-val_count], "val": episodes[-val_count:]}


def plan_derived_shards(
    shard_lengths: Mapping[str, Sequence[int]],
    episode_count: int,
    max_steps: int | None,
    frame_stride: int,
    held_out: float | None,
) -> dict[str, list[SourceEpisode]]:
    """Return the source episodes of each shard of a dataset that is derived from another.

    Each split takes episodes from the same split of the source only, and repeats them if there are too few.

    Args:
        shard_lengths: The episode lengths of each shard of the source.
        episode_count: The number of derived episodes.
        max_steps: The length to which they are truncated, or None.
        frame_stride: The number of steps between their frames.
        held_out: The fraction to hold out; None keeps the source's split.
    """
    pools = resplit_episodes(shard_lengths, held_out)
    val_count = count_held_out(episode_count, held_out or len(pools["val"]) / sum(map(len, pools.values())))
    splits = {
        "train": range(episode_count - val_count),
        "val": range(episode_count - val_count, episode_count),
    }
    # Sorting makes a derived shard read few shards of the source.
    episodes = [
        episode._replace(length=min(episode.length, max_steps or episode.length))
        for split, indices in splits.items()
        for episode in sorted(itertools.islice(itertools.cycle(pools[split]), len(indices)))
    ]
    shards = assign_shards(splits, [episode.length for episode in episodes], frame_stride)
    return {shard: [episodes[index] for index in indices] for shard, indices in shards.items()}
