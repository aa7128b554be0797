"""A synthetic environment and a small trainer: a point whose position changes by a third of its action."""

import numpy as np
import torch

from rayprh.config import ModelSpec, TrainSpec
from rayprh.data.windows import Shard, Windowing, WindowLoader
from rayprh.models import Architecture, build_model
from rayprh.training.trainer import Trainer


def create_loader(episode_count=20, window_steps=1, batch_size=32):
    actions = np.random.default_rng(0).normal(size=(episode_count, 20, 2)).astype(np.float32)
    positions = (np.cumsum(actions, axis=1) - actions).reshape(-1, 2) / 3
    shard = Shard(positions[:, None], actions.reshape(-1, 2), positions, np.full(episode_count, 20))
    lengths = {"shard": shard.lengths.tolist()}
    return WindowLoader(
        lambda names: [shard for _ in names], lengths, Windowing(window_steps, 1), batch_size, 1000
    )


def create_trainer(architecture="dino_wm", dropout=0.1, **train_settings):
    torch.manual_seed(0)
    spec = ModelSpec(
        architecture=architecture,
        depth=1,
        heads=1,
        head_dim=8,
        mlp_dim=16,
        dropout=dropout,
        predict_change=True,
        inner_width=16,
        fixed_proprio=True,
    )
    shape = Architecture(tokens=1, visual_dim=2, proprio_dim=2, action_dim=2, history=1, model=spec)
    return Trainer(build_model(shape), TrainSpec(**{"learning_rate": 1e-2} | train_settings), seed=0)
