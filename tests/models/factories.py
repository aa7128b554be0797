"""Small models for tests."""

import torch

from rayprh.config import ModelSpec
from rayprh.models import Architecture, build_model

SMALL_STUDY = {"predict_change": True, "inner_width": 24, "fixed_proprio": True}


def create_architecture(tokens=4, visual_dim=6, history=2, **settings):
    spec = ModelSpec(**{"depth": 3, "heads": 2, "head_dim": 8, "mlp_dim": 16} | settings)
    return Architecture(
        tokens=tokens, visual_dim=visual_dim, proprio_dim=3, action_dim=2, history=history, model=spec
    )


def perturb_weights(model):
    """Add noise to every parameter, so that none is zero, and set evaluation mode."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def create_model(seed=0, **settings):
    torch.manual_seed(seed)
    return perturb_weights(build_model(create_architecture(**settings)))


def sample_rollout_inputs():
    """Return features, proprio and 5 sequences of 4 actions, for the default dimensions."""
    return torch.randn(4, 6), torch.randn(3), torch.randn(5, 4, 2)


def compute_reference_rollout(model, visual, proprio, actions):
    """Return every step's latent (N, T, P, L), recomputing each context window from the start."""
    latents = [model.latent(visual, proprio).expand(len(actions), -1, -1)]
    for step in range(1, actions.shape[1] + 1):
        window = slice(max(0, step - model.architecture.history), step)
        latents.append(model.predict(torch.stack(latents[window], dim=1), actions[:, window])[:, -1])
    return torch.stack(latents[1:], dim=1)
