"""The `text-to-text` family: one network for all tasks, which differ by their prompts."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from t2t_mtl.config.settings import PredictionSettings, TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task
from t2t_mtl.generation.base import TextDecoder
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import Backbone, ParametersByLayer
from t2t_mtl.models.families.backbone_loading import get_tokenizer, load_backbone, load_training_backbone
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.models.families.lora import ADAPTER_DIRECTORY_NAME, LoraTuning
from t2t_mtl.models.families.parent_weights import load_encoder_weights
from t2t_mtl.models.micro_batch import MicroBatch, Segment
from t2t_mtl.models.predictors import Predictor
from t2t_mtl.models.text_predictors import build_text_predictor
from t2t_mtl.models.weights import WEIGHTS_FILE, save_config, save_weights
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.pretrained.tokenizer import Tokenizer


class TextToTextModel(MultiTaskModel):
    stored_names = {"backbone": "network"}

    def __init__(self, backbone: Backbone, tokenizer: Tokenizer, source: ModelSource):
        super().__init__()
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.source = source
        self.lora: LoraTuning | None = None
        self.has_encoder = backbone.encoder in backbone.get_parts()

    @classmethod
    def create_for_training(
        cls, tasks: list[Task], config: TrainConfig, featurizer: Featurizer, source: ModelSource | None
    ) -> Self:
        assert source is not None
        tokenizer = get_tokenizer(featurizer)
        backbone = load_training_backbone(source, tokenizer, config)
        if source.has_heads:
            backbone.encoder.load_weights(load_encoder_weights(source, tokenizer))
        model = cls(backbone, tokenizer, source)
        if config.lora_rank:
            model.lora = LoraTuning.adapt_parts(backbone.get_parts(), config, source, tokenizer)
        return model

    @classmethod
    def from_pretrained(
        cls, source: ModelSource, tasks: list[Task], featurizer: Featurizer, settings: PredictionSettings
    ) -> Self:
        tokenizer = get_tokenizer(featurizer)
        return cls(load_backbone(source, tokenizer, settings), tokenizer, source)

    def save_pretrained(self, output_directory: Path) -> None:
        save_config(self.backbone.export_config(self.source), output_directory)
        save_weights(self.backbone.export_weights(), output_directory / WEIGHTS_FILE)
        self.tokenizer.save_pretrained(output_directory)
        if self._exports_adapter:
            assert self.lora is not None
            adapter_directory = output_directory / ADAPTER_DIRECTORY_NAME
            self.lora.save_adapter(
                self.backbone.get_parts(), adapter_directory, self.backbone.adapter_task_type
            )

    def describe_export(self) -> dict[str, Any]:
        return super().describe_export() | {
            "auto_class": self.backbone.auto_class_name,
            "adapter": ADAPTER_DIRECTORY_NAME if self._exports_adapter else None,
        }

    @property
    def _exports_adapter(self) -> bool:
        """No checkpoint combines the encoder of a heads run with a decoder, so that adapter has no base."""
        return self.lora is not None and not self.source.has_heads

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        [segment] = micro_batch.segments
        return self.backbone(micro_batch.inputs, segment.targets)

    def encode_inputs(self, inputs: PackedTensor) -> PackedTensor:
        return self.backbone.prepare_decoder_inputs(inputs)

    def compute_hidden_states(self, inputs: PackedTensor) -> PackedTensor:
        return self.backbone.encoder(inputs)

    def pool_rows(self, hidden_states: PackedTensor) -> Tensor:
        return self.backbone.head_layout.pool_rows(hidden_states)

    def compute_segment_losses(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        return self.backbone.decoder(encoded, segment.targets)

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        return batch.targets.lengths

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        return build_text_predictor(self.backbone.decoder, self.tokenizer, evaluation_set)

    def get_conflict_parameters(self) -> ParametersByLayer:
        return self.backbone.get_parts()[0].get_conflict_parameters()

    def get_decoder_conflict_parameters(self) -> ParametersByLayer:
        return self.backbone.decoder.get_conflict_parameters()

    def get_transformer_blocks(self) -> list[nn.Module]:
        return [block for part in self.backbone.get_parts() for block in part.get_transformer_blocks()]

    def get_decoders(self) -> list[TextDecoder]:
        return [self.backbone.decoder]
