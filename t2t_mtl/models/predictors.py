"""The interface between a model and the evaluator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from t2t_mtl.kernels.packed import PackedTensor


@dataclass(frozen=True)
class Prediction:
    value: float | str | tuple[int, ...]
    """A class id, an option index, a number, a text, or label or tag ids. NaN if the output is invalid."""
    output: str | None = None
    """The generated text that `value` was parsed from."""
    reached_max_length: bool = False
    log_probabilities: np.ndarray | None = None
    """Of each class, normalized over the classes; of each label of a set, separately; or of each option,
    normalized only by a linear head."""
    log_likelihoods: np.ndarray | None = None
    """Under rank scoring, the unnormalized log-likelihood of the text of each class or option."""


def build_class_predictions(log_probabilities: np.ndarray) -> list[Prediction]:
    """Predict the most likely class of each row of `[row_count, class_count]` log-probabilities."""
    class_ids = log_probabilities.argmax(1).tolist()
    return [
        Prediction(class_id, log_probabilities=row)
        for class_id, row in zip(class_ids, log_probabilities, strict=True)
    ]


class Predictor(ABC):
    """Predicts rows of one evaluation set from their encoded inputs."""

    extra_token_count = 0
    """The memory that a row needs beside its input, in cached decoder positions."""

    @abstractmethod
    def predict_rows(self, encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        """Predict the rows at `row_indices` of the evaluation set, which `encoded` holds in that order."""

    @property
    def batch_key(self) -> Hashable:
        """Predictors with equal keys can be merged, so that their rows share batches."""
        return self

    def merge_predictors(self, others: Sequence[Self]) -> "Predictor":
        """Return a predictor of the rows of this one and then of `others`, which have its `batch_key`."""
        return self


class FunctionPredictor(Predictor):
    def __init__(
        self, predict: Callable[[PackedTensor, np.ndarray], list[Prediction]], extra_token_count: int = 0
    ):
        self._predict = predict
        self.extra_token_count = extra_token_count

    def predict_rows(self, encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        return self._predict(encoded, row_indices)
