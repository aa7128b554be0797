"""Directories of videos or images with actions in NPY or CSV files."""

import numpy as np
import pytest
from data_import import source_files as sources
from PIL import Image

from rayprh.data.formats.csv_table import read_csv_columns
from rayprh.errors import InputError


def write_episode_files(directory, episodes, frames_template, actions_template):
    for index, episode in enumerate(episodes):
        frames_path, actions_path = (
            directory / text.format(index) for text in (frames_template, actions_template)
        )
        if frames_path.suffix == ".mp4":
            sources.write_video(frames_path, episode["frames"])
        else:
            frames_path.mkdir(parents=True)
            for step, frame in enumerate(episode["frames"]):
                Image.fromarray(frame).save(frames_path / f"{step}.png")
        actions_path.parent.mkdir(parents=True, exist_ok=True)
        if actions_path.suffix == ".npy":
            np.save(actions_path, episode["actions"])
        else:
            np.savetxt(actions_path, episode["actions"], delimiter=",")
    return directory


@pytest.fixture
def episodes():
    return [
        {name: row[name] for name in ("frames", "actions")} for row in sources.generate_gradient_episodes()
    ]


@pytest.mark.parametrize(
    "templates",
    [
        ("episode_{}/video.mp4", "episode_{}/actions.npy"),
        ("episode_{}/wrist", "episode_{}/log.csv"),
        ("{}", "{}/actions.csv"),
        ("episode_{}.mp4", "episode_{}.csv"),
        ("run2_ep{}_front.mp4", "run2_ep{}_actions.npy"),
        ("video_{}.mp4", "actions_{}.npy"),
        ("images/ep{}", "actions/ep{}.csv"),
        ("videos/ep{}.mp4", "labels/ep{}.npy"),
    ],
)
def test_layout_imports_frames_and_actions_in_order(templates, episodes, tmp_path, store, run_import):
    run_import(write_episode_files(tmp_path / "demo", episodes, *templates))
    sources.assert_dino_wm_split_equals(store, "demo", episodes, max_pixel_error=3 * (".mp4" in templates[0]))


def test_single_csv_provides_roles_and_boundaries(tmp_path, store, run_import):
    episodes = sources.generate_gradient_episodes()
    rows, source = sources.concatenate_episodes(episodes), tmp_path / "demo"
    sources.write_video(source / "video.mp4", rows["frames"])
    indices = np.repeat(np.arange(len(episodes)), sources.get_lengths(episodes))
    table = np.column_stack([np.arange(len(indices)), indices, rows["actions"], rows["proprio"], -indices])
    header = "frame,episode,action_x,action_y,proprio_0,proprio_1,proprio_2,battery"
    np.savetxt(source / "log.csv", table, delimiter=",", header=header, comments="")
    run_import(source)
    sources.assert_dino_wm_split_equals(store, "demo", episodes, max_pixel_error=3)


def test_csv_index_and_time_columns_are_not_actions(episodes, tmp_path, store, run_import):
    source = write_episode_files(tmp_path / "demo", episodes, "ep{}/images", "ep{}/actions.csv")
    for index, episode in enumerate(episodes):
        lines = [f"{step},{step / 10},{x},{y},0" for step, (x, y) in enumerate(episode["actions"].tolist())]
        (source / f"ep{index}" / "actions.csv").write_text("\n".join([",timestamp,dx,dy,done", *lines]))
    output, _ = run_import(source)
    assert "actions from actions.csv (dx, dy)" in output
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


@pytest.mark.parametrize("templates", [("ep{}/video.mp4", "ep{}/actions.npy"), ("ep{}.mp4", "ep{}.npy")])
def test_episode_without_actions_is_named(templates, episodes, tmp_path, get_import_error):
    source = write_episode_files(tmp_path / "demo", episodes, *templates)
    (source / templates[1].format(1)).unlink()
    message = get_import_error(source)
    assert "ep1" in message
    assert "has no actions" in message


def test_frame_count_mismatch_is_rejected(episodes, tmp_path, get_import_error):
    episodes[1]["frames"] = episodes[1]["frames"][:-2]
    source = write_episode_files(tmp_path / "demo", episodes, "ep{}.mp4", "ep{}.npy")
    assert "(ep1): the lengths do not match (actions 12, video 10)" in get_import_error(source)


def test_truncated_image_is_named(episodes, tmp_path, get_import_error):
    source = write_episode_files(tmp_path / "demo", episodes, "ep{}/images", "ep{}/actions.npy")
    sources.truncate_file(source / "ep1" / "images" / "3.png")
    message = get_import_error(source)
    assert "(ep1): images" in message
    assert "row 3" in message


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1\n2,3.25\n",
        "\ufeffx,y\r\n0.5,-1\r\n\r\n2,3.25\r\n,\r\n",
        "x;y\n0,5;-1\n2;3,25\n",
        'x,y\n"0.5", -1\n2, 3.25',
        "# x y\n5e-1 -1\n2 3.25\n",
        "0,1\n0.5,-1\n2,3.25\n",
        "Robot log\n\nx\ty\tnote\n0.5\t-1\ta, b\n2\t3.25\tc\n",
    ],
)
def test_read_csv_columns_accepts_dialects(text, tmp_path):
    (path := tmp_path / "actions.csv").write_bytes(text.encode())
    assert [column.tolist() for column in read_csv_columns(path).values()] == [[0.5, 2], [-1, 3.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n3,4\n5\n", "line 4 has 1 values"),
        ("x,y\n1,2\n3,n/a\n", "line 3: 'n/a' in column 'y'"),
        ("x,y\n", "no rows of numbers"),
    ],
)
def test_read_csv_columns_names_invalid_line(text, message, tmp_path):
    (path := tmp_path / "actions.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_csv_columns(path)
