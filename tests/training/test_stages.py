"""The train, stitch, pretrained and prediction stages, run without Ray on the example sweeps."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from rayprh.errors import InputError
from rayprh.stages.context import StageContext
from rayprh.stages.features import FeatureLoader
from rayprh.stages.train import explain_restart
from rayprh.store.parquet import read_table
from rayprh.study import Study
from rayprh.study.early_stopping import list_trials
from rayprh.study.models import add_shuffled_model, require_valid_plugin
from rayprh.study.preflight import run_preflight_checks
from rayprh.study.status import StudyStatus
from rayprh.training.trainer import Trainer

EXAMPLES = Path(__file__).parents[2] / "examples"
PIXELS = "my_encoder.py:Pixels"
SMALL_SWEEP = {
    "worlds.wall": {"episodes": 6, "steps": 20, "held_out": 0.5},
    "train": {"epochs": 2, "schedule": "constant", "batch_size": 4},
    "align": {"k": 2, "other_k": []},
    "predictions.decoder_steps": 2,
}
PRETRAINED_PLUGIN = """
from pathlib import Path

from my_predictor import Mixer
from safetensors.torch import load_file


class Pretrained(Mixer):
    def __init__(self, architecture, weights):
        super().__init__(architecture, hidden_dim=32)
        self.load_state_dict(load_file(Path(__file__).parent / weights))
"""


def open_study(storage, overrides=None, directory=EXAMPLES):
    return Study.open(directory / "my_predictor.yaml", SMALL_SWEEP | (overrides or {}), storage)


def run_job(study, job, **context_fields):
    for dependency in job.dependencies:
        run_job(study, dependency)
    StageContext(study.store, use_gpu=False, **context_fields).run(job, job.partitions)


def find_job(study, stage, model_name):
    return next(job for job in study.jobs if job.stage.name == stage and job.tags.model == model_name)


def read_rows(study, job):
    return read_table(study.get_artifact(job).read(job.partitions[0], "rows.parquet")).to_pylist()


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    """A store that the tests share, so that data and features are computed once."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def trained_epochs(monkeypatch):
    epochs, train_epoch = [], Trainer.train_epoch
    monkeypatch.setattr(Trainer, "train_epoch", lambda *args: epochs.append(args[2]) or train_epoch(*args))
    return epochs


def test_increasing_epochs_below_later_epoch_resumes_training(storage, trained_epochs):
    overrides = {"seeds": [10], "train.later_epochs": [6]}
    study = open_study(storage, overrides)
    run_job(study, study.models[0].later_weights)
    trained_epochs.clear()
    study = open_study(storage, overrides | {"train.epochs": 3})
    assert explain_restart(study.models[0].weights, ["epoch-0003"], study.store) is None
    run_job(study, study.models[0].later_weights)
    assert trained_epochs == [3]


def test_restart_for_earlier_epoch_is_explained(storage):
    study = open_study(storage, {"seeds": [11], "train.epochs": 3})
    run_job(study, study.models[0].weights)
    job = open_study(storage, {"seeds": [11]}).models[0].weights
    assert "optimizer state is that of epoch 3" in explain_restart(job, ["epoch-0002"], study.store)


def test_restart_for_longer_schedule_is_explained(storage):
    study = open_study(storage, {"train.schedule": "linear"})
    run_job(study, study.models[0].weights)
    job = open_study(storage, {"train.schedule": "linear", "train.epochs": 3}).models[0].weights
    assert "decays over 2 epochs, not 3" in explain_restart(job, job.partitions, study.store)


def test_checkpoint_interval_is_not_in_keys(storage):
    studies = open_study(storage), open_study(storage, {"train.checkpoint_seconds": 0})
    assert [job.key for job in studies[0].jobs] == [job.key for job in studies[1].jobs]


def test_stitch_resumes_and_deletes_its_checkpoints(storage, trained_epochs):
    study = open_study(storage, {"stitch.epochs": 2})
    job, reports = next(job for job in study.jobs if job.stage.name == "stitch"), []

    def stop_job(job, metrics):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        run_job(study, job, report_metrics=stop_job)
    trained_epochs.clear()
    run_job(study, job, report_metrics=lambda job, metrics: reports.append(metrics))
    assert trained_epochs == [2]
    assert reports[-1]["val_loss"] == study.get_artifact(job).read_metadata("trial").info["val_loss"]
    assert study.get_artifact(job).list_partitions() == {"trial"}


def test_stitch_seeds_selects_training_seeds(storage):
    study = open_study(storage, {"seeds": [0, 1, 2], "stitch.seeds": 2})
    assert {job.spec.seed for job in study.jobs if job.stage.name == "stitch"} == {0, 1}


def test_models_on_one_encoder_share_features(storage):
    study = open_study(storage)
    assert {model.name for model in study.models} == {PIXELS, "adaln", "mixer"}
    assert len([job for job in study.jobs if job.stage.name == "encode"]) == 1


def test_named_model_has_independent_initial_weights(storage):
    study = open_study(storage, {"models.copy": {"encoder": PIXELS}})
    weights = []
    for name in (PIXELS, "copy"):
        run_job(study, find_job(study, "train", name))
        weights.append(study.model("wall", name, epoch=0).blocks[0].qkv.weight.detach().flatten())
    assert abs(np.corrcoef(*weights)[0, 1]) < 0.1


def test_shuffled_control_differs_only_by_training(storage):
    study = open_study(storage)
    models = study.models[0], add_shuffled_model(study.graph, study.sweep, study.models[0])
    digests = []
    for model in models:
        run_job(study, model.weights)
        artifact = study.get_artifact(model.weights)
        digests.append([artifact.read_metadata(name).files for name in ("epoch-0000", "epoch-0002")])
    assert [first == second for first, second in zip(*digests, strict=True)] == [True, False]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.architecture": "adalm"}, "did you mean 'adaln'"),
        ({"model.arguments": {"size": 1}}, "arguments apply to FILE.py:CLASS only"),
        ({"models.adaln.model.depth": 0}, r"models\.adaln\.model\.depth"),
        ({"models.adaln.pretrained": True}, "requires model.architecture to be FILE.py:CLASS"),
        ({"models.random": {"encoder": PIXELS}}, "cannot be called 'random'"),
        ({"train.rollout_steps": 9}, "at least 50 steps"),
    ],
)
def test_invalid_model_settings_raise(storage, overrides, message):
    with pytest.raises(InputError, match=message):
        open_study(storage, overrides)


def test_plugin_key_depends_on_source_but_not_directory(storage, tmp_path):
    directory = shutil.copytree(EXAMPLES, tmp_path / "copy")
    overrides = {"models.mixer.model.architecture": f"{directory}/my_predictor.py:Mixer"}
    expected = find_job(open_study(storage), "train", "mixer").key
    assert find_job(open_study(storage, overrides), "train", "mixer").key == expected
    with (directory / "my_predictor.py").open("a") as file:
        file.write("EDITED = True\n")
    assert find_job(open_study(storage, overrides), "train", "mixer").key != expected


def test_plugin_check_uses_sweep_arguments(tmp_path):
    study = open_study(tmp_path, {"models.mixer.model.arguments.huber_delta": -1})
    with pytest.raises(InputError, match="compute_loss raised"):
        require_valid_plugin(study.find_model("wall", "mixer")[1], action_dim=2, proprio_dim=2)


def test_pretrained_model_keeps_its_weights_and_is_evaluated(storage, tmp_path):
    source_study = open_study(storage)
    run_job(source_study, find_job(source_study, "train", "mixer"))
    source = source_study.model("wall", "mixer")
    directory = shutil.copytree(EXAMPLES, tmp_path / "copy")
    save_file(source.state_dict(), directory / "weights.safetensors")
    (directory / "pretrained.py").write_text(PRETRAINED_PLUGIN)
    settings = {"architecture": "pretrained.py:Pretrained", "arguments": {"weights": "weights.safetensors"}}
    entry = {"encoder": "my_encoder.py:Edges", "pretrained": True, "model": settings | {"depth": 3}}
    study = open_study(storage, {"models.external": entry, "plan.tasks": 1}, directory)
    run_preflight_checks(StudyStatus(study))
    for stage in ("plan", "align", "rollout"):
        run_job(study, job := find_job(study, stage, "external"))
        assert study.get_artifact(job).list_partitions() >= set(job.partitions)
    torch.testing.assert_close(study.model("wall", "external").state_dict(), source.state_dict())

    tuning = {"models.external": entry, "grid": {"train.learning_rate": [1e-3, 1e-2]}, "tune": {}}
    assert {job.stage.name for job in list_trials(open_study(storage, tuning, directory))} == {"train"}


def test_one_step_rollout_error_equals_validation_error(storage):
    study = open_study(storage, {"predictions.horizon": 1})
    run_job(study, job := find_job(study, "rollout", PIXELS))
    (row,) = read_rows(study, job)
    metrics = study.get_artifact(job.inputs["model"]).read_metadata("epoch-0002").info["history"][-1]
    expected = metrics["val_visual"], metrics["copy_visual"]
    assert (row["visual_error"], row["copy_visual_error"]) == pytest.approx(expected, rel=1e-4)


def test_rollout_error_at_last_step_matches_model_rollout(storage):
    study = open_study(storage)
    run_job(study, job := find_job(study, "rollout", "adaln"))
    rows, model = read_rows(study, job), study.model("wall", "adaln")
    features = FeatureLoader(
        job.inputs["features"], job.spec.windows, StageContext(study.store, use_gpu=False)
    )
    ((batch, _),) = features.create_loader("val", study.sweep.train).iterate_batches(0)
    errors = [
        (model.rollout(visual[0], proprio[0], actions[None, :3])[0] - visual[3]).square().mean().item()
        for visual, proprio, actions in zip(*model.normaliser(*batch.to(model.device)), strict=True)
    ]
    assert [row["step"] for row in rows] == [1, 2, 3]  # The episode length, 20, bounds the horizon.
    assert rows[-1]["visual_error"] == pytest.approx(np.mean(errors), rel=1e-4)


def test_decoded_rollouts_pair_real_frames_with_steps(storage):
    study = open_study(storage)
    run_job(study, job := find_job(study, "decode", "mixer"))
    images = {(row["example"], row["kind"], row["step"]): row["png"] for row in read_rows(study, job)}
    assert len(images) == 3 * 3 * 4
    dataset = StageContext(study.store).load_dataset(job.inputs["data"])
    frames = np.concatenate(list(dataset.iterate_frames(dataset.list_shards("val")[0], 32)))
    actual = np.asarray(Image.open(io.BytesIO(images[1, "real", 2])), dtype=float)
    distances = [
        np.abs(actual - Image.fromarray(frame).resize((64, 64), Image.BOX)).mean() for frame in frames
    ]
    assert np.argmin(distances) == 4 + 2


@pytest.mark.integration
def test_example_predictor_is_planned_with_and_aligned(tmp_path, compute):
    overrides = {"align.dynamics": True, "controls.interchange": True}
    compute(study := Study.open(EXAMPLES / "my_predictor.yaml", overrides, tmp_path))
    alignments = [entry for entry in study.graph.entries if entry.table == "alignment"]
    pairs = {
        (tags["a_model"], tags["b_model"]) for entry in alignments for tags in entry.partition_tags.values()
    }
    assert {("mixer", PIXELS), ("adaln", PIXELS), ("mixer", "adaln")} <= pairs
    assert all(study.get_artifact(job).list_partitions() >= set(job.partitions) for job in study.jobs)
    assert len(find_job(study, "plan", "mixer").partitions) == study.sweep.plan.tasks
