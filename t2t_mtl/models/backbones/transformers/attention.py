"""An attention function for transformers that lets a model run on one unpadded row of many sequences.

Every other layer of a transformer acts on each token separately. The function receives its `AttentionPlan`
in place of the attention mask, which transformers passes unchanged to its layers if it has 4 dimensions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.base import KernelBackend, get_matmul_dtype
from t2t_mtl.kernels.dynamic.length_buckets import group_by_length
from t2t_mtl.kernels.packed import copy_to_device
from t2t_mtl.ragged import RaggedArray

ATTENTION_IMPLEMENTATION = "t2t_mtl_packed"
MIN_NODES_PER_CHUNK = 32
# A path of this many chunks repeats each key about twice. More chunks would skip more masked scores.
CHUNKS_PER_PATH = 3
_UNSUPPORTED_OPTIONS = ("position_bias", "softcap", "s_aux")

type VisibilityFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def gather_rows(values: Tensor, row_indices: Tensor) -> Tensor:
    """Index the first axis of a matrix. Unlike `index_select`, this has a deterministic CUDA gradient."""
    return functional.embedding(row_indices, values)


class _Bucket(NamedTuple):
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    mask: Tensor
    """Additive, `[segment_count, 1, query_count or 1, key_count]`."""


class AttentionPlan:
    """Attention in segments, which are padded to the length of the longest one of their bucket."""

    def __init__(
        self,
        queries: RaggedArray,
        keys: RaggedArray,
        kernels: KernelBackend,
        is_visible: VisibilityFunction | None = None,
    ):
        """Let the token indices of each row of `queries` attend to those of the same row of `keys`.

        Each token is a query exactly once. `is_visible` takes broadcastable query and key indices.
        """
        device = kernels.device
        is_square = np.array_equal(queries.lengths, keys.lengths)
        query_count = None if is_square else int(queries.lengths.max())
        self._buckets = []
        query_parts, query_masks, key_parts = [], [], []
        for segments in group_by_length(keys.lengths, kernels.profile.length_bucket_cost, query_count):
            query_indices, query_mask = _pad_indices(queries.select_rows(segments))
            key_indices, key_mask = _pad_indices(keys.select_rows(segments))
            mask = key_mask[:, None]
            if is_visible is not None:
                mask = mask & is_visible(query_indices[:, :, None], key_indices[:, None])
            additive_mask = torch.where(copy_to_device(mask[:, None], device), 0, -torch.inf)
            self._buckets.append(
                _Bucket(query_indices.shape, key_indices.shape, additive_mask.to(get_matmul_dtype(device)))
            )
            query_parts.append(query_indices)
            query_masks.append(query_mask)
            key_parts.append(key_indices)
        padded_queries = np.concatenate(query_parts, axis=None)
        output_indices = np.flatnonzero(np.concatenate(query_masks, axis=None))
        self._query_indices = copy_to_device(padded_queries, device)
        self._key_indices = copy_to_device(np.concatenate(key_parts, axis=None), device)
        self._output_indices = copy_to_device(
            output_indices[np.argsort(padded_queries[output_indices])], device
        )
        self._repeated_masks: dict[tuple[int, int], Tensor] = {}

    def to_mask(self) -> Tensor:
        """Return an empty tensor that carries this plan through a model as its attention mask."""
        mask = torch.empty(1, 1, 0, 0, device=self._query_indices.device)
        mask.attention_plan = self  # type: ignore[attr-defined]
        return mask

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, dropout: float, scale: float | None
    ) -> Tensor:
        """Map `[1, head_count, token_count, head_dimension]` tensors to `[token_count, inner_size]`."""
        group_size = query.shape[1] // key.shape[1]
        query_shapes = [bucket.query_shape for bucket in self._buckets]
        key_shapes = [bucket.key_shape for bucket in self._buckets]
        queries = _gather_buckets(query.to(value.dtype), self._query_indices, query_shapes)
        keys = _gather_buckets(key.to(value.dtype), self._key_indices, key_shapes)
        values = _gather_buckets(value, self._key_indices, key_shapes)
        outputs = []
        for index, bucket_queries in enumerate(queries):
            # The heads that share a key head become further queries of it, so that no key is repeated.
            folded_queries = bucket_queries.unflatten(2, (-1, group_size)).transpose(1, 2).flatten(2, 3)
            output = functional.scaled_dot_product_attention(
                folded_queries,
                keys[index].transpose(1, 2),
                values[index].transpose(1, 2),
                attn_mask=self._get_mask(index, group_size),
                dropout_p=dropout,
                scale=scale,
            )
            outputs.append(output.unflatten(2, (-1, group_size)).transpose(1, 2).flatten(2).flatten(0, 1))
        return gather_rows(torch.cat(outputs) if len(outputs) > 1 else outputs[0], self._output_indices)

    def _get_mask(self, bucket_index: int, group_size: int) -> Tensor:
        mask = self._buckets[bucket_index].mask
        if group_size == 1 or mask.shape[2] == 1:
            return mask
        if (bucket_index, group_size) not in self._repeated_masks:
            self._repeated_masks[bucket_index, group_size] = mask.repeat_interleave(group_size, dim=2)
        return self._repeated_masks[bucket_index, group_size]


def build_row_plan(
    query_lengths: np.ndarray, key_lengths: np.ndarray, kernels: KernelBackend
) -> AttentionPlan:
    """Plan attention from each packed row of queries to all keys of the same row."""
    queries = RaggedArray(np.arange(query_lengths.sum()), query_lengths)
    return AttentionPlan(queries, RaggedArray(np.arange(key_lengths.sum()), key_lengths), kernels)


def build_forest_plan(
    forest: TokenForest, kernels: KernelBackend, nodes: range | None = None
) -> AttentionPlan:
    """Plan attention from each of `nodes`, by default all, to itself and its ancestors.

    The keys are `forest.list_path_nodes(nodes)`, so a cache must hold the ancestors of the first node.
    """
    nodes = nodes or range(len(forest))
    key_nodes = forest.list_path_nodes(nodes)
    path_length = int(forest.depths[key_nodes].max()) + 1
    chunk_size = max(MIN_NODES_PER_CHUNK, -(-path_length // CHUNKS_PER_PATH))
    chunks = [nodes[start : start + chunk_size] for start in range(0, len(nodes), chunk_size)]
    queries = RaggedArray(np.arange(len(nodes)), np.array([len(chunk) for chunk in chunks]))
    keys = [np.searchsorted(key_nodes, forest.list_path_nodes(chunk)) for chunk in chunks]

    def is_visible(query_indices: np.ndarray, key_indices: np.ndarray) -> np.ndarray:
        query, key = query_indices + nodes.start, key_nodes[key_indices]
        return (key <= query) & (query < forest.subtree_ends[key])

    return AttentionPlan(queries, RaggedArray.from_arrays(keys), kernels, is_visible)


def _pad_indices(rows: RaggedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with their last index repeated as padding, and a mask that is false on the padding."""
    positions = np.arange(rows.lengths.max())
    lengths = rows.lengths[:, None]
    return rows.values[rows.starts[:, None] + np.minimum(positions, lengths - 1)], positions < lengths


def _gather_buckets(states: Tensor, token_indices: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Return `[segment_count, padded_length, head_count, head_dimension]` states for each bucket."""
    _, head_count, _, head_dimension = states.shape
    if states.is_contiguous() and not states.requires_grad:  # A key-value cache, which is stored by head.
        gathered = states[0].index_select(1, token_indices).transpose(0, 1)
    else:
        gathered = gather_rows(states[0].transpose(0, 1).flatten(1), token_indices)
        gathered = gathered.view(-1, head_count, head_dimension)
    parts = gathered.split([segment_count * length for segment_count, length in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _apply_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    plan: AttentionPlan | None = getattr(attention_mask, "attention_plan", None)
    if plan is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise NotImplementedError(f"Packed attention does not support {name}.")
    output = plan.compute_attention(
        query, key, value, dropout=options.get("dropout", 0.0), scale=options.get("scaling")
    )
    return output.view(1, len(output), query.shape[1], -1), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _apply_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, sdpa_mask)
