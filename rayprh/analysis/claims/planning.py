"""The claims about stitching and planning. Every test returns None if the sweep cannot test its claim."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import permutations

from rayprh import tables
from rayprh.analysis.claims.decision_rules import (
    Check,
    EnvClaimResult,
    Verdict,
    compute_bonferroni_level,
    decide_verdict,
)
from rayprh.analysis.claims.dynamics import evaluate_interchange
from rayprh.analysis.planning_results import PlanningResults, PolicyId
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.stitching_results import (
    InterchangeResults,
    estimate_retention,
    get_endpoint_outcomes,
    get_stitch_policy,
    list_deepest_stitches,
)

MIN_SUCCESS_RATE = 0.7  # The minimum success rate of both models of a tested stitch.
RETENTION_THRESHOLD = 0.7  # The paper's threshold for substantial reuse.
MARGIN = 0.1  # The minimum effect size, in success or in distance over start distance.
LOWER_LOSS_RATIO = 0.9  # The maximum ratio of the lower to the higher loss in a compared pair.


def _describe_unfinished(planning: PlanningResults, policies: Iterable[PolicyId]) -> str:
    """Name the first unfinished policy. Solved episodes terminate first, so a partial score is biased."""
    return next(
        (f"{policy.model} is unfinished" for policy in policies if planning.describe_status(policy)), ""
    )


def evaluate_retention(analysis: CellAnalysis, env: str) -> EnvClaimResult | None:
    """Test the mean retention of pairs with success >= `MIN_SUCCESS_RATE`, at their maximum depth."""
    data, planning = analysis.data, analysis.planning
    stitches = list_deepest_stitches(data, env)
    if not stitches or env not in data.simulated_envs or not planning.has_success(env):
        return None
    endpoints = (PolicyId(env, name) for stitch in stitches for name in (stitch.front, stitch.back))
    if reason := _describe_unfinished(planning, [*endpoints, *map(get_stitch_policy, stitches)]):
        return EnvClaimResult(Verdict.INCONCLUSIVE, reason)
    eligible_stitches = [
        stitch
        for stitch in stitches
        if all(
            get_endpoint_outcomes(planning, stitch, name, "success").mean(axis=None) >= MIN_SUCCESS_RATE
            for name in (stitch.front, stitch.back)
        )
    ]
    if not eligible_stitches:
        reason = f"no stitched pair has two models with success {MIN_SUCCESS_RATE} or more"
        return EnvClaimResult(Verdict.INCONCLUSIVE, reason)
    retention = estimate_retention(planning, eligible_stitches)
    measure = f"mean retention of {len(eligible_stitches)} of {len(stitches)} pairs"
    return decide_verdict([Check(measure, retention, RETENTION_THRESHOLD, RETENTION_THRESHOLD)])


def evaluate_stitching_dynamics(analysis: CellAnalysis, env: str) -> EnvClaimResult | None:
    """Apply the interchange test to the mean over all pairs at their deepest split."""
    data = analysis.data
    results, stitches = InterchangeResults(data, env), list_deepest_stitches(data, env)
    if data.find_incomplete_jobs(tables.INTERCHANGE, env=env):
        return EnvClaimResult(Verdict.INCONCLUSIVE, "the interchange test is unfinished")
    measured = [stitch for stitch in stitches if stitch in results.stitches]
    return evaluate_interchange(results.get_estimates(measured)) if measured else None


def _decide_decoupling(planning: PlanningResults, env: str, losses: Mapping[str, float]) -> EnvClaimResult:
    pairs = [(a, b) for a, b in permutations(losses, 2) if losses[a] <= LOWER_LOSS_RATIO * losses[b] != 0]
    if not pairs:
        return EnvClaimResult(Verdict.INCONCLUSIVE, "no model's loss is clearly lower than another's")
    inversions, agreements = [], []
    weights: dict[PolicyId, float] = defaultdict(float)
    for lower, higher in ((PolicyId(env, a), PolicyId(env, b)) for a, b in pairs):
        measure = f"planning advantage of {higher.model} over lower-loss {lower.model}"
        inversions.append(Check(measure, planning.estimate_advantage(higher, lower), MARGIN))
        agreements.append(Check(measure, planning.estimate_advantage(lower, higher), MARGIN))
        weights[higher] += 1 / len(pairs)
        weights[lower] -= 1 / len(pairs)
    # One inversion supports the claim, so the level is corrected for the number of pairs.
    inversions = [replace(check, hold_level=compute_bonferroni_level(len(pairs))) for check in inversions]
    if present := [check for check in inversions if check.holds]:
        verdict, reason = (
            Verdict.SUPPORTED,
            f"a lower-loss model plans worse in {len(present)} of {len(pairs)} pairs",
        )
    elif all(check.holds for check in agreements):
        verdict, reason = Verdict.CONTRADICTED, "in every pair, the model with lower loss plans better"
    else:
        verdict = Verdict.INCONCLUSIVE
        reason = (
            inversions[0].insufficiency_reason
            or "no lower-loss model clearly plans worse, nor do all plan better"
        )
    return EnvClaimResult(verdict, reason, planning.estimate_contrast(weights).compute_effect(), inversions)


def evaluate_decoupling(analysis: CellAnalysis, env: str, loss_column: str) -> EnvClaimResult | None:
    """Test whether some model with a lower `loss_column` has a worse planning score than another.

    The effect size is the planning advantage of the higher-loss model, averaged over all pairs.
    """
    data, names = analysis.data, analysis.data.sweep.trained_model_names
    if env not in data.simulated_envs or len(names) < 2:
        return None
    if reason := _describe_unfinished(analysis.planning, (PolicyId(env, name) for name in names)):
        return EnvClaimResult(Verdict.INCONCLUSIVE, reason)
    losses = {name: data.get_final_losses(env, name)[loss_column].dropna() for name in names}
    if missing_names := [name for name, values in losses.items() if values.empty]:
        return EnvClaimResult(Verdict.INCONCLUSIVE, f"{missing_names[0]} has no final validation loss")
    return _decide_decoupling(
        analysis.planning, env, {name: values.mean() for name, values in losses.items()}
    )
