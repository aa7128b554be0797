"""Checkpoints pickled as DINO-WM pickles them: whole modules, whose classes the reader does not have."""

import contextlib
import sys
import types

import pytest
import torch
import yaml
from torch import nn

_CLASSES = {
    "models.vit": ("ViTPredictor", "Transformer", "Attention", "FeedForward"),
    "models.proprio": ("ProprioceptiveEmbedding",),
    "models.vqvae": ("VQVAE",),
    "models.dino": ("DinoV2Encoder",),
    "accelerate.optimizer": ("AcceleratedOptimizer",),
}
HYDRA = {
    "num_hist": 3,
    "num_pred": 1,
    "frameskip": 5,
    "img_size": 224,
    "concat_dim": 1,
    "action_emb_dim": 10,
    "proprio_emb_dim": 10,
    "normalize_action": True,
    "encoder": {
        "_target_": "models.dino.DinoV2Encoder",
        "name": "dinov2_vits14",
        "feature_key": "x_norm_patchtokens",
    },
    "model": {"train_encoder": False},
    "env": {"name": "pusht"},
}


@contextlib.contextmanager
def define_dino_wm_classes():
    modules = {name: types.ModuleType(name) for name in (*_CLASSES, "models", "accelerate")}
    classes = {}
    for module, names in _CLASSES.items():
        for name in names:
            classes[name] = type(name, (nn.Module,), {"__module__": module})
            setattr(modules[module], name, classes[name])
    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        yield types.SimpleNamespace(**classes)


def _set_attributes(module, **members):
    for name, member in members.items():
        setattr(module, name, member)
    return module


def _build_block(classes, hidden_dim, head_count, mlp_dim):
    attention = _set_attributes(
        classes.Attention(),
        norm=nn.LayerNorm(hidden_dim),
        to_qkv=nn.Linear(hidden_dim, 3 * 64 * head_count, bias=False),
        to_out=nn.Sequential(nn.Linear(64 * head_count, hidden_dim), nn.Dropout()),
        bias=torch.ones(1, 1, 4, 4),  # The attention mask, which is not a parameter.
    )
    layers = (
        nn.LayerNorm(hidden_dim),
        nn.Linear(hidden_dim, mlp_dim),
        nn.GELU(),
        nn.Dropout(),
        nn.Linear(mlp_dim, hidden_dim),
    )
    return nn.ModuleList([attention, _set_attributes(classes.FeedForward(), net=nn.Sequential(*layers))])


def write_checkpoint(
    path,
    token_count=196,
    visual_dim=384,
    history=3,
    action_dim=10,
    proprio_dim=4,
    depth=2,
    head_count=1,
    mlp_dim=8,
    weights=None,
    get_extra_entries=None,
):
    """Return the weights written. `weights` replaces the random ones; `get_extra_entries` adds entries."""
    torch.manual_seed(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden_dim = visual_dim + 20
    with define_dino_wm_classes() as classes:
        blocks = nn.ModuleList(_build_block(classes, hidden_dim, head_count, mlp_dim) for _ in range(depth))
        modules = nn.ModuleDict(
            {
                "predictor": _set_attributes(
                    classes.ViTPredictor(),
                    pos_embedding=nn.Parameter(torch.randn(1, history * token_count, hidden_dim)),
                    transformer=_set_attributes(
                        classes.Transformer(), norm=nn.LayerNorm(hidden_dim), layers=blocks
                    ),
                ),
                "action_encoder": _set_attributes(
                    classes.ProprioceptiveEmbedding(), patch_embed=nn.Conv1d(action_dim, 10, 1)
                ),
                "proprio_encoder": _set_attributes(
                    classes.ProprioceptiveEmbedding(), patch_embed=nn.Conv1d(proprio_dim, 10, 1)
                ),
            }
        )
        if weights:
            modules.load_state_dict(weights)
        decoder = _set_attributes(classes.VQVAE(), up=nn.Sequential(nn.ConvTranspose2d(2, 2, 1), nn.ReLU()))
        optimizer = torch.optim.Adam(decoder.parameters())
        decoder.up(torch.ones(2, 1, 1)).sum().backward()
        optimizer.step()
        wrapped = _set_attributes(classes.AcceleratedOptimizer(), optimizer=optimizer)
        checkpoint = {"epoch": 7, **modules, "decoder": decoder, "decoder_optimizer": wrapped}
        torch.save(checkpoint | (get_extra_entries(classes) if get_extra_entries else {}), path)
    return modules.state_dict()


def write_run(directory, settings=None, **sizes):
    write_checkpoint(directory / "checkpoints" / "model_latest.pth", **sizes)
    (directory / "hydra.yaml").write_text(yaml.safe_dump(HYDRA | (settings or {})))
    return directory


class FileCreatingObject:
    """Creates the file `path` if an unrestricted unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
