"""Checks of a predictor against the `WorldModel` protocol."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from rayprh.config.architecture import Architecture
from rayprh.errors import InputError
from rayprh.models.base import WorldModel
from rayprh.models.registry import build_model
from rayprh.plugins import Plugin

_BATCH_SIZE = 2
_RELATIVE_TOLERANCE = 1e-4


def _sample_window(model: WorldModel, frame_count: int) -> tuple[Tensor, Tensor]:
    shape, size = model.architecture, (_BATCH_SIZE, frame_count)
    latent = torch.randn(*size, shape.tokens, shape.latent_dim, device=model.device)
    return latent, torch.randn(*size, shape.action_dim, device=model.device)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm())


def _check_blocks(model: WorldModel) -> Iterator[str]:
    if not isinstance(getattr(model, "blocks", None), nn.ModuleList) or not model.block_count:
        yield "`blocks` must be a non-empty nn.ModuleList"


def _check_shapes(model: WorldModel) -> Iterator[str]:
    for frame_count in sorted({1, model.architecture.history}):
        latent, actions = _sample_window(model, frame_count)
        tokens = model.embed_inputs(latent, actions)
        for index, tokens in enumerate(model.hidden_states(latent, actions)):
            if tokens.ndim != 4 or tokens.shape[:3] != latent.shape[:3]:
                expected = ", ".join(map(str, latent.shape[:3]))
                yield f"block {index} returned shape {tuple(tokens.shape)}, expected ({expected}, D)"
                return
        if (output_shape := model.project_output(tokens).shape) != latent.shape:
            yield f"project_output returned shape {tuple(output_shape)}, expected {tuple(latent.shape)}"
            return


def _check_predictions(model: WorldModel) -> Iterator[str]:
    latent, actions = _sample_window(model, model.architecture.history)
    other_latent, other_actions = _sample_window(model, model.architecture.history)
    original_latent, original_actions = latent.clone(), actions.clone()
    expected = model.predict(latent, actions).clone()
    if not (torch.equal(latent, original_latent) and torch.equal(actions, original_actions)):
        yield "predict modifies its arguments in place"

    def predict_with_replacement(index: tuple[slice, ...]) -> Tensor:
        inputs = original_latent.clone(), original_actions.clone()
        inputs[0][index], inputs[1][index] = other_latent[index], other_actions[index]
        return model.predict(*inputs)

    if not expected.isfinite().all():
        yield "predict returns NaN or infinity"
        return
    if not _is_close(predict_with_replacement((slice(0),)), expected):
        yield "predict is not deterministic in evaluation mode"
        return
    if not _is_close(predict_with_replacement((slice(1, None),))[0], expected[0]):
        yield "a window's prediction depends on the other windows of the batch"
    if not _is_close(predict_with_replacement((slice(None), slice(1, None)))[:, 0], expected[:, 0]):
        yield "a frame's prediction depends on later frames"
    if torch.equal(model.predict(original_latent.clone(), other_actions), expected):
        yield "the prediction does not depend on the actions"


def _check_loss(model: WorldModel, rollout_steps: int) -> Iterator[str]:
    with torch.enable_grad():
        loss = model.train().compute_loss(*_sample_window(model, model.architecture.history + rollout_steps))
        if not isinstance(loss, Tensor) or loss.ndim:
            yield "compute_loss must return a scalar tensor"
        elif not loss.isfinite():
            yield f"compute_loss returned {loss.item()}"
        elif not loss.requires_grad:
            yield "the loss does not depend on a trainable parameter"
        else:
            loss.backward()


def _check_state(model: WorldModel) -> Iterator[str]:
    if names := [name for name, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        yield f"state_dict entries must be tensors, unlike {', '.join(names)}"
    unregistered_names = [
        f"{module_name}.{name}".lstrip(".")
        for module_name, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, list | tuple) and any(_is_unregistered(item, model) for item in value)
    ]
    if unregistered_names:
        yield f"modules in {', '.join(unregistered_names)} would not be trained or saved; use nn.ModuleList"


def _is_unregistered(value: object, model: WorldModel) -> bool:
    return isinstance(value, nn.Module) and not set(value.parameters()) <= set(model.parameters())


@torch.no_grad()
def list_violations(model: WorldModel, rollout_steps: int | None = 1) -> list[str]:
    """Return a message for each way in which `model` violates the protocol. `model` is not modified.

    Args:
        model: The model to check.
        rollout_steps: The value of `train.rollout_steps` for the loss check; None skips that check.
    """
    checks: dict[str, Callable[[WorldModel], Iterator[str]]] = {
        "blocks": _check_blocks,
        "state_dict": _check_state,
        "the forward pass": _check_shapes,
        "predict": _check_predictions,
    }
    if rollout_steps:
        checks["compute_loss"] = lambda model: _check_loss(model, rollout_steps)
    violations: dict[str, str] = {}  # By error message, so that an exception is listed once.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = copy.deepcopy(model).cpu().eval()
        for parameter in model.parameters():  # Zero-initialized layers would mask dependencies on the inputs.
            parameter.add_(0.02 * torch.randn_like(parameter))
        for name, check in checks.items():
            try:
                violations.update((message, message) for message in check(model))
            except Exception as error:
                error_message = f"{type(error).__name__}: {error}"
                violations.setdefault(error_message, f"{name} raised {error_message}")
    return list(violations.values())


def list_plugin_violations(plugin: Plugin, architecture: Architecture) -> list[str]:
    """Construct `plugin` with `architecture`, and return its violations, including a failure to construct."""
    try:
        return list_violations(build_model(architecture, plugin))
    except InputError as error:
        return [str(error)]


def require_valid_model(model: WorldModel, rollout_steps: int | None = 1) -> None:
    """Raise `InputError` with every message of `list_violations`, if there is any."""
    if violations := list_violations(model, rollout_steps):
        lines = "".join(f"\n- {violation}" for violation in violations)
        raise InputError(f"{model.architecture.model.architecture} violates the world-model protocol:{lines}")
