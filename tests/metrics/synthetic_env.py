"""An environment with known dynamics, and small predictors trained on it.

The state is s ~ U(-1, 1)^2, the action is a ~ N(0, I), the next state is s + 0.3 a, and proprio is s.
Encoder i is sqrt(2) cos(s W_i + b_i), with W_i ~ 3 N(0, 1), as 2 tokens of 32 channels.
"""

import functools
import math

import numpy as np
import torch

from rayprh.config import ModelSpec
from rayprh.config.architecture import Architecture
from rayprh.metrics import (
    PairedWindows,
    compute_interchange,
    estimate_dynamics_alignment,
    nearest_neighbours,
    overlap_estimate,
)
from rayprh.models import build_model
from rayprh.seeding import derive_seed

MODEL_SPEC = ModelSpec(
    depth=4,
    heads=2,
    head_dim=24,
    mlp_dim=96,
    dropout=0,
    inner_width=48,
    predict_change=True,
    fixed_proprio=True,
)
ARCHITECTURE = Architecture(tokens=2, visual_dim=32, proprio_dim=2, action_dim=2, history=1, model=MODEL_SPEC)
FRONT_ENCODER, BACK_ENCODER = 0, 1
SAMPLE_COUNT = 1000
EPISODES = np.arange(SAMPLE_COUNT) // 10
TRAIN_SEED, TEST_SEED = 1000, 1001


def sample_transitions(sample_count, generator):
    """Return states and actions, each (count, 1, 2)."""
    return 2 * torch.rand(sample_count, 1, 2, generator=generator) - 1, torch.randn(
        sample_count, 1, 2, generator=generator
    )


def encode_states(states, encoder):
    generator = torch.Generator().manual_seed(100 + encoder)
    weights, phases = (
        3 * torch.randn(2, 64, generator=generator),
        2 * math.pi * torch.rand(64, generator=generator),
    )
    return (math.sqrt(2) * torch.cos(states @ weights + phases)).unflatten(-1, (2, 32))


@functools.cache
def train_model(encoder, condition, seed, step_count):
    """Train a predictor. `condition` is "trained", "untrained", "shuffled" or "reversed" (s - 0.3 a).

    As in a study, the initial weights depend on `seed` and the encoder, but not on the condition.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "init", encoder))
        model = build_model(ARCHITECTURE)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(0 if condition == "untrained" else step_count):
        states, actions = sample_transitions(64, generator)
        states = torch.cat([states, states + (-0.3 if condition == "reversed" else 0.3) * actions], dim=1)
        actions = actions.roll(1, dims=0) if condition == "shuffled" else actions
        optimizer.zero_grad()
        model(encode_states(states, encoder), states, actions.expand(-1, 2, -1)).backward()
        optimizer.step()
    return model.eval()


@functools.cache
@torch.no_grad()
def build_graphs(model, encoder):
    """Return the (L, N, 10) graphs of mean-pooled hidden states, with the original and the negated action."""
    states, actions = sample_transitions(SAMPLE_COUNT, torch.Generator().manual_seed(TEST_SEED))
    latent = model.latent(encode_states(states, encoder), states)
    return [
        np.stack(
            [nearest_neighbours(x[:, -1].mean(1), 10) for x in model.hidden_states(latent, sign * actions)]
        )
        for sign in (1, -1)
    ]


def measure_dynamics_alignment(model, anchor, encoder=FRONT_ENCODER):
    """Estimate D between `model`, on `encoder`, and `anchor`, on the back encoder."""
    return estimate_dynamics_alignment(
        *build_graphs(model, encoder), *build_graphs(anchor, BACK_ENCODER), EPISODES
    )


def measure_mutual_knn(model, anchor):
    return overlap_estimate(
        build_graphs(model, FRONT_ENCODER)[0], build_graphs(anchor, BACK_ENCODER)[0], EPISODES
    )


def sample_windows(seed, sample_count=SAMPLE_COUNT):
    states, actions = sample_transitions(sample_count, torch.Generator().manual_seed(seed))
    return PairedWindows(
        encode_states(states, FRONT_ENCODER), encode_states(states, BACK_ENCODER), states, actions
    )


def measure_interchange(front, back, controls):
    """Estimate R by depth and condition."""
    batches = [sample_windows(TRAIN_SEED)], [sample_windows(TEST_SEED)]
    return compute_interchange(front, back, *batches, depths=[1, 2, 3], episodes=EPISODES, controls=controls)
