"""What training and evaluation require of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.config.registry import AUTO
from t2t_mtl.config.settings import PredictionSettings, TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task
from t2t_mtl.generation.base import TextDecoder
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import ParametersByLayer
from t2t_mtl.models.micro_batch import MicroBatch, Segment
from t2t_mtl.models.predictors import Prediction, Predictor
from t2t_mtl.pretrained.model_source import ModelSource


class MultiTaskModel(nn.Module, ABC):
    adam_betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    stored_names: ClassVar[Mapping[str, str]] = {}
    """Attributes on a parameter's path that have another name in stored files."""
    has_encoder: bool = True
    """`encode_inputs` applies all the parameters of `get_conflict_parameters`."""
    backbone_name: str = AUTO
    """The registry entry of the backbone that the settings selected for the checkpoint."""

    @classmethod
    @abstractmethod
    def create_for_training(
        cls, tasks: list[Task], config: TrainConfig, featurizer: Featurizer, source: ModelSource | None
    ) -> Self:
        """Build a model on the host for `tasks`, which all have a train split.

        `source` is the initial checkpoint, or None for a family without a backbone.
        """

    @classmethod
    @abstractmethod
    def from_pretrained(
        cls, source: ModelSource, tasks: list[Task], featurizer: Featurizer, settings: PredictionSettings
    ) -> Self:
        """Load on the host what `save_pretrained` wrote, or as much of it as `tasks` need."""

    @abstractmethod
    def save_pretrained(self, output_directory: Path) -> None: ...

    def describe_export(self) -> dict[str, Any]:
        """Return what plain transformers and peft can load from the directory of `save_pretrained`.

        `auto_class` loads the directory itself. The other values name its subdirectories.
        """
        return {
            "auto_class": None,
            "adapter": None,
            "sequence_classification": {},
            "token_classification": {},
        }

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        """Return `[row_count]` losses, each summed over the row's `count_loss_terms` terms."""
        encoded = micro_batch.split_by_segment(self.encode_inputs(micro_batch.inputs))
        return torch.cat(list(map(self.compute_segment_losses, encoded, micro_batch.segments)))

    @abstractmethod
    def encode_inputs(self, inputs: PackedTensor) -> PackedTensor:
        """Compute the representation that `compute_segment_losses` and the predictors read."""

    def compute_hidden_states(self, inputs: PackedTensor) -> PackedTensor:
        """Return a vector for each token, even if `encode_inputs` leaves that work to the decoder."""
        return self.encode_inputs(inputs)

    def pool_rows(self, hidden_states: PackedTensor) -> Tensor:
        """Return the `[row_count, hidden_size]` vectors that a classification head reads."""
        return hidden_states.row_means

    @abstractmethod
    def compute_segment_losses(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        """Return the losses of one segment's rows, given their `encode_inputs`."""

    def assign_routes(self, batch: Batch) -> np.ndarray:
        """Return an integer for each row. Rows with equal routes must run the same modules."""
        return np.zeros(len(batch), np.int64)

    @abstractmethod
    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        """Return the number of terms in each row's loss. A task's loss is the mean over its terms."""

    @abstractmethod
    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor: ...

    def predict_single_task_baselines(
        self, tasks: list[Task], evaluation_sets: Sequence[EvaluationSet]
    ) -> dict[EvaluationSet, list[Prediction]]:
        """Fit each task separately and predict its sets, in a family where that takes only a moment."""
        return {}

    @abstractmethod
    def get_conflict_parameters(self) -> ParametersByLayer:
        """Return the shared parameters on which gradient conflict is measured."""

    def get_decoder_conflict_parameters(self) -> ParametersByLayer:
        """Return the same for the decoder, if the tasks share one."""
        return {}

    def get_task_index(self, task_name: str) -> int:
        """Return the value that `Batch.task_indices` must have for this task's examples."""
        return 0

    def get_task_parameters(self, task_index: int) -> list[nn.Parameter]:
        """Return the parameters that only this task's loss depends on. All others are shared."""
        return []

    def get_linear_head_parameters(self) -> list[nn.Parameter]:
        """Return the randomly initialized parameters, whose learning rate is scaled by `head_lr_factor`."""
        return []

    def get_transformer_blocks(self) -> list[nn.Module]:
        """Return the units of activation checkpointing and of FSDP."""
        return []

    def get_heads(self) -> list[nn.Module]:
        """Return the module of each task, by task index, if tasks have their own."""
        return []

    def get_decoders(self) -> list[TextDecoder]:
        return []
