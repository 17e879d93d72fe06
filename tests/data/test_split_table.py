import pytest

from t2t_mtl import UserError
from tests.support.datasets import write_parquet_task
from tests.support.splits import load_task_splits


def test_fingerprint_depends_on_cell_boundaries(tmp_path):
    def compute_fingerprint(texts):
        task_path = write_parquet_task(tmp_path, {"text": texts, "label": [0, 1]})
        return load_task_splits(task_path, tmp_path)["test"].fingerprint

    assert compute_fingerprint(["ab", "c"]) != compute_fingerprint(["a", "bc"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", None], "label": [0, 1]}, "row 2: 'text' has no value"),
        ({"text": [1.5, float("nan")], "label": [0, 1]}, "row 2: 'text' has no value"),
        ({"text": ["a", "b"], "label": [0, 2]}, "row 2: 'label' is 2"),
        ({"text": ["a", "b"], "label": [-1, 1]}, "row 1: 'label' is -1"),
        ({"text": ["a", "b"], "label": [-1, -1]}, "has no labels"),
        ({"text": ["a", "b"], "label": ["x", "y"]}, "must contain numbers"),
        ({"text": [{"a": 1}, {"a": 2}], "label": [0, 1]}, "must contain lists of text"),
        ({"text": ["a", "b"], "class": [0, 1]}, r"no column 'label'. Its columns are \['text', 'class'\]"),
        ({"text": [], "label": []}, "has no rows"),
    ],
)
def test_build_split_table_rejects_invalid_columns(columns, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_task_splits(write_parquet_task(tmp_path, columns), tmp_path)
