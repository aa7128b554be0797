"""False verdict rates over simulated studies with three seeds, from tables to verdicts.

Sampling errors are larger than the margins, so that the margins alone cannot control the error rates.
"""

from collections import Counter

import pytest
from analysis.synthetic_run import INTERCHANGE_SCORES, SyntheticRun, create_sweep

from rayprh.analysis.claims import Verdict, alignment, dynamics, evaluate_claims

# Above this fraction of 200 studies, a true rate of 5% has a probability under 3%.
MAX_FALSE_RATE = 0.08
SWEEP = create_sweep(
    seeds=[0, 1, 2],
    train={"epochs": 2},
    plan={"tasks": 30, "replans": 1, "baselines": []},
    stitch={"pairs": [{"front": "dinov2-s", "back": "siglip"}], "controls": [], "seeds": 3},
    controls={"without_proprio_cost": False},
)


def simulate_study(seed, alignment_increase, dynamics_alignment, interchange_excess):
    """All models have equal success rates, and the true retention is at its threshold."""

    def get_mean(a, b):
        is_vit_pair = a[2] == b[2] == "predictor" and a[0] != "resnet18"
        return 0.4 + alignment_increase * (is_vit_pair and a[3] == 2)

    run = SyntheticRun(SWEEP, seed).add_sampled_alignment(get_mean, std=0.03).add_training()
    run.add_dynamics(dict.fromkeys(("dinov2-s", "siglip"), dynamics_alignment), std=0.04)
    run.add_interchange(
        dict.fromkeys(INTERCHANGE_SCORES, 0.3) | {"trained": 0.3 + interchange_excess}, std=0.05
    )
    run.add_planning(dict.fromkeys(SWEEP.encoders, 0.85) | {"stitch": 0.7 * 0.85**2}, seed_std=0.06)
    return evaluate_claims(run.analyze())


def measure_verdict_rates(verdict, study_count, *effects):
    results = (result for seed in range(study_count) for result in simulate_study(seed, *effects))
    counts = Counter()
    for test, overall, _ in results:
        counts[f"{test.claim} {test.question}"] += overall.verdict is verdict
    return {name: count / study_count for name, count in counts.items()}


@pytest.mark.slow
def test_false_support_rate_is_bounded_under_null():
    rates = measure_verdict_rates(Verdict.SUPPORTED, 200, 0, 0, 0)
    print(rates)
    assert len(rates) == 12 and 0 < max(rates.values()) <= MAX_FALSE_RATE


@pytest.mark.slow
def test_false_contradiction_rate_is_bounded_at_margins():
    margins = alignment.MARGIN, dynamics.CEILING_FRACTION * 0.2, dynamics.INTERCHANGE_MARGIN
    rates = measure_verdict_rates(Verdict.CONTRADICTED, 200, *margins)
    print(rates)
    assert len(rates) == 12 and 0 < max(rates.values()) <= MAX_FALSE_RATE


def test_large_effects_in_the_same_simulation_are_supported():
    rates = measure_verdict_rates(Verdict.SUPPORTED, 3, 0.4, 0.5, 0.6)
    names = ("vit_converges replication", "vit_converges specificity", "strong_models_stitch specificity")
    assert [rates[name] for name in names] == [1, 1, 1]
