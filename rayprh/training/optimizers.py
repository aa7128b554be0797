"""Optimizers, the learning-rate schedule and gradient clipping."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rayprh.config import TrainSpec
from rayprh.kernels import has_native_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_MUON_MOMENTUM = 0.95
_ADAMW_UPDATE_RMS = 0.2


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` (count, rows, columns) toward 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    result = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if has_native_bfloat16(matrices.device):
        result = result.bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum for matrices, scaled so that AdamW's learning rate applies.

    Unlike `torch.optim.Muon`, it batches matrices of equal shape, and computes in float32 on a
    device that would emulate bfloat16.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    def _update_matrices(self, parameters: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        momenta = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - _MUON_MOMENTUM)
        updates = orthogonalize_matrices(torch.stack(gradients).lerp_(torch.stack(momenta), _MUON_MOMENTUM))
        step_size = learning_rate * _ADAMW_UPDATE_RMS * math.sqrt(max(updates.shape[1:]))
        torch._foreach_mul_(parameters, 1 - learning_rate * weight_decay)
        torch._foreach_add_(parameters, updates.contiguous().unbind(), alpha=-step_size)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                self._update_matrices(parameters, group["lr"], group["weight_decay"])


def compute_learning_rate(spec: TrainSpec, step_index: int, steps_per_epoch: int) -> float:
    """Return the learning rate of the zero-based step `step_index` of a run.

    It increases linearly for `warmup_steps`. A linear schedule then decays to zero after `schedule_epochs`.

    Raises:
        ValueError: The schedule is linear, and `schedule_epochs` is unset.
    """
    factor = min(1.0, (step_index + 1) / max(1, spec.warmup_steps))
    if spec.schedule == "linear":
        if spec.schedule_epochs is None:
            raise ValueError("schedule='linear' requires schedule_epochs")
        step_count = spec.schedule_epochs * steps_per_epoch
        factor = min(factor, max(0, step_count - step_index) / max(1, step_count - spec.warmup_steps))
    return spec.learning_rate * factor


class ModelOptimizer:
    """Clips gradients and applies AdamW; with `optimizer: muon`, Muon updates the matrices in `blocks`.

    Args:
        parameters: The trainable parameters, by name.
        spec: The optimization settings.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], spec: TrainSpec) -> None:
        self._parameters, self._max_gradient_norm = list(parameters.values()), spec.max_gradient_norm
        muon_parameters = {
            name: parameter
            for name, parameter in parameters.items()
            if spec.optimizer == "muon" and name.startswith("blocks.") and parameter.ndim == 2
        }
        adamw_parameters = {name: value for name, value in parameters.items() if name not in muon_parameters}
        self._optimizers: list[tuple[torch.optim.Optimizer, dict[str, nn.Parameter]]] = []
        if adamw_parameters:
            adamw = torch.optim.AdamW(
                adamw_parameters.values(), spec.learning_rate, weight_decay=spec.weight_decay, fused=True
            )
            self._optimizers.append((adamw, adamw_parameters))
        if muon_parameters:
            muon = Muon(muon_parameters.values(), spec.learning_rate, spec.weight_decay)
            self._optimizers.append((muon, muon_parameters))

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the learning rate of the following steps."""
        for optimizer, _ in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate

    def zero_grad(self) -> None:
        """Set every gradient to None."""
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        """Clip the global gradient norm, if a maximum is set, and update the parameters."""
        if self._max_gradient_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._max_gradient_norm)
        for optimizer, _ in self._optimizers:
            optimizer.step()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the optimizers' state, under keys of the form PARAMETER/STATISTIC."""
        return {
            f"{name}/{statistic}": value
            for optimizer, parameters in self._optimizers
            for name, parameter in parameters.items()
            for statistic, value in optimizer.state.get(parameter, {}).items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the result of `state_dict`."""
        states: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            name, _, statistic = key.rpartition("/")
            states[name][statistic] = value
        for optimizer, parameters in self._optimizers:
            state = {index: states[name] for index, name in enumerate(parameters) if name in states}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
