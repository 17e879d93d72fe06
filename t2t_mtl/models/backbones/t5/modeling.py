"""T5's encoder and decoder."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.generation.base import DecodeState, LabelScores
from t2t_mtl.generation.candidate_scoring import DecoderInputs, score_in_chunks
from t2t_mtl.generation.label_scoring import compute_label_scores
from t2t_mtl.generation.label_trie import MAX_TRIE_TOKEN_COUNT, LabelTrie
from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.base import KernelBackend, SelfAttentionPlan
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor, copy_to_device
from t2t_mtl.models.backbones.base import BackbonePart, Decoder, Encoder, ParametersByLayer
from t2t_mtl.models.backbones.t5.config import T5Architecture
from t2t_mtl.models.backbones.t5.layers import Projection, Stack
from t2t_mtl.models.backbones.t5.weight_names import map_weight_names
from t2t_mtl.ragged import RaggedArray


class _T5Part(BackbonePart):
    def __init__(self, architecture: T5Architecture, embedding: nn.Embedding, *, is_decoder: bool):
        super().__init__()
        self.architecture = architecture
        self.embedding = embedding
        self.stack = Stack(architecture, is_decoder=is_decoder)
        self.weight_names = map_weight_names(architecture, is_decoder=is_decoder)

    def embed_tokens(self, token_ids: Tensor, kernels: KernelBackend) -> Tensor:
        return kernels.apply_embedding(token_ids, self.embedding.weight)

    def get_transformer_blocks(self) -> Sequence[nn.Module]:
        return list(self.stack.blocks)

    def get_conflict_parameters(self) -> ParametersByLayer:
        return self.stack.get_conflict_parameters()

    def export_weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for native_name, transformers_names in self.weight_names.items():
            parts = self.get_parameter(native_name).detach().chunk(len(transformers_names))
            weights.update(zip(transformers_names, parts, strict=True))
        return weights

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        state = {
            native_name: torch.cat([weights[name] for name in transformers_names]).float()
            for native_name, transformers_names in self.weight_names.items()
        }
        self.load_state_dict(state, assign=True)


class T5Encoder(_T5Part, Encoder):
    def __init__(self, architecture: T5Architecture, embedding: nn.Embedding):
        super().__init__(architecture, embedding, is_decoder=False)

    def forward(self, inputs: PackedTensor, embedded: Tensor | None = None) -> PackedTensor:
        """`embedded` is the embedding of `inputs`, if the caller has computed it."""
        kernels = inputs.kernels
        if embedded is None:
            embedded = self.embed_tokens(inputs.values, kernels)
        plan = kernels.build_self_attention_plan(inputs.layout, self.stack.position_bias(), is_causal=False)
        distinct_tokens = None if self.training else kernels.find_distinct_tokens(inputs.values)
        plans = [plan] * len(self.stack.blocks)
        return PackedTensor(self.stack(embedded, kernels, plans, None, distinct_tokens), inputs.layout)


class T5Decoder(_T5Part, Decoder):
    max_trie_token_count = MAX_TRIE_TOKEN_COUNT

    def __init__(self, architecture: T5Architecture, embedding: nn.Embedding):
        super().__init__(architecture, embedding, is_decoder=True)
        self.start_token_id = architecture.start_token_id
        self.eos_token_id = architecture.eos_token_id
        self.output = None
        if not architecture.has_tied_embeddings:
            self.output = Projection(architecture.hidden_size, architecture.vocabulary_size)

    def forward(self, encoded: PackedTensor, targets: PackedTensor, embedded: Tensor | None = None) -> Tensor:
        """`embedded` is the embedding of `targets` shifted right, if the caller has computed it."""
        kernels = encoded.kernels
        if embedded is None:
            embedded = self.embed_tokens(targets.shift_right(self.start_token_id), kernels)
        plan = kernels.build_self_attention_plan(targets.layout, self.stack.position_bias(), is_causal=True)
        hidden_states = self._run_stack(embedded, targets.layout, plan, encoded)
        losses = kernels.compute_cross_entropy(self.compute_logits(hidden_states, kernels), targets.values)
        return targets.layout.reduce_rows(losses, "sum")

    def compute_logits(self, hidden_states: Tensor, kernels: KernelBackend) -> Tensor:
        if self.architecture.scales_output:
            hidden_states = hidden_states * self.architecture.hidden_size**-0.5
        output_layer = self.embedding if self.output is None else self.output
        return kernels.apply_linear(hidden_states, output_layer.weight)

    def score_labels(self, encoded: PackedTensor, trie: LabelTrie) -> LabelScores:
        """Run all the nodes of `trie` in one pass, in which each node attends to its ancestors."""
        kernels = encoded.kernels
        row_count = encoded.layout.row_count
        input_ids = copy_to_device(
            np.tile(trie.build_input_ids(self.start_token_id), row_count), kernels.device
        )
        layout = PackedLayout.from_lengths(np.full(row_count, len(trie)), kernels)
        plan = kernels.build_trie_attention_plan(
            trie.paths, trie.depths, row_count, self.stack.position_bias()
        )
        hidden_states = self._run_stack(self.embed_tokens(input_ids, kernels), layout, plan, encoded)
        node_states = hidden_states.unflatten(0, (row_count, -1))
        return compute_label_scores(
            node_states, lambda states: self.compute_logits(states, kernels), trie, kernels
        )

    def score_candidates(
        self, encoded: PackedTensor, row_indices: np.ndarray, targets: RaggedArray
    ) -> LabelScores:
        return score_in_chunks(self._compute_candidate_logits, encoded, row_indices, targets, targets.lengths)

    def _compute_candidate_logits(
        self, encoded: PackedTensor, row_indices: np.ndarray, targets: RaggedArray
    ) -> tuple[Tensor, np.ndarray]:
        """Run the candidates of each row as prefix trees, whose nodes all attend to that row's states."""
        kernels = encoded.kernels
        start_tokens = RaggedArray.from_single_values(np.full(len(targets), self.start_token_id))
        inputs = DecoderInputs.from_targets(start_tokens, targets)
        # Attention within a tree is quadratic in its nodes, so a row with many candidates gets several.
        row_offsets = targets.starts - targets.starts[np.searchsorted(row_indices, row_indices)]
        tree_keys = row_indices * len(targets.values) + row_offsets // MAX_TRIE_TOKEN_COUNT
        trees = np.unique_all(tree_keys)
        forest = TokenForest(inputs.sequences, trees.inverse_indices)
        plan = kernels.build_forest_attention_plan(
            forest.build_path_table(),
            forest.depths,
            np.bincount(forest.group_indices),
            self.stack.position_bias(),
        )
        node_rows = row_indices[trees.indices][forest.group_indices]
        layout = PackedLayout.from_lengths(np.bincount(node_rows), kernels)
        embedded = self.embed_tokens(copy_to_device(forest.token_ids, kernels.device), kernels)
        logits = self.compute_logits(self._run_stack(embedded, layout, plan, encoded), kernels)
        return logits, inputs.find_predicting_nodes(forest)

    def create_decode_state(self, encoded: PackedTensor, *, beam_count: int, max_length: int) -> DecodeState:
        return T5DecodeState(self, encoded, beam_count, max_length)

    def _run_stack(
        self, embedded: Tensor, layout: PackedLayout, self_plan: SelfAttentionPlan, encoded: PackedTensor
    ) -> Tensor:
        cross_plan = encoded.kernels.build_cross_attention_plan(
            encoded,
            layout,
            head_count=self.architecture.head_count,
            head_dimension=self.architecture.head_dimension,
        )
        return self.stack(embedded, encoded.kernels, [self_plan] * len(self.stack.blocks), cross_plan)


class T5DecodeState:
    def __init__(self, decoder: T5Decoder, encoded: PackedTensor, beam_count: int, max_length: int):
        self._decoder = decoder
        self._kernels = encoded.kernels
        self._cache = self._kernels.create_key_value_cache(
            decoder.stack.position_bias(),
            block_count=len(decoder.stack.blocks),
            sequence_count=encoded.layout.row_count * beam_count,
            max_length=max_length,
        )
        self._cross_plan = self._kernels.build_decode_cross_attention_plan(
            encoded, head_count=decoder.architecture.head_count, beam_count=beam_count, max_length=max_length
        )

    def compute_next_logits(self, token_ids: Tensor) -> Tensor:
        self._cache.advance_position()
        embedded = self._decoder.embed_tokens(token_ids, self._kernels)
        hidden_states = self._decoder.stack(embedded, self._kernels, self._cache.plans, self._cross_plan)
        return self._decoder.compute_logits(hidden_states, self._kernels)

    def select_sequences(self, sequence_indices: np.ndarray) -> None:
        self._cache.select_sequences(sequence_indices)

    def retain_rows(self, row_indices: np.ndarray) -> None:
        self._cross_plan.retain_rows(row_indices)
