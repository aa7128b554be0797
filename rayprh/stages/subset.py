"""Apply a sweep's `episodes`, `steps`, `frame_stride` and `held_out` to an imported dataset."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rayprh.config.base import Spec
from rayprh.data.sharding import SourceEpisode, compute_first_episodes, plan_derived_shards
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage

if TYPE_CHECKING:
    from rayprh.data.episodes import Episode


class SubsetJobSpec(Spec):
    """The sizes of a dataset that is derived from the job's "source" input. None keeps the source's."""

    episodes: int
    steps: int | None
    frame_stride: int
    held_out: float | None

    def plan_shards(self, source_lengths: Mapping[str, Sequence[int]]) -> dict[str, list[SourceEpisode]]:
        """Return the source episodes of each shard, given the episode lengths of each shard of the source."""
        return plan_derived_shards(
            source_lengths, self.episodes, self.steps, self.frame_stride, self.held_out
        )


class ShardPlan(NamedTuple):
    """The assignment of source episodes to shards, and source statistics, shared by a job's work items."""

    episodes: dict[str, list[SourceEpisode]]
    first_episodes: dict[str, int]
    source_frame_stride: int
    source_action_std: np.ndarray


_plan_cache: dict[str, ShardPlan] = {}  # The most recent plan, by cache key.


def get_shard_plan(job: Job, context: StageContext) -> ShardPlan:
    """Return the plan of a job with a `SubsetJobSpec`. It covers all shards, so the process caches it."""
    if (plan := _plan_cache.get(job.key)) is None:
        source = context.load_dataset(job.inputs["source"])
        episodes = job.spec.plan_shards({shard: info["lengths"] for shard, info in source.infos.items()})
        action_std = source.compute_statistics("action")[1]
        plan = ShardPlan(episodes, compute_first_episodes(episodes), source.frame_stride, action_std)
        _plan_cache.clear()
        _plan_cache[job.key] = plan
    return plan


def iterate_source_episodes(
    job: Job, shards: list[str], context: StageContext, with_frames: bool
) -> "Iterator[tuple[str, int, list[Episode]]]":
    """Yield each of `shards` with the index of its first episode and its truncated source episodes."""
    from rayprh.data.episodes import Episode

    plan, source = get_shard_plan(job, context), context.load_dataset(job.inputs["source"])
    read_episodes = functools.lru_cache(maxsize=1)(
        functools.partial(source.read_episodes, with_frames=with_frames)
    )

    def truncate_episode(shard: str, index: int, length: int) -> Episode:
        frames, actions, proprio, states = read_episodes(shard)[index]
        steps = range(0, length if with_frames else 0, job.spec.frame_stride)
        frames = [frames[step // plan.source_frame_stride] for step in steps]
        return Episode(
            frames, actions[:length], proprio[:length], None if states is None else states[:length]
        )

    for shard in shards:
        yield (
            shard,
            plan.first_episodes[shard],
            [truncate_episode(*episode) for episode in plan.episodes[shard]],
        )


def compute_partitions(job: Job[SubsetJobSpec], partitions: list[str], context: StageContext) -> None:
    """Copy the selected episodes into the shards `partitions`, without decoding their frames."""
    from rayprh.data.episodes import write_shard

    for shard, first_episode, episodes in iterate_source_episodes(job, partitions, context, with_frames=True):
        write_shard(context.get_artifact(job), shard, first_episode, episodes, job.spec.frame_stride)


STAGE = Stage("subset", version=1, run=compute_partitions, partitions_per_item=16)
