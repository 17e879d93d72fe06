"""Small synthetic multiple-choice, multi-label and tagging tasks, and their encoding without a model."""

import json

from t2t_mtl import EvaluateConfig
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.builder import load_featurizer
from t2t_mtl.data.task import load_tasks
from tests.support.datasets import write_custom_task


def write_records_task(directory, train_rows, test_rows, **keys):
    """Write a task over two JSON Lines files, and return the task file's path."""
    train_content, test_content = ("\n".join(map(json.dumps, rows)) for rows in (train_rows, test_rows))
    return write_custom_task(directory, train_content, "rows.jsonl", test_content, **keys)


def build_choice_rows(indices):
    options = ["the cat", "a dog", "the cat sat", "mat"]
    return [
        {"question": f"where is thing {index}?", "options": options[: 2 + index % 3], "answer": index % 2}
        for index in indices
    ]


def write_choice_task(directory, train_rows=None, test_rows=None, **keys):
    defaults = {"kind": "multiple-choice", "inputs": ["question"], "choices": "options", "target": "answer"}
    train_rows = train_rows or build_choice_rows(range(12))
    test_rows = test_rows or build_choice_rows(range(100, 103))
    return write_records_task(directory, train_rows, test_rows, **defaults | keys)


def encode_test_set(task_path, source, **settings):
    """Return the evaluation set of the test split for the checkpoint `source`, and its featurizer."""
    config = EvaluateConfig(tasks=[task_path], model=source.location, **settings)
    [task] = load_tasks(config, ["test"])
    featurizer = load_featurizer([task], config, source)
    return EvaluationSet.from_split(task, "test", task.formats[0], None, featurizer, config), featurizer
