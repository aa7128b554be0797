"""Detect, without a simulator, that each row contains the action that preceded its observation."""

import numpy as np

from rayprh.data.formats.base import RawEpisode

_MAX_SAMPLES, _MAX_DIM = 2048, 32
_MIN_SAMPLES_PER_COEFFICIENT = 4
_RESIDUAL_RATIO = 0.5


class ActionOffsetDetector:
    """Regresses the change of state on the action of the same row, and on the action of the next row."""

    def __init__(self) -> None:
        self._samples: list[tuple[np.ndarray, ...]] = []
        self._sample_count = 0

    def add_episode(self, episode: RawEpisode) -> None:
        """Sample transitions from the episode's proprio, or else from its states."""
        states = episode.states if episode.proprio is None else episode.proprio
        if states is not None and self._sample_count < _MAX_SAMPLES:
            states, actions = (rows[:_MAX_SAMPLES, :_MAX_DIM].copy() for rows in (states, episode.actions))
            self._samples.append((states[:-1], np.diff(states, axis=0), actions[:-1], actions[1:]))
            self._sample_count += len(states)

    def has_previous_actions(self) -> bool:
        """Return whether the next row's action leaves less than half of the residual variance."""
        if not self._samples:
            return False
        states, changes, current_actions, next_actions = map(np.concatenate, zip(*self._samples, strict=True))
        if len(states) < _MIN_SAMPLES_PER_COEFFICIENT * (states.shape[1] + current_actions.shape[1] + 1):
            return False
        changes = changes / np.maximum(changes.std(axis=0), 1e-6)

        def compute_residual(actions: np.ndarray) -> float:
            inputs = np.hstack([states, actions, np.ones((len(states), 1))])
            return float(np.mean((changes - inputs @ np.linalg.lstsq(inputs, changes)[0]) ** 2))

        return compute_residual(next_actions) + 1e-6 < _RESIDUAL_RATIO * compute_residual(current_actions)
