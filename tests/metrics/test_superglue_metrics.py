"""SuperGLUE's metrics, as its task files select them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.metrics.influence import aggregate_by_group
from t2t_mtl.metrics.label_matching import build_label_parser
from t2t_mtl.metrics.predictions import build_task_predictions
from t2t_mtl.metrics.scoring import compute_row_scores, compute_scores
from t2t_mtl.metrics.superglue import match_referent
from tests.support.superglue import GOLDEN_TASK_NAMES, load_golden_values

CB_TASK, MULTIRC_TASK = resolve_tasks(["superglue/cb", "superglue/multirc"])


def score_outputs(task_name, outputs, references, details=()):
    """Return the values of the task's metrics for generated `outputs`, in the task file's order."""
    [task] = resolve_tasks([task_name])
    if task.classes:
        outputs = list(map(build_label_parser(task.classes, is_exact=task.exact_labels), outputs))
        references = [task.classes.index(reference) for reference in references]
    else:
        references = [reference if task.references else [reference] for reference in references]
    predictions = build_task_predictions(task, outputs, references, details=details)
    return list(compute_scores(predictions, task.metric_names).values.values())


@pytest.mark.parametrize("name", ["multirc", "record", "cb"])
def test_metrics_equal_golden_cases(reference_directory, name):
    cases = load_golden_values(reference_directory)["metrics"][name]
    assert len(cases) == 3
    for case in cases:
        scores = score_outputs(
            f"superglue/{name}", case["predictions"], case["references"], case.get("question_ids", ())
        )
        assert scores == pytest.approx(list(case["expected"].values()), abs=1e-5), case["name"]


@pytest.mark.parametrize("entry_name", GOLDEN_TASK_NAMES)
def test_golden_outputs_give_golden_scores(reference_directory, entry_name):
    entry = load_golden_values(reference_directory)["t5_small"][entry_name]
    rows = entry["rows"]
    details = [row.get("label", row.get("idx", {}).get("question")) for row in rows]
    outputs = [row["output"] for row in rows]
    scores = score_outputs(
        GOLDEN_TASK_NAMES[entry_name], outputs, [row["reference"] for row in rows], details
    )
    assert scores == pytest.approx(list(entry["scores"].values()), abs=1e-5)


def test_match_referent_gives_golden_labels(reference_directory):
    rows = load_golden_values(reference_directory)["t5_small"]["wsc"]["rows"]
    matches = [match_referent(row["output"].lower(), row["reference"].lower()) for row in rows]
    assert matches == [{0: False, 1: True, -1: None}[row["predicted_label"]] for row in rows]


@pytest.mark.parametrize(
    ("output", "candidate", "expected_accuracies"),
    [
        (" Fuzzy bunny", "The bunny", [0, 100]),
        ("bunny", "a fuzzy bunny", [0, 100]),
        ("Bob", "Bob 's hat", [100, 0]),
        ("the cat", "the dog", [100, 0]),
        ("", "the dog", [0, 0]),
        ("The", "the dog", [0, 0]),
    ],
)
def test_referent_accuracy_compares_word_sets(output, candidate, expected_accuracies):
    accuracies = [
        score_outputs("superglue/wsc-referent", [output], [candidate], [label])[0] for label in (0, 1)
    ]
    assert accuracies == expected_accuracies


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=20))
def test_all_class_f1_equals_scikit_learn(rows):
    values, references = zip(*rows, strict=True)
    predictions = build_task_predictions(CB_TASK, values, references)
    score = compute_scores(predictions, ["f1_all_classes"]).primary_score
    expected_score = 100 * f1_score(references, values, labels=[0, 1, 2], average="macro", zero_division=0)
    assert score == pytest.approx(expected_score)
    assert compute_row_scores(predictions, "f1_all_classes", score).mean() == pytest.approx(expected_score)


def test_group_exact_match_has_standard_error_of_questions():
    generator = np.random.default_rng(0)
    question_ids = np.repeat(np.arange(300), generator.integers(2, 9, 300))
    references = generator.integers(0, 2, len(question_ids))
    values = np.where(generator.random(len(references)) < 0.85, references, 1 - references)
    question_scores = 100 * np.array(
        [(values == references)[question_ids == index].all() for index in range(300)]
    )
    predictions = build_task_predictions(MULTIRC_TASK, values, references, details=question_ids)
    score = compute_scores(predictions, ["group_em"]).primary_score
    group_scores = aggregate_by_group(compute_row_scores(predictions, "group_em", score), question_ids)
    assert score == pytest.approx(question_scores.mean())
    assert group_scores.mean() == pytest.approx(score)
    assert group_scores.std() == pytest.approx(question_scores.std(), rel=0.01)
