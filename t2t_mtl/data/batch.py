"""A host-side batch of examples from any number of tasks, and its division into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from t2t_mtl.ragged import RaggedArray

NO_ANSWER = -1
"""In `Batch.answer_spans`: the example has no answer."""
UNALIGNED = -2
"""In `Batch.answer_spans`: the answer does not occur in the context, or was truncated."""
NO_GROUP = -1
"""In `token_groups`: the token belongs to no option, or is not the first token of a word."""


@dataclass(frozen=True)
class Batch:
    """Training examples. A target field that an example's task does not use is zero or empty."""

    task_indices: np.ndarray
    """`[row_count]`: the index of each example's task among the training tasks."""
    inputs: RaggedArray
    """Token ids, or one feature vector per row for the numeric family."""
    targets: RaggedArray
    """The token ids that a decoder is trained to generate."""
    target_values: np.ndarray
    """`[row_count]`, float64: the class id, the option index or the regression target."""
    context_spans: np.ndarray
    """`[row_count, 2]`: for a span head, the indices of the first and last token of the context."""
    answer_spans: np.ndarray
    """`[row_count, 2]`: the same for the answer, or `NO_ANSWER` or `UNALIGNED` in both columns."""
    token_groups: RaggedArray | None = None
    """For a linear head, each input token's option index or word index, or `NO_GROUP`."""
    target_ids: RaggedArray | None = None
    """For a linear head, the label ids of a multi-label example, or the tag id of each word."""

    @classmethod
    def from_text(cls, task_indices: np.ndarray, inputs: RaggedArray, targets: RaggedArray) -> Self:
        """Create a batch whose target values and spans are zero."""
        row_count = len(task_indices)
        return cls(
            task_indices,
            inputs,
            targets,
            target_values=np.zeros(row_count),
            context_spans=np.zeros((row_count, 2), np.int64),
            answer_spans=np.zeros((row_count, 2), np.int64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        row_counts = list(map(len, parts))
        return cls(
            np.concatenate([part.task_indices for part in parts]),
            RaggedArray.concatenate([part.inputs for part in parts]),
            RaggedArray.concatenate([part.targets for part in parts]),
            np.concatenate([part.target_values for part in parts]),
            np.concatenate([part.context_spans for part in parts]),
            np.concatenate([part.answer_spans for part in parts]),
            RaggedArray.concatenate_optional([part.token_groups for part in parts], row_counts),
            RaggedArray.concatenate_optional([part.target_ids for part in parts], row_counts),
        )

    def __len__(self) -> int:
        return len(self.task_indices)

    @property
    def token_counts(self) -> np.ndarray:
        """`[row_count]`: the number of input and target tokens of each example."""
        return self.inputs.lengths + self.targets.lengths

    def select_rows(self, row_indices: np.ndarray) -> "Batch":
        return Batch(
            self.task_indices[row_indices],
            self.inputs.select_rows(row_indices),
            self.targets.select_rows(row_indices),
            self.target_values[row_indices],
            self.context_spans.take(row_indices, axis=0),
            self.answer_spans.take(row_indices, axis=0),
            None if self.token_groups is None else self.token_groups.select_rows(row_indices),
            None if self.target_ids is None else self.target_ids.select_rows(row_indices),
        )


def split_micro_batches(
    token_counts: np.ndarray, token_budget: int, *, rank: int = 0, world_size: int = 1
) -> list[np.ndarray]:
    """Return the row indices of each micro-batch of `rank`.

    Rows are sorted by descending `token_counts` and assigned to the `world_size` ranks round-robin, so a
    micro-batch contains rows of similar length. It has at most `token_budget` tokens, except that a row
    which exceeds the budget forms a micro-batch by itself.
    """
    row_indices = np.argsort(-token_counts, kind="stable")[rank::world_size]
    cumulative_counts = np.cumsum(token_counts[row_indices])
    micro_batches = []
    start = 0
    while start < len(row_indices):
        preceding_count = cumulative_counts[start] - token_counts[row_indices[start]]
        stop = int(np.searchsorted(cumulative_counts, preceding_count + token_budget, side="right"))
        stop = max(start + 1, stop)
        micro_batches.append(row_indices[start:stop])
        start = stop
    return micro_batches
