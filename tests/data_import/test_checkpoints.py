"""DINO-WM's checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from data_import import source_files as sources
from data_import.mock_dino_wm import HYDRA, FileCreatingObject, write_checkpoint, write_run

from rayprh.data.checkpoint_importer import read_weights
from rayprh.errors import InputError
from rayprh.models import WorldModel
from rayprh.models.checkpoint import read_model

WALL = {"env": {"name": "wall"}, "num_hist": 1}


def read_stored_model(store, name):
    return read_model(
        store.get_artifact("checkpoint", store.read_record("checkpoint", name)["key"]), "epoch-0007"
    )


def test_read_weights_returns_reference_weights(tmp_path):
    vectors = safetensors.torch.load_file(Path(__file__).parents[1] / "data" / "world_model.safetensors")
    expected = {
        name: x for name, x in vectors.items() if name.startswith(("predictor.", "action_", "proprio_"))
    }
    write_checkpoint(
        tmp_path / "demo.pth",
        token_count=4,
        visual_dim=12,
        depth=3,
        head_count=2,
        mlp_dim=48,
        weights=expected,
    )
    epoch, weights = read_weights(tmp_path / "demo.pth")
    assert epoch == 7
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["", "checkpoints/model_latest.pth"])
def test_run_imports_weights_and_published_statistics(source, tmp_path, store, run_import):
    weights = write_checkpoint(tmp_path / "same.pth")
    _, worlds = run_import(write_run(tmp_path / "outputs" / "checkpoint-a") / source)
    assert worlds == {
        "pusht": {"simulator": "pusht", "history": 3, "frameskip": 5, "checkpoints": ["checkpoint-a"]}
    }
    model, record = read_stored_model(store, "checkpoint-a"), store.read_record("checkpoint", "checkpoint-a")
    assert (record["encoder"], record["epoch"], record["architecture"]["tokens"]) == ("dinov2-s", 7, 196)
    expected = WorldModel.from_dino_wm(weights, 3)
    torch.testing.assert_close(dict(model.named_parameters()), dict(expected.named_parameters()))
    np.testing.assert_allclose(model.normaliser.action_mean, [-0.0087, 0.0068] * 5, rtol=1e-6)
    np.testing.assert_allclose(
        model.normaliser.proprio_std, [101.1202, 87.0112, 74.84556, 74.14009], rtol=1e-6
    )


def test_run_without_latest_imports_highest_epoch(tmp_path, run_import):
    checkpoint_directory = write_run(tmp_path / "demo") / "checkpoints"
    (checkpoint_directory / "model_latest.pth").rename(checkpoint_directory / "model_10.pth")
    (checkpoint_directory / "model_9.pth").touch()
    assert "model_10.pth" in run_import(checkpoint_directory.parent)[0]


def test_resnet_maps_to_torchvision_weights(tmp_path, store, run_import):
    settings = {"encoder": {"_target_": "models.encoder.resnet.resnet18", "pretrained": True}}
    run_import(write_run(tmp_path / "demo", settings, token_count=1, visual_dim=512))
    assert store.read_record("checkpoint", "demo")["encoder"] == "timm:resnet18.tv_in1k"


def test_options_replace_missing_hydra_config(tmp_path, store, run_import):
    write_checkpoint(path := tmp_path / "demo.pth")
    with pytest.raises(
        InputError, match=r"no hydra.yaml in its directory; pass --frameskip, --encoder, --data or --world"
    ):
        run_import(path, "--history", 3)
    options = {"--history": 3, "--frameskip": 5, "--encoder": "DINOv2-S", "--world": "PushT"}
    invalid_options = {
        "predicts 588 tokens": {"--history": 1},
        "dinov2-b gives 196 of dimension 768": {"--encoder": "dinov2-b"},
        "frameskip of 4": {"--frameskip": 4},
        "statistics of wall give": {"--world": "wall"},
        "has no dataset 'absent'": {"--data": "absent"},
        "--held-out does not apply": {"--held-out": 0.5},
        "reserve the name": {"--name": "oracle"},
    }
    for message, change in invalid_options.items():
        with pytest.raises(InputError, match=message):
            run_import(path, *sum((options | change).items(), ()))
    assert not sources.read_store_files(store)
    run_import(path, *sum(options.items(), ()))
    run_import(write_run(tmp_path / "run"))
    assert store.read_record("checkpoint", "demo") == store.read_record("checkpoint", "run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concat_dim": 0}, "concat_dim: 0"),
        ({"num_action_repeat": 7}, "num_action_repeat: 7"),
        ({"num_proprio_repeat": 2}, "num_proprio_repeat: 2"),
        ({"num_pred": 2}, "num_pred: 2"),
        ({"img_size": 448}, "img_size: 448"),
        ({"proprio_emb_dim": 4}, "proprio_emb_dim: 4"),
        ({"model": {"train_encoder": True}}, "model.train_encoder: True"),
        ({"encoder": HYDRA["encoder"] | {"feature_key": "x_norm_clstoken"}}, "feature_key: x_norm_clstoken"),
        ({"encoder": {"name": "dinov2_vits14_reg"}}, "encoder dinov2_vits14_reg"),
        ({"num_hist": "${history}"}, "num_hist"),
        ({"env": {"name": "deformable_env"}}, "pass --data"),
    ],
)
def test_unsupported_setting_is_rejected_by_name(settings, message, tmp_path, run_import):
    with pytest.raises(InputError, match=message):
        run_import(write_run(tmp_path / "demo", settings, token_count=1, visual_dim=4))


def test_forbidden_global_is_rejected_without_execution(tmp_path, store, run_import):
    run = write_run(
        tmp_path / "demo", get_extra_entries=lambda _: {"note": FileCreatingObject(tmp_path / "ran")}
    )
    with pytest.raises(InputError, match=r"references _?io\.open, which is not on the allowlist"):
        run_import(run)
    assert not (tmp_path / "ran").exists()
    assert not sources.read_store_files(store)


@pytest.mark.parametrize(
    ("get_extra_entries", "message"),
    [
        (lambda classes: {"encoder": classes.DinoV2Encoder()}, "trained encoder"),
        (lambda _: {"encoder": torch.nn.Linear(1, 1)}, "trained encoder"),
        (lambda _: {"predictor": None}, "contains no module 'predictor'"),
        (lambda _: {"epoch": None}, "contains no epoch"),
        (lambda _: {"action_encoder": torch.nn.Linear(1, 1)}, "lack action_encoder.patch_embed"),
    ],
)
def test_invalid_checkpoint_contents_are_rejected(get_extra_entries, message, tmp_path, run_import):
    with pytest.raises(InputError, match=message):
        run_import(
            write_run(tmp_path / "demo", token_count=1, visual_dim=4, get_extra_entries=get_extra_entries)
        )


def test_corrupt_weights_are_rejected(tmp_path):
    weights = write_checkpoint(path := tmp_path / "demo.pth", token_count=1, visual_dim=4)
    weights["predictor.pos_embedding"][0, 0, 0] = np.nan
    write_checkpoint(path, token_count=1, visual_dim=4, weights=weights)
    with pytest.raises(InputError, match="pos_embedding contains NaN"):
        read_weights(path)
    sources.truncate_file(path)
    with pytest.raises(InputError, match=r"demo\.pth, which may be truncated"):
        read_weights(path)


@pytest.mark.parametrize("is_normalized", [True, False])
def test_action_scale_preserves_normalized_actions(is_normalized, tmp_path, store, run_import):
    run = write_run(tmp_path / "demo", WALL | {"normalize_action": is_normalized}, history=1, proprio_dim=2)
    episodes = sources.map_columns(
        sources.simulate_episodes("wall", [10] * 4), actions=lambda actions: 2 * actions
    )
    data = sources.write_wall(tmp_path / "data", episodes)
    run_import(data, "--name", "whole")
    run_import(data, "--name", "half", "--action-scale", 0.5)

    def import_normalizer(*options):
        output, _ = run_import(run, "--replace", *options)
        return read_stored_model(store, "demo").normaliser, "WARNING" in output

    actions = torch.linspace(-1, 1, 10)
    for unscaled, scaled in (([], ["--action-scale", 0.5]), (["--data", "whole"], ["--data", "half"])):
        (original, is_warned), (halved, is_scaled_warned) = (
            import_normalizer(*unscaled),
            import_normalizer(*scaled),
        )
        torch.testing.assert_close(halved.actions(actions / 2), original.actions(actions))
        assert (is_warned, is_scaled_warned) == (True, False)
    mean, _ = sources.open_dataset(store, "half").compute_statistics("proprio")
    np.testing.assert_allclose(halved.proprio_mean, mean * is_normalized, rtol=1e-6)
    assert torch.equal(original.actions(actions), actions) != is_normalized
    with pytest.raises(InputError, match="takes its data's scale"):
        import_normalizer("--data", "half", "--action-scale", 1)


def test_existing_name_requires_replace(tmp_path, store, run_import):
    run_import(run := write_run(tmp_path / "demo"))
    run_import(run)
    before = sources.read_store_files(store)
    with pytest.raises(InputError, match="pass --replace"):
        run_import(write_run(run, depth=1))
    assert sources.read_store_files(store) == before
