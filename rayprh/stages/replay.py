"""Collect episodes by replaying the actions of demonstrations in the simulator, with Gaussian noise."""

from typing import TYPE_CHECKING

import numpy as np

from rayprh.config import SimulatorSpec
from rayprh.seeding import derive_seed
from rayprh.stages.collect import record_episode, write_recorded_shard
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.subset import SubsetJobSpec, get_shard_plan, iterate_source_episodes

if TYPE_CHECKING:
    from rayprh.data.episodes import Episode


class ReplayJobSpec(SubsetJobSpec):
    """Each replay's noise level is from U(0, `noise`), in standard deviations of the source's actions."""

    simulator: SimulatorSpec
    noise: float


def compute_partitions(job: Job[ReplayJobSpec], partitions: list[str], context: StageContext) -> None:
    """Simulate and store the shards `partitions`. A held-out demonstration has only held-out replays."""
    from rayprh.envs import open_simulator

    spec, env = job.spec, open_simulator(job.spec.simulator)
    action_std = get_shard_plan(job, context).source_action_std

    def replay_episode(index: int, demonstration: "Episode") -> "tuple[Episode, int]":
        assert demonstration.states is not None
        rng, original = np.random.default_rng(derive_seed("replay", index)), demonstration.actions
        noisy = rng.normal(original, rng.uniform(0, spec.noise) * action_std)
        # Noisy actions are clipped to the action space, but the original actions may exceed it.
        actions = iter(
            noisy.clip(
                np.minimum(env.action_space.low, original), np.maximum(env.action_space.high, original)
            )
        )
        env.reset(seed=0)
        env.restore(demonstration.states[0])
        return record_episode(env, lambda state: next(actions), len(original), spec.frame_stride)

    for shard, first_episode, episodes in iterate_source_episodes(
        job, partitions, context, with_frames=False
    ):
        results = [replay_episode(*item) for item in enumerate(episodes, first_episode)]
        write_recorded_shard(context.get_artifact(job), shard, first_episode, results, env, spec.frame_stride)


STAGE = Stage("replay", version=1, run=compute_partitions, partitions_per_item=4)
