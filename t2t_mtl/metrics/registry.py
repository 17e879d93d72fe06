"""The built-in metrics: one `MetricSpec` each.

Validating a task file imports this module, and `tasks list` must start without NumPy. The table therefore
refers to each formula by a `module:function` path within this package, which is imported on first use.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING, Any

from t2t_mtl.config.metric import EXTERNAL_PREFIX as EXTERNAL_PREFIX
from t2t_mtl.config.metric import EXTERNAL_PREFIXES
from t2t_mtl.config.registry import import_object
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.config.task_kinds import TargetType, TaskKind
from t2t_mtl.errors import UserError, suggest_choices
from t2t_mtl.metrics.task_scores import RESERVED_KEYS

if TYPE_CHECKING:
    import numpy as np

    from t2t_mtl.metrics.predictions import NumericPredictions, TaskPredictions, TextPredictions

PERCENT_SCALE = 100
PERCENT_UNIT = "percent"
_TEXT_KINDS: tuple[TaskKind, ...] = ("span", "generation")


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """How a metric is computed, compared and displayed.

    The functions take the `TaskPredictions` of the task's kind.
    """

    task_kinds: tuple[TaskKind, ...]
    compute_score: Callable[[Any], float | None]
    """Returns the scaled score, or `None` if the references leave it undefined."""
    compute_row_scores: Callable[[Any, float], "np.ndarray"]
    """Takes the predictions and their score, and returns `[row_count]` values whose mean is that score."""
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0, PERCENT_SCALE)
    unit: str | None = PERCENT_UNIT
    """Scores of several tasks can be averaged if this is equal. `None` for the unit of the task's target."""
    is_proportion: bool = False
    """Whether the metric is the percentage of correct rows, to which Wilson's interval applies."""
    can_be_case_sensitive: bool = False
    """Whether the task key `case_sensitive` applies. Any other text metric ignores letter case."""
    needs_probabilities: bool = False
    needs_details: bool = False
    count_invalid: Callable[[Any], int] | None = None
    """Overrides the default count of invalid outputs, for a metric that requires an output syntax."""


@cache
def _import_function(path: str) -> Callable[..., Any]:
    return import_object(f"metrics.{path}")


def _define_numeric_metric(
    kind: TaskKind, score_path: str, *, scale: int = PERCENT_SCALE, **attributes: Any
) -> MetricSpec:
    """Build the spec of a classification or regression metric.

    The function at `score_path` returns the unscaled score, and the function whose name adds the suffix
    `_influence` returns each row's influence on it.
    """

    def compute_score(predictions: "NumericPredictions") -> float | None:
        score = _import_function(score_path)(predictions)
        return None if score is None else float(score) * scale

    def compute_row_scores(predictions: "NumericPredictions", score: float) -> "np.ndarray":
        from t2t_mtl.metrics.influence import center_influences

        influences = _import_function(f"{score_path}_influence")(predictions)
        return center_influences(score, scale * influences)

    return MetricSpec(
        task_kinds=(kind,),
        compute_score=compute_score,
        compute_row_scores=compute_row_scores,
        **attributes,
    )


def _define_mean_metric(kind: TaskKind, scorer_path: str, **attributes: Any) -> MetricSpec:
    """Build the spec of a percentage whose row scores the function at `scorer_path` returns as fractions."""

    def compute_fractions(predictions: "TaskPredictions") -> "np.ndarray":
        return _import_function(scorer_path)(predictions)

    return MetricSpec(
        task_kinds=(kind,),
        compute_score=lambda predictions: PERCENT_SCALE * fmean(compute_fractions(predictions)),
        compute_row_scores=lambda predictions, _score: PERCENT_SCALE * compute_fractions(predictions),
        **attributes,
    )


def _define_match_metrics(kind: TaskKind, micro_f1_name: str) -> dict[str, MetricSpec]:
    return {
        micro_f1_name: _define_mean_metric(kind, "match_counts:score_micro_f1"),
        "macro_f1": _define_mean_metric(kind, "match_counts:score_macro_f1"),
        "precision": _define_mean_metric(kind, "match_counts:score_precision"),
        "recall": _define_mean_metric(kind, "match_counts:score_recall"),
    }


def _define_error_metric(
    kind: TaskKind, score_path: str, *, unit: str | None = None, **attributes: Any
) -> MetricSpec:
    """Build the spec of a non-negative metric that has its own unit, and for which lower is better."""
    return _define_numeric_metric(
        kind, score_path, scale=1, unit=unit, higher_is_better=False, bounds=(0, math.inf), **attributes
    )


def _define_correlation(kind: TaskKind, score_path: str) -> MetricSpec:
    """Build the spec of a correlation: undefined for constant references, and 0 for constant predictions."""
    spec = _define_numeric_metric(kind, score_path, bounds=(-PERCENT_SCALE, PERCENT_SCALE))

    def compute_score(predictions: "NumericPredictions") -> float | None:
        if predictions.has_constant_references:
            return None
        return 0.0 if predictions.has_constant_values else spec.compute_score(predictions)

    def compute_row_scores(predictions: "NumericPredictions", score: float) -> "np.ndarray":
        import numpy as np

        if predictions.has_constant_values:
            return np.full(len(predictions.references), score)
        return spec.compute_row_scores(predictions, score)

    return replace(spec, compute_score=compute_score, compute_row_scores=compute_row_scores)


def _define_text_metric(
    name: str,
    scorer_path: str,
    *,
    can_be_case_sensitive: bool = False,
    invalid_counter_path: str | None = None,
    **attributes: Any,
) -> MetricSpec:
    """Build the spec of the metric whose row scores the `TextScorer` at `scorer_path` returns as `name`."""

    def get_row_scores(predictions: "TextPredictions") -> "np.ndarray":
        normalized_predictions = predictions.normalized if can_be_case_sensitive else predictions.lowercased
        return normalized_predictions.apply_scorer(_import_function(scorer_path))[name]

    if invalid_counter_path is not None:
        attributes["count_invalid"] = lambda predictions: _import_function(invalid_counter_path)(predictions)
    return MetricSpec(
        task_kinds=_TEXT_KINDS,
        compute_score=lambda predictions: fmean(get_row_scores(predictions)),
        compute_row_scores=lambda predictions, _score: get_row_scores(predictions),
        can_be_case_sensitive=can_be_case_sensitive,
        **attributes,
    )


def _define_exact_match() -> MetricSpec:
    """Build the spec of `em`, which is accuracy on a classification task."""
    text_spec = _define_text_metric("em", "text:score_overlap", can_be_case_sensitive=True)

    def select_spec(predictions: "TaskPredictions") -> MetricSpec:
        from t2t_mtl.metrics.predictions import TextPredictions

        return text_spec if isinstance(predictions, TextPredictions) else METRIC_SPECS["accuracy"]

    def compute_row_scores(predictions: "TaskPredictions", score: float) -> "np.ndarray":
        return select_spec(predictions).compute_row_scores(predictions, score)

    return MetricSpec(
        task_kinds=("classification", *_TEXT_KINDS),
        compute_score=lambda predictions: select_spec(predictions).compute_score(predictions),
        compute_row_scores=compute_row_scores,
        is_proportion=True,
        can_be_case_sensitive=True,
    )


METRIC_SPECS: dict[str, MetricSpec] = {
    "accuracy": _define_numeric_metric(
        "classification", "classification:compute_accuracy", is_proportion=True
    ),
    "f1": _define_numeric_metric("classification", "classification:compute_f1"),
    "f1_all_classes": _define_numeric_metric("classification", "superglue:compute_all_class_f1"),
    "group_em": _define_numeric_metric(
        "classification", "superglue:compute_group_exact_match", needs_details=True
    ),
    "matthews": _define_correlation("classification", "classification:compute_matthews"),
    "auc": _define_numeric_metric("classification", "classification:compute_auc", needs_probabilities=True),
    "log_loss": _define_error_metric(
        "classification", "classification:compute_log_loss", unit="nats", needs_probabilities=True
    ),
    "pearson": _define_correlation("regression", "regression:compute_pearson"),
    "spearman": _define_correlation("regression", "regression:compute_spearman"),
    "r2": _define_numeric_metric("regression", "regression:compute_r2", bounds=(-math.inf, PERCENT_SCALE)),
    "rmse": _define_error_metric("regression", "regression:compute_rmse"),
    "em": _define_exact_match(),
    "chrf": _define_text_metric("chrf", "chrf:score_chrf", can_be_case_sensitive=True),
    "token_f1": _define_text_metric("token_f1", "text:score_token_f1"),
    "nem": _define_text_metric("nem", "text:score_overlap", is_proportion=True),
    "nf1": _define_text_metric("nf1", "text:score_overlap"),
    "cf1": _define_text_metric("cf1", "text:score_corpus_f1"),
    "precision": _define_text_metric("precision", "text:score_corpus_f1"),
    "recall": _define_text_metric("recall", "text:score_corpus_f1"),
    "bleu": _define_text_metric("bleu", "text:score_bleu", can_be_case_sensitive=True),
    "rouge": _define_text_metric("rouge", "text:score_rouge"),
    "rouge1": _define_text_metric("rouge1", "text:score_rouge"),
    "rouge2": _define_text_metric("rouge2", "text:score_rouge"),
    "rouge_l": _define_text_metric("rouge_l", "text:score_rouge"),
    "dsem": _define_text_metric(
        "dsem",
        "dialogue:score_dialogue_state",
        is_proportion=True,
        needs_details=True,
        invalid_counter_path="dialogue:count_invalid_turns",
    ),
    "turn_goal": _define_text_metric(
        "turn_goal", "dialogue:score_dialogue_state", is_proportion=True, needs_details=True
    ),
    "turn_request": _define_text_metric(
        "turn_request", "dialogue:score_dialogue_state", is_proportion=True, needs_details=True
    ),
    "lfem": _define_text_metric(
        "lfem",
        "sql:score_logical_form",
        is_proportion=True,
        needs_details=True,
        invalid_counter_path="sql:count_invalid_queries",
    ),
    "referent_accuracy": _define_text_metric(
        "referent_accuracy", "superglue:score_referents", is_proportion=True, needs_details=True
    ),
}

# These targets have tables of their own, because names such as `f1` and `accuracy` have another meaning.
_SPECS_BY_TARGET_TYPE: dict[TargetType, dict[str, MetricSpec]] = {
    "choice": {
        "accuracy": _define_numeric_metric(
            "multiple-choice", "classification:compute_accuracy", is_proportion=True
        ),
        "accuracy_norm": _define_mean_metric(
            "multiple-choice", "classification:score_normalized_accuracy", is_proportion=True
        ),
        "log_loss": _define_error_metric("multiple-choice", "classification:compute_log_loss", unit="nats"),
    },
    "label_set": {
        **_define_match_metrics("multi-label", "micro_f1"),
        "accuracy": _define_mean_metric("multi-label", "match_counts:score_exact_match", is_proportion=True),
        "auc": _define_numeric_metric(
            "multi-label", "classification:compute_label_auc", needs_probabilities=True
        ),
    },
    "tags": {
        **_define_match_metrics("tagging", "f1"),
        "accuracy": _define_mean_metric("tagging", "match_counts:score_word_accuracy"),
        "em": _define_mean_metric("tagging", "match_counts:score_exact_match", is_proportion=True),
    },
}
# A name has the same unit and direction in every table.
_SPECS_BY_NAME = {
    name: spec for specs in (*_SPECS_BY_TARGET_TYPE.values(), METRIC_SPECS) for name, spec in specs.items()
}


def get_metric_specs(target_type: TargetType) -> Mapping[str, MetricSpec]:
    """Return the table that defines the metric names of a task with this `target_type`."""
    return _SPECS_BY_TARGET_TYPE.get(target_type, METRIC_SPECS)


def disambiguate_score_name(score_name: str, prefix: str) -> str:
    """Add `prefix` to a reserved name, because the name of a built-in metric implies the built-in scale."""
    is_reserved = score_name in _SPECS_BY_NAME or score_name in RESERVED_KEYS
    return prefix + score_name if is_reserved else score_name


def is_lower_better(metric_name: str) -> bool:
    """Return whether `metric_name` is a built-in error. For a task's metric, use `PrimaryMetric`."""
    return metric_name in _SPECS_BY_NAME and not _SPECS_BY_NAME[metric_name].higher_is_better


def is_percentage(metric_name: str) -> bool:
    return metric_name in _SPECS_BY_NAME and _SPECS_BY_NAME[metric_name].unit == PERCENT_UNIT


def get_builtin_specs(task: TaskDefinition) -> list[MetricSpec]:
    specs = get_metric_specs(task.kind_spec.target_type)
    return [specs[name] for name in task.metric_names if name in specs]


def validate_metrics(task: TaskDefinition) -> None:
    """Raise `UserError` if a metric does not apply to `task.kind`, or needs a missing `details` column."""
    specs = get_metric_specs(task.kind_spec.target_type)
    valid_names = [name for name, spec in specs.items() if task.kind in spec.task_kinds]
    for name in task.metric_names:
        if name not in valid_names and not name.startswith(EXTERNAL_PREFIXES):
            raise UserError(
                f"{task.name}: '{name}' is not a {task.kind} metric. {suggest_choices(name, valid_names)}"
            )
        if name in specs and specs[name].needs_details and not task.details:
            raise UserError(
                f"{task.name}: the metric '{name}' reads a metadata column. Name that column under 'details'."
            )
    validate_metric_options(task)


def validate_metric_options(task: TaskDefinition) -> None:
    """Raise `UserError` if `positive_class`, `macro_f1` or `case_sensitive` cannot apply to `task`."""
    if task.case_sensitive is not None and not task.has_text_target:
        raise UserError(f"{task.name}: case_sensitive does not apply to a {task.kind} task. Remove it.")
    if not task.kind_spec.has_classes and (task.positive_class is not None or task.macro_f1):
        raise UserError(
            f"{task.name}: a {task.kind} task has no F1 options. Remove the keys positive_class and macro_f1."
        )
    if task.positive_class is None:
        return
    if task.macro_f1:
        raise UserError(f"{task.name}: macro_f1 contradicts positive_class. Remove one of them.")
    if task.classes and task.positive_class not in task.classes:
        raise UserError(
            f"{task.name}: the positive_class '{task.positive_class}' is not one of the labels. "
            f"{suggest_choices(task.positive_class, task.classes)}"
        )
