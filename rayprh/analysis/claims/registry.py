"""The claims and their tests, with a description of each decision rule."""

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from rayprh.analysis.claims import alignment, planning
from rayprh.analysis.claims.decision_rules import EnvClaimResult, combine_env_results
from rayprh.analysis.run_analysis import CellAnalysis

STATEMENTS = {
    "vit_converges": "ViT predictors converge",
    "resnet_does_not": "The ResNet predictor does not converge",
    "not_inherited": "Alignment is not inherited from the encoders",
    "robust": "The pattern holds with other anchors",
    "persists": "The pattern persists under longer training",
    "strong_models_stitch": "Strong models stitch",
    "loss_decouples": "Validation loss and planning decouple",
}


class Question(StrEnum):
    """Whether the paper's own measurement replicates, or whether the effect is specific to dynamics."""

    REPLICATION = "replication"
    SPECIFICITY = "specificity"


class ClaimTest(NamedTuple):
    """One question about one claim.

    Attributes:
        claim: A key of `STATEMENTS`.
        question: Which question the test answers.
        measure: What its effect size measures.
        rule: A description of the decision rule.
        evaluate: From a cell and an environment, the result; None if the sweep cannot test the claim there.
    """

    claim: str
    question: Question
    measure: str
    rule: str
    evaluate: Callable[[CellAnalysis, str], EnvClaimResult | None]

    @property
    def statement(self) -> str:
        """The text of the claim."""
        return STATEMENTS[self.claim]


class ClaimResult(NamedTuple):
    """The result of a test over all environments, and in each environment that can run it."""

    test: ClaimTest
    overall: EnvClaimResult
    by_env: dict[str, EnvClaimResult]


_DYNAMICS_RULE = "is present, also after subtracting that of untrained and of shuffled-action models."
_DECOUPLING_RULE = (
    f"is at most {planning.LOWER_LOSS_RATIO} of another's plans worse (Bonferroni over pairs). "
    "Contradicted if the lower loss plans better in every pair."
)

CLAIM_TESTS = (
    ClaimTest(
        "vit_converges",
        Question.REPLICATION,
        "increase of ViTs",
        "The ViTs' mean increase is present.",
        alignment.evaluate_convergence,
    ),
    ClaimTest(
        "vit_converges",
        Question.SPECIFICITY,
        "dynamics alignment of ViTs",
        f"The ViTs' mean dynamics alignment with the anchor {_DYNAMICS_RULE}",
        alignment.evaluate_convergence_dynamics,
    ),
    ClaimTest(
        "resnet_does_not",
        Question.REPLICATION,
        "increase of ResNet",
        "ResNet's increase is absent and the m-kNN difference is present, given that the ViTs' increase is "
        "present.",
        alignment.evaluate_resnet_gap,
    ),
    ClaimTest(
        "resnet_does_not",
        Question.SPECIFICITY,
        "dynamics alignment of ResNet",
        "ResNet's dynamics alignment with the anchor is absent, given that the ViTs' is present.",
        alignment.evaluate_resnet_gap_dynamics,
    ),
    ClaimTest(
        "not_inherited",
        Question.REPLICATION,
        "increase minus drift toward own encoders",
        "The ViTs' increase is present, also minus the increase in m-kNN with their own encoders. "
        "Contradicted only if the predictors also agree no more than their encoders do.",
        alignment.evaluate_inheritance,
    ),
    ClaimTest(
        "not_inherited",
        Question.SPECIFICITY,
        "dynamics alignment minus untrained",
        "The ViTs' dynamics alignment is present, also after subtracting that of untrained predictors.",
        alignment.evaluate_inheritance_dynamics,
    ),
    ClaimTest(
        "robust",
        Question.REPLICATION,
        "increase toward the second anchor",
        "With every other ViT anchor, the ViTs' increase and the m-kNN difference are present.",
        alignment.evaluate_other_anchors,
    ),
    ClaimTest(
        "robust",
        Question.SPECIFICITY,
        "dynamics alignment with the second anchor",
        f"With every other ViT anchor, dynamics alignment {_DYNAMICS_RULE}",
        alignment.evaluate_other_anchors_dynamics,
    ),
    ClaimTest(
        "persists",
        Question.REPLICATION,
        "increase by the last later epoch",
        "At the last later epoch, the ViTs' increase and the m-kNN difference are present.",
        alignment.evaluate_longer_training,
    ),
    ClaimTest(
        "strong_models_stitch",
        Question.REPLICATION,
        "mean retention",
        f"Over pairs whose models both have success {planning.MIN_SUCCESS_RATE} or more, each at its deepest "
        f"split, the interval of mean retention lies above {planning.RETENTION_THRESHOLD}.",
        planning.evaluate_retention,
    ),
    ClaimTest(
        "strong_models_stitch",
        Question.SPECIFICITY,
        "interchange score minus controls",
        "Over all pairs at their deepest split, the interchange score's excess over every control is "
        "present.",
        planning.evaluate_stitching_dynamics,
    ),
    ClaimTest(
        "loss_decouples",
        Question.REPLICATION,
        "mean advantage of higher raw loss",
        f"A model whose raw loss {_DECOUPLING_RULE}",
        partial(planning.evaluate_decoupling, loss_column="val_loss"),
    ),
    ClaimTest(
        "loss_decouples",
        Question.SPECIFICITY,
        "mean advantage of higher relative loss",
        f"A model whose relative loss {_DECOUPLING_RULE}",
        partial(planning.evaluate_decoupling, loss_column="relative_loss"),
    ),
)


def evaluate_claims(analysis: CellAnalysis) -> list[ClaimResult]:
    """Return the result of each test in `CLAIM_TESTS` that the cell can run in some environment."""
    results = []
    for test in CLAIM_TESTS:
        candidates = {env: test.evaluate(analysis, env) for env in analysis.data.envs}
        if by_env := {env: result for env, result in candidates.items() if result is not None}:
            results.append(ClaimResult(test, combine_env_results(by_env), by_env))
    return results
