"""Solvers, on problems with known optima."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from rayprh.config import PlannerSpec
from rayprh.config.planner import SOLVERS
from rayprh.errors import InputError
from rayprh.planning import SearchProblem, cem, create_solver
from rayprh.planning.solvers import solve_problem
from rayprh.planning.solvers.surrogate import predict_costs

EXAMPLE_SOLVER = f"{Path(__file__).parents[2] / 'examples' / 'my_solver.py'}:PredictiveSampling"
SOLVER_NAMES = [*SOLVERS, pytest.param(EXAMPLE_SOLVER, id="example")]
TARGETS = torch.tensor([0.8, -0.6, 0.5]).view(3, 1, 1).expand(3, 3, 2)


def create_generators(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def create_quadratic_problem(targets, seeds, initial_plans=None):
    """Return a problem whose optimal plans are `targets`."""
    return SearchProblem(
        lambda actions, indices: (actions - targets[indices, None]).square().sum(dim=(2, 3)),
        torch.zeros_like(targets) if initial_plans is None else initial_plans,
        create_generators(*seeds),
    )


def run_solver(problem, **settings):
    return solve_problem(create_solver(PlannerSpec(**settings)), problem)


def test_cem_matches_reference_loop():
    spec, target = PlannerSpec(candidates=20, iterations=6, elites=4), torch.linspace(-1, 1, 6).view(3, 2)
    mean, std = np.zeros((3, 2)), np.ones((3, 2))
    for noise in torch.randn(6, 20, 3, 2, generator=create_generators(3)[0]).numpy():
        candidates = mean + std * noise
        candidates[0] = mean
        elites = candidates[np.argsort(((candidates - target.numpy()) ** 2).sum(axis=(1, 2)))[:4]]
        mean, std = elites.mean(axis=0), elites.std(axis=0, ddof=1)
    plans = cem(
        lambda actions: (actions - target).square().sum(dim=(2, 3)), (3, 2), spec, create_generators(3)
    )
    np.testing.assert_allclose(plans[0], mean, atol=1e-5)


@pytest.mark.parametrize("name", SOLVER_NAMES)
def test_solver_finds_quadratic_minimum(name):
    plans = run_solver(create_quadratic_problem(TARGETS, [0, 1, 2]), name=name)
    assert (plans - TARGETS).square().mean() < 0.03


@pytest.mark.parametrize("name", SOLVER_NAMES)
def test_solver_approaches_least_squares_optimum_of_double_integrator(name):
    # The residuals are the final position's error, the final velocity and the control effort.
    matrix = torch.cat([torch.arange(6.0, 0, -1)[None] / 4, torch.ones(1, 6) / 2, 0.3 * torch.eye(6)])
    target = torch.tensor([2.0, *[0] * 7])

    def compute_costs(actions, indices=None):
        return (actions[..., 0] @ matrix.T - target).square().sum(dim=-1)

    optimum = compute_costs(torch.linalg.lstsq(matrix, target[:, None]).solution)
    problem = SearchProblem(compute_costs, torch.zeros(8, 6, 1), create_generators(*range(8)))
    regret = compute_costs(run_solver(problem, name=name)).mean() - optimum
    assert 0 <= regret < 0.03 * (compute_costs(problem.initial_plans[0]) - optimum)


@pytest.mark.parametrize(
    "settings",
    [*({"name": name} for name in SOLVERS), {"tolerance": 0.002}, {"name": "fast", "screening": 4}],
)
def test_plan_is_independent_of_other_episodes(settings):
    targets = TARGETS.repeat(2, 1, 1)
    batched = run_solver(create_quadratic_problem(targets, range(6)), **settings)
    for index in range(6):
        single = run_solver(create_quadratic_problem(targets[index, None], [index]), **settings)
        torch.testing.assert_close(single[0], batched[index])


@pytest.mark.parametrize("name", SOLVERS)
def test_rollout_count_equals_sum_of_populations(name):
    run_solver(problem := create_quadratic_problem(TARGETS, [0, 1, 2]), name=name)
    assert problem.rollout_counts == [sum(PlannerSpec(name=name).populations)] * 3


@pytest.mark.parametrize("name", SOLVER_NAMES)
def test_solver_starts_from_initial_plans(name):
    targets = torch.tensor([2.5, -2.5]).repeat(1, 10, 1)
    warm, cold = (
        run_solver(create_quadratic_problem(targets, [0], initial_plans), name=name, iterations=1)
        for initial_plans in (targets, None)
    )
    assert (warm - targets).square().mean() < 0.3 < 2 < (cold - targets).square().mean()


@pytest.mark.parametrize("name", SOLVERS)
def test_solver_avoids_nan_costs(name):
    def compute_costs(actions, indices):
        return torch.where(actions[..., 0, 0] > 0, torch.nan, -actions[..., 0, 0])

    problem = SearchProblem(compute_costs, torch.zeros(1, 1, 1), create_generators(0))
    assert -0.1 < run_solver(problem, name=name).item() <= 0


def test_fast_samples_noise_with_requested_correlation():
    noise = create_solver(PlannerSpec(name="fast")).sample_noise((4000, 2, 1), *create_generators(0))
    np.testing.assert_allclose(np.cov(noise[..., 0].T), [[1, 0.5], [0.5, 1]], atol=0.07)


@pytest.mark.parametrize("exponent", [0, 1, 2])
def test_icem_noise_has_unit_variance_and_power_law_spectrum(exponent):
    solver = create_solver(PlannerSpec(name="icem", noise_exponent=exponent))
    noise = solver.sample_noise((4000, 25, 1), *create_generators(0))[..., 0].numpy()
    power = (np.abs(np.fft.rfft(noise)) ** 2).mean(axis=0)[1:]
    np.testing.assert_allclose(noise.var(axis=0), 1, atol=0.1)
    assert np.polyfit(np.log(np.arange(1, 13)), np.log(power), 1)[0] == pytest.approx(-exponent, abs=0.05)


def test_tolerance_stops_each_episode_early_near_the_minimum():
    targets = TARGETS.repeat(3, 1, 1)
    plans = run_solver(problem := create_quadratic_problem(targets, range(9)), tolerance=0.002)
    assert (plans - targets).square().mean() < 0.03
    assert max(problem.rollout_counts) < 1500 / 2
    assert len(set(problem.rollout_counts)) > 1


def test_cem_function_supports_tolerance_with_a_full_batch_cost():
    spec, targets = PlannerSpec(tolerance=0.002), TARGETS.repeat(3, 1, 1)
    expected = create_quadratic_problem(targets, range(9))
    plans = cem(
        lambda a: (a - targets[:, None]).square().sum(dim=(2, 3)), (3, 2), spec, create_generators(*range(9))
    )
    assert torch.equal(plans, create_solver(spec).solve(expected))


def test_screening_lowers_cost_at_equal_rollouts():
    def compute_costs(actions, indices=None):
        return (actions.sum(dim=-2) - torch.tensor([30.0, -20])).square().sum(dim=-1)

    costs, rollout_counts = {}, {}
    for screening in (1, 8):
        problem = SearchProblem(compute_costs, torch.zeros(20, 25, 2), create_generators(*range(20)))
        plans = run_solver(problem, name="fast", candidates=20, iterations=3, screening=screening)
        costs[screening], rollout_counts[screening] = compute_costs(plans).mean(), problem.rollout_counts
    assert rollout_counts[8] == rollout_counts[1]
    assert costs[8] < costs[1] / 2


def test_surrogate_is_finite_for_duplicate_candidates_and_infinite_costs():
    actions = torch.ones(1, 10, 3, 2)
    assert predict_costs(actions, torch.full((1, 10), torch.inf), actions).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "mpi"}, "did you mean 'mppi'"),
        ({"name": "cem", "temperature": 2}, "temperature has no effect on the planner cem"),
        ({"name": "gradient", "screening": 2}, "screening has no effect"),
        ({"name": "fast", "arguments": {"std": 1}}, "arguments has no effect"),
        ({"candidates": 4}, "cannot exceed candidates"),
    ],
)
def test_invalid_planner_setting_is_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        PlannerSpec(**settings)


@pytest.mark.parametrize("name", SOLVERS)
def test_planner_spec_round_trips_through_serialization(name):
    spec = PlannerSpec(name=name.upper())
    assert PlannerSpec.model_validate(spec.model_dump()) == spec


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def search(self, problem): pass", "must define the method solve"),
        ("def __init__(self): pass", "cannot construct the solver"),
        ("def solve(self, problem): return problem.initial_plans[0]", r"shape \(3, 3, 2\), got \(3, 2\)"),
        ("def solve(self, problem): return problem.initial_plans / 0", "NaN"),
        ("def solve(self, problem): problem.compute_costs(problem.initial_plans)", r"shape \(3, N, 3, 2\)"),
    ],
)
def test_invalid_solver_plugin_raises_input_error(tmp_path, method, message):
    (tmp_path / "solver.py").write_text(f"class Solver:\n    def __init__(self, spec): pass\n    {method}\n")
    with pytest.raises(InputError, match=message):
        run_solver(create_quadratic_problem(TARGETS, [0, 1, 2]), name=f"{tmp_path / 'solver.py'}:Solver")
