"""The examples of the guides to the task kinds and to the Python API run, on a tiny model."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
import yaml

import t2t_mtl
from t2t_mtl.cli.main import main
from t2t_mtl.metrics import callables
from tests.test_docs import API_PAGE, execute_code, read_code_blocks

DOCUMENTED_MODEL = "google-t5/t5-small"


@pytest.fixture(autouse=True)
def skip_plot_images(monkeypatch):
    """Skip rasterizing, which takes most of the time of a report."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_arguments, **_options: None)


def run_guide(page, data_language, model_directory):
    """Save the files of `page`, run its commands, and return the variables of its Python example."""
    [task_text] = read_code_blocks(page, "yaml")
    task_keys = yaml.safe_load(task_text)
    Path(f"{task_keys['name']}.yaml").write_text(task_text)
    Path(task_keys["source"]).write_text(*read_code_blocks(page, data_language))
    [commands] = read_code_blocks(page, "sh")
    for command_line in commands.replace(DOCUMENTED_MODEL, str(model_directory)).splitlines():
        _program, *arguments = shlex.split(command_line)
        assert main(arguments) == 0, command_line
    assert task_keys["name"] in Path("report.html").read_text("utf-8")
    return execute_code(*read_code_blocks(page, "python"))


@pytest.mark.slow
def test_multiple_choice_guide_writes_probability_of_each_option(model_directory):
    record = run_guide("docs/multiple-choice.md", "jsonl", model_directory)["record"]
    assert record["choice"] == ["eggs", "bricks", "tables"][record["prediction"]]
    probabilities = pd.read_csv("answers.csv").filter(like="probability_")
    assert probabilities.count(axis=1).tolist() == [2, 3, 3, 2, 2, 3, 2, 3, 2, 2]
    assert probabilities.sum(axis=1).tolist() == pytest.approx([1] * 10)


@pytest.mark.slow
def test_multi_label_guide_predicts_labels_above_threshold(model_directory):
    record = run_guide("docs/multi-label.md", "csv", model_directory)["record"]
    assert set(record["probabilities"]) == {"damaged", "late", "wrong item"}
    assert record["prediction"] == [label for label, value in record["probabilities"].items() if value > 0.5]
    assert pd.read_csv("problems.csv")["probability_late"].between(0, 1).tolist() == [True] * 10


@pytest.mark.slow
def test_tagging_guide_tags_every_word(model_directory):
    variables = run_guide("docs/tagging.md", "conll", model_directory)
    assert variables["record"]["words"] == ["Eva", "visits", "San", "Remo"]
    assert [len(record["prediction"]) for record in variables["records"]] == [3, 3]
    words, tagged_words = (Path(name).read_text().split()[::2] for name in ("names.conll", "tagged.conll"))
    assert tagged_words == words


@pytest.mark.slow
def test_callable_example_ranks_and_reports_without_function(model_directory, monkeypatch):
    example = read_code_blocks(API_PAGE, "python")[1]
    variables = execute_code(example.replace(DOCUMENTED_MODEL, str(model_directory)))
    run = variables["run"]
    table = variables["table"].query("split == 'test'")
    assert (table["text"].str.contains("late") == (table["reference"] == "complaint")).all()
    costs = variables["cost"](table["prediction"], table["reference"])
    assert run.scores["test"]["mail"]["cost"] == pytest.approx(sum(costs) / len(costs))

    monkeypatch.setattr(callables, "_functions_by_entry_name", {})
    [record] = t2t_mtl.leaderboard(t2t_mtl.LeaderboardConfig(folders=[run.path])).records
    assert record["scores"]["mail"]["mean"] == pytest.approx(run.scores["test"]["mail"]["cost"])
    assert record["rank"] == 1
    report_path = t2t_mtl.report(t2t_mtl.ReportConfig(folders=[run.path], output="report.html"))
    assert "cost@" in report_path.read_text("utf-8")
    assert len(t2t_mtl.TrainedModel(run.path).predict("Order 1 is late.")) == 1
    with pytest.raises(t2t_mtl.UserError, match="cost is a Python function"):
        t2t_mtl.evaluate(t2t_mtl.EvaluateConfig(model=run.path))
