"""The first section: a text summary of the results, then the main table and the main figure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rayprh.analysis.alignment_results import FIRST_TRAINED_EPOCH, RepresentationId
from rayprh.analysis.claims import ClaimResult, Question, Verdict
from rayprh.analysis.claims.decision_rules import MIN_SEED_COUNT
from rayprh.analysis.planning_results import PROPRIO_BASELINE, PolicyId
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.statistics import LEVEL, adjust_p_values
from rayprh.report.formatting import format_count, format_list
from rayprh.report.items import Item, Section

# Candidates in order of preference. The first of each list that has data moves into the summary.
_MAIN_ITEMS = (
    ("table1", "training"),
    ("figure3_anchored", "success_by_replan", "rollout_error", "validation_loss"),
)
_BASELINE_DESCRIPTIONS = {
    "random": "random actions",
    "no-op": "no action",
    PROPRIO_BASELINE: "a controller that sees no image",
}
_VERDICT_DESCRIPTIONS = {
    (Question.REPLICATION, Verdict.SUPPORTED): "the paper's measurement replicates",
    (Question.REPLICATION, Verdict.CONTRADICTED): "the paper's measurement does not replicate",
    (Question.REPLICATION, Verdict.INCONCLUSIVE): "the paper's measurement is inconclusive",
    (Question.SPECIFICITY, Verdict.SUPPORTED): "the test specific to dynamics supports it",
    (Question.SPECIFICITY, Verdict.CONTRADICTED): "the test specific to dynamics contradicts it",
    (Question.SPECIFICITY, Verdict.INCONCLUSIVE): "the test specific to dynamics is inconclusive",
}


def _describe_study(analysis: CellAnalysis) -> str:
    data = analysis.data
    seed_counts = sorted({len(data.sweep.get_seeds(env)) for env in data.envs})
    seeds = f"{seed_counts[0]} to " * (len(seed_counts) > 1) + format_count(seed_counts[-1], "training seed")
    models = f"{format_count(len(data.model_names), 'world model')} ({format_list(data.model_names)})"
    return f"This run has {models} in {format_list(data.envs)}, with {seeds}."


def _describe_planning(analysis: CellAnalysis, env: str) -> Iterator[str]:
    planning = analysis.planning
    finished = [policy for policy in planning.list_policies(env) if not planning.describe_status(policy)]
    scores = {policy: planning.estimate_score(policy).value for policy in finished}
    if not (
        models := sorted((policy for policy in finished if policy.role == "model"), key=scores.__getitem__)
    ):
        return
    lowest, highest = (f"{scores[policy]:.2f}" for policy in (models[0], models[-1]))
    score_range = f"ranges from {lowest} ({models[0].model}) to {highest} ({models[-1].model})"
    measure = "planning success" if planning.has_success(env) else "the final distance to the goal"
    tasks = format_count(analysis.data.sweep.get_plan_config(env).tasks, "task")
    yield f"In {env}, {measure} {f'is {lowest}' if lowest == highest else score_range} on {tasks}."
    for name, description in _BASELINE_DESCRIPTIONS.items():
        # A distance can be better than that of random actions without any progress toward the goal.
        is_informative = name != "no-op" or not planning.has_success(env)
        if is_informative and (baseline := PolicyId(env, name, "baseline")) in scores:
            statistics = [planning.estimate_advantage(model, baseline) for model in models]
            p_values = adjust_p_values([statistic.p_value for statistic in statistics])
            names = [
                model.model
                for model, statistic, p_value in zip(models, statistics, p_values, strict=True)
                if statistic.value > 0 and p_value < 1 - LEVEL
            ]
            other_names = [model.model for model in models if model.model not in names]
            if 0 < len(other_names) < len(names):
                subject = f"Every model except {format_list(other_names)} is"
            elif names and other_names:
                subject = f"Only {format_list(names)} {'is' if len(names) == 1 else 'are'}"
            else:
                subject = "Every model is" if names else "No model is"
            yield f"{subject} significantly better than {description} ({scores[baseline]:.2f})."


def _describe_alignment(analysis: CellAnalysis) -> Iterator[str]:
    values = []
    for results, model, anchor in analysis.iterate_anchor_pairs():
        pairs = [
            (RepresentationId(model, FIRST_TRAINED_EPOCH), results.get_final(anchor)),
            (results.get_final(model), results.get_final(anchor)),
            (RepresentationId(model, 0), RepresentationId(anchor, 0)),
        ]
        if all(summaries := [results.summarize_pair(*pair) for pair in pairs]):
            values.append([summary["value"] for summary in summaries])
    if values:
        first, final, untrained = np.mean(values, axis=0)
        yield (
            f"On average, a model shares {first:.2f} of its nearest neighbors (m-kNN) with the trained "
            f"reference model (the anchor) after one epoch, and {final:.2f} at the end of training. Two "
            f"untrained models share {untrained:.2f}."
        )


def _describe_dynamics(items: Mapping[str, Item]) -> Iterator[str]:
    if (table := items.get("dynamics_alignment")) is None:
        return
    rows = table.data.dropna(subset=["trained", "untrained", "ceiling"])
    if len(rows):
        trained, untrained, ceiling = rows[["trained", "untrained", "ceiling"]].mean()
        yield (
            f"Dynamics alignment, which excludes agreement on shared inputs, averages {trained:z.3f} "
            f"between a model and the anchor. It is {untrained:z.3f} before training, and {ceiling:z.3f} "
            "between two seeds of the anchor."
        )


def _describe_claims(results: Sequence[ClaimResult]) -> Iterator[str]:
    decided_claims = {
        r.test.claim: r.test.statement for r in results if r.overall.verdict is not Verdict.INCONCLUSIVE
    }
    for claim, statement in decided_claims.items():
        descriptions = [
            _VERDICT_DESCRIPTIONS[test.question, overall.verdict]
            for test, overall, _ in results
            if test.claim == claim
        ]
        yield (
            f"\N{LEFT DOUBLE QUOTATION MARK}{statement}\N{RIGHT DOUBLE QUOTATION MARK}: "
            f"{'; '.join(descriptions)}."
        )
    if undecided_count := len({result.test.claim for result in results}) - len(decided_claims):
        has_too_few_seeds = any(
            r.overall.has_too_few_seeds for r in results if r.test.claim not in decided_claims
        )
        reason = f" A verdict needs {MIN_SEED_COUNT} training seeds." if has_too_few_seeds else ""
        if decided_claims:
            yield f"This run leaves {format_count(undecided_count, 'other claim')} undecided.{reason}"
        else:
            yield f"This run decides none of the paper's claims.{reason}"


def prepend_summary(
    analysis: CellAnalysis, results: Sequence[ClaimResult], sections: list[Section]
) -> list[Section]:
    """Return the summary, then `sections` without the main table and figure, which move into it."""
    items = {item.name: item for section in sections for item in section.items if len(item.data)}
    main_names = [next((name for name in names if name in items), None) for names in _MAIN_ITEMS]
    paragraphs = [
        _describe_study(analysis),
        *(" ".join(_describe_planning(analysis, env)) for env in analysis.data.simulated_envs),
        " ".join([*_describe_alignment(analysis), *_describe_dynamics(items)]),
    ]
    has_verdict = any(result.overall.verdict is not Verdict.INCONCLUSIVE for result in results)
    index = 1 if has_verdict else len(paragraphs)
    paragraphs[index:index] = _describe_claims(results)
    summary = Section(
        "summary", "Summary", list(filter(None, paragraphs)), [items[name] for name in main_names if name]
    )
    return [
        summary,
        *(replace(s, items=[item for item in s.items if item.name not in main_names]) for s in sections),
    ]
