"""Whole runs on other architectures and with LoRA, and their exports in plain transformers and peft."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import t2t_mtl
from t2t_mtl import EvaluateConfig, Run, UserError
from t2t_mtl.config.registry import BACKBONE_SPECS, import_object
from t2t_mtl.evaluation.results import TaskResult
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.training.train_step import TrainStep
from tests.support.architectures import ARCHITECTURES, save_checkpoint
from tests.support.models import save_tiny_model
from tests.support.run_files import load_weights, read_log_without_timings, read_losses
from tests.support.span_task import write_span_task
from tests.support.subprocesses import format_flags, start_processes, wait_for_exit_codes
from tests.support.training import record_calls, train_with_settings

pytestmark = pytest.mark.slow

CONFLICT_SETTINGS = {"conflict_every": 2, "conflict_large_batch": 8, "conflict_small_batch": 2}
TOKEN_IDS = torch.tensor([[5, 9, 7, 8, 3]])


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    @cache
    def get_model(model_type):
        directory = tmp_path_factory.mktemp(model_type)
        if model_type == "t5":
            return save_tiny_model(directory, "v1.1", extra_embedding_count=28)  # As many as T5 has.
        return save_checkpoint(directory, model_type)

    return get_model


@pytest.fixture
def settings(base_settings):
    return base_settings | {
        "tasks": ["glue/sst2", "glue/stsb"],
        "steps": 3,
        "batch_size": 3,
        "lr": 0.01,
        "eval_limit": 4,
        "eval_splits": ["test"],
        "conflict_every": 0,
    }


def list_predictions(run, task_name):
    return [row for row in run.read_predictions() if row["task"] == task_name and row["split"] == "test"]


def evaluate_run(model, task_name, settings, **overrides):
    common_settings = {
        name: settings[name] for name in ("precision", "eval_limit", "eval_splits", "data_dir")
    }
    run = t2t_mtl.evaluate(EvaluateConfig(model=model, tasks=[task_name], **common_settings | overrides))
    return list_predictions(run, task_name)


def assert_predictions_close(predictions, expected_predictions):
    assert expected_predictions
    for prediction, expected in zip(predictions, expected_predictions, strict=True):
        for key, value in expected.items():
            assert prediction[key] == pytest.approx(value, abs=1e-4), key


@torch.no_grad()
def compute_logits(model):
    return model(input_ids=TOKEN_IDS, labels=TOKEN_IDS).logits


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "deberta-v2", "llama"])
def test_exported_classifiers_predict_like_the_run(model_type, get_model, settings, monkeypatch):
    result_calls = record_calls(monkeypatch, TaskResult, "__init__")
    run = train_with_settings(settings, model=get_model(model_type), family="heads")
    directories = sorted((run.model_directory / "sequence-classification").iterdir())
    # Llama's output layer has no bias for the mean of a regression target.
    assert [path.name for path in directories] == ["glue-sst2", "glue-stsb"][
        : 1 if model_type == "llama" else 2
    ]
    results = {call[0].evaluation_set.task.name: call[0] for call in result_calls}
    for directory in directories:
        model, report = AutoModelForSequenceClassification.from_pretrained(
            directory, output_loading_info=True
        )
        assert not report["missing_keys"]
        result = results[directory.name.replace("-", "/")]
        tokenizer = AutoTokenizer.from_pretrained(directory)
        evaluation_set = result.evaluation_set
        columns = [
            evaluation_set.table.table[name].to_pylist() for name in evaluation_set.task.definition.inputs
        ]
        for row, prediction in enumerate(result.predictions):
            with torch.no_grad():
                [outputs] = model(
                    **tokenizer(*(column[row] for column in columns), return_tensors="pt")
                ).logits
            if prediction.log_probabilities is None:
                assert outputs.item() == pytest.approx(prediction.value, abs=1e-4)
            else:
                np.testing.assert_allclose(outputs.log_softmax(0), prediction.log_probabilities, atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bart", "t5"])
def test_lora_exports_equal_adapter_and_merged_models(model_type, get_model, settings):
    model_directory = get_model(model_type)
    auto_class = ARCHITECTURES["bart" if model_type == "t5" else model_type].auto_class
    # T5's tokenizer lacks this character, so its adapter must also hold an embedding.
    settings |= {"model": model_directory, "lora_rank": 2, "add_characters": "~", "scoring": "rank"}
    run = train_with_settings(settings | CONFLICT_SETTINGS, balancer="pcgrad", activation_checkpointing=True)
    adapter_directory = run.model_directory / "adapter"
    base_model = auto_class.from_pretrained(model_directory)
    base_logits = compute_logits(base_model)
    adapter_weights = load_file(adapter_directory / "adapter_model.safetensors")
    assert all(weight.any() for weight in adapter_weights.values())
    logits = compute_logits(PeftModel.from_pretrained(base_model, adapter_directory))
    assert not torch.allclose(logits, base_logits, atol=1e-2)
    torch.testing.assert_close(
        compute_logits(auto_class.from_pretrained(run.model_directory)), logits, rtol=0, atol=1e-4
    )
    for model in (run.path, adapter_directory):
        predictions = evaluate_run(model, "glue/sst2", settings, scoring="rank")
        assert_predictions_close(predictions, list_predictions(run, "glue/sst2"))


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"], "use_rslora": True}]
)
def test_adapter_of_peft_loads_as_a_model(options, get_model, tmp_path):
    base_model = ARCHITECTURES["llama"].auto_class.from_pretrained(get_model("llama"))
    peft_model = get_peft_model(base_model, LoraConfig(r=2, task_type="CAUSAL_LM", **options)).eval()
    with torch.no_grad():
        for weight in peft_model.parameters():
            weight += 0.2 * weight.requires_grad * torch.randn_like(weight)
    peft_model.save_pretrained(tmp_path)
    source = resolve_model_source(str(tmp_path))
    backbone = import_object(BACKBONE_SPECS["transformers"].class_paths[source.architecture]).from_pretrained(
        source
    )
    torch.testing.assert_close(
        compute_logits(backbone.decoder.model), compute_logits(peft_model), rtol=0, atol=1e-4
    )
    assert all(weight.requires_grad for weight in backbone.parameters())


def test_adapter_with_its_rank_is_trained_further(get_model, settings, tmp_path):
    settings |= {"model": get_model("llama"), "lora_rank": 2}
    first_adapter = train_with_settings(settings, lora_modules=["q_proj"]).model_directory / "adapter"
    settings |= {"model": first_adapter, "log_dir": tmp_path / "second", "lr": 1e-6}
    with pytest.raises(UserError, match="adapter of rank 2"):
        train_with_settings(settings, lora_rank=4)
    second_adapter = train_with_settings(settings).model_directory / "adapter"
    first_weights, second_weights = (
        load_file(path / "adapter_model.safetensors") for path in (first_adapter, second_adapter)
    )
    torch.testing.assert_close(second_weights, first_weights, rtol=0, atol=1e-5)
    assert resolve_model_source(str(second_adapter)).adapter_base.location == str(get_model("llama"))


def test_lora_rejects_a_module_name_that_matches_nothing(get_model, settings):
    with pytest.raises(UserError, match=r"names query, .* Choose from q_proj, k_proj"):
        train_with_settings(settings, model=get_model("llama"), lora_rank=2, lora_modules=["query"])


def test_lora_run_resumes_exactly(get_model, settings, monkeypatch, tmp_path):
    settings |= {"model": get_model("bart"), "family": "decoders", "lora_rank": 2, "checkpoint_every": 2}
    settings |= {"dropout": 0.1, "lora_dropout": 0.1, "balancer": "pcgrad"}
    expected_run = train_with_settings(settings, log_dir=tmp_path / "uninterrupted")

    def fail_third_call(call_number):
        if call_number == 3:
            raise InterruptedError

    calls = record_calls(monkeypatch, TrainStep, "run_step", fail_third_call)
    with pytest.raises(InterruptedError):
        train_with_settings(settings)
    run = train_with_settings(settings)
    assert len(calls) == 4
    assert read_log_without_timings(run.path) == read_log_without_timings(expected_run.path)
    torch.testing.assert_close(load_weights(run.path), load_weights(expected_run.path), rtol=0, atol=0)
    assert (run.model_directory / "adapter" / "head-1" / "adapter_model.safetensors").is_file()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("llama", {"lora_rank": 2, "activation_checkpointing": True}), ("bert", {"family": "heads"})],
)
def test_sharded_run_equals_one_process(model_type, overrides, get_model, settings, tmp_path):
    settings |= CONFLICT_SETTINGS | overrides | {"model": get_model(model_type), "checkpoint_every": 2}
    processes = start_processes(["train", *format_flags(**settings, shard=True)], process_count=2)
    expected_run = train_with_settings(settings, log_dir=tmp_path / "single")
    assert wait_for_exit_codes(processes) == [0, 0], processes[0].stderr_path.read_text()
    np.testing.assert_allclose(read_losses(settings["log_dir"]), read_losses(expected_run.path), rtol=1e-4)
    assert_predictions_close(Run(settings["log_dir"]).read_predictions(), expected_run.read_predictions())


@pytest.mark.parametrize(("model_type", "family"), [("t5", "decoders"), ("t5", "heads"), ("bert", "heads")])
def test_child_run_keeps_the_heads_of_its_parent(model_type, family, get_model, settings, tmp_path):
    settings |= {"family": family} | ({} if model_type == "t5" else {"model": get_model(model_type)})
    parent_run = train_with_settings(settings)
    # The span task adds tokens, and with decoders it needs a new one. The rate leaves the weights unchanged.
    tasks = [write_span_task(settings["data_dir"]), "glue/stsb"]
    child_settings = {"model": parent_run.path, "tasks": tasks, "lr": 1e-9, "add_characters": "~€£¥§"}
    child_run = train_with_settings(settings | child_settings, log_dir=tmp_path / "child")
    predictions = evaluate_run(child_run.path, "glue/sst2", settings)
    assert len(predictions) == settings["eval_limit"]
    if family == "heads":  # An untrained decoder may generate the added tokens.
        assert_predictions_close(predictions, list_predictions(parent_run, "glue/sst2"))
    # The heads are stored in the order of the child's tasks, and then of the inherited ones.
    parent_weights = load_weights(parent_run.path)
    child_weights = load_weights(child_run.path)
    token_count = len(AutoTokenizer.from_pretrained(parent_run.model_directory))
    for parent_file, child_file in {"model": "model", "head-0": "head-2", "head-1": "head-1"}.items():
        for name, expected in parent_weights[f"{parent_file}.safetensors"].items():
            weight = torch.atleast_1d(child_weights[f"{child_file}.safetensors"][name])
            torch.testing.assert_close(
                weight[:token_count], torch.atleast_1d(expected)[:token_count], rtol=0, atol=1e-6
            )


def test_text_to_text_run_starts_from_the_encoder_of_a_heads_run(get_model, settings, tmp_path):
    base_directory = shutil.copytree(get_model("t5"), tmp_path / "base")
    parent_run = train_with_settings(settings, model=base_directory, family="heads")
    settings |= {"model": parent_run.path, "family": "text-to-text", "lr": 1e-9}
    weights = load_file(
        train_with_settings(settings, log_dir=tmp_path / "child").model_directory / "model.safetensors"
    )
    expected = (
        load_file(base_directory / "model.safetensors") | load_weights(parent_run.path)["model.safetensors"]
    )
    for checkpoint in (weights, expected):  # The rows of the added tokens are new.
        checkpoint["lm_head.weight"] = checkpoint["lm_head.weight"][:-28]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
    shutil.rmtree(base_directory)
    with pytest.raises(UserError, match=f"Restore {base_directory}"):
        train_with_settings(settings, log_dir=tmp_path / "orphan")


def test_static_engine_falls_back_for_the_backbone_that_auto_selects(get_model, settings):
    run = train_with_settings(settings, model=get_model("gpt2"), engine="static", steps=1)
    assert run.read_evaluation().engine.fallback_reason == "the transformers backbone needs dynamic shapes"
