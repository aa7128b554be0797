"""Compare a dataset with a simulator, by replaying some transitions and rendering some frames.

Shapes: M sampled transitions, S state dimension, A action dimension.
"""

from typing import NamedTuple

import cv2
import numpy as np

from rayprh.data.episodes import Dataset
from rayprh.envs import World, wall
from rayprh.errors import InputError

_SHARD_COUNT, _TRANSITIONS_PER_SHARD = 8, 32
_TOLERANCE = 0.05  # As a fraction of the mean distance between consecutive states.
# Collisions differ even between DINO-WM's Wall generator and its evaluator, so a majority suffices.
_MIN_AGREEMENT = 0.5
_MAX_PIXEL_ERROR = 10
_MAZE_SUBSTEP_SECONDS = 0.01
_NO_SIMULATOR_MESSAGE = "The lines below name no simulator, so the sweep trains and aligns but does not plan."


class Simulator(NamedTuple):
    """An environment, and its name in a sweep."""

    name: str
    env: World


class SimulatorCheck(NamedTuple):
    """Messages for the user, the incompatibility reason or None, and whether a transition was replayed."""

    messages: list[str]
    incompatibility_reason: str | None = None
    is_replayed: bool = False


class _Transitions(NamedTuple):
    states: np.ndarray  # (M, S)
    actions: np.ndarray  # (M, A)
    next_states: np.ndarray  # (M, S)

    def compute_errors(self, env: World, action_factor: float = 1.0) -> np.ndarray:
        """Return the environment's distance (M,) between each simulated and recorded next state."""
        return np.array(
            [
                env.distance(env.simulate(state, [[action * action_factor]])[0], next_state)
                for state, action, next_state in zip(*self, strict=True)
            ]
        )

    def compute_mean_step(self, env: World) -> float:
        return float(
            np.mean([env.distance(*pair) for pair in zip(self.states, self.next_states, strict=True)])
        )

    def compute_agreement(self, env: World, errors: np.ndarray) -> float:
        return float(np.mean(errors <= _TOLERANCE * self.compute_mean_step(env) + 1e-9))


def _sample_transitions(dataset: Dataset, shards: list[str], action_offset: int = 0) -> _Transitions:
    """Return random transitions, each with the action that is `action_offset` (-1 to 1) rows later."""
    rng, samples = np.random.default_rng(0), []
    for shard in shards:
        steps = dataset.read_steps(shard)
        rows = np.flatnonzero(np.diff(steps["episode"]) == 0)
        rows = rng.permutation(np.intersect1d(rows, rows + 1) if action_offset < 0 else rows)[
            :_TRANSITIONS_PER_SHARD
        ]
        samples.append(
            (steps["state"][rows], steps["action"][rows + action_offset], steps["state"][rows + 1])
        )
    return _Transitions(*map(np.concatenate, zip(*samples, strict=True)))


def _compute_pixel_error(dataset: Dataset, shards: list[str], env: World) -> float:
    errors = []
    for shard in shards:
        env.restore(dataset.read_steps(shard)["state"][0])
        recorded = next(dataset.iterate_frames(shard, 1))[0]
        rendered = cv2.resize(env.draw(), recorded.shape[1::-1], interpolation=cv2.INTER_AREA)
        errors.append(cv2.absdiff(rendered, recorded).mean())
    return float(np.mean(errors))


def _check_dims(dataset: Dataset, env: World) -> str | None:
    steps = dataset.read_steps(dataset.shards[0])
    env.reset(seed=0)
    dims = {"action": env.action_size, "proprio": len(env.proprio()), "state": env.state_size}
    for column, expected in dims.items():
        if column in steps and (actual := steps[column].shape[1]) != expected:
            return f"the data's {column} has dimension {actual}, and the simulator's {expected}"
    return None


def _fit_wall_action_scale(sample: _Transitions, env: World, action_scale: float) -> tuple[str, float | None]:
    """Return a message and the fitted scale. DINO-WM moves by 1 x action in data, 2 x in evaluation."""
    scales = {multiplier: multiplier / wall.ACTION_SCALE for multiplier in (1, 2)}
    agreements = {
        multiplier: sample.compute_agreement(env, sample.compute_errors(env, scale / action_scale))
        for multiplier, scale in scales.items()
    }
    best = max(agreements, key=agreements.__getitem__)
    message = (
        f"A move of 1 x the source's action fits {agreements[1]:.0%} of them, "
        f"and 2 x fits {agreements[2]:.0%}."
    )
    return message, scales[best] if agreements[best] > _MIN_AGREEMENT else None


def _fit_action_offset(dataset: Dataset, shards: list[str], env: World, agreement: float) -> int | None:
    """Return the additional offset, 1 or -1, whose agreement exceeds `agreement` by more than 0.1."""
    for offset in (1, -1):
        sample = _sample_transitions(dataset, shards, offset)
        threshold = max(_MIN_AGREEMENT, agreement + 0.1)
        if len(sample.states) and sample.compute_agreement(env, sample.compute_errors(env)) > threshold:
            return offset
    return None


def _has_one_maze_substep(sample: _Transitions) -> bool:
    """Only after a single Euler substep is the displacement exactly its duration times the new velocity."""
    displacements = sample.next_states[:, :2] - sample.states[:, :2]
    is_exact = np.isclose(displacements, _MAZE_SUBSTEP_SECONDS * sample.next_states[:, 2:], atol=1e-5).all(
        axis=1
    )
    return bool(is_exact.mean() > _MIN_AGREEMENT)


def _replay_sample(
    dataset: Dataset, simulator: Simulator, action_scale: float, action_offset: int
) -> SimulatorCheck:
    name, env = simulator
    if reason := _check_dims(dataset, env):
        return SimulatorCheck([], reason)
    if not dataset.infos[dataset.shards[0]]["has_state"]:
        return SimulatorCheck([], "the data has no states, from which to replay it or to sample tasks")
    shards = dataset.shards[:: -(-len(dataset.shards) // _SHARD_COUNT)]
    if not len((sample := _sample_transitions(dataset, shards)).states):
        return SimulatorCheck([], "the episodes have one step each, so there is no transition to replay")

    errors, pixel_error = sample.compute_errors(env), _compute_pixel_error(dataset, shards, env)
    agreement, fitted_scale = sample.compute_agreement(env, errors), None
    messages = [
        f"Replayed {len(errors)} transitions in {name}: {agreement:.0%} agree. The median error is "
        f"{np.median(errors):.3g} and the largest {errors.max():.3g}, "
        f"for a mean step of {sample.compute_mean_step(env):.3g}."
    ]
    if name == "wall":
        message, fitted_scale = _fit_wall_action_scale(sample, env, action_scale)
        messages.append(message)
    messages.append(
        f"The simulator's frames differ from the data's by a mean of {pixel_error:.1f} gray levels."
    )

    # Checked first, because slowly changing actions agree with the wrong offset too.
    if agreement < 1 and (offset := _fit_action_offset(dataset, shards, env, agreement)):
        reason = (
            f"its transitions match the action of the {'next' if offset > 0 else 'previous'} row; "
            f"import again with --action-offset {action_offset + offset} --replace"
        )
    elif agreement > _MIN_AGREEMENT:
        if mismatch_count := round((1 - agreement) * len(errors)):
            messages.append(
                f"Note: {mismatch_count} transitions end in another state than in the data, as when "
                "collisions are handled differently. Plans that contain such steps will be less accurate."
            )
        reason = "its frames differ from the data's" if pixel_error > _MAX_PIXEL_ERROR else None
    elif fitted_scale:
        reason = (
            f"its step size is not the data's; import again with --action-scale {fitted_scale:g} --replace"
        )
    elif name == "pointmaze" and _has_one_maze_substep(sample):
        reason = "the data takes one substep of 0.01 s per step, and the simulator five"
    else:
        reason = "most transitions end in another state than in the data"
    return SimulatorCheck(messages, reason, is_replayed=True)


def check_simulator(
    dataset: Dataset,
    simulator: Simulator | None,
    action_scale: float,
    action_offset: int,
    known_reason: str | None,
) -> SimulatorCheck:
    """Return whether `simulator` reproduces `dataset`. If not, training and alignment remain valid.

    `action_scale` and `action_offset` are those of the import. `known_reason` is an incompatibility that
    the format reader has already detected.
    """
    if simulator is None:
        return SimulatorCheck(
            [f"Nothing was replayed: {known_reason or 'no --world was given'}.", _NO_SIMULATOR_MESSAGE]
        )
    try:
        messages, reason, is_replayed = _replay_sample(dataset, simulator, action_scale, action_offset)
    except InputError as error:
        messages, reason, is_replayed = [], f"it rejects the data: {error}", False
    if reason := known_reason or reason:
        messages += [
            f"WARNING: do not plan in {simulator.name} with this data: {reason}.",
            _NO_SIMULATOR_MESSAGE,
        ]
    return SimulatorCheck(messages, reason, is_replayed)
