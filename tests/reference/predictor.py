"""A reference implementation of DINO-WM's predictor: the whole window at every step, under a dense mask.

It is the oracle of the tests and the baseline of the rollout benchmark, and shares no code with rayprh.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

type Weights = dict[str, Tensor]
LAYERS = "predictor.transformer.layers"


def create_random_weights(
    token_count: int,
    visual_dim: int,
    history: int,
    depth: int = 6,
    head_count: int = 16,
    mlp_dim: int = 2048,
    seed: int = 0,
) -> Weights:
    """Return random weights under DINO-WM's names, for 10-dimensional actions and 4-dimensional proprio."""
    generator, hidden_dim, attention_dim = (
        torch.Generator().manual_seed(seed),
        visual_dim + 20,
        64 * head_count,
    )
    positions = torch.randn(1, history * token_count, hidden_dim, generator=generator)
    weights = {"predictor.pos_embedding": positions}

    def add_layer(name: str, *shape: int, bias: bool = True) -> None:
        values = torch.randn(shape, generator=generator)
        weights[f"{name}.weight"] = 1 + values / 10 if len(shape) == 1 else values / (3 * shape[1]) ** 0.5
        if bias:
            weights[f"{name}.bias"] = torch.randn(shape[0], generator=generator) / 10

    add_layer("action_encoder.patch_embed", 10, 10, 1)
    add_layer("proprio_encoder.patch_embed", 10, 4, 1)
    add_layer("predictor.transformer.norm", hidden_dim)
    for layer in range(depth):
        add_layer(f"{LAYERS}.{layer}.0.norm", hidden_dim)
        add_layer(f"{LAYERS}.{layer}.0.to_qkv", 3 * attention_dim, hidden_dim, bias=False)
        add_layer(f"{LAYERS}.{layer}.0.to_out.0", hidden_dim, attention_dim)
        add_layer(f"{LAYERS}.{layer}.1.net.0", hidden_dim)
        add_layer(f"{LAYERS}.{layer}.1.net.1", mlp_dim, hidden_dim)
        add_layer(f"{LAYERS}.{layer}.1.net.4", hidden_dim, mlp_dim)
    return weights


def _apply_linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"].flatten(1), weights.get(f"{name}.bias"))


def _apply_layer_norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def predict(weights: Weights, window: Tensor) -> Tensor:
    """Apply the transformer to `window` (N, frames, tokens, hidden_dim); the output has the same shape."""
    frame_count, token_count = window.shape[1:3]
    x = window.flatten(1, 2) + weights["predictor.pos_embedding"][:, : frame_count * token_count]
    frame_index = torch.arange(frame_count * token_count, device=x.device) // token_count
    for layer in range(sum(name.endswith("to_qkv.weight") for name in weights)):
        attention, mlp = f"{LAYERS}.{layer}.0", f"{LAYERS}.{layer}.1.net"
        qkv = _apply_linear(
            weights, f"{attention}.to_qkv", _apply_layer_norm(weights, f"{attention}.norm", x)
        )
        q, k, v = (chunk.unflatten(-1, (-1, 64)).transpose(1, 2) for chunk in qkv.chunk(3, dim=-1))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=frame_index[:, None] >= frame_index)
        x = x + _apply_linear(weights, f"{attention}.to_out.0", attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(_apply_linear(weights, f"{mlp}.1", _apply_layer_norm(weights, f"{mlp}.0", x)))
        x = x + _apply_linear(weights, f"{mlp}.4", hidden)
    return _apply_layer_norm(weights, "predictor.transformer.norm", x).unflatten(
        1, (frame_count, token_count)
    )


def rollout(
    weights: Weights, history: int, visual: Tensor, proprio: Tensor, actions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the visual features (N, P, C) and proprio embedding (N, 10) after `actions` (N, T, 10)."""
    candidate_count, token_count = len(actions), len(visual)
    embedded = _apply_linear(weights, "proprio_encoder.patch_embed", proprio)
    latent = torch.cat([visual, embedded.expand(token_count, -1)], dim=-1).expand(candidate_count, -1, -1)
    frames = []
    for action in _apply_linear(weights, "action_encoder.patch_embed", actions).unbind(1):
        frames.append(torch.cat([latent, action[:, None].expand(-1, token_count, -1)], dim=-1))
        latent = predict(weights, torch.stack(frames[-history:], dim=1))[:, -1, :, :-10]
    return latent[..., :-10], latent[:, 0, -10:]
