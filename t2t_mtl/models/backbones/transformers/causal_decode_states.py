"""Decoding one token at a time with a decoder-only model."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.models.backbones.transformers.attention import AttentionPlan
from t2t_mtl.models.backbones.transformers.encoders import copy_to_host
from t2t_mtl.models.backbones.transformers.packing import accepts_argument
from t2t_mtl.models.backbones.transformers.padding import pad_rows
from t2t_mtl.ragged import RaggedArray

if TYPE_CHECKING:
    from t2t_mtl.models.backbones.transformers.causal_decoder import CausalDecoder


class _CausalDecodeState(ABC):
    """The first step runs the prompts, and ignores the start token that the search supplies."""

    def __init__(self, decoder: "CausalDecoder", prompts: PackedTensor, beam_count: int):
        self._decoder = decoder
        self._kernels = prompts.kernels
        self._device = prompts.kernels.device
        self._prompts = prompts.select_rows(np.repeat(np.arange(prompts.layout.row_count), beam_count))
        self._lengths = self._prompts.layout.host_lengths
        self._has_started = False
        self._position_count = getattr(
            decoder.model.config.get_text_config(), "max_position_embeddings", np.inf
        )

    def compute_next_logits(self, token_ids: Tensor) -> Tensor:
        if self._has_started:
            # A sequence that has ended may stay in the batch, and must not exceed the position table.
            positions = np.minimum(self._lengths, self._position_count - 1).astype(np.int64)
            self._lengths = self._lengths + 1
            logits = self._run_tokens(token_ids, positions)
        else:
            self._has_started = True
            logits = self._run_prompts()
        if len(full_sequences := np.flatnonzero(self._lengths >= self._position_count)):
            # As in `generate`, a sequence ends at the model's last position.
            indices = copy_to_device(full_sequences, self._device)
            logits[indices] = torch.finfo(logits.dtype).min
            logits[indices, self._decoder.eos_token_id] = 0
        return logits

    def select_sequences(self, sequence_indices: np.ndarray) -> None:
        self._lengths = self._lengths[sequence_indices]
        self._select_history(sequence_indices)

    def retain_rows(self, row_indices: np.ndarray) -> None:  # noqa: B027
        """Do nothing: a prompt is part of its sequences."""

    @abstractmethod
    def _run_prompts(self) -> Tensor: ...

    @abstractmethod
    def _run_tokens(self, token_ids: Tensor, positions: np.ndarray) -> Tensor: ...

    @abstractmethod
    def _select_history(self, sequence_indices: np.ndarray) -> None: ...


class ForestDecodeState(_CausalDecodeState):
    """All sequences append to one packed cache, and each has a list of its entries.

    Beams and prompts that start alike share entries, and reordering the beams moves no key or value.
    """

    def _run_prompts(self) -> Tensor:
        forest = TokenForest(copy_to_host(self._prompts))
        self._paths = forest.paths
        self._entry_count = len(forest)
        self._cache_arguments = self._decoder.build_cache_arguments(DynamicCache())
        last_nodes = copy_to_device(forest.paths.values[np.cumsum(self._lengths) - 1], self._device)
        return self._decoder.compute_forest_logits(self._prompts, forest, last_nodes, **self._cache_arguments)

    def _run_tokens(self, token_ids: Tensor, positions: np.ndarray) -> Tensor:
        sequence_indices = np.arange(len(token_ids))
        path_ends = np.cumsum(self._paths.lengths)
        entries = np.insert(self._paths.values, path_ends, self._entry_count + sequence_indices)
        self._paths = RaggedArray(entries, self._lengths)
        self._entry_count += len(token_ids)
        plan = AttentionPlan(RaggedArray.from_single_values(sequence_indices), self._paths, self._kernels)
        outputs = copy_to_device(sequence_indices, self._device)
        return self._decoder.compute_packed_logits(
            token_ids, positions, plan, outputs, **self._cache_arguments
        )

    def _select_history(self, sequence_indices: np.ndarray) -> None:
        self._paths = self._paths.select_rows(sequence_indices)


class PaddedDecodeState(_CausalDecodeState):
    """Left-padded rows and the model's usual cache, as in `generate`."""

    def _run_prompts(self) -> Tensor:
        input_ids, mask = pad_rows(self._prompts, on_left=True)
        self._mask = mask.long()
        self._cache: Any = DynamicCache(config=self._decoder.model.config)
        return self._run_model(input_ids, (self._mask.cumsum(1) - 1).clamp(min=0))

    def _run_tokens(self, token_ids: Tensor, positions: np.ndarray) -> Tensor:
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        return self._run_model(token_ids[:, None], copy_to_device(positions, self._device)[:, None])

    def _select_history(self, sequence_indices: np.ndarray) -> None:
        indices = copy_to_device(sequence_indices, self._device)
        self._mask = self._mask[indices]
        self._cache.reorder_cache(indices)

    def _run_model(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        arguments = self._decoder.build_cache_arguments(self._cache)
        if accepts_argument(self._decoder.model, "position_ids"):
            arguments["position_ids"] = position_ids
        row_count, length = input_ids.shape
        last_positions = torch.arange(1, row_count + 1, device=self._device) * length - 1
        return self._decoder.compute_logits(
            last_positions, input_ids=input_ids.long(), attention_mask=self._mask, **arguments
        )


class UncachedDecodeState(_CausalDecodeState):
    """Runs each whole sequence at every step, for a model without a key-value cache."""

    def _run_prompts(self) -> Tensor:
        self._sequences = copy_to_host(self._prompts)
        return self._run_sequences()

    def _run_tokens(self, token_ids: Tensor, positions: np.ndarray) -> Tensor:
        sequence_ends = np.cumsum(self._sequences.lengths)
        extended_ids = np.insert(self._sequences.values, sequence_ends, token_ids.cpu().numpy())
        self._sequences = RaggedArray(extended_ids, self._lengths)
        return self._run_sequences()

    def _select_history(self, sequence_indices: np.ndarray) -> None:
        self._sequences = self._sequences.select_rows(sequence_indices)

    def _run_sequences(self) -> Tensor:
        input_ids, mask = pad_rows(PackedTensor.from_ragged(self._sequences, self._kernels))
        last_positions = np.arange(len(mask)) * mask.shape[1] + self._lengths - 1
        return self._decoder.compute_logits(
            copy_to_device(last_positions, self._device),
            input_ids=input_ids.long(),
            attention_mask=mask.long(),
        )
