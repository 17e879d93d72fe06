"""The backward kernel of range attention.

Every gradient element has one writer, so there are no atomics: some programs compute a tile of the query
gradient, and the others a tile of the key and value gradients. Both kinds recompute the probabilities and
`sum(output * output_gradient)`. They are therefore independent, and one launch runs them concurrently.
"""

import triton
import triton.language as tl

from t2t_mtl.kernels.cuda.attention_tiles import (
    compute_keep_mask,
    compute_range_mask,
    compute_range_union,
    load_bias,
    load_ranges,
    load_tile,
    store_tile,
)
from t2t_mtl.kernels.cuda.bias_gradient import store_diagonal_sums, store_remaining_entries, sum_diagonals


@triton.jit
def _load_query_state(
    query_pointers: tl.tuple, query_indices: tl.tensor, query_mask: tl.tensor, config: tl.constexpr
) -> tuple:
    """Return the query tile, the output gradient tile, and each query's logsumexp and mean gradient.

    The mean gradient is the probability-weighted mean of the probabilities' gradients, which the softmax
    derivative subtracts. It equals `sum(output * output_gradient)`, also with dropout.
    """
    query, output, output_gradient, logsumexp = query_pointers
    query_tile = load_tile(query, query_indices, query_mask, config.query_stride, config)
    output_tile = load_tile(output, query_indices, query_mask, config.inner_size, config)
    output_gradient_tile = load_tile(output_gradient, query_indices, query_mask, config.inner_size, config)
    query_logsumexp = tl.load(logsumexp + query_indices, mask=query_mask, other=0.0)
    mean_gradients = tl.sum(output_tile.to(tl.float32) * output_gradient_tile.to(tl.float32), 1)
    return query_tile, output_gradient_tile, query_logsumexp, mean_gradients


@triton.jit
def _compute_query_gradient(
    query_pointers: tl.tuple,
    key: tl.tensor,
    key_ranges: tl.tensor,
    bias_table: tl.tensor,
    seeds: tl.tensor,
    query_gradient: tl.tensor,
    partial_bias_gradients: tl.tensor,
    head_index: tl.tensor,
    query_offset: tl.tensor,
    query_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Write the gradient of the query tile at `query_offset`, and this program's partial bias gradient."""
    query_indices = query_offset + tl.arange(0, config.query_tile_size)
    query_mask = query_indices < query_count
    query_tile, output_gradient_tile, query_logsumexp, mean_gradients = _load_query_state(
        query_pointers, query_indices, query_mask, config
    )
    key_starts, key_ends = load_ranges(key_ranges, query_indices, query_count)
    union_start, union_end = compute_range_union(key_starts, key_ends)

    gradient_tile = tl.full([config.query_tile_size, config.padded_head_dimension], 0.0, tl.float32)
    if partial_bias_gradients is not None:
        partial_table = partial_bias_gradients + tl.program_id(0).to(tl.int64) * (2 * config.max_distance + 1)
        start_distance = union_start - query_offset - config.key_tile_size
        next_distance = start_distance
        incomplete_sums = tl.full([config.key_tile_size], 0.0, tl.float32)
        negative_sums = tl.full([config.key_tile_size], 0.0, tl.float32)
        positive_sums = tl.full([config.key_tile_size], 0.0, tl.float32)

    for key_offset in range(union_start, union_end, config.key_tile_size):
        key_indices = key_offset + tl.arange(0, config.key_tile_size)
        key_mask = key_indices < union_end
        key_tile = load_tile(key, key_indices, key_mask, config.key_value_stride, config)
        value_tile = load_tile(
            key + config.inner_size, key_indices, key_mask, config.key_value_stride, config
        )

        scores = tl.dot(query_tile, tl.trans(key_tile), input_precision="ieee")
        if bias_table is not None:
            distances = key_indices[None, :] - query_indices[:, None]
            scores += load_bias(bias_table, head_index, distances, config.max_distance)
        range_mask = compute_range_mask(key_starts, key_ends, key_indices)
        probabilities = tl.exp(tl.where(range_mask, scores - query_logsumexp[:, None], float("-inf")))

        probability_gradients = tl.dot(output_gradient_tile, tl.trans(value_tile), input_precision="ieee")
        if seeds is not None:
            keep_mask = compute_keep_mask(
                seeds, head_index, query_indices[:, None], key_indices[None, :], config
            )
            probability_gradients *= tl.where(keep_mask, config.keep_scale, 0.0)
        score_gradients = probabilities * (probability_gradients - mean_gradients[:, None])
        gradient_tile = tl.dot(
            score_gradients.to(key_tile.dtype), key_tile, gradient_tile, input_precision="ieee"
        )

        if partial_bias_gradients is not None:
            # The lower diagonals of this key tile continue the upper diagonals of the previous one.
            lower_sums, upper_sums = sum_diagonals(score_gradients, config)
            negative_sums, positive_sums = store_diagonal_sums(
                partial_table,
                incomplete_sums + lower_sums,
                next_distance,
                negative_sums,
                positive_sums,
                config,
            )
            incomplete_sums = upper_sums
            next_distance += config.key_tile_size

    store_tile(query_gradient, gradient_tile, query_indices, query_mask, config.query_stride, config)
    if partial_bias_gradients is not None:
        negative_sums, positive_sums = store_diagonal_sums(
            partial_table, incomplete_sums, next_distance, negative_sums, positive_sums, config
        )
        end_distance = next_distance + config.key_tile_size
        store_remaining_entries(
            partial_table, start_distance, end_distance, negative_sums, positive_sums, config
        )


@triton.jit
def _compute_key_value_gradient(
    query_pointers: tl.tuple,
    key: tl.tensor,
    query_ranges: tl.tensor,
    bias_table: tl.tensor,
    seeds: tl.tensor,
    key_gradient: tl.tensor,
    head_index: tl.tensor,
    key_offset: tl.tensor,
    key_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Write the gradients of the key and value tiles at `key_offset`. Scores are `[key, query]` here."""
    key_indices = key_offset + tl.arange(0, config.key_tile_size)
    key_mask = key_indices < key_count
    key_tile = load_tile(key, key_indices, key_mask, config.key_value_stride, config)
    value_tile = load_tile(key + config.inner_size, key_indices, key_mask, config.key_value_stride, config)
    query_starts, query_ends = load_ranges(query_ranges, key_indices, key_count)
    union_start, union_end = compute_range_union(query_starts, query_ends)

    key_gradient_tile = tl.full([config.key_tile_size, config.padded_head_dimension], 0.0, tl.float32)
    value_gradient_tile = tl.full([config.key_tile_size, config.padded_head_dimension], 0.0, tl.float32)
    for query_offset in range(union_start, union_end, config.query_step_size):
        query_indices = query_offset + tl.arange(0, config.query_step_size)
        query_tile, output_gradient_tile, query_logsumexp, mean_gradients = _load_query_state(
            query_pointers, query_indices, query_indices < union_end, config
        )

        scores = tl.dot(key_tile, tl.trans(query_tile), input_precision="ieee")
        if bias_table is not None:
            distances = key_indices[:, None] - query_indices[None, :]
            scores += load_bias(bias_table, head_index, distances, config.max_distance)
        range_mask = compute_range_mask(query_starts, query_ends, query_indices)
        probabilities = tl.exp(tl.where(range_mask, scores - query_logsumexp[None, :], float("-inf")))

        weights = probabilities
        probability_gradients = tl.dot(value_tile, tl.trans(output_gradient_tile), input_precision="ieee")
        if seeds is not None:
            keep_mask = compute_keep_mask(
                seeds, head_index, query_indices[None, :], key_indices[:, None], config
            )
            dropout_scales = tl.where(keep_mask, config.keep_scale, 0.0)
            weights *= dropout_scales
            probability_gradients *= dropout_scales
        score_gradients = probabilities * (probability_gradients - mean_gradients[None, :])
        value_gradient_tile = tl.dot(
            weights.to(value_tile.dtype), output_gradient_tile, value_gradient_tile, input_precision="ieee"
        )
        key_gradient_tile = tl.dot(
            score_gradients.to(key_tile.dtype), query_tile, key_gradient_tile, input_precision="ieee"
        )

    value_gradient = key_gradient + config.inner_size
    store_tile(key_gradient, key_gradient_tile, key_indices, key_mask, config.key_value_stride, config)
    store_tile(value_gradient, value_gradient_tile, key_indices, key_mask, config.key_value_stride, config)


@triton.jit(do_not_specialize=["key_ranges", "query_ranges", "query_count", "key_count"])
def compute_attention_gradients(
    query: tl.tensor,
    key_value: tl.tensor,
    key_ranges: tl.tensor,
    query_ranges: tl.tensor,
    bias_table: tl.tensor,
    seeds: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    output_gradient: tl.tensor,
    query_gradient: tl.tensor,
    key_value_gradient: tl.tensor,
    partial_bias_gradients: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Write the gradients of one tile of one head. The grid lists the query tiles, then the key tiles.

    `partial_bias_gradients` is `[query_tile_count, head_count, 2 * max_distance + 1]`, or None to skip them.
    """
    head_index = tl.program_id(0) % config.head_count
    tile_index = tl.program_id(0) // config.head_count
    head_offset = head_index * config.head_dimension
    query_pointers = (
        query + head_offset,
        output + head_offset,
        output_gradient + head_offset,
        logsumexp + head_index.to(tl.int64) * query_count,
    )
    query_tile_count = tl.cdiv(query_count, config.query_tile_size)
    if tile_index < query_tile_count:
        _compute_query_gradient(
            query_pointers,
            key_value + head_offset,
            key_ranges,
            bias_table,
            seeds,
            query_gradient + head_offset,
            partial_bias_gradients,
            head_index,
            tile_index * config.query_tile_size,
            query_count,
            config,
        )
    else:
        _compute_key_value_gradient(
            query_pointers,
            key_value + head_offset,
            query_ranges,
            bias_table,
            seeds,
            key_value_gradient + head_offset,
            head_index,
            (tile_index - query_tile_count) * config.key_tile_size,
            key_count,
            config,
        )
