"""Differentiable attention over packed tokens, in which each query attends to one range of keys.

The ranges are tensor data and the launch grids depend on the token counts only, so a CUDA graph replays the
kernels for any sequence lengths.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from t2t_mtl.kernels.cuda.arguments import (
    build_launch_options,
    get_max_distance,
    pad_head_dimension,
    validate_shape,
)
from t2t_mtl.kernels.cuda.range_attention_backward import compute_attention_gradients
from t2t_mtl.kernels.cuda.range_attention_forward import compute_attention_output


class Tiling(NamedTuple):
    """The tile sizes and launch options of a kernel.

    Attributes:
        query_tile_size: The queries of one program. The bias gradient requires at most `key_tile_size`.
        key_tile_size: The keys of one loop iteration over keys, and of one key gradient program.
        query_step_size: The queries of one loop iteration of a key gradient program (backward kernel only).
    """

    query_tile_size: int
    key_tile_size: int
    warp_count: int
    stage_count: int
    query_step_size: int = 16


# Hopper's warpgroup matrix instructions need 64 rows and 4 warps.
SELF_FORWARD_TILING = Tiling(64, 32, warp_count=4, stage_count=2)
SELF_BACKWARD_TILING = Tiling(64, 64, warp_count=4, stage_count=1, query_step_size=32)
# Most targets have a few tokens, so a taller query tile would span the keys of many unrelated sequences.
CROSS_FORWARD_TILING = Tiling(16, 64, warp_count=4, stage_count=2)
CROSS_BACKWARD_TILING = Tiling(16, 64, warp_count=4, stage_count=1)
# IEEE fp32 products use no tensor cores and are fully unrolled, so large tiles spill and compile slowly.
FP32_TILING = Tiling(16, 32, warp_count=4, stage_count=1)


@dataclass(frozen=True)
class RangeAttentionConfig:
    """The compile-time constants of the kernels. None depends on a token count.

    Attributes:
        inner_size: `head_count * head_dimension`.
        query_stride: The row stride of the queries and of their gradient, in elements.
        key_value_stride: The row stride of the keys and values and of their gradient.
        dropout_threshold: Dropout zeroes the elements whose 32-bit hash is below this value.
        keep_scale: The factor of the elements that dropout keeps.
    """

    head_count: int
    head_dimension: int
    padded_head_dimension: int
    inner_size: int
    query_stride: int
    key_value_stride: int
    max_distance: int
    dropout_threshold: int
    keep_scale: float
    query_tile_size: int
    key_tile_size: int
    query_step_size: int


def compute_range_attention(
    projected: Tensor,
    key_value: Tensor | None,
    *,
    key_ranges: Tensor,
    query_ranges: Tensor,
    bias_table: Tensor | None,
    head_count: int,
    dropout_probability: float,
) -> Tensor:
    """Compute unscaled dot-product attention, differentiable in `projected`, `key_value` and `bias_table`.

    A padding token has an empty range and must hold finite values. Its output and gradients are zero.

    Args:
        projected: `[query_count, 3 * inner_size]` queries, keys and values if `key_value` is None, else
            `[query_count, inner_size]` queries.
        key_value: `[key_count, 2 * inner_size]` keys and values, or None for self-attention.
        key_ranges: int32 `[2, query_count]`: the start and the exclusive end of each query's keys.
        query_ranges: int32 `[2, key_count]`: the transposed relation.
        bias_table: fp32 `[head_count, 2 * max_distance + 1]`, indexed by
            `clamp(key_index - query_index) + max_distance`, or None.
        head_count: The number of heads in `inner_size`.
        dropout_probability: The dropout probability of the attention weights, in `[0, 1]`.

    Returns:
        `[query_count, inner_size]` in the dtype of `projected`.
    """
    if not 0 <= dropout_probability <= 1:
        raise ValueError(f"dropout_probability must be in [0, 1], but is {dropout_probability}.")
    query, keys_and_values = _split_projections(projected, key_value)
    validate_shape("key_value", keys_and_values, (len(keys_and_values), 2 * query.shape[1]))
    validate_shape("key_ranges", key_ranges, (2, len(query)))
    validate_shape("query_ranges", query_ranges, (2, len(keys_and_values)))
    return _RangeAttention.apply(
        projected.contiguous(),
        None if key_value is None else key_value.contiguous(),
        None if bias_table is None else bias_table.contiguous(),
        key_ranges.contiguous(),
        query_ranges.contiguous(),
        head_count,
        dropout_probability,
    )


def _split_projections(projected: Tensor, key_value: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return views of the queries and of the keys and values."""
    if key_value is not None:
        return projected, key_value
    inner_size = projected.shape[1] // 3
    return projected[:, :inner_size], projected[:, inner_size:]


def _select_tilings(dtype: torch.dtype, *, is_self_attention: bool) -> tuple[Tiling, Tiling]:
    """Return the tilings of the forward and the backward kernel."""
    if dtype == torch.float32:
        return FP32_TILING, FP32_TILING
    if is_self_attention:
        return SELF_FORWARD_TILING, SELF_BACKWARD_TILING
    return CROSS_FORWARD_TILING, CROSS_BACKWARD_TILING


def _build_config(
    query: Tensor,
    key_value: Tensor,
    bias_table: Tensor | None,
    head_count: int,
    dropout_probability: float,
    tiling: Tiling,
) -> RangeAttentionConfig:
    inner_size = query.shape[1]
    return RangeAttentionConfig(
        head_count=head_count,
        head_dimension=inner_size // head_count,
        padded_head_dimension=pad_head_dimension(inner_size, head_count),
        inner_size=inner_size,
        query_stride=query.stride(0),
        key_value_stride=key_value.stride(0),
        max_distance=get_max_distance(bias_table, head_count),
        dropout_threshold=min(round(dropout_probability * 2**32), 2**32 - 1),
        keep_scale=1 / (1 - dropout_probability) if dropout_probability < 1 else 0.0,
        query_tile_size=tiling.query_tile_size,
        key_tile_size=tiling.key_tile_size,
        query_step_size=tiling.query_step_size,
    )


class _RangeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        key_value: Tensor | None,
        bias_table: Tensor | None,
        key_ranges: Tensor,
        query_ranges: Tensor,
        head_count: int,
        dropout_probability: float,
    ) -> Tensor:
        query, keys_and_values = _split_projections(projected, key_value)
        tiling, backward_tiling = _select_tilings(query.dtype, is_self_attention=key_value is None)
        config = _build_config(query, keys_and_values, bias_table, head_count, dropout_probability, tiling)
        seeds = None
        if dropout_probability > 0:
            # The seeds are drawn on the device, so that each replay of a CUDA graph has a new mask.
            seeds = torch.randint(2**31 - 1, (head_count, 2), dtype=torch.int32, device=query.device)

        query_count = len(query)
        output = query.new_empty(query.shape)
        logsumexp = query.new_empty((head_count, query_count), dtype=torch.float32)
        program_count = triton.cdiv(query_count, tiling.query_tile_size) * head_count
        compute_attention_output[(program_count,)](
            query,
            keys_and_values,
            key_ranges,
            bias_table,
            seeds,
            output,
            logsumexp,
            query_count,
            config,
            **build_launch_options(tiling.warp_count, tiling.stage_count),
        )
        ctx.save_for_backward(
            projected, key_value, bias_table, key_ranges, query_ranges, seeds, output, logsumexp
        )
        ctx.tiling = backward_tiling
        ctx.config = _build_config(
            query, keys_and_values, bias_table, head_count, dropout_probability, backward_tiling
        )
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        projected, key_value, bias_table, key_ranges, query_ranges, seeds, output, logsumexp = (
            ctx.saved_tensors
        )
        config = ctx.config
        query, keys_and_values = _split_projections(projected, key_value)
        query_tile_count = triton.cdiv(len(query), config.query_tile_size)
        key_tile_count = triton.cdiv(len(keys_and_values), config.key_tile_size)

        projected_gradient = torch.empty_like(projected)
        key_value_gradient = None if key_value is None else torch.empty_like(key_value)
        partial_bias_gradients = None
        _, _, needs_bias_gradient, *_ = ctx.needs_input_grad
        if needs_bias_gradient:
            partial_bias_gradients = bias_table.new_empty((query_tile_count, *bias_table.shape))

        compute_attention_gradients[((query_tile_count + key_tile_count) * config.head_count,)](
            query,
            keys_and_values,
            key_ranges,
            query_ranges,
            bias_table,
            seeds,
            output,
            logsumexp,
            output_gradient.contiguous(),
            *_split_projections(projected_gradient, key_value_gradient),
            partial_bias_gradients,
            len(query),
            len(keys_and_values),
            config,
            **build_launch_options(ctx.tiling.warp_count, ctx.tiling.stage_count),
        )
        bias_gradient = None if partial_bias_gradients is None else partial_bias_gradients.sum(0)
        return projected_gradient, key_value_gradient, bias_gradient, None, None, None, None
