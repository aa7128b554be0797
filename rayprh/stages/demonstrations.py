"""Store published PushT demonstrations as a dataset without frames, for the replay stage."""

import numpy as np
from pydantic import Field

from rayprh.config.base import Spec
from rayprh.data.demonstrations import DEMONSTRATIONS, read_demonstrations
from rayprh.data.sharding import compute_first_episodes
from rayprh.errors import InputError
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage


class DemonstrationsJobSpec(Spec):
    """`name` is a key of `DEMONSTRATIONS`. The digests determine the contents, so `source` is in no key."""

    name: str
    digests: dict[str, str]
    source: str = Field(exclude=True)


def compute_partitions(job: Job[DemonstrationsJobSpec], partitions: list[str], context: StageContext) -> None:
    """Download or read the demonstrations, verify them, and store the shards `partitions`.

    Raises:
        InputError: They cannot be read, or their digests differ.
    """
    from rayprh.data.episodes import Episode, write_shard
    from rayprh.data.pusht_conversion import convert_actions
    from rayprh.envs import make_env

    demonstrations, env = DEMONSTRATIONS[job.spec.name], make_env("pusht")
    try:
        arrays = read_demonstrations(demonstrations, job.spec.source)
    except InputError as error:
        raise InputError(
            f"{error}. worlds.{job.tags.env} replays {demonstrations.attribution}. "
            f"Download {demonstrations.url} "
            f"and set worlds.{job.tags.env}.replay_source to the local copy."
        ) from error
    boundaries, episodes = np.cumsum(demonstrations.lengths)[:-1], []
    for positions, targets in zip(
        *(np.split(arrays[name], boundaries) for name in ("state", "action")), strict=True
    ):
        actions, states = convert_actions(env, positions, targets)
        episodes.append(Episode([], actions, np.zeros((len(actions), 1)), states))  # Replays compute proprio.
    first_episodes = compute_first_episodes(demonstrations.shard_lengths)
    for shard in partitions:
        start, count = first_episodes[shard], len(demonstrations.shard_lengths[shard])
        write_shard(
            context.get_artifact(job),
            shard,
            start,
            episodes[start : start + count],
            1,
            attribution=demonstrations.attribution,
        )


STAGE = Stage(
    "demonstrations", version=1, run=compute_partitions, partitions_per_item=None, startup_seconds=10.0
)
