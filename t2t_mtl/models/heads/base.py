"""The interface of a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import Decoder
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.predictors import Predictor
from t2t_mtl.models.weights import to_stored_name

HEAD_STORED_NAMES = {"target_mean": "centre", "target_scale": "scale"}


class Head(nn.Module, ABC):
    is_linear: ClassVar[bool] = True
    """The head is randomly initialized, and cheap enough to run on the rows of other tasks too."""

    @abstractmethod
    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        """Return `[row_count]` losses, each summed over the row's `count_loss_terms` terms."""

    @abstractmethod
    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor: ...

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch), np.int64)

    def fit_target_scale(self, targets: np.ndarray) -> None:
        """Standardize by the training `targets`, if the head predicts a number."""

    def get_decoders(self) -> list[Decoder]:
        return []

    def export_weights(self) -> dict[str, Tensor]:
        return {to_stored_name(name, HEAD_STORED_NAMES): weight for name, weight in self.state_dict().items()}

    def export_classifier_weights(self) -> dict[str, Tensor] | None:
        """Return the weights of the equivalent head of a sequence-classification model, if one exists."""
        return None

    def export_token_classifier_weights(self) -> dict[str, Tensor] | None:
        """Return the weights of the head, if it is one linear layer that classifies each token."""
        return None

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy `weights`, which are named as by `export_weights`."""
        self.load_state_dict(
            {name: weights[to_stored_name(name, HEAD_STORED_NAMES)] for name in self.state_dict()}
        )


class Fp32Linear(nn.Linear):
    """Ignores autocast: in bf16, a regression output would have under three significant digits."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)
