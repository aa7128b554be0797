"""Solvers, objectives, policies and the model-predictive control loop."""

from rayprh.planning.baselines import NoOpPolicy, OraclePolicy, ProprioPolicy, RandomPolicy
from rayprh.planning.evaluation import EpisodeResult, Task, run_episodes
from rayprh.planning.objective import LatentObjective, Objective
from rayprh.planning.policies import ModelPolicy, PlanBatch, Policy, optimize_plans
from rayprh.planning.solvers import SearchProblem, Solver, create_solver
from rayprh.planning.solvers.cem import cem

__all__ = [
    "EpisodeResult",
    "LatentObjective",
    "ModelPolicy",
    "NoOpPolicy",
    "Objective",
    "OraclePolicy",
    "PlanBatch",
    "Policy",
    "ProprioPolicy",
    "RandomPolicy",
    "SearchProblem",
    "Solver",
    "Task",
    "cem",
    "create_solver",
    "optimize_plans",
    "run_episodes",
]
