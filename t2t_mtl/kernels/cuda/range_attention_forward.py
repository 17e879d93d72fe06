"""The forward kernel of range attention: an online softmax over key tiles, as in FlashAttention."""

import triton
import triton.language as tl

from t2t_mtl.kernels.cuda.attention_tiles import (
    MIN_SCORE,
    compute_keep_mask,
    compute_range_mask,
    compute_range_union,
    load_bias,
    load_ranges,
    load_tile,
    store_tile,
)


@triton.jit(do_not_specialize=["key_ranges", "query_count"])
def compute_attention_output(
    query: tl.tensor,
    key_value: tl.tensor,
    key_ranges: tl.tensor,
    bias_table: tl.tensor,
    seeds: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    query_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Write `output` and `logsumexp`, `[head_count, query_count]`, for one query tile of one head.

    `bias_table` is None without a bias, and `seeds` is None without dropout.
    """
    head_index = tl.program_id(0) % config.head_count
    tile_index = tl.program_id(0) // config.head_count
    head_offset = head_index * config.head_dimension
    key = key_value + head_offset
    value = key + config.inner_size

    query_indices = tile_index * config.query_tile_size + tl.arange(0, config.query_tile_size)
    query_mask = query_indices < query_count
    query_tile = load_tile(query + head_offset, query_indices, query_mask, config.query_stride, config)
    key_starts, key_ends = load_ranges(key_ranges, query_indices, query_count)
    union_start, union_end = compute_range_union(key_starts, key_ends)

    max_scores = tl.full([config.query_tile_size], MIN_SCORE, tl.float32)
    weight_sums = tl.full([config.query_tile_size], 0.0, tl.float32)
    output_tile = tl.full([config.query_tile_size, config.padded_head_dimension], 0.0, tl.float32)
    for key_offset in range(union_start, union_end, config.key_tile_size):
        key_indices = key_offset + tl.arange(0, config.key_tile_size)
        key_mask = key_indices < union_end
        key_tile = load_tile(key, key_indices, key_mask, config.key_value_stride, config)
        value_tile = load_tile(value, key_indices, key_mask, config.key_value_stride, config)

        scores = tl.dot(query_tile, tl.trans(key_tile), input_precision="ieee")
        if bias_table is not None:
            distances = key_indices[None, :] - query_indices[:, None]
            scores += load_bias(bias_table, head_index, distances, config.max_distance)
        scores = tl.where(compute_range_mask(key_starts, key_ends, key_indices), scores, float("-inf"))

        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        corrections = tl.exp(max_scores - new_max_scores)
        max_scores = new_max_scores
        weights = tl.exp(scores - max_scores[:, None])
        weight_sums = weight_sums * corrections + tl.sum(weights, 1)
        if seeds is not None:
            keep_mask = compute_keep_mask(
                seeds, head_index, query_indices[:, None], key_indices[None, :], config
            )
            weights = tl.where(keep_mask, weights, 0.0)
        output_tile *= corrections[:, None]
        output_tile = tl.dot(weights.to(value_tile.dtype), value_tile, output_tile, input_precision="ieee")

    weight_sums = tl.where(key_starts < key_ends, weight_sums, 1.0)
    output_tile *= (config.keep_scale / weight_sums)[:, None]
    store_tile(output + head_offset, output_tile, query_indices, query_mask, config.inner_size, config)
    head_logsumexp = logsumexp + head_index.to(tl.int64) * query_count
    tl.store(head_logsumexp + query_indices, max_scores + tl.log(weight_sums), mask=query_mask)
