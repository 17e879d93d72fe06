"""Cross-attention over length buckets, in either order of multiplication.

*Projected* is the usual order: every encoder token is projected to a key and a value. *Folded* uses
`q (K e) = (q K) e` and `sum(p V e) = V sum(p e)`, so only the few decoder tokens are projected.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.kernels.base import get_matmul_dtype
from t2t_mtl.kernels.dynamic.length_buckets import LengthBuckets, group_by_length
from t2t_mtl.kernels.dynamic.self_attention import compute_padded_attention
from t2t_mtl.kernels.dynamic.weight_cache import WeightCache
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device

# A folded query reads whole hidden states, so its scores cost about this many projected ones.
FOLDED_QUERY_COST = 3
# A decoding query is bound by reading its keys and values, so its scores cost about this many in training.
DECODE_QUERY_COST = 8


def is_folding_cheaper(
    encoded: PackedTensor, query_counts: np.ndarray, *, head_count: int, head_dimension: int
) -> bool:
    """Compare the multiplication counts of the two orders."""
    input_lengths = encoded.layout.host_lengths
    hidden_size = encoded.values.shape[1]
    inner_size = head_count * head_dimension
    pair_count = (input_lengths * query_counts).sum()
    folded_cost = query_counts.sum() * hidden_size * inner_size + pair_count * head_count * hidden_size
    projected_cost = input_lengths.sum() * hidden_size * inner_size + pair_count * inner_size
    return bool(folded_cost < projected_cost)


def _build_buckets(
    encoded: PackedTensor, query_counts: np.ndarray, query_cost: int
) -> tuple[LengthBuckets, LengthBuckets]:
    """Return the buckets of the queries and of the keys, with the same rows in each."""
    kernels = encoded.kernels
    input_lengths = encoded.layout.host_lengths
    groups = group_by_length(
        input_lengths, kernels.profile.length_bucket_cost, query_counts.max() * query_cost
    )
    query_buckets = LengthBuckets(query_counts, groups, kernels.device, round_up=False)
    return query_buckets, LengthBuckets(input_lengths, groups, kernels.device)


class ProjectedCrossAttentionPlan:
    def __init__(self, encoded: PackedTensor, query_counts: np.ndarray, head_count: int):
        dtype = get_matmul_dtype(encoded.values.device)
        self._kernels = encoded.kernels
        self._head_count = head_count
        self._hidden_states = encoded.values.to(dtype)
        self._query_buckets, self._key_buckets = _build_buckets(encoded, query_counts, query_cost=1)
        key_masks = self._key_buckets.build_key_masks()
        self._masks = [mask.to(dtype).repeat(head_count, 1, 1) for mask in key_masks]

    def compute_attention(
        self, query: Tensor, key_value_weight: Tensor, *, dropout_probability: float
    ) -> Tensor:
        queries = self._query_buckets.pad_tokens(query, self._head_count)
        key_value = self._kernels.apply_linear(self._hidden_states, key_value_weight)
        key_values = self._key_buckets.pad_tokens(key_value, self._head_count, part_count=2)
        outputs = [
            compute_padded_attention(bucket_query, key, value, mask, dropout_probability)
            for (bucket_query,), (key, value), mask in zip(queries, key_values, self._masks, strict=True)
        ]
        return self._query_buckets.unpad_tokens(outputs, self._head_count)


class FoldedCrossAttentionPlan:
    """In decoding, this needs no cache of encoder keys and values, and beams share one copy of their row."""

    def __init__(
        self, encoded: PackedTensor, query_counts: np.ndarray, head_count: int, weight_cache: WeightCache
    ):
        dtype = get_matmul_dtype(encoded.values.device)
        self._head_count = head_count
        self._weight_cache = weight_cache
        self._plan_rows(PackedTensor(encoded.values.to(dtype), encoded.layout), query_counts)

    def _plan_rows(self, encoded: PackedTensor, query_counts: np.ndarray) -> None:
        self._encoded = encoded
        self._query_counts = query_counts
        self._query_buckets, key_buckets = _build_buckets(encoded, query_counts, FOLDED_QUERY_COST)
        self._masks = [mask.to(encoded.values.dtype) for mask in key_buckets.build_key_masks()]
        self._padded_states = [states for (states,) in key_buckets.pad_tokens(encoded.values, head_count=1)]

    def retain_rows(self, row_indices: np.ndarray) -> None:
        self._plan_rows(self._encoded.select_rows(row_indices), self._query_counts[row_indices])

    def compute_attention(
        self, query: Tensor, key_value_weight: Tensor, *, dropout_probability: float
    ) -> Tensor:
        if torch.is_grad_enabled():
            weight = key_value_weight.to(query.dtype)
        else:
            weight = self._weight_cache.get_weight(key_value_weight, query.dtype)
        key_weight, value_weight = weight.unflatten(0, (2, self._head_count, -1))
        query_by_head = query.unflatten(1, (self._head_count, -1)).transpose(0, 1)
        queries = self._query_buckets.pad_heads_as_queries(query_by_head.bmm(key_weight))
        outputs = [
            compute_padded_attention(bucket_query, states, states, mask, dropout_probability)
            for bucket_query, states, mask in zip(queries, self._padded_states, self._masks, strict=True)
        ]
        weighted_states = self._query_buckets.unpad_heads_as_queries(outputs, self._head_count)
        return weighted_states.bmm(value_weight.mT).transpose(0, 1).flatten(1)


class _CachedBucket(NamedTuple):
    row_indices: np.ndarray
    mask: Tensor
    """`[row_count, head_count, 1, padded_length]`."""
    key_values: dict[Tensor, tuple[Tensor, Tensor]]
    """For each block's weight, keys `[row_count, head_count, head_dimension, padded_length]`, and values with
    the last two axes swapped. In these layouts, both multiplications read memory in order."""


class CachedCrossAttentionPlan:
    """The projected order for decoding: each block projects the encoder's tokens in the first step only."""

    def __init__(self, encoded: PackedTensor, head_count: int, beam_count: int):
        dtype = get_matmul_dtype(encoded.values.device)
        lengths = encoded.layout.host_lengths
        self._kernels = encoded.kernels
        self._head_count = head_count
        self._beam_count = beam_count
        self._hidden_states = encoded.values.to(dtype)
        self._row_count = len(lengths)
        groups = group_by_length(
            lengths, self._kernels.profile.length_bucket_cost, beam_count * DECODE_QUERY_COST
        )
        self._key_buckets = LengthBuckets(lengths, groups, self._kernels.device)
        self._buckets = [
            _CachedBucket(row_indices, mask.to(dtype)[:, None].repeat(1, head_count, 1, 1), {})
            for row_indices, mask in zip(groups, self._key_buckets.build_key_masks(), strict=True)
        ]

    def retain_rows(self, row_indices: np.ndarray) -> None:
        new_indices = np.full(self._row_count, -1)
        new_indices[row_indices] = np.arange(len(row_indices))
        self._row_count = len(row_indices)
        buckets = []
        for bucket in self._buckets:
            bucket_indices = new_indices[bucket.row_indices]
            retained = np.flatnonzero(bucket_indices >= 0)
            if not len(retained):
                continue
            mask = bucket.mask
            if len(retained) < len(bucket_indices):
                indices = copy_to_device(retained, self._kernels.device)
                mask = mask.index_select(0, indices)
                for weight, (key, value) in bucket.key_values.items():
                    bucket.key_values[weight] = key.index_select(0, indices), value.index_select(0, indices)
            buckets.append(_CachedBucket(bucket_indices[retained], mask, bucket.key_values))
        self._buckets = buckets

    def compute_attention(
        self, query: Tensor, key_value_weight: Tensor, *, dropout_probability: float
    ) -> Tensor:
        if key_value_weight not in self._buckets[0].key_values:
            self._project_states(key_value_weight)
        query_by_head = query.view(self._row_count, self._beam_count, self._head_count, -1).transpose(1, 2)
        output = torch.empty_like(query_by_head)
        for bucket in self._buckets:
            rows = copy_to_device(bucket.row_indices, query.device)
            key, value = bucket.key_values[key_value_weight]
            operands = [tensor.flatten(0, 1) for tensor in (query_by_head[rows], key.mT, value, bucket.mask)]
            bucket_query, key, value, mask = operands
            attended = compute_padded_attention(bucket_query, key, value, mask, dropout_probability)
            output[rows] = attended.unflatten(0, (len(rows), -1))
        return output.transpose(1, 2).reshape_as(query)

    def _project_states(self, weight: Tensor) -> None:
        """Fill the cache of one block. No row may have been dropped."""
        key_weight, value_weight = weight.to(self._hidden_states.dtype).chunk(2)
        padded_states = self._key_buckets.pad_tokens(self._hidden_states, head_count=1)
        for bucket, (states,) in zip(self._buckets, padded_states, strict=True):
            key = key_weight.expand(len(states), -1, -1).bmm(states.mT).unflatten(1, (self._head_count, -1))
            value = (states @ value_weight.T).unflatten(2, (self._head_count, -1)).transpose(1, 2)
            bucket.key_values[weight] = key, value.contiguous()
