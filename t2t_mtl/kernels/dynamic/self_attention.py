"""Self-attention over length buckets and over a key-value cache, with a materialized bias."""

import math
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from t2t_mtl.kernels.base import get_matmul_dtype
from t2t_mtl.kernels.device import get_device_profile
from t2t_mtl.kernels.dynamic.length_buckets import LengthBuckets, group_by_length
from t2t_mtl.kernels.packed import copy_to_device

MIN_BF16_SOFTMAX_LENGTH = 64


def compute_padded_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout_probability: float
) -> Tensor:
    """Compute unscaled dot-product attention on `[batch_size, length, head_dimension]` tensors."""
    scores = torch.baddbmm(bias, query, key.mT)
    # A CPU's softmax over short bf16 rows is slow. With gradients, fp32 would cost more than it saves.
    use_fp32 = scores.is_cpu and not scores.requires_grad and scores.shape[-1] < MIN_BF16_SOFTMAX_LENGTH
    probabilities = scores.softmax(-1, torch.float32 if use_fp32 else None).to(scores.dtype)
    return functional.dropout(probabilities, dropout_probability).bmm(value)


def expand_bias(bias_table: Tensor, positions: Tensor, *, is_causal: bool) -> Tensor:
    """Return the `[head_count, ..., query, key]` bias between `positions`, -inf on later keys if causal."""
    max_distance = bias_table.shape[1] // 2
    offsets = positions[..., None, :] - positions[..., None]
    table_indices = offsets.clamp(-max_distance, max_distance) + max_distance
    bias = bias_table.index_select(1, table_indices.flatten()).unflatten(1, offsets.shape)
    return bias.masked_fill(offsets > 0, -math.inf) if is_causal else bias


def _build_row_buckets(lengths: np.ndarray, device: torch.device) -> LengthBuckets:
    groups = group_by_length(lengths, get_device_profile(device).length_bucket_cost)
    return LengthBuckets(lengths, groups, device)


class BucketedSelfAttentionPlan:
    """Each token attends to the positions of its row that the bias does not mask."""

    def __init__(self, buckets: LengthBuckets, biases: list[Tensor]):
        """For each bucket, `biases` has a `[head_count, row_count or 1, length, length]` tensor."""
        dtype = get_matmul_dtype(buckets.device)
        self._scores_per_chunk = get_device_profile(buckets.device).logits_per_chunk
        self._head_count = len(biases[0])
        self._buckets = buckets
        self._biases = [
            (bias.to(dtype) + mask.to(dtype)).flatten(0, 1)
            for bias, mask in zip(biases, buckets.build_key_masks(), strict=True)
        ]

    @classmethod
    def from_shared_bias(cls, lengths: np.ndarray, bias: Tensor) -> Self:
        """`bias` is `[head_count, length, length]`, where `length` covers the longest padded row."""
        buckets = _build_row_buckets(lengths, bias.device)
        return cls(buckets, [bias[:, None, :length, :length] for _, length in buckets.shapes])

    @classmethod
    def from_forest(
        cls, paths: np.ndarray, depths: np.ndarray, tree_sizes: np.ndarray, bias_table: Tensor
    ) -> Self:
        """Make each tree a row. The arguments are those of `build_forest_attention_plan`."""
        device = bias_table.device
        buckets = _build_row_buckets(tree_sizes, device)
        biases = []
        for nodes in buckets.token_indices:
            key_nodes = nodes[:, None]
            is_hidden = paths[nodes[:, :, None], depths[key_nodes]] != key_nodes
            bias = expand_bias(bias_table, copy_to_device(depths[nodes], device), is_causal=False)
            biases.append(bias.masked_fill(copy_to_device(is_hidden, device), -math.inf))
        return cls(buckets, biases)

    def compute_attention(self, projected: Tensor, *, dropout_probability: float) -> Tensor:
        buckets = self._buckets.pad_tokens(projected, self._head_count, part_count=3)
        outputs = [
            compute_padded_attention(query, key, value, bias, dropout_probability)
            for bucket, bucket_bias in zip(buckets, self._biases, strict=True)
            for query, key, value, bias in self._split_operands(*bucket, bucket_bias)
        ]
        return self._buckets.unpad_tokens(outputs, self._head_count)

    def _split_operands(self, *operands: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """In inference, split a bucket into chunks whose scores stay in the cache."""
        if torch.is_grad_enabled():
            return [operands]
        padded_length = operands[0].shape[1]
        chunk_size = max(1, self._scores_per_chunk // padded_length**2)
        return zip(*(operand.split(chunk_size) for operand in operands), strict=True)


class DenseKeyValueCache:
    """Keys and values as `[2, sequence_count, head_count, max_length, head_dimension]` for each block."""

    def __init__(self, bias_table: Tensor, block_count: int, sequence_count: int, max_length: int):
        positions = torch.arange(max_length, device=bias_table.device)
        self.bias = expand_bias(bias_table, positions, is_causal=True)
        self.length = 0
        self.plans = [_CachedAttentionPlan(self.bias) for _ in range(block_count)]
        self._origins = np.repeat(np.arange(sequence_count)[:, None], max_length, axis=1)
        """`[sequence_count, max_length]`: the sequence index at which each cached token was appended."""

    def advance_position(self) -> None:
        self.length += 1
        for plan in self.plans:
            plan.length = self.length

    def select_sequences(self, sequence_indices: np.ndarray) -> None:
        """Copy only the tokens that differ. The beams of a row share all but their last few tokens."""
        origins = self._origins[: len(sequence_indices)]
        selected_origins = self._origins[sequence_indices, : self.length]
        destinations, positions = np.nonzero(selected_origins != origins[:, : self.length])
        origins[:, : self.length] = selected_origins
        indices = np.stack([sequence_indices[destinations], destinations, positions])
        device_indices = copy_to_device(indices, self.bias.device).unbind()
        for plan in self.plans:
            plan.copy_tokens(*device_indices)


class _CachedAttentionPlan:
    def __init__(self, bias: Tensor):
        self.length = 0
        self._bias = bias
        self._key_values: Tensor | None = None

    def compute_attention(self, projected: Tensor, *, dropout_probability: float) -> Tensor:
        sequence_count = len(projected)
        head_count, _, max_length = self._bias.shape
        parts = projected.view(sequence_count, 3, head_count, -1).transpose(0, 1)
        if self._key_values is None:
            self._key_values = parts.new_empty(2, sequence_count, head_count, max_length, parts.shape[-1])
        position = self.length - 1
        # The sequence count never grows, so the buffer is reused.
        self._key_values[:, :sequence_count, :, position] = parts[1:]
        key, value = self._key_values[:, :sequence_count, :, : self.length].flatten(1, 2)
        query = parts[0].reshape(sequence_count * head_count, 1, -1)
        bias = self._bias[:, position, None, : self.length].repeat(sequence_count, 1, 1)
        return compute_padded_attention(query, key, value, bias, dropout_probability).view(sequence_count, -1)

    def copy_tokens(self, sources: Tensor, destinations: Tensor, positions: Tensor) -> None:
        """Copy the token at each of `positions` from its source sequence to its destination sequence."""
        assert self._key_values is not None
        self._key_values[:, destinations, :, positions] = self._key_values[:, sources, :, positions]
