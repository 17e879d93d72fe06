"""Triton device functions that the attention kernels have in common.

A tile is one head's `[token, channel]` block of a packed matrix. The `config` parameters are compile-time
`RangeAttentionConfig` records.
"""

import triton
import triton.language as tl

INT32_MAX = tl.constexpr(2**31 - 1)
# The initial running maximum of a softmax. It is finite, so that a fully masked row gives zeros and no NaN.
MIN_SCORE = tl.constexpr(-1e30)


@triton.jit
def load_tile(
    pointer: tl.tensor,
    token_indices: tl.tensor,
    token_mask: tl.tensor,
    row_stride: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Load a tile of the head that starts at `pointer`. Masked tokens and padding channels are zero."""
    channels = tl.arange(0, config.padded_head_dimension)[None, :]
    offsets = token_indices[:, None].to(tl.int64) * row_stride + channels
    return tl.load(
        pointer + offsets, mask=token_mask[:, None] & (channels < config.head_dimension), other=0.0
    )


@triton.jit
def store_tile(
    pointer: tl.tensor,
    tile: tl.tensor,
    token_indices: tl.tensor,
    token_mask: tl.tensor,
    row_stride: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Store `tile` in the head that starts at `pointer`, without masked tokens and padding channels."""
    channels = tl.arange(0, config.padded_head_dimension)[None, :]
    offsets = token_indices[:, None].to(tl.int64) * row_stride + channels
    tl.store(pointer + offsets, tile, mask=token_mask[:, None] & (channels < config.head_dimension))


@triton.jit
def load_ranges(ranges: tl.tensor, token_indices: tl.tensor, token_count: tl.tensor) -> tuple:
    """Load the starts and ends of `token_indices` from `ranges`, `[2, token_count]`."""
    token_mask = token_indices < token_count
    starts = tl.load(ranges + token_indices, mask=token_mask, other=0)
    ends = tl.load(ranges + token_count + token_indices, mask=token_mask, other=0)
    return starts, ends


@triton.jit
def compute_range_union(starts: tl.tensor, ends: tl.tensor) -> tuple:
    """Return the smallest range that contains every non-empty range, or `(0, 0)` if all are empty."""
    union_start = tl.min(tl.where(starts < ends, starts, INT32_MAX))
    union_end = tl.max(tl.where(starts < ends, ends, 0))
    return tl.minimum(union_start, union_end), union_end


@triton.jit
def compute_range_mask(starts: tl.tensor, ends: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return the `[range, index]` mask of the `indices` that lie in `[starts, ends)`."""
    return (indices[None, :] >= starts[:, None]) & (indices[None, :] < ends[:, None])


@triton.jit
def load_bias(
    bias_table: tl.tensor, head_index: tl.tensor, distances: tl.tensor, max_distance: tl.constexpr
) -> tl.tensor:
    """Load one head's bias for `distances` (key position minus query position), clamped to `max_distance`."""
    zero_distance_entry = bias_table + head_index * (2 * max_distance + 1) + max_distance
    return tl.load(zero_distance_entry + tl.minimum(tl.maximum(distances, -max_distance), max_distance))


@triton.jit
def _hash_bits(bits: tl.tensor) -> tl.tensor:
    """Apply the 32-bit finalizer of MurmurHash3, a bijection with full avalanche, to uint32 `bits`."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def compute_keep_mask(
    seeds: tl.tensor,
    head_index: tl.tensor,
    query_indices: tl.tensor,
    key_indices: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Return the dropout mask of the broadcast of `query_indices` and `key_indices`; true keeps an element.

    `seeds` is int32 `[head_count, 2]`: a query seed and a key seed for each head. The mask depends on the
    seeds and the indices only, so the backward kernel recomputes it with any tiling. It costs one hash per
    element, several times fewer instructions than the ten Philox rounds of `tl.rand`.
    """
    query_bits = _hash_bits((query_indices ^ tl.load(seeds + 2 * head_index)).to(tl.uint32))
    key_bits = _hash_bits((key_indices ^ tl.load(seeds + 2 * head_index + 1)).to(tl.uint32))
    return _hash_bits(query_bits + key_bits) >= config.dropout_threshold
