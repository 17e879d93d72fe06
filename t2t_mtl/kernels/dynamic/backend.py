"""The portable backend: plain PyTorch, with padding inside attention only."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.kernels.base import (
    CrossAttentionPlan,
    DecodeCrossAttentionPlan,
    KernelBackend,
    KeyValueCache,
    SelfAttentionPlan,
    get_matmul_dtype,
)
from t2t_mtl.kernels.dynamic.cross_attention import (
    CachedCrossAttentionPlan,
    FoldedCrossAttentionPlan,
    ProjectedCrossAttentionPlan,
    is_folding_cheaper,
)
from t2t_mtl.kernels.dynamic.length_buckets import round_up_lengths
from t2t_mtl.kernels.dynamic.self_attention import BucketedSelfAttentionPlan, DenseKeyValueCache, expand_bias
from t2t_mtl.kernels.dynamic.weight_cache import WeightCache
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor, copy_to_device

# The typical length of a generated sequence, relative to its limit.
EXPECTED_LENGTH_FRACTION = 0.4


class DynamicBackend(KernelBackend):
    def __init__(self, device: torch.device):
        super().__init__(device)
        self._weight_cache = WeightCache()

    @contextmanager
    def cache_weights(self) -> Iterator[None]:
        with self._weight_cache.enable_caching():
            yield

    def build_self_attention_plan(
        self, layout: PackedLayout, bias_table: Tensor, *, is_causal: bool
    ) -> SelfAttentionPlan:
        lengths = layout.host_lengths
        positions = torch.arange(int(round_up_lengths(lengths.max())), device=self.device)
        bias = expand_bias(bias_table, positions, is_causal=is_causal)
        return BucketedSelfAttentionPlan.from_shared_bias(lengths, bias)

    def build_trie_attention_plan(
        self, paths: np.ndarray, depths: np.ndarray, row_count: int, bias_table: Tensor
    ) -> SelfAttentionPlan:
        node_count = len(depths)
        padded_length = int(round_up_lengths(np.array(node_count)))
        visibility_mask = np.zeros((padded_length, padded_length), bool)
        visibility_mask[:, 0] = True  # Padding attends to the root, so that no softmax is empty.
        for node, depth in enumerate(depths):
            visibility_mask[node, paths[node, : depth + 1]] = True
        positions = copy_to_device(np.pad(depths, (0, padded_length - node_count)), self.device)
        bias = expand_bias(bias_table, positions, is_causal=False)
        bias = bias.masked_fill(copy_to_device(~visibility_mask, self.device), -math.inf)
        return BucketedSelfAttentionPlan.from_shared_bias(np.full(row_count, node_count), bias)

    def build_forest_attention_plan(
        self, paths: np.ndarray, depths: np.ndarray, tree_sizes: np.ndarray, bias_table: Tensor
    ) -> SelfAttentionPlan:
        return BucketedSelfAttentionPlan.from_forest(paths, depths, tree_sizes, bias_table)

    def build_cross_attention_plan(
        self, encoded: PackedTensor, query_layout: PackedLayout, *, head_count: int, head_dimension: int
    ) -> CrossAttentionPlan:
        query_counts = query_layout.host_lengths
        if is_folding_cheaper(encoded, query_counts, head_count=head_count, head_dimension=head_dimension):
            return FoldedCrossAttentionPlan(encoded, query_counts, head_count, self._weight_cache)
        return ProjectedCrossAttentionPlan(encoded, query_counts, head_count)

    def build_decode_cross_attention_plan(
        self, encoded: PackedTensor, *, head_count: int, beam_count: int, max_length: int = 1
    ) -> DecodeCrossAttentionPlan:
        query_counts = np.full(encoded.layout.row_count, beam_count)
        # In bf16, the folded order's extra multiplications cost less than reading a cache for each block.
        if get_matmul_dtype(self.device) == torch.float32:
            expected_query_counts = query_counts * math.ceil(EXPECTED_LENGTH_FRACTION * max_length)
            head_dimension = encoded.values.shape[1] // head_count
            if not is_folding_cheaper(
                encoded, expected_query_counts, head_count=head_count, head_dimension=head_dimension
            ):
                return CachedCrossAttentionPlan(encoded, head_count, beam_count)
        return FoldedCrossAttentionPlan(encoded, query_counts, head_count, self._weight_cache)

    def create_key_value_cache(
        self, bias_table: Tensor, *, block_count: int, sequence_count: int, max_length: int
    ) -> KeyValueCache:
        return DenseKeyValueCache(bias_table, block_count, sequence_count, max_length)
