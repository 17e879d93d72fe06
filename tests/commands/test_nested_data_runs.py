"""Tasks over nested records and task columns train, are scored and predict."""

import json

import pytest

import t2t_mtl
from t2t_mtl import PredictConfig, TrainConfig
from tests.support.records import format_json_lines, write_record_task

pytestmark = pytest.mark.slow


def train_task(task_path, model_directory):
    settings = {"steps": 1, "batch_size": 2, "conflict_every": 0, "max_target_tokens": 8}
    return t2t_mtl.train(TrainConfig(tasks=[task_path], model=str(model_directory), **settings))


def test_predict_routes_rows_by_task_column(tmp_path, model_directory):
    records = [
        {"prefix": "is late", "text": "a", "label": "yes"},
        {"prefix": "color", "text": "b", "label": "red"},
        {"prefix": "color", "text": "c", "label": "blue"},
        {"prefix": "is late", "text": "d", "label": "no"},
    ]
    run = train_task(write_record_task(tmp_path, records, records, task_column="prefix"), model_directory)
    assert set(run.scores["test"]) == {"custom/is_late", "custom/color"}

    (tmp_path / "input.jsonl").write_text(format_json_lines(records))
    config = PredictConfig(model=str(run.path), input="input.jsonl", output="output.jsonl", scoring="rank")
    predictions = list(map(json.loads, t2t_mtl.predict(config).read_text().splitlines()))
    assert [prediction["line"] for prediction in predictions] == [1, 2, 3, 4]
    for prediction, record in zip(predictions, records, strict=True):
        assert prediction["task"] == f"custom/{record['prefix'].replace(' ', '_')}"
        assert record["label"] in prediction["probabilities"]


def test_run_scores_elements_against_all_accepted_answers(tmp_path, model_directory):
    def build_record(name):
        return {
            "qas": [{"text": f"{name} {index}", "answers": [f"first {index}", "other"]} for index in "ab"]
        }

    keys = {"kind": "generation", "for_each": "qas", "inputs": ["qas.text"], "target": "qas.answers"}
    task_path = write_record_task(tmp_path, [build_record("x")], [build_record("y")], **keys)
    run = train_task(task_path, model_directory)
    references = [record["references"] for record in run.read_predictions()]
    assert references == [["first a", "other"], ["first b", "other"]]
    predictions = t2t_mtl.TrainedModel(run.path).predict([build_record("z"), build_record("w")])
    assert [prediction["row"] for prediction in predictions] == [1, 1, 2, 2]
