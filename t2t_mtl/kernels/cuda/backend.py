"""The static backend with Triton kernels and CUDA graphs."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from t2t_mtl.kernels.base import DeferredSum, Residual
from t2t_mtl.kernels.cuda.activation import apply_gated_activation
from t2t_mtl.kernels.cuda.cross_entropy import compute_cross_entropy
from t2t_mtl.kernels.cuda.graphs import GraphedFunction, GraphPool
from t2t_mtl.kernels.cuda.indexed_attention import compute_indexed_attention
from t2t_mtl.kernels.cuda.range_attention import compute_range_attention
from t2t_mtl.kernels.cuda.rms_norm import add_rms_norm
from t2t_mtl.kernels.static.backend import StaticBackend
from t2t_mtl.kernels.static.plans import AttentionOperators

# Below this many rows a decoding step is bound by launch latency, and a smaller batch is no faster.
MIN_ROW_COUNT_TO_SHRINK = 256


class CudaBackend(StaticBackend):
    operators = AttentionOperators(compute_range_attention, compute_indexed_attention)
    decode_steps_per_sync = 8

    @cached_property
    def _graph_pool(self) -> GraphPool:
        return GraphPool(self.device)

    def _add_weight_gradient(self, weight: Tensor, output_gradient: Tensor, inputs: Tensor) -> None:
        gradient = self.flat_parameters.get_gradient(weight)
        if inputs.dtype == gradient.dtype:
            gradient.addmm_(output_gradient.T, inputs)
        else:
            torch.addmm(gradient, output_gradient.T, inputs, out_dtype=gradient.dtype, out=gradient)

    def add_residual(self, hidden_states: Tensor, update: Tensor) -> Residual:
        return DeferredSum(hidden_states, update)

    def apply_rms_norm(
        self, residual: Residual, weight: Tensor, *, epsilon: float, output_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        hidden_states, update = residual if isinstance(residual, DeferredSum) else (residual, None)
        return add_rms_norm(hidden_states, update, weight, epsilon=epsilon, output_dtype=output_dtype)

    def _apply_gated_activation(self, gate_input: Tensor, linear_input: Tensor, activation: str) -> Tensor:
        return apply_gated_activation(gate_input, linear_input, activation)

    def compute_cross_entropy(self, logits: Tensor, target_ids: Tensor) -> Tensor:
        return compute_cross_entropy(logits, target_ids)

    def should_drop_rows(self, unfinished_count: int, row_count: int) -> bool:
        """Shrink rarely, because a new shape needs a new graph."""
        return row_count >= MIN_ROW_COUNT_TO_SHRINK and unfinished_count <= row_count // 2

    def build_replayable[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        return GraphedFunction(function, self._graph_pool)
