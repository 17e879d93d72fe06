"""An input that lost its values is an error in every split, and in every chunk of the rows to predict."""

import json

import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.schema.input_reader import InputReader
from t2t_mtl.data.tables import base
from t2t_mtl.data.task import build_task_state, load_tasks
from tests.support.datasets import load_custom_task, write_custom_task

INPUT_NAMES = ["text", "size"]


def build_csv(sizes):
    return "text,size,label\n" + "".join(f"t{index},{size},{index % 2}\n" for index, size in enumerate(sizes))


def write_task(directory, train_sizes, test_sizes=(1, 2), **overrides):
    return write_custom_task(
        directory, build_csv(train_sizes), test_content=build_csv(test_sizes), inputs=INPUT_NAMES, **overrides
    )


def build_state(task_path):
    return build_task_state(load_custom_task(task_path), TrainConfig(tasks=[task_path]))


def count_rows(task_state, sizes, allow_empty=()):
    rows = ({"text": "t", "size": size} for size in sizes)
    return sum(len(table) for _, table in InputReader(task_state, rows, allow_empty).read_chunks())


@pytest.mark.parametrize(
    ("train_sizes", "test_sizes", "file_name"),
    [([1, 2], ["", "NA"], "test_rows.csv"), (["", ""], [1, 2], "rows.csv")],
)
def test_split_with_empty_input_is_rejected_unless_allowed(train_sizes, test_sizes, file_name, tmp_path):
    message = rf"/{file_name}: the column 'size' is empty in every row.*`allow_empty: \[size\]`"
    with pytest.raises(UserError, match=message):
        load_custom_task(write_task(tmp_path, train_sizes, test_sizes))
    task = load_custom_task(write_task(tmp_path, train_sizes, test_sizes, allow_empty=["size"]))
    assert len(task.splits["test"]) == 2


def test_sparse_input_may_be_empty_while_that_is_plausible(tmp_path):
    task_path = write_task(tmp_path, [1, ""] * 10, [""] * 5)
    task_state = build_state(task_path)
    [task] = load_tasks(TrainConfig(tasks=[task_path]), ["test"], {"custom": task_state})
    assert task.splits["test"].table["size"].null_count == 5
    assert count_rows(task_state, [1] + [None] * 300) == 301
    with pytest.raises(UserError, match="empty in every row"):
        count_rows(task_state, [None] * 10)


@pytest.mark.parametrize("chunk_row_count", [7, 1000])
def test_input_reader_rejects_long_empty_run_for_any_chunk_size(chunk_row_count, tmp_path, monkeypatch):
    task_state = build_state(write_task(tmp_path, [1, 2]))
    monkeypatch.setattr(base, "CHUNK_ROW_COUNT", chunk_row_count)
    assert count_rows(task_state, [1, *[None] * 100, 1, None]) == 103
    sizes = [1, *[None] * 101, 1]
    with pytest.raises(UserError, match=r"'size' is empty in row 102 and the 100 .*--allow-empty size"):
        count_rows(task_state, sizes)
    assert count_rows(task_state, sizes, allow_empty=["size"]) == 103


def test_input_reader_accepts_single_row_with_missing_value(tmp_path):
    assert count_rows(build_state(write_task(tmp_path, [1, 2])), [None]) == 1


def test_key_renamed_midway_is_rejected(tmp_path):
    records = [{"text" if index < 3 else "body": "t", "label": index % 2} for index in range(6)]
    task_path = write_custom_task(tmp_path, "\n".join(map(json.dumps, records)), "rows.jsonl")
    with pytest.raises(
        UserError, match="'text' is empty in all the records that have the key 'body' instead"
    ):
        load_custom_task(task_path)
