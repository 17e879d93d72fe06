"""Attention plans that describe which keys each query attends to with device tensors alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.kernels.base import get_matmul_dtype
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor, copy_to_device


class AttentionOperators(NamedTuple):
    """Functions with the signatures of those in `reference_attention`."""

    compute_range_attention: Callable[..., Tensor]
    compute_indexed_attention: Callable[..., Tensor]


def _expand_row_ranges(token_layout: PackedLayout, range_layout: PackedLayout) -> Tensor:
    """Return int32 `[2, token_capacity]`: for each token, the start and end of its row in `range_layout`."""
    row_ranges = torch.stack([range_layout.starts, range_layout.ends], 1).int()
    return token_layout.expand_to_tokens(row_ranges).T.contiguous()


def _split_query(projected: Tensor) -> tuple[Tensor, Tensor]:
    """Split Q|K|V into Q and K|V."""
    inner_size = projected.shape[1] // 3
    return projected[:, :inner_size], projected[:, inner_size:]


class RangeSelfAttentionPlan:
    def __init__(
        self, operators: AttentionOperators, layout: PackedLayout, bias_table: Tensor, *, is_causal: bool
    ):
        self._operators = operators
        self._bias_table = bias_table
        self._key_ranges = self._query_ranges = _expand_row_ranges(layout, layout)
        if is_causal:
            row_starts, row_ends = self._key_ranges
            token_indices = layout.token_indices.int()
            # The row of a padding token ends at 0, so the minimum keeps its ranges empty.
            self._key_ranges = torch.stack([row_starts, torch.minimum(token_indices + 1, row_ends)])
            self._query_ranges = torch.stack([torch.minimum(token_indices, row_ends), row_ends])

    def compute_attention(self, projected: Tensor, *, dropout_probability: float) -> Tensor:
        return self._operators.compute_range_attention(
            projected,
            None,
            key_ranges=self._key_ranges,
            query_ranges=self._query_ranges,
            bias_table=self._bias_table,
            head_count=len(self._bias_table),
            dropout_probability=dropout_probability,
        )


class RangeCrossAttentionPlan:
    def __init__(
        self,
        operators: AttentionOperators,
        encoded: PackedTensor,
        query_layout: PackedLayout,
        head_count: int,
    ):
        self._operators = operators
        self._kernels = encoded.kernels
        self._head_count = head_count
        self._hidden_states = encoded.values.to(get_matmul_dtype(encoded.values.device))
        self._key_ranges = _expand_row_ranges(query_layout, encoded.layout)
        self._query_ranges = _expand_row_ranges(encoded.layout, query_layout)

    def compute_attention(
        self, query: Tensor, key_value_weight: Tensor, *, dropout_probability: float
    ) -> Tensor:
        return self._operators.compute_range_attention(
            query,
            self._kernels.apply_linear(self._hidden_states, key_value_weight),
            key_ranges=self._key_ranges,
            query_ranges=self._query_ranges,
            bias_table=None,
            head_count=self._head_count,
            dropout_probability=dropout_probability,
        )


class TrieAttentionPlan:
    def __init__(
        self,
        operators: AttentionOperators,
        paths: np.ndarray,
        depths: np.ndarray,
        row_count: int,
        bias_table: Tensor,
    ):
        device = bias_table.device
        self._operators = operators
        self._bias_table = bias_table
        row_starts = torch.arange(row_count, device=device) * len(depths)
        self._key_indices = (row_starts[:, None, None] + copy_to_device(paths, device)).flatten(0, 1).int()
        self._key_counts = copy_to_device(depths + 1, device).int().repeat(row_count)

    def compute_attention(self, projected: Tensor, *, dropout_probability: float) -> Tensor:
        return self._operators.compute_indexed_attention(
            *_split_query(projected),
            key_starts=None,
            key_counts=self._key_counts,
            key_indices=self._key_indices,
            bias_table=self._bias_table,
            head_count=len(self._bias_table),
        )


class CachedCrossAttentionPlan:
    """Projects the encoder's keys and values once for each block. Beams share those of their row."""

    def __init__(
        self, operators: AttentionOperators, encoded: PackedTensor, head_count: int, beam_count: int
    ):
        self._operators = operators
        self._kernels = encoded.kernels
        self._head_count = head_count
        self._hidden_states = encoded.values.to(get_matmul_dtype(encoded.values.device))
        self._key_values: dict[int, Tensor] = {}
        self._key_starts = encoded.layout.starts.int()[:, None].repeat(1, beam_count)
        self._key_counts = encoded.layout.lengths.int()[:, None].repeat(1, beam_count)

    def retain_rows(self, row_indices: np.ndarray) -> None:
        device_indices = copy_to_device(row_indices, self._kernels.device)
        self._key_starts = self._key_starts[device_indices]
        self._key_counts = self._key_counts[device_indices]

    def compute_attention(
        self, query: Tensor, key_value_weight: Tensor, *, dropout_probability: float
    ) -> Tensor:
        weight_id = id(key_value_weight)
        if weight_id not in self._key_values:
            self._key_values[weight_id] = self._kernels.apply_linear(self._hidden_states, key_value_weight)
        return self._operators.compute_indexed_attention(
            query,
            self._key_values[weight_id],
            key_starts=self._key_starts.flatten(),
            key_counts=self._key_counts.flatten(),
            key_indices=None,
            bias_table=None,
            head_count=self._head_count,
        )


class IndexedKeyValueCache:
    """Keys and values are written once and never move: a table lists the slots of each sequence.

    Reordering beams or dropping rows therefore copies only that table.
    """

    def __init__(
        self,
        operators: AttentionOperators,
        bias_table: Tensor,
        *,
        block_count: int,
        sequence_count: int,
        max_length: int,
    ):
        device = bias_table.device
        self._operators = operators
        self._bias_table = bias_table
        self._slots_per_position = sequence_count
        self._slot_count = sequence_count * max_length
        self._key_values: dict[int, Tensor] = {}
        self._block_count = block_count
        self._slot_table = torch.zeros(sequence_count, max_length, dtype=torch.int32, device=device)
        self._lengths = torch.zeros(sequence_count, dtype=torch.int32, device=device)
        self._current_slots = torch.arange(-sequence_count, 0, device=device)

    @property
    def plans(self) -> list["_CachedSelfAttentionPlan"]:
        # Built on demand: a reference cycle would keep the cache's memory until the next garbage collection.
        return [_CachedSelfAttentionPlan(self, block_index) for block_index in range(self._block_count)]

    def advance_position(self) -> None:
        self._current_slots += self._slots_per_position
        self._slot_table.scatter_(1, self._lengths.long()[:, None], self._current_slots.int()[:, None])
        self._lengths += 1

    def select_sequences(self, sequence_indices: np.ndarray) -> None:
        sequence_count = len(sequence_indices)
        selected = self._slot_table[copy_to_device(sequence_indices, self._slot_table.device)]
        # In place, so that a captured graph stays valid while the sequence count is unchanged.
        self._slot_table = self._slot_table[:sequence_count].copy_(selected)
        self._lengths = self._lengths[:sequence_count]
        self._current_slots = self._current_slots[:sequence_count]

    def append_and_attend(self, block_index: int, projected: Tensor) -> Tensor:
        query, key_value = _split_query(projected)
        if block_index not in self._key_values:
            self._key_values[block_index] = key_value.new_empty(self._slot_count, key_value.shape[1])
        self._key_values[block_index].index_copy_(0, self._current_slots, key_value)
        return self._operators.compute_indexed_attention(
            query,
            self._key_values[block_index],
            key_starts=None,
            key_counts=self._lengths,
            key_indices=self._slot_table,
            bias_table=self._bias_table,
            head_count=len(self._bias_table),
        )


class _CachedSelfAttentionPlan(NamedTuple):
    cache: IndexedKeyValueCache
    block_index: int

    def compute_attention(self, projected: Tensor, *, dropout_probability: float) -> Tensor:
        return self.cache.append_and_attend(self.block_index, projected)
