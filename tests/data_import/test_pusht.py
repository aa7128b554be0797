"""PushT with absolute actions, and the download of the published demonstrations."""

import functools
import hashlib
import http.server
import shutil
import threading

import cv2
import numpy as np
import pytest
import zarr
from data_import import source_files as sources

from rayprh.data import demonstrations
from rayprh.data.pusht_conversion import estimate_pose
from rayprh.envs import make_env
from rayprh.errors import InputError
from rayprh.stages.context import StageContext
from rayprh.study.env_data import fetch_demonstrations
from rayprh.study.preflight import run_preflight_checks
from rayprh.study.status import StudyStatus

# The corners of the bar and of the stem, in the block's frame.
KEYPOINTS = np.array([(60, 0), (60, 30), (-60, 30), (-60, 0), (15, 30), (15, 120), (-15, 120), (-15, 30)])
NAME = "pusht-demonstrations"


@pytest.fixture(scope="module")
def episodes():
    return sources.simulate_episodes("pusht", [21, 22, 23], size=96)


def compute_targets(episode):
    return episode["states"][:, :2] + 100 * episode["actions"]


def compute_keypoints(states):
    points = (KEYPOINTS @ [1, 1j]) * np.exp(1j * states[:, 4:5]) + (states[:, 2:4] @ [1, 1j])[:, None]
    return points.view(float)


def read_column(store, column):
    dataset = sources.open_dataset(store, "demo")
    episodes = [episode for shard in dataset.shards for episode in dataset.read_episodes(shard)]
    return np.concatenate(
        [getattr(episode, column) for episode in sorted(episodes, key=lambda row: len(row.actions))]
    )


@pytest.mark.parametrize("layout", ["poses", "keypoints"])
def test_absolute_actions_convert_to_simulator_conventions(layout, episodes, tmp_path, store, run_import):
    stored = [
        {"img": row["frames"], "actions": compute_targets(row), "state": row["states"][:, :5]}
        | (
            {"agent_pos": row["states"][:, :2], "state": compute_keypoints(row["states"])}
            if layout == "keypoints"
            else {}
        )
        for row in episodes
    ]
    _, worlds = run_import(
        sources.write_ends(tmp_path / "demo.npz", stored), "--world", "pusht", "--frame-stride", 5
    )
    for column, expected in sources.concatenate_episodes(episodes).items():
        if column != "frames":
            np.testing.assert_allclose(read_column(store, column), expected, atol=1e-4)
    assert store.read_record("dataset", "demo")["frame_shape"] == [224, 224]
    assert worlds["demo"]["simulator"] == "pusht"


def test_missing_block_pose_is_estimated_from_frames(episodes, tmp_path, store, run_import):
    stored = [
        {"img": row["frames"], "actions": compute_targets(row), "agent_pos": row["states"][:, :2]}
        for row in episodes
    ]
    _, worlds = run_import(
        sources.write_ends(tmp_path / "demo.npz", stored), "--world", "pusht", "--frame-stride", 20
    )
    errors = np.abs(read_column(store, "states") - sources.concatenate_episodes(episodes)["states"])
    assert errors[:, [0, 1, 5, 6]].max() < 1e-6
    assert np.median(errors[:, 2:4]) < 1
    assert worlds["demo"]["simulator"] == "pusht"


def test_estimate_pose_rejects_other_images():
    frame = cv2.resize(sources.generate_episodes([1])[0]["frames"][0], (96, 96))
    assert estimate_pose(make_env("pusht"), frame, np.array([99.0, 99.0])) is None


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def archive_path(episodes, server_url, tmp_path, monkeypatch):
    """Serve synthetic demonstrations in the published layout, and register them in place of the real ones."""
    lengths = tuple(sources.get_lengths(episodes))
    arrays = {
        "data/state": np.concatenate([row["states"][:, :5] for row in episodes], dtype=np.float32),
        "data/action": np.concatenate([compute_targets(row) for row in episodes], dtype=np.float32),
        "meta/episode_ends": np.cumsum(lengths),
    }
    group = zarr.open_group(tmp_path / "root" / "pusht" / "replay.zarr", mode="w", zarr_format=2)
    digests = {}
    for path, values in arrays.items():
        group.create_array(path, data=values)
        digests[path.partition("/")[2]] = hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()
    published = demonstrations.Demonstrations(f"{server_url}/pusht.zip", "test data", digests, lengths)
    monkeypatch.setitem(demonstrations.DEMONSTRATIONS, NAME, published)
    shutil.make_archive(str(tmp_path / "pusht"), "zip", tmp_path / "root")
    return tmp_path / "pusht.zip"


@pytest.fixture
def open_replay_study(archive_path, open_study):
    return functools.partial(
        open_study, simulator="pusht", replay=NAME, episodes=6, frame_stride=5, history=1
    )


def test_downloaded_demonstrations_replay_exactly_without_noise(open_replay_study, episodes, store, compute):
    study = open_replay_study(replay_noise=0)
    compute(study, {"demonstrations", "replay"})
    replays = StageContext(store).load_dataset(study.datasets[0].data).read_episodes("val-00000")
    np.testing.assert_allclose(replays[0].states, episodes[-1]["states"], atol=0.01)


def test_status_requires_no_download(open_replay_study, archive_path):
    archive_path.unlink()
    assert {"demonstrations", "replay"} <= {
        job.stage.name for job in StudyStatus(open_replay_study()).pending
    }


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [(lambda path: path.unlink(), "cannot download"), (sources.truncate_file, "truncated or corrupt")],
)
def test_failed_download_stops_preflight_and_names_setting(
    corrupt_file, message, open_replay_study, archive_path
):
    corrupt_file(archive_path)
    with pytest.raises(InputError, match=rf"{message}.*worlds\.demo\.replay_source"):
        run_preflight_checks(StudyStatus(open_replay_study()), download=False)


def test_modified_array_fails_verification(open_replay_study, tmp_path, store):
    zarr.open_array(tmp_path / "root/pusht/replay.zarr/data/action")[3, 0] = 1
    study = open_replay_study(replay_source=str(tmp_path / "root/pusht/replay.zarr"))
    with pytest.raises(InputError, match="action has SHA-256"):
        fetch_demonstrations(store, study.jobs)


def test_local_copy_completes_same_artifact(open_replay_study, archive_path, store):
    local_copy = archive_path.rename(archive_path.with_name("copy.zip"))
    fetch_demonstrations(store, open_replay_study(replay_source=str(local_copy)).jobs)
    study = open_replay_study()
    assert StudyStatus(study).get_missing_partitions(study.datasets[0].data.inputs["source"]) == []


def test_published_lengths_match_published_digest():
    published = demonstrations.DEMONSTRATIONS[NAME]
    ends = np.cumsum(published.lengths).astype("<f4")
    assert hashlib.sha256(ends.tobytes()).hexdigest() == published.digests["episode_ends"]
