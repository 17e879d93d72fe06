"""Classification metrics as fractions, and their influence functions."""

import numpy as np
from sklearn.metrics import f1_score, matthews_corrcoef, roc_auc_score

from t2t_mtl.metrics.influence import compute_weighted_ranks
from t2t_mtl.metrics.list_predictions import LabelSetPredictions
from t2t_mtl.metrics.predictions import ChoicePredictions, NumericPredictions


def compute_accuracy(predictions: NumericPredictions) -> float:
    return compute_accuracy_influence(predictions).mean()


def compute_accuracy_influence(predictions: NumericPredictions) -> np.ndarray:
    return (predictions.imputed_values == predictions.references).astype(float)


def score_normalized_accuracy(predictions: ChoicePredictions) -> np.ndarray:
    return (predictions.normalized_values == predictions.references).astype(float)


def _get_f1_predictions(predictions: NumericPredictions) -> np.ndarray:
    """Return the predicted class ids. For binary F1 an invalid output is the other class, as in T5."""
    is_binary = predictions.class_count == 2 and predictions.positive_class_id is not None
    return predictions.imputed_values if is_binary else predictions.predicted_class_ids


def _list_f1_classes(predictions: NumericPredictions) -> np.ndarray:
    """Return the positive class or, if there is none, the classes that are a reference or are predicted."""
    if predictions.positive_class_id is not None:
        return np.array([predictions.positive_class_id])
    return np.union1d(predictions.references, predictions.predicted_class_ids[~predictions.invalid_mask])


def compute_f1(predictions: NumericPredictions, class_ids: np.ndarray | None = None) -> float:
    """Return the mean F1 of `class_ids`, which default to the classes of the metric `f1`."""
    return f1_score(
        predictions.references,
        _get_f1_predictions(predictions),
        labels=_list_f1_classes(predictions) if class_ids is None else class_ids,
        average="macro",
        zero_division=0,
    )


def compute_f1_influence(predictions: NumericPredictions, class_ids: np.ndarray | None = None) -> np.ndarray:
    references = predictions.references
    values = _get_f1_predictions(predictions)
    class_count = predictions.class_count + 1
    correct_indicators = compute_accuracy_influence(predictions)
    # The denominator of a class's F1: its reference frequency plus its predicted frequency.
    denominators = np.bincount(np.r_[references, values], minlength=class_count) / len(references)
    averaged_classes = _list_f1_classes(predictions) if class_ids is None else class_ids
    class_weights = np.zeros(class_count)
    class_weights[averaged_classes] = 1 / len(averaged_classes)
    denominators[denominators == 0] = 1
    true_positive_counts = np.bincount(references, correct_indicators, minlength=class_count)
    class_scores = 2 * true_positive_counts / len(references) / denominators
    numerator_gradients = class_weights / denominators
    denominator_gradients = class_scores * numerator_gradients
    return (
        2 * correct_indicators * numerator_gradients[references]
        - denominator_gradients[references]
        - denominator_gradients[values]
    )


def compute_matthews(predictions: NumericPredictions) -> float:
    """Count an invalid output as an additional class. As the opposite class, it would be informative."""
    return matthews_corrcoef(predictions.references, predictions.predicted_class_ids)


def compute_matthews_influence(predictions: NumericPredictions) -> np.ndarray:
    references = predictions.references
    values = predictions.predicted_class_ids
    class_count = predictions.class_count + 1
    correct_indicators = compute_accuracy_influence(predictions)
    reference_frequencies = np.bincount(references, minlength=class_count) / len(references)
    predicted_frequencies = np.bincount(values, minlength=class_count) / len(references)
    reference_variance = 1 - reference_frequencies @ reference_frequencies
    predicted_variance = 1 - predicted_frequencies @ predicted_frequencies
    normalizer = np.sqrt(reference_variance * predicted_variance)
    correlation = (correct_indicators.mean() - reference_frequencies @ predicted_frequencies) / normalizer
    covariance_terms = correct_indicators - reference_frequencies[values] - predicted_frequencies[references]
    variance_terms = (
        predicted_frequencies[values] / predicted_variance
        + reference_frequencies[references] / reference_variance
    )
    return covariance_terms / normalizer + correlation * variance_terms


def compute_auc(predictions: NumericPredictions) -> float | None:
    """Return the mean one-vs-rest ROC AUC, or `None` if a class is missing from the references."""
    if len(np.unique(predictions.references)) < predictions.class_count:
        return None
    return np.mean([roc_auc_score(*problem) for problem in _split_one_vs_rest(predictions)]).item()


def compute_auc_influence(predictions: NumericPredictions) -> np.ndarray:
    problems = _split_one_vs_rest(predictions)
    return np.mean([_compute_binary_auc_influence(*problem) for problem in problems], axis=0)


def _split_one_vs_rest(predictions: NumericPredictions) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return `(positive_mask, decision_scores)` for each class, or only for class 1 of a binary task."""
    assert predictions.log_probabilities is not None
    if predictions.class_count == 2:
        # Log-odds still order the rows whose probabilities round to 1.
        log_odds = predictions.log_probabilities[:, 1] - predictions.log_probabilities[:, 0]
        return [(predictions.references == 1, log_odds)]
    probabilities_by_class = np.exp(predictions.log_probabilities).T
    return [
        (predictions.references == class_id, probabilities)
        for class_id, probabilities in enumerate(probabilities_by_class)
    ]


def compute_label_auc(predictions: LabelSetPredictions) -> float | None:
    """Return the mean ROC AUC of the labels, or `None` if all rows or no rows have one of them."""
    problems = _split_by_label(predictions)
    if any(positive_mask.all() or not positive_mask.any() for positive_mask, _ in problems):
        return None
    return np.mean([roc_auc_score(*problem) for problem in problems]).item()


def compute_label_auc_influence(predictions: LabelSetPredictions) -> np.ndarray:
    return np.mean([_compute_binary_auc_influence(*problem) for problem in _split_by_label(predictions)], 0)


def _split_by_label(predictions: LabelSetPredictions) -> list[tuple[np.ndarray, np.ndarray]]:
    assert predictions.log_probabilities is not None
    positive_masks = predictions.match_counts.expected.T > 0
    return list(zip(positive_masks, predictions.log_probabilities.T, strict=True))


def _compute_binary_auc_influence(positive_mask: np.ndarray, decision_scores: np.ndarray) -> np.ndarray:
    """Compute the influences from each row's placement value (DeLong et al. 1988).

    The placement value is the fraction of the opposite class against which the row is ordered correctly.
    """
    negative_mask = ~positive_mask
    positive_placements = compute_weighted_ranks(decision_scores, negative_mask / negative_mask.sum())
    negative_placements = compute_weighted_ranks(-decision_scores, positive_mask / positive_mask.sum())
    auc = positive_placements[positive_mask].mean()
    return np.where(
        positive_mask,
        (positive_placements - auc) / positive_mask.mean(),
        (negative_placements - auc) / negative_mask.mean(),
    )


def compute_log_loss(predictions: NumericPredictions) -> float:
    return predictions.losses.mean()


def compute_log_loss_influence(predictions: NumericPredictions) -> np.ndarray:
    return predictions.losses
