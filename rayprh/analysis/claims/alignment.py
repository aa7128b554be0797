"""The claims about alignment: each by the paper's measurement, and by dynamics alignment.

Every test returns None if the sweep lacks the models or measurements that it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps

from rayprh import tables
from rayprh.analysis.alignment_results import (
    FIRST_TRAINED_EPOCH,
    SHUFFLED_ACTIONS,
    AlignmentResults,
    Contrast,
    MissingComparisonError,
    RepresentationId,
    subtract_contrasts,
)
from rayprh.analysis.claims.decision_rules import Check, EnvClaimResult, decide_verdict
from rayprh.analysis.claims.dynamics import build_dynamics_checks
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import EncoderFamily
from rayprh.analysis.statistics import average_estimates, combine_seed_estimates
from rayprh.metrics import Estimate

MARGIN = 0.03  # The minimum effect size in m-kNN: at k = 10, one neighbor in three of ten samples.


def build_check(results: AlignmentResults, measure: str, contrast: Contrast, margin: float = MARGIN) -> Check:
    """Return the check that `contrast` is present, over the seeds that have all of its terms."""
    try:
        contrast(results.seeds[0])
    except MissingComparisonError as error:
        return Check(measure, margin=margin, missing=str(error))
    return Check(measure, combine_seed_estimates(results.collect_estimates(contrast)), margin)


def check_increase(
    results: AlignmentResults, models: Sequence[str], anchor: str, group: str = "ViTs"
) -> Check:
    """Return the check that the m-kNN of `models` with the trained `anchor` increases after epoch 1."""
    return build_check(
        results, f"increase of {group} toward {anchor}", results.build_increase(models, anchor)
    )


def check_dynamics(
    results: AlignmentResults, models: Sequence[str], anchor: str, group: str = "ViTs"
) -> list[Check]:
    """Return the checks that `models` have dynamics alignment with `anchor` that exceeds their controls'."""
    trained, untrained, shuffled = (
        results.collect_estimates(results.build_dynamics(models, anchor, condition))
        for condition in ("trained", "untrained", SHUFFLED_ACTIONS)
    )
    measure = f"dynamics alignment of {group} with {anchor}"
    checks = build_dynamics_checks(
        trained, untrained, shuffled, results.get_dynamics_upper_bound(anchor), measure
    )
    if results.data.find_incomplete_jobs(tables.DYNAMICS, env=results.env):  # A control may be among them.
        return [replace(check, missing="some comparisons are unfinished") for check in checks]
    return checks


class ModelGroups:
    """The models of one environment by their role in the claims. `anchors` contains only ViTs."""

    def __init__(self, analysis: CellAnalysis, env: str) -> None:
        data = analysis.data
        self.sweep, self.results = data.sweep, analysis.alignment[env]
        self.vits, self.resnets = (
            [name for name in data.sweep.trained_model_names if data.get_family(name) is family]
            for family in (EncoderFamily.VIT, EncoderFamily.RESNET)
        )
        self.anchors = [name for name in analysis.planning.list_anchors(env) if name in self.vits]

    def get_compared_vits(self, anchor: str) -> list[str]:
        """Return the ViTs other than `anchor`."""
        return [name for name in self.vits if name != anchor]

    def check_difference(
        self, anchor: str, epoch: int | None = None, models: Sequence[str] = ()
    ) -> list[Check]:
        """Return the check that ViTs have higher m-kNN with `anchor` than ResNet; none without a ResNet.

        `epoch` defaults to the final one. `models`, if given, restricts both groups.
        """
        vits, resnets = (
            [name for name in group if not models or name in models]
            for group in (self.get_compared_vits(anchor), self.resnets)
        )
        if not resnets:
            return []
        contrasts = (self.results.build_anchored(group, anchor, epoch) for group in (vits, resnets))
        measure = f"m-kNN difference of ViTs and ResNet, with {anchor}" + (
            f" at epoch {epoch}" if epoch else ""
        )
        return [build_check(self.results, measure, subtract_contrasts(*contrasts))]


type _GroupTest = Callable[[ModelGroups, list[str], str], Sequence[Check]]


def _define_test(
    uses_dynamics: bool,
) -> Callable[[_GroupTest], Callable[[CellAnalysis, str], EnvClaimResult | None]]:
    """Wrap a function from (groups, ViTs other than the anchor, anchor) to checks as a claim test."""

    def decorate(build_checks: _GroupTest) -> Callable[[CellAnalysis, str], EnvClaimResult | None]:
        @wraps(build_checks)
        def evaluate_claim(analysis: CellAnalysis, env: str) -> EnvClaimResult | None:
            groups = ModelGroups(analysis, env)
            is_measured = (
                groups.results.has_dynamics
                if uses_dynamics
                else groups.sweep.train.epochs > FIRST_TRAINED_EPOCH
            )
            if not is_measured or not groups.anchors or len(groups.vits) < 2:
                return None
            checks = build_checks(groups, groups.get_compared_vits(groups.anchors[0]), groups.anchors[0])
            return decide_verdict(checks) if checks else None

        return evaluate_claim

    return decorate


@_define_test(uses_dynamics=False)
def evaluate_convergence(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require the increase of the ViTs' m-kNN with the trained anchor."""
    return [check_increase(groups.results, vits, anchor)]


@_define_test(uses_dynamics=True)
def evaluate_convergence_dynamics(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require the ViTs' dynamics alignment with the anchor."""
    return check_dynamics(groups.results, vits, anchor)


@_define_test(uses_dynamics=False)
def evaluate_resnet_gap(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require that ResNet's m-kNN does not increase and is below the ViTs', given that theirs increases."""
    if not groups.resnets:
        return []
    return [
        replace(check_increase(groups.results, groups.resnets, anchor, "ResNet"), expects_absence=True),
        *groups.check_difference(anchor),
        replace(check_increase(groups.results, vits, anchor), is_decisive=False),
    ]


@_define_test(uses_dynamics=True)
def evaluate_resnet_gap_dynamics(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require that ResNet has no dynamics alignment, given that the ViTs have."""
    if not groups.resnets:
        return []
    return [
        replace(check_dynamics(groups.results, groups.resnets, anchor, "ResNet")[0], expects_absence=True),
        *(replace(check, is_decisive=False) for check in check_dynamics(groups.results, vits, anchor)),
    ]


@_define_test(uses_dynamics=False)
def evaluate_inheritance(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require an increase that exceeds the increase in each predictor's m-kNN with its encoder."""
    results, get_encoder = groups.results, RepresentationId.from_encoder

    def estimate_drift(seed: int) -> Estimate:
        return average_estimates(
            [
                results.get_estimate(results.get_final(model), get_encoder(model), seed)
                - results.get_estimate(RepresentationId(model, FIRST_TRAINED_EPOCH), get_encoder(model), seed)
                for model in vits
            ]
        )

    beyond_drift = subtract_contrasts(results.build_increase(vits, anchor), estimate_drift)
    checks = [
        build_check(results, "increase minus the drift toward own encoders", beyond_drift),
        check_increase(results, vits, anchor),
    ]
    # Predictors more aligned than their encoders cannot have inherited all of their alignment.
    encoders = results.build_mean([get_encoder(model) for model in vits], get_encoder(anchor))
    excess = build_check(results, "", subtract_contrasts(results.build_anchored(vits, anchor), encoders))
    return [replace(check, is_decisive=excess.fails) for check in checks]


@_define_test(uses_dynamics=True)
def evaluate_inheritance_dynamics(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require dynamics alignment that exceeds that of untrained predictors on the same encoders."""
    trained, beyond_untrained, *_ = check_dynamics(groups.results, vits, anchor)
    return [beyond_untrained, trained]


@_define_test(uses_dynamics=False)
def evaluate_other_anchors(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require the increase, and higher m-kNN than ResNet, with every other ViT anchor."""
    return [
        check
        for other in groups.anchors[1:]
        for check in (
            check_increase(groups.results, groups.get_compared_vits(other), other),
            *groups.check_difference(other),
        )
    ]


@_define_test(uses_dynamics=True)
def evaluate_other_anchors_dynamics(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require dynamics alignment with every other ViT anchor."""
    return [
        check
        for other in groups.anchors[1:]
        for check in check_dynamics(groups.results, groups.get_compared_vits(other), other)
    ]


@_define_test(uses_dynamics=False)
def evaluate_longer_training(groups: ModelGroups, vits: list[str], anchor: str) -> list[Check]:
    """Require the increase, and higher m-kNN than ResNet, at the last of `train.later_epochs`."""
    train, results = groups.sweep.train, groups.results
    last_epoch = max(train.later_epochs, default=0)
    continued = [name for name in vits if not train.later_encoders or name in train.later_encoders]
    if last_epoch <= train.epochs or not continued:
        return []
    increase = results.build_increase(continued, anchor, end_epoch=last_epoch)
    return [
        build_check(results, f"increase of ViTs toward {anchor} by epoch {last_epoch}", increase),
        *groups.check_difference(anchor, last_epoch, train.later_encoders),
    ]
