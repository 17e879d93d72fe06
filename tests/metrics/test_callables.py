"""Python functions as metrics."""

import functools
import math
import threading

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_percentage_error, roc_auc_score

from t2t_mtl.errors import UserError
from t2t_mtl.metrics import callables
from t2t_mtl.metrics.predictions import NumericPredictions, TextPredictions
from t2t_mtl.metrics.primary_metric import PrimaryMetric
from t2t_mtl.metrics.scoring import compute_grouped_row_scores, compute_scores

PREDICTIONS = NumericPredictions(np.array([1.0, 6.0]), np.array([2.0, 4.0]))


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(callables, "_functions_by_entry_name", {})


def register_function(function, **keys):
    [entry] = callables.register_metric_entries({"function": function, "higher_is_better": False, **keys})
    return entry["name"]


def score_function(function, predictions=PREDICTIONS):
    return compute_scores(predictions, [register_function(function)]).primary_score


def compute_function_row_scores(function, predictions, cluster_ids=None):
    names = [register_function(function)]
    scores = compute_scores(predictions, names)
    return compute_grouped_row_scores(predictions, names, scores, cluster_ids).get(scores.primary_metric)


def compute_errors(predictions, references):
    return np.abs(np.subtract(predictions, references))


def compute_mean_error(predictions, references):
    return compute_errors(predictions, references).mean()


@pytest.mark.parametrize(
    "function",
    [
        mean_absolute_percentage_error,
        functools.partial(mean_absolute_percentage_error, multioutput="uniform_average"),
        lambda a, b: compute_errors(a, b) / b,
        lambda labels, preds: compute_errors(preds, labels) / labels,
        lambda references, predictions: compute_errors(predictions, references) / references,
        lambda *, predictions, references: compute_errors(predictions, references) / references,
    ],
)
def test_function_receives_arguments_by_parameter_name(function):
    assert score_function(function) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [
        (
            NumericPredictions(np.array([1, np.nan]), np.array([1, 0]), 2, class_names=["no", "yes"]),
            (["yes", ""], ["yes", "no"]),
        ),
        (TextPredictions(["a"], [["b"]]), (["a"], ["b"])),
        (TextPredictions(["a"], [["b"]], has_reference_lists=True), (["a"], [["b"]])),
    ],
)
def test_function_receives_labels_and_texts(predictions, expected):
    assert score_function(lambda *arguments: arguments == expected, predictions) == 1


def test_entry_name_changes_with_code_and_captured_values():
    def build_function(weight):
        return lambda predictions, references: weight

    names = [register_function(build_function(weight)) for weight in (1, 1, 2)]
    assert names[0] == names[1] != names[2]
    assert register_function(lambda a, b: 0) != register_function(lambda a, b: 1)


def test_stored_entry_has_direction_without_function():
    entries = callables.register_metric_entries(
        ["rmse", {"name": compute_mean_error, "higher_is_better": False}, compute_errors]
    )
    callables._functions_by_entry_name.clear()
    definition = {"kind": "regression", "metrics": entries}
    assert PrimaryMetric.from_stored_task("compute_mean_error", definition).higher_is_better is False
    assert PrimaryMetric.from_stored_task("compute_errors", definition).higher_is_better is None
    with pytest.raises(UserError, match="compute_errors is a Python function, which this process does not"):
        compute_scores(PREDICTIONS, entries[2:])


@pytest.mark.parametrize("name", ["accuracy", "micro_f1", "n", "held_out"])
def test_reserved_name_gets_prefix(name):
    scores = compute_scores(PREDICTIONS, [register_function(compute_errors, name=name)])
    assert scores.values == {f"python:{name}": 1.5}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([compute_errors], "needs a direction"),
        (["rmse", lambda a, b: 0, lambda a, b: 1], "two functions named 'custom'"),
        (["rmse", lambda values: 0], r"must accept \(predictions, references\)"),
        (["rmse", roc_auc_score], "takes probabilities"),
        (["rmse", {"function": compute_errors, "name": "a/b"}], "may contain only"),
    ],
)
def test_register_entries_rejects_invalid_entry(entries, message):
    with pytest.raises(UserError, match=message):
        callables.register_metric_entries(entries)


@pytest.mark.parametrize("result", [None, "1", {"score": 1}, [1, 2, 3], [[1], [1, 2]]])
def test_invalid_result_raises_user_error(result):
    with pytest.raises(UserError, match="must return a number, or one for each of the 2 examples"):
        score_function(lambda a, b: result)


def test_function_exception_raises_user_error():
    with pytest.raises(UserError, match=r"custom failed \(division by zero\)"):
        score_function(lambda a, b: 1 / 0)


def test_non_finite_result_is_undefined():
    assert score_function(lambda a, b: math.nan) is None


def test_returned_scores_are_row_scores():
    assert compute_function_row_scores(compute_errors, PREDICTIONS).tolist() == [1, 2]


@pytest.mark.parametrize("cluster_size", [1, 5])
def test_bootstrap_matches_analytic_standard_error(cluster_size):
    cluster_ids = np.repeat(np.arange(400), cluster_size)
    errors = np.random.default_rng(0).exponential(size=400)
    predictions = NumericPredictions(errors[cluster_ids], np.zeros(len(cluster_ids)))
    row_scores = compute_function_row_scores(
        compute_mean_error, predictions, cluster_ids if cluster_size > 1 else None
    )
    assert row_scores.shape == (400,)
    assert row_scores.mean() == pytest.approx(errors.mean())
    assert row_scores.std() == pytest.approx(errors.std(), rel=0.15)


def test_bootstrap_pairs_two_methods():
    errors = np.random.default_rng(0).exponential(size=50)
    first_scores, second_scores = (
        compute_function_row_scores(compute_mean_error, NumericPredictions(errors + offset, np.zeros(50)))
        for offset in (0, 1)
    )
    assert second_scores - first_scores == pytest.approx(np.ones(50))


def test_restored_functions_score_alike():
    weight = 3
    name = register_function(lambda a, b: weight * compute_mean_error(a, b))
    thread_state = threading.local()
    unpicklable_name = register_function(lambda a, b: thread_state.score)
    payload = callables.serialize_metric_functions()
    callables._functions_by_entry_name.clear()
    callables.restore_metric_functions(payload)
    assert compute_scores(PREDICTIONS, [name]).primary_score == 4.5
    with pytest.raises(UserError, match="a sweep worker cannot receive it"):
        compute_scores(PREDICTIONS, [unpicklable_name])
