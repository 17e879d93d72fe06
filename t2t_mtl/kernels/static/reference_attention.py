"""The two attention operators of the static backend in plain PyTorch, for devices without Triton.

They read the key ranges on the host to skip masked keys, which costs nothing on a CPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

QUERY_BLOCK_SIZE = 256
GATHERED_KEYS_PER_BLOCK = 2**14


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
    """Attend from query `i` to the keys `key_ranges[0, i]` up to `key_ranges[1, i]`.

    `projected` is Q|K|V, or Q if `key_value` is K|V. `query_ranges` is the transposed relation, which only a
    fused backward kernel needs. A query with an empty range gives zeros.
    """
    parts = projected.chunk(3, 1) if key_value is None else (projected, *key_value.chunk(2, 1))
    query, key, value = (part.unflatten(1, (head_count, -1)).transpose(0, 1) for part in parts)
    outputs = []
    for query_indices in torch.arange(len(projected), device=projected.device).split(QUERY_BLOCK_SIZE):
        starts, ends = key_ranges[:, query_indices, None]
        window_end = int(ends.max())
        window_start = int(torch.where(ends > starts, starts, window_end).min())
        key_indices = torch.arange(window_start, window_end, device=projected.device)
        scores = (query[:, query_indices] @ key[:, window_start:window_end].mT).float()
        if bias_table is not None:
            scores = scores + _look_up_bias(bias_table, key_indices - query_indices[:, None])
        probabilities = _compute_masked_softmax(scores, (key_indices >= starts) & (key_indices < ends))
        probabilities = functional.dropout(probabilities, dropout_probability)
        outputs.append(probabilities.to(value.dtype) @ value[:, window_start:window_end])
    return torch.cat(outputs, 1).transpose(0, 1).flatten(1)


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
    """Attend from query `i` to `key_counts[i]` rows of `key_value`, of which the last is at its position.

    They are the rows `key_indices[i]`, or else consecutive rows from `key_starts[i]`.
    """
    positions = torch.arange(int(key_counts.max()), device=query.device)
    if key_indices is None:
        assert key_starts is not None
        key_indices = key_starts[:, None] + positions
    block_size = max(1, GATHERED_KEYS_PER_BLOCK // len(positions))
    outputs = []
    for start in range(0, len(query), block_size):
        block = slice(start, start + block_size)
        counts = key_counts[block, None]
        key_mask = positions < counts
        # A masked position repeats the first key, since other rows of a cache may be uninitialized.
        rows = torch.where(key_mask, key_indices[block, : len(positions)], key_indices[block, :1])
        key, value = key_value[rows].unflatten(2, (2, head_count, -1)).unbind(2)
        scores = torch.einsum("qhd,qkhd->hqk", query[block].unflatten(1, (head_count, -1)), key).float()
        if bias_table is not None:
            scores = scores + _look_up_bias(bias_table, positions - (counts - 1))
        probabilities = _compute_masked_softmax(scores, key_mask).to(value.dtype)
        outputs.append(torch.einsum("hqk,qkhd->qhd", probabilities, value).flatten(1))
    return torch.cat(outputs)


def _look_up_bias(bias_table: Tensor, offsets: Tensor) -> Tensor:
    max_distance = bias_table.shape[1] // 2
    table_indices = offsets.clamp(-max_distance, max_distance) + max_distance
    return bias_table.index_select(1, table_indices.flatten()).view(len(bias_table), *offsets.shape)


def _compute_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Return zeros, not NaN, for a query whose keys are all masked."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
