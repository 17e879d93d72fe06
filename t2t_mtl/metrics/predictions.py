"""The inputs of every metric: one task's predictions, paired with its references."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.config.task_kinds import TargetType
from t2t_mtl.metrics.list_predictions import LabelListPredictions, LabelSetPredictions, TagPredictions

# Row scores on a scale of 0 to 100, by metric name.
type RowScoresByMetric = dict[str, np.ndarray]
# Computes several related metrics in one pass, such as the ROUGE variants.
type TextScorer = Callable[["TextPredictions"], RowScoresByMetric]


@dataclass(frozen=True)
class NumericPredictions:
    """Predicted class ids or regression values, with their references."""

    values: np.ndarray
    """`[row_count]`; NaN where the output could not be parsed."""
    references: np.ndarray
    class_count: int = 0
    """0 for regression."""
    log_probabilities: np.ndarray | None = None
    """`[row_count, class_count]`, normalized over the classes."""
    fallback_value: float = 0.0
    """Replaces a regression output that could not be parsed."""
    positive_class_id: int | None = None
    """The class whose F1 is reported, or `None` for the macro average."""
    details: Sequence[str] = ()
    """The task's `details` column, such as a question id for each row."""
    class_names: Sequence[str] = ()

    @property
    def target_type(self) -> TargetType:
        return "class" if self.class_count else "number"

    @property
    def invalid_mask(self) -> np.ndarray:
        return np.isnan(self.values)

    @property
    def imputed_values(self) -> np.ndarray:
        """`values`, with an incorrect class or `fallback_value` substituted for each invalid prediction."""
        if not self.class_count:
            return np.where(self.invalid_mask, self.fallback_value, self.values)
        incorrect_classes = (self.references + 1) % self.class_count
        return np.where(self.invalid_mask, incorrect_classes, self.values).astype(int)

    @property
    def predicted_class_ids(self) -> np.ndarray:
        """`values`, with `class_count` as the id of an invalid prediction."""
        return np.where(self.invalid_mask, self.class_count, self.values).astype(int)

    @property
    def losses(self) -> np.ndarray:
        """The negative log-probability of each row's reference class."""
        assert self.log_probabilities is not None
        return -self.log_probabilities[np.arange(len(self.references)), self.references]

    @property
    def has_constant_references(self) -> bool:
        return not np.ptp(self.references) > 0

    @property
    def has_constant_values(self) -> bool:
        values = self.predicted_class_ids if self.class_count else self.imputed_values
        return not np.ptp(values) > 0

    @property
    def incorrect_mask(self) -> np.ndarray:
        return self.values != self.references

    def count_invalid(self) -> int:
        return int(self.invalid_mask.sum())

    def to_lists(self) -> tuple[list[float], list[list[float]]]:
        """Return the imputed predictions, and a list of references for each row."""
        return self.imputed_values.tolist(), self.references[:, None].tolist()

    def to_named_lists(self) -> tuple[list[Any], list[Any]]:
        """Return the predictions and the references, with class names for ids. An invalid class is `""`."""
        if not self.class_names:
            return self.imputed_values.tolist(), self.references.tolist()
        names = np.array([*self.class_names, ""], object)
        return names[self.predicted_class_ids].tolist(), names[self.references].tolist()


@dataclass(frozen=True, kw_only=True)
class ChoicePredictions(NumericPredictions):
    """Predicted option indices. `log_probabilities` is -inf beyond each row's options."""

    normalized_values: np.ndarray
    """The option with the highest log-likelihood per character."""

    @property
    def target_type(self) -> TargetType:
        return "choice"


@dataclass(frozen=True)
class TextPredictions:
    """Predicted texts, with the accepted references of each row."""

    target_type: ClassVar[TargetType] = "text"
    values: list[str]
    references: list[list[str]]
    details: Sequence[str] = ()
    """The task's `details` column: a dialogue id or a table schema for each row."""
    is_case_sensitive: bool = False
    has_reference_lists: bool = False
    """Whether the task has a `references` column."""
    _row_score_cache: dict[TextScorer, RowScoresByMetric] = field(default_factory=dict, init=False)

    @cached_property
    def lowercased(self) -> "TextPredictions":
        """A stripped, lowercase copy, which is the input that decaNLP's metrics assume."""
        return self._map_texts(lambda text: text.lower().strip())

    @cached_property
    def normalized(self) -> "TextPredictions":
        """A stripped copy: in Unicode normal form C if `is_case_sensitive`, and otherwise lowercase."""
        if not self.is_case_sensitive:
            return self.lowercased
        return self._map_texts(lambda text: unicodedata.normalize("NFC", text).strip())

    def _map_texts(self, convert_text: Callable[[str], str]) -> "TextPredictions":
        values = list(map(convert_text, self.values))
        references = [list(map(convert_text, row)) for row in self.references]
        return replace(self, values=values, references=references)

    @property
    def incorrect_mask(self) -> np.ndarray:
        rows = zip(self.normalized.values, self.normalized.references, strict=True)
        return np.array([value not in references for value, references in rows], bool)

    def apply_scorer(self, scorer: TextScorer) -> RowScoresByMetric:
        """Return `scorer(self)`. The result is cached, because related metrics share a scorer."""
        if scorer not in self._row_score_cache:
            self._row_score_cache[scorer] = scorer(self)
        return self._row_score_cache[scorer]

    def count_invalid(self) -> int:
        """Count the empty outputs."""
        return self.lowercased.values.count("")

    def to_lists(self) -> tuple[list[str], list[list[str]]]:
        """Return the predictions, and a list of references for each row."""
        return self.values, self.references

    def to_named_lists(self) -> tuple[list[Any], list[Any]]:
        """Return the predictions and the references: a list for each row only if the task lists several."""
        references = self.references if self.has_reference_lists else [row[0] for row in self.references]
        return list(self.values), list(references)


type TaskPredictions = NumericPredictions | TextPredictions | LabelListPredictions

_LIST_PREDICTION_CLASSES: dict[str, type[LabelListPredictions]] = {
    cls.target_type: cls for cls in (LabelSetPredictions, TagPredictions)
}


def build_task_predictions(
    task: TaskDefinition,
    values: Sequence[Any],
    references: np.ndarray | list,
    *,
    log_probabilities: np.ndarray | None = None,
    fallback_value: float = 0.0,
    details: Sequence[str] = (),
    invalid_count: int = 0,
) -> TaskPredictions:
    """Build the metric inputs for a task whose rows have no options of their own.

    `values` holds texts, class ids, numbers or lists of label ids, with `None` or NaN for an invalid output.
    `references` holds a list of texts for each row of a text task, and otherwise has the form of `values`.
    """
    if task.has_text_target:
        return TextPredictions(
            [str(value) for value in values],
            list(references),
            details,
            is_case_sensitive=bool(task.case_sensitive),
            has_reference_lists=bool(task.references),
        )
    if list_class := _LIST_PREDICTION_CLASSES.get(task.kind_spec.target_type):
        value_lists = list(map(list, values))
        return list_class(value_lists, list(references), task.label_names, log_probabilities, invalid_count)
    return NumericPredictions(
        values=np.array(values, float),
        references=np.asarray(references),
        class_count=len(task.classes),
        log_probabilities=None if log_probabilities is None else np.asarray(log_probabilities),
        fallback_value=fallback_value,
        positive_class_id=_get_positive_class_id(task),
        details=details,
        class_names=task.classes,
    )


def build_choice_predictions(
    values: Sequence[int],
    normalized_values: Sequence[int],
    references: np.ndarray | list,
    option_scores: Sequence[Sequence[float] | np.ndarray],
) -> ChoicePredictions:
    """Build the metric inputs of a multiple-choice task. `option_scores` are unnormalized log-likelihoods."""
    max_option_count = max(map(len, option_scores))
    padded_scores = np.full((len(values), max_option_count), -np.inf)
    for padded_row, scores in zip(padded_scores, option_scores, strict=True):
        padded_row[: len(scores)] = scores
    return ChoicePredictions(
        values=np.array(values, float),
        normalized_values=np.array(normalized_values),
        references=np.asarray(references),
        class_count=max_option_count,
        log_probabilities=normalize_log_likelihoods(padded_scores),
    )


def normalize_log_likelihoods(log_likelihoods: np.ndarray) -> np.ndarray:
    """Return the log-softmax over the last axis."""
    return log_likelihoods - np.logaddexp.reduce(log_likelihoods, axis=-1, keepdims=True)


def _get_positive_class_id(task: TaskDefinition) -> int | None:
    if task.positive_class is not None:
        return task.classes.index(task.positive_class)
    return 1 if len(task.classes) == 2 and not task.macro_f1 else None
