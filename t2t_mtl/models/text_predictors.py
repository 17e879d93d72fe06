"""How a decoder predicts each kind of task: by generating text, or by ranking labels or options."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import log_softmax

from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.prompting.serializers import LabelSetSerializer, Serializer
from t2t_mtl.data.prompting.verbalizers import NumberVerbalizer
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.generation.base import TextDecoder
from t2t_mtl.generation.beam_search import search_beams
from t2t_mtl.generation.label_scoring import score_label_forest
from t2t_mtl.generation.label_trie import LabelForest
from t2t_mtl.generation.text_generator import GeneratedText, TextGenerator
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.metrics.label_matching import build_label_parser
from t2t_mtl.models.label_set_predictor import LabelSetPredictor
from t2t_mtl.models.predictors import FunctionPredictor, Prediction, Predictor
from t2t_mtl.models.rank_predictors import (
    TRIE_NODE_COST,
    build_label_rank_predictor,
    build_option_predictor,
    predict_most_likely_class,
    predict_most_likely_option,
)
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.ragged import RaggedArray

# The memory of one position's logits, in cached decoder positions.
LOGITS_COST = 24
SHORT_OUTPUT_LENGTH = 16

type ParseOutput = Callable[[GeneratedText, int], Prediction]
"""Takes an output and the index of its row in the evaluation set."""


def build_text_predictor(
    decoder: TextDecoder, tokenizer: Tokenizer, evaluation_set: EvaluationSet
) -> Predictor:
    if evaluation_set.options is not None:
        has_classes = evaluation_set.task.definition.kind_spec.has_classes
        predict_row = predict_most_likely_class if has_classes else predict_most_likely_option
        return build_option_predictor(decoder, evaluation_set.options, predict_row)
    generator = TextGenerator(decoder, tokenizer, evaluation_set.stop_text)
    if (serializer := evaluation_set.task_format.serializer) is not None:
        return _build_serialized_predictor(generator, evaluation_set, serializer)
    labels = evaluation_set.label_tokens
    if labels is None:
        return _build_search_predictor(generator, _parse_free_text, evaluation_set)
    verbalizer = evaluation_set.task_format.verbalizer
    if isinstance(verbalizer, NumberVerbalizer):
        return _build_number_predictor(generator, evaluation_set, labels, verbalizer)
    if evaluation_set.uses_rank_scoring:
        return build_label_rank_predictor(decoder, labels, predict_most_likely_class)
    # Outputs are compared with labels as the tokenizer decodes them, with spaces and accents normalized.
    label_texts = tokenizer.decode_sequences(labels.tolist())
    parse_text = build_label_parser(label_texts, is_exact=evaluation_set.task.definition.exact_labels)
    parse_output = partial(_parse_label, parse_text)
    if evaluation_set.needs_probabilities:
        return _ScoredGreedyPredictor(generator, labels, parse_output, evaluation_set.max_output_length)
    return GreedyPredictor.from_evaluation_set(generator, parse_output, evaluation_set)


class GreedyPredictor(Predictor):
    """Predicts from generated text alone, so tasks with one decoder can share their batches."""

    def __init__(
        self,
        generator: TextGenerator,
        parsers: list[ParseOutput],
        row_counts: list[int],
        max_lengths: list[int],
    ):
        """Take one list entry for each evaluation set. Rows are numbered consecutively across sets."""
        self._generator = generator
        self._parsers = parsers
        self._row_counts = row_counts
        self._max_lengths = max_lengths
        self._set_ends = np.cumsum(row_counts)
        self.extra_token_count = max(max_lengths) + LOGITS_COST

    @classmethod
    def from_evaluation_set(
        cls, generator: TextGenerator, parse_output: ParseOutput, evaluation_set: EvaluationSet
    ) -> Self:
        return cls(generator, [parse_output], [len(evaluation_set)], [evaluation_set.max_output_length])

    @property
    def batch_key(self) -> Hashable:
        # Similar lengths only, because the KV cache of a batch is as long as its longest output may be.
        length_class = max(*self._max_lengths, SHORT_OUTPUT_LENGTH).bit_length()
        return id(self._generator.decoder), self._generator.stop_text, length_class

    def merge_predictors(self, others: Sequence["GreedyPredictor"]) -> Predictor:
        members = [self, *others]
        return GreedyPredictor(
            self._generator,
            parsers=[parser for member in members for parser in member._parsers],
            row_counts=[row_count for member in members for row_count in member._row_counts],
            max_lengths=[max_length for member in members for max_length in member._max_lengths],
        )

    def predict_rows(self, encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        set_indices = np.searchsorted(self._set_ends, row_indices, side="right")
        set_rows = row_indices - (self._set_ends - self._row_counts)[set_indices]
        outputs = self._generator.generate_greedily(encoded, np.array(self._max_lengths)[set_indices])
        return [
            self._parsers[set_index](output, row)
            for set_index, output, row in zip(set_indices.tolist(), outputs, set_rows.tolist(), strict=True)
        ]


class _ScoredGreedyPredictor(Predictor):
    """Predicts the greedily generated label, with the probability of every label."""

    def __init__(
        self, generator: TextGenerator, labels: RaggedArray, parse_output: ParseOutput, max_length: int
    ):
        self._generator = generator
        self._scorer = generator.decoder.create_scorer()
        self._parse_output = parse_output
        self._label_texts = generator.tokenizer.decode_sequences(labels.tolist())
        self._max_length = max_length
        self._ends_with_eos = generator.stop_text is None
        if not self._ends_with_eos:
            labels = RaggedArray.from_lists([label[:-1] or label for label in labels.tolist()])
        self._forest = LabelForest(labels, generator.decoder.max_trie_token_count)
        self.extra_token_count = max_length + TRIE_NODE_COST * self._forest.max_node_count

    def predict_rows(self, encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        scores = score_label_forest(self._scorer, encoded, self._forest)
        greedy_mask = scores.greedy_mask & self._ends_with_eos
        outputs = [
            GeneratedText(self._label_texts[label], is_finished=True) for label in greedy_mask.argmax(1)
        ]
        # Only rows whose greedy output is none of the labels must be decoded token by token.
        unmatched_rows = np.flatnonzero(~greedy_mask.any(1))
        if len(unmatched_rows):
            generated = self._generator.generate_greedily(
                encoded.select_rows(unmatched_rows), self._max_length
            )
            for row, output in zip(unmatched_rows, generated, strict=True):
                outputs[row] = output
        predictions = map(self._parse_output, outputs, row_indices.tolist())
        log_probabilities = log_softmax(scores.log_probabilities, axis=1)
        return [
            replace(prediction, log_probabilities=row)
            for prediction, row in zip(predictions, log_probabilities, strict=True)
        ]


def _build_search_predictor(
    generator: TextGenerator, parse_output: ParseOutput, evaluation_set: EvaluationSet
) -> Predictor:
    """Generate with the number of beams that `evaluation_set` requests."""
    beam_count = evaluation_set.beam_count
    if beam_count == 1:
        return GreedyPredictor.from_evaluation_set(generator, parse_output, evaluation_set)

    def predict_with_beams(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        sequences = search_beams(
            generator.decoder,
            encoded,
            max_length=evaluation_set.max_output_length,
            beam_count=beam_count,
            length_penalty=evaluation_set.task.definition.length_penalty,
        )
        return list(map(parse_output, generator.decode_sequences(sequences), row_indices.tolist()))

    return FunctionPredictor(
        predict_with_beams, beam_count * (evaluation_set.max_output_length + LOGITS_COST)
    )


def _build_serialized_predictor(
    generator: TextGenerator, evaluation_set: EvaluationSet, serializer: Serializer
) -> Predictor:
    parse_output = partial(_parse_serialized_text, serializer, evaluation_set.table)
    predictor = _build_search_predictor(generator, parse_output, evaluation_set)
    if isinstance(serializer, LabelSetSerializer):
        return LabelSetPredictor(predictor, generator, serializer)
    return predictor


def _build_number_predictor(
    generator: TextGenerator, evaluation_set: EvaluationSet, labels: RaggedArray, verbalizer: NumberVerbalizer
) -> Predictor:
    def predict_mean(log_likelihoods: np.ndarray) -> Prediction:
        return Prediction(float(np.exp(log_softmax(log_likelihoods)) @ verbalizer.values))

    def predict_mode(log_likelihoods: np.ndarray) -> Prediction:
        return Prediction(float(verbalizer.values[log_likelihoods.argmax()]))

    if verbalizer.grid.predict == "expectation":
        # Greedy search would give the mode, but the mean minimizes the squared error.
        return build_label_rank_predictor(generator.decoder, labels, predict_mean)
    if evaluation_set.uses_rank_scoring:
        return build_label_rank_predictor(generator.decoder, labels, predict_mode)
    parse_output = partial(_parse_label, verbalizer.parse_output)
    return GreedyPredictor.from_evaluation_set(generator, parse_output, evaluation_set)


def _parse_free_text(output: GeneratedText, row_index: int) -> Prediction:
    return Prediction(output.text, reached_max_length=not output.is_finished)


def _parse_label(parse_text: Callable[[str], float], output: GeneratedText, row_index: int) -> Prediction:
    value = parse_text(output.text) if output.is_finished else math.nan
    return Prediction(value, output.text, reached_max_length=not output.is_finished)


def _parse_serialized_text(
    serializer: Serializer, table: SplitTable, output: GeneratedText, row_index: int
) -> Prediction:
    label_ids = serializer.parse_output(output.text, table, row_index)
    return Prediction(label_ids, output.text, reached_max_length=not output.is_finished)
