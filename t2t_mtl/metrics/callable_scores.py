"""The score and the row scores of a metric that is a Python function."""

import math

import numpy as np

from t2t_mtl.config.metric import get_callable_name
from t2t_mtl.errors import UserError, get_first_line
from t2t_mtl.metrics.callables import get_metric_function
from t2t_mtl.metrics.influence import center_influences
from t2t_mtl.metrics.predictions import TaskPredictions

BOOTSTRAP_SAMPLE_COUNT = 100
_BOOTSTRAP_SEED = 0


def call_metric_function(entry_name: str, values: list, references: list) -> np.ndarray:
    """Return the function's result: a 0-dimensional score, or `[row_count]` scores."""
    function = get_metric_function(entry_name)
    name = get_callable_name(entry_name)
    try:
        result = function(values, references)
    except Exception as error:  # The function can raise any exception.
        raise UserError(f"The metric {name} failed ({get_first_line(error)}).") from error
    message = (
        f"The metric {name} must return a number, or one for each of the {len(values):,} examples. "
        f"Got a {type(result).__name__}."
    )
    try:
        scores = np.asarray(result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(message) from error
    if scores.dtype.kind not in "biuf" or scores.shape not in ((), (len(values),)):
        raise UserError(message)
    return scores.astype(float)


def compute_callable_score(entry_name: str, predictions: TaskPredictions) -> float | None:
    score = float(call_metric_function(entry_name, *predictions.to_named_lists()).mean())
    return score if math.isfinite(score) else None


def compute_callable_row_scores(entry_name: str, predictions: TaskPredictions) -> np.ndarray | None:
    """Return the function's score for each row, or `None` if it returns one number."""
    scores = call_metric_function(entry_name, *predictions.to_named_lists())
    return scores if scores.ndim else None


def compute_bootstrap_row_scores(
    entry_name: str, predictions: TaskPredictions, score: float, cluster_ids: np.ndarray | None
) -> np.ndarray | None:
    """Return a value for each row or cluster, such that their mean has the bootstrap variance of `score`.

    Each value is the scaled score of one bootstrap sample, and describes no particular row. All runs draw the
    same samples, so their differences are paired. Return `None` if a sample has no finite score.
    """
    values, references = predictions.to_named_lists()
    cluster_indices = np.arange(len(values)) if cluster_ids is None else cluster_ids
    cluster_count = int(cluster_indices.max()) + 1
    if cluster_count == 1:
        return np.array([score])
    generator = np.random.default_rng(_BOOTSTRAP_SEED)
    sample_scores = []
    for _ in range(min(cluster_count, BOOTSTRAP_SAMPLE_COUNT)):
        draw_counts = generator.multinomial(cluster_count, np.full(cluster_count, 1 / cluster_count))
        row_indices = np.repeat(np.arange(len(values)), draw_counts[cluster_indices]).tolist()
        sample = ([items[index] for index in row_indices] for items in (values, references))
        try:
            sample_scores.append(call_metric_function(entry_name, *sample))
        except UserError:  # A sample may lack a class that the function requires.
            return None
    if not np.isfinite(np.array(sample_scores)).all():
        return None
    # The second factor removes the bootstrap's bias of (n - 1) / n in the variance.
    scale = math.sqrt(cluster_count * cluster_count / (cluster_count - 1))
    return center_influences(score, scale * np.resize(sample_scores, cluster_count))
