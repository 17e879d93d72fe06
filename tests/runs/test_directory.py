import json
import shutil

import pytest
from filelock import FileLock

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig, UserError
from t2t_mtl.atomic_write import open_atomic_path
from tests.support.datasets import write_parquet_task
from tests.support.models import save_tiny_model
from tests.support.run_files import snapshot_directory

COLUMNS = {"text": ["a", "b"], "label": [0, 1]}
FLIPPED_COLUMNS = COLUMNS | {"label": [1, 0]}


def test_finished_run_is_not_modified(base_settings, tmp_path):
    run = t2t_mtl.train(TrainConfig(**base_settings, steps=1))
    snapshot = snapshot_directory(run.path)
    assert t2t_mtl.train(TrainConfig(**base_settings, steps=1, micro_batch_tokens=50)) == run
    with pytest.raises(UserError, match="steps is 1 there and 2 here"):
        t2t_mtl.train(TrainConfig(**base_settings, steps=2))
    with pytest.raises(UserError, match="holds a run of `t2t-mtl train`"):
        t2t_mtl.evaluate(EvaluateConfig(**base_settings))
    assert snapshot_directory(run.path) == snapshot

    moved_directory = shutil.move(run.path, tmp_path / "moved")
    moved_run = t2t_mtl.train(TrainConfig(**base_settings | {"log_dir": moved_directory}, steps=1))
    assert moved_run.scores == json.loads(snapshot[run.path / "evaluation.json"])["scores"]


@pytest.mark.parametrize("section_name", ["data", "tasks", "model"])
def test_changed_provenance_is_rejected(section_name, tmp_path):
    model_directory = save_tiny_model(tmp_path / "model")
    task_path = write_parquet_task(tmp_path, COLUMNS)
    config = EvaluateConfig(tasks=[task_path], data_dir=tmp_path, model=model_directory, log_dir="run")
    t2t_mtl.evaluate(config)
    match section_name:
        case "data":
            write_parquet_task(tmp_path, FLIPPED_COLUMNS)
        case "tasks":
            write_parquet_task(tmp_path, COLUMNS, labels={"default": ["no", "yes"]})
        case "model":
            save_tiny_model(model_directory, "v1.1")
    with pytest.raises(UserError, match=f"whose {section_name} differed"):
        t2t_mtl.evaluate(config)


def test_default_directory_depends_on_settings_and_data(tmp_path, model_directory):
    def evaluate_task(columns, **settings):
        task_path = write_parquet_task(tmp_path, columns)
        config = EvaluateConfig(tasks=[task_path], data_dir=tmp_path, model=model_directory, **settings)
        return t2t_mtl.evaluate(config).path

    run_directory = evaluate_task(COLUMNS)
    assert evaluate_task(COLUMNS) == run_directory
    assert len({run_directory, evaluate_task(COLUMNS, eval_limit=1), evaluate_task(FLIPPED_COLUMNS)}) == 3
    assert run_directory.parent == tmp_path / "runs"


@pytest.mark.parametrize("file_name", ["notes.txt", "config.yaml", "provenance.json", "model/weights"])
def test_directory_with_unrelated_file_is_rejected(file_name, base_settings):
    file_path = base_settings["log_dir"] / file_name
    file_path.parent.mkdir(parents=True)
    file_path.write_text("user content")
    for log_dir in (base_settings["log_dir"], file_path):
        with pytest.raises(UserError, match="not a t2t-mtl run"):
            t2t_mtl.train(TrainConfig(**base_settings | {"log_dir": log_dir}, steps=1))
    assert snapshot_directory(base_settings["log_dir"]) == {file_path: b"user content"}


def test_locked_directory_is_rejected(base_settings):
    with FileLock(base_settings["log_dir"] / ".lock"), pytest.raises(UserError, match="Another run is using"):
        t2t_mtl.evaluate(EvaluateConfig(**base_settings))


def test_later_format_version_is_rejected(base_settings):
    run = t2t_mtl.evaluate(EvaluateConfig(**base_settings))
    (run.path / "evaluation.json").write_text(json.dumps(run.evaluation | {"format": 99}))
    with pytest.raises(UserError, match="newer t2t-mtl"):
        _ = run.scores


def test_interrupted_write_leaves_only_previous_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("previous")
    with pytest.raises(KeyboardInterrupt), open_atomic_path(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert snapshot_directory(tmp_path) == {path: b"previous"}
