"""Precision, recall and F1 from counts, for the kinds in which a row has any number of labels or entities.

Each function returns row scores as fractions. As in scikit-learn and seqeval, a ratio over 0 is 0.
"""

import numpy as np

from t2t_mtl.metrics.influence import compute_ratio_row_scores
from t2t_mtl.metrics.list_predictions import LabelListPredictions


def score_precision(predictions: LabelListPredictions) -> np.ndarray:
    counts = predictions.match_counts
    return compute_ratio_row_scores(counts.correct.sum(1), counts.predicted.sum(1))


def score_recall(predictions: LabelListPredictions) -> np.ndarray:
    counts = predictions.match_counts
    return compute_ratio_row_scores(counts.correct.sum(1), counts.expected.sum(1))


def score_micro_f1(predictions: LabelListPredictions) -> np.ndarray:
    counts = predictions.match_counts
    return compute_ratio_row_scores(
        2 * counts.correct.sum(1), counts.predicted.sum(1) + counts.expected.sum(1)
    )


def score_macro_f1(predictions: LabelListPredictions) -> np.ndarray:
    counts = predictions.match_counts
    row_scores = np.zeros(len(counts.correct))
    for correct, predicted, expected in zip(*(matrix.T for matrix in counts), strict=True):
        row_scores += compute_ratio_row_scores(2 * correct, predicted + expected)
    return row_scores / max(1, counts.correct.shape[1])


def score_exact_match(predictions: LabelListPredictions) -> np.ndarray:
    return (~predictions.incorrect_mask).astype(float)


def score_word_accuracy(predictions: LabelListPredictions) -> np.ndarray:
    rows = zip(predictions.values, predictions.references, strict=True)
    correct_counts = np.array([np.equal(values, references).sum() for values, references in rows])
    return compute_ratio_row_scores(correct_counts, np.array(list(map(len, predictions.references))))
