import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.task import load_tasks


def load_filtered_task(tmp_path, train_where):
    rows = [f"text {index},{'yes' if index % 2 else 'no'}" for index in range(100)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    keys = "name: filtered\nkind: classification\nsource: rows.csv\ninputs: [text]\ntarget: label\n"
    (tmp_path / "task.yaml").write_text(f"{keys}train_where: {train_where}")
    [task] = load_tasks(TrainConfig(tasks=["task.yaml"]), ["train", "test"])
    return task


def test_train_where_filters_by_class_name_and_keeps_test_rows(tmp_path):
    task = load_filtered_task(tmp_path, "{label: yes}")
    assert set(task.splits["train"].targets) == {task.definition.classes.index("yes")}
    assert set(task.splits["test"].targets) == {0, 1}


def test_train_where_rejects_value_that_no_row_has(tmp_path):
    with pytest.raises(UserError, match="no training row matches train_where"):
        load_filtered_task(tmp_path, "{label: maybe}")
