"""Collect episodes by running an environment's data policy."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rayprh.config import SimulatorSpec
from rayprh.config.base import Spec
from rayprh.data.sharding import count_frames, count_held_out
from rayprh.seeding import derive_seed
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.store import Artifact
from rayprh.store.partition_names import FRAMES_PER_SHARD, format_shard_name

if TYPE_CHECKING:
    from rayprh.data.episodes import Episode
    from rayprh.envs import World

COVERAGE_GRID_SIZE = 16


class CollectJobSpec(Spec):
    """The settings that determine a collected dataset."""

    simulator: SimulatorSpec
    episodes: int
    steps: int
    frame_stride: int
    held_out: float

    @property
    def shards(self) -> dict[str, range]:
        """The episode indices of each shard. The last episodes are held out."""
        shard_size = max(1, FRAMES_PER_SHARD // count_frames(self.steps, self.frame_stride))
        train_count = self.episodes - count_held_out(self.episodes, self.held_out)
        splits = {"train": range(train_count), "val": range(train_count, self.episodes)}
        return {
            format_shard_name(split, start // shard_size): episodes[start : start + shard_size]
            for split, episodes in splits.items()
            for start in range(0, len(episodes), shard_size)
        }


def record_episode(
    env: "World", policy: Callable[[np.ndarray], np.ndarray], step_count: int, frame_stride: int
) -> "tuple[Episode, int]":
    """Run `policy` from the current state of `env`. Return the episode and its number of contact steps."""
    from rayprh.data.episodes import Episode, compress_frame

    frames, actions, proprio, states, contact_count = [], [], [], [], 0
    for step in range(step_count):
        if step % frame_stride == 0:
            frames.append(compress_frame(env.draw()))
        states.append(env.state)
        proprio.append(env.proprio())
        actions.append(np.asarray(policy(env.state), np.float32))  # Executed with the stored precision.
        contact_count += bool(env.advance(actions[-1]))
    return Episode(frames, np.array(actions), np.array(proprio), np.array(states)), contact_count


def write_recorded_shard(
    artifact: Artifact,
    shard: str,
    first_episode: int,
    results: "Sequence[tuple[Episode, int]]",
    env: "World",
    frame_stride: int,
) -> None:
    """Store the `results` of `record_episode` as `shard`, with their contact count and visited grid cells."""
    from rayprh.data.episodes import write_shard

    episodes, contact_counts = zip(*results, strict=True)
    points = env.coverage_points(np.concatenate([episode.states for episode in episodes]))
    cells = np.minimum(points * COVERAGE_GRID_SIZE, COVERAGE_GRID_SIZE - 1).astype(int) @ [
        COVERAGE_GRID_SIZE,
        1,
    ]
    coverage = {
        "contacts": sum(contact_counts),
        "cells": np.unique(cells).tolist(),
        "grid_cells": COVERAGE_GRID_SIZE**2,
    }
    write_shard(artifact, shard, first_episode, episodes, frame_stride, **coverage)


def compute_partitions(job: Job[CollectJobSpec], partitions: list[str], context: StageContext) -> None:
    """Collect and store the shards `partitions`."""
    from rayprh.envs import open_simulator

    spec, env, shards = job.spec, open_simulator(job.spec.simulator), job.spec.shards

    def collect_episode(index: int) -> "tuple[Episode, int]":
        env.reset(seed=derive_seed("start", index) % 2**32)
        rng = np.random.default_rng(derive_seed("policy", index))
        policy = env.create_data_policy(spec.simulator.data_policy or "default", rng)
        return record_episode(env, policy, spec.steps, spec.frame_stride)

    for shard in partitions:
        results = [collect_episode(index) for index in shards[shard]]
        write_recorded_shard(
            context.get_artifact(job), shard, shards[shard].start, results, env, spec.frame_stride
        )


STAGE = Stage("collect", version=1, run=compute_partitions)
