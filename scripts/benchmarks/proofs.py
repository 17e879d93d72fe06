"""The values that show that all sides of a benchmark did the same work."""

from collections.abc import Sequence

import numpy as np

from t2t_mtl.evaluation.results import TaskResult


def summarize_losses(losses: Sequence[float]) -> dict[str, float]:
    return {"first_loss": losses[0], "last_loss": losses[-1]}


def summarize_gram_matrix(gram_matrix: np.ndarray) -> dict[str, float]:
    """Return the mean norm of the task gradients, and their mean cosine over all pairs of tasks."""
    norms = np.sqrt(np.diag(gram_matrix))
    cosines = (gram_matrix / np.outer(norms, norms))[np.triu_indices(len(norms), 1)]
    return {"mean_norm": float(norms.mean()), "mean_cosine": float(cosines.mean())}


def list_output_texts(results: Sequence[TaskResult]) -> list[str]:
    """Return the generated text of every row, before it is parsed as a class or a number."""
    return [
        str(prediction.value) if prediction.output is None else prediction.output
        for result in results
        for prediction in result.predictions
    ]
