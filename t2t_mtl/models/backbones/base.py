"""The interface between the families and a pretrained network.

Tensors cross it packed. An implementation that needs padding adds and removes it internally.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.generation.base import DecodeState, LabelScores, Scorer
from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.adapters import AdapterSpec
from t2t_mtl.models.backbones.head_layouts import MEAN_HEAD_LAYOUT
from t2t_mtl.pretrained.model_source import HEADS_KEY, SEEN_BENCHMARKS_KEY, ModelSource
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.ragged import RaggedArray

type ParametersByLayer = dict[str, list[nn.Parameter]]

# Older checkpoints keep these in config.json, and `generate` would apply them to the trained model.
_GENERATION_KEYS = (
    "do_sample",
    "early_stopping",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_length",
    "min_length",
    "no_repeat_ngram_size",
    "num_beams",
    "repetition_penalty",
)


class BackbonePart(nn.Module, ABC):
    """An encoder or a decoder, with its embedding. A deep copy is independent of the other part."""

    @abstractmethod
    def get_transformer_blocks(self) -> Sequence[nn.Module]:
        """Return the units of activation checkpointing and of FSDP."""

    @abstractmethod
    def get_conflict_parameters(self) -> ParametersByLayer:
        """Return the matrices on which gradient conflict is measured: no embeddings and no norms."""

    @abstractmethod
    def export_weights(self) -> dict[str, Tensor]:
        """Return the weights under the names that transformers gives them in the whole model."""

    @abstractmethod
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Replace the parameters by copies of `weights`, which are named as by `export_weights`."""

    # Only the parts of a backbone whose `BackboneSpec.supports_adapters` is true implement the following.

    def list_linear_layers(self) -> dict[str, str]:
        """Map the name in the whole model of each layer that can have an adapter to its name in this part."""
        raise NotImplementedError

    def list_module_names(self) -> list[str]:
        """Return the name in the whole model of each module that has a weight."""
        raise NotImplementedError

    def list_token_tables(self) -> list[str]:
        """Return the exported names of the weights that have an entry for each token."""
        raise NotImplementedError

    def add_adapters(self, spec: AdapterSpec) -> None:
        """Freeze this part and adapt its layers of `spec`. `export_weights` then merges the adapters."""
        raise NotImplementedError

    def export_frozen_weights(self, names: Collection[str]) -> dict[str, Tensor]:
        """Return those of the exported `names` that this part has, without the update of an adapter."""
        raise NotImplementedError

    def export_adapter_weights(self) -> dict[str, Tensor]:
        raise NotImplementedError


class Encoder(BackbonePart):
    @abstractmethod
    def forward(self, inputs: PackedTensor) -> PackedTensor:
        """Map token ids to fp32 hidden states, `[token_capacity, hidden_size]`, with the same layout."""


class Decoder(BackbonePart):
    """Implements `generation.base.TextDecoder`."""

    start_token_id: int
    eos_token_id: int
    max_trie_token_count: float = math.inf

    @abstractmethod
    def forward(self, encoded: PackedTensor, targets: PackedTensor) -> Tensor:
        """Return `[row_count]` losses: the cross-entropy of each row of `targets`, summed over its tokens."""

    @abstractmethod
    def score_labels(self, encoded: PackedTensor, trie: LabelTrie) -> LabelScores: ...

    @abstractmethod
    def score_candidates(
        self, encoded: PackedTensor, row_indices: np.ndarray, targets: RaggedArray
    ) -> LabelScores: ...

    def create_scorer(self) -> Scorer:
        return self

    @abstractmethod
    def create_decode_state(
        self, encoded: PackedTensor, *, beam_count: int, max_length: int
    ) -> DecodeState: ...


class Backbone(nn.Module, ABC):
    """A pretrained network: an encoder, which computes hidden states, and a decoder, which generates text."""

    auto_class_name = "AutoModelForSeq2SeqLM"
    """The class of transformers that loads the exported checkpoint."""
    adapter_task_type: str | None = "SEQ_2_SEQ_LM"
    """The `task_type` of peft for that class."""
    head_layout = MEAN_HEAD_LAYOUT
    encoder: Encoder
    decoder: Decoder
    """Absent from an encoder-only model, for which `pretrained.model_settings` refuses every use of it."""
    hidden_size: int
    has_tied_embeddings: bool
    """The decoder's output layer is its embedding."""

    @classmethod
    @abstractmethod
    def from_pretrained(
        cls, source: ModelSource, *, dropout: float = 0.0, decoder_seed: int | None = None
    ) -> Self:
        """Load a checkpoint in fp32.

        With `decoder_seed`, the decoder's blocks are reinitialized. Its embedding and output layer are kept.
        """

    @classmethod
    @abstractmethod
    def from_config(cls, source: ModelSource, *, has_tied_embeddings: bool, dropout: float = 0.0) -> Self:
        """Build the architecture. A part is usable only after its `load_weights`."""

    @property
    @abstractmethod
    def vocabulary_size(self) -> int:
        """The number of rows of the embedding, which may exceed the tokenizer's size."""

    @abstractmethod
    def initialize_tokens(self, token_ids: range) -> None:
        """Initialize the embeddings of tokens that were added, growing the tables if necessary."""

    def adopt_special_tokens(self, tokenizer: Tokenizer) -> None:
        """Take from `tokenizer` the token ids that the checkpoint's config does not determine."""

    def get_parts(self) -> list[BackbonePart]:
        """Return parts that together hold every block once. The first reads the inputs."""
        return [self.encoder, self.decoder]

    def prepare_decoder_inputs(self, inputs: PackedTensor) -> PackedTensor:
        """Map token ids to the argument `encoded` of the decoder's methods."""
        return self.encoder(inputs)

    def forward(self, inputs: PackedTensor, targets: PackedTensor) -> Tensor:
        """Return `[row_count]` losses: the cross-entropy of each row of `targets`, summed over its tokens."""
        return self.decoder(self.prepare_decoder_inputs(inputs), targets)

    def export_weights(self) -> dict[str, Tensor]:
        """Return the weights of a checkpoint that plain transformers loads."""
        return {name: weight for part in self.get_parts() for name, weight in part.export_weights().items()}

    def export_config(self, source: ModelSource) -> dict[str, object]:
        """Return the `config.json` of that checkpoint, for a backbone loaded from `source`."""
        stale_keys = ("torch_dtype", "_name_or_path", "auto_map", HEADS_KEY, *_GENERATION_KEYS)
        config = {key: value for key, value in source.config.items() if key not in stale_keys}
        if len(self.get_parts()) > 1:
            config["decoder_start_token_id"] = self.decoder.start_token_id
        if "text_config" in config:
            config["text_config"] = config["text_config"] | {"vocab_size": self.vocabulary_size}
        else:
            config["vocab_size"] = self.vocabulary_size
        return config | {"dtype": "float32", SEEN_BENCHMARKS_KEY: source.seen_benchmarks}


@torch.no_grad()
def build_extended_table(table: Tensor, token_ids: range, generator: torch.Generator) -> nn.Parameter:
    """Return `table` with the rows at `token_ids` sampled like the rows before them, grown if necessary."""
    standard_deviation, mean = torch.std_mean(table[: token_ids.start], dim=0)
    missing_row_count = max(0, token_ids.stop - len(table))
    extended = torch.cat([table, table.new_zeros(missing_row_count, len(mean))])
    # Updates are tiny beside T5's embeddings, so rows that started equal would stay almost equal.
    noise = torch.randn(len(token_ids), len(mean), generator=generator)
    extended[token_ids.start : token_ids.stop] = mean + standard_deviation * noise
    return nn.Parameter(extended)
