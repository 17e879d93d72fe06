"""Tasks that a run inherits from a parent of another family."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainedModel, UserError
from t2t_mtl.commands.runtime import inherit_run_settings, prepare_tasks
from tests.support.architectures import save_checkpoint
from tests.support.training import train_with_settings

pytestmark = pytest.mark.slow

ROWS = [{"sentence": "a great cat"}, {"sentence": "not very good"}]


@pytest.fixture
def train_run(base_settings, tmp_path):
    settings = base_settings | {"steps": 2, "batch_size": 2, "eval_limit": 3, "conflict_every": 0}

    def train_run(name, task_name, family, **overrides):
        overrides |= {"tasks": [task_name], "family": family, "log_dir": tmp_path / name}
        return train_with_settings(settings | overrides, scoring="greedy" if family == "heads" else "rank")

    return train_run


def predict_probabilities(run):
    records = TrainedModel(run.path, "glue/sst2").predict(ROWS)
    return [record["probabilities"]["positive"] for record in records]


@pytest.mark.parametrize(
    ("model_type", "parent_family", "child_family"),
    [
        ("t5", "text-to-text", "heads"),
        ("t5", "heads", "text-to-text"),
        ("t5", "decoders", "heads"),
        ("gpt2", "text-to-text", "heads"),
    ],
)
def test_child_with_unchanged_encoder_predicts_like_its_parent(
    model_type, parent_family, child_family, train_run, tmp_path
):
    model = {} if model_type == "t5" else {"model": save_checkpoint(tmp_path / "base", model_type)}
    parent_run = train_run("parent", "glue/sst2", parent_family, lr=0.01, **model)
    child_run = train_run("child", "glue/rte", child_family, model=parent_run.path, lr=1e-9)
    assert predict_probabilities(child_run) == pytest.approx(predict_probabilities(parent_run), abs=1e-5)


def test_child_scores_with_its_own_encoder_and_needs_its_parent(train_run):
    parent_run = train_run("parent", "glue/sst2", "text-to-text")
    child_run = train_run("child", "glue/rte", "heads", model=parent_run.path, lr=0.01)
    config = EvaluateConfig(model=child_run.path, tasks=["glue/sst2"], eval_limit=3)
    directories = (parent_run.model_directory, child_run.model_directory)
    parent_weights, child_weights = (load_file(directory / "model.safetensors") for directory in directories)
    source = prepare_tasks(inherit_run_settings(config), ["test"]).source
    weights = load_file(source.directory / "model.safetensors")
    torch.testing.assert_close(weights, parent_weights | child_weights, rtol=0, atol=0)
    assert {row["task"] for row in t2t_mtl.evaluate(config).read_predictions()} == {"glue/sst2"}

    both_tasks = {"tasks": ["glue/sst2", "glue/rte"], "prompt_style": "default"}
    with pytest.raises(UserError, match="--tasks: glue/sst2; glue/rte"):
        t2t_mtl.evaluate(EvaluateConfig(model=child_run.path, **both_tasks))
    shutil.rmtree(parent_run.path)
    with pytest.raises(UserError, match="missing or has changed"):
        TrainedModel(child_run.path, "glue/sst2")
    train_run("parent", "glue/sst2", "text-to-text", seed=1)
    with pytest.raises(UserError, match="missing or has changed"):
        TrainedModel(child_run.path, "glue/sst2")
