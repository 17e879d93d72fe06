"""Counts by class from a run's predictions, for precision, recall and confusion matrices."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.entities import parse_tag_scheme
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.run_files import RunFileReader
from t2t_mtl.runs.directory import PREDICTIONS_FILE, Run
from t2t_mtl.runs.grouping import group_by
from t2t_mtl.runs.rescoring import select_first_template
from t2t_mtl.runs.schema import JsonObject

MAX_CONFUSION_CLASS_COUNT = 20
_OTHER_LABEL = "(other)"
_INVALID_LABEL = "(invalid)"


@dataclass(frozen=True)
class ConfusionMatrix:
    reference_labels: list[str]
    prediction_labels: list[str]
    counts: np.ndarray
    """`[reference_count, prediction_count]`."""


@dataclass
class ClassCounts:
    """Counters by class, label or entity type."""

    correct: Counter[str] = field(default_factory=Counter)
    predicted: Counter[str] = field(default_factory=Counter)
    expected: Counter[str] = field(default_factory=Counter)
    pairs: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """By reference and prediction, which is None if it is invalid. Empty for a multi-label task."""
    label_names: list[str] = field(default_factory=list)
    """The order of the labels in `pairs`."""

    def add_counts(self, other: "ClassCounts") -> None:
        self.correct.update(other.correct)
        self.predicted.update(other.predicted)
        self.expected.update(other.expected)
        self.pairs.update(other.pairs)
        self.label_names = max(self.label_names, other.label_names, key=len)

    def add_row(self, references: Collection[tuple], predictions: Collection[tuple]) -> None:
        """Count the items of one row. An item is a tuple that begins with its class."""
        self.correct.update(item[0] for item in predictions if item in references)
        self.predicted.update(item[0] for item in predictions)
        self.expected.update(item[0] for item in references)

    def add_single_label(self, reference: str, prediction: str | None) -> None:
        self.add_row([(reference,)], [] if prediction is None else [(prediction,)])
        self.pairs[reference, prediction] += 1

    def list_classes(self) -> list[str]:
        """Return the classes that occur, in the task's order or else alphabetically."""
        class_names = self.expected.keys() | self.predicted.keys()
        known_names = [name for name in self.label_names if name in class_names]
        return known_names + sorted(class_names - set(known_names))

    def build_confusion_matrix(self) -> ConfusionMatrix:
        """Return the matrix of `pairs`, in which all but the most frequent references are one class."""
        reference_counts = Counter[str]()
        for (reference, _), count in self.pairs.items():
            reference_counts[reference] += count
        frequent_names = sorted(self.label_names, key=lambda name: -reference_counts[name])
        retained_names = set(frequent_names[:MAX_CONFUSION_CLASS_COUNT])
        labels = [name for name in self.label_names if name in retained_names]
        indices = {name: index for index, name in enumerate(labels)}
        other_index = len(labels)
        if len(labels) < len(self.label_names):
            labels.append(_OTHER_LABEL)
        has_invalid_outputs = any(prediction is None for _, prediction in self.pairs)
        prediction_labels = [*labels, _INVALID_LABEL] if has_invalid_outputs else labels
        counts = np.zeros((len(labels), len(prediction_labels)), int)
        for (reference, prediction), count in self.pairs.items():
            column_index = -1 if prediction is None else indices.get(prediction, other_index)
            counts[indices.get(reference, other_index), column_index] += count
        return ConfusionMatrix(labels, prediction_labels, counts)


def _count_classes(records: list[JsonObject], task: TaskDefinition) -> ClassCounts:
    counts = ClassCounts(label_names=task.classes)
    for record in records:
        counts.add_single_label(record["reference"], record["prediction"])
    return counts


def _count_options(records: list[JsonObject], _task: TaskDefinition) -> ClassCounts:
    """Count by the index of the option, which shows a preference for a position."""
    option_count = 1 + max(max(record["reference"], record["prediction"]) for record in records)
    counts = ClassCounts(label_names=[f"index {index}" for index in range(option_count)])
    for record in records:
        counts.add_single_label(
            counts.label_names[record["reference"]], counts.label_names[record["prediction"]]
        )
    return counts


def _count_label_sets(records: list[JsonObject], task: TaskDefinition) -> ClassCounts:
    counts = ClassCounts(label_names=task.label_names)
    for record in records:
        counts.add_row(set(zip(record["reference"])), set(zip(record["prediction"] or [])))
    return counts


def _count_tags(records: list[JsonObject], task: TaskDefinition) -> ClassCounts:
    """Count entities by type, or words if the tags form no entities. `pairs` always counts words."""
    counts = ClassCounts(label_names=task.label_names)
    scheme = parse_tag_scheme(task.label_names)
    tag_ids = {name: tag_id for tag_id, name in enumerate(task.label_names)}

    def extract_items(tags: list[str]) -> Collection[tuple]:
        if scheme.has_entities:
            return set(scheme.extract_entities([tag_ids[tag] for tag in tags]))
        return {(tag, word_index) for word_index, tag in enumerate(tags)}

    for record in records:
        counts.add_row(extract_items(record["reference"]), extract_items(record["prediction"]))
        counts.pairs.update(zip(record["reference"], record["prediction"], strict=True))
    return counts


_COUNTERS: dict[str, Callable[[list[JsonObject], TaskDefinition], ClassCounts]] = {
    "class": _count_classes,
    "choice": _count_options,
    "label_set": _count_label_sets,
    "tags": _count_tags,
}


def _count_run_classes(run: Run) -> dict[tuple[str, str], ClassCounts]:
    """Return the counts of the evaluation template by split and task, for the tasks that have classes."""
    counts = {}
    try:
        labeled_records = [record for record in run.read_predictions() if record["reference"] is not None]
        task_states = run.read_task_states() if labeled_records else {}
        for records in group_by(labeled_records, lambda record: (record["split"], record["task"])):
            task = task_states[records[0]["task"]].definition
            if count_records := _COUNTERS.get(task.kind_spec.target_type):
                counts[records[0]["split"], task.name] = count_records(select_first_template(records), task)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{run.path / PREDICTIONS_FILE} is truncated or damaged.") from error
    return counts


def _pool_class_counts(entry: LeaderboardEntry, task_name: str, reader: RunFileReader) -> ClassCounts | None:
    """Return the sum over the seeds of `entry`, or None if a seed has no predictions of classes."""
    pooled_counts = ClassCounts()
    for result in entry.method.seed_groups_by_task[task_name].results:
        run_counts = reader.read_content(result.run, _count_run_classes) or {}
        if (result.split, task_name) not in run_counts:
            return None
        pooled_counts.add_counts(run_counts[result.split, task_name])
    return pooled_counts


def collect_class_counts(
    entries: Iterable[LeaderboardEntry], task_name: str, reader: RunFileReader
) -> dict[LeaderboardEntry, ClassCounts]:
    return {entry: counts for entry in entries if (counts := _pool_class_counts(entry, task_name, reader))}
