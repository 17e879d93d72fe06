"""The encoding of a table's rows as the input tokens of one task and prompt."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from t2t_mtl.config.settings import DataSettings
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.config.task_shorthand import CHAT_HISTORY_COLUMN
from t2t_mtl.data.features.base import ExampleFeatures
from t2t_mtl.data.features.input_layout import InputLayout
from t2t_mtl.data.features.options import Options, append_options
from t2t_mtl.data.features.rank_tokens import RankTokens
from t2t_mtl.data.features.shot_encoding import ShotEncoder
from t2t_mtl.data.features.span_alignment import compute_context_offsets
from t2t_mtl.data.features.truncation import EncodedInputs, InputEncoder, InputTooLongError
from t2t_mtl.data.features.word_alignment import compute_word_groups
from t2t_mtl.data.prompting.templates import Prompt
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.ragged import RaggedArray

_INPUT_PREVIEW_LENGTH = 60


@dataclass(frozen=True)
class TableEncoder:
    """Encodes rows of `task` under `prompt` in at most `max_length` tokens."""

    tokenizer: Tokenizer
    settings: DataSettings
    task: TaskDefinition
    prompt: Prompt
    max_length: int
    rank_tokens: RankTokens

    @property
    def _has_linear_head(self) -> bool:
        return self.settings.family_spec.has_linear_heads

    @cached_property
    def layout(self) -> InputLayout:
        if self._has_linear_head:
            return InputLayout.create_for_heads(self.prompt, self.task, self.tokenizer)
        moved_whitespace = self.rank_tokens.get_moved_whitespace(
            self.tokenizer, self.prompt.trailing_whitespace
        )
        return InputLayout(self.prompt, removed_suffix=moved_whitespace)

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Everything other than the rows that determines the result of `encode_table`."""
        task = self.task
        return (
            (task.kind, task.target, task.inputs, task.choices, task.never_truncate, task.span, task.chat),
            (
                self.prompt.fingerprint,
                self.prompt.optional_columns,
                self.layout.last_column,
                self.layout.is_pair,
            ),
            (self.tokenizer.fingerprint, self.tokenizer.max_sequence_length, self.max_length),
            (self._has_linear_head, self.rank_tokens, self.prompt.shots, self.prompt.shot_count),
        )

    def encode_table(self, table: SplitTable) -> ExampleFeatures:
        head_options = self._encode_head_options(table)
        max_lengths = self._compute_max_lengths(table, head_options)
        inputs = self._encode_inputs(table, max_lengths)
        features = ExampleFeatures(inputs.token_ids, inputs.truncated_mask, self._encode_text_targets(table))
        if head_options is not None:
            token_ids, token_groups = append_options(inputs.token_ids, head_options)
            return replace(features, inputs=token_ids, token_groups=token_groups)
        if self._has_linear_head:
            return self._add_alignment(features, table, inputs)
        if self.prompt.shot_count:
            texts = [self.layout.render_joined_input(cells) for cells in inputs.row_cells]
            shot_encoder = ShotEncoder(self.tokenizer, self.prompt)
            token_ids, shot_counts = shot_encoder.encode_rows(texts, table.input_keys, max_lengths)
            features = replace(features, inputs=token_ids, shot_counts=shot_counts)
        return replace(features, inputs=self.rank_tokens.finish_inputs(self.tokenizer, features.inputs))

    def encode_options(self, table: SplitTable) -> Options:
        """Encode the options of `table` for a decoder to score."""
        row_texts = self.prompt.render_options(table)
        texts = list(chain.from_iterable(row_texts))
        tokens = self.rank_tokens.encode_options(self.tokenizer, texts, self.layout.removed_suffix)
        return Options.from_texts(row_texts, tokens)

    def _encode_head_options(self, table: SplitTable) -> Options | None:
        """Encode the options that follow the input under an option-scoring head, each ending with EOS."""
        if not (self._has_linear_head and self.task.choices):
            return None
        texts = [f" {text}" for text in chain.from_iterable(table.choices)]
        sequences = self.tokenizer.encode_continuations(texts).tolist()
        tokens = RaggedArray.from_lists([[*sequence, self.tokenizer.eos_token_id] for sequence in sequences])
        return Options.from_texts(table.choices, tokens)

    def _compute_max_lengths(self, table: SplitTable, head_options: Options | None) -> np.ndarray:
        """Return each row's input limit, which leaves the positions that its options need."""
        if head_options is not None:
            return self.max_length - head_options.total_lengths
        max_lengths = np.full(len(table), self.max_length)
        position_count = self.tokenizer.max_sequence_length
        if self._has_linear_head or not self.prompt.has_options or position_count is None:
            return max_lengths
        option_lengths = self.encode_options(table).max_lengths
        if option_lengths.max() > position_count:
            raise UserError(
                f"{self.task.name}: an option has {option_lengths.max()} tokens, but the model has only "
                f"{position_count} positions. Shorten the option, or use a model with more positions."
            )
        if self.tokenizer.is_causal:
            return np.minimum(max_lengths, position_count - option_lengths)
        return max_lengths

    def _encode_text_targets(self, table: SplitTable) -> RaggedArray:
        if self.task.has_text_target and self.task.target in table.table.column_names and table.is_labeled:
            return self.tokenizer.encode_targets(table.targets.tolist())
        return RaggedArray.from_empty_rows(len(table))

    def _add_alignment(
        self, features: ExampleFeatures, table: SplitTable, inputs: EncodedInputs
    ) -> ExampleFeatures:
        """Add what a span head or a token head needs to map tokens to the row's text."""
        if self.task.span:
            offsets = self._compute_column_offsets(inputs, self.task.span.context)
            context_offsets = RaggedArray(np.concatenate(offsets, dtype=np.int32), features.inputs.lengths)
            return replace(features, context_offsets=context_offsets)
        if self.task.kind_spec.has_word_input:
            offsets = self._compute_column_offsets(inputs, self.task.inputs[0])
            row_groups = list(map(compute_word_groups, table.words, offsets))
            return replace(features, token_groups=RaggedArray.from_arrays(row_groups))
        return features

    def _compute_column_offsets(self, inputs: EncodedInputs, column_name: str) -> list[np.ndarray]:
        """Return for each row the `[token_count, 2]` character ranges of its tokens in one cell."""
        texts = [self.layout.render_input(cells) for cells in inputs.row_cells]
        return [
            compute_context_offsets(offsets, cells, column_name, self.layout)
            for offsets, cells in zip(self.tokenizer.compute_offsets(texts), inputs.row_cells, strict=True)
        ]

    def _encode_inputs(self, table: SplitTable, max_lengths: np.ndarray) -> EncodedInputs:
        row_cells = self.prompt.format_cells(table.table)
        text_columns = {
            name
            for name, cell in row_cells[0].items()
            if isinstance(cell, str) and not pa.types.is_primitive(table.table[name].type)
        }
        truncatable_columns = text_columns - {*self.task.never_truncate, *self.prompt.option_columns}
        # A transcript ends with the turn to answer.
        suffix_columns = [CHAT_HISTORY_COLUMN] if self.task.chat else []
        encoder = InputEncoder(
            self.tokenizer, self.layout, truncatable_columns, self.max_length, suffix_columns
        )
        try:
            return encoder.encode_rows_within(row_cells, max_lengths)
        except InputTooLongError as error:
            raise UserError(self._describe_long_input(self.prompt.render_input(error.cells))) from error

    def _describe_long_input(self, input_text: str) -> str:
        limit = f"max_input_tokens={self.max_length}"
        hint = "Increase --max-input-tokens"
        if (
            self.max_length < self.settings.max_input_tokens
            or self.max_length == self.tokenizer.max_sequence_length
        ):
            limit = f"the {max(self.max_length, 0)} input tokens for which the model has positions"
            hint = "Shorten them, or use a model with more positions"
        options = "the options, " if self.prompt.has_options else ""
        return (
            f"{self.task.name}: the prompt template, {options}the numeric columns and the never_truncate "
            f"columns {self.task.never_truncate} leave no tokens for the other columns at {limit}. "
            f"Input: {input_text[:_INPUT_PREVIEW_LENGTH] + '...'!r}. {hint}."
        )
