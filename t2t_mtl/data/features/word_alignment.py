"""Alignment of a tagging task's words with the tokens of its input."""

from collections.abc import Sequence

import numpy as np

from t2t_mtl.data.batch import NO_GROUP


def compute_word_groups(words: Sequence[str], context_offsets: np.ndarray) -> np.ndarray:
    """Return the word index at the first token of each word, and `NO_GROUP` at every other token.

    `context_offsets` are the `[token_count, 2]` character ranges in `words` joined by spaces.
    """
    word_lengths = np.fromiter(map(len, words), np.int64)
    word_stops = np.cumsum(word_lengths + 1) - 1
    # A range may include the space before its word, so the last character identifies the word.
    token_stops = context_offsets[:, 1]
    word_indices = np.searchsorted(word_stops, token_stops)
    token_indices = np.flatnonzero(token_stops > (word_stops - word_lengths)[word_indices])
    present_words, first_indices = np.unique(word_indices[token_indices], return_index=True)
    token_groups = np.full(len(context_offsets), NO_GROUP, np.int32)
    token_groups[token_indices[first_indices]] = present_words
    return token_groups
