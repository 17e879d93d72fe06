from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.task import load_tasks
from tests.support.datasets import load_custom_task, write_custom_task, write_parquet_task
from tests.support.splits import ALL_SPLITS, load_task_splits


def build_frame(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "text": [f"the cat sat {index}" for index in range(row_count)],
            "size": rng.normal(size=row_count).round(4),
            "label": rng.choice(["yes", "no"], row_count),
            "score": rng.normal(size=row_count).round(2),
        }
    )


def load_frame(directory, frame, **keys):
    return load_custom_task(write_custom_task(directory, frame.to_csv(index=False), **keys))


def get_sizes(splits):
    return {split: len(table) for split, table in splits.items()}


def assert_disjoint(splits, get_values):
    assert set(splits) == set(ALL_SPLITS)
    for first_table, second_table in combinations(splits.values(), 2):
        assert set(get_values(first_table.table)).isdisjoint(get_values(second_table.table))


def test_fully_specified_task_derives_a_fixed_dev_split_of_five_percent(tmp_path):
    task_path = write_parquet_task(tmp_path, {"row": range(410), "label": [0, 1] * 205})
    splits = load_task_splits(task_path, tmp_path)
    train_ids = splits["train"].table["row"].to_pylist()
    dev_ids = splits["dev"].table["row"].to_pylist()
    assert len(train_ids) == 389
    assert sorted(train_ids + dev_ids) == list(range(410))
    assert np.diff([0, *dev_ids, 410]).max() < 40
    assert load_task_splits(task_path, tmp_path, ["dev"])["dev"].fingerprint == splits["dev"].fingerprint


def test_fully_specified_task_derives_no_dev_split_from_few_rows(glue_directory):
    assert get_sizes(load_task_splits("glue/rte", glue_directory)) == {"train": 40, "test": 9}


@pytest.mark.parametrize("key", ["disjoint", "group"])
def test_fully_specified_task_keeps_each_patient_in_one_split(key, tmp_path):
    def build_columns(patient_ids):
        texts = [f"note {index} of {patient}" for index, patient in enumerate(patient_ids)]
        return {"text": texts, "patient": patient_ids, "label": np.arange(len(texts)) % 2}

    columns = build_columns(np.arange(600) % 60)
    keys = {"inputs": ["text"], "prompts": "{text}", key: "patient"}
    task_path = write_parquet_task(tmp_path, columns, build_columns(np.array([60, 61])), **keys)
    splits = load_task_splits(task_path, tmp_path)
    assert len(splits["dev"]) == 30
    assert_disjoint(splits, lambda table: table["patient"].to_pylist())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column", ["text", "size"])
def test_derived_splits_keep_copies_of_an_input_together(column, seed, tmp_path):
    frame = build_frame(200, seed).drop_duplicates("size")
    copies = frame.assign(text=frame["text"].str.upper().str.replace(" ", "  "))
    rows = pd.concat([frame, copies]).sample(frac=1, random_state=seed)
    splits = load_frame(tmp_path, rows, inputs=[column]).splits
    assert len(splits["test"]) == 80
    assert_disjoint(
        splits, lambda table: [" ".join(str(cell).lower().split()) for cell in table[column].to_pylist()]
    )


def test_derived_splits_keep_frequent_texts_together(tmp_path):
    splits = load_frame(tmp_path, pd.concat([build_frame(20)] * 20)).splits
    assert_disjoint(splits, lambda table: table["text"].to_pylist())


def test_derived_splits_keep_swapped_pairs_together(tmp_path):
    frame = build_frame(200).assign(other=[f"a dog ran {index}" for index in range(200)])
    rows = pd.concat([frame, frame.rename(columns={"text": "other", "other": "text"})])
    splits = load_frame(tmp_path, rows, inputs=["text", "other"]).splits
    assert_disjoint(splits, lambda table: table["text"].to_pylist())


@pytest.mark.parametrize("kind", ["span", "generation"])
def test_derived_splits_keep_the_questions_about_a_paragraph_together(kind, tmp_path):
    frame = build_frame().assign(
        paragraph=[f"the bird flew under the tree number {index // 5}" for index in range(400)], label="bird"
    )
    splits = load_frame(tmp_path, frame, inputs=["text", "paragraph"], kind=kind).splits
    assert get_sizes(splits) == {"train": 300, "dev": 20, "test": 80}
    assert_disjoint(splits, lambda table: table["paragraph"].to_pylist())


def test_squad_dev_shares_no_paragraph_with_train(reference_directory):
    splits = load_task_splits("decanlp/squad", reference_directory / "data")
    assert_disjoint(splits, lambda table: table["context"].to_pylist())


def test_derived_splits_divide_the_observations_of_a_small_design(tmp_path):
    frame = build_frame().assign(dose=np.arange(400) // 80, arm=["active drug", "placebo"] * 200)
    splits = load_frame(tmp_path, frame, inputs=["dose", "arm"]).splits
    assert get_sizes(splits) == {"train": 300, "dev": 20, "test": 80}
    assert len(splits["test"].table.group_by(["dose", "arm"]).aggregate([])) == 10


def test_derived_splits_are_equal_for_tasks_over_one_file(tmp_path):
    frame = build_frame()
    frame.loc[::7, "score"] = None
    copy_mask = frame["size"].duplicated(keep=False)
    assert copy_mask.any()
    task_keys = [
        {},
        {"target": "text", "inputs": ["size"], "kind": "generation"},
        {"target": "score", "inputs": ["text", "size"], "kind": "regression", "skip_bad_rows": True},
        {"target": None, "kind": None, "targets": {"score": "regression", "label": "classification"}},
    ]
    first_task, *other_tasks = (load_frame(tmp_path, frame, **keys) for keys in task_keys)
    for task in other_tasks:
        for split in ALL_SPLITS:
            # Only the rows that are copies for one of the tasks may differ.
            row_numbers = task.splits[split].row_numbers
            assert set(row_numbers[~copy_mask[row_numbers - 2]]) <= set(first_task.splits[split].row_numbers)


@pytest.mark.parametrize("seed", range(5))
def test_derived_splits_keep_every_class_in_train_and_proportions_of_a_sorted_file(seed, tmp_path):
    class_sizes = np.array([*np.random.default_rng(seed).integers(20, 200, 4), *[1] * 10])
    frame = build_frame(class_sizes.sum()).assign(label=np.repeat(list("abcdefghijklmn"), class_sizes))
    splits = load_frame(tmp_path, frame).splits
    assert len(set(splits["train"].targets)) == len(class_sizes)
    class_counts = np.bincount(splits["test"].targets, minlength=len(class_sizes))
    assert np.abs(class_counts - 0.2 * class_sizes).max() <= 2.5


def test_derived_splits_leave_all_rows_of_a_small_target_in_train(tmp_path):
    frame = build_frame()
    frame.loc[30:, "label"] = None
    keys = {"target": None, "kind": None, "targets": {"label": "classification", "score": "regression"}}
    task_path = write_custom_task(tmp_path, frame.to_csv(index=False), **keys)
    small_task, _ = load_tasks(TrainConfig(tasks=[task_path]), ALL_SPLITS)
    assert get_sizes(small_task.splits) == {"train": 30}


def test_derived_splits_reject_a_single_group(tmp_path):
    frame = build_frame().assign(site="a")
    with pytest.raises(UserError, match="all training rows have the same 'site'"):
        load_frame(tmp_path, frame, group="site")
    assert len(load_frame(tmp_path, frame, group="site", hold_out={"dev": 0, "test": 0}).splits) == 1


def test_inferred_keys_do_not_depend_on_held_out_rows(tmp_path):
    frame = build_frame()
    keys = {"target": "score", "kind": "regression", "inputs": ["text", "size"]}
    task = load_frame(tmp_path, frame, **keys)
    test_mask = frame["text"].isin(task.splits["test"].table["text"].to_pylist())
    frame.loc[test_mask, ["score", "size"]] *= 1000
    assert load_frame(tmp_path, frame, **keys).definition == task.definition


def test_number_grid_is_not_inferred_from_a_test_file(tmp_path):
    keys = {"target": "score", "kind": "regression", "source": {"test": "rows.csv"}}
    build_frame().to_csv(tmp_path / "rows.csv")
    task_path = write_custom_task(tmp_path, None, **keys)
    with pytest.raises(UserError, match="number grid must not be inferred"):
        load_custom_task(task_path)
    write_custom_task(tmp_path, None, labels={"low": 0, "high": 5, "step": 0.5}, **keys)
    assert len(load_custom_task(task_path).splits["test"]) == 400


@pytest.mark.parametrize("key", ["disjoint", "group"])
def test_input_that_recurs_in_every_group_does_not_prevent_the_division(key, tmp_path):
    frame = build_frame().assign(dialogue=np.arange(400) // 4)
    frame.loc[::4, "text"] = "hello"
    splits = load_frame(tmp_path, frame, **{key: "dialogue"}).splits
    assert get_sizes(splits) == {"train": 300, "dev": 15, "test": 60}
    assert_disjoint(splits, lambda table: table["text"].to_pylist())
    assert_disjoint(splits, lambda table: table["dialogue"].to_pylist())


@pytest.mark.parametrize("first_index", range(6))
def test_very_frequent_input_stays_in_train(first_index, tmp_path):
    frame = build_frame()
    frame.loc[first_index::2, "text"] = "ok"
    splits = load_frame(tmp_path, frame).splits
    assert "ok" in splits["train"].table["text"].to_pylist()
    assert_disjoint(splits, lambda table: table["text"].to_pylist())
