"""Zarr, Lance, LeRobot, Minari and stable-worldmodel sources, written by their native libraries.

lerobot 0.3.3 (v2.1) and 0.7.1 (v3.0) wrote lerobot.tar.xz from the values of `generate_lerobot_episodes`.
"""

import io
import json
import shutil
import tarfile
from pathlib import Path

import gymnasium
import h5py
import hdf5plugin
import numpy as np
import pytest
import zarr
from data_import import source_files as sources
from PIL import Image

from rayprh.data.formats import lance as lance_format

LEROBOT_LAYOUTS = ("v2_image", "v2_video", "v3_image", "v3_video")
WRIST_CAMERA = ("--key", "frames=wrist")


def generate_lerobot_episodes():
    """Return the wrist camera's episodes, whose color encodes the episode and step."""
    return [
        {
            "frames": np.array([np.full((48, 64, 3), (40 * index, 20 * t, 100)) for t in range(length)]),
            "actions": np.array([(t, index) for t in range(length)]),
            "proprio": np.array([(index, t, 1) for t in range(length)]),
        }
        for index, length in enumerate((7, 10, 5))
    ]


@pytest.fixture
def lerobot_directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("lerobot.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def update_lerobot_info(directory, **fields):
    path = directory / "meta" / "info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("layout", LEROBOT_LAYOUTS)
def test_lerobot_imports_selected_camera_with_stored_split(layout, lerobot_directory, store, run_import):
    update_lerobot_info(lerobot_directory / layout, splits={"train": "0:2", "val": "2:3"})
    run_import(lerobot_directory / layout, *WRIST_CAMERA)
    episodes = generate_lerobot_episodes()
    sources.assert_split_equals(store, layout, "train", episodes[:2], max_pixel_error=2)
    sources.assert_split_equals(store, layout, "val", episodes[2:], max_pixel_error=2)


def test_lerobot_with_two_cameras_requires_key(lerobot_directory, get_import_error):
    message = get_import_error(lerobot_directory / "v3_video")
    assert "observation.images.top and observation.images.wrist could each be the frames" in message


@pytest.mark.parametrize("layout", ["v2_video", "v3_video"])
def test_lerobot_missing_video_is_named(layout, lerobot_directory, get_import_error):
    video = max((lerobot_directory / layout).rglob("*.mp4"))
    video.unlink()
    assert f"{video} is missing" in get_import_error(lerobot_directory / layout, *WRIST_CAMERA)


def test_lerobot_version_1_is_rejected(lerobot_directory, get_import_error):
    update_lerobot_info(lerobot_directory / "v2_video", codebase_version="v1.6")
    assert "convert the dataset to v2 or v3" in get_import_error(lerobot_directory / "v2_video")


def write_zarr(path, episodes, zarr_format):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for name, rows in sources.concatenate_episodes(episodes).items():
        rows = rows.astype(np.float32) if name == "frames" else rows
        group.create_array(f"data/{name}", data=rows, chunks=(16, *rows.shape[1:]))
    group.create_array("meta/episode_ends", data=np.cumsum(sources.get_lengths(episodes)))
    return path


@pytest.mark.parametrize(("zarr_format", "is_zipped"), [(2, False), (3, False), (2, True)])
def test_zarr_replay_buffer_imports_exactly(zarr_format, is_zipped, tmp_path, store, run_import, monkeypatch):
    monkeypatch.setattr("rayprh.data.formats.archives.BLOCK_BYTES", 1)  # Episodes then span several blocks.
    episodes = sources.generate_episodes()
    source = write_zarr(tmp_path / "root" / "demo.zarr", episodes, zarr_format)
    run_import(shutil.make_archive(str(tmp_path / "demo"), "zip", source.parent) if is_zipped else source)
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


def test_zarr_pickle_codec_is_rejected(tmp_path, get_import_error):
    source = write_zarr(tmp_path / "demo.zarr", sources.generate_episodes(), 2)
    path = source / "data" / "actions" / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"filters": [{"id": "pickle"}]}))
    assert "pickle" in get_import_error(source).replace(str(tmp_path), "")


def test_hdf5_blosc_filter_is_decoded(tmp_path, store, run_import):
    episodes = sources.generate_gradient_episodes()
    with h5py.File(tmp_path / "demo.h5", "w") as file:
        for name, rows in sources.concatenate_episodes(episodes).items():
            file.create_dataset(name, data=rows, compression=hdf5plugin.Blosc("lz4"))
        file["ep_len"] = sources.get_lengths(episodes)
    run_import(tmp_path / "demo.h5")
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


def encode_image(frame, image_format):
    Image.fromarray(frame).save(file := io.BytesIO(), image_format)
    return file.getvalue()


@pytest.mark.parametrize("layout", ["variable length", "zero padded", "fixed length string"])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_hdf5_encoded_rows_are_decoded(image_format, layout, tmp_path, store, run_import):
    episodes = sources.generate_gradient_episodes()
    with h5py.File(tmp_path / "demo.h5", "w") as file:
        for index, episode in enumerate(episodes):
            group = file.create_group(f"episode_{index}")
            group["actions"] = episode["actions"]
            images = [encode_image(frame, image_format) for frame in episode["frames"]]
            if layout == "variable length":
                dataset = group.create_dataset("camera", (len(images),), h5py.vlen_dtype(np.uint8))
                for step, image in enumerate(images):
                    dataset[step] = np.frombuffer(image, np.uint8)
            else:
                rows = np.array(images)
                group["camera"] = (
                    rows.view(np.uint8).reshape(len(rows), -1) if layout == "zero padded" else rows
                )
            episode["frames"] = np.array([Image.open(io.BytesIO(image)) for image in images])
            del episode["proprio"]
    run_import(tmp_path / "demo.h5")
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_dataset_equals_library_output(data_format, tmp_path, store, run_import):
    minari_storage = pytest.importorskip("minari.dataset.minari_storage")
    from minari.data_collector import EpisodeBuffer

    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (32, 48, 3), np.uint8), proprio=gymnasium.spaces.Box(-9, 9, (3,))
    )
    (tmp_path / "demo").mkdir()
    storage = minari_storage.MinariStorage.new(
        tmp_path / "demo" / "data",
        observation_space,
        gymnasium.spaces.Box(-9, 9, (2,)),
        data_format=data_format,
    )
    for episode in sources.generate_gradient_episodes(extra=1):
        flags = [False] * len(episode["actions"])
        observations = {"camera": episode["frames"], "proprio": episode["proprio"]}
        storage.update_episodes(
            [EpisodeBuffer(None, None, None, observations, episode["actions"], flags, flags, flags, {})]
        )
    run_import(tmp_path / "demo")
    expected = [
        {
            "frames": row["observations"]["camera"][:-1],
            "proprio": row["observations"]["proprio"][:-1],
            "actions": row["actions"],
        }
        for row in storage.get_episodes(range(storage.total_episodes))
    ]
    sources.assert_dino_wm_split_equals(store, "demo", expected)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["demo.h5", "demo.lance", "folder"])
def test_stable_worldmodel_dataset_drops_trailing_nan_action(name, tmp_path, store, run_import, monkeypatch):
    monkeypatch.setattr(lance_format, "_MAX_BLOCK_ROWS", 4)
    library = pytest.importorskip("stable_worldmodel.data")
    episodes = sources.generate_gradient_episodes(extra=1)
    writer_format = library.get_format({"demo.h5": "hdf5", "demo.lance": "lance"}.get(name, name))
    padding = [np.full(2, np.nan, np.float32)]
    with writer_format.open_writer(tmp_path / name) as writer:
        writer.write_episodes(
            {
                "pixels": list(row["frames"]),
                "action": [*row["actions"], *padding],
                "proprio": list(row["proprio"]),
            }
            for row in episodes
        )
    run_import(tmp_path / name, "--name", "demo")
    sources.assert_dino_wm_split_equals(
        store, "demo", sources.generate_gradient_episodes(), max_pixel_error=2.5
    )


def test_lance_table_imports_exactly(tmp_path, store, run_import):
    lance = pytest.importorskip("lance")
    import pyarrow as pa

    episodes = sources.generate_gradient_episodes()
    rows = sources.concatenate_episodes(episodes)
    table = {
        "episode_idx": np.repeat(np.arange(len(episodes)), sources.get_lengths(episodes)),
        "pixels": [encode_image(frame, "PNG") for frame in rows["frames"]],
        "action": pa.FixedSizeListArray.from_arrays(rows["actions"].ravel(), 2),
        "proprio": rows["proprio"].tolist(),
    }
    lance.write_dataset(pa.table(table), tmp_path / "demo.lance", max_rows_per_file=8)
    run_import(tmp_path / "demo.lance")
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


def test_stable_worldmodel_video_directory_imports(tmp_path, store, run_import):
    episodes, source = sources.generate_gradient_episodes(), tmp_path / "demo"
    rows, lengths = sources.concatenate_episodes(episodes), sources.get_lengths(episodes)
    for index, episode in enumerate(episodes):
        sources.write_video(source / "pixels" / f"ep_{index}.mp4", episode["frames"])
    columns = {"action": rows["actions"], "proprio": rows["proprio"], "ep_len": lengths}
    for name, values in (columns | {"ep_offset": np.cumsum([0, *lengths[:-1]])}).items():
        np.savez(source / name, values)
    run_import(source)
    sources.assert_dino_wm_split_equals(store, "demo", episodes, max_pixel_error=3)
