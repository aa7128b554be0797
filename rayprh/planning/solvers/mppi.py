"""Model predictive path integral control (MPPI), with elite truncation and an adaptive variance."""

import torch

from rayprh.planning.solvers.sampling import SamplingSolver, SearchState


class MppiSolver(SamplingSolver):
    """Weights each elite by exp(-cost / temperature), and returns the final weighted mean.

    The elites' costs are first rescaled to [0, 1], so `temperature` does not depend on the encoder's scale.
    """

    def update_distribution(self, state: SearchState) -> None:
        is_finite = state.elite_costs.isfinite()
        excess_costs = torch.where(is_finite, state.elite_costs - state.elite_costs[:, :1], 0)
        cost_range = excess_costs.amax(dim=1, keepdim=True).clamp(min=torch.finfo(excess_costs.dtype).tiny)
        logits = torch.where(is_finite, -excess_costs / cost_range / self.spec.temperature, -1e30)
        weights = logits.softmax(dim=1)[..., None, None]
        mean = (weights * state.elites).sum(dim=1, keepdim=True)
        # The variance is about the previous mean, so it does not collapse before the mean converges.
        variance = (weights * (state.elites - state.mean).square()).sum(dim=1, keepdim=True)
        state.mean, state.std = mean, variance.sqrt().lerp(state.std, self.spec.momentum)
