"""Alignment of a span task's context and answer with the tokens of its input."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from t2t_mtl.config.task import Span
from t2t_mtl.data.batch import NO_ANSWER, UNALIGNED
from t2t_mtl.data.features.input_layout import InputLayout

_CONTEXT_SENTINEL = "\0"


def compute_context_offsets(
    input_offsets: np.ndarray, cells: Mapping[str, str], context_column: str, layout: InputLayout
) -> np.ndarray:
    """Convert `[token_count, 2]` character ranges in the rendered input to ranges in the context cell.

    A token outside the context has the range `(0, 0)`.
    """
    sentinel_cells = {name: text.replace(_CONTEXT_SENTINEL, " ") for name, text in cells.items()}
    sentinel_cells[context_column] = _CONTEXT_SENTINEL
    context_start = layout.render_joined_input(sentinel_cells).index(_CONTEXT_SENTINEL)
    offsets = (input_offsets - context_start).clip(0, len(cells[context_column]))
    starts, stops = offsets.T
    return np.where((starts < stops)[:, None], offsets, 0)


def compute_context_span(context_offsets: np.ndarray) -> tuple[int, int]:
    """Return the indices of the first and last token of the context, or `(0, 0)` if it has no token."""
    _, stops = context_offsets.T
    token_indices = np.flatnonzero(stops).tolist()
    return (token_indices[0], token_indices[-1]) if token_indices else (0, 0)


def find_answer_characters(row: Mapping[str, Any], span: Span, target_column: str) -> tuple[int, int] | None:
    """Return the `(start, stop)` character range of the answer in the context of `row`.

    Use the column `span.start` if the answer occurs at that index. Otherwise use the first match, preferring
    one at word boundaries and with the same case.
    """
    context = row[span.context]
    answer = row[span.text or target_column]
    if span.start:
        start = row[span.start]
        if start >= 0 and context.startswith(answer, start):
            return start, start + len(answer.rstrip())
    literal = re.escape(answer.strip())
    if not literal:
        return None
    for pattern in (rf"(?<!\w){literal}(?!\w)", rf"(?i)(?<!\w){literal}(?!\w)", rf"(?i){literal}"):
        if match := re.search(pattern, context):
            return match.span()
    return None


def compute_answer_span(
    row: Mapping[str, Any], span: Span, target_column: str, context_offsets: np.ndarray
) -> tuple[int, int]:
    """Return the indices of the first and last token of the answer, or `NO_ANSWER` or `UNALIGNED` twice."""
    if row[target_column] == span.no_answer:
        return NO_ANSWER, NO_ANSWER
    character_range = find_answer_characters(row, span, target_column)
    if character_range is None:
        return UNALIGNED, UNALIGNED
    answer_start, answer_stop = character_range
    token_starts, token_stops = context_offsets.T
    if answer_stop > token_stops.max():
        return UNALIGNED, UNALIGNED
    token_indices = np.flatnonzero((token_starts < answer_stop) & (token_stops > answer_start)).tolist()
    return (token_indices[0], token_indices[-1]) if token_indices else (UNALIGNED, UNALIGNED)
