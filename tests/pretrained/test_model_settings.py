from pathlib import Path

import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.pretrained.model_settings import (
    resolve_model_settings,
    select_backbone_spec,
    validate_task_kinds,
)
from t2t_mtl.pretrained.model_source import ModelSource


def build_pair(model_type, **settings):
    source = ModelSource("checkpoint", {"model_type": model_type}, revision=None, directory=Path())
    return TrainConfig(tasks=["glue/rte"], model="checkpoint", **settings), source


@pytest.mark.parametrize(
    ("model_type", "settings", "expected_rate", "expected_backbone"),
    [
        ("t5", {}, 5e-4, "t5"),
        ("t5", {"lora_rank": 8}, 1e-3, "transformers"),
        ("bart", {}, 5e-5, "transformers"),
        ("bart", {"lr": 5e-4}, 5e-4, "transformers"),
        ("bert", {"family": "heads"}, 5e-5, "transformers"),
        ("llama", {"lora_rank": 8}, 1e-3, "transformers"),
    ],
)
def test_checkpoint_determines_the_learning_rate_and_backbone(
    model_type, settings, expected_rate, expected_backbone
):
    config, source = build_pair(model_type, **settings)
    assert resolve_model_settings(config, source).lr == expected_rate
    assert select_backbone_spec(config, source).name == expected_backbone


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("bert", {}, r"no decoder, which the text-to-text family needs\. Pass --family heads\."),
        ("llama", {"family": "decoders"}, "Pass --family text-to-text or --family heads"),
        ("llama", {"reset_decoder": True}, "Remove --reset-decoder"),
        ("llama", {"conflict_decoder": True}, "Remove --conflict-decoder"),
        ("bart", {"reset_decoder": True, "lora_rank": 2}, "frozen"),
        ("bart", {"backbone": "t5"}, "runs only the model types t5, mt5"),
        ("t5", {"backbone": "t5", "lora_rank": 2}, "would bypass LoRA"),
        ("t2t-mtl-numeric", {}, "reads no text"),
    ],
)
def test_resolve_model_settings_rejects_an_impossible_combination(model_type, settings, message):
    with pytest.raises(UserError, match=message):
        resolve_model_settings(*build_pair(model_type, **settings))


def test_generation_task_with_heads_needs_an_encoder_decoder():
    tasks = resolve_tasks(["glue/rte", "decanlp/iwslt"])
    validate_task_kinds(tasks, *build_pair("bart", family="heads"))
    with pytest.raises(UserError, match="decanlp/iwslt generates text"):
        validate_task_kinds(tasks, *build_pair("bert", family="heads"))
