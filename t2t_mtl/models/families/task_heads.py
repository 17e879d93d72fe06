"""The `heads` and `decoders` families: one encoder, and a head for each task."""

import copy
import re
import zlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.config.settings import PredictionSettings, TrainConfig
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.generation.base import TextDecoder
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import Backbone, BackbonePart, ParametersByLayer
from t2t_mtl.models.families.backbone_loading import (
    build_empty_backbone,
    get_tokenizer,
    load_training_backbone,
)
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.models.families.lora import ADAPTER_DIRECTORY_NAME, LoraTuning
from t2t_mtl.models.families.parent_weights import (
    BASE_KEY,
    describe_pretrained_base,
    get_head_path,
    load_encoder_weights,
    load_head_weights,
)
from t2t_mtl.models.heads.base import HEAD_STORED_NAMES, Head
from t2t_mtl.models.heads.builder import HeadConfig, build_head, build_linear_head, select_canonical_head
from t2t_mtl.models.heads.classifier_export import CLASSIFIER_TYPES, ClassifierType
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.predictors import Predictor
from t2t_mtl.models.weights import WEIGHTS_FILE, fork_seeded_rng, save_config, save_weights
from t2t_mtl.pretrained.model_settings import validate_task_kinds
from t2t_mtl.pretrained.model_source import HEADS_KEY, ModelSource, translate_load_errors
from t2t_mtl.pretrained.tokenizer import Tokenizer

# The route of all rows with a linear head. The route of any other row is its task index.
LINEAR_ROUTE = -1


class _InheritedHeads(dict[str, dict[str, Tensor]]):
    """The weights of a parent's heads that this run does not train. Copies of the model share them."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class TaskHeadsModel(MultiTaskModel):
    """Gives each task the head that is usual for its kind."""

    family_name: ClassVar[str] = "heads"
    stored_names = {"encoder": "_encoder", **HEAD_STORED_NAMES}

    def __init__(
        self,
        backbone: Backbone,
        head_configs: dict[str, HeadConfig],
        tokenizer: Tokenizer,
        source: ModelSource,
        seed: int = 0,
    ):
        """Take the encoder of `backbone`, and build a new head for each task name in `head_configs`."""
        super().__init__()
        self.encoder = backbone.encoder
        self.heads = nn.ModuleList()
        self.head_configs = head_configs
        self.tokenizer = tokenizer
        for task_name, head_config in head_configs.items():
            # Seeded by name, so that a task's head starts equal in a joint run and in its baseline.
            with fork_seeded_rng(zlib.crc32(f"{seed} {task_name}".encode())):
                self.heads.append(build_head(head_config, backbone, tokenizer))
        self._routes = np.array(
            [LINEAR_ROUTE if head.is_linear else task_index for task_index, head in enumerate(self.heads)]
        )
        self.hidden_size = backbone.hidden_size
        self.head_layout = replace(backbone.head_layout, dense_weights=None)
        self.lora: LoraTuning | None = None
        self._inherited_heads = _InheritedHeads()
        self._source = source
        self._has_tied_embeddings = backbone.has_tied_embeddings
        self._adapter_task_type = backbone.adapter_task_type
        self._exported_config = backbone.export_config(source)

    @staticmethod
    def select_head(task: TaskDefinition) -> HeadConfig:
        return select_canonical_head(task)

    @classmethod
    def create_for_training(
        cls, tasks: list[Task], config: TrainConfig, featurizer: Featurizer, source: ModelSource | None
    ) -> Self:
        assert source is not None
        head_configs = {task.name: cls.select_head(task.definition) for task in tasks}
        validate_task_kinds([task.definition for task in tasks], config, source)
        decoder_names = {
            name for name, head_config in head_configs.items() if head_config["head"] == "decoder"
        }
        if config.reset_decoder and not decoder_names:
            raise UserError("With heads, none of these tasks has a decoder to reset. Remove --reset-decoder.")
        parent_configs = source.config[HEADS_KEY]["tasks"] if source.has_heads else {}
        continued_names = {
            name for name, head_config in head_configs.items() if parent_configs.get(name) == head_config
        }
        if config.reset_decoder:
            continued_names -= decoder_names
        tokenizer = get_tokenizer(featurizer)
        backbone = load_training_backbone(
            source, tokenizer, config, needs_decoder=bool(decoder_names - continued_names)
        )
        model = cls(backbone, head_configs, tokenizer, source, config.seed)
        if config.standardize_targets:
            for task_index, task in enumerate(tasks):
                model.get_head(task_index).fit_target_scale(task.splits["train"].targets)
        if source.has_heads:
            model._load_weights(continued_names)
        if source.family == cls.family_name:
            for task_name in parent_configs:
                if task_name not in head_configs:
                    model._inherited_heads[task_name] = load_head_weights(source, task_name, tokenizer)
        if config.lora_rank:
            model.lora = LoraTuning.adapt_parts(model._list_backbone_parts(), config, source, tokenizer)
        return model

    @classmethod
    def from_pretrained(
        cls, source: ModelSource, tasks: list[Task], featurizer: Featurizer, settings: PredictionSettings
    ) -> Self:
        stored_configs: dict[str, HeadConfig] = source.config[HEADS_KEY]["tasks"]
        for task in tasks:
            if stored_configs.get(task.trained_as) != cls.select_head(task.definition):
                raise UserError(
                    f"{source.location} has no head for {task.name} as it is now defined. It has heads for "
                    f"{', '.join(stored_configs)}. Remove the task from --tasks."
                )
        head_configs = {task.trained_as: stored_configs[task.trained_as] for task in tasks}
        tokenizer = get_tokenizer(featurizer)
        model = cls(build_empty_backbone(source, tokenizer, settings), head_configs, tokenizer, source)
        model._load_weights(head_configs)
        return model

    def _load_weights(self, task_names: Iterable[str]) -> None:
        """Load the encoder and the heads of `task_names` from the heads or decoders model `_source`."""
        source = self._source
        with translate_load_errors(source.location):
            self.encoder.load_weights(load_encoder_weights(source, self.tokenizer))
            for task_name in task_names:
                head = self.get_head(self.get_task_index(task_name))
                head.load_weights(load_head_weights(source, task_name, self.tokenizer))

    def save_pretrained(self, output_directory: Path) -> None:
        inherited_configs = {
            name: self._source.config[HEADS_KEY]["tasks"][name] for name in self._inherited_heads
        }
        heads_entry = {
            "family": self.family_name,
            "tied": self._has_tied_embeddings,
            "tasks": self.head_configs | inherited_configs,
            BASE_KEY: describe_pretrained_base(self._source),
        }
        save_config(self._exported_config | {HEADS_KEY: heads_entry}, output_directory)
        encoder_weights = self.encoder.export_weights()
        save_weights(encoder_weights, output_directory / WEIGHTS_FILE)
        own_heads = (head.export_weights() for head in self._list_heads())
        for head_index, weights in enumerate(chain(own_heads, self._inherited_heads.values())):
            save_weights(weights, get_head_path(output_directory, head_index))
        self.tokenizer.save_pretrained(output_directory)
        for classifier_type in CLASSIFIER_TYPES:
            for task_name, subdirectory in self._list_classifier_directories(classifier_type).items():
                classifier_type.save_model(
                    self.get_head(self.get_task_index(task_name)),
                    self.head_configs[task_name],
                    self._exported_config,
                    encoder_weight_names=encoder_weights.keys(),
                    model_directory=output_directory,
                    output_directory=output_directory / subdirectory,
                )
                self.tokenizer.save_pretrained(output_directory / subdirectory)
        self._save_adapters(output_directory / ADAPTER_DIRECTORY_NAME)

    def describe_export(self) -> dict[str, Any]:
        return super().describe_export() | {
            "adapter": ADAPTER_DIRECTORY_NAME if self.lora else None,
            **{entry.name: self._list_classifier_directories(entry) for entry in CLASSIFIER_TYPES},
        }

    def _list_classifier_directories(self, classifier_type: ClassifierType) -> dict[str, str]:
        directories: dict[str, str] = {}
        for task_index, task_name in enumerate(self.head_configs):
            if classifier_type.export_head_weights(self.get_head(task_index), self._exported_config):
                directory = f"{classifier_type.directory_name}/{re.sub(r'[^\w-]', '-', task_name)}"
                directories[task_name] = (
                    f"{directory}-{task_index}" if directory in directories.values() else directory
                )
        return directories

    def _save_adapters(self, output_directory: Path) -> None:
        """Write the encoder's adapter, and for each decoder one that also has the encoder's."""
        if self.lora is None:
            return
        self.lora.save_adapter([self.encoder], output_directory, task_type=None)
        if self._source.has_heads:  # No checkpoint combines that encoder with a decoder.
            return
        for task_index, head in enumerate(self._list_heads()):
            for decoder in head.get_decoders():
                head_directory = get_head_path(output_directory, task_index).with_suffix("")
                self.lora.save_adapter([self.encoder, decoder], head_directory, self._adapter_task_type)

    def encode_inputs(self, inputs: PackedTensor) -> PackedTensor:
        return self.encoder(inputs)

    def pool_rows(self, hidden_states: PackedTensor) -> Tensor:
        return self.head_layout.pool_rows(hidden_states)

    def build_head(self, head_config: HeadConfig) -> Head:
        """Build a linear head with random weights for this encoder."""
        return build_linear_head(head_config, self.hidden_size, self.head_layout)

    def assign_routes(self, batch: Batch) -> np.ndarray:
        return self._routes[batch.task_indices]

    def compute_segment_losses(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        if segment.route != LINEAR_ROUTE:
            return self.get_head(segment.route)(encoded, segment)
        # Every linear head runs on every row, so that no shape depends on the mixture of tasks.
        losses = encoded.values.new_zeros(encoded.layout.row_count)
        for task_index in np.flatnonzero(self._routes == LINEAR_ROUTE).tolist():
            task_mask = segment.task_indices == task_index
            task_segment = copy.copy(segment)
            task_segment.target_values = torch.where(task_mask, segment.target_values, 0)
            losses = torch.where(task_mask, self.get_head(task_index)(encoded, task_segment), losses)
        return losses

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        term_counts = np.zeros(len(batch), np.int64)
        for task_index in np.unique(batch.task_indices).tolist():
            task_mask = batch.task_indices == task_index
            term_counts[task_mask] = self.get_head(task_index).count_loss_terms(batch)[task_mask]
        return term_counts

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        task_index = self.get_task_index(evaluation_set.task.trained_as)
        return self.get_head(task_index).build_predictor(evaluation_set)

    def get_conflict_parameters(self) -> ParametersByLayer:
        return self.encoder.get_conflict_parameters()

    def get_task_index(self, task_name: str) -> int:
        return list(self.head_configs).index(task_name)

    def get_head(self, task_index: int) -> Head:
        head = self.heads[task_index]
        assert isinstance(head, Head)
        return head

    def get_heads(self) -> list[nn.Module]:
        return list(self.heads)

    def get_task_parameters(self, task_index: int) -> list[nn.Parameter]:
        return [weight for weight in self.get_head(task_index).parameters() if weight.requires_grad]

    def get_linear_head_parameters(self) -> list[nn.Parameter]:
        return [parameter for head in self._list_heads() if head.is_linear for parameter in head.parameters()]

    def get_transformer_blocks(self) -> list[nn.Module]:
        return [block for part in self._list_backbone_parts() for block in part.get_transformer_blocks()]

    def get_decoders(self) -> list[TextDecoder]:
        return [decoder for head in self._list_heads() for decoder in head.get_decoders()]

    def _list_backbone_parts(self) -> list[BackbonePart]:
        return [self.encoder, *(decoder for head in self._list_heads() for decoder in head.get_decoders())]

    def _list_heads(self) -> list[Head]:
        return [self.get_head(task_index) for task_index in range(len(self.heads))]


class TaskDecodersModel(TaskHeadsModel):
    """Gives each task a copy of the backbone's decoder."""

    family_name = "decoders"

    @staticmethod
    def select_head(task: TaskDefinition) -> HeadConfig:
        return HeadConfig(head="decoder")
