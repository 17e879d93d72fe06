"""Inference-only attention in which each query has a separate list of keys.

It serves decoding: the key-value cache with beam indirection, label tries and cross-attention. Queries have
no key tile in common, so the kernel uses no matrix products and is bound by memory bandwidth.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from t2t_mtl.kernels.cuda.arguments import (
    build_launch_options,
    get_max_distance,
    make_rows_contiguous,
    pad_head_dimension,
    validate_shape,
)
from t2t_mtl.kernels.cuda.attention_tiles import MIN_SCORE, load_bias


class Tiling(NamedTuple):
    key_tile_size: int
    warp_count: int
    stage_count: int


INDEXED_TILING = Tiling(16, warp_count=1, stage_count=1)
CONSECUTIVE_TILING = Tiling(32, warp_count=2, stage_count=1)


def compute_indexed_attention(
    query: Tensor,
    key_value: Tensor,
    *,
    key_starts: Tensor | None,
    key_counts: Tensor,
    key_indices: Tensor | None,
    bias_table: Tensor | None,
    head_count: int,
) -> Tensor:
    """Compute unscaled dot-product attention without a gradient.

    Key j of query i is row `key_indices[i, j]` or row `key_starts[i] + j` of `key_value`.

    Args:
        query: `[query_count, inner_size]`, with any row stride.
        key_value: `[key_count, 2 * inner_size]` keys and values, with any row stride.
        key_starts: int32 `[query_count]`, or None if `key_indices` is set.
        key_counts: int32 `[query_count]`. A query without keys gets a zero output.
        key_indices: int32 `[query_count, max_key_count]`, or None if `key_starts` is set.
        bias_table: fp32 `[head_count, 2 * max_distance + 1]`, or None. A query has the position of its last
            key, so key j is at distance `j - (key_counts[i] - 1)`.
        head_count: The number of heads in `inner_size`.

    Returns:
        `[query_count, inner_size]` in the dtype of `query`.
    """
    if (key_starts is None) == (key_indices is None):
        raise ValueError("Exactly one of key_starts and key_indices must be set.")
    query_count, inner_size = query.shape
    validate_shape("key_value", key_value, (len(key_value), 2 * inner_size))
    validate_shape("key_counts", key_counts, (query_count,))
    if key_starts is not None:
        validate_shape("key_starts", key_starts, (query_count,))
        key_starts = key_starts.contiguous()
    if key_indices is not None:
        validate_shape("key_indices", key_indices, (query_count, key_indices.shape[-1]))
        key_indices = make_rows_contiguous(key_indices)
    query = make_rows_contiguous(query)
    key_value = make_rows_contiguous(key_value)

    tiling = CONSECUTIVE_TILING if key_indices is None else INDEXED_TILING
    output = query.new_empty(query.shape)
    _compute_indexed_output[(query_count * head_count,)](
        query,
        key_value,
        key_starts,
        key_counts.contiguous(),
        key_indices,
        None if bias_table is None else bias_table.contiguous(),
        output,
        query_stride=query.stride(0),
        key_value_stride=key_value.stride(0),
        key_indices_stride=0 if key_indices is None else key_indices.stride(0),
        head_count=head_count,
        head_dimension=inner_size // head_count,
        padded_head_dimension=pad_head_dimension(inner_size, head_count),
        max_distance=get_max_distance(bias_table, head_count),
        key_tile_size=tiling.key_tile_size,
        **build_launch_options(tiling.warp_count, tiling.stage_count),
    )
    return output


@triton.jit(do_not_specialize=["key_starts", "key_counts", "key_indices", "key_indices_stride"])
def _compute_indexed_output(
    query: tl.tensor,
    key_value: tl.tensor,
    key_starts: tl.tensor,
    key_counts: tl.tensor,
    key_indices: tl.tensor,
    bias_table: tl.tensor,
    output: tl.tensor,
    query_stride: tl.tensor,
    key_value_stride: tl.tensor,
    key_indices_stride: tl.tensor,
    head_count: tl.constexpr,
    head_dimension: tl.constexpr,
    padded_head_dimension: tl.constexpr,
    max_distance: tl.constexpr,
    key_tile_size: tl.constexpr,
) -> None:
    """Write the output of one head of one query."""
    head_index = tl.program_id(0) % head_count
    query_index = (tl.program_id(0) // head_count).to(tl.int64)
    channels = tl.arange(0, padded_head_dimension)
    channel_mask = channels < head_dimension
    columns = head_index * head_dimension + channels
    query_vector = tl.load(query + query_index * query_stride + columns, mask=channel_mask, other=0.0)
    key_count = tl.load(key_counts + query_index)
    if key_indices is None:
        key_start = tl.load(key_starts + query_index)

    # Each tile row runs a separate online softmax, so the loop has no reduction across warps.
    max_scores = tl.full([key_tile_size], MIN_SCORE, tl.float32)
    weight_sums = tl.zeros([key_tile_size], tl.float32)
    weighted_values = tl.zeros([key_tile_size, padded_head_dimension], tl.float32)
    for first_position in range(0, key_count, key_tile_size):
        positions = first_position + tl.arange(0, key_tile_size)
        key_mask = positions < key_count
        if key_indices is None:
            row_indices = key_start + positions
        else:
            row_indices = tl.load(
                key_indices + query_index * key_indices_stride + positions, mask=key_mask, other=0
            )
        key_pointers = key_value + row_indices[:, None].to(tl.int64) * key_value_stride + columns[None, :]
        tile_mask = key_mask[:, None] & channel_mask[None, :]
        key_tile = tl.load(key_pointers, mask=tile_mask, other=0.0)
        value_tile = tl.load(key_pointers + head_count * head_dimension, mask=tile_mask, other=0.0)

        scores = tl.sum(key_tile.to(tl.float32) * query_vector.to(tl.float32)[None, :], 1)
        if bias_table is not None:
            scores += load_bias(bias_table, head_index, positions - (key_count - 1), max_distance)
        scores = tl.where(key_mask, scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, scores)
        corrections = tl.exp(max_scores - new_max_scores)
        max_scores = new_max_scores
        weights = tl.exp(scores - max_scores)
        weight_sums = weight_sums * corrections + weights
        weighted_values = weighted_values * corrections[:, None] + weights[:, None] * value_tile.to(
            tl.float32
        )

    row_scales = tl.exp(max_scores - tl.max(max_scores))
    total_weight = tl.where(key_count > 0, tl.sum(weight_sums * row_scales), 1.0)
    output_vector = tl.sum(weighted_values * row_scales[:, None], 0) / total_weight
    tl.store(output + query_index * (head_count * head_dimension) + columns, output_vector, mask=channel_mask)
