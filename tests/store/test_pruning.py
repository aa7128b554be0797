"""`prune` deletes only what rayprh wrote and can recompute; `delete` removes the models that are named."""

import os

import pytest

from rayprh.errors import InputError
from rayprh.store import Store, compute_cache_key
from rayprh.store.model_catalog import list_models, select_for_deletion
from rayprh.store.pruning import delete_garbage, find_garbage
from rayprh.store.sweep_records import write_sweep_record


@pytest.fixture
def store(tmp_path):
    write_sweep_record(store := Store(tmp_path), "other", "", [], {})
    return store


def write_artifact(store, stage, file_name="rows.parquet", inputs=None, **spec):
    fields = {"spec": spec, "inputs": {role: artifact.key for role, artifact in (inputs or {}).items()}}
    artifact = store.get_artifact(stage, compute_cache_key([stage, fields]))
    artifact.write("epoch-0001", {file_name: b"data"})
    artifact.write_manifest("wall/mae/seed0", fields)
    return artifact


def write_model(store, **spec):
    return write_artifact(store, "train", "model.safetensors", **spec)


def prune_store(store, forget=()):
    delete_garbage(store, find_garbage(store, forget=forget), forget)


def test_unused_result_is_deleted(store, tmp_path):
    artifact = write_artifact(store, "plan")
    prune_store(store)
    assert not (tmp_path / artifact.directory).exists()


@pytest.mark.parametrize("directory", ["scratch/experiment", f"scratch/{'a' * 24}", f"plan/{'b' * 24}", None])
def test_old_user_files_are_kept(store, tmp_path, directory):
    path = tmp_path / (directory or write_artifact(store, "plan").directory) / "notes.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    os.utime(path, (0, 0))
    prune_store(store)
    assert path.read_text() == "mine"


@pytest.mark.parametrize("is_old", [False, True])
def test_import_scratch_is_deleted_only_after_the_grace_period(store, tmp_path, is_old):
    artifact = write_artifact(store, "scratch")
    for path in tmp_path.rglob("*") if is_old else ():
        os.utime(path, (0, 0))
    prune_store(store)
    assert bool(artifact.list_partitions()) != is_old


def test_unused_weights_are_kept(store):
    model = write_model(store)
    prune_store(store)
    assert model.list_partitions()


def test_forget_deletes_only_the_weights_that_no_other_sweep_uses(store):
    own, shared = write_model(store, seed=0), write_model(store, seed=1)
    write_sweep_record(store, "a", "", [own.directory, shared.directory], {})
    write_sweep_record(store, "b", "", [shared.directory], {})
    prune_store(store, ["a"])
    assert (own.list_partitions(), shared.list_partitions()) == (set(), {"epoch-0001"})


def test_each_origin_of_one_name_keeps_its_latest_run(store):
    artifacts = [write_artifact(store, "plan", seed=seed) for seed in range(3)]
    for origin, artifact in zip(["a/sweep.yaml", "b/sweep.yaml", "b/sweep.yaml"], artifacts, strict=True):
        write_sweep_record(store, "sweep", origin, [artifact.directory], {})
    assert [item.path for item in find_garbage(store)] == [artifacts[1].directory]


def test_list_shows_only_the_settings_that_differ(store):
    for rate in (0.1, 0.2):
        write_model(store, train={"learning_rate": rate, "batch_size": 8})
    settings = [model.settings for model in list_models(store)]
    assert sorted(settings, key=str) == [{"train.learning_rate": 0.1}, {"train.learning_rate": 0.2}]


def test_delete_removes_a_model_and_its_results(store, run_command):
    model, other = write_model(store, seed=0), write_model(store, seed=1)
    hidden = write_artifact(store, "hidden", inputs={"model": model})
    graphs = write_artifact(store, "graphs", inputs={"vectors": hidden})
    assert run_command("delete", model.key[:8], "--storage", store)[0] == 0
    assert [bool(item.list_partitions()) for item in (model, hidden, graphs, other)] == [False] * 3 + [True]


def test_delete_rejects_an_ambiguous_name(store):
    write_model(store, seed=0), write_model(store, seed=1)
    with pytest.raises(InputError, match="2 models have the name"):
        select_for_deletion(store, ["wall/mae/seed0"])
