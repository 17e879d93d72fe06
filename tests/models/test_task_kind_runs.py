"""Whole runs of multiple-choice, multi-label and tagging tasks, compared with plain transformers."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.special import softmax
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

import t2t_mtl
from t2t_mtl import EvaluateConfig, FewshotConfig, TaskonomyConfig
from t2t_mtl.evaluation.results import TaskResult
from t2t_mtl.generation.label_set_scoring import MIN_PREFIX_PROBABILITY
from tests.support.architectures import save_checkpoint
from tests.support.keyword_tasks import LABEL_NAMES, TASK_KEYS, write_keyword_tasks
from tests.support.models import save_tiny_model
from tests.support.training import record_calls, train_with_settings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task_paths(tmp_path_factory):
    return write_keyword_tasks(tmp_path_factory.mktemp("kinds"))


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    @cache
    def get_model(model_type):
        directory = tmp_path_factory.mktemp(model_type)
        return save_tiny_model(directory) if model_type == "t5" else save_checkpoint(directory, model_type)

    return get_model


@pytest.fixture
def settings(task_paths, tmp_path):
    return {
        "tasks": task_paths,
        "precision": "fp32",
        "log_dir": tmp_path / "run",
        "batch_size": 4,
        "steps": 2,
    }


@pytest.fixture
def get_results(monkeypatch):
    """Return a function that gives the latest `TaskResult` of each task's test split."""
    calls = record_calls(monkeypatch, TaskResult, "__init__")
    return lambda: {
        result.evaluation_set.task.name: result
        for result, *_ in calls
        if result.evaluation_set.split == "test"
    }


@torch.no_grad()
def compute_log_likelihood(model, input_ids, target_ids):
    if getattr(model.config, "is_encoder_decoder", False):
        logits = model(torch.tensor([input_ids]), labels=torch.tensor([target_ids])).logits[0]
    else:
        logits = model(torch.tensor([input_ids + target_ids])).logits[0, len(input_ids) - 1 : -1]
    return logits.log_softmax(1)[range(len(target_ids)), target_ids].sum().item()


@pytest.mark.parametrize(("model_type", "engine"), [("bert", "eager"), ("llama", "eager"), ("t5", "static")])
def test_heads_learn_each_kind_and_export_equal_models(model_type, engine, get_model, settings, get_results):
    settings |= {"model": get_model(model_type), "family": "heads", "engine": engine, "conflict_every": 0}
    run = train_with_settings(settings, steps=50, batch_size=8, lr=5e-3, eval_splits=["test"])
    results = get_results()
    for result in results.values():
        assert result.scores.primary_score > 60, result.evaluation_set.task.name

    model, report = AutoModelForTokenClassification.from_pretrained(
        run.model_directory / "token-classification/tags", output_loading_info=True
    )
    assert not report["missing_keys"]
    features = results["tags"].evaluation_set.features
    rows = zip(features.inputs.tolist(), features.token_groups.split_rows(), strict=True)
    for (input_ids, groups), prediction in zip(rows, results["tags"].predictions, strict=True):
        tag_ids = model(torch.tensor([input_ids])).logits[0].argmax(1).numpy()
        assert prediction.value == tuple(tag_ids[groups >= 0])
    if model_type == "t5":
        assert not (run.model_directory / "sequence-classification").exists()
        return
    model = AutoModelForSequenceClassification.from_pretrained(
        run.model_directory / "sequence-classification/labels"
    )
    assert model.config.problem_type == "multi_label_classification"
    inputs = results["labels"].evaluation_set.features.inputs.tolist()
    for input_ids, prediction in zip(inputs, results["labels"].predictions, strict=True):
        probabilities = model(torch.tensor([input_ids])).logits[0].sigmoid().detach()
        np.testing.assert_allclose(np.exp(prediction.log_probabilities), probabilities, atol=1e-4)


def test_heads_run_measures_conflict_and_continues_with_its_heads(get_model, settings, tmp_path):
    conflict_settings = {"conflict_every": 2, "conflict_large_batch": 8, "conflict_small_batch": 2}
    settings |= {"model": get_model("distilbert"), "family": "heads", "eval_every": 2}
    parent = train_with_settings(settings, **conflict_settings)
    child = train_with_settings(settings, model=parent.path, log_dir=tmp_path / "child", steps=1, lr=1e-9)
    for expected, actual in zip(parent.read_predictions(), child.read_predictions(), strict=True):
        assert actual["prediction"] == expected["prediction"]


@pytest.mark.parametrize(
    ("model_type", "auto_class", "shots"),
    [("t5", AutoModelForSeq2SeqLM, 0), ("gpt2", AutoModelForCausalLM, 2)],
)
def test_option_log_likelihoods_match_transformers(
    model_type, auto_class, shots, get_model, settings, get_results
):
    model_directory = get_model(model_type)
    t2t_mtl.evaluate(
        EvaluateConfig(tasks=settings["tasks"][:1], model=model_directory, shots=shots, precision="fp32")
    )
    result = get_results()["choice"]
    model = auto_class.from_pretrained(model_directory)
    for row, input_ids in enumerate(result.evaluation_set.features.inputs.tolist()):
        options = result.evaluation_set.options.select_rows(np.array([row])).tokens.tolist()
        expected = [compute_log_likelihood(model, input_ids, option) for option in options]
        np.testing.assert_allclose(result.predictions[row].log_probabilities, expected, atol=1e-4)
        assert result.predictions[row].value == np.argmax(expected)


def test_generated_label_probabilities_are_those_of_constrained_sampling(get_model, settings, get_results):
    model_directory = get_model("gpt2")
    t2t_mtl.evaluate(
        EvaluateConfig(tasks=settings["tasks"][1:2], model=model_directory, precision="fp32", eval_limit=2)
    )
    result = get_results()["labels"]
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)

    def compute_marginals(input_ids, written_text, first_index):
        """Sum over the outputs that continue `written_text` with the labels from `first_index` on."""
        steps = [(index, tokenizer.eos_token) for index in range(first_index, 3)]
        steps += [(index, ",") for index in range(first_index, 2)]
        texts = [f"{written_text} {LABEL_NAMES[index]}{ending}" for index, ending in steps]
        texts += [] if written_text else [f" none{tokenizer.eos_token}"]
        probabilities = softmax(
            [compute_log_likelihood(model, input_ids, tokenizer.encode(text)) for text in texts]
        )
        marginals = np.zeros(3)
        for (index, ending), text, probability in zip(steps, texts, probabilities, strict=False):
            marginals[index] += probability
            if ending == ",":
                marginals += probability * compute_marginals(input_ids, text, index + 1)
        return marginals

    inputs = result.evaluation_set.features.inputs.tolist()
    for input_ids, prediction in zip(inputs, result.predictions, strict=True):
        expected = compute_marginals(input_ids, "", 0)
        np.testing.assert_allclose(
            np.exp(prediction.log_probabilities), expected, atol=2 * MIN_PREFIX_PROBABILITY
        )


def test_decoders_give_each_word_a_tag_under_beam_search(get_model, settings, get_results):
    settings |= {"model": get_model("t5"), "family": "decoders", "conflict_every": 0}
    train_with_settings(settings, beams=2, eval_limit=3, eval_splits=["test"])
    result = get_results()["tags"]
    assert [len(row.value) for row in result.predictions] == list(map(len, result.evaluation_set.table.words))


def test_taskonomy_and_fewshot_accept_each_kind(get_model, settings, tmp_path):
    settings |= {"model": get_model("distilbert"), "eval_limit": 4}
    taxonomy = t2t_mtl.taskonomy(
        TaskonomyConfig(budget=1, readout_rows=8, readout_steps=2, max_order=1, **settings)
    )
    assert len(taxonomy.candidates) == len(TASK_KEYS) ** 2
    settings["log_dir"] = tmp_path / "fewshot"
    records = t2t_mtl.fewshot(FewshotConfig(shots=[2], repeats=1, methods=["joint"], **settings)).records
    assert np.isfinite([record["score"] for record in records]).all()
    assert len(records) == len(TASK_KEYS)
