"""Triton device functions that reduce score gradients to the gradient of the relative position bias.

The entry for distance d is the sum of the score gradient's diagonal `key_index - query_index = d`. Each
program writes a private partial table, so no atomics are needed. It visits consecutive key tiles, and each
tile completes `key_tile_size` consecutive diagonals, so each table entry is written exactly once.
"""

import triton
import triton.language as tl


@triton.jit
def sum_diagonals(tile: tl.tensor, config: tl.constexpr) -> tuple:
    """Sum the diagonals of `tile`, `[query_tile_size, key_tile_size]`.

    Returns:
        Two `[key_tile_size]` vectors. Element j is the sum over `column - row = j - key_tile_size` in the
        first, and over `column - row = j` in the second.
    """
    tl.static_assert(config.query_tile_size <= config.key_tile_size)
    # After a left rotation of row i by i, each column holds one lower and one upper diagonal.
    columns = tl.arange(0, config.query_tile_size)[:, None] + tl.arange(0, config.key_tile_size)[None, :]
    rotated_tile = tl.gather(tile, columns % config.key_tile_size, 1)
    wrapped_mask = columns >= config.key_tile_size
    lower_sums = tl.sum(tl.where(wrapped_mask, rotated_tile, 0.0), 0)
    upper_sums = tl.sum(tl.where(wrapped_mask, 0.0, rotated_tile), 0)
    return lower_sums, upper_sums


@triton.jit
def store_diagonal_sums(
    partial_table: tl.tensor,
    diagonal_sums: tl.tensor,
    first_distance: tl.tensor,
    negative_clamped_sums: tl.tensor,
    positive_clamped_sums: tl.tensor,
    config: tl.constexpr,
) -> tuple:
    """Store the complete sums of consecutive diagonals from `first_distance` on.

    Diagonals at or beyond `max_distance` map to the first and the last table entry. They are added to
    `negative_clamped_sums` and `positive_clamped_sums`, `[key_tile_size]`, which are returned.
    """
    distances = first_distance + tl.arange(0, config.key_tile_size)
    unclamped_mask = tl.abs(distances) < config.max_distance
    tl.store(partial_table + config.max_distance + distances, diagonal_sums, mask=unclamped_mask)
    negative_clamped_sums += tl.where(distances <= -config.max_distance, diagonal_sums, 0.0)
    positive_clamped_sums += tl.where(distances >= config.max_distance, diagonal_sums, 0.0)
    return negative_clamped_sums, positive_clamped_sums


@triton.jit
def store_remaining_entries(
    partial_table: tl.tensor,
    start_distance: tl.tensor,
    end_distance: tl.tensor,
    negative_clamped_sums: tl.tensor,
    positive_clamped_sums: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Store the two clamped entries, and zeros outside the visited range `[start_distance, end_distance)`."""
    tl.store(partial_table, tl.sum(negative_clamped_sums))
    tl.store(partial_table + 2 * config.max_distance, tl.sum(positive_clamped_sums))
    for first_distance in range(1 - config.max_distance, config.max_distance, 256):
        distances = first_distance + tl.arange(0, 256)
        unvisited_mask = (distances < start_distance) | (distances >= end_distance)
        unclamped_mask = distances < config.max_distance
        tl.store(partial_table + config.max_distance + distances, 0.0, mask=unvisited_mask & unclamped_mask)
