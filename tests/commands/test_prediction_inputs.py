"""The forms of input that `TrainedModel.predict` accepts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import t2t_mtl
from t2t_mtl.commands.prediction_inputs import convert_to_table, is_file_path
from t2t_mtl.config.task import TaskDefinition
from tests.support.training import train_with_settings


def define_task(kind, inputs, **keys):
    values = {"name": "task", "kind": kind, "source": "rows.jsonl", "inputs": inputs, "target": "label"}
    return TaskDefinition.model_validate(values | keys)


TEXT_TASK = define_task("classification", ["text"])
PAIR_TASK = define_task("classification", ["a", "b"])
CHOICE_TASK = define_task("multiple-choice", ["text"], choices=["options"])
TAGGING_TASK = define_task("tagging", ["tokens"])
TEXT_ROWS = [{"text": "x"}, {"text": "y"}]


@pytest.mark.parametrize(
    ("task", "rows", "expected"),
    [
        (TEXT_TASK, "x", TEXT_ROWS[:1]),
        (TEXT_TASK, {"text": "x"}, TEXT_ROWS[:1]),
        (TEXT_TASK, {"text": ["x", "y"]}, TEXT_ROWS),
        (TEXT_TASK, ["x", {"text": "y"}], TEXT_ROWS),
        (TEXT_TASK, pd.Series(["x", "y"], index=[5, 2]), TEXT_ROWS),
        (TEXT_TASK, np.array([["x"], ["y"]]), TEXT_ROWS),
        (TEXT_TASK, iter("xy"), TEXT_ROWS),
        (PAIR_TASK, [("x", "y")], [{"a": "x", "b": "y"}]),
        (CHOICE_TASK, {"text": "x", "options": ["y", "z"]}, [{"text": "x", "options": ["y", "z"]}]),
        (CHOICE_TASK, {"text": ["x"], "options": [["y", "z"]]}, [{"text": "x", "options": ["y", "z"]}]),
        (TAGGING_TASK, {"tokens": ["x", "y"]}, [{"tokens": ["x", "y"]}]),
        (TAGGING_TASK, [["x", "y"], "x z"], [{"tokens": ["x", "y"]}, {"tokens": "x z"}]),
    ],
)
def test_convert_to_table_names_cells(task, rows, expected):
    assert list(convert_to_table(rows, task)) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [("x", r"needs the columns \['a', 'b'\]"), ({"a": ["x"], "b": ["y", "z"]}, "must have equal lengths")],
)
def test_convert_to_table_rejects_incomplete_examples(rows, message):
    with pytest.raises(t2t_mtl.UserError, match=message):
        convert_to_table(rows, PAIR_TASK)


def test_string_is_path_only_with_table_suffix_or_existing_file():
    Path("rows.xls").touch()
    Path("notes").touch()
    assert all(map(is_file_path, ["missing.CSV.gz", "rows.xls", Path("missing")]))
    assert not any(
        map(is_file_path, ["notes", "example.com", "A text.", "a" * 5000 + ".b", "a\0.b", ["a.csv"]])
    )


@pytest.mark.slow
def test_predict_routes_rows_by_task_column(model_directory):
    lines = [f"{prefix},the {word},{word}" for prefix in ("one", "two") for word in ("cat", "dog", "bird")]
    Path("rows.csv").write_text("\n".join(["prefix,text,label", *lines]))
    Path("task.yaml").write_text(
        "{name: mixed, kind: classification, source: rows.csv, inputs: text, target: label, "
        "task_column: prefix}"
    )
    run = train_with_settings({"tasks": ["task.yaml"], "model": model_directory}, family="heads", steps=1)
    rows = [{"prefix": prefix, "text": "a cat"} for prefix in ("two", "one", "two")]
    records = t2t_mtl.TrainedModel(run.path).predict(rows)
    assert [(record["index"], record["task"]) for record in records] == [
        (0, "mixed/two"),
        (1, "mixed/one"),
        (2, "mixed/two"),
    ]
    [expected] = t2t_mtl.TrainedModel(run.path, "mixed/one").predict("a cat")
    assert records[1]["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-2)
    with pytest.raises(t2t_mtl.UserError, match=r"\.conll file has a tag for each word"):
        t2t_mtl.predict(t2t_mtl.PredictConfig(model=run.path, input="rows.csv", output="tags.conll"))
