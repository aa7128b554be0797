"""The MPC loop and the baseline policies."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from rayprh.config import PlannerSpec
from rayprh.config.builtin_envs import ENVS_WITH_PROPRIO_CONTROLLER
from rayprh.envs import ENV_NAMES, make_env, sample_unsolved_task
from rayprh.errors import InputError
from rayprh.planning import (
    NoOpPolicy,
    OraclePolicy,
    ProprioPolicy,
    RandomPolicy,
    Task,
    evaluation,
    run_episodes,
)
from rayprh.planning.policies import PlanSpace

PLAN_SPACE = PlanSpace(np.array([0.1, -0.1]), np.full(2, 0.75), frameskip=5, horizon=5)
WALL = make_env("wall")
TASKS = [Task(*sample_unsolved_task(WALL, np.random.default_rng(index), []), index) for index in range(20)]


def create_oracle(**settings):
    return OraclePolicy(WALL, PLAN_SPACE, PLAN_SPACE.create_solver(PlannerSpec(name="fast", **settings)))


def count_successes(policy, tasks=TASKS, replans=4, **options):
    return sum(result.solved for _, result in run_episodes(policy.world, policy, tasks, replans, **options))


@pytest.fixture(scope="module")
def oracle_run():
    """The results of an oracle with iterations=2, and the batch size of each of its searches."""
    policy = create_oracle(iterations=2)
    policy.plan = mock.Mock(wraps=policy.plan)
    results = dict(run_episodes(WALL, policy, TASKS, 3))
    return results, [len(call.args[0]) for call in policy.plan.call_args_list]


def test_oracle_outperforms_random_actions():
    assert count_successes(create_oracle()) >= 15
    assert count_successes(RandomPolicy(WALL, PLAN_SPACE)) <= 3


def test_no_op_does_not_move_and_uses_all_replans():
    for _, result in run_episodes(WALL, NoOpPolicy(WALL, PLAN_SPACE), TASKS[:3], 4):
        assert result.distances == [result.distances[0]] * 5


def test_solved_episodes_leave_the_batch(oracle_run):
    results, batch_sizes = oracle_run
    assert batch_sizes == [sum(len(result.plans) > i for result in results.values()) for i in range(3)]
    assert batch_sizes[-1] < batch_sizes[0]


def test_recorded_actions_reproduce_the_result(oracle_run):
    for index, result in oracle_run[0].items():
        state = WALL.simulate(TASKS[index].start, np.concatenate(result.plans)[None])[0]
        assert result.solved == (np.linalg.norm(state - TASKS[index].goal) < 4.5)
        assert min(result.distances[:-1]) >= 4.5


def test_rollout_count_sums_over_an_episodes_searches(oracle_run):
    assert all(result.rollout_count == (50 + 42) * len(result.plans) for result in oracle_run[0].values())


def test_batch_time_is_divided_among_active_episodes(monkeypatch):
    monkeypatch.setattr(evaluation, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    results = dict(run_episodes(WALL, NoOpPolicy(WALL, PLAN_SPACE), TASKS[:4], 2))
    assert [result.seconds for result in results.values()] == [0.5] * 4


@pytest.mark.parametrize("warm_start", [True, False])
def test_partial_execution_passes_unexecuted_steps_to_the_next_search(warm_start):
    policy, searches = create_oracle(iterations=2), []
    solve = policy.solver.solve

    def record_search(problem):
        searches.append((problem.initial_plans.numpy(), (plans := solve(problem)).numpy()))
        return plans

    policy.solver = SimpleNamespace(solve=record_search)
    results = dict(run_episodes(WALL, policy, TASKS[:2], 2, 5, warm_start))
    (_, first_plans), (initial_plans, _) = searches
    np.testing.assert_allclose(results[1].plans[0], first_plans[1, :5] * PLAN_SPACE.std + PLAN_SPACE.mean)
    np.testing.assert_allclose(initial_plans[:, :20], first_plans[:, 5:] * warm_start, atol=1e-6)
    assert not initial_plans[:, 20:].any()


def test_warm_start_lowers_the_distance_of_a_small_search():
    policy = create_oracle(candidates=10, iterations=2, elites=2)
    warm, cold = (
        np.mean(
            [result.distances[-1] for _, result in run_episodes(WALL, policy, TASKS[:8], 5, 5, warm_start)]
        )
        for warm_start in (True, False)
    )
    assert warm < cold


def test_zero_replans_raises_input_error():
    with pytest.raises(InputError, match="replans must be at least 1"):
        list(run_episodes(WALL, NoOpPolicy(WALL, PLAN_SPACE), TASKS, 0))


@pytest.mark.parametrize(
    ("name", "start", "goal", "is_solved"),
    [
        ("wall", [15, 30], [50, 30], True),
        ("wall", [15, 50], [50, 55], False),
        ("pointmaze", [0.8, 0.8, 3, -3], [0.8, 2.8, 0, 0], True),
        ("pointmaze", [0.8, 0.8, 0, 0], [2.8, 0.8, 0, 0], False),
        ("pusht", [50, 50, 300, 300, 0, 0, 0], [400, 60, 300, 300, 0, 0, 0], True),
        ("pusht", [50, 50, 300, 300, 0, 0, 0], [400, 60, 200, 300, 0, 0, 0], False),
        ("reacher", [3, 0, 0, 0], [-2.5, 1, 0, 0], True),
    ],
)
def test_proprio_controller_solves_only_tasks_without_obstacles_or_objects(name, start, goal, is_solved):
    task = Task(np.array(start, float), np.array(goal, float), 0)
    assert count_successes(ProprioPolicy(make_env(name), PLAN_SPACE), [task], replans=1) == is_solved


def test_controller_table_matches_the_environments():
    actual = [name for name in ENV_NAMES if make_env(name).get_proprio_controller()]
    assert actual == list(ENVS_WITH_PROPRIO_CONTROLLER)
