"""Planning episodes as matrices of tasks by seeds, and the scores and anchors derived from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from rayprh import tables
from rayprh.analysis.run_data import CellData
from rayprh.analysis.statistics import Effect, Statistic, estimate_task_contrast, estimate_task_mean

PROPRIO_BASELINE = "proprio"  # Only some environments have this controller.


class PolicyId(NamedTuple):
    """One evaluated policy. `role` is "model", "alpha0", "stitch" or "baseline"; `seed` None means all."""

    env: str
    model: str
    role: str = "model"
    seed: int | None = None


def _pivot_by_task_and_seed(rows: pd.DataFrame, values: np.ndarray) -> pd.DataFrame:
    """Return the non-NaN `values`, one per row, as (tasks, seeds). `DataFrame.pivot` is much slower."""
    is_known = ~np.isnan(values)
    tasks, task_indices = np.unique(rows["task"].to_numpy()[is_known], return_inverse=True)
    seeds, seed_indices = np.unique(rows["seed"].to_numpy()[is_known], return_inverse=True)
    matrix = np.full((len(tasks), len(seeds)), np.nan)
    matrix[task_indices, seed_indices] = values[is_known]
    return pd.DataFrame(matrix, tasks, seeds)


class PlanningResults:
    """The episodes of one cell, by policy."""

    def __init__(self, data: CellData) -> None:
        self.data = data
        episodes = data.get_table(tables.EPISODES)
        success = episodes["solved"].astype(float)
        plan_counts = np.array([len(distances) - 1 for distances in episodes["distances"]], int)
        episodes = episodes.assign(
            seed=episodes["seed"].fillna(data.first_seed),  # A baseline has no seed.
            success=success,
            plan_count=plan_counts,
            first_plan_success=success * (plan_counts <= 1),
            block_success=episodes["block_solved"]
            .astype(float)
            .where(episodes["block_solved_at_start"].astype(float) != 1),
            start_distance=[distances[0] for distances in episodes["distances"]],
            distance=[distances[-1] for distances in episodes["distances"]],
        )
        self._empty_episodes = episodes.iloc[:0]
        self._episodes = dict(iter(episodes.groupby(["env", "model", "role"])))
        self._envs_scored_by_distance = set(episodes.loc[episodes["success"].isna(), "env"])
        self._ranked_anchors: dict[str, list[str]] = {}
        self._matrices: dict[tuple[PolicyId, str], pd.DataFrame] = {}

    def has_success(self, env: str) -> bool:
        """Return whether `env` has a success criterion. Otherwise it is scored by distance to the goal."""
        return env not in self._envs_scored_by_distance

    def get_score_name(self, env: str) -> str:
        """Return "success" or "distance"."""
        return "success" if self.has_success(env) else "distance"

    def list_policies(self, env: str) -> list[PolicyId]:
        """Return the models, then the baselines, that the sweep evaluates in `env`."""
        sweep = self.data.sweep
        baselines = [
            PolicyId(env, name, "baseline")
            for name in dict.fromkeys(sweep.plan.baselines)
            if name != PROPRIO_BASELINE
            or (env, name, "baseline") in self._episodes
            or self.data.find_incomplete_jobs(tables.EPISODES, env=env, model=name)
        ]
        return [*(PolicyId(env, name) for name in sweep.get_model_names(env)), *baselines]

    def get_episodes(self, policy: PolicyId) -> pd.DataFrame:
        """Return one row per finished task and seed of `policy`."""
        rows = self._episodes.get(policy[:3], self._empty_episodes)
        return rows if policy.seed is None else rows[rows["seed"] == policy.seed]

    def get_planner(self, policy: PolicyId) -> str:
        """Return the description of the planner that `policy` used, or "" without episodes."""
        return ", ".join(self.get_episodes(policy)["planner"].unique())

    def list_seeds(self, policy: PolicyId) -> list[int]:
        """Return the seeds with which `policy` is evaluated, finished or not."""
        data = self.data
        if policy.seed is not None:
            return [policy.seed]
        if policy.role == "model" and policy.model in data.sweep.trained_model_names:
            return list(data.sweep.get_seeds(policy.env))
        jobs = data.find_incomplete_jobs(
            tables.EPISODES, env=policy.env, model=policy.model, role=policy.role
        )
        seeds = {data.first_seed, *self.get_episodes(policy)["seed"], *(job.tags["seed"] for job in jobs)}
        return [seed for seed in data.sweep.get_seeds(policy.env) if seed in seeds]

    def describe_status(self, policy: PolicyId) -> str:
        """Return "" if `policy` has every episode that the sweep requires, or else what is missing."""
        expected_count = len(self.list_seeds(policy)) * self.data.sweep.get_plan_config(policy.env).tasks
        tags = {name: value for name, value in policy._asdict().items() if value is not None}
        return self.data.describe_status(
            tables.EPISODES, len(self.get_episodes(policy)), expected_count, **tags
        )

    def get_matrix(self, policy: PolicyId, column: str) -> pd.DataFrame:
        """Return `column` of the episodes of `policy` as (tasks, seeds), without tasks where it is null."""
        if (policy, column) not in self._matrices:
            rows = self.get_episodes(policy)
            self._matrices[policy, column] = _pivot_by_task_and_seed(rows, rows[column].to_numpy(float))
        return self._matrices[policy, column]

    def estimate_success(self, policy: PolicyId, column: str = "success") -> Effect:
        """Return the rate of `column`: "success", "first_plan_success" or "block_success"."""
        return estimate_task_mean(self.get_matrix(policy, column), is_rate=True)

    def estimate_distance(self, policy: PolicyId) -> Effect:
        """Return the mean distance to the goal at the end of an episode."""
        return estimate_task_mean(self.get_matrix(policy, "distance"), is_rate=False)

    def estimate_score(self, policy: PolicyId) -> Effect:
        """Return the success rate, or the distance in an environment without a success criterion."""
        return (
            self.estimate_success(policy) if self.has_success(policy.env) else self.estimate_distance(policy)
        )

    def estimate_contrast(
        self, weights: Mapping[PolicyId, float], score_name: str | None = None
    ) -> Statistic:
        """Return a weighted sum of scores in one environment, signed so that higher is better.

        Args:
            weights: By policy; they sum to 0.
            score_name: "success", or "distance" for the reduction in distance as a fraction of the mean
                start distance. By default the environment's score.
        """
        first_policy = next(iter(weights))
        column = score_name or self.get_score_name(first_policy.env)
        scale = (
            1.0
            if column == "success"
            else -1 / (self.get_episodes(first_policy)["start_distance"].mean() or 1)
        )
        terms = {
            policy: (scale * weight, self.get_matrix(policy, column)) for policy, weight in weights.items()
        }
        statistic = estimate_task_contrast(list(terms.values()), is_rate=column == "success")
        seed_counts = [matrix.shape[1] for policy, (_, matrix) in terms.items() if policy.role != "baseline"]
        return replace(statistic, seed_count=min(seed_counts, default=0))

    def estimate_advantage(
        self, policy: PolicyId, other: PolicyId, score_name: str | None = None
    ) -> Statistic:
        """Return the paired score difference of `policy` and `other`, as in `estimate_contrast`."""
        return self.estimate_contrast({policy: 1, other: -1}, score_name)

    def estimate_score_by_plan(self, policy: PolicyId) -> list[Effect]:
        """Return the score at the start and after each plan. A terminated episode repeats its last value."""
        rows, is_rate = self.get_episodes(policy), self.has_success(policy.env)
        if rows.empty:
            return []
        plan_indices = np.arange(self.data.sweep.get_plan_config(policy.env).replans + 1)
        if is_rate:
            values = (plan_indices >= rows["plan_count"].to_numpy()[:, None]) * rows["success"].to_numpy()[
                :, None
            ]
        else:
            values = np.array([row[np.minimum(plan_indices, len(row) - 1)] for row in rows["distances"]])
        return [estimate_task_mean(_pivot_by_task_and_seed(rows, column), is_rate) for column in values.T]

    def compute_cost_per_plan(self, policy: PolicyId) -> dict[str, float]:
        """Return the mean `rollouts` and `seconds` of one plan; NaN where they were not recorded."""
        rows, timings = self.get_episodes(policy), self.data.get_table(tables.TIMINGS)
        keys = list(tables.TIMINGS.key_columns)
        timings = timings[timings["model"] == policy.model]
        rows = (
            rows.merge(timings[[*keys, "seconds"]], "left", keys)
            if len(timings)
            else rows.assign(seconds=np.nan)
        )
        rollouts = rows["rollouts"].fillna(rows["rollouts_per_plan"] * rows["plan_count"])
        plan_count = rows["plan_count"].sum() or np.nan
        return {
            "rollouts": rollouts.sum() / plan_count,
            "seconds": rows["seconds"].sum(skipna=False) / plan_count,
        }

    def _rank_anchors(self, env: str) -> list[str]:
        """Return the anchor candidates of `env`, best planner first. Ties preserve the sweep's order."""

        def compute_sort_key(name: str) -> float:
            score = self.estimate_score(PolicyId(env, name))
            return (-score.value if self.has_success(env) else score.value) if score.is_known else np.inf

        if env not in self._ranked_anchors:
            candidates = self.data.anchors.get(env) or self.data.sweep.get_model_names(env)[:1]
            self._ranked_anchors[env] = sorted(candidates, key=compute_sort_key)
        return self._ranked_anchors[env]

    def get_anchor(self, env: str) -> str:
        """Return the reference model of `env`, with which the other models are compared."""
        return self._rank_anchors(env)[0]

    def list_anchors(self, env: str) -> list[str]:
        """Return the anchor of `env`, then the other models that every model was compared with."""
        sweep = self.data.sweep
        others = [name for name in sweep.align.other_anchors if name in sweep.get_model_names(env)]
        return list(dict.fromkeys([*self._rank_anchors(env), *others]))
