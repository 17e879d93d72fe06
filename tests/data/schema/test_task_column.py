"""Selecting rows with `where`, and one task for each value of a `task_column`."""

import pytest

import t2t_mtl
from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.data.schema.task_routing import TaskRouter
from t2t_mtl.data.task import load_tasks
from tests.support.records import (
    build_state,
    load_record_task,
    read_columns,
    read_prediction_rows,
    write_record_task,
)

RECORDS = [
    {"prefix": "is late", "text": "a", "label": "yes"},
    {"prefix": "rate", "text": "b", "label": "1.5"},
    {"prefix": "Is Late", "text": "c", "label": "no"},
    {"prefix": "rate", "text": "d", "label": "3"},
]
TASK_KEYS = {"kind": "generation", "inputs": ["text"], "target": "label", "task_column": "prefix"}


def load_all_tasks(task_path):
    return load_tasks(TrainConfig(tasks=[task_path]), ["train", "dev", "test"])


@pytest.mark.parametrize(
    ("where", "expected_lines"),
    [
        ({"prefix": "is late"}, [1, 3]),
        ({"prefix": ["rate", "is late"], "text": ["a", "d"]}, [1, 4]),
        ({"prefix": None}, [5]),
        ({"checked": True}, [5]),
    ],
)
def test_where_selects_matching_rows(where, expected_lines, tmp_path):
    records = [*RECORDS, {"text": "e", "label": "x", "checked": True}]
    task = load_record_task(tmp_path, records, kind="generation", where=where)
    assert task.splits["train"].row_numbers.tolist() == expected_lines


def test_where_excludes_rows_from_class_inference_but_not_from_prediction(tmp_path):
    task = load_record_task(tmp_path, RECORDS, where={"prefix": "is late"})
    assert task.definition.classes == ["no", "yes"]
    assert len(read_prediction_rows(task, RECORDS)) == 4


def test_where_without_match_lists_the_values(tmp_path):
    with pytest.raises(UserError, match=r"no row that matches .* 'prefix' has 'is late', 'rate'"):
        load_record_task(tmp_path, RECORDS, where={"prefix": "late"})


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_task_column_defines_one_task_per_value(is_in_memory, tmp_path):
    task_path = write_record_task(tmp_path, RECORDS, RECORDS[1:2], **TASK_KEYS)
    if is_in_memory:
        task_path = t2t_mtl.make_task("custom", train=RECORDS, test=RECORDS[1:2], **TASK_KEYS)
    late_task, rate_task = load_all_tasks(task_path)
    assert (late_task.name, rate_task.name) == ("custom/is_late", "custom/rate")
    assert read_columns(late_task) == {"text": ["a", "c"], "label": ["yes", "no"]}
    assert "test" not in late_task.splits
    assert read_columns(rate_task, "test") == {"text": ["b"], "label": ["1.5"]}


def test_task_column_takes_kind_by_value(tmp_path):
    kinds = {"rate": "regression", "is late": "classification"}
    rate_task, late_task = load_all_tasks(write_record_task(tmp_path, RECORDS, **TASK_KEYS | {"kind": kinds}))
    assert rate_task.splits["train"].targets.tolist() == [1.5, 3]
    assert late_task.splits["train"].targets.tolist() == [1, 0]


def test_task_column_names_are_safe_distinct_and_independent_of_order(tmp_path):
    def resolve_names(values):
        records = [{"prefix": value, "text": "a", "label": "b"} for value in values]
        tasks = resolve_tasks([write_record_task(tmp_path, records, **TASK_KEYS)])
        return {task.where["prefix"][0]: task.name.removeprefix("custom/") for task in tasks}

    values = ["../up", "C++", "C#", "?", "x" * 300, "translate: en::de", "要約"]
    names = resolve_names(values)
    assert len(set(names.values())) == len(values)
    assert all(name.replace("_", "").isalnum() and len(name) < 70 for name in names.values())
    assert names == resolve_names(values[::-1])


@pytest.mark.parametrize(
    ("records", "test_records", "expected_message"),
    [
        (
            RECORDS,
            [RECORDS[0] | {"prefix": "sum"}],
            "line 1: 'prefix' is 'sum', and the first split has only",
        ),
        ([*RECORDS, {"text": "e", "label": "x"}], None, "line 5: 'prefix' is empty"),
        ([RECORDS[0] | {"prefix": index} for index in range(501)], None, "more than the limit of 500 values"),
    ],
    ids=["unknown", "empty", "limit"],
)
def test_task_column_rejects_row_without_task(records, test_records, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        resolve_tasks([write_record_task(tmp_path, records, test_records, **TASK_KEYS)])


def test_prefix_input_without_task_column_is_noted(tmp_path):
    task = load_record_task(tmp_path, RECORDS[:2] * 2, kind="generation", inputs=["prefix", "text"])
    assert any("`task_column: prefix`" in note for note in task.notes)


def test_input_reader_skips_rows_of_other_tasks(tmp_path):
    _, rate_task = load_all_tasks(write_record_task(tmp_path, RECORDS, **TASK_KEYS))
    assert read_prediction_rows(rate_task, RECORDS) == [{"text": "b"}, {"text": "d"}]
    assert read_prediction_rows(rate_task, [{"text": "z"}]) == [{"text": "z"}]
    with pytest.raises(UserError, match="all rows belong to other tasks"):
        read_prediction_rows(rate_task, RECORDS[:1])


def test_task_router_assigns_each_row_to_its_task(tmp_path):
    states = list(map(build_state, load_all_tasks(write_record_task(tmp_path, RECORDS, **TASK_KEYS))))
    [parts] = TaskRouter(states, RECORDS).read_chunks()
    assert [(part.task_state, part.indices.tolist()) for part in parts] == [
        (states[0], [0, 2]),
        (states[1], [1, 3]),
    ]
    assert parts[1].split_table.table["text"].to_pylist() == ["b", "d"]
    with pytest.raises(
        UserError, match="row 1: 'prefix' is 'sum', and the model's tasks have 'is late', 'rate'"
    ):
        list(TaskRouter(states, [{"prefix": "sum", "text": "a"}]).read_chunks())
