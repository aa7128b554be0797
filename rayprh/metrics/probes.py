"""Linear probes: ridge regression from features to targets, cross-validated by episode.

Shapes: N samples, D features, S target dimensions.
"""

from collections.abc import Mapping

import numpy as np

from rayprh.errors import InputError
from rayprh.metrics.features import Array, encode_groups, standardize_columns, validate_pair
from rayprh.metrics.jackknife import Estimate, estimate_explained_fraction
from rayprh.metrics.linear import compute_principal_components

FOLD_COUNT = 5
RELATIVE_PENALTIES = np.logspace(-6, 2, 9)  # Multiples of the mean eigenvalue of the Gram matrix.


def _predict_ridge(train_x: np.ndarray, train_y: np.ndarray, test_x: np.ndarray) -> np.ndarray:
    """Return (test rows, S) predictions, with each target's penalty selected by leave-one-out error."""
    x_mean, y_mean = train_x.mean(axis=0), train_y.mean(axis=0)
    x, y = train_x - x_mean, train_y - y_mean
    predictions = np.tile(y_mean, (len(test_x), 1))
    if not x.any():
        return predictions
    scores = compute_principal_components(x, min(x.shape))  # U S, for x = U S V^T.
    eigenvalues = np.square(scores).sum(axis=0)
    test_scores, covariances = (test_x - x_mean) @ (x.T @ scores / eigenvalues), scores.T @ y
    min_errors = np.full(y.shape[1], np.inf)
    for penalty in RELATIVE_PENALTIES * eigenvalues.mean():
        coefficients = covariances / (eigenvalues + penalty)[:, None]
        leverages = 1 / len(x) + np.square(scores) @ (1 / (eigenvalues + penalty))
        errors = np.square((y - scores @ coefficients) / (1 - leverages)[:, None]).sum(axis=0)
        has_lower_error = errors < min_errors
        min_errors[has_lower_error] = errors[has_lower_error]
        predictions[:, has_lower_error] = (
            y_mean[has_lower_error] + test_scores @ coefficients[:, has_lower_error]
        )
    return predictions


def estimate_probe_scores(
    features: Array, targets: Mapping[str, Array], episodes: "Array | None" = None
) -> dict[str, Estimate]:
    """Estimate each target's out-of-fold R squared, averaged over its non-constant dimensions.

    Args:
        features: (N, D) probe inputs.
        targets: (N, S) values to predict, by name.
        episodes: (N,) labels. An episode is never split between folds. None treats rows as independent.

    Returns:
        An estimate for each name. It is NaN for a constant target, or with one episode.

    Raises:
        InputError: `targets` is empty, a matrix is not finite, or the row counts differ.
    """
    if not targets:
        raise InputError("targets must contain at least one matrix")
    pairs = [validate_pair(features, target) for target in targets.values()]
    x = standardize_columns(pairs[0][0].astype(np.float64))
    blocks = [standardize_columns(target.astype(np.float64)) for _, target in pairs]
    y = np.hstack(blocks)
    groups = np.arange(len(x)) if episodes is None else encode_groups(episodes, len(x))
    residuals, folds = np.full_like(y, np.nan), groups % FOLD_COUNT
    for fold in np.unique(folds):
        if not (is_test := folds == fold).all():
            residuals[is_test] = y[is_test] - _predict_ridge(x[~is_test], y[~is_test], x[is_test])
    residual_blocks = np.split(residuals, np.cumsum([block.shape[1] for block in blocks])[:-1], axis=1)
    return {
        name: estimate_explained_fraction(np.square(errors).sum(axis=1), np.square(block).sum(axis=1), groups)
        for name, errors, block in zip(targets, residual_blocks, blocks, strict=True)
    }
