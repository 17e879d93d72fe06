"""A model is never scored on the examples that it was trained on."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig, UserError
from t2t_mtl.data.task import load_tasks
from t2t_mtl.runs.training_history import HISTORY_FILE, load_tasks_for_model
from tests.support.datasets import write_custom_task
from tests.support.splits import ALL_SPLITS

ROW_COUNT = 200


def build_frame(row_ids):
    return pd.DataFrame(
        {
            "text": [f"the cat {row_id}" for row_id in row_ids],
            "person": [f"p{row_id // 5}" for row_id in row_ids],
            "label": ["yes" if row_id % 3 else "no" for row_id in row_ids],
        }
    )


def write_task(directory, row_ids, name="custom", **keys):
    return write_custom_task(
        directory, build_frame(row_ids).to_csv(index=False), f"{name}.csv", name=name, **keys
    )


def get_values(task, split, column="text"):
    return set(task.splits[split].table[column].to_pylist())


@pytest.fixture
def train_run(model_directory, monkeypatch):
    """Return a function that trains for one step, and returns the run and its tasks."""
    # Only an earlier release can start a run of protocol 1.
    monkeypatch.setattr("t2t_mtl.commands.run_writer.report_legacy_run", lambda *_: None)

    def train(task_paths, *, protocol=2, **overrides):
        settings = {"model": model_directory, "steps": 1, "batch_size": 2, "eval_limit": 4, "family": "heads"}
        config = TrainConfig(tasks=task_paths, precision="fp32", conflict_every=0, **settings | overrides)
        config = config.copy_with_protocols(protocol=protocol, model_protocol=protocol)
        run = t2t_mtl.train(config)
        assert run.protocol == protocol
        return run, load_tasks_for_model(config, ALL_SPLITS)

    return train


def load_for_evaluation(run, task_path, **settings):
    [task] = load_tasks_for_model(
        EvaluateConfig(model=run.path, tasks=[task_path], **settings), ["dev", "test"]
    )
    return task


@pytest.mark.parametrize(("column", "keys"), [("text", {}), ("person", {"disjoint": "person"})])
def test_evaluate_drops_trained_examples_after_the_data_changed(column, keys, train_run, tmp_path):
    task_path = write_task(tmp_path, range(0, 2 * ROW_COUNT, 2), **keys)
    run, [trained_task] = train_run([task_path])
    assert (
        load_for_evaluation(run, task_path).splits["test"].fingerprint
        == trained_task.splits["test"].fingerprint
    )

    write_task(tmp_path, np.random.default_rng(0).permutation(3 * ROW_COUNT), **keys)
    whole_task = load_for_evaluation(run, task_path, keep_overlap=True)
    task = load_for_evaluation(run, task_path)
    trained_values = get_values(trained_task, "train", column)
    for split in ("dev", "test"):
        assert get_values(whole_task, split, column) & trained_values
        assert get_values(task, split, column) == get_values(whole_task, split, column) - trained_values

    evaluation_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, eval_splits=["test"], precision="fp32"))
    indices = [record["index"] for record in evaluation_run.read_predictions()]
    assert whole_task.splits["test"].table.take(indices) == task.splits["test"].table
    assert "was trained on are not scored" in evaluation_run.evaluation["notes"]["custom"]


def test_continued_run_is_not_scored_on_the_training_examples_of_any_ancestor(train_run, tmp_path):
    first_run, [first_task] = train_run(
        [write_task(tmp_path, range(ROW_COUNT), "first")], eval_splits=["dev"]
    )
    second_run, _ = train_run([write_task(tmp_path, range(1000, 1100), "second")], model=first_run.path)
    (tmp_path / "first.csv").unlink()
    third_path = write_task(tmp_path, range(150, 400), "third")
    _, [task] = train_run([third_path], model=second_run.path)
    [whole_task] = load_tasks(TrainConfig(tasks=[third_path]), ALL_SPLITS)
    assert len(task.splits["test"]) < len(whole_task.splits["test"])
    assert get_values(task, "test") == get_values(whole_task, "test") - get_values(first_task, "train")


def test_evaluate_rejects_a_test_split_of_training_examples(train_run, tmp_path):
    run, _ = train_run([write_task(tmp_path, range(30))])
    task_path = write_task(tmp_path, range(30), source={"test": "custom.csv"})
    with pytest.raises(UserError, match=r"trained on all 30 test examples.* --keep-overlap"):
        load_for_evaluation(run, task_path)
    assert len(load_for_evaluation(run, task_path, keep_overlap=True).splits["test"]) == 30


def test_legacy_run_and_its_descendants_are_scored_on_its_own_unseen_examples(train_run, tmp_path):
    task_path = write_task(tmp_path, [*range(ROW_COUNT), *range(100)])
    legacy_run, [legacy_task] = train_run([task_path], protocol=1)
    assert not (legacy_run.path / HISTORY_FILE).exists()
    expected_texts = get_values(legacy_task, "test") - get_values(legacy_task, "train")
    assert 0 < len(expected_texts) < len(get_values(legacy_task, "test"))
    assert get_values(load_for_evaluation(legacy_run, task_path), "test") == expected_texts

    child_run, [child_task] = train_run([task_path], model=legacy_run.path)
    assert get_values(child_task, "test") == expected_texts
    assert get_values(load_for_evaluation(child_run, task_path), "test") == expected_texts


def test_legacy_run_is_not_scored_after_its_data_changed(train_run, tmp_path):
    task_path = write_task(tmp_path, range(ROW_COUNT))
    run, [legacy_task] = train_run([task_path], protocol=1)
    moved_directory = tmp_path / "moved"
    moved_directory.mkdir()
    Path("custom.csv").unlink()
    moved_path = write_task(moved_directory, range(ROW_COUNT))
    assert get_values(load_for_evaluation(run, moved_path), "test") == get_values(legacy_task, "test")

    write_task(moved_directory, range(ROW_COUNT + 7))
    with pytest.raises(UserError, match="the training data has changed"):
        load_for_evaluation(run, moved_path)


def test_damaged_history_is_reported_and_rebuilt_after_deletion(train_run, tmp_path):
    task_path = write_task(tmp_path, range(ROW_COUNT))
    run, [trained_task] = train_run([task_path])
    (run.path / HISTORY_FILE).write_text(json.dumps({}))
    with pytest.raises(UserError, match="is damaged"):
        load_for_evaluation(run, task_path)
    (run.path / HISTORY_FILE).unlink()
    other_path = write_task(tmp_path, range(100, 300), "other")
    assert get_values(load_for_evaluation(run, other_path), "test").isdisjoint(
        get_values(trained_task, "train")
    )


def test_exported_adapter_is_not_scored_on_training_examples(train_run, tmp_path):
    run, [trained_task] = train_run([write_task(tmp_path, range(ROW_COUNT))], lora_rank=2)
    other_path = write_task(tmp_path, range(100, 300), "other")
    config = EvaluateConfig(model=run.model_directory / "adapter", tasks=[other_path])
    [task] = load_tasks_for_model(config, ["test"])
    assert get_values(task, "test").isdisjoint(get_values(trained_task, "train"))


def test_legacy_run_predicts_an_input_that_was_sparse_in_training(train_run, tmp_path):
    frame = build_frame(range(ROW_COUNT))
    frame.loc[20:, "person"] = None
    task_path = write_custom_task(tmp_path, frame.to_csv(index=False), inputs=["text", "person"])
    run, _ = train_run([task_path], protocol=1)
    evaluation = run.evaluation
    del evaluation["shown"]["custom"]["missing_rates"]
    (run.path / "evaluation.json").write_text(json.dumps(evaluation))
    assert len(t2t_mtl.TrainedModel(run.path).predict(frame)) == ROW_COUNT
