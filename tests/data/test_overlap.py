import pandas as pd
import pyarrow as pa
import pytest

import t2t_mtl
from t2t_mtl import TasksConfig, TrainConfig, UserError
from t2t_mtl.data.audit import find_leaks
from t2t_mtl.data.example_keys import compute_input_keys
from t2t_mtl.data.task import load_tasks
from tests.support.datasets import write_custom_task
from tests.support.splits import ALL_SPLITS


def format_pairs(indices, *, is_disguised=False):
    """Return a CSV file of sentence pairs. Disguised pairs differ in order, letter case and spacing."""
    lines = ["first,second,label"]
    for index in indices:
        first, second = f"the café sat {index}.", f"a dog ran {index}."
        if is_disguised:
            first, second = second.upper(), first.upper().replace(".", " .")
        lines.append(f"{first},{second},{index % 2}")
    return "\n".join(lines)


@pytest.fixture
def task_paths(tmp_path):
    """Return two tasks. `a` trains on 5 test pairs of `b`, and `b` on 3 test pairs of `a`."""
    keys = {"inputs": ["first", "second"]}
    a_train = format_pairs(range(30))
    b_train = format_pairs(range(107, 140), is_disguised=True)
    b_test = format_pairs(range(25, 35), is_disguised=True)
    return [
        write_custom_task(tmp_path, a_train, "a.csv", format_pairs(range(100, 110)), "a", **keys),
        write_custom_task(tmp_path, b_train, "b.csv", b_test, "b", **keys),
    ]


def load_train_splits(task_paths, **settings):
    return [task.splits["train"] for task in load_tasks(TrainConfig(tasks=task_paths, **settings), ["train"])]


def test_input_keys_are_stable_and_distinguish_columns_of_numbers_and_categories():
    def compute_keys(**columns):
        return compute_input_keys(pa.table(columns)).tolist()

    answers = pa.array(["yes", "no"], pa.large_string())
    assert len(set(compute_keys(x=[1, 2], y=[2, 1]))) == 2
    assert len(set(compute_keys(x=answers, y=answers[::-1]))) == 2
    assert compute_keys(x=[1, 0], y=[2, None]) == compute_keys(y=[2.0, None], x=[1.0, -0.0])
    # Stored runs hold these values.
    assert compute_keys(x=answers) + compute_keys(x=[1.5]) == [
        0xA6F0C87B8C04592D,
        0xAD5B32C32BD03E05,
        0x65B05345C9197F6,
    ]


def test_load_tasks_leaves_out_and_counts_the_examples_that_another_task_scores(task_paths):
    task_a, task_b = load_tasks(TrainConfig(tasks=task_paths), ALL_SPLITS)
    assert task_a.splits["train"].table["second"].to_pylist() == [f"a dog ran {row}." for row in range(25)]
    assert len(task_b.splits["train"]) == 30
    assert len(task_a.splits["test"]) == len(task_b.splits["test"]) == 10
    assert (task_a.overlap_counts, task_b.overlap_counts) == ({"b": 5}, {"a": 3})
    assert not find_leaks([task_a, task_b], "test")


@pytest.mark.parametrize("train_limit", [None, 10])
def test_baseline_trains_on_the_rows_of_the_joint_run(task_paths, train_limit):
    joint_splits = load_train_splits(task_paths, train_limit=train_limit)
    for task_path, joint_split in zip(task_paths, joint_splits, strict=True):
        [split] = load_train_splits([task_path], exclude_overlap_with=task_paths, train_limit=train_limit)
        assert split.fingerprint == joint_split.fingerprint
        assert len(split) == (train_limit or len(joint_split))


def test_keep_overlap_keeps_and_reports_the_examples(task_paths):
    records = t2t_mtl.tasks(
        TasksConfig(action="audit", tasks=task_paths, family="numeric", keep_overlap=True)
    )
    assert [record["rows"]["train"] for record in records] == [30, 33]
    assert [record["overlap"] for record in records] == [{"b": 5}, {"a": 3}]
    tasks = load_tasks(TrainConfig(tasks=task_paths, keep_overlap=True), ALL_SPLITS)
    assert find_leaks(tasks, "test")[0] == "5 training examples of a are test examples of b"


def test_load_tasks_leaves_out_rows_of_one_file_that_tasks_divide_differently(tmp_path):
    rows = range(300)
    frame = pd.DataFrame(
        {
            "text": [f"the cat {row}" for row in rows],
            "other": [f"a dog {row}" for row in rows],
            "person": [row // 10 for row in rows],
            "label": [row % 2 for row in rows],
        }
    )
    task_paths = [
        write_custom_task(tmp_path, frame.to_csv(), name="a", disjoint="person"),
        write_custom_task(tmp_path, None, name="b", inputs=["other"]),
    ]
    tasks = load_tasks(TrainConfig(tasks=task_paths), ALL_SPLITS)
    for task, other_task in (tasks, tasks[::-1]):
        held_out_rows = {*other_task.splits["dev"].row_numbers, *other_task.splits["test"].row_numbers}
        assert held_out_rows.isdisjoint(task.splits["train"].row_numbers)


def test_load_tasks_keeps_frequent_numeric_rows_and_synthetic_rows(tmp_path):
    content = "text,label\n" + "".join(f"{row % 3},{row % 2}\n" for row in range(100))
    task_paths = [write_custom_task(tmp_path, content, f"{name}.csv", name=name) for name in "ab"]
    train_splits = load_train_splits([*task_paths, "demo/mood", "demo/topic"])
    assert list(map(len, train_splits)) == [80, 80, 500, 500]


def test_load_tasks_rejects_a_task_whose_training_examples_are_all_scored(task_paths, tmp_path):
    (tmp_path / "a.csv").write_text(format_pairs(range(25, 35)))
    with pytest.raises(UserError, match=r"a has nothing to train on .* \(10 in b\).* --keep-overlap"):
        load_train_splits(task_paths)


def test_glue_overlap_is_that_between_mrpc_and_stsb(reference_directory):
    config = TrainConfig(tasks=["glue/mrpc", "glue/stsb"], data_dir=reference_directory / "data")
    legacy_tasks = load_tasks(config.copy_with_protocols(protocol=1, model_protocol=1), ALL_SPLITS)
    assert find_leaks(legacy_tasks, "test") == [
        "104 training examples of glue/mrpc are test examples of glue/stsb",
        "45 training examples of glue/stsb are test examples of glue/mrpc",
    ]
    tasks = load_tasks(config, ALL_SPLITS)
    assert find_leaks(tasks, "test") == find_leaks(tasks, "dev") == []


def test_task_prefix_among_the_inputs_does_not_hide_overlap(tmp_path):
    rows = [
        f"{prefix},the cat sat {index},{index % 2}" for prefix in ("late", "rate") for index in range(100)
    ]
    content = "\n".join(["prefix,text,label", *rows[:100], *reversed(rows[100:])])
    task_path = write_custom_task(tmp_path, content, inputs=["prefix", "text"], task_column="prefix")
    late_task, rate_task = load_tasks(TrainConfig(tasks=[task_path]), ["train", "test"])
    test_texts = set(late_task.splits["test"].table["text"].to_pylist())
    assert test_texts.isdisjoint(rate_task.splits["train"].table["text"].to_pylist())
