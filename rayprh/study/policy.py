"""The settings that construct a policy from a trained model."""

from typing import TYPE_CHECKING

from rayprh.config import EncoderSpec, PlannerSpec, Sweep
from rayprh.config.base import Precision, Spec
from rayprh.plugins import Plugin
from rayprh.study.graph import Graph
from rayprh.study.models import ModelJobs
from rayprh.study.planning import resolve_objective, resolve_solver

if TYPE_CHECKING:
    from rayprh.models import Encoder, WorldModel
    from rayprh.planning import ModelPolicy


class PolicySettings(Spec):
    """Everything that a `ModelPolicy` requires, apart from the predictor."""

    encoder: EncoderSpec
    frameskip: int
    planner: PlannerSpec
    alpha: float
    horizon: int
    precision: Precision
    solver: Plugin | None = None
    objective: Plugin | None = None

    def create_policy(self, model: "WorldModel", encoder: "Encoder") -> "ModelPolicy":
        """Return the policy of `model`, whose features come from `encoder`."""
        from rayprh.planning import ModelPolicy

        options = self.frameskip, self.planner, self.alpha, self.horizon, self.precision
        return ModelPolicy(
            model, encoder, *options, solver_plugin=self.solver, objective_plugin=self.objective
        )


def get_policy_settings(graph: Graph, sweep: Sweep, model: ModelJobs) -> PolicySettings:
    """Return the settings with which `sweep` plans with `model`."""
    return PolicySettings(
        encoder=model.features.spec.encoder,
        frameskip=model.env_data.config.frameskip,
        planner=sweep.plan.planner,
        alpha=model.env_data.config.alpha,
        horizon=sweep.get_plan_config(model.env_data.env).horizon,
        precision=sweep.precision,
        solver=resolve_solver(sweep.plan.planner, graph.directory),
        objective=resolve_objective(sweep, graph.directory),
    )
