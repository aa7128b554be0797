"""Dynamics alignment and the interchange test on predictors trained in the synthetic environment.

Each must detect shared dynamics, and reject untrained, shuffled-action and reversed models.
"""

import functools

import pytest
from metrics.synthetic_env import (
    BACK_ENCODER,
    FRONT_ENCODER,
    measure_dynamics_alignment,
    measure_interchange,
    measure_mutual_knn,
    train_model,
)

from rayprh.analysis.claims.decision_rules import Verdict
from rayprh.analysis.claims.dynamics import evaluate_dynamics_alignment, evaluate_interchange

SEEDS = (1, 2, 3)
STEP_COUNT, SHORT_STEP_COUNT = 600, 300
CONTROL_CONDITIONS = ("untrained", "shuffled")


def get_front(condition, seed):
    return train_model(FRONT_ENCODER, condition, seed, STEP_COUNT)


def get_back(condition, seed):
    return train_model(BACK_ENCODER, condition, seed, STEP_COUNT)


def measure_pairs(front_condition, back_condition, measure=measure_dynamics_alignment):
    return [measure(get_front(front_condition, seed), get_back(back_condition, seed)) for seed in SEEDS]


@functools.cache
def measure_interchange_by_seed(condition):
    """The controls have another seed than the front, so that a control front is not compared with itself."""
    return [
        measure_interchange(
            get_front(condition, seed),
            get_back("trained", seed),
            {name: get_front(name, control_seed) for name in CONTROL_CONDITIONS},
        )
        for seed, control_seed in zip(SEEDS, (*SEEDS[1:], SEEDS[0]), strict=True)
    ]


def decide_interchange(condition, depth):
    scores = [by_depth[depth] for by_depth in measure_interchange_by_seed(condition)]
    return evaluate_interchange({name: [by_name[name] for by_name in scores] for name in scores[0]}).verdict


@pytest.fixture(scope="module")
def short_runs():
    """A back model and a front model of each condition, after a short training run with one seed."""
    conditions = ("trained", "reversed", *CONTROL_CONDITIONS)
    fronts = {name: train_model(FRONT_ENCODER, name, 0, SHORT_STEP_COUNT) for name in conditions}
    return train_model(BACK_ENCODER, "trained", 0, SHORT_STEP_COUNT), fronts


@pytest.mark.integration
def test_dynamics_alignment_separates_conditions_after_short_training(short_runs):
    back, fronts = short_runs
    scores = {name: measure_dynamics_alignment(front, back).value for name, front in fronts.items()}
    assert scores["trained"] > 0.1 and scores["reversed"] < -0.1
    assert max(abs(scores[name]) for name in CONTROL_CONDITIONS) < 0.2 * scores["trained"]


@pytest.mark.integration
def test_interchange_ranks_trained_front_first_after_short_training(short_runs):
    back, fronts = short_runs
    scores = measure_interchange(
        fronts["trained"], back, {k: v for k, v in fronts.items() if k != "trained"}
    )[3]
    assert all(
        (scores["trained"] - score).interval()[0] > 0.05 for k, score in scores.items() if k != "trained"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("front_condition", "back_condition", "expected"),
    [
        ("trained", "trained", Verdict.SUPPORTED),
        ("untrained", "trained", Verdict.CONTRADICTED),
        ("shuffled", "trained", Verdict.CONTRADICTED),
        ("reversed", "trained", Verdict.CONTRADICTED),
        ("untrained", "untrained", Verdict.CONTRADICTED),
        ("shuffled", "shuffled", Verdict.CONTRADICTED),
    ],
)
def test_dynamics_alignment_verdict(front_condition, back_condition, expected):
    anchors = [get_back("trained", seed) for seed in SEEDS]
    result = evaluate_dynamics_alignment(
        measure_pairs(front_condition, back_condition),
        measure_pairs("untrained", "untrained"),
        measure_pairs("shuffled", "shuffled"),
        [measure_dynamics_alignment(replicate, anchors[0], BACK_ENCODER) for replicate in anchors[1:]],
    )
    assert result.verdict == expected


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("condition", ["trained", "untrained", "shuffled", "reversed"])
def test_interchange_verdict(condition, depth):
    expected = Verdict.SUPPORTED if condition == "trained" else Verdict.CONTRADICTED
    assert decide_interchange(condition, depth) == expected


@pytest.mark.slow
def test_mutual_knn_is_higher_for_shuffled_actions_than_for_true_dynamics():
    trained, shuffled = (measure_pairs(name, name, measure_mutual_knn) for name in ("trained", "shuffled"))
    assert sum(shuffled).value > sum(trained).value
