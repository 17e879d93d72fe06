"""A run as `--model`: continuing it, and opening its checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from t2t_mtl import EvaluateConfig, Run, TrainedModel, UserError, evaluate
from tests.support.run_files import load_weights
from tests.support.training import assert_predictions_close, train_and_stop, train_with_settings

# The weights stay equal, so a child must predict what its parent did.
NEGLIGIBLE_LR = 1e-30
ROWS = [{"text": "the cat sat"}, {"text": "a good film"}]


@pytest.fixture
def settings(model_directory):
    return {"model": model_directory, "precision": "fp32", "steps": 2, "batch_size": 2, "eval_limit": 2}


@pytest.mark.parametrize(
    "parent_overrides",
    [{"prompt_style": "canonical", "scoring": "rank"}, {"family": "heads"}, {"family": "decoders"}],
    ids=["text-to-text", "heads", "decoders"],
)
def test_descendant_predicts_and_scores_tasks_of_ancestor(parent_overrides, settings):
    parent = train_with_settings(settings, tasks=["demo/mood"], log_dir="parent", **parent_overrides)
    expected_predictions = parent.read_predictions()
    expected_records = TrainedModel(parent.path).predict(ROWS)
    settings |= {"lr": NEGLIGIBLE_LR, "steps": 1, "scoring": parent.config.scoring}
    train_with_settings(settings, tasks=["demo/topic"], model="parent", log_dir="child")
    run = train_with_settings(settings, tasks=["demo/y2"], model="child", log_dir="grandchild")
    shutil.rmtree("parent")
    shutil.rmtree("child")

    assert run.config.family == parent_overrides.get("family", "text-to-text")
    for actual, expected in zip(
        TrainedModel(run.path, "demo/mood").predict(ROWS), expected_records, strict=True
    ):
        assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    evaluation_run = evaluate(EvaluateConfig(model=run.path, tasks=["demo/mood"], eval_limit=2))
    assert_predictions_close(evaluation_run.read_predictions(), expected_predictions)


def test_tasks_learned_in_different_styles_are_not_scored_in_one(settings):
    train_with_settings(settings, tasks=["demo/mood"], prompt_style="canonical", log_dir="parent")
    train_with_settings(settings, tasks=["demo/topic"], model="parent", log_dir="child")
    with pytest.raises(UserError, match="different prompt or label styles"):
        evaluate(EvaluateConfig(model="child", tasks=["demo/mood", "demo/topic"]))


@pytest.mark.parametrize("overrides", [{"family": "heads"}, {"lora_rank": 2}], ids=["heads", "lora"])
def test_checkpoint_as_model_has_weights_of_its_step(overrides, settings):
    settings |= {"tasks": ["demo/mood"], "schedule": "constant", "warmup": 0, "lr": 0.01} | overrides
    expected_run = train_with_settings(settings, log_dir="finished")
    train_and_stop(settings, step_count=2, steps=5, log_dir="stopped")
    checkpoint_path = Run(Path("stopped")).checkpoint_path
    run = train_with_settings(settings, model=checkpoint_path, lr=NEGLIGIBLE_LR, log_dir="child")
    torch.testing.assert_close(load_weights(run.path), load_weights(expected_run.path))
    assert TrainedModel("stopped").predict(ROWS) == TrainedModel("finished").predict(ROWS)
    if "lora_rank" in overrides:
        assert all("lora_" in key for key in load_file(checkpoint_path).keys() - {"history"})


def test_checkpoint_as_model_is_refused_after_training_data_changed(settings):
    Path("task.yaml").write_text("{name: t, kind: generation, source: rows.csv, inputs: text, target: reply}")
    Path("rows.csv").write_text("text,reply\nthe cat,sat\na film,good\n")
    train_and_stop(settings, step_count=1, tasks=["task.yaml"], log_dir="stopped")
    Path("rows.csv").write_text("text,reply\nthe cat,sat\na film,café\n")
    with pytest.raises(UserError, match=r"data differed \(t\)\. Restore them"):
        TrainedModel("stopped")
