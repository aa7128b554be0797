"""The two tests of whether models share learned dynamics, as functions of one estimate per training seed.

All lists of estimates that a function receives come from the same episodes, with seeds in the same order.
"""

from collections.abc import Mapping, Sequence

from rayprh.analysis.claims.decision_rules import Check, EnvClaimResult, decide_verdict
from rayprh.analysis.statistics import average_estimates, combine_seed_estimates
from rayprh.metrics import Estimate

CEILING_FRACTION = 0.2  # The margin, as a fraction of the alignment between two seeds of the anchor.
MIN_DYNAMICS_MARGIN = 0.005  # At k = 10, one neighbor in 20 samples. Used if the upper bound is near 0.
INTERCHANGE_MARGIN = 0.05  # Of the action's effect on the prediction.
TRAINED_CONDITION = "trained"


def compute_dynamics_margin(ceiling: Sequence[Estimate]) -> float:
    """Return the minimum effect size, from `ceiling`: the alignment between two seeds of the anchor."""
    return max(MIN_DYNAMICS_MARGIN, CEILING_FRACTION * average_estimates(ceiling).value if ceiling else 0)


def _check_excess(
    measure: str, trained: Sequence[Estimate], control: Sequence[Estimate], margin: float
) -> Check:
    if len(control) != len(trained):
        return Check(
            measure, margin=margin, missing=f"the control has {len(control)} of {len(trained)} seeds"
        )
    return Check(
        measure, combine_seed_estimates([a - b for a, b in zip(trained, control, strict=True)]), margin
    )


def build_dynamics_checks(
    trained: Sequence[Estimate],
    untrained: Sequence[Estimate],
    shuffled: Sequence[Estimate],
    ceiling: Sequence[Estimate],
    measure: str = "dynamics alignment",
) -> list[Check]:
    """Return the checks of `evaluate_dynamics_alignment`, with `measure` in their names."""
    margin = compute_dynamics_margin(ceiling)
    checks = [
        Check(measure, combine_seed_estimates(trained), margin),
        _check_excess(f"{measure}, minus that of untrained models", trained, untrained, margin),
    ]
    if shuffled:
        checks.append(
            _check_excess(f"{measure}, minus that with shuffled actions", trained, shuffled, margin)
        )
    return checks


def evaluate_dynamics_alignment(
    trained: Sequence[Estimate],
    untrained: Sequence[Estimate],
    shuffled: Sequence[Estimate],
    ceiling: Sequence[Estimate],
) -> EnvClaimResult:
    """Test whether the dynamics alignment of two models is present, and exceeds that of their controls.

    Args:
        trained: Dynamics alignment of the trained pair.
        untrained: Of the pair at epoch 0.
        shuffled: Of the pair trained on shuffled actions. Empty if the study has no such control.
        ceiling: Of any number of pairs of differently seeded runs of the anchor. It sets the margin.
    """
    return decide_verdict(build_dynamics_checks(trained, untrained, shuffled, ceiling))


def evaluate_interchange(by_condition: Mapping[str, Sequence[Estimate]]) -> EnvClaimResult:
    """Test whether the interchange score of the "trained" front model exceeds that of every control.

    The effect size is the excess over the mean of the controls.
    """
    trained = by_condition.get(TRAINED_CONDITION)
    controls = {name: values for name, values in by_condition.items() if name != TRAINED_CONDITION}
    if not trained or not controls:
        return decide_verdict(
            [Check("interchange score", missing="the trained front or its controls are missing")]
        )
    checks = [
        _check_excess(f"interchange score, minus the {name} control's", trained, values, INTERCHANGE_MARGIN)
        for name, values in controls.items()
    ]
    control_means = [average_estimates(values) for values in zip(*controls.values(), strict=False)]
    return decide_verdict(checks)._replace(effect=_check_excess("", trained, control_means, 0).effect)
