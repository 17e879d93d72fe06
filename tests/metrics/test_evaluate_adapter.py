from string import Template

import pytest

import t2t_mtl
from t2t_mtl import TrainConfig, UserError
from tests.support.datasets import write_parquet_task
from tests.support.run_files import read_predictions

METRIC_ENTRY = {"name": "evaluate:metric.py", "higher_is_better": False}
MODULE_TEMPLATE = Template("""
import datasets
import evaluate
from datasets import Sequence, Value


class CustomMetric(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": $prediction_type, "references": $reference_type})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return $result
""")


def format_module(result, prediction_type='Value("int32")', reference_type='Value("int32")'):
    """Return the source of an `evaluate` module that returns the expression `result`."""
    return MODULE_TEMPLATE.substitute(
        result=result, prediction_type=prediction_type, reference_type=reference_type
    )


@pytest.fixture
def train_with_module(tmp_path, model_directory):
    def train_task(module_source, columns, metric=METRIC_ENTRY, **task_overrides):
        directory = tmp_path / "project"
        task_path = write_parquet_task(directory, columns, **task_overrides, metrics=[metric])
        (directory / "metric.py").write_text(module_source)
        config = TrainConfig(
            tasks=[task_path],
            data_dir=directory,
            model=model_directory,
            steps=2,
            scoring="rank",
            log_dir="run",
        )
        return t2t_mtl.train(config)

    return train_task


def test_local_module_scores_class_ids(train_with_module):
    module_source = format_module('{"ones": sum(predictions), "f1": sum(references) / 10, "parts": [1, 2]}')
    run = train_with_module(module_source, {"text": ["a", "b", "c"], "label": [0, 1, 1]})
    positive_count = sum(record["prediction"] == "good" for record in read_predictions(run.path))
    assert run.scores["test"]["custom"] == {"ones": positive_count, "evaluate:f1": 0.2, "n": 3, "invalid": 0}
    assert run.read_evaluation().scores["test"]["custom"].primary_metric == "ones"


def test_multi_reference_module_receives_lists(train_with_module):
    module_source = format_module(
        '{"letters": sum(len(row[0]) for row in references)}',
        prediction_type='Value("string")',
        reference_type='Sequence(Value("string"))',
    )
    columns = {"text": ["a", "b"], "label": ["the cat", "dog"]}
    run = train_with_module(module_source, columns, kind="generation", labels={})
    assert run.scores["test"]["custom"]["letters"] == 10


def test_module_without_direction_fails_before_training(train_with_module, tmp_path):
    with pytest.raises(UserError, match="higher_is_better: false"):
        train_with_module(
            format_module('{"cost": 1}'), {"text": ["a", "b"], "label": [0, 1]}, "evaluate:metric.py"
        )
    assert not (tmp_path / "run").exists()


def test_broken_module_fails_before_training(train_with_module, tmp_path):
    with pytest.raises(UserError, match=r"metric.py failed \(division by zero"):
        train_with_module(format_module("1 / 0"), {"text": ["a", "b"], "label": [0, 1]})
    assert not (tmp_path / "run").exists()
