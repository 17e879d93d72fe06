"""Predicting by the log-likelihood of each label of a task, or of each option of a row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from t2t_mtl.data.features.options import Options
from t2t_mtl.generation.base import TextDecoder
from t2t_mtl.generation.label_scoring import score_label_forest
from t2t_mtl.generation.label_trie import LabelForest
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.predictors import FunctionPredictor, Prediction, Predictor
from t2t_mtl.ragged import RaggedArray

# The memory of one node of a trie, in cached decoder positions.
TRIE_NODE_COST = 8

type PredictRow = Callable[[np.ndarray], Prediction]
"""Takes the log-likelihoods of the labels or options of one row."""


def predict_most_likely_class(log_likelihoods: np.ndarray) -> Prediction:
    return Prediction(
        int(log_likelihoods.argmax()),
        log_probabilities=log_softmax(log_likelihoods),
        log_likelihoods=log_likelihoods,
    )


def predict_most_likely_option(log_likelihoods: np.ndarray) -> Prediction:
    return replace(predict_most_likely_class(log_likelihoods), log_probabilities=log_likelihoods)


def build_label_rank_predictor(
    decoder: TextDecoder, labels: RaggedArray, predict_row: PredictRow
) -> Predictor:
    forest = LabelForest(labels, decoder.max_trie_token_count)
    scorer = decoder.create_scorer()

    def predict_by_rank(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        scores = score_label_forest(scorer, encoded, forest).log_probabilities
        return list(map(predict_row, scores))

    return FunctionPredictor(predict_by_rank, TRIE_NODE_COST * forest.max_node_count)


def build_option_predictor(decoder: TextDecoder, options: Options, predict_row: PredictRow) -> Predictor:
    scorer = decoder.create_scorer()

    def predict_options(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        row_options = options.select_rows(row_indices)
        option_rows = np.repeat(np.arange(len(row_indices)), row_options.counts)
        scores = scorer.score_candidates(encoded, option_rows, row_options.tokens).log_probabilities
        return list(map(predict_row, np.split(scores, row_options.starts[1:])))

    # The decoder bounds the memory of its passes, so this only limits the options' tokens on the host.
    return FunctionPredictor(
        predict_options, int(options.tokens.lengths.sum()) // max(1, len(options.counts))
    )
