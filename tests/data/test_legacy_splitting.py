"""The expected fingerprints are those that release 0.3.0 computes for the same tables."""

import numpy as np
import pandas as pd
import pytest

from t2t_mtl import TrainConfig
from t2t_mtl.data.task import load_tasks
from tests.support.datasets import write_custom_task, write_parquet_task
from tests.support.splits import ALL_SPLITS

MULTI_TARGET_KEYS = {
    "kind": None,
    "target": None,
    "targets": {"some": "classification", "score": "regression"},
}


def build_frame():
    rows = np.arange(500)
    return pd.DataFrame(
        {
            "text": [f"the cat {row}" for row in rows],
            "person": [f"p{row * 7 % 61}" for row in rows],
            "label": np.where(rows % 5, "yes", "no"),
            "some": np.where(rows % 3, np.where(rows % 4, "yes", "no"), None),
            "score": rows * 37 % 101 / 4,
        }
    )


def compute_fingerprints(task_path, data_directory):
    config = TrainConfig(tasks=[task_path], data_dir=data_directory)
    task, *_ = load_tasks(config.copy_with_protocols(protocol=1, model_protocol=1), ALL_SPLITS)
    return " ".join(task.splits[split].fingerprint[:8] for split in ALL_SPLITS)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "ff5b5f5a 5da4acee 93833418"),
        ({"disjoint": "person", "hold_out": {"dev": 0.15}}, "b47d5b05 690cde42 cca5ad9c"),
        ({"kind": "regression", "target": "score"}, "f2689bce 9db22408 83d9b930"),
        ({"kind": "generation", "group": "person"}, "c8e3ce1e 441e0dfe abd7827b"),
        (MULTI_TARGET_KEYS, "b5a16096 4fa8b8e0 4337bd24"),
        (MULTI_TARGET_KEYS | {"group": "person"}, "69f7e60e 1061176e cc6f63cc"),
    ],
)
def test_legacy_splits_of_a_file_are_unchanged(keys, expected, tmp_path):
    task_path = write_custom_task(tmp_path, build_frame().to_csv(index=False), **keys)
    assert compute_fingerprints(task_path, tmp_path) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, "692777de b95c04ec bd99d323"), ({"group": "person"}, "aeee6674 b19ab7db bd99d323")],
)
def test_legacy_splits_of_a_fully_specified_task_are_unchanged(keys, expected, tmp_path):
    columns = build_frame()[["text", "person"]].assign(label=np.arange(500) % 2).to_dict("list")
    assert compute_fingerprints(write_parquet_task(tmp_path, columns, **keys), tmp_path) == expected
