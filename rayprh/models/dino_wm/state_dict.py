"""Conversion from the state dictionary of DINO-WM's reference implementation."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rayprh.config import ModelSpec
from rayprh.config.architecture import Architecture
from rayprh.errors import InputError
from rayprh.models.dino_wm.model import DinoWorldModel

HEAD_DIM = 64
_LAYER_PREFIX = "predictor.transformer.layers"
_BLOCK_MODULE_NAMES = {
    "attention_norm": "0.norm",
    "qkv": "0.to_qkv",
    "attention_out": "0.to_out.0",
    "mlp_norm": "1.net.0",
    "mlp_in": "1.net.1",
    "mlp_out": "1.net.4",
}


def map_module_names(depth: int) -> dict[str, str]:
    """Map the name of each module of a `DinoWorldModel` with `depth` blocks to its name in DINO-WM."""
    return {
        "norm": "predictor.transformer.norm",
        "action_embedding": "action_encoder.patch_embed",
        "proprio_embedding": "proprio_encoder.patch_embed",
    } | {
        f"blocks.{index}.{name}": f"{_LAYER_PREFIX}.{index}.{source_name}"
        for index in range(depth)
        for name, source_name in _BLOCK_MODULE_NAMES.items()
    }


def _convert_state_dict(weights: Mapping[str, Tensor], history: int, depth: int) -> dict[str, Tensor]:
    def get_tensor(name: str) -> Tensor:
        if name not in weights:
            raise InputError(f"the DINO-WM weights lack {name}")
        return torch.as_tensor(weights[name]).float()

    state = {
        f"{name}.{suffix}": get_tensor(f"{source_name}.{suffix}")
        for name, source_name in map_module_names(depth).items()
        for suffix in (("weight",) if name.endswith("qkv") else ("weight", "bias"))
    }
    for name in ("action_embedding.weight", "proprio_embedding.weight"):
        state[name] = state[name].squeeze(-1)  # DINO-WM uses a convolution with kernel size 1.
    positions = get_tensor("predictor.pos_embedding")[0]
    if history < 1 or len(positions) % history:
        raise InputError(f"{len(positions)} positions do not divide into a history of {history} frames")
    return state | {"positions": positions.unflatten(0, (history, -1))}


def _infer_architecture(state: Mapping[str, Tensor], depth: int) -> Architecture:
    history, token_count, hidden_dim = state["positions"].shape
    embed_dim, action_dim = state["action_embedding.weight"].shape
    return Architecture(
        tokens=token_count,
        visual_dim=hidden_dim - 2 * embed_dim,
        proprio_dim=state["proprio_embedding.weight"].shape[1],
        action_dim=action_dim,
        history=history,
        model=ModelSpec(
            depth=depth,
            heads=max(1, len(state["blocks.0.qkv.weight"]) // (3 * HEAD_DIM)),
            head_dim=HEAD_DIM,
            mlp_dim=len(state["blocks.0.mlp_in.weight"]),
            embed_dim=embed_dim,
        ),
    )


def load_dino_wm(weights: Mapping[str, Tensor], history: int) -> DinoWorldModel:
    """Implement `WorldModel.from_dino_wm`, which documents the parameters and errors."""
    depth = max(1, len({name.split(".")[3] for name in weights if name.startswith(_LAYER_PREFIX)}))
    state = _convert_state_dict(weights, history, depth)
    model = DinoWorldModel(_infer_architecture(state, depth))
    try:
        model.load_state_dict(model.normaliser.state_dict(prefix="normaliser.") | state)
    except RuntimeError as error:
        raise InputError(f"these weights do not form a DINO-WM predictor: {error}") from None
    return model.eval()
