"""The inputs of the metrics of multi-label and tagging tasks, whose rows are lists of label ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from t2t_mtl.config.task_kinds import TargetType
from t2t_mtl.metrics.entities import parse_tag_scheme


class MatchCounts(NamedTuple):
    """`[row_count, type_count]` counts of labels or entities."""

    correct: np.ndarray
    predicted: np.ndarray
    expected: np.ndarray


@dataclass(frozen=True)
class LabelListPredictions(ABC):
    """A list of predicted label ids for each row, with the list of its reference."""

    target_type: ClassVar[TargetType]
    values: list[list[int]]
    references: list[list[int]]
    label_names: Sequence[str]
    log_probabilities: np.ndarray | None = None
    """`[row_count, label_count]`: of each label by itself."""
    invalid_count: int = 0
    """The number of generated texts that could be parsed only in part."""

    @cached_property
    def match_counts(self) -> MatchCounts:
        return self._count_matches()

    @abstractmethod
    def _count_matches(self) -> MatchCounts: ...

    @property
    def incorrect_mask(self) -> np.ndarray:
        rows = zip(self.values, self.references, strict=True)
        return np.array([value != reference for value, reference in rows], bool)

    def count_invalid(self) -> int:
        return self.invalid_count

    def to_lists(self) -> tuple[list[Any], list[list[Any]]]:
        """Return the predicted names, and a list that holds the one reference for each row."""
        values, references = self.to_named_lists()
        return values, [[reference] for reference in references]

    def to_named_lists(self) -> tuple[list[Any], list[Any]]:
        return self._get_names(self.values), self._get_names(self.references)

    def _get_names(self, rows: list[list[int]]) -> list[list[str]]:
        return [[self.label_names[label_id] for label_id in row] for row in rows]


class LabelSetPredictions(LabelListPredictions):
    """The types that are counted are all the task's labels, as in scikit-learn's indicator matrices."""

    target_type = "label_set"

    def _count_matches(self) -> MatchCounts:
        predicted = _count_by_row(self.values, len(self.label_names))
        expected = _count_by_row(self.references, len(self.label_names))
        return MatchCounts(predicted * expected, predicted, expected)


class TagPredictions(LabelListPredictions):
    """The types that are counted are those of the predicted and the reference entities, as in seqeval."""

    target_type = "tags"

    def _count_matches(self) -> MatchCounts:
        scheme = parse_tag_scheme(self.label_names)
        predicted = [set(scheme.extract_entities(row)) for row in self.values]
        expected = [set(scheme.extract_entities(row)) for row in self.references]
        correct = list(map(set.intersection, predicted, expected))
        type_names = sorted({entity.type for row in predicted + expected for entity in row})
        type_ids = {name: type_id for type_id, name in enumerate(type_names)}
        matrices = (
            _count_by_row([[type_ids[entity.type] for entity in row] for row in rows], len(type_ids))
            for rows in (correct, predicted, expected)
        )
        return MatchCounts(*matrices)


def _count_by_row(rows: list[list[int]], type_count: int) -> np.ndarray:
    counts = np.zeros((len(rows), type_count), np.int32)
    row_indices = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    np.add.at(counts, (row_indices, np.array([type_id for row in rows for type_id in row], int)), 1)
    return counts
