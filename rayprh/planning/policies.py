"""The policy protocol, and the policy that plans with a world model.

Shapes: E episodes, S = horizon x frameskip simulator steps, a action dimension, p proprio dimension,
P tokens, L latent dimension.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rayprh.config import PlannerSpec
from rayprh.envs import World
from rayprh.envs.validation import validate_array, validate_image
from rayprh.errors import InputError
from rayprh.kernels import cache_prepacked_weights
from rayprh.models import Encoder, WorldModel
from rayprh.planning.objective import LatentObjective
from rayprh.planning.solvers import SearchProblem, Solver, create_solver, solve_problem
from rayprh.plugins import Plugin


class PlanBatch(NamedTuple):
    """One plan per episode."""

    actions: np.ndarray  # (E, S, a), in the environment's units.
    rollout_counts: Sequence[int]


class Policy(Protocol):
    """Selects action sequences for a batch of episodes."""

    def encode_observations(self, world: World, states: Sequence[np.ndarray]) -> Sequence:
        """Return the policy's representation of each of `states`."""

    def plan(
        self,
        starts: Sequence,
        goals: Sequence,
        generators: Sequence[torch.Generator],
        warm_start: np.ndarray | None = None,
    ) -> PlanBatch:
        """Plan from `starts` to `goals`, both from `encode_observations`, with one generator per episode.

        `warm_start` (E, fewer than S, a) is the unexecuted remainder of the previous plans.
        """


def render_observations(world: World, states: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames (E, 224, 224, 3) and the proprio (E, p) of `states`."""
    frames, proprio = [], []
    for state in states:
        world.restore(state)
        frames.append(world.draw())
        proprio.append(world.proprio())
    return np.stack(frames), np.stack(proprio)


class PlanSpace(NamedTuple):
    """The shape of a plan, and the training statistics (a,) that normalize its actions."""

    mean: np.ndarray
    std: np.ndarray
    frameskip: int
    horizon: int

    @property
    def shape(self) -> tuple[int, int]:
        """(S, a)."""
        return self.horizon * self.frameskip, len(self.mean)

    def normalize_actions(self, actions: np.ndarray) -> Tensor:
        """Convert `actions` (..., a) from the environment's units to a normalized float32 tensor."""
        return torch.from_numpy((actions - self.mean) / self.std).float()

    def denormalize_actions(self, actions: Tensor) -> np.ndarray:
        """Convert normalized `actions` (..., a) to the environment's units."""
        return actions.cpu().numpy() * self.std + self.mean

    def create_initial_plans(self, episode_count: int, warm_start: np.ndarray | None) -> Tensor:
        """Return normalized plans (E, S, a): `warm_start`, if any, followed by the mean action."""
        plans = torch.zeros(episode_count, *self.shape)
        if warm_start is not None:
            plans[:, : warm_start.shape[1]] = self.normalize_actions(warm_start)
        return plans

    def create_solver(self, planner: PlannerSpec, plugin: Plugin | None = None) -> Solver:
        """Construct the solver of `planner`, with white noise if the frameskip is 1.

        At a frameskip of 1 an action is a complete motion, such as a push, and independent of the next.
        """
        if self.frameskip == 1 and not planner.is_plugin:
            planner = planner.model_copy(update={"correlation": 0.0, "noise_exponent": 0.0})
        return create_solver(planner, plugin)


@cache_prepacked_weights()
def optimize_plans(
    solver: Solver,
    objective: LatentObjective,
    starts: Tensor,
    goals: Tensor,
    initial_plans: Tensor,
    generators: Sequence[torch.Generator],
) -> tuple[Tensor, list[int]]:
    """Minimize `objective` between latents `starts` and `goals` (E, P, L), from `initial_plans` (E, S, a).

    Returns:
        The normalized plans (E, S, a), and the rollouts that each episode used.
    """
    action_dim = objective.model.architecture.action_dim

    def compute_costs(actions: Tensor, indices: list[int]) -> Tensor:
        selection = slice(None) if indices == list(range(len(starts))) else indices
        return objective(
            starts[selection], goals[selection], actions.reshape(*actions.shape[:2], -1, action_dim)
        )

    problem = SearchProblem(compute_costs, initial_plans.to(starts.device), generators)
    return solve_problem(solver, problem), problem.rollout_counts


class ModelPolicy:
    """Plans in a world model's latent space from pixels and proprio, without access to the simulator.

    Args:
        model: The predictor. It is put in evaluation mode.
        encoder: The encoder whose features the predictor was trained on.
        frameskip: Simulator steps per model step.
        planner: The solver and its settings; by default `fast`.
        alpha: The weight of the proprio term of the objective.
        horizon: Model steps per plan.
        precision: The precision of rollouts.
        solver_plugin: The resolved solver, if `planner.name` is FILE.py:CLASS.
        objective_plugin: A class that implements `Objective`.

    Raises:
        InputError: A plugin cannot be constructed.
    """

    def __init__(
        self,
        model: WorldModel,
        encoder: Encoder,
        frameskip: int,
        planner: PlannerSpec | None = None,
        alpha: float = 0.0,
        horizon: int = 5,
        precision: str = "auto",
        solver_plugin: Plugin | None = None,
        objective_plugin: Plugin | None = None,
    ) -> None:
        self.model, self.encoder = model.eval(), encoder
        action_dim, normalizer = model.architecture.action_dim // frameskip, model.normaliser
        mean, std = (
            values[:action_dim].cpu().numpy() for values in (normalizer.action_mean, normalizer.action_std)
        )
        self.plan_space = PlanSpace(mean, std, frameskip, horizon)
        self.solver = self.plan_space.create_solver(planner or PlannerSpec(name="fast"), solver_plugin)
        self._precision, self._objective_plugin = precision, objective_plugin
        self.objective = self._create_objective(alpha)

    @torch.no_grad()
    def encode_frames(self, pixels: np.ndarray, proprio: np.ndarray) -> Tensor:
        """Return the latents (E, P, L) of uint8 `pixels` (E, H, W, 3) and `proprio` (E, p)."""
        normalizer, device = self.model.normaliser, self.model.device
        visual = normalizer.visual(self.encoder(pixels).to(device))
        return self.model.latent(visual, normalizer.proprio(torch.as_tensor(proprio, device=device)))

    def encode_observations(self, world: World, states: Sequence[np.ndarray]) -> Sequence[Tensor]:
        """Render `states`, and return one latent (P, L) for each."""
        return self.encode_frames(*render_observations(world, states)).unbind()

    def plan(
        self,
        starts: Sequence[Tensor],
        goals: Sequence[Tensor],
        generators: Sequence[torch.Generator],
        warm_start: np.ndarray | None = None,
    ) -> PlanBatch:
        """Implement `Policy.plan` for latents (P, L)."""
        return self._plan_with_objective(self.objective, starts, goals, generators, warm_start)

    def act(
        self,
        observation: Mapping[str, np.ndarray],
        goal: Mapping[str, np.ndarray] | np.ndarray,
        seed: int = 0,
    ) -> np.ndarray:
        """Return one plan (S, a) from `observation` to `goal`, in the environment's units.

        Args:
            observation: `pixels`, uint8 (H, W, 3), and `proprio` (p,).
            goal: The same, or an image, or a mapping with only `pixels`. Without proprio, alpha is 0.
            seed: The seed of the solver's noise.

        Raises:
            InputError: A key is missing, or a value has the wrong type or shape or is not finite.
        """
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not -(2**63) <= seed < 2**64:
            raise InputError(f"seed must be a 64-bit integer, got {seed!r}")
        goal = goal if isinstance(goal, Mapping) else {"pixels": goal}
        start_pixels, start_proprio = self._validate_observation(observation, "observation")
        goal_pixels, goal_proprio = self._validate_observation(goal, "goal")
        if start_proprio is None:
            raise InputError('observation must have the key "proprio"; only a goal may be an image alone')
        objective = self.objective
        if goal_proprio is None:
            objective, goal_proprio = self._visual_objective, start_proprio
        starts = self.encode_frames(start_pixels[None], start_proprio[None]).unbind()
        goals = self.encode_frames(goal_pixels[None], goal_proprio[None]).unbind()
        generators = [torch.Generator().manual_seed(int(seed))]
        return self._plan_with_objective(objective, starts, goals, generators, None).actions[0]

    def _validate_observation(self, observation: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        if not isinstance(observation, Mapping) or "pixels" not in observation:
            raise InputError(f'{name} must be a mapping with the key "pixels", got {observation!r:.60}')
        pixels = np.ascontiguousarray(validate_image(observation["pixels"], f'{name}["pixels"]'))
        if observation.get("proprio") is None:
            return pixels, None
        shape = (self.model.architecture.proprio_dim,)
        return pixels, validate_array(observation["proprio"], shape, f'{name}["proprio"]')

    def _create_objective(self, alpha: float) -> LatentObjective:
        if (plugin := self._objective_plugin) is None:
            return LatentObjective(self.model, alpha, self._precision)
        objective_class = plugin.load()
        try:
            custom_objective = objective_class(self.model, alpha)
        except Exception as error:
            raise InputError(
                f"cannot construct the objective {plugin} as CLASS(model, alpha): "
                f"{type(error).__name__}: {error}"
            ) from error
        return LatentObjective(self.model, alpha, self._precision, custom_objective)

    @functools.cached_property
    def _visual_objective(self) -> LatentObjective:
        return self._create_objective(0.0) if self.objective.alpha else self.objective

    def _plan_with_objective(
        self,
        objective: LatentObjective,
        starts: Sequence[Tensor],
        goals: Sequence[Tensor],
        generators: Sequence[torch.Generator],
        warm_start: np.ndarray | None,
    ) -> PlanBatch:
        initial_plans = self.plan_space.create_initial_plans(len(starts), warm_start)
        plans, rollout_counts = optimize_plans(
            self.solver,
            objective,
            torch.stack(list(starts)),
            torch.stack(list(goals)),
            initial_plans,
            generators,
        )
        return PlanBatch(self.plan_space.denormalize_actions(plans), rollout_counts)
