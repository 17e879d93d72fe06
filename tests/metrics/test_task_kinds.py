"""The metrics of multiple-choice, multi-label and tagging tasks, against scikit-learn and seqeval."""

import numpy as np
import pytest
from scipy.special import log_softmax
from seqeval import metrics as seqeval_metrics
from seqeval.scheme import BILOU
from sklearn import metrics as sklearn_metrics

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.schema.default_metrics import get_default_metrics
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.entities import parse_tag_scheme
from t2t_mtl.metrics.influence import expand_row_scores
from t2t_mtl.metrics.list_predictions import LabelSetPredictions, TagPredictions
from t2t_mtl.metrics.predictions import build_choice_predictions
from t2t_mtl.metrics.primary_metric import PrimaryMetric
from t2t_mtl.metrics.registry import get_metric_specs, validate_metrics
from t2t_mtl.metrics.scoring import compute_row_scores, compute_scores

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:seqeval")

IOB_TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "B-creative-work"]
IOBES_TAGS = ["O", *(f"{position}-{name}" for name in ("PER", "LOC") for position in "BIES")]


def score_all_metrics(predictions):
    return dict(compute_scores(predictions, list(get_metric_specs(predictions.target_type))).values)


def sample_tag_predictions(tag_names, seed, row_count=30):
    """Return random, mostly ill-formed references, and predictions that differ in 30% of the words."""
    generator = np.random.default_rng(seed)
    references = [generator.integers(len(tag_names), size=generator.integers(1, 9)) for _ in range(row_count)]
    values = [
        np.where(generator.random(len(row)) < 0.3, generator.integers(len(tag_names), size=len(row)), row)
        for row in references
    ]
    return TagPredictions([row.tolist() for row in values], [row.tolist() for row in references], tag_names)


def build_tag_predictions(values, references):
    names = sorted({name for row in values + references for name in row})
    value_ids, reference_ids = (
        [[names.index(name) for name in row] for row in rows] for rows in (values, references)
    )
    return TagPredictions(value_ids, reference_ids, names)


def build_label_set_predictions(predicted, expected, log_probabilities=None):
    values, references = ([np.flatnonzero(row).tolist() for row in rows] for rows in (predicted, expected))
    return LabelSetPredictions(values, references, list("abcde"), log_probabilities)


def sample_label_set_predictions(seed, row_count):
    generator = np.random.default_rng(seed)
    expected = generator.random((row_count, 5)) < [0.5, 0.3, 0.3, 0.2, 0.2]
    probabilities = 0.3 * expected + generator.uniform(0.01, 0.7, expected.shape)
    return build_label_set_predictions(probabilities > 0.5, expected, np.log(probabilities))


def define_task(kind, **keys):
    values = {"name": "task", "kind": kind, "source": "rows.jsonl", "inputs": ["text"], "target": "label"}
    return TaskDefinition.model_validate(values | keys)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("tag_names", "options"),
    [
        (IOB_TAGS, {}),
        (IOBES_TAGS, {}),
        (["I-PER", "I-LOC", "O"], {}),
        (["B", "I", "O"], {}),
        (["B-NP", "I-NP", "B-VP"], {}),
        (["O", "PER-B", "PER-I", "LOC-B", "LOC-I"], {"suffix": True}),
    ],
)
def test_tagging_metrics_equal_seqeval(tag_names, options, seed):
    predictions = sample_tag_predictions(tag_names, seed)
    values, references = predictions.to_named_lists()
    expected = {
        "f1": seqeval_metrics.f1_score(references, values, **options),
        "macro_f1": seqeval_metrics.f1_score(references, values, average="macro", **options),
        "precision": seqeval_metrics.precision_score(references, values, **options),
        "recall": seqeval_metrics.recall_score(references, values, **options),
        "accuracy": seqeval_metrics.accuracy_score(references, values),
        "em": np.mean([value == reference for value, reference in zip(values, references, strict=True)]),
    }
    assert score_all_metrics(predictions) == pytest.approx({name: 100 * x for name, x in expected.items()})


@pytest.mark.parametrize("tag_names", [["O", "PER", "ORG", "SPORT"], ["NOUN", "SCONJ", "INTJ", "S", "E"]])
def test_plain_tag_f1_equals_seqeval_with_inside_prefix(tag_names):
    predictions = sample_tag_predictions(tag_names, seed=0)
    values, references = (
        [[name if name == "O" else f"I-{name}" for name in row] for row in rows]
        for rows in predictions.to_named_lists()
    )
    expected = 100 * seqeval_metrics.f1_score(references, values)
    assert score_all_metrics(predictions)["f1"] == pytest.approx(expected)


def test_bilou_f1_equals_strict_seqeval():
    references = [["U-PER", "U-PER", "O", "B-LOC", "I-LOC", "L-LOC"], ["B-PER", "L-PER", "U-LOC"]]
    values = [["B-PER", "L-PER", "O", "B-LOC", "I-LOC", "L-LOC"], ["B-PER", "L-PER", "O"]]
    expected = 100 * seqeval_metrics.f1_score(references, values, mode="strict", scheme=BILOU)
    assert score_all_metrics(build_tag_predictions(values, references))["f1"] == pytest.approx(expected)


def test_tagging_f1_without_entities_is_zero():
    scores = score_all_metrics(TagPredictions([[0, 0]], [[0, 0]], IOB_TAGS))
    assert scores == {"f1": 0, "macro_f1": 0, "precision": 0, "recall": 0, "accuracy": 100, "em": 100}


@pytest.mark.parametrize(
    ("tag_names", "expected"),
    [(IOB_TAGS, "f1"), (["O", "PER"], "f1"), (["NOUN", "VERB"], "accuracy"), (["S", "M", "L"], "accuracy")],
)
def test_default_tagging_metric_depends_on_scheme(tag_names, expected):
    assert get_default_metrics(define_task("tagging", labels=tag_names))[0] == expected


def test_extract_entities_returns_exclusive_ends():
    entities = parse_tag_scheme(IOB_TAGS).extract_entities([1, 2, 0, 4, 3])
    assert entities == [("PER", 0, 2), ("LOC", 3, 4), ("LOC", 4, 5)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("density", [0, 0.05, 0.4])
def test_multi_label_metrics_equal_scikit_learn(seed, density):
    generator = np.random.default_rng(seed)
    expected, predicted = generator.random((2, 12, 5)) < density
    predictions = build_label_set_predictions(predicted, expected)
    precision, recall, micro_f1, _ = sklearn_metrics.precision_recall_fscore_support(
        expected, predicted, average="micro", zero_division=0
    )
    expected_scores = {
        "micro_f1": micro_f1,
        "macro_f1": sklearn_metrics.f1_score(expected, predicted, average="macro", zero_division=0),
        "precision": precision,
        "recall": recall,
        "accuracy": sklearn_metrics.accuracy_score(expected, predicted),
    }
    scores = compute_scores(predictions, list(expected_scores)).values
    assert scores == pytest.approx({name: 100 * value for name, value in expected_scores.items()})


def test_multi_label_auc_equals_scikit_learn():
    predictions = sample_label_set_predictions(seed=0, row_count=60)
    expected = sklearn_metrics.roc_auc_score(predictions.match_counts.expected, predictions.log_probabilities)
    assert score_all_metrics(predictions)["auc"] == pytest.approx(100 * expected)


def test_multi_label_auc_is_undefined_for_absent_label():
    assert score_all_metrics(LabelSetPredictions([[], []], [[0], []], "ab", np.zeros((2, 2))))["auc"] is None


def test_choice_metrics_accept_different_option_counts():
    option_scores = [[-1.0, -3.0], [-9.0, -2.0, -4.0], [-5.0, -6.0]]
    predictions = build_choice_predictions([0, 1, 0], [1, 2, 1], [0, 2, 1], option_scores)
    losses = [-log_softmax(scores)[index] for scores, index in zip(option_scores, [0, 2, 1], strict=True)]
    expected = {"accuracy": 100 / 3, "accuracy_norm": 200 / 3, "log_loss": np.mean(losses)}
    assert score_all_metrics(predictions) == pytest.approx(expected)


@pytest.mark.parametrize(
    "sample_predictions",
    [
        lambda seed: sample_label_set_predictions(seed, 80),
        lambda seed: sample_tag_predictions(IOB_TAGS, seed, 40),
    ],
    ids=["multi-label", "tagging"],
)
def test_row_scores_estimate_sampling_deviation(sample_predictions):
    samples = list(map(sample_predictions, range(100)))
    for name in get_metric_specs(samples[0].target_type).keys() - {"auc"}:
        scores = [compute_scores(sample, [name]).primary_score for sample in samples]
        row_scores = np.array([compute_row_scores(x, name, y) for x, y in zip(samples, scores, strict=True)])
        assert row_scores.mean(axis=1) == pytest.approx(scores)
        standard_error = np.sqrt(row_scores.var(axis=1, ddof=1).mean() / row_scores.shape[1])
        assert standard_error == pytest.approx(np.std(scores), rel=0.2), name


def test_word_accuracy_is_not_a_proportion_of_rows():
    assert not PrimaryMetric.from_stored_task("accuracy", {"kind": "tagging"}).is_proportion
    assert PrimaryMetric.from_stored_task("accuracy", {"kind": "multi-label"}).is_proportion


def test_validate_metrics_suggests_metric_of_kind():
    with pytest.raises(UserError, match=r"'f1' is not a multi-label metric.*micro_f1"):
        validate_metrics(define_task("multi-label", metrics=["f1"]))


def test_expand_row_scores_keeps_mean_and_weights_present_rows():
    expanded_scores = expand_row_scores(np.array([100.0, 0]), np.array([7, 2]), np.array([2, 3, 5, 7]))
    assert expanded_scores.tolist() == [-50, 50, 50, 150]
