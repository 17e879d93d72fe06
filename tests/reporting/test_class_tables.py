"""Precision, recall and confusion matrices, against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

import t2t_mtl
from t2t_mtl import LeaderboardConfig, UserError
from t2t_mtl.reporting.class_counts import MAX_CONFUSION_CLASS_COUNT
from tests.support.run_factory import create_finished_run, update_file

LABELS = ["x", "y", "z"]


def write_run(directory, references, predictions, *, seed=0, **task_keys):
    run = create_finished_run(directory, {"a": 20}, seed=seed)
    definition = {
        "name": "a",
        "source": {"train": "a.csv"},
        "inputs": ["text"],
        "target": "label",
    } | task_keys
    update_file(run, "provenance.json", tasks={"a": definition})
    records = [
        {"task": "a", "split": "test", "reference": reference, "prediction": prediction}
        for reference, prediction in zip(references, predictions, strict=True)
    ]
    row_scores = {"test": run.read_row_scores("test")}
    run.write_results(run.read_evaluation(), predictions=records, row_scores=row_scores, error_examples=[])


def build_dataframe(table):
    return t2t_mtl.leaderboard(LeaderboardConfig(folders=["."], table=table)).dataframe()


def assert_scores_match(references, predictions, **options):
    precision, recall, f1, _ = precision_recall_fscore_support(
        references, predictions, average=None, **options
    )
    scores = build_dataframe("classes")[["precision", "recall", "F1"]].to_numpy()
    assert scores == pytest.approx(100 * np.column_stack([precision, recall, f1]))


def test_classes_pool_seeds_and_count_invalid_outputs_as_errors(tmp_path):
    rng = np.random.default_rng(0)
    references = rng.choice(LABELS, 60).tolist()
    predictions = rng.choice([*LABELS, None], (2, 60)).tolist()
    for seed in range(2):
        task_keys = {"kind": "classification", "labels": {"default": LABELS}}
        write_run(tmp_path / f"run/{seed}", references, predictions[seed], seed=seed, **task_keys)
    all_predictions = list(map(str, predictions[0] + predictions[1]))
    assert_scores_match(2 * references, all_predictions, labels=LABELS)
    assert build_dataframe("classes")["support"].tolist() == [references.count(label) for label in LABELS]
    expected_counts = confusion_matrix(2 * references, all_predictions, labels=[*LABELS, "None"])[:-1]
    assert (
        build_dataframe("confusion").filter(like="predicted").to_numpy().tolist() == expected_counts.tolist()
    )


def test_confusion_matrix_merges_rare_classes(tmp_path):
    labels = [f"c{index}" for index in range(MAX_CONFUSION_CLASS_COUNT + 2)]
    references = labels + labels[2:]
    write_run(
        tmp_path / "run", references, references[::-1], kind="classification", labels={"default": labels}
    )
    dataframe = build_dataframe("confusion")
    assert dataframe["reference"].tolist() == [*labels[2:], "(other)"]
    assert dataframe.filter(like="predicted").to_numpy().sum() == len(references)


def test_multi_label_has_scores_by_label_and_no_matrix(tmp_path):
    binarizer = MultiLabelBinarizer().fit([LABELS])
    indicators = np.random.default_rng(0).integers(2, size=(2, 50, len(LABELS)))
    references, predictions = map(binarizer.inverse_transform, indicators)
    write_run(tmp_path / "run", references, predictions, kind="multi-label", labels={"default": LABELS})
    assert_scores_match(*indicators)
    with pytest.raises(UserError, match="The table confusion needs"):
        build_dataframe("confusion")


def test_multiple_choice_counts_option_indices(tmp_path):
    references, predictions = np.random.default_rng(0).integers(3, size=(2, 50)).tolist()
    write_run(tmp_path / "run", references, predictions, kind="multiple-choice", choices=["options"])
    assert_scores_match(references, predictions)


def test_tagging_scores_entities_and_confuses_words(tmp_path):
    tags = ["O", "B-PER", "I-PER", "B-LOC"]
    references = [["B-PER", "I-PER", "O", "B-LOC"], ["B-PER", "O"]]
    predictions = [["B-PER", "O", "O", "B-LOC"], ["B-PER", "B-LOC"]]
    write_run(tmp_path / "run", references, predictions, kind="tagging", labels={"default": tags})
    rows = build_dataframe("classes")[["class", "precision", "recall", "support"]].to_numpy().tolist()
    assert rows == [["LOC", 50, 100, 1], ["PER", 50, 50, 2]]
    expected_counts = confusion_matrix(np.concatenate(references), np.concatenate(predictions), labels=tags)
    assert (
        build_dataframe("confusion").filter(like="predicted").to_numpy().tolist() == expected_counts.tolist()
    )
