"""The options of a multiple-choice task, and the forms in which its target names one."""

import numpy as np
import pandas as pd
import pytest

from t2t_mtl import UserError
from tests.support.datasets import load_custom_task, write_custom_task
from tests.support.records import RECORD_FORMATS, load_record_task, load_task_in_format, read_prediction_rows

TASK_KEYS = {"kind": "multiple-choice", "inputs": ["text"], "choices": "options", "target": "label"}
OPTION_LISTS = [["nail", "pear"], ["plum", " saw", "axe"], ["glue", "tape", "fig"]]


def build_records(labels, option_lists=OPTION_LISTS):
    rows = enumerate(zip(labels, option_lists, strict=True))
    return [
        {"text": f"question {index}", "options": options, "label": label} for index, (label, options) in rows
    ]


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_choice_list_is_equal_in_every_format(record_format, tmp_path):
    table = load_task_in_format(tmp_path, build_records([1, 0, 2]), record_format, **TASK_KEYS).splits[
        "train"
    ]
    assert table.choices == OPTION_LISTS
    assert table.targets.tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("labels", "stated_format", "expected_format"),
    [
        (["1", "0.0", "2"], None, "index"),
        (["B", "(a)", "C."], None, "letter"),
        (["pear", "Plum", "fig"], None, "text"),
        ([2, 1, 3], "one-based", "one-based"),
    ],
)
def test_target_names_option_by_index_letter_or_text(labels, stated_format, expected_format, tmp_path):
    task = load_record_task(tmp_path, build_records(labels), **TASK_KEYS, answer_format=stated_format)
    assert task.splits["train"].targets.tolist() == [1, 0, 2]
    assert task.definition.answer_format == expected_format


@pytest.mark.parametrize(
    ("labels", "option_lists", "expected_indices_by_format"),
    [
        ([2, 1, 3], OPTION_LISTS, {"one-based": [1, 0, 2]}),
        ([1, 1, 2], OPTION_LISTS, {"index": [1, 1, 2], "one-based": [0, 0, 1]}),
        ([0, 1], [[1, 0], [1, 5]], {"index": [0, 1], "text": [1, 0]}),
        (["A", "B"], [["B", "A"], ["B", "O"]], {"letter": [0, 1], "text": [1, 0]}),
    ],
)
def test_ambiguous_target_requires_answer_format(labels, option_lists, expected_indices_by_format, tmp_path):
    records = build_records(labels, option_lists)
    hints = " or ".join(f"`answer_format: {name}`" for name in expected_indices_by_format)
    with pytest.raises(UserError, match=f"State it with {hints}"):
        load_record_task(tmp_path, records, **TASK_KEYS)
    for answer_format, expected_indices in expected_indices_by_format.items():
        task = load_record_task(tmp_path, records, **TASK_KEYS, answer_format=answer_format)
        assert task.splits["train"].targets.tolist() == expected_indices


def test_test_split_uses_answer_format_of_train(tmp_path):
    test_records = build_records([1], [["1", "7"]])
    task = load_record_task(tmp_path, build_records([1, 0, 2]), test_records, **TASK_KEYS)
    assert task.splits["test"].targets.tolist() == [1]


@pytest.mark.parametrize("label", [-1, "", None])
def test_withheld_targets_make_split_unlabeled(label, tmp_path):
    task = load_record_task(tmp_path, build_records([1, 0, 2]), build_records([label] * 3), **TASK_KEYS)
    assert not task.splits["test"].is_labeled
    assert task.splits["test"].choices == OPTION_LISTS


def test_choice_columns_keep_text_and_may_end_early(tmp_path):
    content = "text,a,b,c,label\none,1.50,None,,B\ntwo,007,2,3,C\n"
    task = load_custom_task(write_custom_task(tmp_path, content, **TASK_KEYS | {"choices": list("abc")}))
    assert task.splits["train"].choices == [["1.50", "None"], ["007", "2", "3"]]
    assert task.splits["train"].targets.tolist() == [1, 2]
    row = {"text": "three", "a": "x", "b": "y"}
    assert read_prediction_rows(task, [row]) == [row | {"c": None}]


@pytest.mark.parametrize("convert_list", [list, np.array])
def test_choice_list_is_parsed_from_pandas_csv(convert_list, tmp_path):
    option_lists = [["it's", 'a "b"', "c, d"], ["long option " * 5, "x\\y\n" * 20]]
    frame = pd.DataFrame(build_records(["C", "A"], map(convert_list, option_lists)))
    task = load_custom_task(write_custom_task(tmp_path, frame.to_csv(index=False), **TASK_KEYS))
    assert task.splits["train"].choices == option_lists


def test_choice_keys_match_target_in_each_row(tmp_path):
    def build_record(keys, label):
        choices = [{"label": key, "text": f"option {index}"} for index, key in enumerate(keys)]
        return {"question": {"stem": keys, "choices": choices}, "label": label}

    task = load_record_task(
        tmp_path,
        [build_record("ABC", "C"), build_record("1234", "1"), build_record("BA", "A")],
        kind="multiple-choice",
        inputs=["question.stem"],
        choices="question.choices.text",
        choice_keys="question.choices.label",
    )
    assert task.splits["train"].targets.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("options", "label", "expected_message"),
    [
        (["a", "b"], "E", "line 4: 'label' is 'E', which is not the letter of one of its options"),
        (["a"], "A", "line 4: 'options' is not a list of two or more options"),
        ("a or b", "A", "line 4: 'options' is not a list"),
        (["a", "", "c"], "A", "line 4: an option is empty"),
        (["a", "b"], None, "line 4: 'label' is empty"),
    ],
)
def test_invalid_choice_row_is_rejected_or_skipped(options, label, expected_message, tmp_path):
    records = build_records([*"BAC", label], [*OPTION_LISTS, options])
    with pytest.raises(UserError, match=expected_message):
        load_record_task(tmp_path, records, **TASK_KEYS)
    task = load_record_task(tmp_path, records, **TASK_KEYS, skip_bad_rows=True)
    assert task.splits["train"].targets.tolist() == [1, 0, 2]
    assert task.skipped_row_counts == {"train": 1}


@pytest.mark.parametrize(
    ("task_keys", "expected_message"),
    [
        ({"choices": None}, "needs `choices`"),
        ({"kind": "classification"}, "choices needs `kind: multiple-choice`"),
        ({"choices": ["options", "label"]}, "the target 'label' is also a choice"),
        ({"labels": ["a", "b"]}, "each example has its own choices"),
        ({"answer_format": "multi-hot"}, "does not apply to a multiple-choice task"),
        ({}, "is no option's index, letter or text"),
    ],
)
def test_invalid_choice_task_names_the_cause(task_keys, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_record_task(tmp_path, build_records(["north"] * 3), **TASK_KEYS | task_keys)


def test_constant_answer_index_is_noted(tmp_path):
    task = load_record_task(tmp_path, build_records("AAA"), **TASK_KEYS)
    assert any("same index in every row" in note for note in task.notes)
