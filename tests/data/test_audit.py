import pytest

import t2t_mtl
from t2t_mtl import TasksConfig, TrainConfig
from t2t_mtl.cli.main import main
from tests.support.datasets import write_custom_task

TRAIN_CSV = (
    f"text,size,label\nthe cat,1,Señor\nthe cat,1,Señor\nthe cat,2,dog\n{'a dog ' * 40},,Señor\n,3,dog\n"
)
TEST_CSV = "text,size,label\nthe cat,1,dog\n,3,dog\na bird,2,dog\n"


@pytest.fixture
def settings(tmp_path, model_directory):
    task_path = write_custom_task(tmp_path, TRAIN_CSV, test_content=TEST_CSV, inputs=["text", "size"])
    return {
        "tasks": [task_path],
        "model": model_directory,
        "steps": 2,
        "batch_size": 5,
        "max_input_tokens": 50,
    }


def test_audit_reports_data_statistics(settings):
    [record] = t2t_mtl.tasks(TasksConfig(action="audit", **settings))
    expected = {
        "rows": {"train": 5, "test": 3},
        "labels": {"train": {"dog": 2, "Señor": 3}, "test": {"dog": 3, "Señor": 0}},
        "types": {"text": "text", "size": "number"},
        "missing": {"text": 0.2, "size": 0.2},
        "truncated": {"train": 0.2, "test": 0.0},
        "added_characters": "ñ",
        "train_rows_in_test": 3,
        "epochs": 2.0,
    }
    assert {key: record[key] for key in expected} == expected


def test_train_stores_audit_and_logs_duplicates(settings, capsys):
    records = t2t_mtl.tasks(TasksConfig(action="audit", **settings))
    run = t2t_mtl.train(TrainConfig(**settings))
    assert run.audit == records
    assert run.evaluation["training"]["custom"]["truncated"] == 2
    assert "custom: 3 train/test duplicates" in capsys.readouterr().err


def test_audit_accepts_tasks_that_numeric_family_rejects(glue_directory):
    config = TasksConfig(action="audit", tasks=["glue/sst2"], family="numeric", data_dir=glue_directory)
    [record] = t2t_mtl.tasks(config)
    assert record["types"] == {"sentence": "text"}
    assert record["truncated"] == {}


def test_audit_command_prints_every_task_kind(model_directory, glue_directory, capsys):
    arguments = ["tasks", "audit", "glue/stsb", "glue/mnli", "glue/mnli-mm"]
    arguments += ["--model", str(model_directory), "--data-dir", str(glue_directory)]
    arguments += ["--steps", "19", "--batch-size", "10"]
    assert main(arguments) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "examples train 190, dev 10, test 8" in output
    assert "epochs 1.00" in output
    assert "labels in train entailment 33.3%, neutral 33.3%, contradiction 33.3%" in output
