"""Episode boundaries, stored splits, repeated keys and action offsets."""

import numpy as np
import pytest
from data_import import source_files as sources

from rayprh.envs import make_env

ENDS = np.cumsum(sources.LENGTHS)
STARTS = ENDS - sources.LENGTHS


def build_flags(rows):
    return np.isin(np.arange(ENDS[-1]), rows)


@pytest.mark.parametrize(
    ("boundaries", "options"),
    [
        ({"terminals": build_flags(ENDS - 1)}, []),
        ({"dones": build_flags(ENDS[:-1] - 1).astype(np.float32)[:, None]}, []),
        ({"terminals": build_flags(ENDS[::2] - 1), "timeouts": build_flags(ENDS[1::2] - 1)}, []),
        ({"is_first": build_flags(STARTS)}, []),
        ({"episode_starts": STARTS}, []),
        ({"lengths": sources.LENGTHS, "terminals": build_flags([1])}, []),
        ({"reset": build_flags(ENDS - 1)}, ["--key", "terminals=reset"]),
        ({"terminals": build_flags(ENDS - 1).astype(int)}, ["--key", "episode=terminals"]),
    ],
)
def test_boundary_array_divides_flat_arrays(boundaries, options, tmp_path, store, run_import):
    episodes = sources.generate_episodes()
    run_import(
        sources.save_arrays(tmp_path / "demo.npz", sources.concatenate_episodes(episodes) | boundaries),
        *options,
    )
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


def test_first_flag_ends_padded_episode(tmp_path, store, run_import):
    episodes = sources.generate_episodes()
    arrays = {name: sources.pad_column(episodes, name) for name in episodes[0]}
    dones = np.arange(max(sources.LENGTHS)) >= np.array(sources.LENGTHS)[:, None] - 1
    run_import(sources.save_arrays(tmp_path / "demo.npz", arrays | {"dones": dones}))
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


@pytest.mark.parametrize("write", [sources.write_directory, sources.write_groups])
def test_success_flags_do_not_divide_episode(write, tmp_path, store, run_import):
    episodes = sources.generate_episodes()
    run_import(
        write(tmp_path / "demo.h5", [row | {"dones": np.arange(len(row["actions"])) > 0} for row in episodes])
    )
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


def test_non_binary_flags_are_rejected(tmp_path, get_import_error):
    arrays = sources.concatenate_episodes(sources.generate_episodes()) | {"done": np.arange(ENDS[-1])}
    assert "pass --key terminals=" in get_import_error(sources.save_arrays(tmp_path / "demo.npz", arrays))


def write_robomimic(path, episodes):
    arrays = {f"data/demo_{i}/{name}": rows for i, row in enumerate(episodes) for name, rows in row.items()}
    masks = {"mask/train": np.array([b"demo_0", b"demo_2"]), "mask/valid": np.array([b"demo_1"])}
    return sources.save_arrays(path, arrays | masks)


def test_robomimic_masks_define_split(tmp_path, store, run_import):
    episodes = sources.generate_episodes([3, 4, 5, 6])
    output, _ = run_import(write_robomimic(tmp_path / "demo.h5", episodes))
    sources.assert_split_equals(store, "demo", "train", [episodes[0], episodes[2]])
    sources.assert_split_equals(store, "demo", "val", [episodes[1]])
    assert "skipped 1 episodes" in output


def test_held_out_option_replaces_stored_split(tmp_path, store, run_import):
    episodes = sources.generate_episodes()
    run_import(write_robomimic(tmp_path / "demo.h5", episodes), "--held-out", 0.1)
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


@pytest.mark.parametrize("names", [("visual.npz", "visual-val.npz"), ("train/a.npz", "validation/a.npz")])
def test_file_names_define_split(names, tmp_path, store, run_import):
    episodes = sources.generate_episodes()
    sources.write_ends(tmp_path / "demo" / names[0], episodes[:7])
    sources.write_ends(tmp_path / "demo" / names[1], episodes[7:])
    run_import(tmp_path / "demo")
    sources.assert_split_equals(store, "demo", "train", episodes[:7])
    sources.assert_split_equals(store, "demo", "val", episodes[7:])


def test_repeated_key_concatenates_in_order(tmp_path, store, run_import):
    episodes = sources.generate_episodes()
    stored = [
        {
            "frames": row["frames"],
            "actions": row["actions"],
            "obs/z": row["proprio"][:, :2],
            "obs/a": row["proprio"][:, 2],
            "states": row["states"],
        }
        for row in episodes
    ]
    run_import(sources.write_groups(tmp_path / "demo.h5", stored), "--key", "proprio=z", "--key", "proprio=a")
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


def test_repeated_frames_key_is_rejected(tmp_path, get_import_error):
    source = sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes())
    assert "--key frames= is repeated" in get_import_error(source, "--key", "frames=a", "--key", "frames=b")


@pytest.fixture(scope="module")
def wall_episodes():
    rng, episodes = np.random.default_rng(0), []
    env = make_env("wall")
    for seed in range(3):
        env.reset(seed=seed)
        rows = []
        for action in rng.uniform(-1, 1, (12, 2)).astype(np.float32):
            rows.append((env.draw()[::7, ::7], action, env.proprio(), env.state))
            env.advance(action)
        columns = map(np.array, zip(*rows, strict=True))
        episodes.append(dict(zip(("frames", "actions", "proprio", "states"), columns, strict=True)))
    return episodes


def write_shifted_actions(directory, episodes, offset):
    shifted = sources.map_columns(episodes, actions=lambda rows: np.roll(rows, offset, axis=0))
    return sources.write_ends(directory / "demo.npz", shifted)


@pytest.mark.parametrize("offset", [1, -1])
def test_action_offset_realigns_rows(offset, wall_episodes, tmp_path, store, run_import):
    run_import(write_shifted_actions(tmp_path, wall_episodes, offset), "--action-offset", offset)
    rows = slice(-1) if offset > 0 else slice(1, None)
    expected = [{name: values[rows] for name, values in episode.items()} for episode in wall_episodes]
    sources.assert_dino_wm_split_equals(store, "demo", expected)


@pytest.mark.parametrize(
    ("offset", "options"), [(1, ["--world", "wall"]), (-1, ["--world", "wall"]), (1, [])]
)
def test_shifted_actions_warning_names_offset(offset, options, wall_episodes, tmp_path, run_import):
    output, _ = run_import(write_shifted_actions(tmp_path, wall_episodes, offset), *options)
    assert f"--action-offset {offset} --replace" in output


def test_aligned_actions_cause_no_warning(wall_episodes, tmp_path, run_import):
    assert "WARNING" not in run_import(write_shifted_actions(tmp_path, wall_episodes, 0))[0]


def test_leading_nan_action_error_names_offset(tmp_path, get_import_error):
    episodes = sources.generate_episodes()
    episodes[0]["actions"][0] = np.nan
    assert "pass --action-offset 1" in get_import_error(sources.write_ends(tmp_path / "demo.npz", episodes))


def test_source_without_frames_is_rendered(wall_episodes, tmp_path, store, run_import):
    episodes = [{name: row[name] for name in ("actions", "states")} for row in wall_episodes]
    run_import(sources.write_ends(tmp_path / "demo.npz", episodes), "--world", "wall", "--frame-stride", 6)
    dataset = sources.open_dataset(store, "demo")
    actual = next(dataset.iterate_frames("train-00000", 2))[:, ::7, ::7]
    np.testing.assert_array_equal(actual, wall_episodes[0]["frames"][::6])
