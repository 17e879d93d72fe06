"""What a comparison must know about a task's primary metric: its direction, scale and range."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from t2t_mtl.config.metric import CALLABLE_PREFIX, EXTERNAL_PREFIX, get_callable_name
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.config.task_kinds import KIND_SPECS
from t2t_mtl.metrics.registry import (
    METRIC_SPECS,
    PERCENT_SCALE,
    PERCENT_UNIT,
    disambiguate_score_name,
    get_metric_specs,
)

# Whether higher is better, for the `evaluate` library's own modules.
# fmt: off
_LIBRARY_DIRECTIONS = dict.fromkeys((
    "accuracy", "bleu", "chrf", "exact_match", "f1", "google_bleu", "matthews_correlation", "meteor",
    "pearsonr", "precision", "r_squared", "recall", "roc_auc", "rouge", "sacrebleu", "spearmanr",
), True) | dict.fromkeys(("brier_score", "cer", "mae", "mape", "mse", "smape", "ter", "wer"), False)
# fmt: on
_LIBRARY_NAMESPACE = "evaluate-metric/"
_LABELS_BY_KIND = {
    "multi-label": {"accuracy": "subset accuracy"},
    "tagging": {"f1": "entity f1", "accuracy": "word accuracy"},
}
# Below this magnitude, the logarithmic scale of a score becomes linear, so that 0 is finite.
_MIN_LOGARITHMIC_MAGNITUDE = 1e-9


@dataclass(frozen=True, kw_only=True)
class PrimaryMetric:
    name: str
    """The key of the metric among a task's scores."""
    label: str
    """`name`, with the task's options that change its meaning, such as `macro f1`."""
    higher_is_better: bool | None
    """`None` for a function or an `evaluate` module whose direction is not known."""
    unit: str | None
    """Scores of several tasks can be averaged if this is equal. `None` if it depends on the task."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_proportion: bool = False

    @property
    def sign(self) -> int:
        """-1 if lower is better, and otherwise 1."""
        return -1 if self.higher_is_better is False else 1

    @classmethod
    def from_task(cls, name: str, task: TaskDefinition) -> Self:
        return cls.from_stored_task(name, task.model_dump(exclude={"source"}))

    @classmethod
    def from_stored_task(cls, name: str, definition: Mapping[str, Any]) -> Self:
        """Describe the score `name` of the task whose stored keys are `definition`."""
        kind_spec = KIND_SPECS[definition.get("kind", "classification")]
        if spec := get_metric_specs(kind_spec.target_type).get(name):
            return cls(
                name=name,
                label=describe_metric(name, definition),
                higher_is_better=spec.higher_is_better,
                unit=spec.unit,
                bounds=spec.bounds,
                is_proportion=spec.is_proportion,
            )
        directions = dict(map(_parse_entry, definition.get("metrics") or [name]))
        entry_name = _find_entry_name(name, list(directions))
        higher_is_better = directions.get(entry_name)
        # The digest distinguishes two functions of the same name.
        label = entry_name.removeprefix(CALLABLE_PREFIX) if entry_name.startswith(CALLABLE_PREFIX) else name
        # An error usually has the unit of the task's target.
        unit = entry_name if higher_is_better else None
        return cls(name=name, label=label, higher_is_better=higher_is_better, unit=unit)


def get_callable_score_name(entry_name: str) -> str:
    return disambiguate_score_name(get_callable_name(entry_name), CALLABLE_PREFIX)


def _parse_entry(entry: str | Mapping[str, Any]) -> tuple[str, bool | None]:
    """Return the name and the direction of a stored entry of `metrics`."""
    if isinstance(entry, str):
        return entry, _LIBRARY_DIRECTIONS.get(_get_library_name(entry))
    return entry["name"], entry["higher_is_better"]


def _get_library_name(entry_name: str) -> str:
    return entry_name.removeprefix(EXTERNAL_PREFIX).removeprefix(_LIBRARY_NAMESPACE)


def _find_entry_name(score_name: str, entry_names: Sequence[str]) -> str:
    """Return the function or module that computes `score_name`: the one of that name, or the first module."""
    for entry_name in entry_names:
        if entry_name.startswith(CALLABLE_PREFIX) and get_callable_score_name(entry_name) == score_name:
            return entry_name
    module_names = [name for name in entry_names if name.startswith(EXTERNAL_PREFIX)]
    matching_names = [
        name for name in module_names if _get_library_name(name) == _get_library_name(score_name)
    ]
    return next(iter(matching_names + module_names), score_name)


def describe_metric(name: str, definition: Mapping[str, Any]) -> str:
    """Return `name`, qualified by the keys of the stored task `definition` that change its meaning."""
    if label := _LABELS_BY_KIND.get(definition.get("kind", ""), {}).get(name):
        return label
    if name == "f1" and definition.get("positive_class") is not None:
        return f"f1 of '{definition['positive_class']}'"
    if name == "f1" and definition.get("macro_f1"):
        return "macro f1"
    if name in METRIC_SPECS and METRIC_SPECS[name].can_be_case_sensitive and definition.get("case_sensitive"):
        return f"case-sensitive {name}"
    return name


def have_common_scale(metrics: Sequence[PrimaryMetric]) -> bool:
    """Return whether the mean of scores in `metrics` is meaningful."""
    units = {metric.unit for metric in metrics}
    return len(metrics) == 1 or (len(units) == 1 and None not in units)


def make_scores_comparable(metrics: Sequence[PrimaryMetric], scores: Sequence[float]) -> list[float]:
    """Convert one score per task to terms for which higher is better, and whose sum can order models.

    On a common scale, only the sign changes. Otherwise a score that is no percentage becomes logarithmic:
    a change of 1% counts as much as one percentage point, whatever its unit.
    """
    is_linear = have_common_scale(metrics)
    terms = []
    for metric, score in zip(metrics, scores, strict=True):
        if is_linear or metric.unit == PERCENT_UNIT:
            terms.append(metric.sign * score)
        else:
            terms.append(metric.sign * PERCENT_SCALE * math.asinh(score / _MIN_LOGARITHMIC_MAGNITUDE))
    return terms


def combine_scores(metrics: Sequence[PrimaryMetric], scores: Sequence[float]) -> float:
    return sum(make_scores_comparable(metrics, scores))
