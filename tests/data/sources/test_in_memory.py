import datasets
import numpy as np
import pytest

import t2t_mtl
from tests.support.datasets import load_custom_task


def test_make_task_preserves_dataset_selection_and_class_order():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["2", "1"]))
    dataset = datasets.Dataset.from_dict({"text": list("abc"), "label": [0, 1, 1]}, features)
    task_path = t2t_mtl.make_task(
        "custom", kind="classification", inputs=["text"], target="label", train=dataset.select([2, 0])
    )
    task = load_custom_task(task_path)
    assert task.definition.classes == ["2", "1"]
    assert task.splits["train"].table.to_pydict() == {"text": ["c", "a"], "label": [1, 0]}


ROWS = [{"text": "a", "label": -1}, {"text": "b", "label": 1}]
TASK_KEYS = {"kind": "classification", "inputs": ["text"], "target": "label", "train": ROWS}


@pytest.mark.parametrize("prompts", [lambda row: row["text"], {"default": str.upper}], ids=["bare", "nested"])
def test_make_task_rejects_callable_prompt(prompts):
    with pytest.raises(t2t_mtl.UserError, match=r"prompts contains a .*Pass a template"):
        t2t_mtl.make_task("custom", **TASK_KEYS, prompts=prompts)


def test_make_task_accepts_label_mapping_and_unlabeled_test_rows():
    labels = {np.int64(-1): np.str_("bad"), 1: "good"}
    task = load_custom_task(t2t_mtl.make_task("custom", **TASK_KEYS, labels=labels, test=[{"text": "c"}]))
    assert task.definition.classes == ["bad", "good"]
    assert task.splits["train"].targets.tolist() == [0, 1]
    assert not task.splits["test"].is_labeled


def test_class_label_columns_match_classes_by_name():
    def build_dataset(names):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict({"text": [*names, "unlabeled"], "label": [0, 1, -1]}, features)

    tables = {"train": build_dataset(["neg", "pos"]), "test": build_dataset(["pos", "neg"])}
    task = load_custom_task(t2t_mtl.make_task("custom", **TASK_KEYS | tables, skip_bad_rows=True))
    assert task.splits["test"].table.to_pydict() == {"text": ["pos", "neg"], "label": [1, 0]}
    assert task.skipped_row_counts == {"train": 1, "test": 1}


@pytest.mark.parametrize("argument_name", ["data", "train"])
def test_make_task_maps_splits_of_dataset_dict(argument_name):
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")),
        meta={"tags": datasets.List(datasets.ClassLabel(names=["O", "B-PER", "B-LOC"]))},
    )

    def build_dataset(word, tag_id):
        return datasets.Dataset.from_list([{"tokens": [word], "meta": {"tags": [tag_id]}}], features)

    data = datasets.DatasetDict(
        train=build_dataset("Ann", 1), validation=build_dataset("Oslo", 2), test=build_dataset("Bo", -1)
    )
    keys = {"kind": "tagging", "inputs": ["tokens"], "target": "meta.tags", argument_name: data}
    task = load_custom_task(t2t_mtl.make_task("custom", **keys))
    assert task.definition.label_names == ["O", "B-PER", "B-LOC"]
    assert task.splits["dev"].table.to_pydict() == {"tokens": [["Oslo"]], "meta.tags": [[2]]}
    assert not task.splits["test"].is_labeled


def test_make_task_split_argument_replaces_that_of_data(caplog):
    data = {"train": ROWS, "test": ROWS, "validation_matched": ROWS[1:]}
    keys = TASK_KEYS | {"train": None, "test": data["validation_matched"]}
    assert len(load_custom_task(t2t_mtl.make_task("custom", data, **keys)).splits["test"]) == 1
    assert "validation_matched" not in caplog.text
    t2t_mtl.make_task("custom", data, **keys | {"test": None})
    assert "'validation_matched' are not used" in caplog.text


def test_make_task_rejects_data_without_known_split():
    with pytest.raises(t2t_mtl.UserError, match="data has the keys 'part1', and none is train"):
        t2t_mtl.make_task("custom", {"part1": ROWS}, **TASK_KEYS | {"train": None})


def test_make_task_reads_nested_records_from_a_generator():
    rows = ({"row": row} for row in ROWS)
    keys = TASK_KEYS | {"inputs": ["row.text"], "target": "row.label", "train": rows}
    assert load_custom_task(t2t_mtl.make_task("custom", **keys)).splits["train"].targets.tolist() == [0, 1]
