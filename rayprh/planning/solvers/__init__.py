"""Trajectory optimizers, one module per solver. `rayprh.config.planner.SOLVERS` registers them."""

from rayprh.planning.solvers.base import SearchProblem, Solver, create_solver, solve_problem

__all__ = ["SearchProblem", "Solver", "create_solver", "solve_problem"]
