"""A ReLU feed-forward layer that skips its zeros, which are over 90% of the activations of a trained T5.

Of the layer's six matrix multiplications, forward and backward, only the first must be dense.
"""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from t2t_mtl.kernels.base import FeedForwardWeights
from t2t_mtl.kernels.dynamic.weight_cache import WeightCache

# Costs, in multiplications of a dense bf16 matmul on one core. Part of the scan for active units does not
# get faster with more cores.
SCAN_COST = 40
ACTIVE_UNIT_COST = 600
SPARSE_SLOWDOWN = 5
TRANSPOSE_COST = 70
FP32_SLOWDOWN = 2
AMX_SPEEDUP = 6
TRAINING_SPARSE_MATMUL_COUNT = 5
SAMPLED_TOKEN_COUNT = 64
# Small enough to stay in a core's cache.
SCAN_CHUNK_SIZE = 2**19
MIN_PARALLEL_CHUNK_COUNT = 8


class _PositiveEntries(NamedTuple):
    flat_indices: np.ndarray
    unit_indices: np.ndarray
    value_bits: np.ndarray


@cache
def _get_dense_cost(dtype: torch.dtype) -> float:
    """Return 0, so that dense always wins, if torch lacks the fast kernel of `embedding_bag`."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return 0
    if dtype == torch.float32:
        return 1
    return 1 / AMX_SPEEDUP if torch.cpu.get_capabilities().get("amx_bf16") else 1


def compute_max_density(token_count: int, hidden_size: int, dtype: torch.dtype, matmul_count: int) -> float:
    """Return the fraction of active units below which `matmul_count` sparse matmuls beat dense ones."""
    slowdown = FP32_SLOWDOWN if dtype == torch.float32 else 1
    parallel_cost = matmul_count * hidden_size * slowdown / torch.get_num_threads()
    fixed_cost = SCAN_COST + TRANSPOSE_COST * slowdown * min(matmul_count, 2) * hidden_size / token_count
    saving = parallel_cost * _get_dense_cost(dtype) - fixed_cost
    return saving / (parallel_cost * SPARSE_SLOWDOWN + ACTIVE_UNIT_COST)


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return one pool for each `process_id`, because threads do not survive a fork."""
    return ThreadPoolExecutor(thread_count)


def _scan_chunk(bits: np.ndarray, start: int) -> _PositiveEntries:
    chunk = bits.ravel()[start : start + SCAN_CHUNK_SIZE]
    chunk_indices = np.flatnonzero(chunk > 0)
    flat_indices = chunk_indices.astype(np.int32) + np.int32(start)
    unit_count = bits.shape[1]
    unit_indices = flat_indices - flat_indices // unit_count * unit_count  # NumPy's % is slower.
    return _PositiveEntries(flat_indices, unit_indices, chunk.take(chunk_indices))


class SparseActivations:
    """The positive entries of a `[token_count, unit_count]` tensor, as a CSR matrix."""

    def __init__(self, expanded: Tensor, chunks: list[_PositiveEntries]):
        entries = _PositiveEntries(*(np.concatenate(parts) for parts in zip(*chunks, strict=True)))
        self.shape = expanded.shape
        self.values = torch.from_numpy(entries.value_bits).view(expanded.dtype)
        self.unit_indices = torch.from_numpy(entries.unit_indices)
        token_starts = np.arange(0, expanded.numel() + 1, expanded.shape[1], dtype=np.int32)
        self.offsets = torch.from_numpy(np.searchsorted(entries.flat_indices, token_starts).astype(np.int32))

    @classmethod
    def find_if_faster(cls, expanded: Tensor, hidden_size: int) -> "SparseActivations | None":
        """Scan the pre-activations `expanded`. Returns None if dense matmuls would be faster."""
        if expanded.numel() >= 2**31:
            return None
        matmul_count = TRAINING_SPARSE_MATMUL_COUNT if expanded.requires_grad else 1
        max_density = compute_max_density(len(expanded), hidden_size, expanded.dtype, matmul_count)
        # NumPy has no bf16, but a positive float has the bits of a positive integer.
        bits = expanded.detach().view(torch.int16 if expanded.itemsize == 2 else torch.int32).numpy()
        sampled_bits = bits[:: max(1, len(bits) // SAMPLED_TOKEN_COUNT)]
        if max_density <= 0 or (sampled_bits > 0).mean() >= max_density:
            return None
        starts = range(0, bits.size, SCAN_CHUNK_SIZE)
        thread_count = torch.get_num_threads()
        if thread_count > 1 and len(starts) >= MIN_PARALLEL_CHUNK_COUNT:
            pool = _get_thread_pool(thread_count, os.getpid())
            return cls(expanded, list(pool.map(partial(_scan_chunk, bits), starts)))
        return cls(expanded, [_scan_chunk(bits, start) for start in starts])

    @cached_property
    def _transposed(self) -> list[Tensor]:
        """The order of the values, their token indices and the offsets, by unit."""
        value_order = np.arange(len(self.unit_indices), dtype=np.int32)
        matrix = csr_array((value_order, self.unit_indices.numpy(), self.offsets.numpy()), self.shape).tocsc()
        return [torch.from_numpy(part) for part in (matrix.data, matrix.indices, matrix.indptr)]

    def multiply_dense(self, values: Tensor, dense: Tensor) -> Tensor:
        """Multiply the matrix, holding `values`, by `dense` of `[unit_count, hidden_size]`."""
        return _sum_weighted_rows(dense, self.unit_indices, self.offsets, values)

    def multiply_transposed(self, values: Tensor, dense: Tensor) -> Tensor:
        """Multiply the transposed matrix, holding `values`, by `dense` of `[token_count, hidden_size]`."""
        value_order, token_indices, offsets = self._transposed
        return _sum_weighted_rows(dense, token_indices, offsets, values.index_select(0, value_order))

    def sample_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the entries of `left @ right.T` at the positions of the matrix."""
        zeros = torch.zeros(len(self.unit_indices))
        with warnings.catch_warnings(action="ignore"):  # The warning that sparse tensors are in beta.
            pattern = torch.sparse_csr_tensor(self.offsets, self.unit_indices, zeros, self.shape)
        sampled = torch.sparse.sampled_addmm(pattern, left.float(), right.float().T, beta=0)
        return sampled.values().to(left.dtype)


def _sum_weighted_rows(rows: Tensor, row_indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(
        row_indices,
        rows.detach().contiguous(),
        offsets,
        mode="sum",
        per_sample_weights=weights.detach(),
        include_last_offset=True,
    )


def _transpose_weight(weight: Tensor) -> Tensor:
    return weight.T.contiguous()


class _SparseExpand(torch.autograd.Function):
    """The positive pre-activations, already computed, as a function of the input and the first weight."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, activations: SparseActivations, weight_cache: WeightCache
    ) -> Tensor:
        ctx.activations = activations
        ctx.weight_cache = weight_cache
        ctx.save_for_backward(inputs, weight)
        return activations.values.detach()

    @staticmethod
    def backward(ctx: Any, value_gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs, weight = ctx.saved_tensors
        cast_weight = ctx.weight_cache.get_weight(weight, inputs.dtype)
        input_gradient = ctx.activations.multiply_dense(value_gradients, cast_weight)
        weight_gradient = ctx.activations.multiply_transposed(value_gradients, inputs)
        return input_gradient, weight_gradient, None, None


class _SparseOutput(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, activations: SparseActivations, weight_cache: WeightCache
    ) -> Tensor:
        weight_by_unit = weight_cache.get_weight(weight, values.dtype, _transpose_weight)
        ctx.activations = activations
        ctx.save_for_backward(values, weight_by_unit)
        return activations.multiply_dense(values, weight_by_unit)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        values, weight_by_unit = ctx.saved_tensors
        value_gradients = ctx.activations.sample_matmul(output_gradient, weight_by_unit)
        weight_gradient = ctx.activations.multiply_transposed(values, output_gradient).T.contiguous()
        return value_gradients, weight_gradient, None, None


def apply_sparse_feed_forward(
    inputs: Tensor,
    weights: FeedForwardWeights,
    activations: SparseActivations,
    weight_cache: WeightCache,
    dropout_probability: float,
) -> Tensor:
    """Return `dropout(relu(inputs @ expand.T)) @ output.T`, given the positive `activations`."""
    values = _SparseExpand.apply(inputs, weights.expand, activations, weight_cache)
    values = functional.dropout(values, dropout_probability)
    return _SparseOutput.apply(values, weights.output, activations, weight_cache)
