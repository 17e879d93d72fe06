"""For each type of target, the conversion of a model's predictions to metric inputs and to records."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from t2t_mtl.config.task_kinds import TargetType
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.prompting.verbalizers import NumberVerbalizer
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.entities import TagScheme, parse_tag_scheme
from t2t_mtl.metrics.predictions import (
    TaskPredictions,
    build_choice_predictions,
    build_task_predictions,
    normalize_log_likelihoods,
)
from t2t_mtl.models.predictors import Prediction
from t2t_mtl.runs.schema import JsonObject


class PredictionConverter(ABC):
    """Converts the predictions for the rows of one evaluation set."""

    def __init__(self, evaluation_set: EvaluationSet):
        self._evaluation_set = evaluation_set
        self._table = evaluation_set.table
        self._task = evaluation_set.task.definition

    @cached_property
    def targets(self) -> list[Any]:
        """The reference of each row, in the form of `Prediction.value`."""
        return self._table.targets.tolist()

    @abstractmethod
    def build_metric_inputs(self, predictions: Sequence[Prediction]) -> TaskPredictions:
        """Pair the predictions for all rows with their references."""

    @abstractmethod
    def format_value(self, value: Any) -> Any:
        """Return the stored form of a predicted value or of a target."""

    def build_record(self, prediction: Prediction, row_index: int) -> JsonObject:
        """Return the keys that `predictions.jsonl` and the output of `predict` have in common."""
        record: JsonObject = {"prediction": self.format_value(prediction.value)}
        if prediction.output is not None:
            record["output"] = prediction.output
        if prediction.log_probabilities is not None:
            record |= self._describe_probabilities(self.get_log_probabilities(prediction), row_index)
        if prediction.log_likelihoods is not None:
            record["log_likelihoods"] = self._validate_finite(prediction.log_likelihoods).tolist()
        return record

    def _describe_probabilities(self, log_probabilities: np.ndarray, row_index: int) -> JsonObject:
        probabilities = np.exp(log_probabilities).tolist()
        return {"probabilities": dict(zip(self._task.label_names, probabilities, strict=True))}

    def describe_example(self, prediction: Prediction, row_index: int) -> JsonObject:
        """Return the keys that make a record readable without its row, for `predict` and error examples."""
        return {}

    def compute_loss(self, prediction: Prediction, row_index: int) -> float | None:
        """Return the negative log-probability of the row's reference, if the model gave probabilities."""
        return None

    def build_correct_prediction(self, row_index: int) -> Prediction:
        """Return the row's reference as a prediction, with uniform probabilities."""
        count = self._count_probabilities(row_index)
        log_probabilities = np.full(count, -np.log(count)) if count else None
        return Prediction(self.targets[row_index], log_probabilities=log_probabilities)

    def _count_probabilities(self, row_index: int) -> int:
        return len(self._task.label_names)

    def get_log_probabilities(self, prediction: Prediction) -> np.ndarray:
        assert prediction.log_probabilities is not None
        return self._validate_finite(prediction.log_probabilities)

    def _stack_log_probabilities(self, predictions: Sequence[Prediction]) -> np.ndarray | None:
        if predictions[0].log_probabilities is None:
            return None
        return self._validate_finite(np.array([prediction.log_probabilities for prediction in predictions]))

    def _validate_finite(self, log_probabilities: np.ndarray) -> np.ndarray:
        if not np.isfinite(log_probabilities).all():
            raise UserError(
                f"The model's probabilities for {self._task.name} are not finite. Train it with a lower --lr."
            )
        return log_probabilities


class _ScalarConverter(PredictionConverter):
    """For a class id, a number or a text."""

    def build_metric_inputs(self, predictions: Sequence[Prediction]) -> TaskPredictions:
        # The split's definition names its own `references` column.
        task = self._table.task
        verbalizer = self._evaluation_set.task_format.verbalizer
        return build_task_predictions(
            task,
            [prediction.value for prediction in predictions],
            self._table.references if task.has_text_target else self._table.targets,
            log_probabilities=self._stack_log_probabilities(predictions),
            fallback_value=verbalizer.midpoint if isinstance(verbalizer, NumberVerbalizer) else 0.0,
            details=self._table.table[task.details].to_pylist() if task.details else [],
        )

    def format_value(self, value: float | str) -> str | float | None:
        """Convert a class id to its name, and NaN to `None`."""
        if isinstance(value, str):
            return value
        if math.isnan(value):
            return None
        return self._task.classes[int(value)] if self._task.classes else float(value)

    def compute_loss(self, prediction: Prediction, row_index: int) -> float | None:
        if prediction.log_probabilities is None:
            return None
        return -float(self.get_log_probabilities(prediction)[self.targets[row_index]])


class _ChoiceConverter(PredictionConverter):
    """Records have option indices, because two options of a row may have the same text."""

    @cached_property
    def _choices(self) -> list[list[str]]:
        return self._table.choices

    @cached_property
    def _scored_texts(self) -> list[list[str]]:
        return self._evaluation_set.task_format.prompt.render_options(self._table)

    def _select_normalized(self, log_likelihoods: np.ndarray, row_index: int) -> int:
        """Return the option with the highest log-likelihood per character, as `acc_norm` does."""
        # A head's score is not a sum over tokens, so it has no length to remove.
        if self._evaluation_set.settings.family_spec.has_linear_heads:
            return int(log_likelihoods.argmax())
        character_counts = np.array([max(1, len(text)) for text in self._scored_texts[row_index]])
        return int((log_likelihoods / character_counts).argmax())

    def build_metric_inputs(self, predictions: Sequence[Prediction]) -> TaskPredictions:
        option_scores = list(map(self.get_log_probabilities, predictions))
        return build_choice_predictions(
            [self.format_value(prediction.value) for prediction in predictions],
            [self._select_normalized(scores, row_index) for row_index, scores in enumerate(option_scores)],
            self._table.targets,
            option_scores,
        )

    def format_value(self, value: Any) -> int:
        return int(value)

    def _describe_probabilities(self, log_probabilities: np.ndarray, row_index: int) -> JsonObject:
        log_likelihoods = log_probabilities.astype(float)
        return {
            "prediction_norm": self._select_normalized(log_likelihoods, row_index),
            "probabilities": np.exp(normalize_log_likelihoods(log_likelihoods)).tolist(),
            "log_likelihoods": log_likelihoods.tolist(),
        }

    def build_record(self, prediction: Prediction, row_index: int) -> JsonObject:
        record = super().build_record(prediction, row_index)
        option_index = record["prediction"]
        return {"prediction": option_index, "choice": self._choices[row_index][option_index]} | record

    def describe_example(self, prediction: Prediction, row_index: int) -> JsonObject:
        return {"choices": self._choices[row_index]}

    def compute_loss(self, prediction: Prediction, row_index: int) -> float:
        log_likelihoods = self.get_log_probabilities(prediction).astype(float)
        return -float(normalize_log_likelihoods(log_likelihoods)[self.targets[row_index]])

    def _count_probabilities(self, row_index: int) -> int:
        return len(self._choices[row_index])


class _LabelListConverter(PredictionConverter):
    @cached_property
    def targets(self) -> list[Any]:
        return self._table.target_ids.tolist()

    def build_metric_inputs(self, predictions: Sequence[Prediction]) -> TaskPredictions:
        return build_task_predictions(
            self._task,
            [prediction.value for prediction in predictions],
            self.targets,
            log_probabilities=self._stack_log_probabilities(predictions),
            invalid_count=self._count_invalid(predictions),
        )

    def _count_invalid(self, predictions: Sequence[Prediction]) -> int:
        serializer = self._evaluation_set.task_format.serializer
        assert serializer is not None
        return sum(
            not serializer.is_valid_output(prediction.output, self._table, row_index)
            for row_index, prediction in enumerate(predictions)
            if prediction.output is not None
        )

    def format_value(self, value: Any) -> list[str]:
        label_names = self._task.label_names
        return [label_names[label_id] for label_id in value]


class _TagConverter(_LabelListConverter):
    @cached_property
    def _scheme(self) -> TagScheme:
        return parse_tag_scheme(self._task.label_names)

    @cached_property
    def _words(self) -> list[list[str]]:
        return self._table.words

    def describe_example(self, prediction: Prediction, row_index: int) -> JsonObject:
        words = self._words[row_index]
        if not self._scheme.has_entities:
            return {"words": words}
        assert isinstance(prediction.value, tuple)
        entities = [
            {**entity._asdict(), "text": " ".join(words[entity.start : entity.end])}
            for entity in self._scheme.extract_entities(prediction.value)
        ]
        return {"words": words, "entities": entities}


_CONVERTER_CLASSES: Mapping[TargetType, type[PredictionConverter]] = {
    "class": _ScalarConverter,
    "number": _ScalarConverter,
    "text": _ScalarConverter,
    "choice": _ChoiceConverter,
    "label_set": _LabelListConverter,
    "tags": _TagConverter,
}


def build_converter(evaluation_set: EvaluationSet) -> PredictionConverter:
    return _CONVERTER_CLASSES[evaluation_set.task.definition.kind_spec.target_type](evaluation_set)
