"""What every decoder needs to score *candidates*, which are targets that belong to one row each."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.generation.base import LabelScores, Scorer
from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.ragged import RaggedArray, compute_span_indices

type ComputeTargetLogits = Callable[[PackedTensor, np.ndarray, RaggedArray], tuple[Tensor, np.ndarray]]
"""Takes the arguments of `Scorer.score_candidates`. Returns logits, and their index for each target token."""


class DecoderInputs(NamedTuple):
    sequences: RaggedArray
    """For each candidate, its prefix and then its target without the last token."""
    first_positions: np.ndarray
    """`[candidate_count]`: the position in the sequence that predicts the first target token."""
    predicting_indices: np.ndarray
    """For each target token, the index in `sequences.values` of the token that predicts it."""

    @classmethod
    def from_targets(cls, prefixes: RaggedArray, targets: RaggedArray) -> Self:
        """`prefixes` has a non-empty row for each of `targets`."""
        lengths = prefixes.lengths + targets.lengths - 1
        sequences = RaggedArray(np.empty(lengths.sum(), prefixes.values.dtype), lengths)
        first_positions = prefixes.lengths - 1
        predicting_indices = compute_span_indices(sequences.starts + first_positions, targets.lengths)
        # The first token of each target is preceded by its prefix, which overwrites the rotated value.
        sequences.values[predicting_indices] = np.roll(targets.values, 1)
        sequences.values[compute_span_indices(sequences.starts, prefixes.lengths)] = prefixes.values
        return cls(sequences, first_positions, predicting_indices)

    def find_predicting_nodes(self, forest: TokenForest) -> np.ndarray:
        """Return for each target token the node of `forest`, built from `sequences`, that predicts it."""
        return forest.paths.values[self.predicting_indices]


def split_into_chunks(costs: np.ndarray, budget: int) -> list[np.ndarray]:
    """Return runs of consecutive indices whose `costs`, except for the first, sum to less than `budget`."""
    chunk_indices = (np.cumsum(costs) - 1) // budget
    return np.split(np.arange(len(costs)), np.flatnonzero(np.diff(chunk_indices)) + 1)


def get_position_budget(kernels: KernelBackend) -> int:
    """Return the number of target tokens in one pass. Candidates of one row share some of their logits."""
    return 2 * kernels.profile.scored_positions_per_chunk


def score_labels_as_candidates(scorer: Scorer, encoded: PackedTensor, trie: LabelTrie) -> LabelScores:
    """Implement `Scorer.score_labels` with a candidate for each pair of a row and a label."""
    shape = (encoded.layout.row_count, len(trie.labels))
    row_indices, label_indices = np.indices(shape).reshape(2, -1)
    scores = scorer.score_candidates(encoded, row_indices, trie.labels.select_rows(label_indices))
    return LabelScores(scores.log_probabilities.reshape(shape), scores.greedy_mask.reshape(shape))


def score_in_chunks(
    compute_logits: ComputeTargetLogits,
    encoded: PackedTensor,
    row_indices: np.ndarray,
    targets: RaggedArray,
    costs: np.ndarray,
) -> LabelScores:
    """Score the candidates in passes of bounded memory. `costs` is that of each candidate, in logit rows."""
    scores = []
    for chunk in split_into_chunks(costs, get_position_budget(encoded.kernels)):
        rows = np.unique_all(row_indices[chunk])
        chunk_targets = targets.select_rows(chunk)
        chunk_logits = compute_logits(encoded.select_rows(rows.values), rows.inverse_indices, chunk_targets)
        scores.append(score_tokens(*chunk_logits, chunk_targets.values, encoded.kernels))
        del chunk_logits  # Before the next pass allocates its own.
    return sum_token_scores(concatenate_scores(scores), targets)


def score_tokens(
    logits: Tensor, logit_indices: np.ndarray, token_ids: np.ndarray, kernels: KernelBackend
) -> LabelScores:
    """Score each of `token_ids` under its row `logit_indices` of `logits`, which may be overwritten."""
    indices = copy_to_device(logit_indices, kernels.device)
    target_ids = copy_to_device(token_ids, kernels.device)
    greedy_mask = kernels.compute_argmax(logits)[indices] == target_ids
    log_probabilities = logits.float().contiguous()
    torch.log_softmax(log_probabilities, 1, out=log_probabilities)
    token_scores = log_probabilities[indices, target_ids].cpu().numpy().astype(np.float64)
    return LabelScores(token_scores, greedy_mask.cpu().numpy())


def concatenate_scores(parts: Iterable[LabelScores]) -> LabelScores:
    return LabelScores(*map(np.concatenate, zip(*parts, strict=True)))


def sum_token_scores(token_scores: LabelScores, targets: RaggedArray) -> LabelScores:
    """Reduce scores whose last axis has the tokens of `targets` to one score for each target."""
    return LabelScores(
        np.add.reduceat(token_scores.log_probabilities, targets.starts, axis=-1),
        np.logical_and.reduceat(token_scores.greedy_mask, targets.starts, axis=-1),
    )
