"""A mark for "no label" means the same in every column, and each hint about one works."""

import re

import pytest
import yaml

from t2t_mtl import UserError
from tests.support.datasets import load_custom_task, write_custom_task


def build_csv(*labels):
    return "text,label\n" + "".join(f"row {index},{label}\n" for index, label in enumerate(labels))


def load_with_hint(directory, content, key, **overrides):
    """Load a task that must fail, then load it with the value that the error suggests for `key`."""
    with pytest.raises(UserError) as error:
        load_custom_task(write_custom_task(directory, content, **overrides))
    [hint] = re.findall(f"`({key}: .*?)`", str(error.value))
    return load_custom_task(write_custom_task(directory, content, **overrides | yaml.safe_load(hint)))


@pytest.mark.parametrize("marker", ["NA", "?", "nan", "#N/A", "#REF!"])
@pytest.mark.parametrize("labels", [["0", "1"], ["early", "late"]], ids=["numbers", "words"])
def test_marker_is_skipped_or_kept_as_hinted(labels, marker, tmp_path):
    content = build_csv(*labels, marker)
    task = load_with_hint(tmp_path, content, "skip_bad_rows")
    assert task.definition.classes == labels
    assert task.skipped_row_counts == {"train": 1}
    assert set(load_with_hint(tmp_path, content, "no_label").definition.classes) == {*labels, marker}


@pytest.mark.parametrize(
    ("cells", "labels"),
    [(["a", "b", -1], None), (["a", "b", "-1.0"], ["a", "b"]), ([0, 1, -1], ["a", "b"])],
)
def test_minus_one_is_skipped_where_it_is_no_class(cells, labels, tmp_path):
    task = load_with_hint(tmp_path, build_csv(*cells), "skip_bad_rows", labels=labels)
    assert task.splits["train"].targets.tolist() == [0, 1]


def test_listed_label_is_no_marker(tmp_path):
    task_path = write_custom_task(tmp_path, build_csv("EU", "NA", -1), labels=["-1", "EU", "NA"])
    assert load_custom_task(task_path).splits["train"].targets.tolist() == [1, 2, 0]


@pytest.mark.parametrize("kind", ["classification", "regression", "generation"])
def test_no_label_key_skips_and_counts_rows(kind, tmp_path):
    task = load_custom_task(write_custom_task(tmp_path, build_csv(0, "-99.0", 1), kind=kind, no_label=-99))
    assert task.splits["train"].table["text"].to_pylist() == ["row 0", "row 2"]
    assert task.skipped_row_counts == {"train": 1}


@pytest.mark.parametrize("skip_bad_rows", [False, True])
def test_signed_cells_are_mapped_to_labels_as_hinted(skip_bad_rows, tmp_path):
    labels = ["negative", "neutral", "positive"]
    task = load_with_hint(tmp_path, build_csv(1, -1, 0), "labels", labels=labels, skip_bad_rows=skip_bad_rows)
    assert task.definition.classes == labels
    assert task.splits["train"].targets.tolist() == [2, 0, 1]


def test_label_mapping_merges_cells_and_rejects_others(tmp_path):
    labels = {"default": {1: "bad", 2: "bad", 5: "good"}, "short": ["b", "g"]}
    task = load_custom_task(write_custom_task(tmp_path, build_csv(5, "2.0", 1), labels=labels))
    assert task.splits["train"].targets.tolist() == [1, 0, 0]
    with pytest.raises(UserError, match="line 3: the label '0' is not among the task's labels '1', '2', '5'"):
        load_custom_task(write_custom_task(tmp_path, build_csv(5, 0, 1), labels=labels))


@pytest.mark.parametrize("test_content", ["text\nrow 7\nrow 8", build_csv("", "")], ids=["absent", "empty"])
@pytest.mark.parametrize("kind", ["classification", "regression", "generation", "span"])
def test_test_split_without_labels_keeps_its_rows(kind, test_content, tmp_path):
    task = load_custom_task(
        write_custom_task(tmp_path, build_csv(0, 1), kind=kind, test_content=test_content)
    )
    assert len(task.splits["test"]) == 2
    assert not task.splits["test"].is_labeled
    assert "predicted and not scored" in task.notes[0]


def test_dev_split_without_labels_is_rejected(tmp_path):
    source = {"train": "rows.csv", "dev": "test_rows.csv"}
    task_path = write_custom_task(tmp_path, build_csv(0, 1), test_content=build_csv("", ""), source=source)
    with pytest.raises(UserError, match="cannot be the dev split"):
        load_custom_task(task_path)


def test_empty_answer_is_kept_as_hinted(tmp_path):
    task = load_with_hint(tmp_path, build_csv("row", ""), "span", kind="span", span={"context": "text"})
    assert task.splits["train"].references == [["row"], [""]]
