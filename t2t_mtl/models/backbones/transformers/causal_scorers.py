"""Scoring candidates with a decoder-only model, whose key-value cache holds what the sequences share."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from t2t_mtl.generation.base import LabelScores
from t2t_mtl.generation.candidate_scoring import (
    DecoderInputs,
    concatenate_scores,
    get_position_budget,
    score_labels_as_candidates,
    score_tokens,
    split_into_chunks,
    sum_token_scores,
)
from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.generation.token_forest import TokenForest, count_shared_tokens
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.models.backbones.transformers.attention import build_forest_plan
from t2t_mtl.models.backbones.transformers.encoders import copy_to_host
from t2t_mtl.models.backbones.transformers.padding import pad_rows
from t2t_mtl.ragged import RaggedArray, compute_span_indices

if TYPE_CHECKING:
    from t2t_mtl.models.backbones.transformers.causal_decoder import CausalDecoder

# Building a forest takes host memory for every token of every sequence, shared or not.
_MAX_FOREST_TOKEN_COUNT = 2**21
# A position with logits takes the memory of this many without.
_TOKENS_PER_LOGIT_ROW = 2
# This many cached tokens take the memory of one row of logits.
_CACHED_TOKENS_PER_LOGIT_ROW = 4
# Running each row separately must save this fraction of a pass's position budget for each row.
_MIN_SAVED_FRACTION = 1 / 8


class CausalScorer:
    """Selects for each batch the way of sharing its prompts that the model supports."""

    def __init__(self, decoder: "CausalDecoder"):
        self._decoder = decoder
        self._forest_scorer = ForestScorer(decoder)
        self._row_scorer = RowScorer(decoder)

    def score_labels(self, encoded: PackedTensor, trie: LabelTrie) -> LabelScores:
        return score_labels_as_candidates(self, encoded, trie)

    def score_candidates(
        self, encoded: PackedTensor, row_indices: np.ndarray, targets: RaggedArray
    ) -> LabelScores:
        decoder = self._decoder
        prompts = copy_to_host(encoded)
        lengths = prompts.lengths[row_indices] + targets.lengths
        if decoder.can_pack(lengths.max()) and decoder.cache_parameter_name is not None:
            return concatenate_scores(
                self._forest_scorer.score_candidates(
                    prompts, row_indices[chunk], targets.select_rows(chunk), encoded.kernels
                )
                for chunk in split_into_chunks(lengths, _MAX_FOREST_TOKEN_COUNT)
            )
        if decoder.can_extend_cache and _is_row_scorer_faster(prompts, row_indices, encoded.kernels):
            return self._row_scorer.score_candidates(prompts, row_indices, targets, encoded.kernels)
        return decoder.score_candidates(encoded, row_indices, targets)


class ForestScorer:
    """Runs the prefix tree of all sequences in preorder, in passes of bounded size, and each node once.

    Between passes, and between calls, the cache holds the path to the current node.
    """

    def __init__(self, decoder: "CausalDecoder"):
        self._decoder = decoder
        self._cache: Any = DynamicCache()
        self._cached_token_ids = np.empty(0, np.int64)

    def score_candidates(
        self, prompts: RaggedArray, row_indices: np.ndarray, targets: RaggedArray, kernels: KernelBackend
    ) -> LabelScores:
        inputs = DecoderInputs.from_targets(prompts.select_rows(row_indices), targets)
        forest = TokenForest(inputs.sequences)
        predicting_nodes = inputs.find_predicting_nodes(forest)
        token_order = np.argsort(predicting_nodes, kind="stable")
        sorted_nodes = predicting_nodes[token_order]
        # The nodes up to the first predicting one are a path from the root.
        first_node = count_shared_tokens(self._cached_token_ids, forest.token_ids[: sorted_nodes[0]])
        self._retain_entries(np.arange(first_node), kernels)
        costs = np.ones(len(forest), np.int64)
        costs[sorted_nodes] = _TOKENS_PER_LOGIT_ROW
        parts = []
        for chunk in split_into_chunks(
            costs[first_node:], _TOKENS_PER_LOGIT_ROW * get_position_budget(kernels)
        ):
            nodes = range(first_node + chunk[0], first_node + chunk[-1] + 1)
            tokens = slice(*np.searchsorted(sorted_nodes, [nodes.start, nodes.stop]))
            token_ids = targets.values[token_order[tokens]]
            parts.append(self._score_nodes(forest, nodes, sorted_nodes[tokens], token_ids, kernels))
        original_order = np.argsort(token_order)
        token_scores = LabelScores(*(values[original_order] for values in concatenate_scores(parts)))
        return sum_token_scores(token_scores, targets)

    def _score_nodes(
        self,
        forest: TokenForest,
        nodes: range,
        predicting_nodes: np.ndarray,
        token_ids: np.ndarray,
        kernels: KernelBackend,
    ) -> LabelScores:
        """Run `nodes`, whose ancestors are cached, and score `token_ids` at their `predicting_nodes`."""
        outputs = np.unique_inverse(predicting_nodes - nodes.start)
        # A pass within a long prompt has no output, and not every output layer accepts an empty input.
        output_positions = outputs.values if len(token_ids) else np.zeros(1, np.int64)
        logits = self._decoder.compute_packed_logits(
            copy_to_device(forest.token_ids[nodes.start : nodes.stop], kernels.device),
            forest.depths[nodes.start : nodes.stop],
            build_forest_plan(forest, kernels, nodes),
            copy_to_device(output_positions, kernels.device),
            **self._decoder.build_cache_arguments(self._cache),
        )
        retained_nodes = forest.get_ancestors(min(nodes.stop, len(forest) - 1))
        self._retain_entries(np.searchsorted(forest.list_path_nodes(nodes), retained_nodes), kernels)
        self._cached_token_ids = forest.token_ids[retained_nodes]
        return score_tokens(logits, outputs.inverse_indices, token_ids, kernels)

    def _retain_entries(self, entry_indices: np.ndarray, kernels: KernelBackend) -> None:
        indices = copy_to_device(entry_indices, kernels.device)
        for layer in self._cache.layers:
            if layer.is_initialized:
                layer.keys = layer.keys.index_select(2, indices)
                layer.values = layer.values.index_select(2, indices)


class RowScorer:
    """Extends copies of the model's usual cache: by the shared prefix, by one prompt, and by its candidates.

    It serves models that cannot run on packed sequences, such as those with a sliding window.
    """

    def __init__(self, decoder: "CausalDecoder"):
        self._decoder = decoder
        self._prefix = np.empty(0, np.int64)
        self._prefix_cache = self._create_cache()

    def score_candidates(
        self, prompts: RaggedArray, row_indices: np.ndarray, targets: RaggedArray, kernels: KernelBackend
    ) -> LabelScores:
        self._cache_prefix(_find_shared_prefix(prompts), kernels)
        prompt_rows = prompts.split_rows()
        parts = []
        for candidates in np.split(np.arange(len(targets)), np.flatnonzero(np.diff(row_indices)) + 1):
            prompt = prompt_rows[row_indices[candidates[0]]]
            cache = copy.deepcopy(self._prefix_cache)
            self._extend_cache(cache, prompt[:-1], len(self._prefix), kernels)
            costs = targets.lengths[candidates] + len(prompt) // _CACHED_TOKENS_PER_LOGIT_ROW
            for chunk in split_into_chunks(costs, get_position_budget(kernels)):
                chunk_targets = targets.select_rows(candidates[chunk])
                parts.append(self._score_targets(copy.deepcopy(cache), prompt, chunk_targets, kernels))
        return sum_token_scores(concatenate_scores(parts), targets)

    def _create_cache(self) -> Any:
        return DynamicCache(config=self._decoder.model.config)

    def _cache_prefix(self, prefix: np.ndarray, kernels: KernelBackend) -> None:
        """Keep the cached prefix if `prefix` starts with it. A recurrent state cannot be shortened."""
        if count_shared_tokens(self._prefix, prefix) < len(self._prefix):
            self._prefix = prefix[:0]
            self._prefix_cache = self._create_cache()
        if not len(self._prefix):
            self._extend_cache(self._prefix_cache, prefix, 0, kernels)
            self._prefix = prefix

    def _extend_cache(
        self, cache: Any, token_ids: np.ndarray, cached_count: int, kernels: KernelBackend
    ) -> None:
        """Add those of `token_ids` that follow the `cached_count` tokens in `cache`."""
        if cached_count < len(token_ids):
            input_ids = copy_to_device(token_ids[None, cached_count:], kernels.device)
            self._run_model(cache, input_ids, cached_count, np.zeros(1, np.int64))

    def _score_targets(
        self, cache: Any, prompt: np.ndarray, targets: RaggedArray, kernels: KernelBackend
    ) -> LabelScores:
        """Score each token of `targets`. `cache` holds `prompt` without its last token."""
        cache.reorder_cache(torch.zeros(len(targets), dtype=torch.int64, device=kernels.device))
        last_tokens = RaggedArray.from_single_values(np.full(len(targets), prompt[-1]))
        sequences = DecoderInputs.from_targets(last_tokens, targets).sequences
        # Under causal attention, no token attends to the padding on its right.
        input_ids, _ = pad_rows(PackedTensor.from_ragged(sequences, kernels))
        positions = compute_span_indices(np.arange(len(targets)) * input_ids.shape[1], targets.lengths)
        logits = self._run_model(cache, input_ids, len(prompt) - 1, positions)
        return score_tokens(logits, np.arange(len(positions)), targets.values, kernels)

    def _run_model(self, cache: Any, input_ids: Tensor, cached_count: int, positions: np.ndarray) -> Tensor:
        row_count, length = input_ids.shape
        return self._decoder.compute_logits(
            copy_to_device(positions, input_ids.device),
            input_ids=input_ids.long(),
            attention_mask=input_ids.new_ones(row_count, cached_count + length, dtype=torch.int64),
            **self._decoder.build_cache_arguments(cache),
        )


def _find_shared_prefix(prompts: RaggedArray) -> np.ndarray:
    """Return the tokens that all `prompts` start with, short of the last token of any."""
    rows = prompts.split_rows()
    return rows[0][: min(count_shared_tokens(rows[0], row[:-1]) for row in rows)]


def _is_row_scorer_faster(prompts: RaggedArray, row_indices: np.ndarray, kernels: KernelBackend) -> bool:
    """Compare the tokens that `RowScorer` saves with the overhead of its small passes."""
    rows = np.unique(row_indices)
    shared_count = len(_find_shared_prefix(prompts)) * (len(rows) - 1)
    saved_count = prompts.lengths[row_indices].sum() - prompts.lengths[rows].sum() + shared_count
    return bool(saved_count >= _MIN_SAVED_FRACTION * get_position_budget(kernels) * len(rows))
