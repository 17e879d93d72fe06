import numpy as np
import pytest

from t2t_mtl.data.sources.synthetic import compute_shared_direction
from tests.support.splits import load_task_splits


def test_y1_generator_reproduces_published_sample():
    splits = load_task_splits("tabular/y1")
    assert len(splits["train"]) == 30
    assert splits["train"].targets.sum() == 13
    assert len(splits["test"]) == 20000
    assert splits["test"].targets.sum() == 9992


@pytest.mark.slow
def test_y2_generator_reproduces_published_sample():
    train_split = load_task_splits("tabular/y2")["train"]
    assert len(train_split) == 1_000_000
    assert train_split.targets[0] == pytest.approx(3.710461, abs=1e-6)
    features = np.column_stack([train_split.table[f"x{number}"] for number in range(1, 11)])
    coefficients, *_ = np.linalg.lstsq(features, train_split.targets)
    np.testing.assert_allclose(coefficients, compute_shared_direction(10), atol=0.004)
