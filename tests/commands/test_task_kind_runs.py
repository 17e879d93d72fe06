"""A tiny model learns multiple choice, multi-label classification and tagging, and every command agrees."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from seqeval.metrics import f1_score as compute_entity_f1
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import t2t_mtl
from t2t_mtl.reporting.prediction_text import format_error_values
from t2t_mtl.runs.rescoring import recompute_row_scores
from tests.support.model_card import load_card_function
from tests.support.task_kinds import ANIMALS, ROW_GENERATORS, generate_rows, make_kind_task
from tests.support.training import train_with_settings

pytestmark = pytest.mark.slow

ROW_COUNT = 30
TRAINING_SETTINGS = {"text-to-text": {"steps": 100, "lr": 0.02}, "heads": {"steps": 20, "lr": 0.02}}


def generate_test_rows(kind):
    """Return rows of which the first has an incorrect reference, so that every run has an error."""
    rows = generate_rows(kind, ROW_COUNT, seed=1)
    first_label = rows[0]["label"]
    incorrect_labels = {"multiple-choice": int(not first_label), "multi-label": ANIMALS}
    rows[0]["label"] = incorrect_labels[kind] if kind in incorrect_labels else ["O"] * len(first_label)
    return rows


def compute_expected_score(kind, values, references):
    if kind == "multi-label":
        binarizer = MultiLabelBinarizer().fit([ANIMALS])
        return f1_score(binarizer.transform(references), binarizer.transform(values), average="micro")
    return compute_entity_f1(references, values) if kind == "tagging" else np.equal(values, references).mean()


@pytest.fixture(scope="module", params=TRAINING_SETTINGS)
def run(request, model_directory, tmp_path_factory):
    """Return one run on all three tasks, whose data has been deleted."""
    directory = tmp_path_factory.mktemp("kinds")
    tasks = [
        make_kind_task(kind, generate_test_rows(kind), folder=directory / "data") for kind in ROW_GENERATORS
    ]
    settings = {"tasks": tasks, "model": model_directory, "family": request.param, "precision": "fp32"}
    settings |= {"batch_size": 24, "conflict_every": 0, "eval_splits": ["test"], "log_dir": directory / "run"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("T2T_MTL_CACHE", str(directory / "cache"))
        trained_run = train_with_settings(settings | TRAINING_SETTINGS[request.param])
    shutil.rmtree(directory / "data")
    return trained_run


@pytest.mark.parametrize("kind", ROW_GENERATORS)
def test_primary_score_is_high_and_equals_oracle(run, kind):
    rows = generate_test_rows(kind)
    table = run.predictions.query("task == @kind")
    assert table["text"].tolist() == [row["text"] for row in rows]
    score, *_ = run.scores["test"][kind].values()
    expected = compute_expected_score(kind, table["prediction"].tolist(), [row["label"] for row in rows])
    assert score == pytest.approx(100 * expected)
    assert score > 80


@pytest.mark.parametrize("kind", ROW_GENERATORS)
def test_predict_reproduces_stored_predictions(run, kind):
    pd.DataFrame(generate_test_rows(kind)).drop(columns="label").to_parquet("rows.parquet")
    config = t2t_mtl.PredictConfig(model=run.path, task=kind, input="rows.parquet", output="output.parquet")
    records = pd.read_parquet(t2t_mtl.predict(config)).to_dict("records")
    expected = [record["prediction"] for record in run.read_predictions() if record["task"] == kind]
    assert [np.asarray(record["prediction"]).tolist() for record in records] == expected


@pytest.mark.parametrize("kind", ROW_GENERATORS)
def test_card_code_predicts_like_package(run, kind):
    predict_row = load_card_function(run.model_directory)
    rows = generate_test_rows(kind)[:2]
    if run.config.family == "heads" and kind != "tagging":
        # transformers has no equivalent of these heads on a T5 encoder.
        with pytest.raises(ValueError, match="needs the t2t-mtl package"):
            predict_row(run.model_directory, kind, rows[0])
        return
    expected = run.predictions.query("task == @kind")["prediction"].tolist()[:2]
    assert [predict_row(run.model_directory, kind, row) for row in rows] == expected


def test_rescoring_reproduces_row_scores(run):
    stored_row_scores = run.read_row_scores("test")
    assert set(stored_row_scores) == set(ROW_GENERATORS)
    for kind, row_scores in recompute_row_scores(run, "test").items():
        assert row_scores == pytest.approx(stored_row_scores.pop(kind), abs=1e-3)
    assert not stored_row_scores


def test_leaderboard_intervals_contain_scores(run):
    [record] = t2t_mtl.leaderboard(t2t_mtl.LeaderboardConfig(folders=[run.path])).records
    for kind in ROW_GENERATORS:
        estimate = record["scores"][kind]
        assert 50 < estimate["low"] < estimate["mean"] < estimate["high"] <= 100


def test_audit_counts_labels(run):
    label_counts = {record["task"]: record["labels"].get("test") for record in run.audit}
    for kind in ("multi-label", "tagging"):
        labels = [label for row in generate_test_rows(kind) for label in row["label"]]
        assert {label: label_counts[kind][label] for label in labels} == {x: labels.count(x) for x in labels}


def test_report_shows_errors_as_text(run, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_arguments, **_options: None)
    html = t2t_mtl.report(t2t_mtl.ReportConfig(folders=[run.path], output=Path("report.html"))).read_text()
    assert {example["task"] for example in run.mistakes} == set(ROW_GENERATORS)
    for example in run.mistakes:
        assert all(text in html for text in format_error_values(example))
