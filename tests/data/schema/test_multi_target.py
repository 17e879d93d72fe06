import numpy as np
import pandas as pd
import pytest

from t2t_mtl import TrainConfig
from t2t_mtl.data.task import load_tasks
from tests.support.datasets import load_custom_task, write_custom_task

MULTI_TARGET_KEYS = {"kind": None, "target": None, "targets": {"a": "classification", "b": "regression"}}


def get_row_ids_by_split(task):
    return {split: set(split_table.table["x"].to_pylist()) for split, split_table in task.splits.items()}


def test_shared_splits_exclude_held_out_rows_from_every_task(tmp_path):
    row_ids = np.arange(430)
    data_frame = pd.DataFrame(
        {
            "x": row_ids,
            "z": np.where(row_ids >= 400, 1, np.nan),
            "a": np.where(row_ids >= 100, row_ids % 2, np.nan),
            "b": np.where(row_ids < 400, row_ids / 7, np.nan),
        }
    )
    content = data_frame.to_csv(na_rep="NA")
    task_path = write_custom_task(tmp_path, content, inputs=["x", "z"], **MULTI_TARGET_KEYS)
    task_a, task_b = load_tasks(TrainConfig(tasks=[task_path]), ["train", "dev", "test"])
    assert task_a.name == "custom/a"
    assert task_b.name == "custom/b"
    assert task_a.definition.inputs == ["x", "z"]
    assert task_b.definition.inputs == ["x"]

    row_ids_a = get_row_ids_by_split(task_a)
    row_ids_b = get_row_ids_by_split(task_b)
    assert set().union(*row_ids_a.values()) == set(range(100, 430))
    assert len(row_ids_a["test"]) == pytest.approx(0.2 * 330, abs=3)
    assert len(row_ids_b["test"]) == pytest.approx(0.2 * 400, abs=3)
    assert row_ids_a["train"].isdisjoint(row_ids_b["dev"] | row_ids_b["test"])
    assert row_ids_b["train"].isdisjoint(row_ids_a["dev"] | row_ids_a["test"])


def test_target_masks_treat_na_as_no_label(tmp_path):
    content = "text,a,b\n1,yes,NA\n2,None,NA\n3,NA,1\n4,NA,2\n"
    task = load_custom_task(write_custom_task(tmp_path, content, **MULTI_TARGET_KEYS))
    assert task.definition.classes == ["None", "yes"]
    assert "'NA' in 'a' means no label, in 2 row(s)" in task.notes[0]
