"""Tokenization within a length limit, by truncating an input's longest fields and never its template."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from t2t_mtl.data.features.input_layout import InputLayout
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.ragged import RaggedArray

# The last tokens of a cell's prefix can differ from those of the whole cell, within one word.
_PREFIX_MARGIN_TOKEN_COUNT = 128
_INITIAL_CHARACTERS_PER_TOKEN = 5

type Cells = dict[str, Any]


class InputTooLongError(Exception):
    """The parts of an input that cannot be truncated leave less than one token for each other field."""

    def __init__(self, cells: Cells):
        super().__init__()
        self.cells = cells


@dataclass(frozen=True)
class EncodedInputs:
    row_cells: list[Cells]
    """The cells after truncation."""
    token_ids: RaggedArray
    truncated_mask: np.ndarray


def allocate_token_budget(lengths: list[int], token_budget: int) -> list[int]:
    """Reduce `lengths`, longest first, until their sum is at most `token_budget`."""
    allocated_lengths = [0] * len(lengths)
    remaining_budget = token_budget
    for allocated_count, field_index in enumerate(np.argsort(lengths, kind="stable")):
        equal_allocation = remaining_budget // (len(lengths) - allocated_count)
        allocated_lengths[field_index] = min(lengths[field_index], equal_allocation)
        remaining_budget -= allocated_lengths[field_index]
    return allocated_lengths


@dataclass(frozen=True)
class InputEncoder:
    """Encodes rows to at most `max_length` tokens. Of a long cell, it tokenizes only a prefix."""

    tokenizer: Tokenizer
    layout: InputLayout
    truncatable_columns: Collection[str]
    max_length: int
    suffix_columns: Collection[str] = ()
    """The columns that are truncated at their start. Their "prefix" is counted from the end of the cell."""

    @property
    def _prefix_token_count(self) -> int:
        return self.max_length + _PREFIX_MARGIN_TOKEN_COUNT

    @property
    def _initial_prefix_length(self) -> int:
        return _INITIAL_CHARACTERS_PER_TOKEN * self._prefix_token_count

    def encode_rows(self, row_cells: Sequence[Cells]) -> EncodedInputs:
        """Raise `InputTooLongError` for a row that cannot be truncated to `max_length` tokens."""
        long_mask = np.array([self._has_long_cell(cells) for cells in row_cells], bool)
        short_indices = np.flatnonzero(~long_mask).tolist()
        short_texts = [self.layout.render_input(row_cells[index]) for index in short_indices]
        short_inputs = self.tokenizer.encode_inputs(short_texts)
        truncated_mask = long_mask.copy()
        truncated_mask[short_indices] = short_inputs.lengths > self.max_length
        encoded_cells = list(row_cells)
        if not truncated_mask.any():
            return EncodedInputs(encoded_cells, short_inputs, truncated_mask)

        sequences = dict(zip(short_indices, short_inputs.split_rows(), strict=True))
        for index in np.flatnonzero(truncated_mask).tolist():
            cells = row_cells[index]
            prefix_lengths = {
                name: self._compute_prefix_lengths(name, text)
                for name, text in cells.items()
                if name in self.truncatable_columns
            }
            # A long cell may have few tokens, and a template may omit it.
            if long_mask[index] and not self._renders_oversized_field(cells, prefix_lengths):
                sequences[index] = self._encode_row(cells)
                truncated_mask[index] = len(sequences[index]) > self.max_length
            if truncated_mask[index]:
                encoded_cells[index], sequences[index] = self._truncate_row(cells, prefix_lengths)
        token_ids = RaggedArray.from_arrays([sequences[index] for index in range(len(row_cells))])
        return EncodedInputs(encoded_cells, token_ids, truncated_mask)

    def encode_rows_within(self, row_cells: Sequence[Cells], max_lengths: np.ndarray) -> EncodedInputs:
        """Like `encode_rows`, with each row's own limit, which is at most `max_length`."""
        inputs = self.encode_rows(row_cells)
        long_indices = np.flatnonzero(inputs.token_ids.lengths > max_lengths).tolist()
        if not long_indices:
            return inputs
        sequences = inputs.token_ids.split_rows()
        for index in long_indices:
            row = replace(self, max_length=max(int(max_lengths[index]), 0)).encode_rows([row_cells[index]])
            sequences[index] = row.token_ids.values
            [inputs.row_cells[index]] = row.row_cells
            inputs.truncated_mask[index] = True
        return replace(inputs, token_ids=RaggedArray.from_arrays(sequences))

    def _has_long_cell(self, cells: Cells) -> bool:
        max_cell_length = self._initial_prefix_length
        return any(isinstance(cell, str) and len(cell) > max_cell_length for cell in cells.values())

    def _encode_row(self, cells: Cells) -> np.ndarray:
        return self.tokenizer.encode_inputs([self.layout.render_input(cells)]).values

    def _compute_prefix_lengths(self, name: str, text: str) -> np.ndarray:
        """Return the number of characters before each of the first `_prefix_token_count` or more tokens."""
        character_count = self._initial_prefix_length
        while True:
            prefix = self._truncate_cell(name, text, character_count)
            [prefix_lengths] = self.tokenizer.compute_prefix_lengths([prefix])
            if name in self.suffix_columns:
                prefix_lengths = len(prefix) - np.append(prefix_lengths, len(prefix))[:0:-1]
            if character_count >= len(text) or len(prefix_lengths) >= self._prefix_token_count:
                return prefix_lengths
            character_count *= 2

    def _truncate_cell(self, name: str, text: str, character_count: int) -> str:
        if name in self.suffix_columns:
            return text[max(len(text) - character_count, 0) :]
        return text[:character_count]

    def _renders_oversized_field(self, cells: Cells, prefix_lengths: dict[str, np.ndarray]) -> bool:
        text = self.layout.render_joined_input(cells)
        return any(
            len(lengths) >= self._prefix_token_count and cells[name].strip() in text
            for name, lengths in prefix_lengths.items()
        )

    def _count_field_tokens(self, cells: Cells, prefix_lengths: dict[str, np.ndarray]) -> list[int]:
        """Return token counts that `allocate_token_budget` treats as it would those of the whole cells."""
        token_counts = {name: len(lengths) for name, lengths in prefix_lengths.items()}
        oversized_names = [name for name, count in token_counts.items() if count > self.max_length]
        # The remainder of the budget goes to the longest fields, and prefixes do not determine their order.
        if len(oversized_names) > 1:
            whole_cells = self.tokenizer.encode_inputs([cells[name] for name in oversized_names])
            token_counts.update(zip(oversized_names, whole_cells.lengths.tolist(), strict=True))
        return list(token_counts.values())

    def _truncate_row(self, cells: Cells, prefix_lengths: dict[str, np.ndarray]) -> tuple[Cells, np.ndarray]:
        """Return the truncated cells and their tokens. `prefix_lengths` has each truncatable column."""
        field_lengths = self._count_field_tokens(cells, prefix_lengths)
        fixed_length = len(self._encode_row(cells | dict.fromkeys(prefix_lengths, "")))
        available_length = self.max_length - fixed_length
        token_budget = available_length
        # Tokens can merge across a field boundary and a template can repeat a field, so the first attempt may
        # still exceed `max_length`.
        while prefix_lengths and token_budget >= len(prefix_lengths):
            truncated_cells = dict(cells)
            token_counts = allocate_token_budget(field_lengths, token_budget)
            for (name, lengths), token_count in zip(prefix_lengths.items(), token_counts, strict=True):
                if token_count < len(lengths):
                    truncated_cells[name] = self._truncate_cell(name, cells[name], lengths[token_count])
            token_ids = self._encode_row(truncated_cells)
            if len(token_ids) <= self.max_length:
                return truncated_cells, token_ids
            scaled_budget = token_budget * available_length // (len(token_ids) - fixed_length)
            token_budget = min(token_budget - 1, scaled_budget)
        raise InputTooLongError(cells)
