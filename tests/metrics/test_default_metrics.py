"""The metrics of a user's task, from its task file to its scores."""

import numpy as np
import pytest
from sacrebleu import corpus_bleu, corpus_chrf

from t2t_mtl import UserError
from t2t_mtl.config.base import validate_config
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.schema.default_metrics import infer_metric_keys, inherit_metric_keys
from t2t_mtl.metrics.predictions import build_task_predictions
from t2t_mtl.metrics.primary_metric import PrimaryMetric, combine_scores
from t2t_mtl.metrics.scoring import compute_row_scores, compute_scores
from tests.support.datasets import generate_sentences

FRAUD_LABELS = ["fraud", "legit"]


def define_task(kind, **keys):
    required_keys = {"name": "task", "source": {"train": "a.csv"}, "inputs": ["text"], "target": "label"}
    return validate_config(TaskDefinition, required_keys | {"kind": kind} | keys, "task.yaml")


def resolve_task(kind, **keys):
    task = define_task(kind, **keys)
    return task.model_copy(update=infer_metric_keys(task))


def score_task(task, values, references):
    return dict(compute_scores(build_task_predictions(task, values, references), task.metric_names).values)


@pytest.mark.parametrize("kind", ["span", "generation"])
@pytest.mark.parametrize("text", ["A", "the", "-3.5", "?", "мы ждём", "我们在等车", "हम हैं", "👍", "a\n  b"])
def test_default_text_metrics_score_identical_text_100(kind, text):
    assert set(score_task(resolve_task(kind), [text], [[text]]).values()) == {100}


@pytest.mark.parametrize("kind", ["span", "generation"])
@pytest.mark.parametrize(
    ("value", "reference"),
    [("35", "-3.5"), ("12", "1/2"), ("-7", "7 8 9"), ("👎", "👍"), ("a", ""), ("", "a")],
)
def test_default_text_metrics_penalize_different_text(kind, value, reference):
    scores = score_task(resolve_task(kind), [value], [[reference]])
    assert scores["em"] == 0
    assert max(scores.values()) < 40


def test_default_span_metrics_accept_empty_answer():
    assert score_task(resolve_task("span"), [""], [[""]]) == {"token_f1": 100, "em": 100}


@pytest.mark.parametrize(
    ("value", "reference", "expected"),
    [("Paris.", "in paris", 200 / 3), ("北京", "北京大学", 200 / 3), ("5", "-5", 0), ("5 %", "5", 200 / 3)],
)
def test_token_f1_counts_common_words(value, reference, expected):
    assert score_task(resolve_task("span"), [value], [[reference]])["token_f1"] == pytest.approx(expected)


@pytest.mark.parametrize("case_sensitive", [None, False])
def test_generation_metrics_match_sacrebleu(case_sensitive):
    values = ["we met in paris last year", "the bus left London at noon"]
    references = [["We met in Paris last year", "We saw Paris"], ["The bus left London at noon", "It left"]]
    task = resolve_task("generation", metrics=["chrf", "bleu", "em"], case_sensitive=case_sensitive)
    streams = list(zip(*references, strict=True))
    expected = {
        "chrf": corpus_chrf(values, streams).score,
        "bleu": corpus_bleu(values, streams).score,
        "em": 0,
    }
    if case_sensitive is False:
        expected = dict.fromkeys(expected, 100)
    assert score_task(task, values, references) == pytest.approx(expected)


def test_chrf_row_scores_match_jackknife():
    references = generate_sentences(np.random.default_rng(0), 30)
    values = [" ".join(text.split()[index % 3 :]) for index, text in enumerate(references)]
    predictions = build_task_predictions(resolve_task("generation"), values, [[text] for text in references])
    row_scores = compute_row_scores(predictions, "chrf", 0)
    leave_one_out_scores = [
        corpus_chrf(np.delete(values, index).tolist(), [np.delete(references, index).tolist()]).score
        for index in range(30)
    ]
    assert np.corrcoef(row_scores, leave_one_out_scores)[0, 1] < -0.997
    assert row_scores.std() == pytest.approx(29 * np.std(leave_one_out_scores), rel=0.05)


@pytest.mark.parametrize("text", ["мы ждём поезд на станции", "我们在车站等火车"])
def test_rouge_and_bleu_score_any_script(text):
    task = resolve_task("generation", metrics=["rouge", "bleu"])
    assert score_task(task, [text], [[text]]) == pytest.approx({"rouge": 100, "bleu": 100})
    assert all(30 < score < 100 for score in score_task(task, [text[:-1]], [[text]]).values())


@pytest.mark.parametrize(
    ("keys", "expected_f1", "expected_label"),
    [
        ({}, 100 * 97 / 197, "macro f1"),
        ({"positive_class": "fraud"}, 0, "f1 of 'fraud'"),
        ({"positive_class": "legit"}, 200 * 97 / 197, "f1 of 'legit'"),
    ],
)
def test_f1_is_macro_without_positive_class(keys, expected_f1, expected_label):
    task = resolve_task("classification", labels=FRAUD_LABELS, metrics=["f1"], **keys)
    assert score_task(task, [1] * 100, np.array([0] * 3 + [1] * 97))["f1"] == pytest.approx(expected_f1)
    assert PrimaryMetric.from_task("f1", task).label == expected_label


@pytest.mark.parametrize(
    ("kind", "keys", "expected_message"),
    [
        ("classification", {"labels": FRAUD_LABELS, "positive_class": "Fraud"}, "not one of the labels"),
        ("classification", {"case_sensitive": True}, "does not apply"),
        ("regression", {"positive_class": "a"}, "has no F1"),
        ("regression", {"metrics": [{"name": "rmse", "higher_is_better": True}]}, "by its name alone"),
        ("regression", {"metrics": [{"name": "evaluate:mse"}]}, "higher_is_better"),
    ],
)
def test_invalid_metric_option_is_rejected(kind, keys, expected_message):
    with pytest.raises(UserError, match=expected_message):
        resolve_task(kind, **keys)


def test_stored_definition_keeps_meaning_until_file_changes_metrics():
    stored_task = define_task("generation", metrics=["nf1", "em"])
    unchanged_keys = inherit_metric_keys(define_task("generation"), stored_task)
    assert score_task(stored_task.model_copy(update=unchanged_keys), ["b"], [["B"]]) == {
        "nf1": 100,
        "em": 100,
    }
    changed_keys = inherit_metric_keys(define_task("generation", metrics=["em"]), stored_task)
    assert score_task(stored_task.model_copy(update=changed_keys), ["b"], [["B"]]) == {"em": 0}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("evaluate:mse", False),
        ("evaluate:evaluate-metric/accuracy", True),
        ("evaluate:/modules/mse", None),
        ({"name": "evaluate:/modules/mse", "higher_is_better": False}, False),
    ],
)
def test_external_metric_has_stated_or_library_direction(entry, expected):
    assert (
        PrimaryMetric.from_task("score", define_task("regression", metrics=[entry])).higher_is_better
        is expected
    )


@pytest.mark.parametrize("unit_factor", [1e-4, 1, 1e6])
def test_combined_score_does_not_depend_on_unit(unit_factor):
    metrics = [PrimaryMetric.from_stored_task(name, {}) for name in ("accuracy", "rmse")]
    reference_score = combine_scores(metrics, [80, unit_factor])
    assert combine_scores(metrics, [85, 1.01 * unit_factor]) - reference_score == pytest.approx(4, abs=0.01)
