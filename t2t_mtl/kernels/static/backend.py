"""The static backend in plain PyTorch. The CUDA backend replaces its operators and keeps its plans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.kernels.base import (
    CrossAttentionPlan,
    DecodeCrossAttentionPlan,
    KernelBackend,
    KeyValueCache,
    SelfAttentionPlan,
)
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor
from t2t_mtl.kernels.static import reference_attention
from t2t_mtl.kernels.static.flat_parameters import FlatParameters
from t2t_mtl.kernels.static.plans import (
    AttentionOperators,
    CachedCrossAttentionPlan,
    IndexedKeyValueCache,
    RangeCrossAttentionPlan,
    RangeSelfAttentionPlan,
    TrieAttentionPlan,
)


class _AccumulatingLinear(torch.autograd.Function):
    """A linear layer whose backward pass adds the weight's gradient directly to the flat fp32 buffer."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        matmul_weight: Tensor,
        add_weight_gradient: Callable[[Tensor, Tensor, Tensor], None],
    ) -> Tensor:
        ctx.add_weight_gradient = add_weight_gradient
        ctx.weight = weight
        ctx.matmul_weight = matmul_weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return inputs @ matmul_weight.T

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
        (inputs,) = ctx.saved_tensors
        if inputs is not None:
            ctx.add_weight_gradient(ctx.weight, output_gradient, inputs)
        input_gradient = output_gradient @ ctx.matmul_weight if ctx.needs_input_grad[0] else None
        return input_gradient, None, None, None


class StaticBackend(KernelBackend):
    operators = AttentionOperators(
        reference_attention.compute_range_attention, reference_attention.compute_indexed_attention
    )

    def __init__(self, device: torch.device, model: nn.Module, matmul_dtype: torch.dtype):
        """Serve `model` alone, whose parameters become views of a flat buffer."""
        super().__init__(device)
        self.flat_parameters = FlatParameters(model, matmul_dtype)
        self._is_caching_weights = False

    @contextmanager
    def cache_weights(self) -> Iterator[None]:
        was_caching_weights = self._is_caching_weights
        if not was_caching_weights:
            self.flat_parameters.refresh_matmul_weights()
        self._is_caching_weights = True
        try:
            yield
        finally:
            self._is_caching_weights = was_caching_weights

    def apply_linear(self, hidden_states: Tensor, weight: Tensor) -> Tensor:
        if not self._is_caching_weights:
            raise RuntimeError("Call the static kernels inside cache_weights(), or the weights may be stale.")
        matmul_weight = self.flat_parameters.get_matmul_weight(weight)
        inputs = hidden_states.to(matmul_weight.dtype)
        if not torch.is_grad_enabled():
            return inputs @ matmul_weight.T
        return _AccumulatingLinear.apply(inputs, weight, matmul_weight, self._add_weight_gradient)

    def _add_weight_gradient(self, weight: Tensor, output_gradient: Tensor, inputs: Tensor) -> None:
        self.flat_parameters.get_gradient(weight).add_(output_gradient.T @ inputs)

    def build_self_attention_plan(
        self, layout: PackedLayout, bias_table: Tensor, *, is_causal: bool
    ) -> SelfAttentionPlan:
        return RangeSelfAttentionPlan(self.operators, layout, bias_table, is_causal=is_causal)

    def build_trie_attention_plan(
        self, paths: np.ndarray, depths: np.ndarray, row_count: int, bias_table: Tensor
    ) -> SelfAttentionPlan:
        return TrieAttentionPlan(self.operators, paths, depths, row_count, bias_table)

    def build_forest_attention_plan(
        self, paths: np.ndarray, depths: np.ndarray, tree_sizes: np.ndarray, bias_table: Tensor
    ) -> SelfAttentionPlan:
        return TrieAttentionPlan(self.operators, paths, depths, 1, bias_table)

    def build_cross_attention_plan(
        self, encoded: PackedTensor, query_layout: PackedLayout, *, head_count: int, head_dimension: int
    ) -> CrossAttentionPlan:
        return RangeCrossAttentionPlan(self.operators, encoded, query_layout, head_count)

    def build_decode_cross_attention_plan(
        self, encoded: PackedTensor, *, head_count: int, beam_count: int, max_length: int = 1
    ) -> DecodeCrossAttentionPlan:
        return CachedCrossAttentionPlan(self.operators, encoded, head_count, beam_count)

    def create_key_value_cache(
        self, bias_table: Tensor, *, block_count: int, sequence_count: int, max_length: int
    ) -> KeyValueCache:
        return IndexedKeyValueCache(
            self.operators,
            bias_table,
            block_count=block_count,
            sequence_count=sequence_count,
            max_length=max_length,
        )
