"""The losses and label scores of any decoder, computed from the logits at its target positions only."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from t2t_mtl.generation.base import LabelScores
from t2t_mtl.generation.candidate_scoring import DecoderInputs, score_in_chunks, score_labels_as_candidates
from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.models.backbones.base import Decoder
from t2t_mtl.models.backbones.transformers.attention import gather_rows
from t2t_mtl.models.backbones.transformers.encoders import copy_to_host
from t2t_mtl.models.backbones.transformers.packing import PROBE_ROWS, accepts_argument
from t2t_mtl.models.backbones.transformers.padding import PaddedTensor, merge_groups, pad_rows
from t2t_mtl.models.backbones.transformers.part import TransformersPart
from t2t_mtl.ragged import RaggedArray, compute_span_indices

# In a padded pass every candidate repeats its input. This many input tokens take the memory of one logit row.
_INPUT_TOKENS_PER_POSITION = 16


class TransformersDecoder(TransformersPart, Decoder):
    """Wraps the model with its output layer, because only its `forward` defines the logits.

    A *candidate* is a target for one row of `encoded`. The decoder reads the row's prefix, then the target.
    """

    def __init__(self, model: Any, exported_names: Mapping[Tensor, str]):
        super().__init__(model, exported_names)
        # transformers has renamed this parameter. A recurrent model has neither.
        cache_names = [name for name in ("cache", "past_key_values") if accepts_argument(model, name)]
        self.cache_parameter_name = next(iter(cache_names), None)

    def forward(self, encoded: PackedTensor, targets: PackedTensor) -> Tensor:
        row_indices = np.arange(encoded.layout.row_count)
        logits, logit_indices = self._compute_target_logits(encoded, row_indices, copy_to_host(targets))
        if not np.array_equal(logit_indices, np.arange(len(logits))):
            logits = gather_rows(logits, copy_to_device(logit_indices, logits.device))
        return targets.layout.reduce_rows(
            encoded.kernels.compute_cross_entropy(logits, targets.values), "sum"
        )

    def score_labels(self, encoded: PackedTensor, trie: LabelTrie) -> LabelScores:
        return score_labels_as_candidates(self, encoded, trie)

    def score_candidates(
        self, encoded: PackedTensor, row_indices: np.ndarray, targets: RaggedArray
    ) -> LabelScores:
        costs = targets.lengths
        input_lengths = encoded.layout.host_lengths[row_indices]
        if not self.can_pack((input_lengths + targets.lengths).max()):
            costs = costs + input_lengths // _INPUT_TOKENS_PER_POSITION
        return score_in_chunks(self._compute_target_logits, encoded, row_indices, targets, costs)

    def compute_logits(self, positions: Tensor, **arguments: Any) -> Tensor:
        """Run the model, and apply its output layer at `positions` of the flattened batch only."""
        selected_states = []

        def select_positions(_: nn.Module, layer_arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            selected_states.append(gather_rows(layer_arguments[0].flatten(0, 1), positions)[None])
            return (selected_states[0],)

        with self.model.get_output_embeddings().register_forward_pre_hook(select_positions):
            logits = self.model(**{"use_cache": False} | arguments).logits
        # A few models multiply by the layer's weight without calling the layer.
        return logits.squeeze(0) if selected_states else gather_rows(logits.flatten(0, 1), positions)

    def compute_probe_logits(self, encoded: PackedTensor) -> Tensor:
        """Return the logits at each token of `PROBE_ROWS`, as the targets of the rows of `encoded`."""
        logits, logit_indices = self._compute_target_logits(encoded, np.arange(len(PROBE_ROWS)), PROBE_ROWS)
        return logits[logit_indices]

    def build_cache_arguments(self, cache: Any) -> dict[str, Any]:
        assert self.cache_parameter_name is not None
        return {self.cache_parameter_name: cache, "use_cache": True}

    @abstractmethod
    def _get_prefixes(self, encoded: PackedTensor) -> RaggedArray:
        """Return for each row the tokens that the decoder reads before the target. No row is empty."""

    @abstractmethod
    def compute_forest_logits(self, encoded: PackedTensor, forest: TokenForest, nodes: Tensor) -> Tensor:
        """Run all nodes of `forest` as one packed row, and return the logits of `nodes`."""

    @abstractmethod
    def _build_forest(self, sequences: RaggedArray, row_indices: np.ndarray) -> TokenForest: ...

    @abstractmethod
    def _build_padded_arguments(self, encoded: PackedTensor, sequences: PaddedTensor) -> dict[str, Any]: ...

    def _compute_target_logits(
        self, encoded: PackedTensor, row_indices: np.ndarray, targets: RaggedArray
    ) -> tuple[Tensor, np.ndarray]:
        """Return logits, and for each token of `targets` the index of those that predict it."""
        kernels = encoded.kernels
        inputs = DecoderInputs.from_targets(self._get_prefixes(encoded).select_rows(row_indices), targets)
        sequences = inputs.sequences
        if self.can_pack(max(sequences.lengths.max(), encoded.layout.host_lengths.max())):
            forest = self._build_forest(sequences, row_indices)
            nodes, logit_indices = _find_distinct_values(inputs.find_predicting_nodes(forest))
            return self.compute_forest_logits(
                encoded, forest, copy_to_device(nodes, kernels.device)
            ), logit_indices
        groups = self.group_rows(encoded.layout.host_lengths[row_indices] + targets.lengths, kernels)
        parts = []
        for group in groups:
            padded = pad_rows(PackedTensor.from_ragged(sequences.select_rows(group), kernels))
            starts = np.arange(len(group)) * padded.mask.shape[1] + inputs.first_positions[group]
            positions = copy_to_device(compute_span_indices(starts, targets.lengths[group]), kernels.device)
            arguments = self._build_padded_arguments(encoded.select_rows(row_indices[group]), padded)
            parts.append(self.compute_logits(positions, **arguments))
        return merge_groups(parts, groups, targets.lengths), np.arange(len(targets.values))


def _find_distinct_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `values` in order of first occurrence, and the index of each among them."""
    distinct = np.unique_all(values)
    order = np.argsort(distinct.indices)
    return distinct.values[order], np.argsort(order)[distinct.inverse_indices]
