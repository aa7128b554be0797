"""Complete planning evaluations against stable-worldmodel's CEM at 50 x 30, on the same weights.

The model is `laptop`'s for dinov2-s, without its MLP on action and proprio, which the baseline lacks. Both
use rayprh's encoder and simulator, and both stop an episode once it is solved. `ratio` includes that
shared work, and `search_ratio` excludes it. Set RAYPRH_STORAGE to reuse the trained models.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Row, require_valid, run_pending_jobs, time_call, time_interleaved
from benchmarks.stable_worldmodel_baseline import BaselinePlanner
from rayprh.config import PlannerSpec
from rayprh.envs import World, make_env
from rayprh.metrics.intervals import paired_difference
from rayprh.planning import EpisodeResult, ModelPolicy, PlanBatch, Policy, Task, run_episodes
from rayprh.planning.policies import render_observations
from rayprh.stages.context import StageContext
from rayprh.stages.plan import TaskSampler
from rayprh.study import Study

# The baseline takes seconds per plan on a CPU, and most PushT episodes use every plan.
TASK_COUNTS = {"wall": 50, "pointmaze": 50, "pusht": 20}
BATCH_SIZE, REPLANS = 10, 5
TASK_SEED = 2024
ENCODER = "dinov2-s"
BASELINE_PLANNER = PlannerSpec()
PLANNER_NAMES = ("fast", "screened")
OVERRIDES = (
    "name=benchmark",
    f"worlds=[{', '.join(TASK_COUNTS)}]",
    f"encoders={ENCODER}",
    "model.conditioning_mlp_dim=null",
    "seeds=[0]",
    "controls={second_seed: false, shuffled_actions: false}",
)

type Observation = tuple[Tensor, Tensor]  # Normalized features and proprio.


def _stack_observations(observations: Sequence[Observation]) -> Observation:
    visual, proprio = map(torch.stack, zip(*observations, strict=True))
    return visual, proprio


class StableWorldModelPolicy:
    """Implements `Policy` with stable-worldmodel's rollout and CEM, on the weights of `policy`."""

    def __init__(self, policy: ModelPolicy) -> None:
        self._policy, self._baseline, self._batch_size = (
            policy,
            BaselinePlanner(policy.model, policy.objective.alpha),
            1,
        )

    def encode_observations(self, world: World, states: Sequence[np.ndarray]) -> list[Observation]:
        (frames, proprio), normalizer = render_observations(world, states), self._policy.model.normaliser
        normalized_proprio = normalizer.proprio(torch.tensor(proprio, device=self._baseline.device))
        return list(zip(normalizer.visual(self._policy.encoder(frames)), normalized_proprio, strict=True))

    def plan(
        self,
        starts: Sequence,
        goals: Sequence,
        generators: Sequence[torch.Generator],
        warm_start: None = None,
    ) -> PlanBatch:
        seed, space = int(torch.randint(2**31, (), generator=generators[0])), self._policy.plan_space
        plans = self._baseline.plan(
            _stack_observations(starts),
            _stack_observations(goals),
            BASELINE_PLANNER,
            space.horizon,
            self._batch_size,
            seed,
        )
        actions = space.denormalize_actions(plans.view(len(plans), *space.shape))
        return PlanBatch(actions, [sum(BASELINE_PLANNER.populations)] * len(plans))

    def calibrate_batch_size(self, world: World, tasks: Sequence[Task]) -> None:
        """Verify that both implementations compute the same costs, and select the fastest batch size."""
        starts = _stack_observations(self.encode_observations(world, [task.start for task in tasks]))
        goals = _stack_observations(self.encode_observations(world, [task.goal for task in tasks]))
        model, horizon = self._policy.model, self._policy.plan_space.horizon
        actions = torch.randn(len(tasks), 5, horizon, model.architecture.action_dim, device=model.device)
        with torch.no_grad():
            expected = self._policy.objective(model.latent(*starts), model.latent(*goals), actions)
        actual, tolerance = self._baseline.costs(starts, goals, actions), 0.05 if expected.is_cuda else 1e-3
        require_valid(torch.allclose(actual, expected, rtol=tolerance), "stable-worldmodel's costs differ")
        planner = PlannerSpec(iterations=1)
        seconds = time_interleaved(
            {
                size: lambda size=size: self._baseline.plan(starts, goals, planner, horizon, size)
                for size in (1, 3, BATCH_SIZE)
            }
        )
        self._batch_size = min(seconds, key=seconds.get)


@dataclass
class TimedPolicy:
    """Wraps `policy`, and accumulates its episodes' results, total time and search time."""

    policy: Policy
    results: list[EpisodeResult] = field(default_factory=list)
    seconds: float = 0.0
    search_seconds: float = 0.0

    def encode_observations(self, world: World, states: Sequence[np.ndarray]) -> Sequence:
        return self.policy.encode_observations(world, states)

    def plan(self, *arguments: Sequence) -> PlanBatch:
        plans, seconds = time_call(self.policy.plan, *arguments)
        self.search_seconds += seconds
        return plans

    def run_tasks(self, world: World, tasks: Sequence[Task]) -> None:
        """Run `tasks` as one batch."""
        results, seconds = time_call(lambda: dict(run_episodes(world, self, tasks, REPLANS)))
        self.results += [results[index] for index in range(len(tasks))]
        self.seconds += seconds


def compare_planners(study: Study, env: str, task_count: int) -> Iterator[Row]:
    """Yield one row for each of `PLANNER_NAMES` in `env`. The policies alternate by batch of tasks."""
    world, env_data = make_env(env), next(data for data in study.datasets if data.env == env)
    dataset = StageContext(study.store).load_dataset(env_data.data)
    sampler = TaskSampler(world, dataset, TASK_SEED, env_data.config.goal_steps)
    tasks = [sampler.sample_task(index) for index in range(task_count)]
    policies = {}
    for name in PLANNER_NAMES:
        policy = study.agent(env, ENCODER)
        policy.solver = policy.plan_space.create_solver(PlannerSpec(name=name))
        policies[name] = TimedPolicy(policy)
    baseline_policy = StableWorldModelPolicy(policy)
    baseline_policy.calibrate_batch_size(world, tasks[:BATCH_SIZE])
    baseline = TimedPolicy(baseline_policy)
    for first_index in range(0, task_count, BATCH_SIZE):
        for timed_policy in (*policies.values(), baseline):
            timed_policy.run_tasks(world, tasks[first_index : first_index + BATCH_SIZE])

    baseline_solved = [result.solved for result in baseline.results]
    baseline_rollout_count = sum(result.rollout_count for result in baseline.results)
    for name, timed_policy in policies.items():
        solved = [result.solved for result in timed_policy.results]
        difference = paired_difference(solved, baseline_solved)
        yield {
            "case": f"{env}, {name}, {task_count} tasks, at most {REPLANS} plans each",
            "seconds": timed_policy.seconds,
            "peer_seconds": baseline.seconds,
            "ratio": baseline.seconds / timed_policy.seconds,
            "search_ratio": baseline.search_seconds / timed_policy.search_seconds,
            "rollout_ratio": baseline_rollout_count
            / sum(result.rollout_count for result in timed_policy.results),
            "success": float(np.mean(solved)),
            "peer_success": float(np.mean(baseline_solved)),
            "difference_low": difference.low,
            "difference_high": difference.high,
        }


def train_study(*overrides: str) -> Study:
    """Open the benchmark's study with `overrides`, and train the models that its store lacks."""
    study = Study.open("laptop", [*OVERRIDES, *overrides])
    run_pending_jobs(study, ("collect", "encode", "train"))
    return study


def run() -> Iterator[Row]:
    """Yield the comparisons of every environment."""
    study = train_study()
    for env, task_count in TASK_COUNTS.items():
        yield from compare_planners(study, env, task_count)
