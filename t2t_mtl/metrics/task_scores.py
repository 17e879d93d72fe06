"""The scores of one task on one split, and their stored form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

ROW_COUNT_KEY = "n"
INVALID_COUNT_KEY = "invalid"
COUNT_KEYS = (ROW_COUNT_KEY, INVALID_COUNT_KEY)
# A template's scores are stored with the key `held_out`.
RESERVED_KEYS = (*COUNT_KEYS, "held_out")


@dataclass(frozen=True, kw_only=True)
class TaskScores:
    """Metric values, with the number of scored rows and of invalid outputs.

    A value is `None` if the references leave the metric undefined. `primary_metric` is the key of `values`
    that checkpoint selection, row scores and leaderboards use.
    """

    values: Mapping[str, float | None]
    primary_metric: str
    row_count: int
    invalid_count: int

    @property
    def primary_score(self) -> float | None:
        return self.values[self.primary_metric]

    @classmethod
    def from_dict(cls, stored_scores: Mapping[str, float | None]) -> Self:
        """Parse the result of `to_dict`. Raise `ValueError` if it has no metric or no row count."""
        values = {name: value for name, value in stored_scores.items() if name not in COUNT_KEYS}
        metric_names = list(values)
        row_count = stored_scores.get(ROW_COUNT_KEY)
        if not metric_names or not row_count:
            raise ValueError(f"the scores are incomplete: expected a metric and '{ROW_COUNT_KEY}' above 0.")
        return cls(
            values=values,
            primary_metric=metric_names[0],
            row_count=int(row_count),
            invalid_count=int(stored_scores.get(INVALID_COUNT_KEY) or 0),
        )

    def to_dict(self) -> dict[str, float | None]:
        """Return the stored form: the primary metric first, then the other metrics, then the counts."""
        return {
            self.primary_metric: self.primary_score,
            **self.values,
            ROW_COUNT_KEY: self.row_count,
            INVALID_COUNT_KEY: self.invalid_count,
        }


# Both tables are indexed by split, then by task.
type ScoreTable = dict[str, dict[str, TaskScores]]
type StoredScoreTable = dict[str, dict[str, dict[str, float | None]]]


def serialize_scores(score_table: ScoreTable) -> StoredScoreTable:
    return {
        split: {task_name: scores.to_dict() for task_name, scores in scores_by_task.items()}
        for split, scores_by_task in score_table.items()
    }


def parse_scores(stored_table: StoredScoreTable) -> ScoreTable:
    return {
        split: {task_name: TaskScores.from_dict(scores) for task_name, scores in scores_by_task.items()}
        for split, scores_by_task in stored_table.items()
    }
