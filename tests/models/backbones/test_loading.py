"""Loading real and damaged checkpoints, and using trained models in plain transformers."""

import json
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, ByT5Tokenizer

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig, UserError
from t2t_mtl.config.registry import BACKBONE_SPECS
from t2t_mtl.pretrained.model_source import ModelSource, resolve_model_source
from t2t_mtl.pretrained.tokenizer_loading import load_tokenizer
from tests.support.models import save_tiny_model
from tests.support.run_files import read_predictions

FLAN_NAME = "google/flan-t5-small"


def assert_transformers_reproduces_outputs(run, data_directory):
    model = AutoModelForSeq2SeqLM.from_pretrained(run.model_directory)
    tokenizer = AutoTokenizer.from_pretrained(run.model_directory)
    rows = [row for row in read_predictions(run.path) if row["split"] == "test"]
    config = t2t_mtl.TasksConfig(
        action="show",
        tasks=run.config.tasks,
        split="test",
        rows=max(row["index"] for row in rows) + 1,
        data_dir=data_directory,
    )
    examples = t2t_mtl.tasks(config)
    inputs_by_task = {
        task_name: [example["input"] for example in examples if example["task"] == task_name]
        for task_name in run.config.tasks
    }
    texts = [inputs_by_task[row["task"]][row["index"]] for row in rows]
    generated = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=20)
    expected = tokenizer.batch_decode(generated, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert [row["output"] for row in rows] == expected


@pytest.mark.slow
@pytest.mark.network
def test_trained_flan_gives_equal_outputs_in_transformers(reference_directory):
    config = TrainConfig(
        tasks=["glue/sst2", "glue/stsb"],
        model=FLAN_NAME,
        data_dir=reference_directory / "data",
        steps=8,
        batch_size=4,
        lr=1e-3,
        eval_limit=20,
        precision="fp32",
    )
    run = t2t_mtl.train(config)
    assert run.scores["test"]["glue/sst2"]["accuracy"] >= 75  # A corrupted output layer gives 0.
    assert_transformers_reproduces_outputs(run, reference_directory / "data")
    weights = load_file(run.model_directory / "model.safetensors")
    assert not torch.equal(weights["lm_head.weight"], weights["shared.weight"])
    source = resolve_model_source(str(run.path))
    assert source.seen_benchmarks
    text = "Señor? price < 30 {a} ~b"
    expected_ids = AutoTokenizer.from_pretrained(run.model_directory)(text).input_ids
    assert load_tokenizer(source).encode_inputs([text]).tolist() == [expected_ids]


@pytest.mark.slow
@pytest.mark.network
def test_pickled_weights_and_a_sentencepiece_model_load_like_the_hub_checkpoint(tmp_path):
    for file_name in ("config.json", "spiece.model"):
        shutil.copy(hf_hub_download(FLAN_NAME, file_name), tmp_path)
    torch.save(AutoModelForSeq2SeqLM.from_pretrained(FLAN_NAME).state_dict(), tmp_path / "pytorch_model.bin")
    settings = {"tasks": ["demo/mood"], "steps": 1, "batch_size": 2, "eval_limit": 4, "precision": "fp32"}
    run = t2t_mtl.train(TrainConfig(model=tmp_path, **settings))
    hub_run = t2t_mtl.train(TrainConfig(model=FLAN_NAME, **settings))
    assert read_predictions(run.path) == read_predictions(hub_run.path)
    weights = load_file(run.model_directory / "model.safetensors")
    for name, expected in load_file(hub_run.model_directory / "model.safetensors").items():
        assert torch.equal(weights[name], expected)
    text = "A naïve  ﬁsh costs <3 €"
    expected_ids = AutoTokenizer.from_pretrained(hub_run.model_directory)(text).input_ids
    assert AutoTokenizer.from_pretrained(run.model_directory)(text).input_ids == expected_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "tokenizer"), [("v1.1", ByT5Tokenizer()), ("mt5", None)], ids=["byt5", "mt5"]
)
def test_byt5_and_mt5_train_and_export(variant, tokenizer, tmp_path, glue_directory):
    model = save_tiny_model(tmp_path / "model", variant, tokenizer, extra_embedding_count=0)
    settings = {"steps": 60, "lr": 1e-2, "batch_size": 4, "eval_limit": 7, "precision": "fp32"}
    run = t2t_mtl.train(TrainConfig(tasks=["glue/sst2"], model=model, data_dir=glue_directory, **settings))
    assert run.scores["test"]["glue/sst2"]["invalid"] == 0
    assert_transformers_reproduces_outputs(run, glue_directory)


def replace_model_type(directory):
    (directory / "config.json").write_text(json.dumps({"model_type": "wav2vec2"}))


def remove_decoder_weights(directory):
    weights = load_file(directory / "model.safetensors")
    encoder_weights = {name: weight.clone() for name, weight in weights.items() if "decoder" not in name}
    save_file(encoder_weights, directory / "encoder")
    (directory / "encoder").replace(directory / "model.safetensors")


@pytest.mark.parametrize("backbone", BACKBONE_SPECS)
@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (replace_model_type, "'wav2vec2' model, which is not supported"),
        (remove_decoder_weights, "lacks .* of the model's weights"),
        (lambda directory: (directory / "model.safetensors").unlink(), "Cannot load the model"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"half"), "Cannot load the model"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda directory: (directory / "config.json").unlink(), "contains no model"),
        (shutil.rmtree, "There is no model directory"),
    ],
)
def test_evaluate_rejects_an_unusable_checkpoint(
    corrupt_checkpoint, message, backbone, base_settings, tmp_path
):
    directory = shutil.copytree(base_settings["model"], tmp_path / "copy")
    corrupt_checkpoint(directory)
    with pytest.raises(UserError, match=message):
        t2t_mtl.evaluate(EvaluateConfig(**base_settings | {"model": directory}, backbone=backbone))
    assert not base_settings["log_dir"].exists()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("google-t5/t5-base", True),
        ("t5-3b", True),
        ("google/flan-t5-xl", True),
        ("google/t5-v1_1-small", False),
        ("google/mt5-small", False),
    ],
)
def test_seen_benchmarks_follows_from_the_checkpoint_name(name, expected):
    assert ModelSource(name, {}, None, None).seen_benchmarks == expected
