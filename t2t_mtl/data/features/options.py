"""The tokens of each example's own options, for rank scoring and for an option-scoring head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from t2t_mtl.data.batch import NO_GROUP
from t2t_mtl.ragged import RaggedArray, compute_span_indices


@dataclass(frozen=True)
class Options:
    """The options of some rows, concatenated in row order."""

    tokens: RaggedArray
    """One non-empty row per option."""
    counts: np.ndarray
    """`[row_count]`: the number of options of each row."""
    character_counts: np.ndarray
    """`[option_count]`: the length of each option's text, without the delimiter."""

    @classmethod
    def from_texts(cls, row_texts: Sequence[Sequence[str]], tokens: RaggedArray) -> Self:
        counts = np.fromiter(map(len, row_texts), np.int64)
        return cls(tokens, counts, np.fromiter(map(len, chain.from_iterable(row_texts)), np.int64))

    @cached_property
    def starts(self) -> np.ndarray:
        """`[row_count]`: the index of each row's first option."""
        return np.cumsum(self.counts) - self.counts

    @property
    def max_lengths(self) -> np.ndarray:
        """`[row_count]`: the token count of each row's longest option."""
        return np.maximum.reduceat(self.tokens.lengths, self.starts)

    @property
    def total_lengths(self) -> np.ndarray:
        """`[row_count]`: the token count of all options of each row."""
        return np.add.reduceat(self.tokens.lengths, self.starts)

    def select_rows(self, row_indices: np.ndarray) -> "Options":
        counts = self.counts[row_indices]
        option_indices = compute_span_indices(self.starts[row_indices], counts)
        return Options(self.tokens.select_rows(option_indices), counts, self.character_counts[option_indices])


def append_options(inputs: RaggedArray, options: Options) -> tuple[RaggedArray, RaggedArray]:
    """Return each input followed by its options, and the option index of each token or `NO_GROUP`."""
    option_lengths = options.total_lengths
    lengths = inputs.lengths + option_lengths
    token_groups = RaggedArray(np.full(lengths.sum(), NO_GROUP, np.int32), lengths)
    option_positions = compute_span_indices(token_groups.starts + inputs.lengths, option_lengths)
    option_indices = compute_span_indices(np.zeros_like(options.counts), options.counts)
    token_groups.values[option_positions] = np.repeat(option_indices, options.tokens.lengths)
    token_ids = np.empty(lengths.sum(), np.int32)
    token_ids[compute_span_indices(token_groups.starts, inputs.lengths)] = inputs.values
    token_ids[option_positions] = options.tokens.values
    return RaggedArray(token_ids, lengths), token_groups
