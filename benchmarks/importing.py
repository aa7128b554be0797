"""The time to import each dataset format, against reading it with its native library, and peak memory.

Each library reads every frame and action, one episode at a time. LeRobot conflicts with this project's
dependency versions, so its baseline is PyArrow and PyAV, which LeRobot calls.
"""

import functools
import json
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Row, get_peak_memory_gib, require_valid, time_interleaved
from rayprh.data.formats.base import ReadOptions
from rayprh.data.formats.registry import open_source_dataset
from rayprh.data.importer import import_dataset
from rayprh.data.pixels import FrameConverter
from rayprh.store import Store

EPISODE_COUNT, STEP_COUNT, FRAME_SIZE = 20, 50, 96

type Reader = Callable[[], int]  # Reads a dataset with its library, and returns the number of frames.


@functools.cache
def render_episode() -> tuple[np.ndarray, np.ndarray]:
    """Return the frames and actions of a PushT episode, which every dataset repeats."""
    import cv2

    from rayprh.envs import make_env

    env, rng, frames = make_env("pusht"), np.random.default_rng(0), []
    env.reset(seed=0)
    actions = rng.uniform(-0.4, 0.4, (STEP_COUNT, 2)).astype(np.float32)
    for action in actions:
        frames.append(cv2.resize(env.draw(), (FRAME_SIZE, FRAME_SIZE), interpolation=cv2.INTER_AREA))
        env.advance(action)
    return np.array(frames), actions


def list_episode_rows(episode_count: int) -> list[slice]:
    """Return the rows of each episode in flat arrays."""
    return [slice(index * STEP_COUNT, (index + 1) * STEP_COUNT) for index in range(episode_count)]


def write_zarr(path: Path, episode_count: int) -> Reader:
    """Write a replay buffer as Diffusion Policy does."""
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=2)
    for name, rows in zip(("data/img", "data/action"), render_episode(), strict=True):
        group.create_array(name, data=np.concatenate([rows] * episode_count), chunks=(161, *rows.shape[1:]))
    group.create_array("meta/episode_ends", data=STEP_COUNT * np.arange(1, episode_count + 1))

    def read_dataset() -> int:
        frames, actions = (zarr.open_array(path / "data" / name, mode="r") for name in ("img", "action"))
        return sum(min(len(frames[rows]), len(actions[rows])) for rows in list_episode_rows(episode_count))

    return read_dataset


def write_stable_worldmodel(format_name: str, path: Path, episode_count: int) -> Reader:
    """Write a dataset with stable-worldmodel's writer for `format_name`."""
    from stable_worldmodel.data import get_format

    library, (frames, actions) = get_format(format_name), render_episode()
    with library.open_writer(path) as writer:
        writer.write_episodes([{"pixels": list(frames), "action": list(actions)}] * episode_count)

    def read_dataset() -> int:
        dataset = library.open_reader(path)
        return sum(len(dataset.load_episode(index)["pixels"]) for index in range(episode_count))

    return read_dataset


def write_minari(path: Path, episode_count: int) -> Reader:
    """Write a Minari dataset with JPEG observations."""
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    (frames, actions), flags = render_episode(), [False] * STEP_COUNT
    path.mkdir()
    storage = MinariStorage.new(path / "data", Box(0, 255, frames.shape[1:], np.uint8), Box(-1, 1, (2,)))
    observations = np.concatenate([frames, frames[-1:]])
    storage.update_episodes(
        [EpisodeBuffer(None, None, None, observations, actions, flags, flags, flags, {})] * episode_count
    )
    return lambda: sum(len(row["observations"]) - 1 for row in storage.get_episodes(range(episode_count)))


def write_video(path: Path, repeat_count: int) -> None:
    """Write the episode `repeat_count` times, with LeRobot's keyframe interval."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"g": "2"}, width=FRAME_SIZE, height=FRAME_SIZE)
        for frame in [*render_episode()[0]] * repeat_count:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def count_decoded_frames(path: Path) -> int:
    """Decode a video to RGB arrays with PyAV."""
    import av

    with av.open(path) as container:
        return sum(frame.to_ndarray(format="rgb24").ndim == 3 for frame in container.decode(video=0))


def write_lerobot(path: Path, episode_count: int) -> Reader:
    """Write LeRobot's v3 layout, with one video and one Parquet file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    write_video(path / "video.mp4", episode_count)
    indices = np.arange(episode_count)
    steps = {"episode_index": indices.repeat(STEP_COUNT), "action": list(render_episode()[1]) * episode_count}
    pq.write_table(pa.table(steps), path / "data.parquet")
    episodes: dict[str, Any] = {"episode_index": indices, "length": 0 * indices + STEP_COUNT}
    episodes["videos/camera/from_timestamp"] = indices * STEP_COUNT / 10
    episodes |= {f"{a}/{b}_index": 0 * indices for a in ("data", "videos/camera") for b in ("chunk", "file")}
    (directory := path / "meta" / "episodes" / "chunk-000").mkdir(parents=True)
    pq.write_table(pa.table(episodes), directory / "file-000.parquet")
    features = {"camera": {"dtype": "video"}, "action": {"dtype": "float32"}}
    info = {"codebase_version": "v3.0", "data_path": "data.parquet", "video_path": "video.mp4"}
    (path / "meta" / "info.json").write_text(json.dumps(info | {"features": features}))
    return lambda: min(len(pq.read_table(path / "data.parquet")), count_decoded_frames(path / "video.mp4"))


def write_video_directory(path: Path, episode_count: int) -> Reader:
    """Write one MP4 and one NPY file per episode."""
    for index in range(episode_count):
        write_video(path / f"ep{index}.mp4", 1)
        np.save(path / f"ep{index}.npy", render_episode()[1])
    return lambda: sum(
        min(count_decoded_frames(video), len(np.load(video.with_suffix(".npy"))))
        for video in path.glob("*.mp4")
    )


WRITERS: dict[str, Callable[[Path, int], Reader]] = {
    "replay.zarr": write_zarr,
    "stable_worldmodel.h5": functools.partial(write_stable_worldmodel, "hdf5"),
    "stable_worldmodel.lance": functools.partial(write_stable_worldmodel, "lance"),
    "stable_worldmodel_images": functools.partial(write_stable_worldmodel, "folder"),
    "minari": write_minari,
    "lerobot_v3": write_lerobot,
    "video_directory": write_video_directory,
}


def read_source(path: Path) -> int:
    """Read all episodes as the importer does, without storing them. Return the number of frames."""
    source = open_source_dataset(path, ReadOptions())
    converter = FrameConverter(source, None)
    return sum(
        1 for row in source.iterate_episodes() if row.frames for _ in converter.iterate_frames(row.frames)
    )


def import_source(path: Path) -> float:
    """Import `path` into a temporary store, and return the peak memory of this process in GiB."""
    with tempfile.TemporaryDirectory() as directory:
        import_dataset(Store(directory), open_source_dataset(path, ReadOptions()))
    return get_peak_memory_gib()


def measure_times() -> Iterator[Row]:
    """Yield the milliseconds per frame of each format's library, of rayprh's reader, and of an import."""
    frame_count = EPISODE_COUNT * STEP_COUNT
    for name, write_dataset in WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            read_dataset = write_dataset(path := Path(directory) / name, EPISODE_COUNT)
            require_valid(
                read_dataset() == read_source(path) == frame_count, f"{name} has the wrong frame count"
            )
            functions = {"read": read_source, "import": import_source}
            seconds = time_interleaved(
                {"library": read_dataset} | {k: functools.partial(f, path) for k, f in functions.items()}
            )
        yield {"case": name} | {f"{key}_ms": 1e3 * value / frame_count for key, value in seconds.items()}


def measure_memory() -> Iterator[Row]:
    """Yield each format's peak memory in a new process, and the same at ten times the episodes."""
    for name, write_dataset in WRITERS.items():
        row: Row = {"case": f"{name} memory"}
        for episode_count in (2 * EPISODE_COUNT, 20 * EPISODE_COUNT):
            with (
                tempfile.TemporaryDirectory() as directory,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
            ):
                write_dataset(path := Path(directory) / name, episode_count)
                row[f"gib_at_{episode_count}_episodes"] = pool.submit(import_source, path).result()
        yield row


def run() -> Iterator[Row]:
    """Yield the times and then the peak memory of every format."""
    yield from measure_times()
    yield from measure_memory()
