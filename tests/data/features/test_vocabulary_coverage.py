import json
import unicodedata

import pytest
from transformers import AutoTokenizer

import t2t_mtl
from t2t_mtl import TrainConfig
from t2t_mtl.cli.main import main
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.task import load_tasks
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.pretrained.tokenizer import T5_MISSING_ASCII_CHARACTERS
from tests.support.run_files import read_predictions

TARGETS = ["1. a\n2. b", "if x:\n    y²"]
INPUTS = ["the cat 😀", "the cat 😡"]


def write_task(directory, inputs, targets, name="steps", **split_files):
    rows = [{"text": text, "output": target} for text, target in zip(inputs, targets, strict=True)]
    (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task_path = directory / f"{name}.yaml"
    source = {"train": f"{name}.jsonl", "test": f"{name}.jsonl", **split_files}
    task_path.write_text(
        json.dumps(
            {"name": name, "kind": "generation", "source": source, "inputs": ["text"], "target": "output"}
        )
    )
    return task_path


def build_featurizer(task_paths, model_directory, protocol=2, **settings):
    config = TrainConfig(tasks=task_paths, **settings)
    config = config.copy_with_protocols(protocol=protocol, model_protocol=protocol)
    return build_training_featurizer(
        load_tasks(config, ["train"]), config, resolve_model_source(str(model_directory))
    )


@pytest.mark.slow
def test_train_learns_multiline_targets_from_unknown_input_characters(tmp_path, model_directory):
    task_path = write_task(tmp_path, INPUTS, TARGETS)
    settings = {"steps": 70, "batch_size": 2, "lr": 0.02, "conflict_every": 0, "precision": "fp32"}
    run = t2t_mtl.train(TrainConfig(tasks=[task_path], model=model_directory, **settings))
    assert [record["prediction"] for record in read_predictions(run.path)] == TARGETS
    tokenizer = AutoTokenizer.from_pretrained(run.model_directory)
    texts = INPUTS + TARGETS
    assert tokenizer.batch_decode(tokenizer(texts).input_ids, skip_special_tokens=True) == texts


@pytest.mark.parametrize(
    ("text", "expected_characters"),
    [
        ("the  cat …", ""),
        ("the cat\nsat\tthere", "\t\n"),
        ("if x:\n  y", "\n "),
        (unicodedata.normalize("NFD", "the irmã ran"), "ã"),
    ],
)
def test_inputs_add_only_unknown_characters_and_layout(
    text, expected_characters, tmp_path, real_tokenizer_model_directory
):
    task_path = write_task(tmp_path, [text, "a"], ["a", "b"])
    featurizer = build_featurizer([task_path], real_tokenizer_model_directory)
    assert featurizer.added_characters == "".join(sorted(T5_MISSING_ASCII_CHARACTERS)) + expected_characters


def test_added_characters_give_baseline_tokenizer_of_joint_run(tmp_path, model_directory):
    task_paths = [
        write_task(tmp_path, INPUTS, TARGETS),
        write_task(tmp_path, ["the irmã", "a\tcat"], ["señor", "b"], "other"),
    ]
    joint = build_featurizer(task_paths, model_directory)
    for task_path in task_paths:
        baseline = build_featurizer([task_path], model_directory, add_characters=joint.added_characters)
        assert baseline.tokenizer.fingerprint == joint.tokenizer.fingerprint


@pytest.mark.parametrize(("row_count", "is_added"), [(100, True), (101, False)])
def test_lora_adds_input_characters_unless_rare(row_count, is_added, tmp_path, model_directory):
    inputs = ["the cat 😀", *(f"a dog {index}" for index in range(1, row_count))]
    task_path = write_task(tmp_path, inputs, ["a"] * row_count, dev="steps.jsonl")
    assert ("😀" in build_featurizer([task_path], model_directory, lora_rank=2).added_characters) == is_added
    assert "😀" in build_featurizer([task_path], model_directory).added_characters


def test_legacy_run_adds_only_characters_of_targets(tmp_path, model_directory):
    task_path = write_task(tmp_path, INPUTS, ["señor\n  a", "b"])
    featurizer = build_featurizer([task_path], model_directory, protocol=1)
    assert featurizer.added_characters == "".join(sorted(T5_MISSING_ASCII_CHARACTERS)) + "ñ"


def test_tasks_command_prints_control_characters_as_escapes(tmp_path, model_directory, capsys):
    task_path = write_task(tmp_path, ["a \x1b[2J cat \x9b", "a\u202e dog"], TARGETS)
    assert main(["tasks", "show", str(task_path)]) == 0
    assert main(["tasks", "audit", str(task_path), "--model", str(model_directory)]) == 0
    output = capsys.readouterr().out
    assert r"a \x1b[2J cat \x9b" in output
    assert r"target: 1. a\n2. b" in output
    assert r"\n\x1b(repeated spaces)" in output
    assert output.replace("\n", "").isprintable()
