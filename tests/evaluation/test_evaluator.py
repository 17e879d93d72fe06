import itertools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn import metrics
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from t2t_mtl import EvaluateConfig, TrainedModel, evaluate, make_task
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.generation.label_trie import MAX_TRIE_TOKEN_COUNT
from t2t_mtl.models.backbones.t5.modeling import T5Decoder
from tests.support.datasets import WORDS, generate_sentences, write_parquet_task
from tests.support.evaluated_inputs import list_evaluated_inputs
from tests.support.run_files import read_predictions
from tests.support.training import train_with_settings

TEST_SPLIT_SETTINGS = {"eval_splits": ["test"], "precision": "fp32"}


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("eval_limit", [50, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_t5_small_gives_golden_glue_predictions(eval_limit, reference_directory, tmp_path):
    golden_tasks = json.loads((reference_directory / "golden/t5_small_glue.json").read_text())["tasks"]
    task_names = [f"glue/{name}" for name in golden_tasks]
    # The golden values are those of the first rows of each validation set.
    for task, expected in zip(resolve_tasks(task_names), golden_tasks.values(), strict=True):
        relative_path = f"glue/{task.source.config}/{task.source.test}-00000-of-00001.parquet"
        table = pq.read_table(reference_directory / "data" / relative_path)
        (tmp_path / relative_path).parent.mkdir(parents=True)
        pq.write_table(table.slice(0, len(expected["predictions"])), tmp_path / relative_path)
    config = EvaluateConfig(
        tasks=task_names,
        model="google-t5/t5-small",
        data_dir=tmp_path,
        eval_splits=["test"],
        eval_limit=eval_limit,
    )
    run = evaluate(config)
    records = read_predictions(run.path)
    matches = []
    for name, expected in golden_tasks.items():
        task_matches = [
            str(record["prediction"]) == expected["predictions"][record["index"]]
            for record in records
            if record["task"] == f"glue/{name}"
        ]
        assert len(task_matches) == (eval_limit or len(expected["predictions"]))
        matches += task_matches
        if eval_limit:
            continue
        tolerance = 0.01 if all(task_matches) else 1
        for metric_name, score in expected["scores"].items():
            assert run.scores["test"][f"glue/{name}"][metric_name] == pytest.approx(score, abs=tolerance)
    assert np.mean(matches) >= 0.99
    assert run.evaluation["model"]["seen_benchmarks"]


def compute_label_probabilities(model_directory, task_name, labels, run):
    """Return `[row_count, label_count]` probabilities, from a transformers pass for each row and label."""
    model = AutoModelForSeq2SeqLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    targets = [tokenizer(label, return_tensors="pt").input_ids for label in labels]
    log_likelihoods = []
    for text in list_evaluated_inputs(run, task_name):
        inputs = tokenizer(text, return_tensors="pt")
        log_likelihoods.append(
            [-model(**inputs, labels=target).loss.item() * target.numel() for target in targets]
        )
    return torch.tensor(log_likelihoods, dtype=torch.float64).softmax(1).numpy()


@pytest.mark.slow
def test_tabular_scores_follow_from_label_probabilities(model_directory):
    run = evaluate(
        EvaluateConfig(
            tasks=["demo/y1", "demo/y2"], model=model_directory, eval_limit=12, **TEST_SPLIT_SETTINGS
        )
    )
    class_records = read_predictions(run.path)[:12]
    class_scores = run.scores["test"]["demo/y1"]
    [task] = resolve_tasks(["demo/y1"])
    _, positive_class = task.classes
    _, probabilities = compute_label_probabilities(model_directory, "demo/y1", task.classes, run).T
    is_positive = [record["reference"] == positive_class for record in class_records]
    actual_probabilities = [record["probabilities"][positive_class] for record in class_records]
    assert actual_probabilities == pytest.approx(probabilities, rel=1e-3)
    assert class_scores["auc"] == pytest.approx(100 * metrics.roc_auc_score(is_positive, probabilities))
    assert class_scores["log_loss"] == pytest.approx(metrics.log_loss(is_positive, probabilities), rel=1e-3)
    assert np.mean([record["loss"] for record in class_records]) == pytest.approx(class_scores["log_loss"])

    regression_records = read_predictions(run.path)[12:]
    grid = np.arange(-6, 7) / 2
    means = compute_label_probabilities(model_directory, "demo/y2", map(str, grid), run) @ grid
    assert [record["prediction"] for record in regression_records] == pytest.approx(means, abs=1e-4)
    expected_r2 = 100 * metrics.r2_score([record["reference"] for record in regression_records], means)
    assert run.scores["test"]["demo/y2"]["r2"] == pytest.approx(expected_r2, rel=1e-3)


@pytest.mark.parametrize(
    ("task_name", "labels"),
    [("demo/topic", ["food", "arts", "gadgets"]), ("custom.yaml", ["0", "2", "4", "6", "8", "10"])],
)
def test_rank_scoring_selects_most_likely_label(task_name, labels, model_directory, tmp_path):
    write_parquet_task(
        tmp_path,
        {"text": ["a"]},
        kind="regression",
        source={"generator": "reviews", "splits": {"test": {"rows": 9, "seed": 0}}},
        target="topic",
        labels={"default": {"low": 0, "high": 10, "step": 2}},
        metrics=["rmse"],
    )
    run = evaluate(
        EvaluateConfig(
            tasks=[task_name], model=model_directory, scoring="rank", eval_limit=9, **TEST_SPLIT_SETTINGS
        )
    )
    label_indices = compute_label_probabilities(model_directory, task_name, labels, run).argmax(1)
    predictions = [str(record["prediction"]).removesuffix(".0") for record in read_predictions(run.path)]
    assert predictions == [labels[index] for index in label_indices]


def test_unlabeled_rows_are_predicted_but_not_scored(tmp_path, model_directory):
    train_columns = {"text": ["a", "b"], "label": [0, 1]}
    test_columns = {"text": ["a", "b", "c"], "label": [-1] * 3}
    task_path = write_parquet_task(tmp_path, train_columns, test_columns, metrics=["auc"])
    run = evaluate(EvaluateConfig(tasks=[task_path], data_dir=tmp_path, model=model_directory))
    assert run.scores == {}
    records = read_predictions(run.path)
    assert [record["reference"] for record in records] == [None] * 3
    assert not any("loss" in record for record in records)


def test_truncated_inputs_and_outputs_are_counted(base_settings):
    run = evaluate(EvaluateConfig(**base_settings | {"tasks": ["glue/stsb"]}, max_input_tokens=30))
    # A random model never generates the end-of-sequence token.
    assert run.evaluation["lost_text"]["test"]["glue/stsb"] == {"truncated_inputs": 8, "cut_off_outputs": 8}
    assert run.scores["test"]["glue/stsb"] == {"spearman": 0, "pearson": 0, "n": 8, "invalid": 8}
    assert {record["prediction"] for record in read_predictions(run.path)} == {None}


@pytest.mark.slow
def test_computing_probabilities_does_not_change_greedy_outputs(model_directory):
    """The model is partly trained, so that only some of its outputs are labels."""
    rows = [{"text": text} for text in generate_sentences(np.random.default_rng(0), 40)]
    table = [row | {"prefix": row["text"][:2]} for row in rows]
    task = make_task(
        "custom",
        kind="classification",
        inputs=["text"],
        target="prefix",
        metrics=["accuracy"],
        train=table,
        test=table,
    )
    run = train_with_settings(
        {"tasks": [task], "model": model_directory}, steps=25, lr=1e-2, precision="fp32"
    )
    outputs = [record["output"] for record in TrainedModel(run.path, precision="fp32").predict(rows)]
    assert outputs == [record["output"] for record in read_predictions(run.path)]
    assert 0 < run.scores["test"]["custom"]["invalid"] < 40


def test_predictions_do_not_depend_on_token_budget(base_settings):
    default_run = evaluate(EvaluateConfig(**base_settings))
    single_row_run = evaluate(EvaluateConfig(**base_settings | {"log_dir": "other"}, micro_batch_tokens=1))
    assert read_predictions(single_row_run.path) == read_predictions(default_run.path)


@pytest.mark.slow
def test_rank_scoring_of_many_classes_runs_bounded_decoder_passes(model_directory, tmp_path, monkeypatch):
    labels = [" ".join(words) for words in itertools.islice(itertools.product(WORDS, repeat=3), 400)]
    columns = {"text": ["cat", "dog"], "label": [0, 399]}
    task_path = write_parquet_task(tmp_path, columns, labels={"default": labels})
    tries = []
    score_labels = T5Decoder.score_labels

    def record_trie(decoder, encoded, trie):
        tries.append(trie)
        return score_labels(decoder, encoded, trie)

    monkeypatch.setattr(T5Decoder, "score_labels", record_trie)
    settings = {"data_dir": tmp_path, "scoring": "rank", **TEST_SPLIT_SETTINGS}
    evaluate(EvaluateConfig(tasks=[task_path], model=model_directory, **settings))
    assert sum(len(trie.labels) for trie in tries) == len(labels)
    assert max(map(len, tries)) <= MAX_TRIE_TOKEN_COUNT
