import dataclasses
import functools

import numpy as np
import pytest
import torch

from rayprh.data.feature_loader import DeviceFeatureCache, serialize_features
from rayprh.data.windows import Shard, Windowing, WindowLoader

WINDOWING = Windowing(history=2, frameskip=4, frame_stride=2)


def create_shards(seed, shard_count=6):
    """Every feature, action and proprio value is the global index of its step."""
    rng, shards, first_step = np.random.default_rng(seed), {}, 0
    for index in range(shard_count):
        lengths = rng.integers(8, 30, rng.integers(1, 4))
        steps = first_step + np.arange(lengths.sum(), dtype=np.float32)[:, None]
        frames = np.concatenate([episode[::2] for episode in np.split(steps, lengths.cumsum()[:-1])])
        shards[f"shard-{index}"] = Shard(frames[:, None].astype(np.float16), steps, steps, lengths)
        first_step += lengths.sum()
    return shards


def create_loader(shards, windowing=WINDOWING, loaded_names=None, **options):
    def load_shards(names):
        if loaded_names is not None:
            loaded_names.extend(names)
        return [shards[name] for name in names]

    lengths = {name: shard.lengths for name, shard in shards.items()}
    return WindowLoader(load_shards, lengths, windowing, batch_size=5, shuffle_frames=30, **options)


def list_batches(loader, *arguments, **options):
    return [
        [tensor.tolist() for tensor in batch] for batch, _ in loader.iterate_batches(*arguments, **options)
    ]


@pytest.mark.parametrize("window_stride", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_epoch_contains_each_window_once(seed, window_stride):
    shards = create_shards(seed)
    loader = create_loader(shards, dataclasses.replace(WINDOWING, window_stride=window_stride))
    lengths = np.concatenate([shard.lengths for shard in shards.values()])
    expected_starts = [
        first_step + step
        for first_step, length in zip(lengths.cumsum() - lengths, lengths, strict=True)
        for step in range(0, length - 12 + 1, 2 * window_stride)
    ]
    visual, proprio, actions = map(
        torch.cat, zip(*(batch for batch, _ in loader.iterate_batches(seed)), strict=True)
    )
    starts = proprio[:, 0, 0]
    assert sorted(starts.tolist()) == expected_starts
    assert torch.equal(visual.flatten(1).float(), starts[:, None] + torch.tensor([0, 4, 8]))
    assert torch.equal(actions.flatten(1), starts[:, None] + torch.arange(12))


@pytest.mark.parametrize("seed", range(3))
def test_batch_count_equals_number_of_batches(seed):
    loader = create_loader(create_shards(seed))
    assert loader.batch_count == len(list_batches(loader, seed))


@pytest.mark.parametrize("shuffle_actions", [False, True])
def test_first_batch_resumes_the_same_order(shuffle_actions):
    loader = create_loader(create_shards(0), shuffle_actions=shuffle_actions)
    expected = list_batches(loader, 1)
    for first_batch in range(len(expected) + 1):
        assert list_batches(loader, 1, first_batch=first_batch) == expected[first_batch:]


def test_first_batch_does_not_load_skipped_groups():
    shards, loaded_names = create_shards(0), []
    loader = create_loader(shards, loaded_names=loaded_names)
    list_batches(loader, 1, first_batch=loader.batch_count - 1)
    assert 0 < len(loaded_names) < len(shards)


@pytest.mark.parametrize("world_size", [2, 7])
def test_ranks_partition_each_batch(world_size):
    loader = create_loader(create_shards(0))
    for rank in range(world_size):
        pairs = zip(loader.iterate_batches(0), loader.iterate_batches(0, rank, world_size), strict=True)
        for (global_batch, _), (local_batch, fraction) in pairs:
            expected = global_batch.visual[rank::world_size]
            assert fraction == len(expected) / len(global_batch.visual)
            assert torch.equal(local_batch.visual, expected if fraction else global_batch.visual[:1])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_device_cache_gives_the_same_batches_and_loads_each_shard_once(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    shards, loaded_names = create_shards(0), []
    loader = create_loader(shards, loaded_names=loaded_names, pin=device == "cuda")
    frame_counts = {name: len(shard.features) for name, shard in shards.items()}
    cache = DeviceFeatureCache(frame_counts, (1, 1), torch.device(device))
    cached_loader = dataclasses.replace(
        loader, load=functools.partial(cache.load_shards, loader.load), device_features=cache.device_features
    )
    actual = [list_batches(cached_loader, seed) for seed in range(2)]
    assert sorted(loaded_names) == sorted(shards)
    assert actual == [list_batches(loader, seed) for seed in range(2)]


def test_serialized_features_equal_numpy_save(tmp_path):
    features = torch.randn(7, 4, 6).half()
    np.save(tmp_path / "features.npy", features.numpy())
    assert bytes(serialize_features(features.split(3))) == (tmp_path / "features.npy").read_bytes()
