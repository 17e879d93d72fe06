"""The numeric model. Weighted by row counts, its task losses sum to the negative log posterior."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.config.settings import PredictionSettings, TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.features.numeric import NumericFeaturizer
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import ParametersByLayer
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.models.families.numeric.continuation import continue_network
from t2t_mtl.models.families.numeric.initialization import initialize_network
from t2t_mtl.models.families.numeric.network import NumericNetwork
from t2t_mtl.models.families.numeric.serialization import STORED_NAMES, load_network, save_network
from t2t_mtl.models.micro_batch import MicroBatch, Segment
from t2t_mtl.models.predictors import FunctionPredictor, Prediction, Predictor, build_class_predictions
from t2t_mtl.pretrained.model_source import ModelSource


class NumericModel(NumericNetwork, MultiTaskModel):
    """Its inputs are `[row_count, feature_count]` float64 features, and each task has its own route."""

    # Gradients shrink by orders of magnitude near the optimum, so Adam's second moment must decay quickly.
    adam_betas = (0.9, 0.95)
    stored_names = STORED_NAMES
    has_encoder = False

    @classmethod
    def create_for_training(
        cls, tasks: list[Task], config: TrainConfig, featurizer: Featurizer, source: ModelSource | None
    ) -> Self:
        assert isinstance(featurizer, NumericFeaturizer)
        if source is not None:
            return continue_network(load_network(cls, source), tasks, config, featurizer.schema)
        return initialize_network(cls, tasks, config, featurizer.schema)

    @classmethod
    def from_pretrained(
        cls, source: ModelSource, tasks: list[Task], featurizer: Featurizer, settings: PredictionSettings
    ) -> Self:
        return load_network(cls, source)

    def save_pretrained(self, output_directory: Path) -> None:
        save_network(self, output_directory)

    def encode_inputs(self, inputs: PackedTensor) -> PackedTensor:
        return inputs

    def assign_routes(self, batch: Batch) -> np.ndarray:
        return batch.task_indices

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        # The shared module runs once on the rows of all tasks, because it may use batch normalization.
        return self._compute_losses(micro_batch.inputs.values, micro_batch.segments)

    def compute_segment_losses(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        return self._compute_losses(encoded.values, [segment])

    def _compute_losses(self, features: Tensor, segments: Sequence[Segment]) -> Tensor:
        """Return the `[row_count]` losses of `features`, whose rows are partitioned by `segments`."""
        shared_outputs, reference_outputs = self.compute_shared_outputs(features)
        row_counts = [segment.input_layout.row_count for segment in segments]
        parts = zip(segments, features.split(row_counts), shared_outputs.split(row_counts), strict=True)
        losses = []
        for segment, segment_features, segment_shared_outputs in parts:
            # A head receives only the rows of its task, so no loss needs a mask for missing targets.
            head = self.get_head(segment.route)
            outputs = head(segment_features, segment_shared_outputs, reference_outputs)
            losses.append(head.compute_losses(outputs, segment.target_values, reference_outputs))
        return torch.cat(losses)

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch), np.int64)

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        head = self.get_head(self.get_task_index(evaluation_set.task.trained_as))
        schema = head.task_schema

        def predict_rows(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
            shared_outputs, reference_outputs = self.compute_shared_outputs(encoded.values)
            outputs = head(encoded.values, shared_outputs, reference_outputs)
            if schema.classes:
                log_probabilities = head.compute_class_logits(outputs).log_softmax(-1)
                return build_class_predictions(log_probabilities.cpu().numpy())
            values = outputs.squeeze(1) * schema.target_scale + schema.target_mean
            return [Prediction(value) for value in values.tolist()]

        return FunctionPredictor(predict_rows)

    def predict_single_task_baselines(
        self, tasks: list[Task], evaluation_sets: Sequence[EvaluationSet]
    ) -> dict[EvaluationSet, list[Prediction]]:
        # A model of one task is its own baseline.
        if len(self.heads) == 1:
            return {}
        from t2t_mtl.models.families.numeric.baseline import predict_baseline  # Imports scikit-learn.

        predictions: dict[EvaluationSet, list[Prediction]] = {}
        for task in get_training_tasks(tasks):
            task_sets = [
                evaluation_set
                for evaluation_set in evaluation_sets
                if evaluation_set.task.trained_as == task.name
            ]
            predictions |= predict_baseline(task, task_sets)
        return {
            evaluation_set: predictions[evaluation_set]
            for evaluation_set in evaluation_sets
            if evaluation_set in predictions
        }

    def get_conflict_parameters(self) -> ParametersByLayer:
        parameters_by_layer = {
            f"shared {name}".strip(): list(module.parameters(recurse=False))
            for name, module in self.shared_module.named_modules()
        }
        return {name: parameters for name, parameters in parameters_by_layer.items() if parameters}

    def get_task_index(self, task_name: str) -> int:
        return list(self.config.feature_schema.tasks).index(task_name)

    def get_task_parameters(self, task_index: int) -> list[nn.Parameter]:
        return list(self.get_head(task_index).parameters())
