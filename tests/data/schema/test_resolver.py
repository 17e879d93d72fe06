"""The keys that a minimal task file omits are inferred from its training rows."""

import pytest

import t2t_mtl
from t2t_mtl import TasksConfig, TrainConfig, UserError
from t2t_mtl.data.task import build_task_state, load_tasks
from tests.support.datasets import load_custom_task, write_custom_task, write_split


def build_csv(*labels):
    return "text;label\n" + "".join(f"row {index};{label}\n" for index, label in enumerate(labels))


def render_examples(task_path, **settings):
    examples = t2t_mtl.tasks(TasksConfig(action="show", tasks=[task_path], **settings))
    return [(example["input"], example["target"]) for example in examples]


@pytest.mark.parametrize(
    ("cells", "expected_classes", "expected_ids"),
    [
        (["Spam", "ham", " spam", "spam", "HAM ", "ham"], ["ham", "spam"], [1, 0, 1, 1, 0, 0]),
        (["10", "9", "9,0", "-1"], ["-1", "9", "10"], [2, 1, 1, 0]),
        (["a.", "a", "a", "\uff42", "b", "b"], ["a", "b"], [0, 0, 0, 1, 1, 1]),
        (["churn", "no churn"], ["no churn", "churn"], [1, 0]),
        (["none", "hate"], ["hate", "none"], [1, 0]),
        (["+", "-"], ["+", "-"], [0, 1]),
        (["1", "10,000", "1,000", "10"], ["1", "10", "1,000", "10,000"], [0, 3, 2, 1]),
        (["1", "1.000", "1.0"], ["1", "1.000"], [0, 1, 0]),
        (["3,12", "3.12", "3.1", "3.10"], ["3,12", "3.1", "3.10", "3.12"], [0, 3, 1, 2]),
        (["+1", "-1", "+1", "1"], ["-1", "+1"], [1, 0, 1, 1]),
        (["10²", "102", "Maße", "Masse"], ["102", "10²", "Masse", "Maße"], [1, 0, 3, 2]),
        (["Señor", "Sen\u0303or", "Señor", "x"], ["Señor", "x"], [0, 0, 0, 1]),
    ],
)
def test_class_inference_merges_and_sorts_labels(cells, expected_classes, expected_ids, tmp_path):
    task = load_custom_task(write_custom_task(tmp_path, build_csv(*cells)))
    assert task.definition.classes == expected_classes
    assert task.splits["train"].targets.tolist() == expected_ids


@pytest.mark.parametrize(
    ("cells", "labels", "expected_ids"),
    [
        (["Yes", "no"], ["yes", "no"], [0, 1]),
        (["1", "0"], ["bad", "good"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["1", "2"], ["1", "2"], [0, 1]),
    ],
)
def test_explicit_labels_match_names_or_class_ids(cells, labels, expected_ids, tmp_path):
    task = load_custom_task(write_custom_task(tmp_path, build_csv(*cells), labels=labels))
    assert task.splits["train"].targets.tolist() == expected_ids


def test_codes_that_differ_in_case_need_explicit_labels(tmp_path):
    content = build_csv("AA", "Aa", "aa", "aa")
    with pytest.raises(UserError, match=r"`labels: \[AA, Aa, aa\]`.*`labels: \[aa\]`"):
        load_custom_task(write_custom_task(tmp_path, content))
    task = load_custom_task(write_custom_task(tmp_path, content, labels=["AA", "Aa", "aa"]))
    assert task.splits["train"].targets.tolist() == [0, 1, 2, 2]


def test_cumulative_quantity_is_no_date_serial_number(tmp_path):
    task_path = write_custom_task(
        tmp_path, "sales_to_date,label\n45122,a\n45123,b\n", inputs=["sales_to_date"]
    )
    assert load_custom_task(task_path).splits["train"].table["sales_to_date"].to_pylist() == [45122, 45123]


def test_label_minus_one_marks_split_as_unlabeled(tmp_path):
    task_path = write_custom_task(tmp_path, build_csv("a", "b"), test_content=build_csv(-1, -1))
    assert not load_custom_task(task_path).splits["test"].is_labeled


def test_label_minus_one_is_a_class_if_train_contains_it(tmp_path):
    task_path = write_custom_task(tmp_path, build_csv(-1, 1), test_content=build_csv(-1, -1))
    test_split = load_custom_task(task_path).splits["test"]
    assert test_split.is_labeled
    assert test_split.targets.tolist() == [0, 0]


INVALID_TASKS = [
    (build_csv("spam", "Spam"), {}, "'label' has the single class 'spam'"),
    (
        build_csv("a", "b"),
        {"test_content": build_csv("a", "c"), "skip_bad_rows": True},
        "test_rows.csv, line 3: the label 'c' is not in the training rows",
    ),
    (
        build_csv("a", "b"),
        {"test_content": build_csv("a", -1)},
        "line 3: 'label' is '-1', which means no label",
    ),
    (build_csv("a", "c"), {"labels": ["a", "b"]}, "line 3: the label 'c' is not among the task's labels"),
    (build_csv(0, 1, "NA"), {}, "line 4: 'label' is 'NA', which means no label"),
    (build_csv(*range(1001)), {}, "1,001 distinct labels, and the limit is 1,000"),
    (build_csv(1, 2, "high"), {"kind": "regression"}, "line 4: 'label' is 'high', which is not a number"),
    (build_csv(1, 2, "nan"), {"kind": "regression"}, "line 4: 'label' is 'nan', which means no label"),
    (build_csv(1, 2, "inf"), {"kind": "regression"}, "line 4: 'label' is 'inf', which is not a number"),
    (build_csv(2, 2.0), {"kind": "regression"}, "the single value '2'"),
    (build_csv("x", "y"), {"kind": "span"}, "no input contains the text of 'label'"),
    (None, {}, "There is no file .*rows.csv"),
    (build_csv(1, 2), {"source": {"trian": "rows.csv"}}, "'source.trian' is not a known key"),
    (build_csv(1, 2), {"prompts": "{text.__class__}"}, "'text.__class__', which is not among the inputs"),
    (build_csv(1, 2), {"metrics": ["evaluate:someone/metric"]}, "may not download third-party code"),
]


@pytest.mark.parametrize(
    ("train_content", "overrides", "message"), INVALID_TASKS, ids=[message for _, _, message in INVALID_TASKS]
)
def test_resolver_rejects_invalid_task(train_content, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_custom_task(write_custom_task(tmp_path, train_content, **overrides))


@pytest.fixture
def mixed_types_task_path(tmp_path):
    content = (
        "Q1: how?,zip,{age},density,label\n{text},01234,30,0.99781,a\n,99999,,0.99914,b\nfine,10115,50,1,a\n"
    )
    return write_custom_task(tmp_path, content, inputs=["Q1: how?", "zip", "age", "density"])


def test_default_prompt_renders_every_column_type(mixed_types_task_path):
    assert render_examples(mixed_types_task_path, rows=2) == [
        ("custom Q1: how?: {text} zip: 01234 age: 30 density: 0.99781", "a"),
        ("custom zip: 99999 age: missing density: 0.99914", "b"),
    ]


@pytest.mark.parametrize(
    ("prompt_style", "expected_input"),
    [
        ("canonical", " 99999 missing 0.99914"),
        ("integers", "custom zip: 99999 age: missing density: 1"),
        ("bins", "custom zip: 99999 age: missing density: 5"),
        ("sentence", "Q1: how? is missing, zip is 99999, age is missing, density is 0.99914. What is label?"),
    ],
)
def test_inferred_prompt_style_renders_missing_values(prompt_style, expected_input, mixed_types_task_path):
    second_input, _ = render_examples(mixed_types_task_path, prompt_style=prompt_style)[1]
    assert second_input == expected_input


@pytest.mark.parametrize(
    "cells",
    [
        ["3.9", "3.10", "3.1", "3.11"],
        ["3.10", "3.20"],
        ["+49", "+1", "33"],
        ["0.0001", "0.0005", "0.003", "0.25", "12.75", "80.01", "250.55", "999.99"],
    ],
    ids=["versions", "written-zeros", "dialing-codes", "doses"],
)
def test_default_prompt_renders_cells_as_written(cells, tmp_path):
    content = "text,label\n" + "".join(f"{cell},{index % 2}\n" for index, cell in enumerate(cells))
    examples = render_examples(write_custom_task(tmp_path, content), rows=len(cells))
    assert [text for text, _ in examples] == [f"custom text: {cell}" for cell in cells]


@pytest.mark.parametrize(
    ("style", "expected_texts"),
    [
        ("{text}", ["0.0032", "2.5", "-1e-20"]),
        ({"default": {"template": "{text}", "digits": 2}}, ["0.00", "2.50", "0.00"]),
    ],
    ids=["inferred", "stated"],
)
def test_small_test_values_keep_two_digits_unless_digits_is_stated(style, expected_texts, tmp_path):
    test_content = "text,label\n0.00321,a\n2.5,b\n-1e-20,a"
    task_path = write_custom_task(tmp_path, "text,label\n1,a\n7,b", test_content=test_content, prompts=style)
    assert [text for text, _ in render_examples(task_path, split="test")] == expected_texts


def test_changed_template_keeps_trained_precision(tmp_path):
    content = "text,label\n0.0123,a\n0.0124,b\n"
    trained_task = load_custom_task(write_custom_task(tmp_path, content))
    settings = TrainConfig(tasks=[write_custom_task(tmp_path, content, prompts="dose {text}")])
    [task] = load_tasks(settings, ["train"], {"custom": build_task_state(trained_task, settings)})
    assert task.formats[0].prompt.format_cells(task.splits["train"].table)[0] == {"text": "0.0123"}


@pytest.mark.parametrize("first_cell", ["45122", "2023-07-15"])
def test_date_serial_number_is_rejected_unless_typed_as_number(first_cell, tmp_path):
    content = f"order_date,label\n{first_cell},a\n45123,b\n"
    with pytest.raises(UserError, match=r"serial number of a date.*types: \{order_date: number"):
        load_custom_task(write_custom_task(tmp_path, content, inputs=["order_date"]))
    content = content.replace(first_cell, "45122")
    task_path = write_custom_task(tmp_path, content, inputs=["order_date"], types={"order_date": "number"})
    assert load_custom_task(task_path).splits["train"].table["order_date"].to_pylist() == [45122, 45123]


def test_type_inference_reports_numbers_with_units_as_text(tmp_path):
    task = load_custom_task(write_custom_task(tmp_path, "text,label\n$12.50,a\n7 kg,b\n"))
    assert task.definition.types == {"text": "text"}
    assert "'text' is read as text" in task.notes[0]


def test_span_task_infers_context_and_parses_reference_lists(tmp_path):
    content = (
        '{"q": "who sat there?", "p": "a cat", "label": "cat", "all": ["cat", "a cat"]}\n'
        '{"q": "who?", "p": "a dog", "label": "dog"}'
    )
    task = load_custom_task(
        write_custom_task(tmp_path, content, "rows.jsonl", kind="span", inputs=["q", "p"], references="all")
    )
    assert task.definition.span.context == "p"
    assert task.splits["train"].references == [["cat", "a cat"], ["dog"]]


@pytest.mark.parametrize(
    ("row_count", "overrides", "expected_sizes"),
    [
        (30, {}, {"train": 30}),
        (100, {}, {"train": 80, "test": 20}),
        (400, {}, {"train": 300, "dev": 20, "test": 80}),
        (400, {"test_content": build_csv("a")}, {"train": 380, "dev": 20, "test": 1}),
        (40, {"hold_out": {"dev": 0.25, "test": 0}}, {"train": 30, "dev": 10}),
    ],
)
def test_derived_splits_have_expected_sizes_for_any_seed(row_count, overrides, expected_sizes, tmp_path):
    labels = ["a", "b"] * (row_count // 2)
    task_path = write_custom_task(tmp_path, build_csv(*labels), **overrides)
    task = load_custom_task(task_path)
    reseeded_task = load_custom_task(task_path, seed=1)
    assert {split: len(split_table) for split, split_table in task.splits.items()} == expected_sizes
    assert task.splits["train"].fingerprint == reseeded_task.splits["train"].fingerprint


def test_derived_splits_keep_disjoint_values_in_one_split(tmp_path):
    content = "text,person,label\n" + "".join(f"t,p{index % 50},{index % 3}\n" for index in range(300))
    splits = load_custom_task(write_custom_task(tmp_path, content, disjoint="person")).splits
    person_counts = [len(split_table.table["person"].unique()) for split_table in splits.values()]
    assert len(person_counts) == 3
    assert sum(person_counts) == 50


@pytest.mark.parametrize(
    "overrides",
    [{}, {"prompts": "custom text: {text}", "labels": ["bad", "good"], "metrics": ["f1"]}],
    ids=["minimal", "fully-specified"],
)
def test_hub_task_accepts_string_labels(overrides, tmp_path):
    columns = {"text": ["x", "y"], "label": ["good", "bad"]}
    write_split(tmp_path, "custom", "train", columns, repository="repository")
    source = {"hub": "example/repository", "config": "custom", "train": "train"}
    task_path = write_custom_task(tmp_path, None, source=source, **overrides)
    examples = render_examples(task_path, data_dir=tmp_path)
    assert examples == [("custom text: x", "good"), ("custom text: y", "bad")]


def test_additional_test_set_inherits_keys_of_parent_task(tmp_path):
    parent_path = write_custom_task(tmp_path, build_csv("a", "b", "c"))
    child_path = write_custom_task(
        tmp_path, build_csv("c"), "child.csv", name="child", trained_as="custom", source={"test": "child.csv"}
    )
    child_task, parent_task = load_tasks(TrainConfig(tasks=[child_path, parent_path]), ["train", "test"])
    assert child_task.definition.prompts == parent_task.definition.prompts
    assert child_task.splits["test"].targets.tolist() == [2]
