"""The interchange test: whether a linear map transfers one model's action effect into another model.

At depth k, the action effect of model M is d_M = h_M(x, a) - h_M(x, 0), where h is the last frame's
tokens after k blocks and a is the last normalized action. A token-wise ridge map W from d_front to d_back
is fitted on training windows. With f the back model's remaining blocks and head, on held-out windows:

    R = 1 - |f(h_back(x, 0) + W d_front) - f(h_back(x, a))|^2 / |f(h_back(x, 0)) - f(h_back(x, a))|^2

Shapes: B windows, F frames, P tokens, C visual features, D hidden features, A action dimensions.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rayprh.errors import InputError
from rayprh.metrics.features import Array, to_numpy
from rayprh.metrics.jackknife import Estimate, estimate_explained_fraction

if TYPE_CHECKING:
    from torch import Tensor

type WorldModel = Any  # `rayprh.models.WorldModel`, which this layer cannot import.

RELATIVE_PENALTY = 1e-3  # A fraction of the mean variance of d_front.
TRAINED, NEGATED_ACTION, RAW_ACTION = "trained", "negated_action", "raw_action"


class PairedWindows(NamedTuple):
    """Windows in raw units: each encoder's features (B, F, P, C), proprio and actions (B, F, A)."""

    front_visual: "Tensor"
    back_visual: "Tensor"
    proprio: "Tensor"
    actions: "Tensor"


class _ModelInputs:
    """One model's normalized inputs for a batch, and its hidden states with the last action set to 0."""

    def __init__(self, model: WorldModel, visual: "Tensor", windows: PairedWindows, max_depth: int) -> None:
        self.model, self._max_depth = model, max_depth
        tensors = (tensor.to(model.device) for tensor in (visual, windows.proprio, windows.actions))
        visual, proprio, self.actions = model.normaliser(*tensors)
        self.latent, self._zeroed_actions = model.latent(visual, proprio), self._scale_last_action(0)
        self.baseline = self._compute_hidden_states(self._zeroed_actions)

    def _scale_last_action(self, factor: float) -> "Tensor":
        actions = self.actions.clone()
        actions[:, -1] *= factor
        return actions

    def _compute_hidden_states(self, actions: "Tensor") -> list["Tensor"]:
        return list(islice(self.model.hidden_states(self.latent, actions), self._max_depth))

    def compute_effects(self, factor: float = 1) -> list["Tensor"]:
        """Return the action effect (B, P, D) after each block, for the last action times `factor`."""
        states = zip(self._compute_hidden_states(self._scale_last_action(factor)), self.baseline, strict=True)
        return [tokens[:, -1].float() - baseline[:, -1].float() for tokens, baseline in states]

    def predict_with_effect(self, effect: "Tensor", depth: int) -> "Tensor":
        """Return the next latent after adding `effect` (B, P, D) to the baseline at `depth`."""
        tokens = self.baseline[depth - 1].float().clone()
        tokens[:, -1] += effect
        return self.model.predict_from_block(tokens, depth, self.latent, self._zeroed_actions)[:, -1]


def _iterate_front_effects(
    fronts: Mapping[str, WorldModel], windows: PairedWindows, max_depth: int
) -> Iterator[tuple[str, list["Tensor"]]]:
    """Yield each condition's name and its float64 effects (B, P, D) by depth."""
    for condition, model in fronts.items():
        inputs = _ModelInputs(model, windows.front_visual, windows, max_depth)
        yield condition, [effect.double() for effect in inputs.compute_effects()]
        if condition == TRAINED:
            yield NEGATED_ACTION, [effect.double() for effect in inputs.compute_effects(-1)]
            actions = inputs.actions[:, -1, None].expand(-1, inputs.baseline[0].shape[2], -1)
            yield RAW_ACTION, [actions.double()] * max_depth


def _fit_maps(
    fronts: Mapping[str, WorldModel],
    back: WorldModel,
    batches: Iterable[PairedWindows],
    depths: Sequence[int],
) -> dict[tuple[str, int], "Tensor"]:
    import torch

    grams: dict[tuple[str, int], Any] = defaultdict(float)
    covariances: dict[tuple[str, int], Any] = defaultdict(float)
    for windows in batches:
        targets = _ModelInputs(back, windows.back_visual, windows, max(depths)).compute_effects()
        for condition, effects in _iterate_front_effects(fronts, windows, max(depths)):
            for depth in depths:
                effect, target = effects[depth - 1], targets[depth - 1]
                if effect.shape[1] != target.shape[1]:
                    raise InputError(
                        f"front and back must have equal token counts, "
                        f"got {effect.shape[1]} and {target.shape[1]}"
                    )
                rows = effect.flatten(0, 1)
                grams[condition, depth] += rows.T @ rows
                covariances[condition, depth] += rows.T @ target.flatten(0, 1).double()
    if not grams:
        raise InputError("train_batches is empty")
    for gram in grams.values():
        # A front that ignores the action has a zero Gram matrix, and gets the zero map.
        gram.diagonal().add_(RELATIVE_PENALTY * float(gram.diagonal().mean()) or 1.0)
    return {key: torch.linalg.solve(gram, covariances[key]) for key, gram in grams.items()}


def _sum_squares(difference: "Tensor") -> np.ndarray:
    return to_numpy(difference.double().square().flatten(1).sum(dim=1))


def compute_interchange(
    front: WorldModel,
    back: WorldModel,
    train_batches: Iterable[PairedWindows],
    test_batches: Iterable[PairedWindows],
    *,
    depths: Sequence[int],
    episodes: "Array | None" = None,
    controls: Mapping[str, WorldModel] | None = None,
) -> dict[int, dict[str, Estimate]]:
    """Estimate R for `front` and for its controls.

    Args:
        front: The model whose action effect is transferred, in evaluation mode.
        back: The model that receives it, on the same device and with the same token count.
        train_batches: The windows on which each map is fitted. They are iterated once.
        test_batches: The N held-out windows. They are iterated once.
        depths: Numbers of blocks before the transfer.
        episodes: (N,) labels of the held-out windows. None treats them as independent.
        controls: Further front models on the same features, by name, such as an untrained one.

    Returns:
        For each depth, R by condition: "trained" (`front`), "negated_action" (`front` given -a, as a model
        of the reversed dynamics), "raw_action" (d = a), and each name in `controls`. R is NaN if the
        back model's prediction does not depend on its hidden state at that depth.

    Raises:
        InputError: A depth is out of range, a control has a reserved name, the token counts differ, or
            there are no windows.
    """
    import torch

    if reserved_names := {TRAINED, NEGATED_ACTION, RAW_ACTION} & set(controls or {}):
        raise InputError(f"controls cannot use the reserved name {min(reserved_names)!r}")
    fronts, depths = {TRAINED: front, **(controls or {})}, sorted(set(depths))
    block_count = min(model.block_count for model in (back, *fronts.values()))
    if not depths or not 1 <= depths[0] <= depths[-1] <= block_count:
        raise InputError(f"depths must be from 1 to {block_count}, got {depths}")

    errors: dict[int, dict[str, list[np.ndarray]]] = {depth: defaultdict(list) for depth in depths}
    totals: dict[int, list[np.ndarray]] = defaultdict(list)
    with torch.no_grad():
        maps = _fit_maps(fronts, back, train_batches, depths)
        for windows in test_batches:
            inputs = _ModelInputs(back, windows.back_visual, windows, depths[-1])
            back_effects, targets = inputs.compute_effects(), {}
            for depth in depths:
                targets[depth] = inputs.predict_with_effect(back_effects[depth - 1], depth)
                baseline = inputs.predict_with_effect(torch.zeros_like(back_effects[depth - 1]), depth)
                totals[depth].append(_sum_squares(baseline - targets[depth]))
            for condition, effects in _iterate_front_effects(fronts, windows, depths[-1]):
                for depth in depths:
                    mapped = (effects[depth - 1] @ maps[condition, depth]).float()
                    prediction = inputs.predict_with_effect(mapped, depth)
                    errors[depth][condition].append(_sum_squares(prediction - targets[depth]))
    if not totals:
        raise InputError("test_batches is empty")
    return {
        depth: {
            condition: estimate_explained_fraction(
                np.concatenate(batches), np.concatenate(totals[depth]), episodes
            )
            for condition, batches in errors[depth].items()
        }
        for depth in depths
    }
