"""HDF5 and NPZ episodes."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from data_import import source_files as sources
from data_import.mock_dino_wm import FileCreatingObject

from rayprh.data import importer, sharding
from rayprh.data.formats import base
from rayprh.data.formats.registry import open_source_dataset
from rayprh.envs import adapt_env
from rayprh.plugins import resolve_plugin
from rayprh.store import Artifact
from rayprh.store.artifact import KEY_PATTERN

WRITERS = (
    sources.write_directory,
    sources.write_groups,
    sources.write_padded,
    sources.write_ends,
    sources.write_lengths,
    sources.write_indices,
)
PUCK = f"{Path(__file__).parents[2] / 'examples' / 'my_world.py'}:Puck"


@pytest.mark.parametrize("suffix", ["npz", "h5"])
@pytest.mark.parametrize("write", WRITERS)
def test_layouts_give_equal_data_and_key(write, suffix, tmp_path, store, import_key):
    episodes = sources.generate_episodes()
    expected = import_key(sources.write_directory(tmp_path / "reference.npz", episodes))
    for extra in (0, 1):
        assert (
            import_key(write(tmp_path / f"extra{extra}.{suffix}", sources.generate_episodes(extra=extra)))
            == expected
        )
        sources.assert_dino_wm_split_equals(store, "demo", episodes)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "pixel_max"), [("uint8", 255), ("int64", 255), ("float32", 255), ("float16", 1), ("float64", 1)]
)
def test_pixel_formats_give_equal_key(dtype, pixel_max, channels_first, tmp_path, import_key):
    episodes = sources.generate_episodes()
    episodes[0]["frames"] %= 2  # In isolation, this episode's range would be inferred as [0, 1].
    axes = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
    other = sources.map_columns(
        episodes, frames=lambda frames: (frames * (pixel_max / 255)).astype(dtype).transpose(axes)
    )
    assert import_key(sources.write_ends(tmp_path / "a.npz", other)) == import_key(
        sources.write_ends(tmp_path / "b.npz", episodes)
    )


def test_fortran_order_gray_frames_equal_rgb_frames(tmp_path, import_key):
    gray = sources.map_columns(sources.generate_episodes(), frames=lambda frames: frames[..., :1])
    color = sources.map_columns(gray, frames=lambda frames: frames.repeat(3, -1))
    fortran = sources.map_columns(gray, frames=np.asfortranarray, states=np.asfortranarray)
    assert import_key(sources.write_directory(tmp_path / "a.npz", fortran)) == import_key(
        sources.write_ends(tmp_path / "b.h5", color)
    )


@pytest.mark.parametrize("column", ["frames", "actions", "proprio", "states"])
def test_changed_value_changes_key(column, tmp_path, import_key):
    episodes = sources.generate_episodes()
    before = import_key(sources.write_ends(tmp_path / "a.npz", episodes))
    episodes[3][column].flat[-1] = 1
    assert import_key(sources.write_ends(tmp_path / "a.npz", episodes)) != before


def test_shards_are_numbered_consecutively_and_frames_strided(tmp_path, store, run_import):
    episodes = sources.generate_episodes([41, 40, 39] * 20)
    _, worlds = run_import(sources.write_ends(tmp_path / "many.npz", episodes), "--frame-stride", 2)
    stored = sources.open_dataset(store, "many")
    assert stored.shards == [f"train-0000{index}" for index in range(5)] + ["val-00000"]
    episode_indices = np.concatenate(
        [np.unique(stored.read_steps(shard)["episode"]) for shard in stored.shards]
    )
    assert episode_indices.tolist() == list(range(60))
    assert all(256 <= stored.infos[shard]["frames"] < 256 + 21 for shard in stored.shards[:4])
    sources.assert_dino_wm_split_equals(store, "many", episodes)
    assert worlds == {"many": {"data": "many", "simulator": None, "history": 1, "frameskip": 2}}


@pytest.mark.parametrize(("fraction", "held_out"), [(0.001, 1), (0.8, 8), (0.999, 9)])
def test_each_split_gets_an_episode(fraction, held_out, tmp_path, store, run_import):
    run_import(
        sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes([3] * 10)), "--held-out", fraction
    )
    assert len(store.read_record("dataset", "demo")["lengths"]["val-00000"]) == held_out


def test_default_names_match_and_missing_proprio_is_zero(tmp_path, store, run_import):
    episodes = [
        {
            "obs/Front_Camera": e["frames"],
            "next_obs/Front_Camera": e["frames"] // 2,
            "ACTION": e["actions"][:, 0],
        }
        for e in sources.generate_episodes()
    ]
    output, _ = run_import(sources.write_groups(tmp_path / "demo.h5", episodes))
    steps = sources.open_dataset(store, "demo").read_steps("train-00000")
    assert "frames from obs/Front_Camera" in output
    assert steps.keys() == {"episode", "action", "proprio"}
    assert steps["action"].shape == steps["proprio"].shape == (len(steps["episode"]), 1)
    assert not steps["proprio"].any()
    assert store.read_record("dataset", "demo")["has_state"] is False


def test_ambiguous_arrays_require_key(tmp_path, store, run_import, get_import_error):
    episodes = sources.generate_episodes()
    source = sources.write_ends(tmp_path / "demo.h5", [e | {"RGB": e["frames"] // 2} for e in episodes])
    assert "RGB and frames could each be the frames; choose with --key" in get_import_error(source)
    assert "has no wrist among its arrays" in get_import_error(source, "--key", "frames=wrist")
    run_import(source, "--key", "frames=frames")
    sources.assert_dino_wm_split_equals(store, "demo", episodes)


def create_row_setter(value):
    def set_row(rows):
        rows = rows.astype(float)
        rows[1] = value
        return rows

    return set_row


@pytest.mark.parametrize(
    "write", [sources.write_directory, sources.write_groups, sources.write_padded, sources.write_ends]
)
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("actions", np.nan, "actions contains NaN at step 1"),
        ("proprio", np.inf, "proprio contains inf at step 1"),
        ("states", np.nan, "states contains NaN at step 1"),
        ("frames", np.nan, "frames contains NaN"),
        ("frames", -1, "outside 0 to 255"),
        ("frames", 256, "outside 0 to 255"),
    ],
)
def test_invalid_value_error_names_file_and_episode(
    write, column, value, message, tmp_path, get_import_error, monkeypatch
):
    monkeypatch.setattr(sharding, "FRAMES_PER_SHARD", 4)  # Shards are then written before the error.
    episodes = sources.map_columns(sources.generate_episodes(), **{column: lambda rows: rows.astype(float)})
    episodes[9][column] = create_row_setter(value)(episodes[9][column])
    error = get_import_error(write(tmp_path / "demo.h5", episodes))
    assert message in error
    assert ("episode_9.h5" if write is sources.write_directory else "demo.h5") + ", episode 9" in error


@pytest.mark.parametrize("write", [sources.write_directory, sources.write_groups])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e | {"frames": e["frames"][:-1]}, "lengths do not match (actions 7, frames 6"),
        (lambda e: e | {"actions": e["actions"][:-1]}, "one more observation than actions, but the first"),
        (lambda e: e | {"actions": e["actions"][:, :1]}, "has actions of dim 1"),
        (lambda e: e | {"frames": e["frames"][:, :10]}, "frames of (10, 16) pixels"),
        (lambda e: e | {"frames": e["frames"][..., :2]}, "1 or 3 channels"),
        (lambda e: e | {"states": e["states"].astype("S4")}, "not numbers"),
        (lambda e: {name: rows[:0] for name, rows in e.items()}, "has 0 steps"),
        (lambda e: {name: rows for name, rows in e.items() if name != "actions"}, "has no actions"),
        (lambda e: {name: rows for name, rows in e.items() if name != "states"}, "no states, but the first"),
    ],
)
def test_inconsistent_episode_error_names_episode(write, change, message, tmp_path, get_import_error):
    episodes = sources.generate_episodes()
    episodes[3] = change(episodes[3])
    error = get_import_error(write(tmp_path / "demo.npz", episodes))
    assert message in error
    assert ".npz, episode 3" in error


@pytest.mark.parametrize(
    ("boundaries", "message"),
    [
        ({"episode_ends": [4, 13]}, "gives episode 1 9 steps, ending at row 13 of 12"),
        ({"episode_ends": [8, 4, 12]}, "gives episode 1 -4 steps"),
        ({"lengths": [4, 4]}, "ends the last episode, 1, at row 8 of 12"),
        ({"lengths": [4.5, 7.5]}, "integers"),
        ({}, "need an array episode_ends"),
    ],
)
def test_boundaries_must_cover_flat_arrays(boundaries, message, tmp_path, get_import_error):
    assert message in get_import_error(
        sources.save_arrays(
            tmp_path / "demo.npz",
            sources.concatenate_episodes(sources.generate_episodes([4] * 3)) | boundaries,
        )
    )


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_truncated_file_error_names_file(suffix, tmp_path, get_import_error):
    directory = sources.write_directory(tmp_path / f"demo.{suffix}", sources.generate_episodes())
    sources.truncate_file(directory / f"episode_10.{suffix}")
    assert f"episode_10.{suffix}, which may be truncated" in get_import_error(directory)


def test_npz_bit_flip_fails_checksum(tmp_path, get_import_error):
    episodes = sources.generate_episodes([40, 40, 2])  # The last is mostly padding, which is not read.
    np.savez(
        path := tmp_path / "demo.npz",
        lengths=[40, 40, 2],
        **{n: sources.pad_column(episodes, n) for n in episodes[0]},
    )
    data = bytearray(path.read_bytes())
    data[data.index(episodes[1]["frames"].tobytes()[:32])] ^= 1
    path.write_bytes(data)
    assert "frames.npy fails its checksum" in get_import_error(path)


def test_pickled_array_is_rejected_without_execution(tmp_path, get_import_error):
    episodes = sources.map_columns(
        sources.generate_episodes(),
        states=lambda rows: np.full(len(rows), FileCreatingObject(tmp_path / "ran")),
    )
    assert "contains object, not numbers" in get_import_error(
        sources.write_directory(tmp_path / "demo.npz", episodes)
    )
    assert not (tmp_path / "ran").exists()


def test_float_frames_of_ambiguous_range_require_pixel_max(tmp_path, get_import_error, import_key):
    low_range_episodes = sources.map_columns(sources.generate_episodes(), frames=lambda frames: frames % 4)
    source = sources.write_ends(
        tmp_path / "low_range.npz", sources.map_columns(low_range_episodes, frames=np.float32)
    )
    assert "maximum value, 3," in get_import_error(source)
    assert "outside 0 to 1" in get_import_error(source, "--pixel-max", 1)
    assert import_key(source, "--pixel-max", 255) == import_key(
        sources.write_ends(tmp_path / "bytes.npz", low_range_episodes)
    )

    mixed = sources.map_columns(sources.generate_episodes(), frames=np.float32)
    mixed[0]["frames"] /= 255
    assert "episode 0: frames seems to range from 0 to 1" in get_import_error(
        sources.write_ends(tmp_path / "mixed.npz", mixed)
    )


@pytest.mark.parametrize(
    ("module", "limit", "value", "message"),
    [
        (base, "MAX_EPISODE_STEPS", 8, "episode 1: actions has 9 steps"),
        (base, "MAX_VECTOR_DIM", 3, "states has 4 values per step"),
        (base, "MAX_READ_BYTES", 500, "frames is larger than"),
        (importer, "MAX_EPISODES", 10, "episode 10 exceeds the limit"),
        (importer, "MAX_EPISODE_BYTES", 5000, "episode 1: frames compresses to more"),
    ],
)
def test_size_limit_is_enforced(module, limit, value, message, tmp_path, get_import_error, monkeypatch):
    monkeypatch.setattr(module, limit, value)
    assert message in get_import_error(sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--held-out", "1"], "--held-out must be between"),
        (["--action-scale", "nan"], "--action-scale must be"),
        (["--pixel-max", "2"], "--pixel-max must be"),
        (["--world", "moon"], "--world takes"),
        (["--key", "frame=x"], "did you mean 'frames'"),
        (["--history", "3"], "--history does not apply"),
        (["--name", " "], "choose another with --name"),
    ],
)
def test_invalid_option_is_rejected(options, message, tmp_path, get_import_error):
    assert message in get_import_error(
        sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes()), *options
    )


def test_unknown_source_is_rejected(tmp_path, get_import_error):
    assert "no file or directory" in get_import_error(tmp_path / "absent")
    assert "cannot identify the format" in get_import_error(tmp_path)


@pytest.mark.parametrize("name", ["[red]x: y/../é", "null", "007"])
def test_special_name_round_trips_through_yaml(name, tmp_path, store, run_import):
    output, worlds = run_import(
        sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes()), "--name", name
    )
    assert f"dataset {name} into" in output
    assert store.list_names("dataset") == [worlds[name]["data"]] == [name]


def test_existing_name_requires_replace(tmp_path, store, run_import, get_import_error):
    first, second = (sources.generate_episodes(seed=seed) for seed in (0, 1))
    source = sources.write_ends(tmp_path / "demo.npz", first)
    run_import(source)
    run_import(source, "--name", "copy")
    assert "pass --replace" in get_import_error(sources.write_ends(source, second))
    run_import(source, "--replace")
    sources.assert_dino_wm_split_equals(store, "demo", second)
    sources.assert_dino_wm_split_equals(store, "copy", first)
    run_import(source, "--name", "copy", "--replace")
    assert len(store.filesystem.list_entries("dataset")) == 1


def test_reimport_repairs_corrupt_copy(tmp_path, store, run_import):
    run_import(source := sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes()))
    expected = sources.read_store_files(store)
    for path in expected:
        if path.suffix in (".parquet", ".receipt"):
            sources.truncate_file(path)
    run_import(source)
    assert sources.read_store_files(store) == expected


@pytest.mark.parametrize("seed", [0, 1], ids=["same data", "other data"])
@pytest.mark.parametrize("stage", ["scratch", "dataset"])
def test_interrupted_import_leaves_store_unchanged(stage, seed, tmp_path, store, run_import, monkeypatch):
    run_import(sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes()))
    before, write = sources.read_store_files(store), Artifact.write

    def write_and_interrupt(artifact, *arguments):
        write(artifact, *arguments)
        if artifact.stage == stage:
            raise KeyboardInterrupt

    monkeypatch.setattr(Artifact, "write", write_and_interrupt)
    source = open_source_dataset(
        sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes(seed=seed)), base.ReadOptions()
    )
    with pytest.raises(KeyboardInterrupt):
        importer.import_dataset(store, source, replace=True)
    assert sources.read_store_files(store) == before


@pytest.mark.integration
@pytest.mark.parametrize("suffix", [pytest.param("npz", marks=pytest.mark.slow), "h5"])
def test_peak_memory_is_independent_of_episode_count(suffix, tmp_path, run_import):
    def measure_peak_memory(count):
        frames = np.random.default_rng(0).integers(0, 256, (count, 64, 24, 24, 3), dtype=np.uint8)
        source = sources.save_arrays(
            tmp_path / f"{count}.{suffix}", {"frames": frames, "actions": np.ones((count, 64, 2))}
        )
        tracemalloc.start()
        try:
            run_import(source, "--held-out", 0.5)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(2)  # Imports the libraries.
    assert measure_peak_memory(120) < 1.25 * measure_peak_memory(12)


def test_simulator_check_supports_plugin_environment(tmp_path, run_import):
    episodes = sources.simulate_episodes(adapt_env(resolve_plugin(PUCK).instantiate()), [8] * 3)
    output, worlds = run_import(sources.write_ends(tmp_path / "compatible.npz", episodes), "--world", PUCK)
    assert "Replayed 21 transitions" in output
    assert "100% agree" in output
    assert worlds["compatible"]["simulator"] == PUCK

    incompatible_datasets = {
        "most transitions end in another state": sources.map_columns(episodes, actions=np.negative),
        "its frames differ from": sources.map_columns(episodes, frames=np.invert),
        "action has dimension 1": sources.map_columns(episodes, actions=lambda rows: rows[:, :1]),
        "has no states": [{name: e[name] for name in ("frames", "actions", "proprio")} for e in episodes],
    }
    for message, incompatible_episodes in incompatible_datasets.items():
        output, worlds = run_import(
            sources.write_ends(tmp_path / "incompatible.npz", incompatible_episodes),
            "--world",
            PUCK,
            "--replace",
        )
        assert message in output
        assert worlds["incompatible"]["simulator"] is None


def test_import_key_equals_release_key(tmp_path, import_key):
    """The expected key is the one that release 0.1 computes for the same file."""
    assert (
        import_key(sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes()))
        == "050bc8214e62f8ea810339f3"
    )


def test_replace_keeps_content_that_corrupt_record_may_reference(tmp_path, store, run_import, import_key):
    source = sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes())
    old_key = import_key(source)
    run_import(source, "--name", "copy")
    sources.truncate_file(Path(str(store)) / "names" / "dataset" / "copy.json")
    assert import_key(sources.write_ends(source, sources.generate_episodes(seed=1))) != old_key
    assert store.get_artifact("dataset", old_key).list_partitions() == {"train-00000", "val-00000"}


def test_scratch_directory_has_artifact_layout_and_is_removed(tmp_path, store):
    scratch, user_file = Path(str(store)) / "scratch", Path(str(store)) / "scratch" / "notes" / "a.txt"
    user_file.parent.mkdir(parents=True)
    user_file.touch()
    source = sources.write_ends(tmp_path / "demo.npz", sources.generate_episodes())
    names = set()
    importer.import_dataset(
        store,
        open_source_dataset(source, base.ReadOptions()),
        on_progress=lambda *counts: names.update(path.parent.name for path in scratch.glob("*/*.receipt")),
    )
    assert [bool(KEY_PATTERN.fullmatch(name)) for name in names] == [True]
    assert list(scratch.glob("*/*")) == [user_file]
