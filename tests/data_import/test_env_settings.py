"""How an environment's settings apply to imported and replayed data."""

import numpy as np
import pytest
import yaml
from data_import import source_files as sources

from rayprh.config import load_sweep
from rayprh.config.environment import WindowSpec
from rayprh.config.loading import validate_sweep
from rayprh.data.episodes import compress_frame
from rayprh.envs import make_env
from rayprh.errors import InputError
from rayprh.stages.context import StageContext
from rayprh.study import Study

LENGTHS = range(10, 30)  # Each length identifies its episode.


@pytest.fixture
def episodes(tmp_path, run_import):
    """Import episodes as "demo"."""
    result = sources.generate_episodes(LENGTHS)
    run_import(sources.write_ends(tmp_path / "demo.npz", result), "--frame-stride", 2)
    return result


@pytest.fixture
def compute_splits(open_study, compute, store):
    """Compute the dataset for some settings, and return the episodes of "train" and "val"."""

    def read_splits(**settings):
        study = open_study(**settings)
        compute(study, {"subset", "replay"})
        dataset = StageContext(store).load_dataset(study.datasets[0].data)
        assert {shard: info["lengths"] for shard, info in dataset.infos.items()} == study.datasets[0].lengths
        return [
            [row for shard in dataset.list_shards(split) for row in dataset.read_episodes(shard)]
            for split in ("train", "val")
        ]

    return read_splits


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"episodes": 10, "held_out": 0.5}, (5, 5)), ({"episodes": 10}, (9, 1)), ({"held_out": 0.25}, (15, 5))],
)
def test_episodes_and_held_out_apply_to_import(settings, expected, episodes, compute_splits):
    train, val = compute_splits(data="demo", frameskip=2, **settings)
    assert (len(train), len(val)) == expected
    assert len({len(row.actions) for row in train + val}) == sum(expected)


def test_subset_keeps_imported_split(episodes, compute_splits):
    full, subset = (compute_splits(data="demo", frameskip=2, **sizes) for sizes in ({}, {"episodes": 8}))
    for full_split, subset_split in zip(full, subset, strict=True):
        assert {len(row.actions) for row in subset_split} < {len(row.actions) for row in full_split}


def test_steps_and_frame_stride_apply_to_import(episodes, compute_splits):
    by_first_action = {row["actions"][0, 0]: row for row in episodes}
    train, val = compute_splits(data="demo", frameskip=4, frame_stride=4, steps=15)
    assert len(train + val) == len(episodes)
    for actual in train + val:
        expected = by_first_action[actual.actions[0, 0]]
        np.testing.assert_array_equal(actual.states, expected["states"][:15])
        assert actual.frames == [compress_frame(frame) for frame in expected["frames"][:15:4]]


@pytest.mark.parametrize("sizes", [{}, {"episodes": 20, "held_out": 0.1, "steps": 50, "frame_stride": 2}])
def test_sizes_equal_to_import_keep_its_key(sizes, episodes, open_study, store):
    study = open_study(data="demo", frameskip=2, **sizes)
    assert study.datasets[0].data.key == store.read_record("dataset", "demo")["key"]


@pytest.mark.parametrize("preset", ["smoke", "paper"])
def test_preset_and_builtin_sizes_do_not_apply_to_data_after_round_trip(preset):
    sweep = load_sweep(preset, ["worlds.wall.data=demo", "worlds.pusht.data=demo"])
    reloaded = validate_sweep(yaml.safe_load(yaml.safe_dump(sweep.model_dump(mode="json"))))
    for config in (reloaded.worlds["wall"], reloaded.worlds["pusht"]):
        assert {config.episodes, config.steps, config.frame_stride, config.held_out, config.replay} == {None}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"episodes": 21}, "episodes is 21, but 'demo' has 20"),
        ({"frame_stride": 1}, "frame_stride must be a multiple of the data's frame stride, 2"),
        ({"tasks": 5}, "tasks has no effect without a simulator"),
        ({"goal_steps": 5}, "goal_steps has no effect without a simulator"),
        ({"data_policy": "default"}, "data and data_policy each select the episodes"),
        ({"replay_noise": 0.1}, "replay_noise has no effect without replay"),
        ({"data": None, "simulator": "wall", "center_crop": True}, "center_crop has no effect"),
        ({"data": None, "simulator": "wall", "goal_steps": 5}, "goal_steps has no effect in wall"),
        ({"data": None, "simulator": "wall", "data_policy": "expert"}, "wall has no data_policy 'expert'"),
        ({"data": None, "simulator": "wall", "replay": "demo"}, "import it with --world wall"),
        ({"data": None, "simulator": "wall", "replay": "pusht-demonstrations"}, "requires simulator: pusht"),
    ],
)
def test_inapplicable_setting_is_rejected(settings, message, episodes, open_study):
    with pytest.raises(InputError, match=message):
        open_study(**{"data": "demo", "frameskip": 2} | settings)


@pytest.mark.parametrize("has_recorded_shape", [True, False])
def test_non_square_import_uses_whole_frame(has_recorded_shape, episodes, open_study, store):
    if not has_recorded_shape:  # As release 0.1 wrote it.
        record = store.read_record("dataset", "demo")
        store.write_record("dataset", "demo", {key: record[key] for key in record if key != "frame_shape"})
    assert open_study(data="demo", frameskip=2).datasets[0].frame_shape == (12, 16)
    for center_crop in (False, True):
        study = open_study(data="demo", frameskip=2, center_crop=center_crop)
        assert study.models[0].features.spec.encoder.whole_frame != center_crop


@pytest.fixture
def replay_settings(tmp_path, run_import):
    run_import(
        sources.write_ends(tmp_path / "demo.npz", sources.simulate_episodes("wall", [12] * 6)),
        "--world",
        "wall",
    )
    return {"simulator": "wall", "replay": "demo", "episodes": 24, "frame_stride": 5}


@pytest.mark.parametrize(("held_out", "val_count"), [(None, 1), (0.5, 3)])
def test_replays_of_one_demonstration_share_split(held_out, val_count, replay_settings, compute_splits):
    splits = compute_splits(**replay_settings, held_out=held_out)
    train_starts, val_starts = ({tuple(row.states[0]) for row in split} for split in splits)
    assert (len(train_starts), len(val_starts), len(train_starts | val_starts)) == (
        6 - val_count,
        val_count,
        6,
    )


def test_replay_noise_has_requested_scale(replay_settings, compute_splits):
    exact, noisy = (compute_splits(**replay_settings, replay_noise=noise)[0] for noise in (0, 0.1))
    exact_actions, noisy_actions = (np.array([row.actions for row in split]) for split in (exact, noisy))
    expected_std = 0.1 / np.sqrt(3) * exact_actions.std()  # The root mean square of U(0, 0.1).
    assert (noisy_actions - exact_actions).std() == pytest.approx(expected_std, rel=0.3)
    assert len({row.actions.tobytes() for row in noisy}) == len(noisy)


def test_replay_states_follow_stored_actions(replay_settings, compute_splits):
    env = make_env("wall")
    for row in compute_splits(**replay_settings)[1]:
        np.testing.assert_array_equal(env.simulate(row.states[0], row.actions[None, :-1])[0], row.states[-1])


def test_replay_study_keeps_keys_after_round_trip(replay_settings, open_study, store):
    study = open_study(**replay_settings)
    reloaded = Study(validate_sweep(study.sweep.model_dump(mode="json")), store, must_resolve=False)
    assert [job.key for job in reloaded.jobs] == [job.key for job in study.jobs]


@pytest.mark.parametrize("frame_stride", [1, 2, 4])
def test_count_windows_equals_enumeration(frame_stride):
    for length in range(30):
        expected = sum(start + 12 <= length for start in range(0, length, frame_stride))
        assert WindowSpec(history=2, frameskip=4).count_windows(length, frame_stride) == expected


def test_size_override_applies_when_it_precedes_data_override():
    config = load_sweep("smoke", ["worlds.wall.episodes=10", "worlds.wall.data=demo"]).worlds["wall"]
    assert (config.episodes, config.steps) == (10, None)
