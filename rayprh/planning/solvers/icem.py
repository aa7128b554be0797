"""The improved cross-entropy method (iCEM; Pinneri et al., 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rayprh.planning.solvers.sampling import SamplingSolver, SearchState


class IcemSolver(SamplingSolver):
    """CEM with colored noise and momentum on the mean, which returns the best elite."""

    def sample_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Sample unit-variance noise (N, S, a) with a power spectrum of frequency ** -noise_exponent."""
        step_count = shape[1]
        frequencies = torch.fft.fftfreq(step_count).abs().clamp(min=1 / step_count)
        power = frequencies**-self.spec.noise_exponent
        amplitudes = (power / power.mean()).sqrt()[: step_count // 2 + 1, None]
        spectrum = torch.fft.rfft(torch.randn(*shape, generator=generator), dim=1)
        return torch.fft.irfft(spectrum * amplitudes, n=step_count, dim=1)

    def update_distribution(self, state: SearchState) -> None:
        state.mean = state.elites.mean(dim=1, keepdim=True).lerp(state.mean, self.spec.momentum)
        state.std = state.elites.std(dim=1, keepdim=True).lerp(state.std, self.spec.momentum)

    def get_plans(self, state: SearchState) -> Tensor:
        return state.elites[:, 0]
