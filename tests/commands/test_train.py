import numpy as np
import pytest
import yaml

from t2t_mtl import EvaluateConfig, TrainConfig, evaluate
from tests.support.datasets import write_parquet_task
from tests.support.run_files import read_log, read_losses, read_predictions
from tests.support.training import train_with_settings

pytestmark = pytest.mark.slow


def test_train_writes_complete_run_directory(base_settings):
    run = train_with_settings(
        base_settings, precision="auto", steps=5, batch_size=3, eval_every=2, eval_untrained=True
    )
    stored_settings = yaml.safe_load((run.path / "config.yaml").read_text())
    assert stored_settings.keys() == TrainConfig.model_fields.keys()
    assert stored_settings["precision"] in ("fp32", "bf16")
    assert stored_settings["micro_batch_tokens"] > 0

    assert run.evaluation["format"] == 1
    row_counts = {
        split: {task_name: scores["n"] for task_name, scores in task_scores.items()}
        for split, task_scores in run.scores.items()
    }
    assert row_counts == {
        "dev": {"glue/sst2": 10, "glue/stsb": 10},
        "test": {"glue/sst2": 7, "glue/stsb": 8, "glue/mnli": 5, "glue/mnli-mm": 1},
    }
    assert run.evaluation["untrained_scores"]["test"]["glue/sst2"] == {"accuracy": 0, "n": 7, "invalid": 7}
    assert run.evaluation["training"]["glue/mnli"] == {"rows": 30, "drawn": 15, "epochs": 0.5, "truncated": 0}

    log_rows = read_log(run.path)
    assert [row["step"] for row in log_rows] == ["1", "2", "3", "4", "5"]
    assert (np.diff(read_losses(run.path, "seconds")) > 0).all()
    task_losses = [read_losses(run.path, f"glue/{name}/loss") for name in ("sst2", "stsb", "mnli")]
    assert read_losses(run.path) == pytest.approx(np.sum(task_losses, axis=0))
    assert [row["step"] for row in log_rows if row["glue/sst2/dev/accuracy"]] == ["2", "4", "5"]

    prediction_keys = [(row["split"], row["task"], row["index"]) for row in read_predictions(run.path)]
    assert prediction_keys == [
        (split, task_name, index)
        for split, task_row_counts in row_counts.items()
        for task_name, row_count in task_row_counts.items()
        for index in range(row_count)
    ]
    assert not run.checkpoint_path.exists()


def test_train_learns_tasks_with_scores_that_evaluate_reproduces(model_directory):
    settings = {"tasks": ["demo/mood", "demo/y2"], "eval_limit": 60, "precision": "fp32"}
    run = train_with_settings(settings, model=model_directory, steps=250, batch_size=8, lr=1e-2, eval_every=0)
    losses = read_losses(run.path)
    assert np.mean(losses[-10:]) < losses[0] / 5
    assert run.scores["test"]["demo/mood"]["invalid"] == 0
    evaluation_run = evaluate(EvaluateConfig(model=run.path, eval_limit=60, precision="fp32"))
    assert evaluation_run.scores == run.scores
    assert read_predictions(evaluation_run.path) == read_predictions(run.path)


def test_train_learns_arbitrary_labels_of_custom_style(tmp_path, model_directory):
    long_label = " ".join(["the cat sat on a mat"] * 10)[:47]
    task_path = write_parquet_task(
        tmp_path,
        {"text": ["cat", "dog", "bird"], "label": [0, 1, 2]},
        prompts={"default": "{text}", "polite": "yes {text} ?"},
        labels={"default": ["a", "b", "c"], "unusual": ["price < 30", "Señor", long_label]},
    )
    settings = {
        "tasks": [task_path],
        "data_dir": tmp_path,
        "prompt_style": "polite",
        "label_style": "unusual",
    }
    run = train_with_settings(settings, model=model_directory, steps=200, batch_size=3, lr=1e-2)
    predictions = read_predictions(run.path)
    assert [row["output"] for row in predictions] == ["price < 30", "Señor", long_label.strip()]
    assert [row["prediction"] for row in predictions] == ["a", "b", "c"]
    assert "ñ" in run.evaluation["added_characters"]
    assert evaluate(EvaluateConfig(model=run.model_directory)).scores == run.scores
