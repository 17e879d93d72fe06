"""Selecting checkpoints by their dev scores, and stopping early."""

import math
from collections.abc import Sequence

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.evaluation.results import TaskResult, compute_selection_scores
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.training.checkpoint import TrainState, Weights, copy_weights


class CheckpointSelector:
    """Records the best steps in a `TrainState`, and keeps their weights. All ranks must call each method."""

    def __init__(self, model: MultiTaskModel, config: TrainConfig):
        self._model = model
        self._config = config
        self.weights_by_step: dict[int, Weights] = {}
        """The weights of every step that is the best one, overall or for a task."""

    def record_results(self, state: TrainState, dev_results: Sequence[TaskResult]) -> None:
        """Consider the weights after `state.step`, whose predictions are `dev_results`."""
        if self._config.select == "last":
            return
        scores = compute_selection_scores(dev_results)
        if self._config.is_legacy_run:
            scores = _compute_legacy_scores(dev_results)
        total_score = sum(scores.values())
        if state.best_score is None or total_score > state.best_score:
            state.best_step = state.step
            state.best_score = total_score
        if self._config.select == "best-per-task":
            for task_name, score in scores.items():
                if score > state.task_best_scores.get(task_name, -math.inf):
                    state.task_best_steps[task_name] = state.step
                    state.task_best_scores[task_name] = score
        best_steps = state.best_steps
        self.weights_by_step = {
            step: weights for step, weights in self.weights_by_step.items() if step in best_steps
        }
        if state.step in best_steps:
            self.weights_by_step[state.step] = copy_weights(self._model)

    def should_stop(self, state: TrainState) -> bool:
        """Return whether none of the last `early_stopping` evaluations has improved a selected score."""
        config = self._config
        if config.early_stopping is None or state.best_step is None:
            return False
        return state.step - max(state.best_steps) >= config.early_stopping * config.eval_every


def _compute_legacy_scores(dev_results: Sequence[TaskResult]) -> dict[str, float]:
    """Return the signed primary scores, whose sum is the `best_score` in the checkpoint of a legacy run."""
    return {
        result.evaluation_set.task.name: result.primary_metric.sign * result.scores.primary_score
        for result in dev_results
        if result.evaluation_set.is_labeled and result.scores.primary_score is not None
    }
