"""The verdicts, and the checks that determine them."""

from collections.abc import Iterator, Sequence

import pandas as pd

from rayprh.analysis.claims import ClaimResult, Question, alignment, dynamics, planning
from rayprh.analysis.claims.decision_rules import MIN_SEED_COUNT, MIN_UNIT_COUNT
from rayprh.report.items import IntervalColumn, Section, Table, build_table
from rayprh.tables import Row

_EFFECT_COLUMNS = ("effect", "low", "high")
_VERDICT_COLUMNS = [
    *("claim", "scope", "env", "verdict", "measure", *_EFFECT_COLUMNS),
    *("reason", "statement", "rule", "question"),
]
_HEADINGS = {
    Question.REPLICATION: "Does the paper's measurement replicate?",
    Question.SPECIFICITY: "Is the effect specific to dynamics?",
}


def _iterate_verdict_rows(results: Sequence[ClaimResult]) -> Iterator[Row]:
    for test, overall, by_env in results:
        for env, result in (("", overall), *by_env.items()):
            values = (
                *(test.claim, "world" if env else "overall", env, str(result.verdict), test.measure),
                *(*result.effect, result.reason, test.statement, test.rule, str(test.question)),
            )
            yield dict(zip(_VERDICT_COLUMNS, values, strict=True))


def _iterate_check_rows(results: Sequence[ClaimResult]) -> Iterator[Row]:
    for test, _, by_env in results:
        for env, result in by_env.items():
            for check in result.checks:
                yield {
                    "claim": test.claim,
                    "env": env,
                    "measure": check.measure,
                    **dict(zip(_EFFECT_COLUMNS, check.effect, strict=True)),
                    "needs": check.requirement,
                    "outcome": check.outcome,
                    "seeds": check.estimator.seed_count,
                    "missing": check.insufficiency_reason,
                    "question": str(test.question),
                }


def _build_overview(results: Sequence[ClaimResult], verdicts: pd.DataFrame) -> Table:
    """Return one row per claim and one column per question. With too few seeds, a cell has no verdict."""
    rows: dict[str, Row] = {}
    for test, overall, _ in results:
        lines = [f"{test.measure}: {overall.effect:.3f}"] if overall.effect.is_known else []
        if not overall.effect.is_known:
            lines = [f"no estimate: {overall.reason}"]
        elif not overall.has_too_few_seeds:
            lines = [str(overall.verdict), *lines, overall.reason]
        rows.setdefault(test.claim, {"Claim": test.statement})[_HEADINGS[test.question]] = "\n".join(lines)
    display = pd.DataFrame(list(rows.values()), columns=["Claim", *_HEADINGS.values()])
    caption = (
        f"An estimate from fewer than {MIN_SEED_COUNT} training seeds has no verdict. With several "
        "environments, the verdict is that of their majority. The estimate is their mean, and its interval "
        "is over environments, so with few of them it can include 0 beside a verdict. Decoupling needs "
        "only one pair of models in the inverse order, so it can be supported with a negative mean."
    )
    return Table("claims", "The paper's claims", caption, verdicts[verdicts["scope"] == "overall"], display)


def build_section(results: Sequence[ClaimResult]) -> Section:
    """Return the section for the claim tests that a cell can run."""
    effect = IntervalColumn("effect", ".3f", ("low", "high"))
    verdicts = build_table(
        "verdicts",
        "Rules, and verdicts by environment",
        "An effect is present if its interval lies above zero and its value reaches a margin, and absent "
        f"if its interval lies below the margin: {alignment.MARGIN} for m-kNN, {dynamics.CEILING_FRACTION} "
        f"of the value between two seeds for dynamics alignment, {dynamics.INTERCHANGE_MARGIN} for the "
        f"interchange score and {planning.MARGIN} for planning. A claim is contradicted if a check shows "
        f"the opposite, after a Bonferroni correction. A verdict needs {MIN_SEED_COUNT} training seeds and "
        f"{MIN_UNIT_COUNT} episodes or tasks. The overall verdict is that of most environments with enough "
        "seeds, if none gives the opposite.",
        _iterate_verdict_rows(results),
        {
            "Claim": "statement",
            "Question": "question",
            "Environment": lambda row: row["env"] or "overall",
            "Verdict": "verdict",
            "Effect": effect,
            "Reason": "reason",
            "Supported if": lambda row: "" if row["env"] else row["rule"],
        },
        is_collapsed=True,
    )
    verdicts.data = verdicts.data.reindex(columns=_VERDICT_COLUMNS)
    checks = build_table(
        "verdict_checks",
        "The checks behind each verdict",
        "A check is open if its interval is too wide, or its sample too small, to decide it.",
        _iterate_check_rows(results),
        {
            "Claim": "claim",
            "Question": "question",
            "Environment": "env",
            "Check": "measure",
            "Effect": effect,
            "Needs": "needs",
            "Outcome": "outcome",
            "Seeds": "seeds",
            "Note": "missing",
        },
        is_collapsed=True,
    )
    introduction = (
        "Each claim is tested twice: by the paper's own measurement, and by one that isolates learned "
        "dynamics from inputs that a model passes through and from the scale of its features. Tests that "
        "this sweep cannot run are omitted."
    )
    return Section(
        "verdicts", "Claims", [introduction], [_build_overview(results, verdicts.data), verdicts, checks]
    )
