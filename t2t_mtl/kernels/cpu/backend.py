"""The dynamic backend with the CPU's fast paths."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from t2t_mtl.kernels.base import DistinctTokens, FeedForwardWeights, get_matmul_dtype
from t2t_mtl.kernels.cpu.capabilities import can_prepack_weights
from t2t_mtl.kernels.cpu.gated_gelu import apply_gated_gelu
from t2t_mtl.kernels.cpu.sparse_feed_forward import SparseActivations, apply_sparse_feed_forward
from t2t_mtl.kernels.dynamic.backend import DynamicBackend

ARGMAX_BLOCK_SIZE = 128
# In fp32, packing a weight is a large part of a multiplication only for few tokens and a large weight.
MAX_FP32_PREPACKED_TOKEN_COUNT = 256
MIN_FP32_PREPACKED_WEIGHT_SIZE = 2**18


def _compute_inverse_rms(hidden_states: Tensor, epsilon: float) -> Tensor:
    norms = torch.linalg.vector_norm(hidden_states, dim=-1, keepdim=True)
    return norms.square_().div_(hidden_states.shape[-1]).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    """torch has no fused RMS norm for CPUs, but the fused layer norm gradient differs by one term."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse_rms = _compute_inverse_rms(hidden_states, epsilon)
        ctx.save_for_backward(hidden_states, weight, inverse_rms)
        return (hidden_states * inverse_rms).mul_(weight)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden_states, weight, inverse_rms = ctx.saved_tensors
        input_gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            output_gradient,
            hidden_states,
            weight.shape,
            mean=torch.zeros_like(inverse_rms),
            rstd=inverse_rms,
            weight=weight,
            bias=None,
            output_mask=[True, True, False],
        )
        # The layer norm gradient subtracts this mean, and the RMS norm gradient does not.
        mean_term = output_gradient.mv(weight)[:, None] * inverse_rms / len(weight)
        return input_gradient.add_(mean_term), weight_gradient, None


def _prepack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


class CpuBackend(DynamicBackend):
    def __init__(self, device: torch.device, *, use_sparse_gradients: bool):
        """With `use_sparse_gradients`, a pass updates the embedding rows that it read, not a whole table."""
        super().__init__(device)
        self._use_sparse_gradients = use_sparse_gradients

    def apply_embedding(self, token_ids: Tensor, weight: Tensor) -> Tensor:
        return functional.embedding(token_ids, weight, sparse=self._use_sparse_gradients)

    def apply_linear(self, hidden_states: Tensor, weight: Tensor) -> Tensor:
        dtype = get_matmul_dtype(self.device)
        if not self._should_prepack(len(hidden_states), weight, dtype):
            return functional.linear(hidden_states, weight)
        # oneDNN would otherwise repack the weight in every call.
        prepacked = self._weight_cache.get_weight(weight, dtype, _prepack_weight)
        return torch.ops.mkldnn._linear_pointwise(hidden_states.to(dtype), prepacked, None, "none", [], "")

    def _should_prepack(self, token_count: int, weight: Tensor, dtype: torch.dtype) -> bool:
        if torch.is_grad_enabled() or not self._weight_cache.is_enabled or not can_prepack_weights(dtype):
            return False
        if dtype != torch.float32:
            return True
        return (
            weight.dtype == dtype
            and token_count <= MAX_FP32_PREPACKED_TOKEN_COUNT
            and weight.numel() >= MIN_FP32_PREPACKED_WEIGHT_SIZE
        )

    def _compute_rms_norm(self, hidden_states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if torch.is_grad_enabled():
            return _RmsNorm.apply(hidden_states, weight, epsilon)
        # In decoding, the call of an autograd function would take longer than the computation.
        return (hidden_states * _compute_inverse_rms(hidden_states, epsilon)).mul_(weight)

    def _apply_gated_activation(self, gate_input: Tensor, linear_input: Tensor, activation: str) -> Tensor:
        if activation == "gelu_new":
            return apply_gated_gelu(gate_input, linear_input)
        return super()._apply_gated_activation(gate_input, linear_input, activation)

    def apply_feed_forward(
        self, hidden_states: Tensor, weights: FeedForwardWeights, *, dropout_probability: float
    ) -> Tensor:
        expanded = self.apply_linear(hidden_states, weights.expand)
        if weights.activation == "relu" and weights.gated is None:
            activations = SparseActivations.find_if_faster(expanded, hidden_states.shape[1])
            if activations is not None:
                return apply_sparse_feed_forward(
                    hidden_states, weights, activations, self._weight_cache, dropout_probability
                )
        return self._finish_feed_forward(hidden_states, expanded, weights, dropout_probability)

    def compute_argmax(self, logits: Tensor) -> Tensor:
        """Find the best block first, because a CPU computes a maximum much faster than its index."""
        block_size = math.gcd(logits.shape[1], ARGMAX_BLOCK_SIZE)
        blocks = logits.unflatten(1, (-1, block_size))
        block_indices = blocks.amax(2).argmax(1)
        best_blocks = blocks[torch.arange(len(blocks)), block_indices]
        return block_indices * block_size + best_blocks.argmax(1)

    def find_distinct_tokens(self, token_ids: Tensor) -> DistinctTokens | None:
        if torch.is_grad_enabled():
            return None
        distinct = np.unique_all(token_ids.numpy())
        return DistinctTokens(torch.from_numpy(distinct.indices), torch.from_numpy(distinct.inverse_indices))
