"""Row scores, against the jackknife pseudo-values of the same metrics."""

import numpy as np
import pytest
from sacrebleu import corpus_bleu
from scipy.special import log_softmax

from t2t_mtl.metrics.influence import aggregate_by_group
from t2t_mtl.metrics.predictions import NumericPredictions, TextPredictions
from t2t_mtl.metrics.scoring import compute_row_scores, compute_scores
from tests.support.datasets import generate_sentences

ROW_COUNT = 300
TEXT_ROW_COUNT = 120
CLASSIFICATION_METRICS = ("accuracy", "f1", "matthews", "auc", "log_loss")
REGRESSION_METRICS = ("pearson", "spearman", "r2", "rmse")


def generate_predictions(rng, class_count):
    """Return predictions with ties. Classification also has unequal class frequencies and invalid outputs."""
    if not class_count:
        references = rng.normal(size=ROW_COUNT).round(1)
        return NumericPredictions((references + rng.normal(size=ROW_COUNT)).round(1), references)
    class_weights = np.arange(2, class_count + 2)
    references = rng.choice(class_count, ROW_COUNT, p=class_weights / class_weights.sum())
    logits = np.eye(class_count)[references] + rng.normal(size=(ROW_COUNT, class_count)).round(1)
    log_probabilities = log_softmax(logits, axis=1)
    values = np.where(rng.random(ROW_COUNT) < 0.05, np.nan, log_probabilities.argmax(axis=1))
    return NumericPredictions(values, references, class_count, log_probabilities)


def delete_row(predictions, row_index):
    log_probabilities = predictions.log_probabilities
    return NumericPredictions(
        np.delete(predictions.values, row_index),
        np.delete(predictions.references, row_index),
        predictions.class_count,
        None if log_probabilities is None else np.delete(log_probabilities, row_index, axis=0),
    )


def assert_matches_jackknife(row_scores, score, leave_one_out_scores):
    row_count = len(row_scores)
    pseudo_values = row_count * score - (row_count - 1) * np.array(leave_one_out_scores)
    assert row_scores.mean() == pytest.approx(score)
    assert np.corrcoef(row_scores, pseudo_values)[0, 1] > 0.997
    assert row_scores.std() == pytest.approx(pseudo_values.std(), rel=0.04)


@pytest.mark.parametrize(
    ("metric_name", "class_count"),
    [(name, class_count) for name in CLASSIFICATION_METRICS for class_count in (2, 3)]
    + [(name, 0) for name in REGRESSION_METRICS],
)
def test_numeric_row_scores_match_jackknife(metric_name, class_count):
    predictions = generate_predictions(np.random.default_rng(0), class_count)
    score = compute_scores(predictions, [metric_name]).primary_score
    leave_one_out_scores = [
        compute_scores(delete_row(predictions, row_index), [metric_name]).primary_score
        for row_index in range(ROW_COUNT)
    ]
    assert_matches_jackknife(compute_row_scores(predictions, metric_name, score), score, leave_one_out_scores)


@pytest.mark.parametrize(
    ("metric_name", "word_slice"), [("bleu", slice(1, None)), ("bleu", slice(None)), ("cf1", slice(3))]
)
def test_corpus_row_scores_match_jackknife(metric_name, word_slice):
    rng = np.random.default_rng(0)
    sentences = generate_sentences(rng, TEXT_ROW_COUNT)
    references = [sentence if rng.random() < 0.8 else "unanswerable" for sentence in sentences]
    values = []
    for reference in references:
        extra_words = ["cat"] if rng.random() < 0.3 else []
        values.append(" ".join(reference.split()[word_slice] + extra_words))

    def build_predictions(row_indices):
        return TextPredictions(
            [values[index] for index in row_indices], [[references[index]] for index in row_indices]
        )

    def compute_expected_score(row_indices):
        predictions = build_predictions(row_indices)
        if metric_name == "bleu":
            reference_stream = [references[index] for index in row_indices]
            return corpus_bleu(predictions.values, [reference_stream], lowercase=True).score
        return compute_scores(predictions, [metric_name]).primary_score

    all_indices = np.arange(TEXT_ROW_COUNT)
    score = compute_expected_score(all_indices)
    leave_one_out_scores = [compute_expected_score(np.delete(all_indices, index)) for index in all_indices]
    row_scores = compute_row_scores(build_predictions(all_indices), metric_name, score)
    assert_matches_jackknife(row_scores, score, leave_one_out_scores)


def test_aggregate_by_group_matches_cluster_jackknife():
    rng = np.random.default_rng(0)
    group_ids = 7 * rng.integers(5, size=80)
    row_scores = rng.random(80) + group_ids
    leave_one_out_means = np.array([row_scores[group_ids != group].mean() for group in np.unique(group_ids)])
    group_scores = aggregate_by_group(row_scores, group_ids)
    assert group_scores.mean() == pytest.approx(row_scores.mean())
    assert group_scores.var(ddof=1) / 5 == pytest.approx(4 * leave_one_out_means.var())


def test_aggregate_by_group_counts_each_group_once():
    dialogue_scores = np.random.default_rng(0).random(40)
    turn_scores = np.repeat(dialogue_scores, 5)
    dialogue_indices = np.repeat(np.arange(40), 5)
    assert aggregate_by_group(turn_scores, dialogue_indices) == pytest.approx(dialogue_scores)
