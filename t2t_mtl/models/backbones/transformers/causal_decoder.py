"""A decoder-only model as the decoder of the text-to-text family."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.generation.base import DecodeState, Scorer
from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.models.backbones.transformers.attention import AttentionPlan, build_forest_plan
from t2t_mtl.models.backbones.transformers.causal_decode_states import (
    ForestDecodeState,
    PaddedDecodeState,
    UncachedDecodeState,
)
from t2t_mtl.models.backbones.transformers.causal_scorers import CausalScorer, RowScorer
from t2t_mtl.models.backbones.transformers.decoder import TransformersDecoder
from t2t_mtl.models.backbones.transformers.encoders import copy_to_host
from t2t_mtl.models.backbones.transformers.packing import PROBE_ROWS, create_probe_kernels, is_close
from t2t_mtl.models.backbones.transformers.padding import PaddedTensor
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging
from t2t_mtl.ragged import RaggedArray

# The shared prefix, the rest of each prompt and each target all have several tokens.
_PROBE_PROMPTS = RaggedArray.from_lists([[3, 4, 5, 3, 4], [3, 4, 4, 5, 5, 3]])


class CausalDecoder(TransformersDecoder):
    """`encoded` holds the token ids of the prompts, so that a prompt and its target run in one pass."""

    def __init__(self, model: Any, exported_names: Mapping[Tensor, str]):
        super().__init__(model, exported_names)
        self.start_token_id = 0  # Never read: the prompt's last token predicts the first output token.
        self.eos_token_id = int(np.ravel(model.config.get_text_config().eos_token_id or 0)[0])
        self._has_usable_cache = self.cache_parameter_name is not None
        self.can_extend_cache = False
        """A pass of several tokens may continue from the model's usual cache."""

    @property
    def stack(self) -> nn.Module:
        return self.model.base_model

    def create_scorer(self) -> Scorer:
        return CausalScorer(self)

    def create_decode_state(self, encoded: PackedTensor, *, beam_count: int, max_length: int) -> DecodeState:
        if not self._has_usable_cache:
            return UncachedDecodeState(self, encoded, beam_count)
        if self.can_pack(encoded.layout.host_lengths.max() + max_length):
            return ForestDecodeState(self, encoded, beam_count)
        return PaddedDecodeState(self, encoded, beam_count)

    @torch.no_grad()
    def verify_cache(self) -> None:
        """Avoid each use of the cache that changes the logits, as if a recurrent layer reads padding."""
        if not self._has_usable_cache or self.can_pack(math.inf):
            return
        kernels = create_probe_kernels()
        row_indices = np.array([0, 0, 1])
        scores = self.score_candidates(
            PackedTensor.from_ragged(_PROBE_PROMPTS, kernels), row_indices, PROBE_ROWS
        )
        self.can_extend_cache = _is_output_close(
            lambda: torch.from_numpy(
                RowScorer(self)
                .score_candidates(_PROBE_PROMPTS, row_indices, PROBE_ROWS, kernels)
                .log_probabilities
            ),
            torch.from_numpy(scores.log_probabilities),
        )
        if self.packing is None:
            prompts = PackedTensor.from_ragged(PROBE_ROWS, kernels)
            self._has_usable_cache = _is_output_close(
                lambda: _decode_probe(PaddedDecodeState(self, prompts, 1)),
                _decode_probe(UncachedDecodeState(self, prompts, 1)),
            )

    def compute_probe_output(self, inputs: PackedTensor) -> Tensor:
        return self.compute_probe_logits(inputs)

    def compute_forest_logits(
        self, encoded: PackedTensor, forest: TokenForest, nodes: Tensor, **arguments: Any
    ) -> Tensor:
        token_ids = copy_to_device(forest.token_ids, nodes.device)
        plan = build_forest_plan(forest, encoded.kernels)
        return self.compute_packed_logits(token_ids, forest.depths, plan, nodes, **arguments)

    def compute_packed_logits(
        self, token_ids: Tensor, positions: np.ndarray, plan: AttentionPlan, outputs: Tensor, **arguments: Any
    ) -> Tensor:
        """Run `token_ids`, which are at `positions` of their sequences. Return the logits of `outputs`."""
        assert self.packing is not None
        with self.packing.supply_positions(
            self.stack, copy_to_device(positions, token_ids.device)
        ) as position_ids:
            return self.compute_logits(
                outputs,
                input_ids=token_ids[None].long(),
                attention_mask=plan.to_mask(),
                **position_ids,
                **arguments,
            )

    def _get_prefixes(self, encoded: PackedTensor) -> RaggedArray:
        return copy_to_host(encoded)

    def _build_forest(self, sequences: RaggedArray, row_indices: np.ndarray) -> TokenForest:
        return TokenForest(sequences)

    def _build_padded_arguments(self, encoded: PackedTensor, sequences: PaddedTensor) -> dict[str, Any]:
        return {"input_ids": sequences.values.long(), "attention_mask": sequences.mask.to(torch.int64)}


def _is_output_close(compute_output: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        with suppress_transformers_logging():
            return is_close(compute_output(), expected)
    except Exception:  # A model with a cache class of its own may fail with any error.
        return False


def _decode_probe(state: DecodeState) -> Tensor:
    """Return the logits of the second step, after reordering the sequences."""
    token_ids = torch.from_numpy(PROBE_ROWS.values[: len(PROBE_ROWS)]).long()
    state.compute_next_logits(token_ids)
    state.select_sequences(np.roll(np.arange(len(PROBE_ROWS)), 1))
    return state.compute_next_logits(token_ids)
