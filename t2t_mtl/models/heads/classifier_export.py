"""Exporting one task of a heads model as a sequence- or token-classification model of transformers."""

import json
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
)

from t2t_mtl.models.heads.base import Head
from t2t_mtl.models.heads.builder import HeadConfig, HeadType
from t2t_mtl.models.weights import WEIGHTS_FILE, save_config, save_weights
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging

_ENCODER_SHARD = "model-00001-of-00002.safetensors"
_HEAD_SHARD = "model-00002-of-00002.safetensors"
_PROBLEM_TYPES: Mapping[HeadType, str] = {
    "classifier": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regressor": "regression",
}
# The output layer of a token-classification model has one of these names.
_TOKEN_LAYER_NAMES = ("classifier", "score")

type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class ClassifierType:
    """One of transformers' kinds of model that add a head to an encoder."""

    name: str
    """Its key in `describe_export`, and with hyphens its subdirectory."""
    auto_class: Any
    class_names: Mapping[str, str]
    """By model type."""
    list_weight_namings: Callable[[Head], list[Weights]]
    """Returns the weights of a head under each set of names that such a model may give them."""

    @property
    def directory_name(self) -> str:
        return self.name.replace("_", "-")

    def export_head_weights(self, head: Head, model_config: Mapping[str, Any]) -> Weights | None:
        """Return the weights of `head` under the model's names, if the model has exactly its layers."""
        namings = self.list_weight_namings(head)
        if not namings or model_config["model_type"] not in self.class_names:
            return None
        with torch.device("meta"), suppress_transformers_logging():
            model = self.auto_class.from_config(AutoConfig.for_model(**model_config))
        names = set(model.state_dict())
        head_names = {name for name in names if not name.startswith(f"{model.base_model_prefix}.")}
        return next((weights for weights in namings if head_names <= set(weights) <= names), None)

    def save_model(
        self,
        head: Head,
        head_config: HeadConfig,
        model_config: Mapping[str, Any],
        *,
        encoder_weight_names: Collection[str],
        model_directory: Path,
        output_directory: Path,
    ) -> None:
        """Write a checkpoint whose first shard is a hard link to the encoder in `model_directory`."""
        weights = self.export_head_weights(head, model_config)
        assert weights is not None
        labels = head_config.get("classes", ["value"])
        classifier_config = {
            "architectures": [self.class_names[model_config["model_type"]]],
            "problem_type": _PROBLEM_TYPES.get(head_config["head"]),
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
        }
        inherited = {key: value for key, value in model_config.items() if not key.endswith("num_labels")}
        save_config(inherited | classifier_config, output_directory)
        save_weights(weights, output_directory / _HEAD_SHARD)
        try:
            (output_directory / _ENCODER_SHARD).hardlink_to(model_directory / WEIGHTS_FILE)
        except OSError:  # The file system has no hard links.
            shutil.copyfile(model_directory / WEIGHTS_FILE, output_directory / _ENCODER_SHARD)
        weight_map = dict.fromkeys(encoder_weight_names, _ENCODER_SHARD) | dict.fromkeys(weights, _HEAD_SHARD)
        index = {"metadata": {}, "weight_map": weight_map}
        (output_directory / f"{WEIGHTS_FILE}.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _list_sequence_namings(head: Head) -> list[Weights]:
    weights = head.export_classifier_weights()
    return [] if weights is None else [weights]


def _list_token_namings(head: Head) -> list[Weights]:
    weights = head.export_token_classifier_weights()
    if weights is None:
        return []
    return [{f"{layer}.{name}": weight for name, weight in weights.items()} for layer in _TOKEN_LAYER_NAMES]


CLASSIFIER_TYPES = (
    ClassifierType(
        "sequence_classification",
        AutoModelForSequenceClassification,
        MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        _list_sequence_namings,
    ),
    ClassifierType(
        "token_classification",
        AutoModelForTokenClassification,
        MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        _list_token_namings,
    ),
)
