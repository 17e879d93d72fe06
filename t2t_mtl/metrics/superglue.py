"""The metrics that SuperGLUE adds (Wang et al. 2019), as T5 computes them (Raffel et al. 2020)."""

import numpy as np

from t2t_mtl.metrics.classification import compute_f1, compute_f1_influence
from t2t_mtl.metrics.influence import compute_ratio_row_scores
from t2t_mtl.metrics.predictions import NumericPredictions, RowScoresByMetric, TextPredictions
from t2t_mtl.metrics.text import to_percentages

# fmt: off
_DETERMINERS = frozenset({
    "a", "an", "each", "every", "few", "her", "his", "many", "much", "my", "our", "some", "that", "the",
    "their", "these", "this", "those", "which", "whose", "your",
})
# fmt: on
_TRUE_LABELS = ("1", "true")


def compute_all_class_f1(predictions: NumericPredictions) -> float:
    """Return the mean F1 of all classes. One that is neither a reference nor predicted scores 0."""
    return compute_f1(predictions, np.arange(predictions.class_count))


def compute_all_class_f1_influence(predictions: NumericPredictions) -> np.ndarray:
    return compute_f1_influence(predictions, np.arange(predictions.class_count))


def compute_group_exact_match(predictions: NumericPredictions) -> float:
    """Return the fraction of groups in which every row is correct. `details` has each row's group."""
    return compute_group_exact_match_influence(predictions).mean()


def compute_group_exact_match_influence(predictions: NumericPredictions) -> np.ndarray:
    _, group_indices, group_sizes = np.unique(predictions.details, return_inverse=True, return_counts=True)
    error_counts = np.bincount(group_indices, predictions.incorrect_mask)
    # The rows of a group share its weight, so that every group counts once.
    row_weights = 1 / group_sizes[group_indices]
    return compute_ratio_row_scores(row_weights * (error_counts[group_indices] == 0), row_weights)


def score_referents(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute the accuracy of deciding from a generated referent whether a pronoun refers to a candidate.

    The reference is the candidate, and `details` has whether it is the true referent.
    """
    rows = zip(predictions.values, predictions.references, predictions.details, strict=True)
    matches = [
        match_referent(value, references[0]) == (str(label).lower() in _TRUE_LABELS)
        for value, references, label in rows
    ]
    return {"referent_accuracy": to_percentages(matches)}


def match_referent(output: str, candidate: str) -> bool | None:
    """Return whether the lowercase `output` names `candidate`, or `None` if it has only determiners."""
    output_words = set(output.split(" ")) - _DETERMINERS
    candidate_words = set(candidate.split(" ")) - _DETERMINERS
    if not any(output_words):
        return None
    # "Bob" does not name "Bob's hat".
    if ("'" in output) != ("'" in candidate):
        return False
    return output_words <= candidate_words or candidate_words <= output_words
