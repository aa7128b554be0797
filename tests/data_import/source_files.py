"""Synthetic episodes, writers for each source layout, and assertions on imported datasets."""

import pickle
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import torch

from rayprh.data.episodes import Dataset
from rayprh.envs import make_env

LENGTHS = (5, 9, 3, 7, 4, 6, 8, 2, 5, 6, 3)  # Over ten episodes, to test natural sorting.


def generate_episodes(lengths=LENGTHS, extra=0, seed=0):
    """Each episode has `extra` more observations than actions; the other values do not depend on it."""
    rng, episodes = np.random.default_rng(seed), []
    for length in lengths:
        observations = {
            "frames": rng.integers(0, 256, (length + 1, 12, 16, 3), dtype=np.uint8),
            "proprio": rng.normal(size=(length + 1, 3)).astype(np.float32),
            "states": rng.normal(size=(length + 1, 4)),
        }
        actions = rng.normal(size=(length, 2)).astype(np.float32)
        episodes.append(
            {name: rows[: length + extra] for name, rows in observations.items()} | {"actions": actions}
        )
    return episodes


def generate_gradient_episodes(extra=0):
    """Return episodes whose frames are smooth enough for lossy codecs, and differ by 15 levels per step."""
    episodes = generate_episodes((5, 12, 3), extra)
    for index, episode in enumerate(episodes):
        steps, rows, columns = np.indices((len(episode.pop("states")), 32, 48))
        episode["frames"] = np.stack([15 * steps + 30, 60 * index + 2 * rows, 3 * columns], -1).astype(
            np.uint8
        )
    return episodes


def simulate_episodes(env, lengths, size=32):
    env, rng, episodes = (
        make_env(env) if isinstance(env, str) else env,
        np.random.default_rng(0),
        [],
    )
    for length in lengths:
        states, actions = env.record(rng, length)
        frames, proprio = [], []
        for state in states:
            env.restore(state)
            frames.append(cv2.resize(env.draw(), (size, size), interpolation=cv2.INTER_AREA))
            proprio.append(env.proprio())
        episodes.append(
            {"frames": np.array(frames), "actions": actions, "proprio": np.array(proprio), "states": states}
        )
    return episodes


def map_columns(episodes, **changes):
    return [
        {name: changes.get(name, np.copy)(rows) for name, rows in episode.items()} for episode in episodes
    ]


def pad_column(episodes, name):
    """Pad floats with NaN, so that reading past an episode's end fails."""
    columns = [episode[name] for episode in episodes]
    padding = np.nan if columns[0].dtype.kind == "f" else 0
    array = np.full((len(columns), max(map(len, columns)), *columns[0].shape[1:]), padding, columns[0].dtype)
    for row, column in zip(array, columns, strict=True):
        row[: len(column)] = column
    return array


def get_lengths(episodes):
    return [len(episode["actions"]) for episode in episodes]


def save_arrays(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def write_directory(path, episodes):
    for index, episode in enumerate(episodes):
        save_arrays(path.with_suffix("") / f"episode_{index}{path.suffix}", episode)
    return path.with_suffix("")


def write_groups(path, episodes):
    arrays = {
        f"data/demo_{i}/{name}": rows for i, episode in enumerate(episodes) for name, rows in episode.items()
    }
    return save_arrays(path, arrays | {"data/mask/train": np.arange(3)})


def write_padded(path, episodes):
    return save_arrays(
        path, {name: pad_column(episodes, name) for name in episodes[0]} | {"lengths": get_lengths(episodes)}
    )


def concatenate_episodes(episodes):
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def write_ends(path, episodes):
    return save_arrays(
        path, concatenate_episodes(episodes) | {"meta/episode_ends": np.cumsum(get_lengths(episodes))}
    )


def write_lengths(path, episodes):
    return save_arrays(path, concatenate_episodes(episodes) | {"ep_len": get_lengths(episodes)})


def write_indices(path, episodes):
    return save_arrays(
        path,
        concatenate_episodes(episodes)
        | {"episode_index": np.repeat(np.arange(len(episodes)), get_lengths(episodes))},
    )


def save_tensor(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(torch.as_tensor(np.array(values)), path)


def _write_navigation_files(directory, episodes):
    for name in ("states", "actions"):
        save_tensor(directory / f"{name}.pth", pad_column(episodes, name))
    for index, episode in enumerate(episodes):
        save_tensor(directory / "obses" / f"episode_{index:03d}.pth", episode["frames"])
    return directory


def write_wall(directory, episodes, door=30):
    for name, center in (("door", door), ("wall", 32)):
        save_tensor(
            directory / f"{name}_locations.pth",
            np.full((len(episodes), len(episodes[0]["actions"]), 1), center),
        )
    return _write_navigation_files(
        directory, map_columns(episodes, frames=lambda f: f.transpose(0, 3, 1, 2).astype(np.float32))
    )


def write_point_maze(directory, episodes):
    save_tensor(directory / "seq_lengths.pth", get_lengths(episodes))
    return _write_navigation_files(directory, episodes)


def write_pusht(directory, train, val):
    for split, episodes, container in (("train", train, list), ("val", val, np.array)):
        states = pad_column(episodes, "states")
        save_tensor(directory / split / "states.pth", states[..., :5])
        save_tensor(directory / split / "velocities.pth", states[..., 5:])
        save_tensor(directory / split / "rel_actions.pth", 100 * pad_column(episodes, "actions"))
        lengths = container([np.int64(length) for length in get_lengths(episodes)])
        (directory / split / "seq_lengths.pkl").write_bytes(pickle.dumps(lengths))
        (directory / split / "obses").mkdir()
        for index, episode in enumerate(episodes):
            write_video(directory / split / "obses" / f"episode_{index:03d}.mp4", episode["frames"])
    return directory


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=10, options={"crf": "5"})
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())


def write_deformable(directory, episodes):
    actions = pad_column(episodes, "actions")
    save_tensor(directory / "actions.pth", actions)
    save_tensor(directory / "states.pth", np.ones((*actions.shape[:2], 6, 4)))
    for index, episode in enumerate(episodes):
        save_tensor(directory / f"{index:06d}" / "obses.pth", episode["frames"])
    return directory


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def open_dataset(store, name):
    record = store.read_record("dataset", name)
    return Dataset(store.get_artifact("dataset", record["key"]), record["lengths"])


def assert_split_equals(store, name, split, episodes, max_pixel_error=0):
    dataset, expected = open_dataset(store, name), concatenate_episodes(episodes)
    shards = dataset.list_shards(split)
    assert [n for shard in shards for n in dataset.infos[shard]["lengths"]] == get_lengths(episodes)
    frames = np.concatenate([batch for shard in shards for batch in dataset.iterate_frames(shard, 64)])
    strided = np.concatenate([episode["frames"][:: dataset.frame_stride] for episode in episodes])
    assert np.abs(frames.astype(int) - strided).mean() <= max_pixel_error
    for stored, source_column in (("action", "actions"), ("proprio", "proprio"), ("state", "states")):
        if source_column in expected:
            values = np.concatenate([dataset.read_steps(shard)[stored] for shard in shards])
            np.testing.assert_allclose(values, expected[source_column], rtol=1e-6)


def assert_dino_wm_split_equals(store, name, episodes, max_pixel_error=0):
    order = torch.randperm(len(episodes), generator=torch.Generator().manual_seed(42)).tolist()
    count = int(0.9 * len(episodes))
    for split, members in (("train", order[:count]), ("val", order[count:])):
        assert_split_equals(
            store, name, split, [episodes[index] for index in sorted(members)], max_pixel_error
        )


def read_store_files(store):
    return {path: path.read_bytes() for path in Path(str(store)).rglob("*") if path.is_file()}
