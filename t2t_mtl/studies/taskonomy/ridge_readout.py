"""Readouts for classification and regression targets: ridge regression on pooled hidden states."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.linear_model import RidgeCV

RELATIVE_PENALTIES = np.logspace(-2, 3, 11)
"""The candidate L2 penalties for standardized features, as multiples of the feature count."""
MAX_INVERSE_TEMPERATURE = 30
_STANDARD_DEVIATION_EPSILON = 1e-12


def compute_regression_losses(
    features: np.ndarray, targets: np.ndarray, *, train_row_count: int, target_scale: float
) -> np.ndarray:
    """Fit on the first `train_row_count` rows, and return the other rows' squared errors.

    `features` has the shape `[row_count, feature_count]`. The errors are in units of `target_scale`.
    """
    scaled_targets = targets[:, None] / target_scale
    _, predictions = _fit_ridge(features, scaled_targets[:train_row_count])
    return np.square(predictions - scaled_targets[train_row_count:]).squeeze(1)


def compute_classification_losses(
    features: np.ndarray, labels: np.ndarray, *, train_row_count: int, class_count: int
) -> np.ndarray:
    """Fit the one-hot labels of the first `train_row_count` rows, and return the other rows' log losses.

    The softmax temperature is fitted on the leave-one-out predictions of the training rows.
    """
    train_labels = labels[:train_row_count].astype(int)
    ridge, logits = _fit_ridge(features, np.eye(class_count)[train_labels])
    leave_one_out_logits = ridge.cv_results_[..., ridge.alphas.tolist().index(ridge.alpha_)]
    return compute_calibrated_losses(
        logits,
        labels[train_row_count:],
        calibration_logits=leave_one_out_logits,
        calibration_labels=train_labels,
    )


def compute_calibrated_losses(
    logits: np.ndarray, labels: np.ndarray, *, calibration_logits: np.ndarray, calibration_labels: np.ndarray
) -> np.ndarray:
    """Return each row's log loss after temperature scaling on the calibration rows.

    Without it, an overconfident model would beat a better one on every row that both classify correctly.
    """
    result = minimize_scalar(
        lambda inverse_temperature: _compute_log_losses(
            calibration_logits * inverse_temperature, calibration_labels
        ).mean(),
        bounds=(0, MAX_INVERSE_TEMPERATURE),
    )
    return _compute_log_losses(logits * result.x, labels)


def _compute_log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -log_softmax(logits, axis=1)[np.arange(len(logits)), labels.astype(int)]


def _fit_ridge(features: np.ndarray, train_targets: np.ndarray) -> tuple[RidgeCV, np.ndarray]:
    """Fit the first rows of `features` to `train_targets`, selecting the penalty by leave-one-out error.

    Returns the model and its `[held_out_row_count, output_count]` predictions for the remaining rows.
    """
    train_row_count, output_count = train_targets.shape
    feature_means = features[:train_row_count].mean(axis=0, dtype=np.float64)
    feature_scales = features[:train_row_count].std(axis=0) + _STANDARD_DEVIATION_EPSILON
    standardized_features = (features - feature_means) / feature_scales
    # With an explicit scorer, `cv_results_` holds the leave-one-out predictions instead of their errors.
    ridge = RidgeCV(
        RELATIVE_PENALTIES * features.shape[1], scoring=_compute_negative_mse, store_cv_results=True
    )
    ridge.fit(standardized_features[:train_row_count], train_targets)
    return ridge, ridge.predict(standardized_features[train_row_count:]).reshape(-1, output_count)


def _compute_negative_mse(identity_model: object, predictions: np.ndarray, targets: np.ndarray) -> float:
    """Score `predictions`, which `RidgeCV` passes to a scorer as the features of an identity model."""
    return -np.square(predictions - targets).mean()
