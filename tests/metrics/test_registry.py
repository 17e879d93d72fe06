import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import t2t_mtl
from t2t_mtl.metrics.predictions import NumericPredictions, TextPredictions
from t2t_mtl.metrics.primary_metric import PrimaryMetric
from t2t_mtl.metrics.registry import METRIC_SPECS, is_percentage

QUERY_DETAILS = json.dumps({"header": ["price"], "sql": {"sel": 0, "agg": 0, "conds": []}})
TEXT_PREDICTIONS = TextPredictions(
    ["select price from table", "a cat"], [["select price from table"], ["the dog"]], [QUERY_DETAILS] * 2
)
PREDICTIONS_BY_KIND = {
    "classification": NumericPredictions(
        np.array([0.0, 1, 1]),
        np.array([0, 1, 0]),
        2,
        np.log([[0.9, 0.1], [0.4, 0.6], [0.3, 0.7]]),
        details=["a", "b", "b"],
    ),
    "regression": NumericPredictions(np.array([0.0, 2, 1]), np.array([0.5, 1, 3])),
    "span": TEXT_PREDICTIONS,
    "generation": TEXT_PREDICTIONS,
}


@pytest.mark.parametrize(
    ("metric_name", "expected_bounds", "expected_lower_is_better", "expected_is_percentage"),
    [
        ("accuracy", (0, 100), False, True),
        ("matthews", (-100, 100), False, True),
        ("r2", (-math.inf, 100), False, True),
        ("rmse", (0, math.inf), True, False),
        ("log_loss", (0, math.inf), True, False),
        ("evaluate:f1", (-math.inf, math.inf), False, False),
    ],
)
def test_registry_describes_metric(
    metric_name, expected_bounds, expected_lower_is_better, expected_is_percentage
):
    metric = PrimaryMetric.from_stored_task(metric_name, {})
    assert metric.bounds == expected_bounds
    assert metric.higher_is_better != expected_lower_is_better
    assert is_percentage(metric_name) == expected_is_percentage


@pytest.mark.parametrize("metric_name", METRIC_SPECS)
def test_row_scores_average_to_score(metric_name):
    spec = METRIC_SPECS[metric_name]
    for kind in spec.task_kinds:
        predictions = PREDICTIONS_BY_KIND[kind]
        score = spec.compute_score(predictions)
        lower_bound, upper_bound = spec.bounds
        assert lower_bound <= score <= upper_bound
        assert spec.compute_row_scores(predictions, score).mean() == pytest.approx(score)


def test_registry_import_loads_no_numeric_library():
    script = "import sys, t2t_mtl.metrics.registry; print(*sys.modules)"
    source_directory = Path(t2t_mtl.__file__).parents[1]
    module_names = subprocess.check_output([sys.executable, "-c", script], cwd=source_directory, text=True)
    libraries = {"evaluate", "numpy", "rouge_score", "sacrebleu", "scipy", "sklearn", "torch"}
    assert not libraries.intersection(module_names.split())
