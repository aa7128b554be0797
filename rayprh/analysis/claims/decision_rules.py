"""Decision rules that map statistics to verdicts. Including zero in an interval does not show absence."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple, Protocol

from rayprh.analysis.statistics import LEVEL, Effect, Statistic, average_env_effects

MIN_SEED_COUNT = 3
MIN_UNIT_COUNT = 10  # Held-out episodes or planning tasks.


class Verdict(StrEnum):
    """The result of testing a claim."""

    SUPPORTED = "supported"
    CONTRADICTED = "contradicted"
    INCONCLUSIVE = "inconclusive"


class IntervalEstimator(Protocol):
    """An estimate that has an interval at any confidence level."""

    @property
    def unit_count(self) -> int: ...

    @property
    def seed_count(self) -> int: ...

    def compute_effect(self, level: float = LEVEL) -> Effect: ...


def compute_bonferroni_level(test_count: int) -> float:
    """Return the Bonferroni confidence level for each of `test_count` tests."""
    return 1 - (1 - LEVEL) / max(1, test_count)


@dataclass(frozen=True)
class Check:
    """One condition of a claim: that an effect is present, or that it is absent.

    An effect is present if its lower bound exceeds `threshold` and its value is >= `margin`. It is
    absent if its upper bound is less than `margin`. It cannot be both, and may be neither.

    Attributes:
        measure: What the effect measures.
        estimator: The effect.
        margin: The minimum effect size.
        threshold: The value under the null hypothesis.
        expects_absence: Whether the claim requires the effect to be absent.
        is_decisive: Whether a failure contradicts the claim. Otherwise the check is only a precondition.
        missing: Which data are missing, if any.
        hold_level: The confidence level at which the check passes.
        fail_level: The confidence level at which it fails.
    """

    measure: str
    estimator: IntervalEstimator = field(default_factory=Statistic)
    margin: float = 0.0
    threshold: float = 0.0
    expects_absence: bool = False
    is_decisive: bool = True
    missing: str = ""
    hold_level: float = LEVEL
    fail_level: float = LEVEL

    @property
    def effect(self) -> Effect:
        """The estimate with its uncorrected 95% interval."""
        return self.estimator.compute_effect()

    @property
    def has_too_few_seeds(self) -> bool:
        """Whether the effect was measured, but on fewer than `MIN_SEED_COUNT` training seeds."""
        return 0 < self.estimator.seed_count < MIN_SEED_COUNT

    @property
    def insufficiency_reason(self) -> str:
        """Why the check can neither pass nor fail regardless of its effect, or ""."""
        seed_count, unit_count = self.estimator.seed_count, self.estimator.unit_count
        if self.missing or not seed_count:
            return self.missing or "not measured"
        if self.has_too_few_seeds:
            return f"a verdict needs {MIN_SEED_COUNT} training seeds, and this has {seed_count}"
        if unit_count < MIN_UNIT_COUNT:
            return f"a verdict needs {MIN_UNIT_COUNT} episodes or tasks, and this has {unit_count}"
        return ""

    def _test_effect(self, for_absence: bool, level: float) -> bool:
        if self.insufficiency_reason:
            return False
        value, low, high = self.estimator.compute_effect(level)
        return high < self.margin if for_absence else low > self.threshold and value >= self.margin

    @property
    def holds(self) -> bool:
        """Whether the data show what the claim requires."""
        return self._test_effect(self.expects_absence, self.hold_level)

    @property
    def fails(self) -> bool:
        """Whether the data show the opposite."""
        return self._test_effect(not self.expects_absence, self.fail_level)

    @property
    def outcome(self) -> str:
        """One of "holds", "fails", "missing" (no estimate) and "open"."""
        return (
            "holds"
            if self.holds
            else "fails"
            if self.fails
            else "open"
            if self.effect.is_known
            else "missing"
        )

    @property
    def requirement(self) -> str:
        """What the claim requires of the effect, as text."""
        return f"under {self.margin:.2g}" if self.expects_absence else f"{self.margin:.2g} or more"

    def __str__(self) -> str:
        if reason := self.insufficiency_reason:
            return f"{self.measure}: {reason}" if self.missing else reason
        predicate = "is" if self.holds else "is not" if self.fails else "is not shown to be"
        return f"{self.measure} ({self.effect:.3f}) {predicate} {self.requirement}"


class EnvClaimResult(NamedTuple):
    """A verdict with its `reason`, the test's prespecified `effect` size, and its `checks`."""

    verdict: Verdict
    reason: str
    effect: Effect = Effect()
    checks: Sequence[Check] = ()

    @property
    def has_too_few_seeds(self) -> bool:
        """Whether every measured check has fewer than `MIN_SEED_COUNT` training seeds."""
        measured = [check for check in self.checks if check.estimator.seed_count]
        return bool(measured) and all(check.has_too_few_seeds for check in measured)


def decide_verdict(checks: Sequence[Check]) -> EnvClaimResult:
    """Return the verdict of a claim that requires all of `checks`. The first one is the effect size.

    The claim is supported if every check passes, which needs no correction (an intersection-union test).
    It is contradicted if any decisive check fails, at a level corrected for their number.
    """
    fail_level = compute_bonferroni_level(sum(check.is_decisive for check in checks))
    checks = [replace(check, fail_level=fail_level) for check in checks]
    if failed := [check for check in checks if check.is_decisive and check.fails]:
        verdict, reason = Verdict.CONTRADICTED, str(failed[0])
    elif unmet := [check for check in checks if not check.holds]:
        verdict, reason = (
            Verdict.INCONCLUSIVE,
            str(max(unmet, key=lambda check: bool(check.insufficiency_reason))),
        )
    else:
        verdict, reason = Verdict.SUPPORTED, "every check holds"
    return EnvClaimResult(verdict, reason, checks[0].effect, checks)


def combine_env_results(results: Mapping[str, EnvClaimResult]) -> EnvClaimResult:
    """Return the verdict of more than half of the environments, if none gives the opposite.

    Environments with too few seeds are excluded, unless all have too few. `results` must not be empty.
    """
    included = {env: result for env, result in results.items() if not result.has_too_few_seeds} or results
    first = next(iter(included.values()))
    if len(results) == 1:
        return first
    effect = average_env_effects([result.effect for result in included.values() if result.effect.is_known])
    if first.has_too_few_seeds:
        return first._replace(effect=effect)
    counts = Counter(result.verdict for result in included.values())
    decided = counts.keys() - {Verdict.INCONCLUSIVE}
    verdict = decided.pop() if len(decided) == 1 else Verdict.INCONCLUSIVE
    if 2 * counts[verdict] <= len(included):
        verdict = Verdict.INCONCLUSIVE
    reasons = [
        f"{kind} in {', '.join(env for env, result in included.items() if result.verdict is kind)}"
        for kind in Verdict
        if counts[kind]
    ]
    checks = (check for result in included.values() for check in result.checks)
    if verdict is Verdict.CONTRADICTED and (
        measures := Counter(check.measure for check in checks if check.is_decisive and check.fails)
    ):
        reasons.append(f"the check that fails most often is the {measures.most_common(1)[0][0]}")
    if excluded := [env for env in results if env not in included]:
        reasons.append(f"too few seeds in {', '.join(excluded)}")
    return EnvClaimResult(verdict, "; ".join(reasons), effect)
