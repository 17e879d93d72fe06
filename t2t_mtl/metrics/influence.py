"""Row scores: one number per row, whose mean is the metric and whose variance gives its standard error.

For a metric that is a mean over rows, the row scores are its terms. For any other metric, they are its value
plus each row's first-order influence on it (the infinitesimal jackknife). The `compute_*_influence` functions
of this package return those influences up to an additive constant.
"""

import numpy as np


def center_influences(score: float, influences: np.ndarray) -> np.ndarray:
    """Return row scores: `influences`, shifted so that their mean is `score`."""
    return score + (influences - influences.mean())


def aggregate_by_group(row_scores: np.ndarray, group_ids: np.ndarray | None) -> np.ndarray:
    """Return one score per group, with the same mean, for rows that are correlated within a group.

    These are the pseudo-values of the delete-one-group jackknife, whose variance stays reliable when the
    groups are few or of unequal size. If `group_ids` is `None`, each row is a group.
    """
    if group_ids is None:
        return row_scores
    _, group_indices = np.unique(group_ids, return_inverse=True)
    mean_score = row_scores.mean()
    group_sums = np.bincount(group_indices, row_scores - mean_score)
    remaining_row_counts = len(row_scores) - np.bincount(group_indices)
    return center_influences(
        mean_score, (len(group_sums) - 1) * group_sums / remaining_row_counts.clip(min=1)
    )


def expand_row_scores(row_scores: np.ndarray, row_ids: np.ndarray, all_row_ids: np.ndarray) -> np.ndarray:
    """Return the row scores of the same metric for the sorted `all_row_ids`, of which it used `row_ids`."""
    score = row_scores.mean()
    expanded_scores = np.full(len(all_row_ids), score)
    weight = len(all_row_ids) / len(row_ids)
    expanded_scores[np.searchsorted(all_row_ids, row_ids)] += weight * (row_scores - score)
    return expanded_scores


def compute_ratio_row_scores(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the row scores of `sum(numerators) / sum(denominators)`, or zeros if the divisor is 0."""
    if not denominators.any():
        return np.zeros(len(numerators))
    ratio = numerators.sum() / denominators.sum()
    return center_influences(ratio, (numerators - ratio * denominators) / denominators.mean())


def compute_weighted_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each row, the summed `weights` of the rows with a lower value. A tie counts half."""
    _, value_indices = np.unique(values, return_inverse=True)
    weight_sums = np.bincount(value_indices, weights)
    return (np.cumsum(weight_sums) - weight_sums / 2)[value_indices]
