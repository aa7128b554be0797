import numpy as np
import pytest
from analysis import synthetic_alignment as scenarios
from analysis.synthetic_run import SyntheticRun, create_sweep

from rayprh.analysis.claims import CLAIM_TESTS, Check, EnvClaimResult, Question, Verdict, evaluate_claims
from rayprh.analysis.claims.decision_rules import combine_env_results, decide_verdict
from rayprh.analysis.statistics import Effect, Statistic

SUPPORTED, CONTRADICTED, INCONCLUSIVE = Verdict
REPLICATION, SPECIFICITY = Question


def create_run(**overrides):
    return SyntheticRun(create_sweep(**{"seeds": [0, 1, 2]} | overrides))


def evaluate_claim(run, claim, question=REPLICATION, env="wall"):
    test = next(test for test in CLAIM_TESTS if (test.claim, test.question) == (claim, question))
    return test.evaluate(run.analyze(), env)


def create_increasing_alignment_run(vit_slope, resnet_slope, **overrides):
    """m-kNN with another predictor increases by the slope per epoch; all else is constant."""

    def get_mean(a, b):
        slope = resnet_slope if a[0] == "resnet18" else vit_slope
        return 0.2 + 0.2 * (a[0] != "resnet18") + slope * a[3] if a[2] == b[2] == "predictor" else 0.3

    return create_run(**overrides).add_sampled_alignment(get_mean)


@pytest.mark.parametrize("claim", ["vit_converges", "resnet_does_not", "not_inherited", "robust"])
def test_increasing_vit_and_constant_resnet_alignment_replicate(claim):
    assert evaluate_claim(create_increasing_alignment_run(0.05, 0), claim).verdict == SUPPORTED


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [(scenarios.converge_vits, SUPPORTED), (scenarios.diverge_from_anchor, CONTRADICTED)],
)
def test_convergence_of_real_neighbor_graphs_is_detected(scenario, expected):
    run = create_run(encoders=["dinov2-s", "siglip"], align={}, train={"epochs": 3}).add_alignment(scenario)
    assert evaluate_claim(run, "vit_converges").verdict == expected


def test_increase_without_dynamics_replicates_but_is_not_specific():
    run = create_increasing_alignment_run(0.05, 0).add_dynamics({"siglip": 0, "dinov2-s": 0})
    assert evaluate_claim(run, "vit_converges").verdict == SUPPORTED
    assert evaluate_claim(run, "vit_converges", SPECIFICITY).verdict == CONTRADICTED


@pytest.mark.parametrize("claim", ["vit_converges", "resnet_does_not", "not_inherited", "robust"])
def test_dynamics_alignment_of_vits_alone_is_specific(claim):
    assert evaluate_claim(create_run().add_dynamics(), claim, SPECIFICITY).verdict == SUPPORTED


@pytest.mark.parametrize(
    "means",
    [{"siglip": -0.2}, {"untrained": 0.15}, {"shuffled_actions": 0.15}, {"siglip": 0.02}],
    ids=["reversed", "equal to untrained", "equal to shuffled", "a tenth of the ceiling"],
)
def test_dynamics_alignment_that_does_not_exceed_controls_contradicts(means):
    assert (
        evaluate_claim(create_run().add_dynamics(means), "vit_converges", SPECIFICITY).verdict == CONTRADICTED
    )


def test_incomplete_control_makes_dynamics_verdict_inconclusive():
    run = create_run().add_dynamics()
    run.tables["dynamics"] = [row for row in run.tables["dynamics"] if row["a_control"] is None]
    job = {"stage": "dynamics", "label": "", "status": "not run", "cause": "", "tables": ["dynamics"]}
    run.record["holes"] = [job | {"tags": {"env": "wall"}}]
    assert evaluate_claim(run, "vit_converges", SPECIFICITY).verdict == INCONCLUSIVE


def test_resnet_claim_is_inconclusive_if_no_vit_converges():
    run = create_increasing_alignment_run(0, 0).add_dynamics({"siglip": 0})
    assert [evaluate_claim(run, "resnet_does_not", question).verdict for question in Question] == [
        INCONCLUSIVE
    ] * 2


def test_resnet_claim_is_contradicted_if_resnet_converges():
    run = create_increasing_alignment_run(0.05, 0.05).add_dynamics({"resnet18": 0.15})
    assert [evaluate_claim(run, "resnet_does_not", question).verdict for question in Question] == [
        CONTRADICTED
    ] * 2


def test_predictors_that_return_to_similar_encoders_have_inherited_alignment():
    run = create_run(encoders=["dinov2-s", "siglip"], align={}, train={"epochs": 10, "keep": []})
    run.add_alignment(scenarios.return_to_encoders, encoder_state_weight=1)
    assert evaluate_claim(run, "not_inherited").verdict == CONTRADICTED


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
def test_fewer_than_three_seeds_give_estimates_and_no_verdict(seeds):
    run = (
        create_increasing_alignment_run(0.05, 0, seeds=seeds)
        .add_dynamics()
        .add_interchange()
        .add_training()
        .add_planning()
    )
    results = evaluate_claims(run.analyze())
    assert len(results) == len(CLAIM_TESTS)
    for _, overall, _ in results:
        assert (
            overall.verdict == INCONCLUSIVE
            and overall.effect.is_known
            and "3 training seeds" in overall.reason
        )


def test_nine_tasks_give_no_verdict():
    run = create_run(plan={"tasks": 9}).add_planning(dict.fromkeys(("dinov2-s", "siglip", "stitch"), 1))
    assert "needs 10 episodes or tasks" in evaluate_claim(run, "strong_models_stitch").reason


def test_missing_comparison_is_named():
    run = create_increasing_alignment_run(0.05, 0)
    run.tables["alignment"] = [row for row in run.tables["alignment"] if row["a_epoch"] != 1]
    result = evaluate_claim(run, "vit_converges")
    assert result.verdict == INCONCLUSIVE and "siglip at epoch 1 was not compared" in result.reason


def test_control_and_flattened_rows_do_not_change_the_papers_measurement():
    run = create_increasing_alignment_run(0.05, 0)
    expected = evaluate_claim(run, "vit_converges").effect
    variants = (
        {"a_control": "shuffled_actions", "b_control": "shuffled_actions"},
        {"pooling": "flatten"},
        {"pooling": "max"},
    )
    run.tables["alignment"] += [
        row | tags | {"value": 0.99} for row in run.tables["alignment"] for tags in variants
    ]
    assert evaluate_claim(run, "vit_converges").effect == expected


@pytest.mark.parametrize(
    ("encoder", "expected_claims"),
    [
        ("hf:facebook/dinov2-base", {"vit_converges", "not_inherited", "persists"}),
        ("random:siglip", set()),
        ("a.py:B", set()),
    ],
)
def test_inapplicable_claims_are_omitted(encoder, expected_claims):
    run = create_increasing_alignment_run(0.05, 0, encoders=["dinov2-s", encoder], align={}, stitch={})
    assert {result.test.claim for result in evaluate_claims(run.analyze())} == {
        *expected_claims,
        "loss_decouples",
    }


@pytest.mark.parametrize(
    ("success_rates", "expected"),
    [({}, SUPPORTED), ({"stitch": 0.2}, CONTRADICTED), ({"siglip": 0.4}, INCONCLUSIVE)],
)
def test_retention_verdict(success_rates, expected):
    assert (
        evaluate_claim(create_run().add_planning(success_rates), "strong_models_stitch").verdict == expected
    )


@pytest.mark.parametrize(("means", "expected"), [({}, SUPPORTED), ({"raw_action": 0.85}, CONTRADICTED)])
def test_interchange_must_exceed_every_control(means, expected):
    assert (
        evaluate_claim(create_run().add_interchange(means), "strong_models_stitch", SPECIFICITY).verdict
        == expected
    )


def test_unfinished_stitch_has_no_verdict():
    run = create_run().add_planning({"stitch": 0.5})
    run.tables["episodes"] = [
        row for row in run.tables["episodes"] if row["solved"] or row.get("control") != "none"
    ]
    result = evaluate_claim(run, "strong_models_stitch")
    assert result.verdict == INCONCLUSIVE and "unfinished" in result.reason


@pytest.mark.parametrize("env", ["wall", "rope"])
@pytest.mark.parametrize(
    ("resnet_losses", "resnet_success", "expected"),
    [
        ((0.1, 1), 0.3, [SUPPORTED, SUPPORTED]),
        ((0.9, 1), 0.3, [CONTRADICTED, CONTRADICTED]),
        ((0.1, 1), 0.9, [INCONCLUSIVE, INCONCLUSIVE]),
        ((0.009, 0.01), 0.3, [SUPPORTED, CONTRADICTED]),  # Its raw loss is lower only by its feature scale.
    ],
)
def test_decoupling_verdicts(env, resnet_losses, resnet_success, expected):
    run = create_run(worlds={env: {}}, encoders=["dinov2-s", "resnet18"], align={}, stitch={})
    run.add_training({"dinov2-s": (0.5, 1), "resnet18": resnet_losses}).add_planning(
        {"resnet18": resnet_success}
    )
    assert [evaluate_claim(run, "loss_decouples", question, env).verdict for question in Question] == expected


def test_decoupling_effect_is_the_mean_over_pairs():
    run = create_run(stitch={}).add_training().add_planning({"dinov2-s": 0.9, "siglip": 0.5, "resnet18": 0.7})
    result = evaluate_claim(run, "loss_decouples")
    assert len(result.checks) == 3
    assert result.effect.value == pytest.approx(np.mean([check.effect.value for check in result.checks]))


def test_contradiction_is_corrected_for_the_number_of_checks():
    marginal = Check("marginal", Statistic(0, 0.014, np.inf, unit_count=30, seed_count=3), margin=0.03)
    significant = Check("clear", Statistic(1, 0.01, np.inf, unit_count=30, seed_count=3), margin=0.03)
    assert decide_verdict([marginal]).verdict == CONTRADICTED
    assert decide_verdict([marginal, significant, significant]).verdict == INCONCLUSIVE


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([SUPPORTED, SUPPORTED, INCONCLUSIVE], SUPPORTED),
        ([CONTRADICTED, CONTRADICTED, INCONCLUSIVE], CONTRADICTED),
        ([SUPPORTED, SUPPORTED, CONTRADICTED], INCONCLUSIVE),
        ([SUPPORTED, INCONCLUSIVE], INCONCLUSIVE),
    ],
)
def test_overall_verdict_requires_majority_of_eligible_envs_and_no_opposite_verdict(verdicts, expected):
    one_seed = decide_verdict([Check("", Statistic(-1, 0.01, 29, unit_count=30, seed_count=1))])
    results = [*(EnvClaimResult(verdict, "", Effect(0.2, 0.1, 0.3)) for verdict in verdicts), *[one_seed] * 3]
    overall = combine_env_results({f"env{index}": result for index, result in enumerate(results)})
    assert overall.verdict == expected and overall.effect.value == pytest.approx(0.2)
