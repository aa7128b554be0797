"""The paper's claims, each tested by fixed rules. docs/report.md states the rules."""

from rayprh.analysis.claims.decision_rules import Check, EnvClaimResult, Verdict
from rayprh.analysis.claims.registry import CLAIM_TESTS, ClaimResult, ClaimTest, Question, evaluate_claims

__all__ = [
    "CLAIM_TESTS",
    "Check",
    "ClaimResult",
    "ClaimTest",
    "EnvClaimResult",
    "Question",
    "Verdict",
    "evaluate_claims",
]
