"""The featurizer of the families with a backbone: prompt rendering, tokenization and truncation."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from t2t_mtl.config.settings import DataSettings, Split, TrainConfig
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.batch import UNALIGNED, Batch
from t2t_mtl.data.features import token_cache
from t2t_mtl.data.features.base import (
    EXTRA_OUTPUT_TOKEN_COUNT,
    ExampleFeatures,
    Featurizer,
    TrainingExamples,
    compute_max_output_length,
)
from t2t_mtl.data.features.length_limits import LengthLimits
from t2t_mtl.data.features.options import Options
from t2t_mtl.data.features.rank_tokens import RANK_TOKENS, RankTokens
from t2t_mtl.data.features.span_alignment import compute_answer_span, compute_context_span
from t2t_mtl.data.features.table_encoding import TableEncoder
from t2t_mtl.data.features.vocabulary_coverage import extend_vocabulary, validate_coverage
from t2t_mtl.data.prompting.formats import TaskFormat, render_targets
from t2t_mtl.data.prompting.serializers import Serializer
from t2t_mtl.data.prompting.templates import Prompt
from t2t_mtl.data.prompting.verbalizers import Verbalizer
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.pretrained.tokenizer import SHOT_SEPARATOR, Tokenizer
from t2t_mtl.pretrained.tokenizer_loading import load_tokenizer
from t2t_mtl.progress import track_progress
from t2t_mtl.ragged import RaggedArray

CHUNK_ROW_COUNT = 4096
CHUNK_BYTE_COUNT = 2**24
TRUNCATION_SAMPLE_SIZE = 1000
# The longest target in tokens is searched among this many of the longest targets in characters.
LONGEST_TARGET_CANDIDATE_COUNT = 100
_MAX_NUMBER_BYTE_COUNT = 24
_LONGEST_LIST_SEPARATOR = "\nAA. "


@dataclass(frozen=True)
class TextFeaturizer(Featurizer):
    """Applies one tokenizer and one run's length limits to any task."""

    tokenizer: Tokenizer
    settings: DataSettings
    added_characters: str = ""
    label_lengths: Mapping[str, int] = field(default_factory=dict)
    """By task, the token count of the longest label. A causal model needs these positions after the input."""
    is_fine_tuned: bool = True
    """Whether this package trains or has trained the model, which therefore ends each target with EOS."""
    rank_tokens: RankTokens = RANK_TOKENS["training"]
    label_whitespace: str = ""
    """The end of the prompt template that `rank_tokens` moves to the start of each label."""

    @classmethod
    def create_for_training(cls, tasks: list[Task], config: TrainConfig, source: ModelSource | None) -> Self:
        assert source is not None
        tokenizer = load_tokenizer(source, is_generative=config.family_spec.has_verbalizers)
        added_characters = extend_vocabulary(tokenizer, tasks, config)
        return cls(tokenizer, config, added_characters, _compute_label_lengths(tokenizer, tasks))

    @classmethod
    def from_pretrained(cls, source: ModelSource, tasks: list[Task], settings: DataSettings) -> Self:
        tokenizer = load_tokenizer(source, is_generative=settings.family_spec.has_verbalizers)
        label_lengths = _compute_label_lengths(tokenizer, tasks)
        # Every export of this package has the key, and no other checkpoint does.
        return cls(tokenizer, settings, label_lengths=label_lengths, is_fine_tuned=source.is_fine_tuned)

    @property
    def _generates_labels(self) -> bool:
        return self.settings.family_spec.has_verbalizers

    def encode_split(
        self, table: SplitTable, prompt: Prompt, row_indices: np.ndarray | None = None
    ) -> ExampleFeatures:
        cache_path = self._get_cache_path(table, prompt)
        # Less than half of a split is tokenized as a table by itself, unless the full split is cached.
        if (
            row_indices is not None
            and 2 * len(row_indices) < len(table)
            and not os.access(cache_path, os.R_OK)
        ):
            return self.encode_split(table.select_rows(row_indices), prompt)
        features = token_cache.read_entry(cache_path)
        if features is None:
            features = self._encode_in_chunks(table, prompt)
            token_cache.write_entry(cache_path, features)
        return features if row_indices is None else features.select_rows(row_indices)

    def encode_without_cache(self, table: SplitTable, prompt: Prompt) -> ExampleFeatures:
        encoder = self._create_encoder(table.task, prompt)
        return ExampleFeatures.concatenate([encoder.encode_table(chunk) for chunk in _split_table(table)])

    def encode_options(self, table: SplitTable, prompt: Prompt) -> Options | None:
        if not (prompt.has_options and self._generates_labels):
            return None
        return self._create_encoder(table.task, prompt).encode_options(table)

    def copy_for_rank_scoring(self, task_format: TaskFormat) -> Self:
        if not self._generates_labels:
            return self
        name: str = self.settings.rank_tokens
        if name == "auto":
            # A pretrained model has not learned that EOS follows an answer, except for T5's own labels.
            is_continuation = self.tokenizer.is_causal or task_format.requires_rank_scoring
            name = "harness" if is_continuation and not self.is_fine_tuned else "training"
        rank_tokens = RANK_TOKENS[name]
        whitespace = rank_tokens.get_moved_whitespace(self.tokenizer, task_format.prompt.trailing_whitespace)
        return replace(self, rank_tokens=rank_tokens, label_whitespace=whitespace)

    def get_stop_text(self, prompt: Prompt) -> str | None:
        tokenizer = self.tokenizer
        imitates_shots = tokenizer.is_causal and not tokenizer.uses_chat_template and not self.is_fine_tuned
        return SHOT_SEPARATOR if prompt.shot_count and imitates_shots else None

    def build_training_examples(
        self, table: SplitTable, task_format: TaskFormat, row_indices: np.ndarray, task_index: int
    ) -> TrainingExamples:
        features = self.encode_split(table, task_format.prompt, row_indices)
        rows = table.select_rows(row_indices)
        task = table.task
        targets = self._encode_training_targets(rows, task_format, features)
        batch = Batch.from_text(np.full(len(rows), task_index), features.inputs, targets)
        batch = replace(batch, token_groups=features.token_groups)
        warning_masks = {"truncated": features.truncated_mask}
        if features.shot_counts is not None:
            warning_masks["dropped_shots"] = features.shot_counts < task_format.prompt.shot_count
        if task_format.verbalizer is not None or task.choices:
            batch = replace(batch, target_values=rows.targets.astype(np.float64))
        elif task_format.serializer is not None and not self._generates_labels:
            batch = replace(batch, target_ids=rows.target_ids)
        else:
            max_target_length = self.limit_output_length(task, self.settings.max_target_tokens)
            # A truncated target also loses its EOS token, so that the model does not learn to stop there.
            batch = replace(batch, targets=targets.truncate_rows(max_target_length))
            if features.context_offsets is None:
                warning_masks["truncated_targets"] = targets.lengths > max_target_length
            else:
                preprocessed_rows = replace(rows, table=task_format.prompt.preprocess_table(rows.table))
                batch = _add_spans(batch, preprocessed_rows, features.context_offsets)
                warning_masks["unaligned"] = (batch.answer_spans == UNALIGNED).any(axis=1)
        return TrainingExamples(batch, warning_masks)

    def _encode_training_targets(
        self, table: SplitTable, task_format: TaskFormat, features: ExampleFeatures
    ) -> RaggedArray:
        """Return the untruncated target tokens of `table`, whose encoding is `features`."""
        if self._generates_labels and (task_format.prompt.has_options or task_format.serializer):
            return self.tokenizer.encode_targets(render_targets(task_format, table))
        if (verbalizer := task_format.verbalizer) is not None:
            label_tokens = self.encode_labels(table.task.name, verbalizer)
            return label_tokens.select_rows(verbalizer.get_label_indices(table.targets))
        return features.targets

    def encode_labels(self, task_name: str, verbalizer: Verbalizer) -> RaggedArray:
        if self._generates_labels:
            self._validate_labels(task_name, verbalizer.texts)
        return self.rank_tokens.encode_options(self.tokenizer, verbalizer.texts, self.label_whitespace)

    def _validate_labels(self, task_name: str, labels: list[str]) -> None:
        """Raise `UserError` unless the model can generate `labels` as distinct texts."""
        label_tokens = self.tokenizer.encode_targets(labels)
        sequences = label_tokens.tolist()
        decoded_texts = self.tokenizer.decode_sequences(sequences)
        decoded_counts = Counter(decoded_texts)
        for label, token_ids, decoded_text in zip(labels, sequences, decoded_texts, strict=True):
            if self.tokenizer.unknown_token_id in token_ids or not decoded_text:
                raise UserError(
                    f"{task_name}: this model cannot generate the label '{label}'. Change the label, use "
                    "another model, or train the model, which adds the missing characters to its "
                    "tokenizer."
                )
            if decoded_counts[decoded_text] > 1:
                raise UserError(
                    f"{task_name}: two labels both decode to '{decoded_text}' after tokenization. Change one."
                )
        position_count = self.tokenizer.max_sequence_length
        if position_count and label_tokens.lengths.max() > position_count:
            raise UserError(
                f"{task_name}: a label has {label_tokens.lengths.max()} tokens, but the model has only "
                f"{position_count} positions. Shorten the label."
            )

    def limit_output_length(self, task: TaskDefinition, length: int) -> int:
        return self._compute_limits(task).limit_output_length(length)

    def _compute_limits(self, task: TaskDefinition) -> LengthLimits:
        label_output_length = None
        has_linear_head = self.settings.family_spec.has_linear_heads and (
            task.span or not task.has_text_target
        )
        # The positions of options are reserved row by row.
        if has_linear_head or task.choices:
            label_output_length = 0
        elif task.name in self.label_lengths:
            label_output_length = self.label_lengths[task.name] + EXTRA_OUTPUT_TOKEN_COUNT
        return LengthLimits.compute(self.tokenizer, self.settings, label_output_length)

    def _create_encoder(self, task: TaskDefinition, prompt: Prompt) -> TableEncoder:
        max_length = self._compute_limits(task).input_length
        return TableEncoder(self.tokenizer, self.settings, task, prompt, max_length, self.rank_tokens)

    def compute_max_text_length(self, table: SplitTable) -> int:
        return self._compute_output_limit(table.targets.tolist())

    def compute_max_serialized_length(self, table: SplitTable, serializer: Serializer) -> int:
        if not self._generates_labels:
            return 0
        self._validate_labels(table.task.name, serializer.literal_texts)
        return self._compute_output_limit(serializer.render_longest_outputs(table))

    def _compute_output_limit(self, texts: list[str]) -> int:
        candidates = sorted(texts, key=len)[-LONGEST_TARGET_CANDIDATE_COUNT:]
        return compute_max_output_length(int(self.tokenizer.encode_targets(candidates).lengths.max()))

    def validate_inputs(self, table: SplitTable, prompt: Prompt) -> None:
        validate_coverage(self.tokenizer, table.table.select(prompt.columns), f"inputs of {table.task.name}")

    def estimate_truncated_fractions(self, task: Task) -> dict[Split, float]:
        prompt = task.formats[0].prompt
        return {
            split: self._estimate_truncated_fraction(table, prompt) for split, table in task.splits.items()
        }

    def _estimate_truncated_fraction(self, table: SplitTable, prompt: Prompt) -> float:
        """Tokenize a random sample of the rows whose byte count allows them to exceed the limit."""
        max_lengths = self._compute_length_upper_bounds(table, prompt)
        candidate_indices = np.flatnonzero(max_lengths > self._compute_limits(table.task).input_length)
        if not len(candidate_indices):
            return 0.0
        sample_size = min(len(candidate_indices), TRUNCATION_SAMPLE_SIZE)
        sampled_indices = np.random.default_rng(0).choice(candidate_indices, sample_size, replace=False)
        features = self.encode_split(table.select_rows(np.sort(sampled_indices)), prompt)
        return float(features.truncated_mask.mean() * len(candidate_indices) / len(table))

    def _compute_length_upper_bounds(self, table: SplitTable, prompt: Prompt) -> np.ndarray:
        """Return an upper bound of each input's token count, given that a token covers at least one byte."""
        empty_input = ("", "") if self._create_encoder(table.task, prompt).layout.is_pair else ""
        special_token_count = len(self.tokenizer.encode_inputs([empty_input]).values)
        # SentencePiece prepends a space, which can be a token by itself.
        fixed_length = len(prompt.literal_text.encode()) + special_token_count + 1
        max_lengths = np.full(len(table), fixed_length)
        for name in {*prompt.columns, *table.task.choices}:
            column = table.table[name]
            if pa.types.is_large_list(column.type):
                column = compute.binary_join(column, pa.scalar(_LONGEST_LIST_SEPARATOR, pa.large_string()))
            if pa.types.is_large_string(column.type):
                lengths = compute.binary_length(column).fill_null(len(prompt.missing_text)).to_numpy()
            else:
                lengths = _MAX_NUMBER_BYTE_COUNT
            max_lengths += lengths * (prompt.columns.count(name) + (name in table.task.choices))
        return max_lengths

    def _get_cache_path(self, table: SplitTable, prompt: Prompt) -> Path:
        return token_cache.get_entry_path(
            table.fingerprint, self._create_encoder(table.task, prompt).cache_key
        )

    def _encode_in_chunks(self, table: SplitTable, prompt: Prompt) -> ExampleFeatures:
        self.validate_inputs(table, prompt)
        encoded_chunks = []
        with track_progress(f"Tokenizing {table.task.name}", len(table)) as progress_bar:
            for chunk in _split_table(table):
                encoded_chunks.append(self.encode_without_cache(chunk, prompt))
                progress_bar.advance(len(chunk))
        return ExampleFeatures.concatenate(encoded_chunks)


def _compute_label_lengths(tokenizer: Tokenizer, tasks: list[Task]) -> dict[str, int]:
    label_lengths = {}
    for task in tasks:
        verbalizers = [task_format.verbalizer for task_format in task.formats if task_format.verbalizer]
        if labels := {text for verbalizer in verbalizers for text in verbalizer.texts}:
            label_lengths[task.name] = int(tokenizer.encode_targets(list(labels)).lengths.max())
    return label_lengths


def _split_table(table: SplitTable) -> Iterator[SplitTable]:
    """Yield consecutive chunks of at most `CHUNK_ROW_COUNT` rows and about `CHUNK_BYTE_COUNT` bytes."""
    start = 0
    while start < len(table):
        chunk = table.table.slice(start, CHUNK_ROW_COUNT)
        while chunk.nbytes > CHUNK_BYTE_COUNT and len(chunk) > 1:
            chunk = chunk.slice(0, len(chunk) // 2)
        yield SplitTable(chunk, table.task)
        start += len(chunk)


def _add_spans(batch: Batch, table: SplitTable, context_offsets: RaggedArray) -> Batch:
    """Return `batch` with the context and answer spans of its rows, which are those of `table`."""
    task = table.task
    assert task.span is not None
    row_offsets = context_offsets.split_rows()
    context_spans = [compute_context_span(offsets) for offsets in row_offsets]
    answer_spans = [
        compute_answer_span(row, task.span, task.target, offsets)
        for row, offsets in zip(table.table.to_pylist(), row_offsets, strict=True)
    ]
    return replace(batch, context_spans=np.array(context_spans), answer_spans=np.array(answer_spans))
