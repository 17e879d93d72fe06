"""The operations that a network delegates, so that one definition serves every device and engine.

A *plan* is built once for each pass and used by every block. Attention is unscaled, as in T5. A `bias_table`
is `[head_count, 2 * max_distance + 1]`, indexed by the clamped offset from the query to the key, plus
`max_distance`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from t2t_mtl.kernels.cross_entropy import compute_chunked_cross_entropy
from t2t_mtl.kernels.device import get_device_profile
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor

# Direct calls of a replayable function before it may be captured. The first compiles kernels and allocates
# state, and a function that runs only twice is not worth a capture.
WARMUP_CALL_COUNT = 2

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class DeferredSum(NamedTuple):
    """A residual connection whose addition is left to the kernel of the next normalization."""

    hidden_states: Tensor
    update: Tensor


type Residual = Tensor | DeferredSum


class FeedForwardWeights(NamedTuple):
    """Computes `(activation(x @ expand.T) * (x @ gated.T)) @ output.T`. `gated` is optional."""

    expand: Tensor
    gated: Tensor | None
    output: Tensor
    activation: str


class DistinctTokens(NamedTuple):
    """Indices of one occurrence of each token id, and each token's index among those occurrences."""

    first_indices: Tensor
    inverse_indices: Tensor


class SelfAttentionPlan(Protocol):
    def compute_attention(self, projected: Tensor, *, dropout_probability: float) -> Tensor:
        """Map Q|K|V, `[token_count, 3 * inner_size]`, to the attention output `[token_count, inner_size]`."""


class CrossAttentionPlan(Protocol):
    def compute_attention(
        self, query: Tensor, key_value_weight: Tensor, *, dropout_probability: float
    ) -> Tensor:
        """Attend from `query`, `[token_count, inner_size]`, to the plan's encoder hidden states.

        The plan applies `key_value_weight`, `[2 * inner_size, hidden_size]`, so it can choose the order of
        the multiplications or cache their result.
        """


class DecodeCrossAttentionPlan(CrossAttentionPlan, Protocol):
    def retain_rows(self, row_indices: np.ndarray) -> None:
        """Keep only the active rows at `row_indices`. Call after the first decoding step."""


class KeyValueCache(Protocol):
    """The self-attention keys and values of the tokens that have been decoded."""

    @property
    def plans(self) -> Sequence[SelfAttentionPlan]:
        """One for each block. It appends one token to each sequence, and attends to that sequence."""

    def advance_position(self) -> None:
        """Make room for the next token. Call once before the blocks of each decoding step."""

    def select_sequences(self, sequence_indices: np.ndarray) -> None:
        """Continue from the sequences at `sequence_indices`, which may repeat. The count cannot grow."""


def get_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of matrix multiplications under the current autocast state."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


class KernelBackend(ABC):
    """Implements attention, and may override the plain PyTorch defaults of the other operations."""

    decode_steps_per_sync = 1
    """The most tokens that greedy search decodes before it reads them on the host."""

    def __init__(self, device: torch.device):
        self.device = device
        self.profile = get_device_profile(device)

    @abstractmethod
    def build_self_attention_plan(
        self, layout: PackedLayout, bias_table: Tensor, *, is_causal: bool
    ) -> SelfAttentionPlan:
        """Plan attention from each token to its row: to all of it, or if `is_causal` up to the token."""

    @abstractmethod
    def build_trie_attention_plan(
        self, paths: np.ndarray, depths: np.ndarray, row_count: int, bias_table: Tensor
    ) -> SelfAttentionPlan:
        """Plan attention for `row_count` copies of a trie, for inference.

        Node `n` attends to the nodes `paths[n, : depths[n] + 1]`, which lead from the root to itself.
        """

    @abstractmethod
    def build_forest_attention_plan(
        self, paths: np.ndarray, depths: np.ndarray, tree_sizes: np.ndarray, bias_table: Tensor
    ) -> SelfAttentionPlan:
        """Plan attention in consecutive trees of `tree_sizes` nodes each, for inference.

        Node `n` attends to the nodes `paths[n]`: its ancestors, and from `depths[n]` on itself.
        """

    @abstractmethod
    def build_cross_attention_plan(
        self, encoded: PackedTensor, query_layout: PackedLayout, *, head_count: int, head_dimension: int
    ) -> CrossAttentionPlan:
        """Plan attention from each row of `query_layout` to the same row of `encoded`."""

    @abstractmethod
    def build_decode_cross_attention_plan(
        self, encoded: PackedTensor, *, head_count: int, beam_count: int, max_length: int = 1
    ) -> DecodeCrossAttentionPlan:
        """Plan attention to each row of `encoded` from `beam_count` consecutive queries, for inference.

        The plan serves at most `max_length` decoding steps.
        """

    @abstractmethod
    def create_key_value_cache(
        self, bias_table: Tensor, *, block_count: int, sequence_count: int, max_length: int
    ) -> KeyValueCache: ...

    @contextmanager
    def cache_weights(self) -> Iterator[None]:
        """Allow weights to be cast or repacked once. They must not change inside this context."""
        yield

    def apply_embedding(self, token_ids: Tensor, weight: Tensor) -> Tensor:
        return functional.embedding(token_ids, weight)

    def apply_linear(self, hidden_states: Tensor, weight: Tensor) -> Tensor:
        """Return `hidden_states @ weight.T` in the matmul dtype."""
        return functional.linear(hidden_states, weight)

    def add_residual(self, hidden_states: Tensor, update: Tensor) -> Residual:
        """Return `hidden_states + update` in `hidden_states.dtype`.

        May overwrite `update`: casting and then adding in place avoids the copy of a mixed-dtype addition.
        """
        return update.to(hidden_states.dtype).add_(hidden_states)

    def apply_rms_norm(
        self, residual: Residual, weight: Tensor, *, epsilon: float, output_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return `residual` as a tensor, and its normalization in `output_dtype`."""
        assert isinstance(residual, Tensor)
        weight = weight.to(residual.dtype)  # FSDP gathers a block in bf16.
        return residual, self._compute_rms_norm(residual, weight, epsilon).to(output_dtype)

    def _compute_rms_norm(self, hidden_states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(hidden_states, weight.shape, weight, epsilon)

    def apply_feed_forward(
        self, hidden_states: Tensor, weights: FeedForwardWeights, *, dropout_probability: float
    ) -> Tensor:
        expanded = self.apply_linear(hidden_states, weights.expand)
        return self._finish_feed_forward(hidden_states, expanded, weights, dropout_probability)

    def _finish_feed_forward(
        self, hidden_states: Tensor, expanded: Tensor, weights: FeedForwardWeights, dropout_probability: float
    ) -> Tensor:
        if weights.gated is None:
            activated = ACTIVATIONS[weights.activation](expanded)
        else:
            linear_input = self.apply_linear(hidden_states, weights.gated)
            activated = self._apply_gated_activation(expanded, linear_input, weights.activation)
        return self.apply_linear(functional.dropout(activated, dropout_probability), weights.output)

    def _apply_gated_activation(self, gate_input: Tensor, linear_input: Tensor, activation: str) -> Tensor:
        return ACTIVATIONS[activation](gate_input) * linear_input

    def compute_cross_entropy(self, logits: Tensor, target_ids: Tensor) -> Tensor:
        """Return the fp32 loss of each row of `[token_count, vocabulary_size]` logits. May overwrite them."""
        return compute_chunked_cross_entropy(logits, target_ids, self.profile.logits_per_chunk)

    def compute_argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def find_distinct_tokens(self, token_ids: Tensor) -> DistinctTokens | None:
        """Return None unless it is faster to project each distinct embedding once in the first block."""
        return None

    def should_drop_rows(self, unfinished_count: int, row_count: int) -> bool:
        """Decide whether shrinking a decoding batch from `row_count` rows repays its cost."""
        return unfinished_count <= 0.8 * row_count

    def build_replayable[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Return a faster way to call `function` repeatedly, such as a CUDA graph.

        `function` must not read tensors on the host, and all that changes between calls must be the contents
        of tensors that outlive it. Its result is valid until the next call of any replayable function.
        """
        return function
