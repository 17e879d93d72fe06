"""Variable-length rows stored contiguously, without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np


def compute_span_indices(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + length)` over `starts` and `lengths`."""
    output_starts = np.cumsum(lengths) - lengths
    return np.repeat(starts - output_starts, lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class RaggedArray:
    """Rows of token ids, character offsets or feature vectors."""

    values: np.ndarray
    """`[sum(lengths), ...]`: the elements of all rows, in row order."""
    lengths: np.ndarray
    """`[row_count]`: the element count of each row."""

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        values = np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum())
        return cls(values, lengths)

    @classmethod
    def from_arrays(cls, rows: Sequence[np.ndarray]) -> Self:
        """Copy `rows`, of which there must be at least one."""
        return cls(np.concatenate(rows), np.fromiter(map(len, rows), np.int64, len(rows)))

    @classmethod
    def from_single_values(cls, values: np.ndarray) -> Self:
        """Create one row of length 1 for each entry along the first axis of `values`."""
        return cls(values, np.ones(len(values), np.int64))

    @classmethod
    def from_empty_rows(cls, row_count: int) -> Self:
        return cls(np.zeros(0, np.int32), np.zeros(row_count, np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts])
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(values, lengths)

    @classmethod
    def concatenate_optional(cls, parts: Sequence[Self | None], row_counts: Sequence[int]) -> Self | None:
        """Concatenate `parts`, of which None stands for empty rows. Return None if all are None."""
        if all(part is None for part in parts):
            return None
        return cls.concatenate(
            [
                cls.from_empty_rows(row_count) if part is None else part
                for part, row_count in zip(parts, row_counts, strict=True)
            ]
        )

    @cached_property
    def starts(self) -> np.ndarray:
        """`[row_count]`: the index in `values` of each row's first element."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def _has_unit_lengths(self) -> bool:
        return bool((self.lengths == 1).all())

    def __len__(self) -> int:
        return len(self.lengths)

    def select_rows(self, row_indices: np.ndarray) -> "RaggedArray":
        # Fast path for numeric features, whose tables have millions of rows of length 1.
        if self._has_unit_lengths:
            return RaggedArray.from_single_values(self.values.take(row_indices, axis=0))
        if not len(self.values):
            return RaggedArray(self.values, np.zeros(len(row_indices), np.int64))
        lengths = self.lengths[row_indices]
        value_indices = compute_span_indices(self.starts[row_indices], lengths)
        return RaggedArray(self.values.take(value_indices, axis=0), lengths)

    def truncate_rows(self, max_length: int) -> "RaggedArray":
        """Return the first `max_length` elements of each row."""
        lengths = np.minimum(self.lengths, max_length)
        return RaggedArray(self.values[compute_span_indices(self.starts, lengths)], lengths)

    def split_rows(self) -> list[np.ndarray]:
        """Return each row as a view of `values`."""
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [self.values[start : start + length] for start, length in spans]

    def tolist(self) -> list[list[int]]:
        return [row.tolist() for row in self.split_rows()]
