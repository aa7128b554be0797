import numpy as np
import pytest

from rayprh.metrics import estimate_probe_scores
from rayprh.metrics.probes import RELATIVE_PENALTIES


@pytest.mark.parametrize("feature_dim", [8, 150])
def test_probe_score_matches_scikit_learn(feature_dim):
    from sklearn.linear_model import RidgeCV
    from sklearn.metrics import r2_score
    from sklearn.preprocessing import scale

    rng = np.random.default_rng(0)
    x, episodes = scale(rng.standard_normal((100, feature_dim))), np.arange(100) // 4
    y = x[:, :2] * [1, 50] + rng.standard_normal((100, 2)) * [0.5, 100]
    predictions = np.empty_like(y)
    for fold in range(5):
        is_test = episodes % 5 == fold
        mean_eigenvalue = 80 * x[~is_test].var(axis=0).sum() / min(79, feature_dim)
        probe = RidgeCV(RELATIVE_PENALTIES * mean_eigenvalue, alpha_per_target=True)
        predictions[is_test] = probe.fit(x[~is_test], y[~is_test]).predict(x[is_test])
    assert estimate_probe_scores(x, {"y": y}, episodes)["y"].value == pytest.approx(
        r2_score(y, predictions), abs=1e-6
    )


def test_probe_cannot_memorize_episodes():
    rng = np.random.default_rng(1)
    episodes = np.arange(40).repeat(5)
    x, y = rng.standard_normal((40, 64))[episodes], rng.standard_normal((40, 1))[episodes]
    assert estimate_probe_scores(x, {"y": y})["y"].value > 0.99
    assert estimate_probe_scores(x, {"y": y}, episodes)["y"].value < 0.1


def test_constant_features_have_nonpositive_r2_and_constant_target_is_nan():
    targets = {"variable": np.random.default_rng(2).standard_normal((50, 2)), "constant": np.ones((50, 2))}
    scores = estimate_probe_scores(np.ones((50, 3)), targets)
    assert -0.2 < scores["variable"].value <= 0
    assert np.isnan(scores["constant"].value)
