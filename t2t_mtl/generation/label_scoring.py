"""From a decoder's hidden states at the nodes of a trie to the score of each label."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.generation.base import LabelScores, Scorer
from t2t_mtl.generation.candidate_scoring import sum_token_scores
from t2t_mtl.generation.label_trie import LabelForest, LabelTrie
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device


def score_label_forest(scorer: Scorer, encoded: PackedTensor, forest: LabelForest) -> LabelScores:
    """Score every label of `forest` for every row of `encoded`, in one decoder pass for each trie."""
    trie_scores = [scorer.score_labels(encoded, trie) for trie in forest.tries]
    log_probabilities = np.hstack([scores.log_probabilities for scores in trie_scores])
    greedy_mask = np.hstack([scores.greedy_mask for scores in trie_scores])
    return LabelScores(log_probabilities[:, forest.label_columns], greedy_mask[:, forest.label_columns])


def compute_label_scores(
    node_states: Tensor, compute_logits: Callable[[Tensor], Tensor], trie: LabelTrie, kernels: KernelBackend
) -> LabelScores:
    """Score the labels of `trie`, holding the logits of a few rows at a time.

    `node_states` is `[row_count, node_count, size]`. `compute_logits` maps `[position_count, size]` to
    `[position_count, vocabulary_size]`, and its result may be overwritten.
    """
    row_count, node_count, _ = node_states.shape
    nodes = copy_to_device(trie.predicting_nodes, kernels.device)
    label_token_ids = copy_to_device(trie.labels.values, kernels.device)
    # Results allocated between chunks would fragment the heap, which would then grow with each chunk.
    token_scores = torch.empty(row_count, len(nodes), dtype=torch.float32, device=kernels.device)
    greedy_mask = torch.empty(row_count, len(nodes), dtype=torch.bool, device=kernels.device)

    def score_rows(rows: slice) -> None:
        logits = compute_logits(node_states[rows].flatten(0, 1))
        greedy_token_ids = kernels.compute_argmax(logits).view(-1, node_count)
        greedy_mask[rows] = greedy_token_ids[:, nodes] == label_token_ids
        log_probabilities = logits.float().contiguous().unflatten(0, (-1, node_count))
        torch.log_softmax(log_probabilities, -1, out=log_probabilities)
        token_scores[rows] = log_probabilities[:, nodes, label_token_ids]

    rows_per_chunk = max(1, kernels.profile.scored_positions_per_chunk // node_count)
    for start in range(0, row_count, rows_per_chunk):
        score_rows(slice(start, start + rows_per_chunk))
    host_scores = token_scores.cpu().numpy().astype(np.float64)
    return sum_token_scores(LabelScores(host_scores, greedy_mask.cpu().numpy()), trie.labels)
