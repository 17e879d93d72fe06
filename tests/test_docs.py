"""The examples in the documentation run, and its links and source paths exist."""

import json
import logging
import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import t2t_mtl
from t2t_mtl.cli.command_table import COMMANDS
from t2t_mtl.cli.main import main
from t2t_mtl.cli.parser import parse_arguments
from t2t_mtl.metrics.predictions import NumericPredictions

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATHS = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CHANGELOG.md",
    *sorted((REPOSITORY_ROOT / "docs").glob("*.md")),
]
TUTORIAL_PAGE = "docs/your-own-tasks.md"
API_PAGE = "docs/python-api.md"


def read_page(page):
    return (REPOSITORY_ROOT / page).read_text("utf-8")


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def execute_code(source, **variables):
    """Run `source` with the global `variables`, and return all its global variables."""
    exec(source, variables)
    return variables


def list_heading_anchors(page):
    """Return the URL fragment that GitHub assigns to each heading of `page`."""
    headings = re.findall(r"^#+ (.+)", read_page(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_valid_link(page_path, link):
    relative_path, _, anchor = link.partition("#")
    target_path = page_path.parent / relative_path if relative_path else page_path
    if not target_path.exists():
        return False
    return not anchor or anchor in list_heading_anchors(target_path)


@pytest.mark.slow
@pytest.mark.network
def test_api_example_ranks_labels_of_trained_model():
    variables = execute_code(read_code_blocks(API_PAGE, "python")[0])
    trained_run = variables["run"]
    ranked_run = variables["ranked_run"]
    assert Path(ranked_run.config.model) == trained_run.path

    records = [record for record in ranked_run.read_predictions() if record["split"] == "test"]
    assert len(records) == 20
    for record in records:
        probabilities = record["probabilities"]
        assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
        assert record["prediction"] == max(probabilities, key=probabilities.get)
        assert math.exp(-record["loss"]) == pytest.approx(probabilities[record["reference"]], abs=1e-4)
    expected_accuracy = 100 * np.mean([record["prediction"] == record["reference"] for record in records])
    assert ranked_run.scores["test"]["demo/mood"]["accuracy"] == pytest.approx(expected_accuracy)
    assert [example["task"] for example in variables["examples"]] == ["tabular/y1"] * 5


def test_logging_example_suppresses_info_messages(caplog):
    # The fixture restores the logger's level after the test.
    caplog.set_level(logging.INFO, logger="t2t_mtl")
    execute_code(read_code_blocks(API_PAGE, "python")[-1])
    assert not logging.getLogger("t2t_mtl.commands.train").isEnabledFor(logging.INFO)


@pytest.mark.parametrize("public_name", t2t_mtl.__all__)
def test_api_page_documents_public_name(public_name):
    assert re.search(rf"[`(.]{public_name}[`(]", read_page(API_PAGE))


def test_task_file_example_renders_its_styles(tmp_path, glue_directory):
    (tmp_path / "task.yaml").write_text(read_code_blocks("docs/tasks.md", "yaml")[0])
    config = t2t_mtl.TasksConfig(
        action="show",
        tasks=["task.yaml"],
        data_dir=glue_directory,
        rows=2,
        prompt_style="question",
        label_style="plain",
    )
    assert [example["target"] for example in t2t_mtl.tasks(config)] == ["yes", "no"]


@pytest.mark.slow
@pytest.mark.network
def test_tutorial_commands_write_documented_results(tmp_path, capsys):
    for table_name, table in zip(["tickets", "lab"], read_code_blocks(TUTORIAL_PAGE, "csv"), strict=True):
        (tmp_path / f"{table_name}.csv").write_text(table)
    for task_file in read_code_blocks(TUTORIAL_PAGE, "yaml"):
        task_name = task_file.splitlines()[0].removeprefix("name: ")
        (tmp_path / f"{task_name}.yaml").write_text(task_file)
    for command_line in "".join(read_code_blocks(TUTORIAL_PAGE, "sh")).splitlines():
        _program, *arguments = shlex.split(command_line)
        assert main(arguments) == 0, command_line

    output = capsys.readouterr().out
    for quoted_output in (
        "team subject: Invoice body: Where is my invoice for March?",
        "4 train/test duplicates",
    ):
        assert quoted_output in read_page(TUTORIAL_PAGE)
        assert quoted_output in output
    records = read_json_lines(tmp_path / "predictions.jsonl")
    assert len(records) == 6
    assert {record["prediction"] for record in records} <= {"billing", "tech"}
    _team_audit, hours_audit = t2t_mtl.Run(tmp_path / "joint").audit
    assert hours_audit["train_rows_in_test"] == 4
    assert hours_audit["overlap"] == {"team": 2}
    coefficients = t2t_mtl.Run(tmp_path / "lab").coefficients
    assert coefficients["columns"] == ["heat", "time"]
    assert "coating=zinc" in coefficients["tasks"]["lab/passed"]["b3"]


@pytest.mark.slow
def test_tutorial_python_example_predicts_both_classes():
    [example] = read_code_blocks(TUTORIAL_PAGE, "python")
    records = execute_code(example)["predictions"]
    assert [record["prediction"] for record in records] == ["False", "True"]


def test_metric_example_computes_mean_absolute_error():
    [example] = read_code_blocks("docs/extending.md", "python")
    functions = execute_code(example, np=np, NumericPredictions=NumericPredictions)
    predictions = NumericPredictions(np.array([1.0, 5.0]), np.array([2.0, 2.0]))
    assert functions["compute_mae"](predictions) == 2
    assert functions["compute_mae_influence"](predictions).tolist() == [1, 3]


@pytest.mark.slow
def test_study_example_plans_every_run(tmp_path, model_directory, capsys):
    (tmp_path / "study.yaml").write_text(read_code_blocks("docs/studies.md", "yaml")[0])
    assert main(["sweep", "study.yaml", "--dry-run", "--model", str(model_directory)]) == 0
    assert "30 runs, 30 to do" in capsys.readouterr().out


def test_command_examples_parse_for_every_command():
    blocks = [block for page_path in PAGE_PATHS for block in read_code_blocks(page_path, "sh")]
    command_names = set()
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        # `--version` exits instead of returning a command.
        if line.startswith("t2t-mtl ") and line != "t2t-mtl --version":
            _program, *arguments = shlex.split(line, comments=True)
            command_name, _config = parse_arguments(arguments)
            command_names.add(command_name)
    assert command_names == set(COMMANDS)


def test_demo_config_parses():
    _command_name, config = parse_arguments(["train", "--config", str(REPOSITORY_ROOT / "scripts/demo.yaml")])
    assert config.tasks == ["demo"]


@pytest.mark.parametrize("command_name", ["taskonomy", "fewshot"])
def test_transfer_study_config_parses(command_name):
    config_path = REPOSITORY_ROOT / f"scripts/studies/transfer/glue-{command_name}.yaml"
    _command_name, config = parse_arguments([command_name, "--config", str(config_path)])
    assert config.tasks


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_page_has_no_broken_link(page_path):
    links = re.findall(r"\]\((?!http)([^)]+)", read_page(page_path))
    assert [link for link in links if not is_valid_link(page_path, link)] == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_page_names_only_existing_source_files(page_path):
    base_directories = [REPOSITORY_ROOT, REPOSITORY_ROOT / "t2t_mtl"]
    missing_paths = [
        source_path
        for source_path in re.findall(r"`(\w+/[\w/]+\.(?:py|sh))`", read_page(page_path))
        if not any((directory / source_path).is_file() for directory in base_directories)
    ]
    assert missing_paths == []
