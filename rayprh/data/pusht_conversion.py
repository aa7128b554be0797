"""Convert PushT episodes as Diffusion Policy and LeRobot record them to the simulator's conventions.

Those sources have absolute targets as actions, no velocities, and 96-pixel frames. LeRobot's has the block
as keypoints, or only in its frames. The result has relative actions and full states, and no frames, so that
the importer renders them.

Shapes: L steps. A pose is the block's (x, y, angle).
"""

import dataclasses
import math
from collections.abc import Iterator

import cv2
import numpy as np

from rayprh.data.formats.base import RawEpisode, SourceDataset
from rayprh.data.pixels import FrameConverter
from rayprh.envs import World
from rayprh.envs.pusht_physics import ACTION_SCALE, AGENT, ARENA_SIZE, POSE, VELOCITY
from rayprh.errors import InputError

_POSITION_STATE_DIM, _STATE_DIM, _KEYPOINT_STATE_DIM = 5, 7, 16
_BAR_CENTER_Y, _CENTROID_Y = 15, 40.7  # In the block's frame, whose y axis points along the stem.
_BLOCK_COLOR, _COLOR_TOLERANCE = (137, 156, 176), 32
_FIT_SIZE, _FIT_ITERATIONS = 96, 4
_FINITE_DIFFERENCE_STEPS = np.array([1.5, 1.5, 0.03])
_MAX_FIT_ERROR = 8  # Mean absolute pixel difference.


def convert_actions(env: World, positions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return relative actions (L, 2) and states (L, 7), for an agent that starts at rest.

    Args:
        env: The PushT simulator, whose controller gives the velocities.
        positions: The agent's position and the block's pose (L, 5).
        targets: The absolute actions (L, 2), in pixels.
    """
    actions = (targets - positions[:, AGENT]) / ACTION_SCALE
    states = np.hstack([positions, np.zeros((len(positions), 2))])
    for step in range(len(states) - 1):
        states[step + 1, VELOCITY] = env.transition(states[step], actions[step])[0][VELOCITY]
    return actions, states


def _convert_keypoints(keypoints: np.ndarray) -> np.ndarray:
    """Return poses (L, 3) from the four corners of the bar followed by those of the stem (L, 16)."""
    bar_centers, stem_centers = keypoints.reshape(-1, 2, 4, 2).mean(axis=2).transpose(1, 0, 2)
    angles = np.arctan2(bar_centers[:, 0] - stem_centers[:, 0], stem_centers[:, 1] - bar_centers[:, 1])
    origins = bar_centers - _BAR_CENTER_Y * np.stack([-np.sin(angles), np.cos(angles)], axis=1)
    return np.column_stack([origins, angles % math.tau])


def _smooth_frame(frame: np.ndarray) -> np.ndarray:
    resized = cv2.resize(frame, (_FIT_SIZE, _FIT_SIZE), interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(resized.astype(np.float32), (0, 0), 1).ravel()


def estimate_pose(env: World, frame: np.ndarray, agent_position: np.ndarray) -> np.ndarray | None:
    """Return the pose (3,) whose rendering best matches `frame`, or None if the frame does not show PushT.

    The block's color gives the initial position, a grid search the angle, and Gauss-Newton refines both.
    """
    rows, columns = np.nonzero(np.abs(frame.astype(int) - _BLOCK_COLOR).max(axis=2) < _COLOR_TOLERANCE)
    if not len(rows):
        return None
    centroid = (np.array([columns.mean(), rows.mean()]) + 0.5) * ARENA_SIZE / frame.shape[1::-1]
    target = _smooth_frame(frame)

    def compute_residual(pose: np.ndarray) -> np.ndarray:
        env.restore(np.concatenate([agent_position, pose, [0, 0]]))
        return _smooth_frame(env.draw()) - target

    angles = np.linspace(0, math.tau, 18, endpoint=False)
    candidates = np.column_stack(
        [centroid + _CENTROID_Y * np.stack([np.sin(angles), -np.cos(angles)], 1), angles]
    )
    pose = min(candidates, key=lambda candidate: float(np.square(compute_residual(candidate)).sum()))
    for _ in range(_FIT_ITERATIONS):
        differences = [
            compute_residual(pose + d) - compute_residual(pose - d) for d in np.diag(_FINITE_DIFFERENCE_STEPS)
        ]
        pose = (
            pose
            - 2
            * _FINITE_DIFFERENCE_STEPS
            * np.linalg.lstsq(np.stack(differences, 1), compute_residual(pose))[0]
        )
    return (
        np.append(pose[:2], pose[2] % math.tau)
        if np.abs(compute_residual(pose)).mean() < _MAX_FIT_ERROR
        else None
    )


def _get_agent_positions(episode: RawEpisode) -> np.ndarray | None:
    """Return the agent's positions (L, 2) if the episode has absolute actions, and otherwise None."""
    if episode.states is not None and episode.states.shape[1] in (_POSITION_STATE_DIM, _STATE_DIM):
        positions = episode.states[:, AGENT]
    elif episode.proprio is not None and episode.proprio.shape[1] in (2, 4):
        positions = episode.proprio[:, AGENT]
    else:
        return None
    if episode.actions.shape[1] != 2:
        return None
    # An absolute target is nearer to the agent than to the origin.
    return (
        positions if np.abs(episode.actions - positions).mean() < np.abs(episode.actions).mean() / 2 else None
    )


class _EpisodeConverter:
    def __init__(self, source: SourceDataset, env: World, pixel_max: int | None) -> None:
        self._source, self._env, self._frames = source, env, FrameConverter(source, pixel_max)
        self._initial_poses: dict[int, np.ndarray] = {}  # Each pass over the source reuses them.
        self.notes: list[str] = []

    def _simulate_episode(
        self, index: int, episode: RawEpisode, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions and states of tracking the targets, from the pose in the first frame."""
        if index not in self._initial_poses:
            frame = next(self._frames.iterate_frames(episode.frames)) if episode.frames else None
            if frame is None or (pose := estimate_pose(self._env, frame, positions[0])) is None:
                raise InputError(
                    f"{episode.origin} has no block pose, and its first frame does not show PushT's block; "
                    "select the poses with --key states=ARRAY, or import without --world"
                )
            self._initial_poses[index] = pose
        actions, states = [], [np.concatenate([positions[0], self._initial_poses[index], [0, 0]])]
        for target in episode.actions:
            actions.append((target - states[-1][AGENT]) / ACTION_SCALE)
            states.append(self._env.transition(states[-1], actions[-1])[0])
        if (error := np.abs(np.array(states)[:-1, AGENT] - positions).mean()) > 1:
            raise InputError(
                f"{episode.origin}: the simulated agent is {error:.3g} pixels from the recorded one; "
                "check --action-offset, or import without --world"
            )
        return np.array(actions), np.array(states[:-1])

    def iterate_episodes(self) -> Iterator[RawEpisode]:
        for index, episode in enumerate(self._source.iterate_episodes()):
            if (positions := _get_agent_positions(episode)) is None:
                raise InputError(
                    f"{episode.origin} does not have absolute actions, but the first episode does"
                )
            note = (
                "Converted absolute actions to relative ones, recovered velocities and rendered the frames."
            )
            recorded = np.empty((0, 0)) if episode.states is None else episode.states
            if recorded.shape[1] == _STATE_DIM:
                actions, states = (episode.actions - positions) / ACTION_SCALE, recorded
            elif recorded.shape[1] in (_POSITION_STATE_DIM, _KEYPOINT_STATE_DIM):
                poses = (
                    _convert_keypoints(recorded)
                    if recorded.shape[1] == _KEYPOINT_STATE_DIM
                    else recorded[:, POSE]
                )
                actions, states = convert_actions(self._env, np.hstack([positions, poses]), episode.actions)
            else:
                actions, states = self._simulate_episode(index, episode, positions)
                note += (
                    " The source has no block poses: each episode was simulated from the pose in its first "
                    "frame, so the block's path approximates the recorded one."
                )
            self.notes[:] = [*self._source.notes, note]
            yield episode._replace(frames=None, actions=actions, proprio=None, states=states)


def convert_pusht(
    source: SourceDataset, env: World, action_scale: float, pixel_max: int | None
) -> SourceDataset:
    """Return `source` in the conventions of `env`, the PushT simulator, if its actions are absolute.

    `action_scale` and `pixel_max` are the options of `rayprh import`.

    Raises:
        InputError: The actions are absolute and `action_scale` is not 1.
    """
    first_episode = next(source.iterate_episodes(), None)
    if first_episode is None or _get_agent_positions(first_episode) is None:
        return source
    if action_scale != 1:
        raise InputError(
            f"--action-scale does not apply to {source.name}, whose actions are absolute targets"
        )
    converter = _EpisodeConverter(source, env, pixel_max)
    return dataclasses.replace(source, iterate_episodes=converter.iterate_episodes, notes=converter.notes)
