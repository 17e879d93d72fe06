"""What the search algorithms need from a decoder."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.ragged import RaggedArray


@dataclass(frozen=True)
class GeneratedSequence:
    token_ids: list[int]
    """Without the EOS token."""
    is_finished: bool
    """False if the sequence reached its maximum length without an EOS token."""


class LabelScores(NamedTuple):
    """Both arrays are `[row_count, label_count]` for shared labels, or else `[candidate_count]`."""

    log_probabilities: np.ndarray
    """Of generating the tokens of the label, which may or may not end with the EOS token."""
    greedy_mask: np.ndarray
    """True where greedy search generates the label."""


class DecodeState(Protocol):
    """A decoder that advances one token at a time, on `beam_count` consecutive sequences for each row."""

    def compute_next_logits(self, token_ids: Tensor) -> Tensor:
        """Append `token_ids`, `[sequence_count]`, and return `[sequence_count, vocabulary_size]` logits."""

    def select_sequences(self, sequence_indices: np.ndarray) -> None:
        """Continue from the sequences at `sequence_indices`, which may repeat."""

    def retain_rows(self, row_indices: np.ndarray) -> None:
        """Keep the encoded rows at `row_indices`. Call `select_sequences` with their sequences too."""


class Scorer(Protocol):
    """Computes log-likelihoods. It may cache states between calls, so the weights must not change."""

    def score_labels(self, encoded: PackedTensor, trie: LabelTrie) -> LabelScores:
        """Score every label of `trie` as the output for every row of `encoded`."""

    def score_candidates(
        self, encoded: PackedTensor, row_indices: np.ndarray, targets: RaggedArray
    ) -> LabelScores:
        """Score each of the non-empty `targets` for the row at its entry of the sorted `row_indices`."""


class TextDecoder(Scorer, Protocol):
    @property
    def max_trie_token_count(self) -> float:
        """The most label tokens that `score_labels` can take in one trie."""

    @property
    def start_token_id(self) -> int: ...

    @property
    def eos_token_id(self) -> int: ...

    def create_scorer(self) -> Scorer:
        """Return a scorer for several batches, which may reuse the prefix that their inputs share."""

    def create_decode_state(self, encoded: PackedTensor, *, beam_count: int, max_length: int) -> DecodeState:
        """Prepare to decode at most `max_length` tokens for each row of `encoded`."""
