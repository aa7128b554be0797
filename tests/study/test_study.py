"""The stages and their keys, on the example sweep, without Ray."""

import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from rayprh import load_policy, run_sweep
from rayprh.config import load_sweep
from rayprh.errors import InputError
from rayprh.export import export_policy
from rayprh.stages.context import StageContext
from rayprh.stages.samples import Vectors
from rayprh.store import Store
from rayprh.store.pruning import delete_garbage, find_garbage
from rayprh.study import Study
from rayprh.study.preflight import run_preflight_checks
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import write_tables
from rayprh.training.trainer import Trainer

PIXELS, EDGES = "my_encoder.py:Pixels", "my_encoder.py:Edges"
TRAINING_STAGES = ("collect", "encode", "train")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, example, compute):
    directory = tmp_path_factory.mktemp("finished")
    compute(study := example(directory / "store"))
    write_tables(StudyStatus(study), directory / "data")
    return directory


@pytest.fixture
def store(run_directory, tmp_path):
    return shutil.copytree(run_directory / "store", tmp_path / "store")


def list_pending_stages(study):
    return {job.stage.name for job in StudyStatus(study).pending}


def assert_same_weights(a, b):
    torch.testing.assert_close(
        a.model("puck", PIXELS).state_dict(), b.model("puck", PIXELS).state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("override", "stages"),
    [
        ("name=other", set()),
        ("resources={threads: 2, planning_actors: 1, feature_disk_gb: 0, ddp: {puck: 2}}", set()),
        ("plan.tasks=2", set()),
        ("plan.planner.iterations=3", {"plan", "diagnose"}),
        ("stitch.widths=[8, 16, 4]", {"stitch", "plan"}),
        ("align.null_draws=30", {"align"}),
        (
            "train.weight_decay=0",
            {
                "train",
                "stitch",
                "plan",
                "diagnose",
                "hidden",
                "graphs",
                "eigenmap",
                "align",
                "rollout",
                "decode",
            },
        ),
    ],
)
def test_setting_invalidates_only_dependent_stages(run_directory, example, override, stages):
    assert list_pending_stages(example(run_directory / "store", override)) == stages


@pytest.mark.parametrize("override", ["plan.tasks=5", "worlds.puck.tasks=5"])
def test_more_tasks_add_only_the_new_partitions(run_directory, example, override):
    pending = StudyStatus(example(run_directory / "store", override)).pending
    assert set(map(tuple, pending.values())) == {("task-0004",)}


def test_another_encoder_adds_only_its_own_jobs(run_directory, example):
    pending = StudyStatus(example(run_directory / "store", f"encoders=[{PIXELS}, {EDGES}, resnet18]")).pending
    assert pending and all("resnet18" in job.label for job in pending)


def test_status_names_the_setting_that_changed(run_directory, example):
    reasons = StudyStatus(example(run_directory / "store", "train.learning_rate=0.01")).explain_pending()
    by_stage = {job.stage.name: reason for job, reason in reasons.items()}
    assert by_stage["train"] == "changed train.learning_rate: 0.001 -> 0.01"
    assert by_stage["hidden"] == "changed input model"


def test_continued_training_equals_uninterrupted_training(tmp_path, example, compute, monkeypatch):
    settings = (
        "model.dropout=0.1",
        "worlds.puck.episodes=8",
        f"encoders={PIXELS}",
        "controls.second_seed=false",
    )
    compute(uninterrupted := example(tmp_path / "a", *settings, "train.epochs=4"), TRAINING_STAGES)
    compute(example(tmp_path / "b", *settings, "train.epochs=2"), TRAINING_STAGES)
    epochs, train_epoch = [], Trainer.train_epoch
    monkeypatch.setattr(Trainer, "train_epoch", lambda *args: epochs.append(args[2]) or train_epoch(*args))
    compute(continued := example(tmp_path / "b", *settings, "train.epochs=4"), TRAINING_STAGES)
    assert epochs == [3, 4]
    assert_same_weights(uninterrupted, continued)


@pytest.mark.parametrize("limit_gb", [0, 1e-4])
def test_features_over_the_disk_limit_give_the_same_weights(
    run_directory, tmp_path, example, compute, limit_gb
):
    overrides = f"resources.feature_disk_gb={limit_gb}", f"encoders={PIXELS}", "controls.second_seed=false"
    compute(study := example(tmp_path, *overrides), TRAINING_STAGES)
    stored_bytes = sum(path.stat().st_size for path in tmp_path.rglob("*features.npy"))
    assert 0 < stored_bytes <= limit_gb * 1e9 if limit_gb else stored_bytes == 0
    assert study.models[0].unstored_frame_count
    assert_same_weights(study, example(run_directory / "store"))


def test_predictors_on_different_encoders_start_from_different_weights(run_directory, example):
    study = example(run_directory / "store")
    a, b = (study.model("puck", name, epoch=0).blocks[0].qkv.weight for name in (PIXELS, EDGES))
    assert abs(np.corrcoef(a.flatten().detach(), b.flatten().detach())[0, 1]) < 0.1


def test_all_policies_get_the_same_tasks(run_directory):
    episodes = pd.read_parquet(run_directory / "data" / "episodes.parquet")
    starts = episodes.assign(start=episodes.distances.str[0]).groupby("task").start
    assert set(episodes.role) == {"baseline", "model", "stitch"}
    assert (starts.nunique() == 1).all() and starts.first().is_unique


def test_alignment_table_equals_dense_reference(run_directory, example):
    study = example(run_directory / "store")
    context, env_data = StageContext(study.store), study.datasets[0]
    hidden = next(job for job in study.jobs if job.stage.name == "hidden")
    ids = Vectors(study.get_artifact(hidden), "encoder").ids
    dataset = context.load_dataset(env_data.data)
    (shard,) = dataset.list_shards("val")
    steps, frames = dataset.read_steps(shard), np.concatenate(list(dataset.iterate_frames(shard, 64)))
    rows = np.searchsorted(steps["episode"], ids // 10**6) + ids % 10**6
    assert len(rows) == env_data.count_windows("val")

    def iterate_neighbor_masks(name):
        agent = study.agent("puck", name)
        latent = agent.encode_frames(frames[rows], steps["proprio"][rows])
        actions = agent.model.normaliser.actions(
            torch.tensor(np.hstack([steps["action"][rows + i] for i in (0, 1)]))
        )
        for tokens in agent.model.hidden_states(latent[:, None], actions[:, None]):
            unit = torch.nn.functional.normalize(tokens[:, 0].mean(1).detach().double())
            nearest = (unit @ unit.T).fill_diagonal_(-2).topk(5).indices
            yield torch.zeros(len(unit), len(unit)).scatter(1, nearest, 1)

    expected = np.mean(
        [
            (a * b).sum(1).mean() / 5
            for a, b in zip(*map(iterate_neighbor_masks, (EDGES, PIXELS)), strict=True)
        ]
    )
    table = pd.read_parquet(run_directory / "data" / "alignment.parquet").dropna(subset="null_mean")
    row = table.query(
        "a_model == @EDGES and b_model == @PIXELS and a_epoch == b_epoch == 2 and neighbours == 'all'"
    )
    assert row.value.item() == pytest.approx(expected, abs=0.003)


def test_diagnosis_satisfies_lemma_1(run_directory):
    rows = pd.read_parquet(run_directory / "data" / "diagnosis.parquet")
    cost_error = (rows.predicted_cost - rows.real_cost).abs()
    assert (cost_error <= rows.bound + 1e-6).all() and cost_error.max() > 0
    np.testing.assert_allclose(rows.real_cost, rows.visual_latent_distance**2, rtol=1e-4)


def test_stored_policy_is_deterministic_for_a_seed(run_directory, example):
    study = example(run_directory / "store")
    env = study.open_env("puck")
    (goal, _), (observation, _) = env.reset(seed=1), env.reset(seed=2)
    plans = [study.agent("puck", PIXELS).act(observation, goal, seed) for seed in (0, 0, 1)]
    assert plans[0].shape == (10, 2) and np.array_equal(*plans[:2]) and not np.array_equal(*plans[1:])


def test_model_at_an_unstored_epoch_raises(run_directory, example):
    with pytest.raises(InputError, match="no epoch-0007"):
        example(run_directory / "store").model("puck", PIXELS, epoch=7)


def test_finished_store_has_no_garbage(run_directory):
    assert find_garbage(Store(run_directory / "store")) == []


def test_pruned_features_are_recomputed_only_when_a_job_reads_them(store, example):
    delete_garbage(Store(store), find_garbage(Store(store), features=True))
    assert not list(store.rglob("*features.npy")) and not list_pending_stages(example(store))
    assert list_pending_stages(example(store, "stitch.epochs=2")) == {"encode", "stitch", "plan"}


def test_deleting_last_sweep_record_deletes_every_artifact(store):
    delete_garbage(Store(store), find_garbage(Store(store), forget=["my_sweep"]), ["my_sweep"])
    assert {path.parent.name for path in store.rglob("*") if path.is_file()} == {"encoder"}


def test_preflight_raises_on_insufficient_disk_space(tmp_path, example, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1000, 0, 1000))
    with pytest.raises(InputError, match="GB free"):
        run_preflight_checks(StudyStatus(example(tmp_path)))


def test_stitch_with_unequal_token_counts_raises(tmp_path, example):
    pairs = f"stitch.pairs=[{{front: {PIXELS}, back: resnet18}}]"
    with pytest.raises(InputError, match=r"token counts differ \(4 and 1\)"):
        example(tmp_path, f"encoders=[{PIXELS}, resnet18]", pairs)


def test_paper_preset_has_the_expected_job_counts(tmp_path):
    study = Study(load_sweep("paper"), Store(tmp_path), must_resolve=False)
    plans = [job for job in study.jobs if job.stage.name == "plan"]
    roles = Counter(job.tags.role for job in plans if job.tags.seed == 0)
    assert (roles["model"], roles["stitch"]) == (5 * 8, 2 * (8 + len(study.sweep.stitch.controls)))
    assert sum(model.later_weights is not None for model in study.models) == 5 * 4


@pytest.fixture
def export_directory(run_directory, example, tmp_path):
    export_policy(example(run_directory / "store"), tmp_path / "first", "puck", PIXELS)
    return (tmp_path / "first").rename(tmp_path / "moved")


def test_exported_policy_gives_the_actions_of_the_stored_one(run_directory, example, export_directory):
    study = example(run_directory / "store")
    goal, observation = (study.open_env("puck").reset(seed=seed)[0] for seed in (1, 2))
    expected = study.agent("puck", PIXELS).act(observation, goal)
    np.testing.assert_array_equal(load_policy(export_directory).act(observation, goal), expected)


@pytest.mark.parametrize("pattern", ["model.safetensors", "policy.json", "plugins/encoder/*.py"])
def test_modified_export_raises(export_directory, pattern):
    with next(export_directory.glob(pattern)).open("ab") as file:
        file.write(b"#")
    with pytest.raises(InputError, match="cannot load a policy"):
        load_policy(export_directory)


def test_export_does_not_overwrite_a_directory(run_directory, example, export_directory):
    with pytest.raises(InputError, match="not an empty directory"):
        export_policy(example(run_directory / "store"), export_directory, "puck", EDGES)


def test_loaded_tasks_are_those_of_the_episodes_table(run_directory, example):
    study = example(run_directory / "store")
    episodes = (
        pd.read_parquet(run_directory / "data" / "episodes.parquet")
        .query("model == 'random'")
        .sort_values("task")
    )
    distances = [study.open_env("puck").distance(task.start, task.goal) for task in study.load_tasks("puck")]
    np.testing.assert_allclose(distances, episodes.distances.str[0])


def test_loaded_episode_has_the_frames_of_its_states(run_directory, example):
    study = example(run_directory / "store")
    episode, env = study.load_episodes("puck", "val")[-1], study.open_env("puck")
    env.restore(episode.states[3])
    np.testing.assert_array_equal(episode.frames[3], env.draw())


def test_loaded_hidden_states_equal_a_forward_pass(run_directory, example):
    study = example(run_directory / "store")
    hidden, policy = study.load_hidden_states("puck", PIXELS), study.agent("puck", PIXELS)
    episode, step = study.load_episodes("puck", "val")[0], hidden.ids[0] % 10**6
    latent = policy.encode_frames(episode.frames[[step]], episode.proprio[[step]])
    actions = policy.model.normaliser.actions(torch.tensor(episode.actions[step : step + 2]).view(1, 1, -1))
    expected = [tokens[0, 0].mean(0).detach() for tokens in policy.model.hidden_states(latent[None], actions)]
    np.testing.assert_allclose(hidden.layers[:, 0], torch.stack(expected), atol=1e-4)


@pytest.mark.parametrize("overrides", ["train.epochs=3", {"train.epocs": 3}, {"train.epochs": "many"}, 7])
def test_run_sweep_raises_input_error_before_it_starts(tmp_path, overrides):
    with pytest.raises(InputError):
        run_sweep("smoke", overrides, output=tmp_path)
    assert not list(tmp_path.iterdir())
