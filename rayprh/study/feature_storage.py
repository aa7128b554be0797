"""Which shards of features are stored. The others are encoded again on every pass, with equal results."""

import math
from collections.abc import Mapping, Sequence

from rayprh.config import Resources, Sweep
from rayprh.store import Store
from rayprh.study.cost_model import EncoderSize
from rayprh.study.env_data import EnvData

LOCAL_FEATURE_GB = 50


def get_feature_budget_bytes(resources: Resources, store: Store) -> float:
    """Return `resources.feature_disk_gb` in bytes. By default a remote store has no limit."""
    if resources.feature_disk_gb is not None:
        return resources.feature_disk_gb * 1e9
    return LOCAL_FEATURE_GB * 1e9 if store.filesystem.is_local else math.inf


def count_feature_passes(sweep: Sweep, env: str, encoder: str) -> int:
    """Return the number of training and stitching epochs that read the features of `encoder` in `env`."""
    train, seed_count, pass_count = sweep.train, len(sweep.get_seeds(env)), 0
    model_names = [name for name in sweep.trained_model_names if sweep.get_encoder_name(name) == encoder]
    for name in model_names:
        has_replicate = sweep.controls.second_seed and sweep.anchor in (name, "best")
        pass_count += max(seed_count, 1 + has_replicate) * train.epochs
        if name in (train.later_encoders or model_names):
            pass_count += max([train.epochs, *train.later_epochs]) - train.epochs
    for stitch in sweep.get_stitch_ids(env):
        if sweep.get_encoder_name(stitch.front) == encoder:
            trial_count = 1 if stitch.control == "linear" else len(sweep.stitch.widths)
            pass_count += sweep.stitch.epochs * trial_count
    return pass_count


def order_shards(env_data: EnvData) -> list[str]:
    """Return the shards in storage order: held-out shards first, because more stages read them."""
    return sorted(env_data.lengths, key=lambda shard: not shard.startswith("val"))


def allocate_feature_storage(
    sweep: Sweep, datasets: Sequence[EnvData], sizes: Mapping[str, EncoderSize], store: Store
) -> dict[tuple[str, str], int]:
    """Return, for each (environment, encoder), how many of `order_shards` to store within the budget.

    Features are ranked by the encoding FLOPs that they save per byte, over all passes. In a tie the
    smaller dataset is first.
    """
    frame_counts = {data.env: [data.count_frames(shard) for shard in order_shards(data)] for data in datasets}

    def compute_rank(pair: tuple[str, str]) -> tuple[float, int]:
        env, encoder = pair
        saved_flops = sizes[encoder].flops * count_feature_passes(sweep, env, encoder)
        return -saved_flops / sizes[encoder].frame_bytes, sum(frame_counts[env])

    pairs = sorted(((env, encoder) for env in frame_counts for encoder in sizes), key=compute_rank)
    shard_counts, free_bytes = dict.fromkeys(pairs, 0), get_feature_budget_bytes(sweep.resources, store)
    for env, encoder in pairs:
        for frame_count in frame_counts[env]:
            if (shard_bytes := frame_count * sizes[encoder].frame_bytes) > free_bytes:
                break
            free_bytes -= shard_bytes
            shard_counts[env, encoder] += 1
    return shard_counts
