import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn.metrics import f1_score, matthews_corrcoef

from t2t_mtl.metrics.label_matching import build_label_parser
from t2t_mtl.metrics.predictions import NumericPredictions
from t2t_mtl.metrics.scoring import compute_scores
from t2t_mtl.metrics.task_scores import TaskScores


def test_classification_metrics_match_confusion_matrix():
    # 3 true positives, 1 false positive, 2 false negatives and 4 true negatives.
    values = np.array([1, 1, 1, 1, 0, 0, 0, 0, 0, 0], float)
    references = np.array([1, 1, 1, 0, 1, 1, 0, 0, 0, 0])
    predictions = NumericPredictions(values, references, class_count=2, positive_class_id=1)
    expected = {
        "accuracy": 70,
        "em": 70,
        "f1": 100 * 6 / 9,
        "matthews": 100 * 10 / math.sqrt(4 * 5 * 5 * 6),
    }
    scores = compute_scores(predictions, list(expected))
    assert scores.to_dict() == pytest.approx(expected | {"n": 10, "invalid": 0})
    assert scores.primary_metric == "accuracy"


@given(st.integers(0, 999))
def test_invalid_class_scores_as_incorrect(seed):
    metric_names = ["accuracy", "f1"]
    references, values, invalid_flags = np.random.default_rng(seed).integers(2, size=(3, 30))

    def score_with_replacement(replacement):
        predictions = NumericPredictions(
            np.where(invalid_flags, replacement, values), references, class_count=2, positive_class_id=1
        )
        return compute_scores(predictions, metric_names)

    expected = replace(score_with_replacement(1.0 - references), invalid_count=invalid_flags.sum())
    assert score_with_replacement(np.nan) == expected


@pytest.mark.parametrize("class_count", [2, 4])
def test_invalid_output_is_no_class_in_macro_f1_and_matthews(class_count):
    rng = np.random.default_rng(0)
    references = rng.integers(class_count, size=60)
    class_ids = np.where(rng.random(60) < 0.5, references, rng.integers(-1, class_count, size=60))
    predictions = NumericPredictions(np.where(class_ids < 0, np.nan, class_ids), references, class_count)
    expected = {
        "f1": 100 * f1_score(references, class_ids, labels=range(class_count), average="macro"),
        "matthews": 100 * matthews_corrcoef(references, class_ids),
    }
    assert compute_scores(predictions, list(expected)).values == pytest.approx(expected)


def test_only_invalid_outputs_score_zero():
    predictions = NumericPredictions(np.full(4, np.nan), np.array([0, 1, 0, 1]), 2)
    assert set(compute_scores(predictions, ["matthews", "f1", "accuracy"]).values.values()) == {0}


@pytest.mark.parametrize(
    ("labels", "output", "expected"),
    [
        (["No", "Yes"], "yes", 1),
        (["No", "Yes"], " NO. ", 0),
        (["No", "Yes"], "yes no", math.nan),
        (["us", "US"], "US", 1),
        (["us", "US"], "Us", math.nan),
        ([".", "!"], "", math.nan),
    ],
)
def test_label_parser_ignores_case_unless_ambiguous(labels, output, expected):
    assert build_label_parser(labels)(output) == pytest.approx(expected, nan_ok=True)


@given(st.integers(0, 999))
def test_probability_metrics_match_definitions(seed):
    references = np.arange(40) % 2
    log_probabilities = log_softmax(np.random.default_rng(seed).normal(size=(40, 2)), axis=1)
    probabilities = np.exp(log_probabilities[:, 1])
    predictions = NumericPredictions(np.zeros(40), references, 2, log_probabilities)
    expected = {
        "auc": 100 * np.mean(probabilities[references == 1, None] > probabilities[references == 0]),
        "log_loss": -np.log(np.where(references, probabilities, 1 - probabilities)).mean(),
    }
    assert compute_scores(predictions, list(expected)).values == pytest.approx(expected)


def test_auc_orders_probabilities_that_round_to_one():
    log_probabilities = log_softmax([[0, 50.0], [0, 60], [0, 70], [0, 80]], axis=1)
    predictions = NumericPredictions(np.ones(4), np.array([0, 0, 1, 1]), 2, log_probabilities)
    assert compute_scores(predictions, ["auc"]).primary_score == 100


@given(st.integers(0, 999))
def test_regression_metrics_match_definitions(seed):
    references, noise = np.random.default_rng(seed).normal(size=(2, 25))
    values = references + noise
    expected = {
        "pearson": 100 * np.corrcoef(values, references)[0, 1],
        "spearman": 100 * np.corrcoef(values.argsort().argsort(), references.argsort().argsort())[0, 1],
        "r2": 100 * (1 - np.mean(noise**2) / references.var()),
        "rmse": np.sqrt(np.mean(noise**2)),
    }
    scores = compute_scores(NumericPredictions(values, references), list(expected))
    assert scores.to_dict() == pytest.approx(expected | {"n": 25, "invalid": 0})


def test_invalid_number_scores_as_fallback_value():
    predictions = NumericPredictions(np.array([0, np.nan, 5]), np.array([0, 0.5, 5]), fallback_value=2.5)
    scores = compute_scores(predictions, ["rmse"])
    assert scores.to_dict() == pytest.approx({"rmse": math.sqrt(4 / 3), "n": 3, "invalid": 1})


def test_correlation_of_constant_predictions_is_zero():
    assert compute_scores(NumericPredictions(np.ones(3), np.arange(3.0)), ["spearman"]).primary_score == 0


def test_constant_references_leave_regression_metrics_undefined():
    scores = compute_scores(NumericPredictions(np.arange(3.0), np.ones(3)), ["spearman", "r2"])
    assert scores.to_dict() == {"spearman": None, "r2": None, "n": 3, "invalid": 0}


def test_missing_class_leaves_auc_undefined():
    predictions = NumericPredictions(np.ones(2), np.ones(2, int), 2, np.zeros((2, 2)))
    assert compute_scores(predictions, ["auc"]).primary_score is None


def test_task_scores_keep_primary_metric_through_stored_form():
    scores = TaskScores(
        values={"accuracy": 70.0, "f1": None}, primary_metric="f1", row_count=10, invalid_count=1
    )
    assert list(scores.to_dict()) == ["f1", "accuracy", "n", "invalid"]
    assert TaskScores.from_dict(scores.to_dict()) == scores


@pytest.mark.parametrize("stored_scores", [{"n": 3, "invalid": 0}, {"accuracy": 70.0}])
def test_task_scores_reject_incomplete_stored_form(stored_scores):
    with pytest.raises(ValueError, match="incomplete"):
        TaskScores.from_dict(stored_scores)
