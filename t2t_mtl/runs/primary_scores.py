"""Load the score by which each task of a run is compared, with its row scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from t2t_mtl.metrics.influence import center_influences
from t2t_mtl.metrics.task_scores import TaskScores
from t2t_mtl.runs.directory import PREDICTIONS_FILE, Run
from t2t_mtl.runs.rescoring import recompute_row_scores
from t2t_mtl.runs.schema import EvaluationRecord, TemplateScores

# Row scores are stored in single precision.
_ROW_SCORE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class PrimaryScore:
    """One run's compared metric on one task."""

    metric: str
    score: float | None
    row_count: int
    invalid_count: float
    row_scores: np.ndarray | None
    """One value for each example, or for each cluster of examples."""
    template_scores: Mapping[str, float] = field(default_factory=dict)
    """The score by prompt template, if the other fields are means over several templates."""

    @property
    def template_count(self) -> int:
        return len(self.template_scores) or 1

    @property
    def is_consistent(self) -> bool:
        """Whether `score` is the mean of `row_scores`. True if either is missing."""
        if self.row_scores is None or self.score is None:
            return True
        tolerance = _ROW_SCORE_TOLERANCE * (1 + np.abs(self.row_scores).mean())
        return not abs(self.row_scores.mean() - self.score) > tolerance


def get_template_mean_key(split: str) -> str:
    """Return what replaces `split` in the keys of `row_scores.npz`, for means over templates."""
    return f"{split}-templates"


def get_metric_key(split: str, metric_name: str) -> str:
    """Return what replaces `split` in the keys of `row_scores.npz`, for a metric other than the first."""
    return f"{split}:{metric_name}"


def load_primary_scores(
    run: Run, evaluation: EvaluationRecord, split: str, metric_name: str | None = None
) -> dict[str, PrimaryScore]:
    """Return each task's first metric, or else `metric_name` for the tasks in which it is a later one."""
    scores_by_task = {
        task_name: scores if metric_name is None else replace(scores, primary_metric=metric_name)
        for task_name, scores in evaluation.scores[split].items()
        if metric_name is None or metric_name in scores.values.keys() - {scores.primary_metric}
    }
    if not scores_by_task:
        return {}
    primary_scores = _attach_row_scores(run, split, scores_by_task, metric_name)
    templates_by_task = evaluation.template_scores.get(split, {})
    if templates_by_task:
        row_scores = _read_row_scores(run, get_template_mean_key(split), metric_name) or {}
        for task_name, score in primary_scores.items():
            templates = templates_by_task.get(task_name, {})
            if len(templates) > 1:
                primary_scores[task_name] = _average_templates(score, templates, row_scores.get(task_name))
    return primary_scores


def find_inconsistent_tasks(primary_scores: Mapping[str, PrimaryScore]) -> Sequence[str]:
    return [task_name for task_name, score in primary_scores.items() if not score.is_consistent]


def _read_row_scores(run: Run, split_key: str, metric_name: str | None) -> dict[str, np.ndarray] | None:
    if metric_name is None:
        return run.read_row_scores(split_key)
    # Earlier releases stored only the row scores of the first metric.
    return run.read_row_scores(get_metric_key(split_key, metric_name)) or None


def _average_templates(
    default_score: PrimaryScore, templates: Mapping[str, TemplateScores], row_scores: np.ndarray | None
) -> PrimaryScore:
    """Return the mean of one task's scores in `templates`, with its stored `row_scores`."""
    template_scores = {
        name: value
        for name, template in templates.items()
        if (value := template.scores.values.get(default_score.metric)) is not None
    }
    if not template_scores:
        return default_score
    mean_score = fmean(template_scores.values())
    if row_scores is None and default_score.row_scores is not None:
        # Earlier releases stored only those of the default template, whose variance substitutes.
        row_scores = center_influences(mean_score, default_score.row_scores)
    return replace(
        default_score,
        score=mean_score,
        invalid_count=fmean(template.scores.invalid_count for template in templates.values()),
        row_scores=row_scores,
        template_scores=template_scores,
    )


def _attach_row_scores(
    run: Run, split: str, scores_by_task: Mapping[str, TaskScores], metric_name: str | None
) -> dict[str, PrimaryScore]:
    """Attach the stored row scores, or recompute them if they are missing, stale or inconsistent."""
    can_recompute = (run.path / PREDICTIONS_FILE).exists()
    stored_row_scores = _read_row_scores(run, split, metric_name)
    if stored_row_scores is not None:
        primary_scores = _build_primary_scores(scores_by_task, stored_row_scores)
        if not can_recompute or not find_inconsistent_tasks(primary_scores):
            return primary_scores
    if metric_name is None:
        return _build_primary_scores(scores_by_task, recompute_row_scores(run, split))
    row_scores = recompute_row_scores(run, split, metric_name) if can_recompute else {}
    return _build_primary_scores(scores_by_task, row_scores)


def _build_primary_scores(
    scores_by_task: Mapping[str, TaskScores], row_scores: Mapping[str, np.ndarray]
) -> dict[str, PrimaryScore]:
    return {
        task_name: PrimaryScore(
            metric=scores.primary_metric,
            score=scores.primary_score,
            row_count=scores.row_count,
            invalid_count=scores.invalid_count,
            row_scores=row_scores.get(task_name),
        )
        for task_name, scores in scores_by_task.items()
    }
