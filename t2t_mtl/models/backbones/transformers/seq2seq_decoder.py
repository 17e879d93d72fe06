"""The decoder of an encoder-decoder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from t2t_mtl.generation.base import DecodeState
from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.models.backbones.loading import get_start_token_id
from t2t_mtl.models.backbones.transformers.attention import build_forest_plan, build_row_plan
from t2t_mtl.models.backbones.transformers.decoder import TransformersDecoder
from t2t_mtl.models.backbones.transformers.padding import PaddedTensor, pad_rows
from t2t_mtl.ragged import RaggedArray


class Seq2SeqDecoder(TransformersDecoder):
    """Wraps the complete model without its encoder. `encoded` holds the encoder's hidden states."""

    def __init__(self, model: Any, exported_names: Mapping[Tensor, str]):
        super().__init__(model, exported_names)
        self.start_token_id = get_start_token_id(model.config)
        self.eos_token_id = model.config.eos_token_id

    @property
    def stack(self) -> nn.Module:
        return self.model.get_decoder()

    def create_decode_state(self, encoded: PackedTensor, *, beam_count: int, max_length: int) -> DecodeState:
        return Seq2SeqDecodeState(self, encoded, beam_count)

    def compute_probe_output(self, inputs: PackedTensor) -> Tensor:
        # Any distinct vectors serve as the encoder's states.
        states = (
            torch.arange(len(inputs.values) * self.model.config.hidden_size)
            .view(len(inputs.values), -1)
            .sin()
        )
        return self.compute_probe_logits(PackedTensor(states, inputs.layout))

    def _get_prefixes(self, encoded: PackedTensor) -> RaggedArray:
        return RaggedArray.from_single_values(np.full(encoded.layout.row_count, self.start_token_id))

    def _build_forest(self, sequences: RaggedArray, row_indices: np.ndarray) -> TokenForest:
        # Every decoder state depends on its row's input, so only the candidates of one row share nodes.
        return TokenForest(sequences, row_indices)

    def compute_forest_logits(self, encoded: PackedTensor, forest: TokenForest, nodes: Tensor) -> Tensor:
        assert self.packing is not None
        kernels = encoded.kernels
        cross_plan = build_row_plan(np.bincount(forest.group_indices), encoded.layout.host_lengths, kernels)
        with self.packing.supply_positions(
            self.stack, copy_to_device(forest.depths, kernels.device)
        ) as positions:
            return self.compute_logits(
                nodes,
                encoder_outputs=(encoded.values[None],),
                attention_mask=cross_plan.to_mask(),
                decoder_input_ids=copy_to_device(forest.token_ids, kernels.device)[None].long(),
                decoder_attention_mask=build_forest_plan(forest, kernels).to_mask(),
                **{f"decoder_{name}": value for name, value in positions.items()},
            )

    def _build_padded_arguments(self, encoded: PackedTensor, sequences: PaddedTensor) -> dict[str, Any]:
        # Under causal attention, no token attends to the padding on its right.
        return _build_arguments(pad_rows(encoded), sequences.values)


def _build_arguments(encoded: PaddedTensor, input_ids: Tensor) -> dict[str, Any]:
    return {
        "encoder_outputs": (encoded.values,),
        "attention_mask": encoded.mask,
        "decoder_input_ids": input_ids.long(),
    }


class Seq2SeqDecodeState:
    """Keeps transformers' key-value caches, in which each beam has a copy of its row's encoder states."""

    def __init__(self, decoder: Seq2SeqDecoder, encoded: PackedTensor, beam_count: int):
        self._decoder = decoder
        self._device = encoded.kernels.device
        self._beam_count = beam_count
        row_indices = np.repeat(np.arange(encoded.layout.row_count), beam_count)
        self._encoded = pad_rows(encoded.select_rows(row_indices))
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def compute_next_logits(self, token_ids: Tensor) -> Tensor:
        return self._decoder.compute_logits(
            torch.arange(len(token_ids), device=self._device),
            **_build_arguments(self._encoded, token_ids[:, None]),
            **self._decoder.build_cache_arguments(self._cache),
        )

    def select_sequences(self, sequence_indices: np.ndarray) -> None:
        self._cache.self_attention_cache.batch_select_indices(copy_to_device(sequence_indices, self._device))

    def retain_rows(self, row_indices: np.ndarray) -> None:
        sequence_indices = row_indices[:, None] * self._beam_count + np.arange(self._beam_count)
        device_indices = copy_to_device(sequence_indices.ravel(), self._device)
        self._encoded = self._encoded.select_rows(device_indices)
        self._cache.cross_attention_cache.batch_select_indices(device_indices)
