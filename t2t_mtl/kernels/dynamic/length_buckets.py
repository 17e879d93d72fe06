"""Converting between packed `[token_count, ...]` tensors and padded buckets of rows of similar length."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.kernels.packed import copy_to_device

# Rounded lengths recur from step to step, and matmul libraries build a new kernel for each new shape.
LENGTH_MULTIPLE = 8


def round_up_lengths(lengths: np.ndarray) -> np.ndarray:
    rounded = -(-lengths // LENGTH_MULTIPLE) * LENGTH_MULTIPLE
    return np.where(lengths <= LENGTH_MULTIPLE, lengths, rounded)


def group_by_length(
    lengths: np.ndarray, bucket_cost: int, query_count: int | None = None
) -> list[np.ndarray]:
    """Return the row indices of each bucket, minimizing the padded attention scores plus the bucket costs.

    `bucket_cost` is in attention scores. Each row has `query_count` queries, or by default one for each
    position of its bucket.
    """
    row_order = np.argsort(lengths, kind="stable")
    padded_lengths, row_counts = np.unique(round_up_lengths(lengths), return_counts=True)
    row_offsets = np.concatenate([[0], np.cumsum(row_counts)])
    # Dynamic programming: entry `end` is the optimum for the `end` shortest padded lengths.
    best_costs = np.zeros(len(padded_lengths) + 1)
    best_boundaries: list[list[int]] = [[]]
    for end, padded_length in enumerate(padded_lengths, 1):
        scores_per_row = padded_length * (query_count or padded_length)
        last_bucket_rows = row_offsets[end] - row_offsets[:end]
        costs = best_costs[:end] + last_bucket_rows * scores_per_row + bucket_cost
        start = int(costs.argmin())
        best_costs[end] = costs[start]
        best_boundaries.append([*best_boundaries[start], row_offsets[end]])
    return np.split(row_order, best_boundaries[-1][:-1])


class _InvertibleGather(torch.autograd.Function):
    """A gather of rows whose gradient is the inverse gather, which is much faster than a scatter-add."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, gather_indices: Tensor, inverse_indices: Tensor, unused_indices: Tensor | None
    ) -> Tensor:
        ctx.inverse_indices = inverse_indices
        ctx.unused_indices = unused_indices
        return rows.index_select(0, gather_indices)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = output_gradient.index_select(0, ctx.inverse_indices)
        if ctx.unused_indices is not None:
            gradient.index_fill_(0, ctx.unused_indices, 0)
        return gradient, None, None, None


class BucketShape(NamedTuple):
    row_count: int
    padded_length: int


class _GatherIndices(NamedTuple):
    to_padded: Tensor
    to_packed: Tensor
    padding: Tensor


class LengthBuckets:
    """One padded `[row_count, padded_length]` bucket for each group of rows.

    Padding repeats a row's last token. Callers must mask it as a key and discard it as a query, because its
    gradient is assumed to be zero.
    """

    def __init__(
        self, lengths: np.ndarray, groups: list[np.ndarray], device: torch.device, *, round_up: bool = True
    ):
        self.device = device
        self.shapes: list[BucketShape] = []
        self.token_indices: list[np.ndarray] = []
        """For each bucket, the index in the packed tensor of each of its entries."""
        self._token_masks = []
        self._gather_indices: dict[tuple[int, bool], _GatherIndices] = {}
        starts = np.cumsum(lengths) - lengths
        for row_indices in groups:
            row_lengths = lengths[row_indices, None]
            max_length = row_lengths.max()
            positions = np.arange(int(round_up_lengths(max_length) if round_up else max_length))
            self.shapes.append(BucketShape(len(row_indices), len(positions)))
            self.token_indices.append(starts[row_indices, None] + np.minimum(positions, row_lengths - 1))
            self._token_masks.append(positions < row_lengths)

    def build_key_masks(self) -> list[Tensor]:
        """Return a `[row_count, 1, padded_length]` mask for each bucket: 0 on tokens, -inf on padding."""
        masks = [np.where(mask, np.float32(0), np.float32(-np.inf))[:, None] for mask in self._token_masks]
        return [copy_to_device(mask, self.device) for mask in masks]

    def pad_tokens(self, packed: Tensor, head_count: int, part_count: int = 1) -> list[tuple[Tensor, ...]]:
        """Split `[token_count, part_count * head_count * head_dimension]` by bucket and part.

        Each result is `[head_count * row_count, padded_length, head_dimension]`.
        """
        indices = self._get_indices(part_count * head_count, heads_as_queries=False)
        vectors = packed.reshape(len(indices.to_packed), -1)
        padded = _InvertibleGather.apply(vectors, indices.to_padded, indices.to_packed, None)
        shapes = [
            (head_count * shape.row_count, shape.padded_length)
            for shape in self.shapes
            for _ in range(part_count)
        ]
        parts = _split_into_shapes(padded, shapes)
        return [tuple(parts[start : start + part_count]) for start in range(0, len(parts), part_count)]

    def unpad_tokens(self, buckets: list[Tensor], head_count: int) -> Tensor:
        """Invert `pad_tokens` with one part. A bucket may be split along its first axis."""
        vectors = self._unpad_vectors(buckets, head_count, heads_as_queries=False)
        return vectors.view(-1, head_count * vectors.shape[-1])

    def pad_heads_as_queries(self, packed: Tensor) -> list[Tensor]:
        """Split `[head_count, token_count, size]` into `[row_count, padded_length * head_count, size]`."""
        head_count = len(packed)
        indices = self._get_indices(head_count, heads_as_queries=True)
        padded = _InvertibleGather.apply(packed.flatten(0, 1), indices.to_padded, indices.to_packed, None)
        shapes = [(shape.row_count, shape.padded_length * head_count) for shape in self.shapes]
        return _split_into_shapes(padded, shapes)

    def unpad_heads_as_queries(self, buckets: list[Tensor], head_count: int) -> Tensor:
        """Invert `pad_heads_as_queries`."""
        return self._unpad_vectors(buckets, head_count, heads_as_queries=True).unflatten(0, (head_count, -1))

    def _unpad_vectors(self, buckets: list[Tensor], head_count: int, *, heads_as_queries: bool) -> Tensor:
        indices = self._get_indices(head_count, heads_as_queries=heads_as_queries)
        padded = torch.cat([bucket.flatten(0, 1) for bucket in buckets])
        return _InvertibleGather.apply(padded, indices.to_packed, indices.to_padded, indices.padding)

    def _get_indices(self, vectors_per_token: int, *, heads_as_queries: bool) -> _GatherIndices:
        key = (vectors_per_token, heads_as_queries)
        if key not in self._gather_indices:
            self._gather_indices[key] = self._build_indices(
                vectors_per_token, heads_as_queries=heads_as_queries
            )
        return self._gather_indices[key]

    def _build_indices(self, vectors_per_token: int, *, heads_as_queries: bool) -> _GatherIndices:
        vector_offsets = np.arange(vectors_per_token)
        if heads_as_queries:
            token_count = sum(mask.sum() for mask in self._token_masks)
            sources = [tokens[..., None] + vector_offsets * token_count for tokens in self.token_indices]
            masks = [np.repeat(mask, vectors_per_token) for mask in self._token_masks]
        else:
            sources = [
                tokens * vectors_per_token + vector_offsets[:, None, None] for tokens in self.token_indices
            ]
            masks = [np.tile(mask.ravel(), vectors_per_token) for mask in self._token_masks]
        to_padded = np.concatenate(sources, axis=None)
        token_mask = np.concatenate(masks)
        to_packed = np.empty(token_mask.sum(), np.int64)
        to_packed[to_padded[token_mask]] = np.flatnonzero(token_mask)
        return _GatherIndices(
            to_padded=copy_to_device(to_padded, self.device),
            to_packed=copy_to_device(to_packed, self.device),
            padding=copy_to_device(np.flatnonzero(~token_mask), self.device),
        )


def _split_into_shapes(vectors: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    parts = vectors.split([batch_size * length for batch_size, length in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]
