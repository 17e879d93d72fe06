import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, PredictConfig, TasksConfig, TrainConfig, TrainedModel, UserError
from t2t_mtl.cli.main import main
from tests.support.architectures import save_checkpoint
from tests.support.datasets import generate_sentences, write_custom_task
from tests.support.run_files import read_predictions
from tests.support.subprocesses import format_flags

TARGET_COLUMNS = {"classification": "mood", "regression": "score", "span": "word", "generation": "echo"}
NUMERIC_KINDS = ["classification", "regression"]
TEST_ROW_COUNT = 7


def generate_table(row_count, seed):
    """Return text, numeric and categorical inputs with missing values, and a target for each task kind."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"text": generate_sentences(rng, row_count), "size": rng.normal(size=row_count).round(2)}
    )
    table["color"] = rng.choice(["red", "blue", None], row_count)
    table.loc[1, "size"] = None
    first_words = table["text"].str.split().str[0]
    return table.assign(
        mood=np.resize(["sad", "Señor", "None"], row_count),
        score=rng.normal(size=row_count),
        word=first_words,
        echo=first_words + " < 3",
    )


def generate_test_table():
    return generate_table(TEST_ROW_COUNT, seed=1)


def train_suite(data_directory, model, family, kinds, **settings):
    """Train on one task of each of `kinds`, named after its kind."""
    data_directory.mkdir()
    task_paths = [
        write_custom_task(
            data_directory,
            generate_table(24, seed=0).to_csv(),
            test_content=generate_test_table().to_csv(),
            name=kind,
            kind=kind,
            inputs=["size", "color"] if family == "numeric" else ["text", "size", "color"],
            target=TARGET_COLUMNS[kind],
        )
        for kind in kinds
    ]
    suite_path = data_directory / "suite.yaml"
    suite_path.write_text(f"name: custom\ntasks: {[Path(path).name for path in task_paths]}")
    config = TrainConfig(
        tasks=[suite_path], model=model, family=family, steps=3, batch_size=4, precision="fp32", **settings
    )
    return t2t_mtl.train(config)


def assert_same_predictions(records, expected_records, kind):
    for record, expected in zip(records, expected_records, strict=True):
        assert record.get("probabilities") == pytest.approx(expected.get("probabilities"), abs=1e-4)
        assert ("probabilities" in record) == (kind == "classification")
        if record.get("cut_off") and kind != "classification":
            # The maximum output length of `predict` also covers the training targets, so it can be larger.
            assert record["prediction"].startswith(expected["prediction"])
        else:
            assert record["prediction"] == pytest.approx(expected["prediction"], abs=1e-4)


def assert_same_probabilities(records, expected_records):
    for record, expected in zip(records, expected_records, strict=True):
        assert record["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)


@pytest.mark.parametrize(
    ("family", "prompt_style"),
    [("text-to-text", "bins"), ("decoders", "default"), ("heads", "canonical"), ("numeric", "default")],
)
def test_predict_reproduces_run_without_training_data(
    family, prompt_style, model_directory, tmp_path, monkeypatch
):
    kinds = NUMERIC_KINDS if family == "numeric" else list(TARGET_COLUMNS)
    run = train_suite(tmp_path / "data", model_directory, family, kinds, prompt_style=prompt_style)
    shutil.rmtree(tmp_path / "data")
    run_directory = shutil.move(run.path, tmp_path / "moved")
    generate_test_table()[["color", "size", "text"]].to_csv("input.csv", sep=";", decimal=",")
    monkeypatch.setattr("t2t_mtl.data.tables.base.CHUNK_ROW_COUNT", 3)
    for kind in kinds:
        flags = format_flags(
            model="moved", task=kind, precision="fp32", input="input.csv", output="output.jsonl"
        )
        assert main(["predict", *flags]) == 0
        file_records = [json.loads(line) for line in Path("output.jsonl").read_text().splitlines()]
        frame_records = TrainedModel(run_directory, kind, precision="fp32").predict(generate_test_table())
        expected_records = [record for record in read_predictions(run_directory) if record["task"] == kind]
        assert [record["index"] for record in file_records] == list(range(TEST_ROW_COUNT))
        assert [record["line"] for record in file_records] == list(range(2, TEST_ROW_COUNT + 2))
        assert_same_predictions(file_records, expected_records, kind)
        assert_same_predictions(frame_records, expected_records, kind)


def test_evaluate_applies_stored_task_state_to_new_test_file(model_directory, tmp_path):
    run = train_suite(tmp_path / "data", model_directory, "heads", ["classification"])
    single_class_indices = [1, 4]
    task_path = write_custom_task(
        tmp_path,
        generate_test_table().iloc[single_class_indices].to_csv(),
        name="classification",
        inputs=["text", "size", "color"],
        target="mood",
        source={"test": "rows.csv"},
    )
    evaluation_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, tasks=[task_path], precision="fp32"))
    records = read_predictions(evaluation_run.path)
    stored_records = read_predictions(run.path)
    assert [record["reference"] for record in records] == ["Señor", "Señor"]
    assert_same_probabilities(records, [stored_records[index] for index in single_class_indices])


def test_predict_error_leaves_existing_files_unchanged(tmp_path):
    run = train_suite(tmp_path / "data", "none", "numeric", NUMERIC_KINDS)
    file_contents = {
        "input.csv": "size,color\n1,red\nbig,red\n",
        "unrelated.jsonl": '{"text": "user content"}\n',
        "output.jsonl": "",
    }
    for file_name, content in file_contents.items():
        Path(file_name).write_text(content)
    settings = {"model": run.path, "task": "regression", "input": "input.csv", "output": "output.jsonl"}
    for overrides, expected_message in [
        ({}, "input.csv, line 3: 'size' is 'big', which is not a number"),
        ({"task": None}, "Select the task to predict.*classification, regression"),
        ({"task": "regresion"}, "Did you mean regression"),
        ({"input": "unrelated.jsonl"}, "no column 'size'. Its columns are 'text'"),
        ({"output": "unrelated.jsonl"}, "exists already"),
        ({"output": "input.csv"}, "exists already"),
        ({"output": "output.xls"}, "unsupported file suffix"),
        ({"tasks": ["classification"]}, "Leave out tasks"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            t2t_mtl.predict(PredictConfig(**settings | overrides))
    assert {file_name: Path(file_name).read_text() for file_name in file_contents} == file_contents


def test_trained_model_rejects_options_without_effect(tmp_path):
    model = TrainedModel(train_suite(tmp_path / "data", "none", "numeric", NUMERIC_KINDS).path, "regression")
    for options, expected_message in [
        ({"task": "classification"}, "Pass task='classification' to TrainedModel"),
        ({"scoring": "rank"}, "Pass scoring='rank' to TrainedModel"),
        ({"encodng": "cp1252"}, "Did you mean encoding"),
        ({"decimal": ","}, "applies only to a file"),
    ]:
        for method in (model.predict, model.stream):
            with pytest.raises(UserError, match=expected_message):
                method(generate_test_table(), **options)
    rows = generate_test_table().assign(color=None)
    assert len(model.predict(rows, allow_empty=["color"])) == TEST_ROW_COUNT


@pytest.mark.parametrize("family", ["text-to-text", "heads"])
def test_trained_model_predicts_tasks_of_parent_run(family, model_directory, tmp_path):
    parent_run = train_suite(tmp_path / "parent", model_directory, family, ["classification"])
    # At this learning rate the weights stay those of the parent.
    child_run = train_suite(tmp_path / "child", parent_run.path, family, ["regression"], lr=1e-12)
    expected_records = read_predictions(parent_run.path)
    records = TrainedModel(child_run.path, "classification", precision="fp32").predict(generate_test_table())
    assert_same_predictions(records, expected_records, "classification")
    default_records = TrainedModel(child_run.path, precision="fp32").predict(generate_test_table())
    assert_same_predictions(default_records, read_predictions(child_run.path), "regression")


def test_trained_model_predicts_builtin_task_trained_with_custom_task(base_settings, tmp_path):
    task_path = write_custom_task(tmp_path, "text,label\na cat,good\na dog,bad\n")
    settings = base_settings | {"tasks": [task_path, "glue/rte"]}
    run = t2t_mtl.train(TrainConfig(**settings, steps=2, batch_size=2, scoring="rank"))
    rows = pd.read_parquet(base_settings["data_dir"] / "glue/rte/validation-00000-of-00001.parquet")
    records = TrainedModel(run.path, "glue/rte", precision="fp32").predict(rows)
    assert_same_probabilities(records, read_predictions(run.path))


def test_trained_model_derives_column_types_missing_from_run():
    run_directory = Path(__file__).parents[1] / "runs/format-1/heads"
    examples = t2t_mtl.tasks(
        TasksConfig(action="show", tasks=["demo/mood"], split="test", prompt_style="canonical", rows=2)
    )
    model = TrainedModel(run_directory, "demo/mood", precision="fp32")
    records = model.predict({"text": example["input"]} for example in examples)
    assert_same_probabilities(records, read_predictions(run_directory)[: len(examples)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "family", "kind"), [("gpt2", "text-to-text", "generation"), ("roberta", "heads", "span")]
)
def test_trained_model_predicts_input_longer_than_positions_of_model(architecture, family, kind, tmp_path):
    model_directory = tmp_path / "model"
    save_checkpoint(model_directory, architecture)
    run = train_suite(tmp_path / "data", model_directory, family, [kind], max_input_tokens=100_000)
    rows = generate_test_table().head(2).assign(text=["the cat " * 5000, "a dog"])
    records = TrainedModel(run.path, precision="fp32").predict(rows)
    assert [record.get("truncated", False) for record in records] == [True, False]
