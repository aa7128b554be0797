"""The planning jobs of a study. Models, baselines and diagnoses all use the same tasks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayprh.config import PlannerSpec, Sweep
from rayprh.config.builtin_envs import DEFAULT_GOAL_STEPS, ENVS_WITH_PROPRIO_CONTROLLER
from rayprh.errors import InputError
from rayprh.plugins import Plugin, resolve_plugin
from rayprh.stages import diagnose, plan
from rayprh.stages.diagnose import DiagnoseJobSpec
from rayprh.stages.job import CostEstimate, Job, JobTags, PartitionTags, Stage
from rayprh.stages.plan import ModelPolicySpec, PlanJobSpec
from rayprh.store.partition_names import format_epoch_name, format_task_name
from rayprh.study import cost_model
from rayprh.study.env_data import EnvData
from rayprh.study.graph import Graph
from rayprh.study.models import ModelJobs


def resolve_solver(planner: PlannerSpec | None, directory: Path) -> Plugin | None:
    """Return the plugin of `planner` if its name is FILE.py:CLASS, relative to `directory`.

    Raises:
        InputError: The class cannot be loaded or constructed, or has no `solve` method.
    """
    if planner is None or not planner.is_plugin:
        return None
    from rayprh.planning import create_solver

    create_solver(planner, plugin := resolve_plugin(planner.name, directory, instantiate=False))
    return plugin


def resolve_objective(sweep: Sweep, directory: Path) -> Plugin | None:
    """Return the plugin of `plan.objective`, if it is set. Raise `InputError` if it cannot be loaded."""
    reference = sweep.plan.objective
    return resolve_plugin(reference, directory, instantiate=False) if reference else None


def _pin_plugins(spec: PlanJobSpec, sweep: Sweep, directory: Path) -> PlanJobSpec:
    """Return `spec` with its plugins resolved. The cache key hashes their content, not their paths."""
    updates: dict[str, Any] = {}
    if spec.planner and (solver := resolve_solver(spec.planner, directory)):
        updates = {"solver": solver, "planner": spec.planner.model_copy(update={"name": str(solver)})}
    if isinstance(spec.agent, ModelPolicySpec) and (objective := resolve_objective(sweep, directory)):
        updates["agent"] = spec.agent.model_copy(update={"objective": objective})
    return spec.model_copy(update=updates)


def _create_spec(sweep: Sweep, env_data: EnvData, agent: Any, planner: PlannerSpec | None) -> PlanJobSpec:
    assert env_data.simulator is not None
    config, goal_steps = sweep.get_plan_config(env_data.env), env_data.config.goal_steps
    if (config.execute_steps or 0) > config.horizon:
        raise InputError(
            f"plan.execute_steps={config.execute_steps} exceeds horizon={config.horizon} in {env_data.env}"
        )
    execute_steps = None if config.execute_steps == config.horizon else config.execute_steps
    return PlanJobSpec(
        agent=agent,
        simulator=env_data.simulator,
        planner=planner,
        frameskip=env_data.config.frameskip,
        horizon=config.horizon,
        replans=config.replans,
        seed=config.seed,
        goal_steps=goal_steps,
        execute_steps=execute_steps,
        warm_start=bool(config.warm_start and execute_steps and planner),
    )


def _estimate_simulator_seconds(spec: PlanJobSpec, plan_count: float) -> float:
    return cost_model.estimate_simulation_cost(
        spec.simulator.name, plan_count * spec.horizon * spec.frameskip
    ).seconds


def _create_job(
    stage: Stage,
    label: str,
    spec: PlanJobSpec,
    task_count: int,
    inputs: Mapping[str, Job],
    cost: CostEstimate,
    tags: JobTags,
) -> Job:
    partitions = {format_task_name(index): PartitionTags(index) for index in range(task_count)}
    return Job(stage, label, spec, tuple(partitions), inputs, cost, tags=tags, partition_tags=partitions)


def _register_job(graph: Graph, table: str, job: Job, columns: Mapping[str, Any]) -> None:
    job = graph.add(job)
    planner: PlannerSpec | None = job.spec.planner
    planner_columns = {
        "planner": str(planner or "none"),
        "rollouts_per_plan": sum(planner.populations) if planner else 0,
    }
    task_columns = {partition: {"task": job.get_number(partition)} for partition in job.partitions}
    graph.register_table_rows(table, job, {**columns, **planner_columns}, task_columns)


def _get_oracle_planner(sweep: Sweep, env_data: EnvData) -> PlannerSpec:
    """Return the environment's `oracle`, or `plan.planner`, or `fast` if that may require gradients."""
    if (oracle := env_data.config.oracle) and oracle.requires_gradients:
        raise InputError(
            f"worlds.{env_data.env}.oracle cannot be {oracle.name}: simulators have no gradients"
        )
    planner = sweep.plan.planner
    return oracle or (
        PlannerSpec(name="fast") if planner.requires_gradients or planner.is_plugin else planner
    )


def _has_proprio_controller(env_data: EnvData) -> bool:
    assert env_data.simulator is not None
    if not env_data.simulator.code:
        return env_data.simulator.name in ENVS_WITH_PROPRIO_CONTROLLER
    from rayprh.envs import open_simulator

    return open_simulator(env_data.simulator).get_proprio_controller() is not None


def _validate_goal_steps(env_data: EnvData) -> None:
    if (goal_steps := env_data.config.goal_steps) == DEFAULT_GOAL_STEPS:
        return
    if goal_steps >= (length := max(map(max, env_data.lengths.values()))):
        raise InputError(
            f"worlds.{env_data.env}.goal_steps={goal_steps} must be less than the episode length, {length}"
        )
    if env_data.simulator and env_data.simulator.code:
        from rayprh.envs import open_simulator

        open_simulator(env_data.simulator).set_goal_steps(goal_steps)


def add_baselines(graph: Graph, sweep: Sweep, env_data: EnvData) -> None:
    """Add a job for each of `plan.baselines`, except `proprio` in an environment without a controller.

    Raises:
        InputError: `execute_steps`, `goal_steps` or `oracle` is invalid for this environment.
    """
    env, task_count = env_data.env, sweep.get_plan_config(env_data.env).tasks
    _validate_goal_steps(env_data)
    for name in dict.fromkeys(sweep.plan.baselines):
        if name == "proprio" and not _has_proprio_controller(env_data):
            continue
        planner = _get_oracle_planner(sweep, env_data) if name == "oracle" else None
        spec = _pin_plugins(_create_spec(sweep, env_data, name, planner), sweep, graph.directory)
        if planner and (oracle_replans := env_data.config.oracle_replans):
            spec = spec.model_copy(update={"replans": min(spec.replans, oracle_replans)})
        simulations_per_plan = sum(planner.populations) if planner else 2
        simulation_count = cost_model.estimate_plan_count(task_count, spec.replans) * simulations_per_plan
        cost = CostEstimate(seconds=_estimate_simulator_seconds(spec, simulation_count))
        tags = JobTags(env, name, role="baseline")
        job = _create_job(plan.STAGE, f"{env}/{name}", spec, task_count, {"data": env_data.data}, cost, tags)
        _register_job(graph, "episodes", job, {"env": env, "model": name, "role": "baseline"})


def build_plan_spec(sweep: Sweep, model: ModelJobs, partition: str | None, alpha: float) -> PlanJobSpec:
    """Return the settings for `add_plan_job`. `partition` is a checkpoint, or None for a stitched model."""
    agent = ModelPolicySpec(
        encoder=model.features.spec.encoder, partition=partition, alpha=alpha, precision=sweep.precision
    )
    return _create_spec(sweep, model.env_data, agent, sweep.plan.planner)


def add_plan_job(
    graph: Graph,
    sweep: Sweep,
    model: ModelJobs,
    spec: PlanJobSpec,
    label: str,
    weights: Mapping[str, Job],
    /,
    **tags: Any,
) -> None:
    """Add one model's episodes.

    Args:
        graph: The study's graph.
        sweep: The settings of the grid cell.
        model: Supplies the dataset, the size estimate and the identifying columns.
        spec: From `build_plan_spec`.
        label: The job's display name.
        weights: The jobs whose weights the policy loads, by input role.
        tags: Columns of the episodes table. `role` is required.
    """
    assert isinstance(spec.agent, ModelPolicySpec)
    columns = model.tags | {"alpha": spec.agent.alpha} | tags
    task_count = sweep.get_plan_config(model.env_data.env).tasks
    plan_count = cost_model.estimate_plan_count(task_count, spec.replans)
    cost = model.size.estimate_planning_cost(
        sweep.plan.planner,
        spec.horizon,
        task_count,
        plan_count,
        _estimate_simulator_seconds(spec, plan_count),
    )
    job_tags = model.job_tags._replace(
        model=tags.get("model", model.name), role=tags["role"], is_replicate=model.seed != sweep.seeds[0]
    )
    spec, inputs = _pin_plugins(spec, sweep, graph.directory), {"data": model.env_data.data, **weights}
    _register_job(
        graph, "episodes", _create_job(plan.STAGE, label, spec, task_count, inputs, cost, job_tags), columns
    )


def _add_diagnosis(graph: Graph, sweep: Sweep, model: ModelJobs, plan_spec: PlanJobSpec) -> None:
    task_count, candidate_count = sweep.controls.diagnosis_tasks, sweep.controls.diagnosis_candidates
    # A diagnosis computes one plan, so partial execution does not affect it.
    settings = dict(_pin_plugins(plan_spec, sweep, graph.directory)) | {
        "execute_steps": None,
        "warm_start": False,
    }
    spec = DiagnoseJobSpec(**settings, candidates=candidate_count)
    simulation_count = task_count * candidate_count
    cost = model.size.estimate_planning_cost(
        sweep.plan.planner,
        spec.horizon,
        task_count,
        task_count,
        _estimate_simulator_seconds(spec, simulation_count),
    )
    outcome_flops = simulation_count * model.size.encoder.flops
    cost = cost._replace(flops=cost.flops + outcome_flops, encoder_flops=cost.encoder_flops + outcome_flops)
    inputs = {"data": model.env_data.data, "model": model.weights}
    job = _create_job(diagnose.STAGE, model.label, spec, task_count, inputs, cost, model.job_tags)
    _register_job(graph, "diagnosis", job, model.tags | {"alpha": model.env_data.config.alpha})


def add_model_plans(graph: Graph, sweep: Sweep, model: ModelJobs) -> None:
    """Add the episodes of `model` and, at the first seed, its alpha = 0 control and its diagnosis."""
    alpha, weights, partition = (
        model.env_data.config.alpha,
        {"model": model.weights},
        format_epoch_name(model.epoch),
    )
    spec = build_plan_spec(sweep, model, partition, alpha)
    add_plan_job(graph, sweep, model, spec, model.label, weights, role="model")
    if model.seed != sweep.seeds[0]:
        return
    if alpha and sweep.controls.without_proprio_cost:
        visual_spec = build_plan_spec(sweep, model, partition, 0.0)
        add_plan_job(graph, sweep, model, visual_spec, f"{model.label}/alpha0", weights, role="alpha0")
    if sweep.controls.diagnosis_tasks:
        _add_diagnosis(graph, sweep, model, spec)
