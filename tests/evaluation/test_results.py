"""The records that a run stores beside its scores."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import t2t_mtl
from t2t_mtl import EvaluateConfig, LeaderboardConfig, TrainConfig
from t2t_mtl.runs.rescoring import recompute_row_scores
from tests.support.datasets import write_custom_task
from tests.support.task_kinds import generate_rows, make_kind_task

WORDS = ["the", "cat", "dog", "good", "bad", "movie"]


def format_rows(group_names):
    lines = [
        f"{first} {second} {group},{group},{['no', 'yes'][(index + len(first)) % 2]}\n"
        for group in group_names
        for index, first in enumerate(WORDS[:3])
        for second in WORDS[3:]
    ]
    return "text,patient,label\n" + "".join(lines)


@pytest.fixture
def settings(tmp_path, model_directory):
    task_path = write_custom_task(
        tmp_path,
        format_rows("abcd"),
        test_content=format_rows("efg"),
        disjoint="patient",
        metrics=["accuracy"],
    )
    return {"tasks": [task_path], "model": model_directory, "precision": "fp32", "eval_splits": ["test"]}


def test_error_examples_have_highest_loss_without_stored_probabilities(settings):
    greedy_run = t2t_mtl.evaluate(EvaluateConfig(**settings, log_dir="greedy"))
    ranked_run = t2t_mtl.evaluate(EvaluateConfig(**settings, scoring="rank", log_dir="rank"))
    error_indices = {
        record["index"]
        for record in greedy_run.read_predictions()
        if record["prediction"] != record["reference"]
    }
    losses = [record["loss"] for record in ranked_run.read_predictions() if record["index"] in error_indices]
    assert "loss" not in greedy_run.read_predictions()[0]
    assert [example["loss"] for example in greedy_run.mistakes] == pytest.approx(
        sorted(losses)[:-6:-1], abs=1e-4
    )


def test_row_scores_are_clustered_by_group(settings):
    run = t2t_mtl.evaluate(EvaluateConfig(**settings, scoring="rank", log_dir="run"))
    correct_mask = np.array(
        [record["prediction"] == record["reference"] for record in run.read_predictions()]
    )
    expected = 100 * correct_mask.reshape(3, 9).mean(axis=1)
    assert run.read_row_scores("test")["custom"] == pytest.approx(expected)
    assert recompute_row_scores(run, "test")["custom"] == pytest.approx(expected)


@pytest.mark.slow
def test_templates_are_held_out_unless_model_was_trained_on_them(settings):
    settings |= {"prompt_style": "multiprompt", "eval_templates": "all", "scoring": "rank"}
    trained_run = t2t_mtl.train(TrainConfig(**settings, steps=1, log_dir="train"))
    untrained_run = t2t_mtl.evaluate(EvaluateConfig(**settings, log_dir="untrained"))
    repeated_run = t2t_mtl.evaluate(
        EvaluateConfig(**settings | {"model": trained_run.path}, log_dir="repeated")
    )
    for run, expected in [(trained_run, False), (untrained_run, True), (repeated_run, False)]:
        templates = run.evaluation["templates"]["test"]["custom"].values()
        assert [template["held_out"] for template in templates] == [expected] * 2
        mean_score = np.mean([template["accuracy"] for template in templates])
        assert run.read_row_scores("test-templates")["custom"].mean() == pytest.approx(mean_score)
        [record] = t2t_mtl.leaderboard(LeaderboardConfig(folders=[run.path])).records
        assert record["average"]["mean"] == pytest.approx(mean_score)


def write_templates(**sources):
    """Write promptsource templates, each of which asks for the option that `label` indexes."""
    entries = {
        name: {
            "name": name,
            "jinja": source,
            "answer_choices": "{{options | join('|||')}}",
            "metadata": {"original_task": True},
        }
        for name, source in sources.items()
    }
    path = Path("templates/quiz/templates.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(yaml.safe_dump({"templates": entries}))


@pytest.mark.parametrize("task_keys", [{}, {"disjoint": "topic"}])
def test_predictions_name_templates_that_skip_rows(model_directory, task_keys):
    target = "|||{{answer_choices[label]}}"
    write_templates(
        short="{% if options | length == 2 %}{{text}}?" + target + "{% endif %}", full="{{text}}" + target
    )
    rows = [row | {"topic": index // 3} for index, row in enumerate(generate_rows("multiple-choice", 18, 1))]
    multiprompt = {"promptsource": "quiz", "evaluate": "short"}
    task = make_kind_task("multiple-choice", rows, train=None, multiprompt=multiprompt, **task_keys)
    settings = {"prompt_style": "multiprompt", "eval_templates": "all", "templates_dir": "templates"}
    run = t2t_mtl.evaluate(EvaluateConfig(tasks=[task], model=model_directory, precision="fp32", **settings))

    table = run.predictions
    short_indices = [index for index, row in enumerate(rows) if len(row["options"]) == 2]
    assert table.groupby("template")["index"].agg(list).to_dict() == {
        "short": short_indices,
        "full": list(range(18)),
    }
    assert table["options"].tolist() == [rows[index]["options"] for index in table["index"]]
    accuracies = 100 * (table["prediction"] == table["reference"]).groupby(table["template"]).mean()
    [template_row_scores] = run.read_row_scores("test-templates").values()
    assert len(template_row_scores) == (6 if task_keys else 18)
    assert template_row_scores.mean() == pytest.approx(accuracies.mean(), abs=1e-4)
    assert recompute_row_scores(run, "test")["multiple-choice"].mean() == pytest.approx(accuracies["short"])
    [record] = t2t_mtl.leaderboard(LeaderboardConfig(folders=[run.path])).records
    assert record["average"]["mean"] == pytest.approx(accuracies.mean())


def test_normalized_accuracy_divides_log_likelihood_by_characters(model_directory):
    task = make_kind_task("multiple-choice", generate_rows("multiple-choice", 40, seed=1), train=None)
    run = t2t_mtl.evaluate(EvaluateConfig(tasks=[task], model=model_directory, precision="fp32"))
    table = run.predictions
    rows = zip(table["log_likelihoods"], table["options"], strict=True)
    expected = [np.argmax(np.divide(scores, list(map(len, options)))) for scores, options in rows]
    assert table["prediction_norm"].tolist() == expected != table["prediction"].tolist()
    expected_score = 100 * (table["reference"] == expected).mean()
    assert run.scores["test"]["multiple-choice"]["accuracy_norm"] == pytest.approx(expected_score)
