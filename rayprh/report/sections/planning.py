"""Planning: the paper's Table 1, paired comparisons, and the score against the planning budget."""

import math
from collections.abc import Iterator
from itertools import product

import pandas as pd

from rayprh import tables
from rayprh.analysis.paper import assess_comparability, get_paper_score
from rayprh.analysis.planning_results import PlanningResults, PolicyId
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import CellData
from rayprh.analysis.statistics import adjust_p_values
from rayprh.report.charts import CurveChart
from rayprh.report.formatting import MISSING, format_number
from rayprh.report.items import (
    Gallery,
    ImageGroup,
    IntervalColumn,
    Item,
    NumberColumn,
    Plot,
    Section,
    Table,
    build_table,
)
from rayprh.tables import Row

_SCORE_COLUMNS = [
    *("env", "model", "success_rate", "low", "high", "tasks", "seeds", "planner"),
    *("distance", "distance_low", "distance_high", "success_rate_alpha0", "distance_alpha0"),
    *("paper", "comparable", "status"),
    *(
        f"{name}{suffix}"
        for name in ("first_plan_success", "block_success")
        for suffix in ("", "_low", "_high")
    ),
]
_CLIP_TITLES = {"model": "models", "alpha0": "models with alpha = 0", "stitch": "stitched models"}


def _iterate_scores(planning: PlanningResults) -> Iterator[Row]:
    data = planning.data
    for env in data.simulated_envs:
        comparable = assess_comparability(data.sweep, env).comparable
        for policy in planning.list_policies(env):
            episodes, visual_policy = planning.get_episodes(policy), PolicyId(env, policy.model, "alpha0")
            values = (
                *(env, policy.model, *planning.estimate_success(policy)),
                episodes["task"].nunique(),
                episodes["seed"].nunique() if policy.role == "model" else 0,
                planning.get_planner(policy),
                *planning.estimate_distance(policy),
                *(
                    planning.estimate_success(visual_policy).value,
                    planning.estimate_distance(visual_policy).value,
                ),
                *(get_paper_score(data, env, policy.model), comparable, planning.describe_status(policy)),
                *planning.estimate_success(policy, "first_plan_success"),
                *planning.estimate_success(policy, "block_success"),
            )
            yield dict(zip(_SCORE_COLUMNS, values, strict=True))


def _build_score_table(planning: PlanningResults) -> Table:
    table = build_table(
        "planning",
        "All planning scores",
        "Distance is the mean at the end of an episode, in the environment's units. Every further plan is "
        "another attempt, so success after the first plan is given too. Block success (PushT) ignores the "
        "pusher, and counts only tasks where the block starts off its goal. Alpha = 0 uses the first seed.",
        _iterate_scores(planning),
        {
            "Environment": "env",
            "Model": "model",
            "Success": IntervalColumn("success_rate", bounds=("low", "high")),
            "After the first plan": IntervalColumn("first_plan_success"),
            "Block success": IntervalColumn("block_success"),
            "Success,\nalpha = 0": NumberColumn("success_rate_alpha0"),
            "Distance": IntervalColumn("distance"),
            "Tasks": "tasks",
            "Seeds": lambda row: str(row["seeds"] or MISSING),
            "Planner": "planner",
            "Incomplete": "status",
        },
        is_collapsed=len(planning.data.simulated_envs) > 1,
    )
    table.data = table.data.reindex(columns=_SCORE_COLUMNS)  # The CSV file has a header even without rows.
    return table


def _build_main_table(planning: PlanningResults, scores: pd.DataFrame) -> Table:
    """Return one row per policy and one column per environment, as in the paper."""
    data, models = planning.data, planning.data.model_names
    rows: dict[str, Row] = {name: {"Model": name} for name in dict.fromkeys([*models, *scores["model"]])}
    for env in data.simulated_envs:
        heading = f"{env}\n{planning.get_score_name(env)}"
        is_comparable = assess_comparability(data.sweep, env).comparable != "no"
        for policy in planning.list_policies(env):
            paper_score = get_paper_score(data, env, policy.model)
            lines = [
                f"{planning.estimate_score(policy):.2f}",
                f"paper: {format_number(paper_score)}"
                if is_comparable and not math.isnan(paper_score)
                else "",
                planning.describe_status(policy),
            ]
            rows[policy.model][heading] = "\n".join(filter(None, lines))
    caption = (
        "The success rate, or the final distance to the goal (lower is better), on held-out tasks that all "
        "rows share. Intervals are over tasks and training seeds. The paper's score is shown where the "
        "protocols are comparable."
    )
    display, jobs = pd.DataFrame(list(rows.values())), data.find_incomplete_jobs(tables.EPISODES)
    return Table("table1", "Planning", caption, scores, display, incomplete_jobs=jobs, paper_item="Table 1")


def _iterate_comparisons(planning: PlanningResults) -> Iterator[Row]:
    for env in planning.data.simulated_envs:
        policies, anchor = planning.list_policies(env), PolicyId(env, planning.get_anchor(env))
        baselines = [policy for policy in policies if policy.role == "baseline" and policy.model != "oracle"]
        measures = ({"success": "success"} if planning.has_success(env) else {}) | {
            "distance / start": "distance"
        }
        for measure, policy, other in product(measures, policies, [*baselines, anchor]):
            if policy.role == "model" and policy != other:
                statistic = planning.estimate_advantage(policy, other, measures[measure])
                yield {
                    "env": env,
                    "model": policy.model,
                    "against": other.model,
                    "measure": measure,
                    **statistic.compute_effect().to_columns("lead"),
                    "p_value": statistic.p_value,
                    "tasks": statistic.unit_count,
                    "planner": planning.get_planner(policy),
                    "status": planning.describe_status(policy) or planning.describe_status(other),
                    "seeds": statistic.seed_count,
                }


def _build_comparison_table(planning: PlanningResults) -> Table:
    rows = list(_iterate_comparisons(planning))
    adjusted_p_values = adjust_p_values([row["p_value"] for row in rows])
    return build_table(
        "paired_tests",
        "Paired comparisons on shared tasks",
        "Each model against the baselines and the anchor; a positive advantage is better. The two-sided "
        "p-value and the interval come from one t distribution over tasks and seeds. Holm's adjustment is "
        "over all comparisons of one sweep or grid cell.",
        (row | {"p_holm": p_value} for row, p_value in zip(rows, adjusted_p_values, strict=True)),
        {
            "Environment": "env",
            "Model": "model",
            "Against": "against",
            "Measure": "measure",
            "Advantage": IntervalColumn("lead"),
            "p": NumberColumn("p_value", ".2g"),
            "p, Holm": NumberColumn("p_holm", ".2g"),
            "Tasks": "tasks",
            "Seeds": "seeds",
            "Incomplete": "status",
        },
        is_collapsed=True,
    )


def _iterate_scores_by_plan(
    planning: PlanningResults, roles: tuple[str, ...]
) -> Iterator[tuple[PolicyId, list[Row]]]:
    for env in planning.data.simulated_envs:
        for policy in planning.list_policies(env):
            if policy.role in roles:
                tags = {"env": env, "model": policy.model, "planner": planning.get_planner(policy)}
                tags["measure"] = planning.get_score_name(env)
                effects = planning.estimate_score_by_plan(policy)
                yield (
                    policy,
                    [tags | {"replan": index} | effect._asdict() for index, effect in enumerate(effects)],
                )


def build_cost_plots(analysis: CellAnalysis) -> list[Plot]:
    """Return the plots of each model's score against its planning budget, in rollouts and in seconds."""
    planning = analysis.planning
    curves = [
        (planning.compute_cost_per_plan(policy), rows[1:])
        for policy, rows in _iterate_scores_by_plan(planning, ("model",))
    ]
    return [
        Plot(
            f"success_by_{unit}",
            f"Planning score against {unit}",
            f"The score after each plan, against the number of plans times the mean {unit} per plan.{note}",
            pd.DataFrame(
                [
                    row | {unit: row["replan"] * cost[unit]}
                    for cost, rows in curves
                    if cost[unit] > 0
                    for row in rows
                ]
            ),
            CurveChart(
                x=unit,
                x_label=f"{unit} per episode",
                y_label="planning score",
                subtitle="{measure}",
                shares_y_scale=False,
                is_log_x=True,
            ),
            is_drawn_in_grid=True,
        )
        for unit, note in (
            ("rollouts", ""),
            ("seconds", " This is wall time, which depends on the machine and its load."),
        )
    ]


def _build_clip_gallery(data: CellData) -> Gallery:
    clips = data.get_table(tables.CLIPS)
    clips_by_role = dict(iter(clips[clips["seed"] == data.first_seed].groupby(["env", "role"])))
    outcomes = {True: ": solved", False: ": not solved"}
    groups = [
        ImageGroup(
            f"{env}, {title}",
            "image/webp",
            [
                (
                    model,
                    [
                        (f"task {row.task}{outcomes.get(row.solved, '')}", row.webp)
                        for row in rows.itertuples()
                    ],
                )
                for model, rows in clips_by_role[env, role].groupby("model")
            ],
        )
        for env, (role, title) in product(data.envs, _CLIP_TITLES.items())
        if (env, role) in clips_by_role
    ]
    caption = (
        "The first tasks, regardless of outcome. In each clip, the episode is on the left and its goal on "
        "the right."
    )
    return Gallery("clips", "Episodes", caption, pd.DataFrame(), groups)


def build_section(analysis: CellAnalysis) -> Section:
    """Return the planning results of one cell. A grid has its cost plots in the grid section."""
    data, planning = analysis.data, analysis.planning
    scores = _build_score_table(planning)
    score_by_plan = Plot(
        "success_by_replan",
        "Planning score after each plan",
        "Each plan is one iteration of model-predictive control: plan, execute, observe.",
        pd.DataFrame(
            [row for _, rows in _iterate_scores_by_plan(planning, ("model", "baseline")) for row in rows]
        ),
        CurveChart(
            x="replan",
            x_label="plans executed",
            y_label="planning score",
            subtitle="{measure}",
            shares_y_scale=False,
        ),
        incomplete_jobs=data.find_incomplete_jobs(tables.EPISODES),
    )
    comparability = build_table(
        "comparability",
        "Whether scores compare with the paper's",
        "Within this study, all models share their environment and tasks, so their scores compare with "
        "each other.",
        ({"env": env} | assess_comparability(data.sweep, env)._asdict() for env in data.simulated_envs),
        {"Environment": "env", "Comparable": "comparable", "Reason": "reason"},
        is_collapsed=True,
    )
    items: list[Item] = [
        _build_main_table(planning, scores.data),
        scores,
        _build_comparison_table(planning),
        comparability,
        score_by_plan,
        *([] if data.is_grid_cell else build_cost_plots(analysis)),
        _build_clip_gallery(data),
    ]
    paragraphs = []
    if data.sweep.anchor == "best":
        paragraphs.append(
            "Each environment's anchor is the best planner on these tasks, so its score is optimistic."
        )
    return Section("planning", "Planning", paragraphs, items)
