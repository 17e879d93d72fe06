"""The backbone classes for the encoder-decoder, decoder-only and encoder-only models of transformers."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from t2t_mtl.errors import UserError
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import Backbone, BackbonePart, build_extended_table
from t2t_mtl.models.backbones.head_layouts import CAUSAL_HEAD_LAYOUT, select_encoder_head_layout
from t2t_mtl.models.backbones.loading import (
    has_tied_embeddings,
    load_model_config,
    load_pretrained_model,
    update_vocabulary_size,
)
from t2t_mtl.models.backbones.transformers.causal_decoder import CausalDecoder
from t2t_mtl.models.backbones.transformers.encoders import BidirectionalEncoder, CausalEncoder
from t2t_mtl.models.backbones.transformers.packing import create_probe_kernels, enable_packing, is_close
from t2t_mtl.models.backbones.transformers.seq2seq_decoder import Seq2SeqDecoder
from t2t_mtl.models.weights import fork_seeded_rng
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.ragged import RaggedArray


class _TransformersBackbone(Backbone):
    auto_class: ClassVar[Any]
    encoder: BidirectionalEncoder

    def __init__(self, model: Any):
        """Take over the modules of `model`, an instance of `auto_class` on the host."""
        super().__init__()
        self.hidden_size = model.config.get_text_config().hidden_size
        self.has_tied_embeddings = has_tied_embeddings(model)
        self._token_ids: dict[str, int] = {}
        exported_names: dict[Tensor, str] = {}
        for name, weight in model.state_dict(keep_vars=True).items():
            exported_names.setdefault(weight, name)
        self._build_parts(model.eval(), exported_names)
        self.train()

    @abstractmethod
    def _build_parts(self, model: Any, exported_names: dict[Tensor, str]) -> None: ...

    @property
    def _model(self) -> Any:
        """The transformers model with the input embedding and, if there is one, the output layer."""
        return self.decoder.model

    @classmethod
    def from_pretrained(
        cls, source: ModelSource, *, dropout: float = 0.0, decoder_seed: int | None = None
    ) -> Self:
        return cls(load_pretrained_model(cls.auto_class, source, dropout=dropout, decoder_seed=decoder_seed))

    @classmethod
    def from_config(cls, source: ModelSource, *, has_tied_embeddings: bool, dropout: float = 0.0) -> Self:
        # Not on the meta device, because `load_weights` would not fill buffers such as sinusoidal positions.
        with fork_seeded_rng(0):
            model = cls.auto_class.from_config(load_model_config(source, dropout), dtype=torch.float32)
        if (output_layer := model.get_output_embeddings()) is not None:
            table = model.get_input_embeddings().weight
            output_layer.weight = table if has_tied_embeddings else nn.Parameter(output_layer.weight.clone())
        return cls(model)

    @property
    def vocabulary_size(self) -> int:
        return len(self._model.get_input_embeddings().weight)

    def initialize_tokens(self, token_ids: range) -> None:
        previous_size = self.vocabulary_size
        generator = torch.Generator().manual_seed(0)
        # Not `resize_token_embeddings`, which ties an untied output layer if the config claims tied ones.
        layers = (
            self.encoder.model.get_input_embeddings(),
            self._model.get_input_embeddings(),
            self._model.get_output_embeddings(),
        )
        for table in dict.fromkeys(layer.weight for layer in layers if layer is not None):
            # In place, because several modules hold one table.
            table.data = build_extended_table(table, token_ids, generator).data
        update_vocabulary_size(self._model, previous_size)

    def adopt_special_tokens(self, tokenizer: Tokenizer) -> None:
        self.encoder.token_type_separator_id = tokenizer.token_type_separator_id
        if getattr(self._model.config.get_text_config(), "pad_token_id", None) is None:
            self._token_ids["pad_token_id"] = tokenizer.pad_token_id

    def export_config(self, source: ModelSource) -> dict[str, object]:
        return (
            super().export_config(source) | self._token_ids | {"architectures": [type(self._model).__name__]}
        )


class Seq2SeqBackbone(_TransformersBackbone):
    auto_class = AutoModelForSeq2SeqLM
    decoder: Seq2SeqDecoder

    def _build_parts(self, model: Any, exported_names: dict[Tensor, str]) -> None:
        encoder = model.get_encoder()
        [encoder_name] = [name for name, module in model.named_modules() if module is encoder]
        self.encoder = BidirectionalEncoder(encoder, exported_names)
        # Each task of the decoders family copies the decoder, so it must not contain the encoder.
        placeholder: Any = nn.Module()
        placeholder.get_input_embeddings = (
            model.get_decoder().get_input_embeddings
        )  # Marian asks its encoder.
        model.set_submodule(encoder_name, placeholder)
        self.decoder = Seq2SeqDecoder(model, exported_names)
        enable_packing(model, [self.encoder, self.decoder])


class DecoderOnlyBackbone(_TransformersBackbone):
    """The encoder and the decoder are views of one network: without and with its output layer."""

    auto_class = AutoModelForCausalLM
    auto_class_name = "AutoModelForCausalLM"
    adapter_task_type = "CAUSAL_LM"
    head_layout = CAUSAL_HEAD_LAYOUT
    decoder: CausalDecoder

    def _build_parts(self, model: Any, exported_names: dict[Tensor, str]) -> None:
        # OPT and others project the last hidden states to the size of their embedding.
        self.hidden_size = model.get_output_embeddings().weight.shape[1]
        self.decoder = CausalDecoder(model, exported_names)
        self.encoder = CausalEncoder(model.base_model, exported_names)
        self._validate_causality()
        enable_packing(model, [self.decoder])
        self.encoder.packing = self.decoder.packing
        self.decoder.verify_cache()

    @torch.no_grad()
    def _validate_causality(self) -> None:
        inputs = PackedTensor.from_ragged(RaggedArray.from_lists([[3, 4], [3, 5]]), create_probe_kernels())
        first_states, _, second_states, _ = self.encoder(inputs).values
        if not is_close(first_states, second_states):
            raise UserError(
                f"This '{self._model.config.model_type}' model attends to later tokens, so in training it "
                "would read its own targets. Use a causal language model."
            )

    def export_config(self, source: ModelSource) -> dict[str, object]:
        # An adapter of the output layer unties it.
        return super().export_config(source) | {"tie_word_embeddings": self.has_tied_embeddings}

    def get_parts(self) -> list[BackbonePart]:
        return [self.decoder]

    def prepare_decoder_inputs(self, inputs: PackedTensor) -> PackedTensor:
        return inputs

    def adopt_special_tokens(self, tokenizer: Tokenizer) -> None:
        super().adopt_special_tokens(tokenizer)
        # A chat template may end a turn with a token other than the config's.
        if tokenizer.eos_token_id is not None:
            self.decoder.eos_token_id = self._token_ids["eos_token_id"] = tokenizer.eos_token_id


class EncoderOnlyBackbone(_TransformersBackbone):
    auto_class = AutoModel
    auto_class_name = "AutoModel"
    adapter_task_type = None

    def _build_parts(self, model: Any, exported_names: dict[Tensor, str]) -> None:
        self.head_layout = select_encoder_head_layout(model.config.model_type)
        # The pooler belongs to a classification head, so each head starts from a copy of it.
        if (pooler := getattr(model, "pooler", None)) is not None:
            if self.head_layout.starts_from_pooler:
                dense_weights = getattr(pooler, "dense", pooler).state_dict()
                self.head_layout = replace(self.head_layout, dense_weights=dense_weights)
            model.pooler = None
        self.encoder = BidirectionalEncoder(model, exported_names)
        enable_packing(model, [self.encoder])

    @property
    def _model(self) -> Any:
        return self.encoder.model

    def get_parts(self) -> list[BackbonePart]:
        return [self.encoder]
