"""Artifacts, checksums and the node cache."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rayprh.data.episodes import Dataset, Episode, compress_frame, write_shard
from rayprh.errors import RayprhError
from rayprh.store import ChecksumError, Store, compute_cache_key
from rayprh.store.cache import NodeCache

CONTENTS = b"0123456789" * 10


def write_artifact(directory, stage="encode"):
    artifact = Store(directory).get_artifact(stage, compute_cache_key("test"))
    artifact.write("one", {"a.bin": CONTENTS}, {"score": 0.25})
    return artifact


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPRH_CACHE", str(tmp_path))
    return NodeCache(limit_bytes=25)


def test_key_depends_on_values_and_not_on_order():
    key = compute_cache_key({"a": 1, "b": [2.0]})
    assert compute_cache_key({"b": [2.0], "a": 1}) == key != compute_cache_key({"a": 1, "b": [2.5]})


def test_key_rejects_a_value_without_a_stable_serialization():
    with pytest.raises(TypeError):
        compute_cache_key({1, 2})


@pytest.mark.parametrize("pattern", ["*.a.bin", "*.receipt"])
@pytest.mark.parametrize("reader", ["read", "map"])
@pytest.mark.parametrize("seed", range(8))
def test_corrupt_file_raises_and_invalidates_its_partition(pattern, reader, seed, tmp_path):
    artifact, rng = write_artifact(tmp_path), np.random.default_rng(seed)
    assert bytes(getattr(artifact, reader)("one", "a.bin")) == CONTENTS
    (path,) = tmp_path.rglob(pattern)
    data, index = bytearray(path.read_bytes()), rng.integers(path.stat().st_size) * (seed > 0)
    data[index] ^= 1
    path.with_name("new").write_bytes(data if seed % 2 else data[:index])
    path.with_name("new").replace(path)
    with pytest.raises(ChecksumError):
        getattr(artifact, reader)("one", "a.bin")
    assert artifact.list_partitions() == set()


def test_corrupt_import_raises_and_is_kept(tmp_path):
    artifact = write_artifact(tmp_path, "dataset")
    next(tmp_path.rglob("*.a.bin")).write_bytes(b"01")
    with pytest.raises(RayprhError, match="rayprh import"):
        artifact.read("one", "a.bin")
    assert artifact.list_partitions() == {"one"}


def test_second_writer_leaves_the_first_writers_file_intact(tmp_path):
    artifact = write_artifact(tmp_path)
    digest = artifact.read_metadata("one").files["a.bin"]
    artifact.write("one", {"a.bin": b"other"})
    assert artifact.read("one", "a.bin") == b"other"
    assert (tmp_path / artifact.get_file_path("one", "a.bin", digest)).read_bytes() == CONTENTS


def test_later_format_version_raises(tmp_path):
    artifact = write_artifact(tmp_path)
    artifact.write_manifest("label", {})
    (path,) = tmp_path.rglob("manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(RayprhError, match="format 99; upgrade"):
        artifact.read_record("manifest.json")


def test_cache_evicts_the_least_recently_used_file(cache):
    for timestamp, letter in enumerate("ab"):
        os.utime(cache.fetch_file(letter * 24, lambda: b"x" * 10), (timestamp, timestamp))
    cache.fetch_file("a" * 24, lambda: pytest.fail("downloaded twice"))
    cache.fetch_file("c" * 24, lambda: b"x" * 10)
    assert sorted(path.name[0] for path in cache.directory.glob("[!.]*")) == ["a", "c"]


def test_cache_eviction_keeps_user_files(cache):
    cache.directory.mkdir()
    (cache.directory / "notes.txt").write_bytes(CONTENTS)
    cache.fetch_file("a" * 24, lambda: CONTENTS)
    assert (cache.directory / "notes.txt").exists()


def test_concurrent_cache_misses_download_once(cache):
    downloads = []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: cache.fetch_file("a" * 24, lambda: downloads.append(1) or b"x"), range(8)))
    assert downloads == [1]


@pytest.fixture
def dataset_and_episodes(tmp_path):
    rng, artifact = (
        np.random.default_rng(0),
        Store(tmp_path).get_artifact("collect", compute_cache_key("data")),
    )
    frames, episodes = rng.integers(0, 256, (3, 8, 6, 3), dtype=np.uint8), {}
    for index, name in enumerate(["train-00000", "train-00001", "val-00000"]):
        actions = rng.normal(5 * index, 2, (5 + index % 2, 2)).astype(np.float32)
        episodes[name] = Episode(
            list(map(compress_frame, frames)), actions, np.zeros((len(actions), 1)), None
        )
        write_shard(artifact, name, index, [episodes[name]], stride=2)
    return Dataset(artifact, list(episodes)), episodes, frames


def test_episodes_round_trip_exactly(dataset_and_episodes):
    dataset, episodes, frames = dataset_and_episodes
    np.testing.assert_array_equal(np.concatenate(list(dataset.iterate_frames("val-00000", 2))), frames)
    np.testing.assert_array_equal(dataset.read_steps("val-00000")["action"], episodes["val-00000"].actions)


def test_statistics_use_only_the_training_split(dataset_and_episodes):
    dataset, episodes, _ = dataset_and_episodes
    actions = np.concatenate([episodes[name].actions for name in dataset.list_shards("train")], dtype=float)
    np.testing.assert_allclose(
        dataset.compute_statistics("action"), [actions.mean(0), actions.std(0, ddof=1)]
    )
    np.testing.assert_array_equal(dataset.compute_statistics("proprio"), [[0], [1]])
