"""Regression metrics, unscaled, and their influence functions."""

import numpy as np
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import r2_score, root_mean_squared_error

from t2t_mtl.metrics.influence import compute_weighted_ranks
from t2t_mtl.metrics.predictions import NumericPredictions


def compute_pearson(predictions: NumericPredictions) -> float:
    return pearsonr(predictions.references, predictions.imputed_values).statistic


def compute_pearson_influence(predictions: NumericPredictions) -> np.ndarray:
    return _compute_correlation_influence(predictions.references, predictions.imputed_values)


def compute_spearman(predictions: NumericPredictions) -> float:
    return spearmanr(predictions.references, predictions.imputed_values).statistic


def compute_spearman_influence(predictions: NumericPredictions) -> np.ndarray:
    row_count = len(predictions.references)
    uniform_weights = np.full(row_count, 1 / row_count)
    reference_ranks = compute_weighted_ranks(predictions.references, uniform_weights)
    predicted_ranks = compute_weighted_ranks(predictions.imputed_values, uniform_weights)
    correlation = np.mean(_standardize_values(reference_ranks) * _standardize_values(predicted_ranks))
    influences = _compute_correlation_influence(reference_ranks, predicted_ranks)
    # A row also increases the rank of every row with a larger value.
    for ranks, other_ranks in [(reference_ranks, predicted_ranks), (predicted_ranks, reference_ranks)]:
        residuals = _standardize_values(other_ranks) - correlation * _standardize_values(ranks)
        influences += compute_weighted_ranks(-ranks, residuals / (row_count * ranks.std()))
    return influences


def compute_r2(predictions: NumericPredictions) -> float | None:
    if predictions.has_constant_references:
        return None
    return r2_score(predictions.references, predictions.imputed_values)


def compute_r2_influence(predictions: NumericPredictions) -> np.ndarray:
    references = predictions.references
    squared_errors = np.square(references - predictions.imputed_values)
    squared_deviations = np.square(references - references.mean())
    variance = squared_deviations.mean()
    return (squared_deviations * squared_errors.mean() / variance - squared_errors) / variance


def compute_rmse(predictions: NumericPredictions) -> float:
    return root_mean_squared_error(predictions.references, predictions.imputed_values)


def compute_rmse_influence(predictions: NumericPredictions) -> np.ndarray:
    squared_errors = np.square(predictions.references - predictions.imputed_values)
    rmse = np.sqrt(squared_errors.mean())
    return squared_errors / (2 * rmse) if rmse else squared_errors


def _standardize_values(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def _compute_correlation_influence(first_values: np.ndarray, second_values: np.ndarray) -> np.ndarray:
    first_z_scores = _standardize_values(first_values)
    second_z_scores = _standardize_values(second_values)
    products = first_z_scores * second_z_scores
    return products - np.mean(products) * (first_z_scores**2 + second_z_scores**2) / 2
