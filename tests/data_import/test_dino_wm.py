"""DINO-WM's dataset layouts, with episodes from the built-in simulators."""

import pickle

import numpy as np
import pytest
import torch
from data_import import source_files as sources
from data_import.mock_dino_wm import FileCreatingObject

from rayprh.envs import pointmaze
from rayprh.errors import InputError


@pytest.fixture(scope="module")
def wall_episodes():
    return sources.simulate_episodes("wall", [10] * 12)


@pytest.fixture(scope="module")
def pusht_episodes():
    return sources.simulate_episodes("pusht", [12, 7, 9, 10, 6], size=96)


def test_wall_imports_and_matches_simulator(wall_episodes, tmp_path, store, run_import):
    output, worlds = run_import(sources.write_wall(tmp_path / "wall_single", wall_episodes))
    sources.assert_dino_wm_split_equals(store, "wall_single", wall_episodes)
    assert "100% agree" in output
    assert "2 x fits 100%" in output
    assert worlds == {
        "wall_single": {"data": "wall_single", "simulator": "wall", "history": 1, "frameskip": 5}
    }


def test_wall_step_mismatch_suggests_action_scale(wall_episodes, tmp_path, store, run_import):
    source = sources.write_wall(
        tmp_path / "demo", sources.map_columns(wall_episodes, actions=lambda actions: 2 * actions)
    )
    output, worlds = run_import(source)
    assert "1 x the source's action fits 100%" in output
    assert worlds["demo"]["simulator"] is None
    message = store.read_record("dataset", "demo")["unfit_simulators"]["wall"]
    assert message in output

    output, worlds = run_import(source, *message.partition("import again with")[2].split())
    sources.assert_dino_wm_split_equals(store, "demo", wall_episodes)
    assert "1 x the source's action fits 100%" in output
    assert "WARNING" not in output
    assert worlds["demo"]["simulator"] == "wall"


def test_minority_of_mismatched_transitions_is_reported(wall_episodes, tmp_path, run_import):
    episodes = sources.map_columns(
        wall_episodes[:2], actions=lambda actions: actions * (np.arange(10) != 4)[:, None]
    )
    output, worlds = run_import(sources.write_wall(tmp_path / "demo", episodes))
    assert "18 transitions in wall: 89% agree" in output
    assert "Note: 2 transitions end in another state" in output
    assert worlds["demo"]["simulator"] == "wall"


def test_wall_with_other_door_position_has_no_simulator(wall_episodes, tmp_path, run_import):
    output, worlds = run_import(sources.write_wall(tmp_path / "demo", wall_episodes, door=20))
    assert "the door at 20, and the simulator at 30" in output
    assert worlds["demo"]["simulator"] is None


def test_point_maze_imports_and_matches_simulator(tmp_path, store, run_import):
    episodes = sources.simulate_episodes("pointmaze", sources.LENGTHS)
    output, worlds = run_import(sources.write_point_maze(tmp_path / "demo", episodes))
    sources.assert_dino_wm_split_equals(store, "demo", episodes)
    assert "100% agree" in output
    assert worlds["demo"] == {"data": "demo", "simulator": "pointmaze", "history": 3, "frameskip": 5}


def test_point_maze_with_one_substep_has_no_simulator(tmp_path, run_import, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pointmaze, "SUBSTEPS", 1)
        episodes = sources.simulate_episodes("pointmaze", sources.LENGTHS)
    output, worlds = run_import(sources.write_point_maze(tmp_path / "demo", episodes))
    assert "the data takes one substep" in output
    assert worlds["demo"]["simulator"] is None


def test_pusht_keeps_published_split(pusht_episodes, tmp_path, store, run_import):
    source = sources.write_pusht(tmp_path / "demo", pusht_episodes[:3], pusht_episodes[3:])
    (source / "train" / "shapes.pkl").write_bytes(pickle.dumps(["T"] * 3))
    output, worlds = run_import(source)
    sources.assert_split_equals(store, "demo", "train", pusht_episodes[:3], max_pixel_error=3)
    sources.assert_split_equals(store, "demo", "val", pusht_episodes[3:], max_pixel_error=3)
    assert "100% agree" in output
    assert worlds["demo"]["simulator"] == "pusht"
    with pytest.raises(InputError, match="already split"):
        run_import(source, "--held-out", 0.5)


@pytest.mark.parametrize("env_name", ["rope", "granular"])
def test_deformable_has_no_simulator(env_name, tmp_path, store, run_import):
    episodes = [{"frames": e["frames"], "actions": e["states"]} for e in sources.generate_episodes([4] * 5)]
    output, worlds = run_import(sources.write_deformable(tmp_path / "deformable" / env_name, episodes))
    name = f"deformable_{env_name}"
    sources.assert_dino_wm_split_equals(store, name, episodes)
    assert "cannot be restored" in output
    assert worlds == {name: {"data": name, "simulator": None, "history": 1, "frameskip": 1}}


def insert_nan(path):
    values = torch.load(path, weights_only=True)
    values[1, 2] = np.nan
    torch.save(values, path)


def create_tensor_slicer(index):
    return lambda path: torch.save(torch.load(path, weights_only=True)[index].clone(), path)


@pytest.mark.parametrize(
    ("file", "corrupt_file", "message"),
    [
        ("obses/episode_011.pth", sources.truncate_file, "episode_011.pth, episode 11"),
        ("obses/episode_011.pth", lambda path: path.unlink(), "episode_011.pth, episode 11 is missing"),
        (
            "obses/episode_004.pth",
            create_tensor_slicer(np.s_[:9]),
            "episode_004.pth, episode 4 has 9 frames for a length of 10",
        ),
        ("obses/episode_004.pth", insert_nan, "episode_004.pth, episode 4 contains NaN"),
        ("actions.pth", insert_nan, "actions.pth, episode 1 contains NaN at step 2"),
        ("actions.pth", sources.truncate_file, "actions.pth"),
        ("actions.pth", lambda path: path.unlink(), "actions.pth is missing"),
        ("states.pth", create_tensor_slicer(np.s_[:, :9]), "states.pth, episode 0 has 9 rows"),
        ("states.pth", create_tensor_slicer(np.s_[:5]), r"states.pth has shape \(5, 10, 2\)"),
        (
            "states.pth",
            lambda path: torch.save(FileCreatingObject(path.with_name("ran")), path),
            "a single tensor",
        ),
    ],
)
def test_corrupt_tensor_file_is_rejected(
    file, corrupt_file, message, wall_episodes, tmp_path, store, run_import
):
    source = sources.write_wall(tmp_path / "demo", wall_episodes)
    corrupt_file(source / file)
    with pytest.raises(InputError, match=message):
        run_import(source)
    assert not sources.read_store_files(store)
    assert not (source / "ran").exists()


def create_pickle_writer(value):
    return lambda path: path.write_bytes(pickle.dumps(value))


@pytest.mark.parametrize(
    ("file", "corrupt_file", "message"),
    [
        ("obses/episode_001.mp4", sources.truncate_file, "val/obses/episode_001.mp4"),
        (
            "obses/episode_001.mp4",
            lambda path: sources.write_video(path, np.zeros((5, 96, 96, 3), np.uint8)),
            "episode 1 has 5 frames for a length of 6",
        ),
        ("shapes.pkl", create_pickle_writer(["T", "L"]), "shapes.pkl, episode 1 has the block 'L'"),
        ("seq_lengths.pkl", create_pickle_writer([10, 11]), "episode 1 has 10 rows for a length of 11"),
        (
            "seq_lengths.pkl",
            lambda path: create_pickle_writer(FileCreatingObject(path.with_name("ran")))(path),
            r"references _?io\.open",
        ),
    ],
)
def test_corrupt_pusht_file_is_rejected(
    file, corrupt_file, message, pusht_episodes, tmp_path, store, run_import
):
    source = sources.write_pusht(tmp_path / "demo", pusht_episodes[:3], pusht_episodes[3:])
    corrupt_file(source / "val" / file)
    with pytest.raises(InputError, match=message):
        run_import(source)
    assert not sources.read_store_files(store)
    assert not (source / "val" / "ran").exists()
