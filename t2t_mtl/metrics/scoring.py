"""Compute a task's scores and row scores from its predictions."""

from collections.abc import Sequence

import numpy as np

from t2t_mtl.config.metric import CALLABLE_PREFIX
from t2t_mtl.metrics.callable_scores import (
    compute_bootstrap_row_scores,
    compute_callable_row_scores,
    compute_callable_score,
)
from t2t_mtl.metrics.evaluate_adapter import compute_external_scores
from t2t_mtl.metrics.influence import aggregate_by_group
from t2t_mtl.metrics.predictions import TaskPredictions
from t2t_mtl.metrics.primary_metric import get_callable_score_name
from t2t_mtl.metrics.registry import get_metric_specs
from t2t_mtl.metrics.task_scores import TaskScores


def compute_scores(predictions: TaskPredictions, metric_names: Sequence[str]) -> TaskScores:
    """Compute the built-in metrics, functions and `evaluate` modules in `metric_names`.

    The primary metric is the first name, or the first score of that module if it names an `evaluate` module.
    """
    values: dict[str, float | None] = {}
    specs = get_metric_specs(predictions.target_type)
    for name in metric_names:
        if name in specs:
            values[name] = specs[name].compute_score(predictions)
        elif name.startswith(CALLABLE_PREFIX):
            values[get_callable_score_name(name)] = compute_callable_score(name, predictions)
        else:
            values |= compute_external_scores(name, predictions)
    primary_metric, *_ = values
    return TaskScores(
        values=values,
        primary_metric=primary_metric,
        row_count=len(predictions.references),
        invalid_count=_count_invalid(predictions, metric_names),
    )


def _count_invalid(predictions: TaskPredictions, metric_names: Sequence[str]) -> int:
    for name, spec in get_metric_specs(predictions.target_type).items():
        if name in metric_names and spec.count_invalid is not None:
            return spec.count_invalid(predictions)
    return predictions.count_invalid()


def compute_row_scores(
    predictions: TaskPredictions, metric_name: str, score: float | None
) -> np.ndarray | None:
    """Return `[row_count]` values whose mean is `score`, the value of `metric_name` on `predictions`.

    Return `None` if `score` is undefined, or comes from an `evaluate` module or from a function that
    returns one number.
    """
    if score is None:
        return None
    if metric_name.startswith(CALLABLE_PREFIX):
        return compute_callable_row_scores(metric_name, predictions)
    spec = get_metric_specs(predictions.target_type).get(metric_name)
    return None if spec is None else spec.compute_row_scores(predictions, score)


def compute_grouped_row_scores(
    predictions: TaskPredictions,
    metric_names: Sequence[str],
    scores: TaskScores,
    cluster_ids: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """Return the input of a confidence interval for each of `scores` that can have one.

    It has a value for each row, or for each cluster if `cluster_ids` is given.
    """
    row_scores_by_name = {}
    for metric_name in metric_names:
        is_callable = metric_name.startswith(CALLABLE_PREFIX)
        score_name = get_callable_score_name(metric_name) if is_callable else metric_name
        score = scores.values.get(score_name)
        row_scores = compute_row_scores(predictions, metric_name, score)
        if row_scores is not None:
            row_scores = aggregate_by_group(row_scores, cluster_ids)
        elif is_callable and score is not None:
            row_scores = compute_bootstrap_row_scores(metric_name, predictions, score, cluster_ids)
        if row_scores is not None:
            row_scores_by_name[score_name] = row_scores
    return row_scores_by_name
