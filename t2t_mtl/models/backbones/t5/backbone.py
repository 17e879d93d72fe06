"""The native backbone for T5, T5 v1.1, Flan-T5, mT5 and ByT5."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from t2t_mtl.errors import UserError
from t2t_mtl.kernels.base import ACTIVATIONS
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import Backbone, build_extended_table
from t2t_mtl.models.backbones.loading import has_tied_embeddings, load_seq2seq_model
from t2t_mtl.models.backbones.t5.config import T5Architecture
from t2t_mtl.models.backbones.t5.modeling import T5Decoder, T5Encoder
from t2t_mtl.pretrained.model_source import ModelSource


class T5Backbone(Backbone):
    encoder: T5Encoder
    decoder: T5Decoder

    def __init__(self, architecture: T5Architecture):
        """Build the modules on the meta device. Each part needs its `load_weights` before use."""
        super().__init__()
        self.architecture = architecture
        self.hidden_size = architecture.hidden_size
        self.has_tied_embeddings = architecture.has_tied_embeddings
        with torch.device("meta"):
            table = torch.empty(architecture.vocabulary_size, architecture.hidden_size)
            embedding = nn.Embedding.from_pretrained(table, freeze=False)
            self.encoder = T5Encoder(architecture, embedding)
            self.decoder = T5Decoder(architecture, embedding)

    @classmethod
    def from_pretrained(
        cls, source: ModelSource, *, dropout: float = 0.0, decoder_seed: int | None = None
    ) -> Self:
        model = load_seq2seq_model(source, decoder_seed=decoder_seed)
        if model.config.dense_act_fn not in ACTIVATIONS:
            raise UserError(
                f"{source.location} uses the activation '{model.config.dense_act_fn}', but the native T5 "
                f"supports only {', '.join(ACTIVATIONS)}. Pass --backbone transformers."
            )
        return cls.from_transformers(model, dropout=dropout)

    @classmethod
    def from_transformers(cls, model: Any, *, dropout: float = 0.0) -> Self:
        """Copy a transformers T5 or mT5."""
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise UserError(
                "The native T5 reads weights directly, which would bypass PEFT adapters. Merge them, or pass "
                "--backbone transformers."
            )
        is_tied = has_tied_embeddings(model)
        backbone = cls(T5Architecture.from_config(model.config, has_tied_embeddings=is_tied, dropout=dropout))
        weights = model.state_dict()
        backbone.encoder.load_weights(weights)
        backbone.decoder.load_weights(weights)
        return backbone

    @classmethod
    def from_config(cls, source: ModelSource, *, has_tied_embeddings: bool, dropout: float = 0.0) -> Self:
        config = AutoConfig.from_pretrained(source.directory)
        return cls(
            T5Architecture.from_config(config, has_tied_embeddings=has_tied_embeddings, dropout=dropout)
        )

    @property
    def vocabulary_size(self) -> int:
        return len(self.encoder.embedding.weight)

    def initialize_tokens(self, token_ids: range) -> None:
        generator = torch.Generator().manual_seed(0)
        for layer in (self.encoder.embedding, self.decoder.output):
            if layer is not None:
                layer.weight = build_extended_table(layer.weight, token_ids, generator)

    def forward(self, inputs: PackedTensor, targets: PackedTensor) -> Tensor:
        # One lookup, because the dense gradient of each lookup has the size of the whole table.
        decoder_input_ids = targets.shift_right(self.decoder.start_token_id)
        embedded = self.encoder.embed_tokens(torch.cat([inputs.values, decoder_input_ids]), inputs.kernels)
        embedded_inputs, embedded_targets = embedded.split([len(inputs.values), len(decoder_input_ids)])
        return self.decoder(self.encoder(inputs, embedded_inputs), targets, embedded_targets)

    def export_weights(self) -> dict[str, Tensor]:
        weights = super().export_weights()
        if self.has_tied_embeddings and not self.architecture.scales_output:
            weights["lm_head.weight"] = weights["shared.weight"]
        return weights

    def export_config(self, source: ModelSource) -> dict[str, object]:
        return super().export_config(source) | {
            # transformers reads this as "scale the output", and some of its releases as "tie" as well.
            "tie_word_embeddings": self.has_tied_embeddings and self.architecture.scales_output,
            "scale_decoder_outputs": self.architecture.scales_output,
        }
