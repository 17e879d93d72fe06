"""Heads on one pooled hidden state of each row."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.head_layouts import DENSE_ACTIVATIONS, MEAN_HEAD_LAYOUT, HeadLayout
from t2t_mtl.models.heads.base import Fp32Linear, Head
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.predictors import FunctionPredictor, Prediction, Predictor, build_class_predictions


class PooledHead(Head):
    def __init__(self, hidden_size: int, output_size: int, layout: HeadLayout = MEAN_HEAD_LAYOUT):
        super().__init__()
        self.layout = replace(layout, dense_weights=None)
        self.linear = Fp32Linear(hidden_size, output_size, bias=layout.has_bias)
        self.dense = Fp32Linear(hidden_size, hidden_size) if layout.activation else None
        if self.dense is not None and layout.dense_weights is not None:
            self.dense.load_state_dict(layout.dense_weights)

    def compute_outputs(self, encoded: PackedTensor) -> Tensor:
        """Return `[row_count, output_size]` logits or standardized values."""
        states = self.layout.pool_rows(encoded)
        if self.dense is not None:
            states = DENSE_ACTIVATIONS[str(self.layout.activation)](self.dense(states))
        return self.linear(states)

    def export_classifier_weights(self) -> dict[str, Tensor] | None:
        if self.layout.output_name is None:
            return None
        weights = self.linear.state_dict(prefix=f"{self.layout.output_name}.")
        if self.dense is not None:
            weights |= self.dense.state_dict(prefix=f"{self.layout.dense_name}.")
        return weights


class ClassificationHead(PooledHead):
    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        logits = self.compute_outputs(encoded)
        return functional.cross_entropy(logits, segment.target_values.long(), reduction="none")

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        def predict_classes(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
            logits = self.compute_outputs(encoded).cpu()
            return build_class_predictions(logits.double().log_softmax(-1).numpy())

        return FunctionPredictor(predict_classes)


class MultiLabelHead(PooledHead):
    """Has a sigmoid for each label. A row's loss is the negative log-likelihood of its label set."""

    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        logits = self.compute_outputs(encoded)
        row_count, label_count = logits.shape
        label_ids = segment.target_ids
        # The last row takes the padding. The rows of other tasks, whose losses are discarded, have any ids.
        indicator_indices = label_ids.layout.row_indices * label_count + label_ids.values.clamp(
            0, label_count - 1
        )
        indicators = logits.new_zeros((row_count + 1) * label_count).index_fill_(0, indicator_indices, 1)
        targets = indicators.view(-1, label_count)[:row_count]
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        def predict_label_sets(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
            logits = self.compute_outputs(encoded).cpu().double()
            return [
                Prediction(tuple(np.flatnonzero(row_logits > 0).tolist()), log_probabilities=row)
                for row_logits, row in zip(logits.numpy(), functional.logsigmoid(logits).numpy(), strict=True)
            ]

        return FunctionPredictor(predict_label_sets)


class RegressionHead(PooledHead):
    """Learns `(target - target_mean) / target_scale`, and predicts in the target's units."""

    target_mean: Tensor
    target_scale: Tensor

    def __init__(self, hidden_size: int, layout: HeadLayout = MEAN_HEAD_LAYOUT):
        super().__init__(hidden_size, 1, layout)
        self.register_buffer("target_mean", torch.tensor(0.0, dtype=torch.float64))
        self.register_buffer("target_scale", torch.tensor(1.0, dtype=torch.float64))

    def fit_target_scale(self, targets: np.ndarray) -> None:
        self.target_mean.fill_(targets.mean())
        self.target_scale.fill_(targets.std() or 1.0)

    def export_classifier_weights(self) -> dict[str, Tensor] | None:
        """Fold the standardization into the output layer, which needs a bias unless the mean is 0."""
        weights = super().export_classifier_weights()
        if weights is None or (self.target_mean.item() and not self.layout.has_bias):
            return None
        weight_name = f"{self.layout.output_name}.weight"
        bias_name = f"{self.layout.output_name}.bias"
        weights[weight_name] = weights[weight_name] * self.target_scale.item()
        if self.layout.has_bias:
            weights[bias_name] = weights[bias_name] * self.target_scale.item() + self.target_mean.item()
        return weights

    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        standardized = (segment.target_values - self.target_mean) / self.target_scale
        return (self.compute_outputs(encoded)[:, 0] - standardized.float()).square()

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        def predict_numbers(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
            standardized = self.compute_outputs(encoded)[:, 0].double()
            values = standardized * self.target_scale + self.target_mean
            return [Prediction(value) for value in values.tolist()]

        return FunctionPredictor(predict_numbers)
