"""Run directories written by a release must work in every later release. Never regenerate these files.

They all have protocol 1. The expected values are what that release computed, and the tests use only the
public API and the command line. stored/README.md describes the cases.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
from operator import itemgetter
from pathlib import Path

import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, LeaderboardConfig, Run, TrainConfig, TrainedModel, UserError
from t2t_mtl.cli.main import main
from tests.support.run_files import read_log, read_losses, read_predictions
from tests.support.subprocesses import format_flags

FIXTURE_DIRECTORY = Path(__file__).parent
FORMAT_1_RUNS = sorted(FIXTURE_DIRECTORY.glob("format-1/*"))
ROOT_PLACEHOLDER = "STORED_ROOT"
FAMILY_BY_CASE = {
    "text-to-text": "text-to-text",
    "decoders": "decoders",
    "heads": "heads",
    "idle-head": "heads",
    "pcgrad": "text-to-text",
    "derived-splits": "text-to-text",
    "numeric-linear": "numeric",
    "numeric-network": "numeric",
}
CASES = list(FAMILY_BY_CASE)
# One of its tasks trains on the test examples of the other.
LEAKING_CASE = "derived-splits"
# The keys of evaluation.json that depend on neither the machine nor the wording of messages.
REPRODUCIBLE_EVALUATION_KEYS = [
    "scores",
    "untrained_scores",
    "alone_scores",
    "step",
    "training",
    "shown",
    "added_characters",
    "lost_text",
    "model",
    "data",
]
# A local model's absolute path is part of a run's default name, so the stored name uses a Hub id.
HUB_MODEL_ID = "example/tiny-t5"
HUB_MODEL_REVISION = "0" * 40


@pytest.fixture
def stored_root(tmp_path):
    """Return a copy of the runs of release 0.3.0, with their path placeholders substituted."""
    root = shutil.copytree(FIXTURE_DIRECTORY / "stored" / "0.3.0", tmp_path.resolve() / "stored")
    for file_name in ("config.yaml", "provenance.json", "evaluation.json"):
        for path in root.rglob(file_name):
            path.write_text(path.read_text("utf-8").replace(ROOT_PLACEHOLDER, str(root)), "utf-8")
    return root


def assert_close(actual, expected, location="value"):
    """Compare nested JSON values. Floats may differ by fp32 rounding, and a later release may add keys."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), location
        for key, expected_value in expected.items():
            assert_close(actual[key], expected_value, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, expected_value in enumerate(expected):
            assert_close(actual[index], expected_value, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-4), location
    else:
        assert actual == expected, location


def read_json(path):
    return json.loads(path.read_bytes())


def read_file_contents(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".png"
    }


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def read_log_values(path):
    """Return the rows of the training log at `path` as floats, without timings and empty cells."""
    rows = csv.DictReader(path.read_text("utf-8").splitlines())
    return [
        {column: float(cell) for column, cell in row.items() if cell and column != "seconds"} for row in rows
    ]


def train_with_stored_config(stored_directory, run_directory, *flags, expected_exit_code=0):
    path_flags = format_flags(config=stored_directory / "config.yaml", log_dir=run_directory)
    assert main(["train", *path_flags, *flags]) == expected_exit_code


def assert_same_results(run_directory, expected_directory):
    run = Run(run_directory)
    expected_run = Run(expected_directory)
    assert_close(
        read_log_values(run_directory / "train_log.csv"),
        read_log_values(expected_directory / "train_log.csv"),
        "log",
    )
    assert_close(read_predictions(run_directory), read_predictions(expected_directory), "predictions")
    for key in REPRODUCIBLE_EVALUATION_KEYS:
        assert_close(run.evaluation.get(key), expected_run.evaluation.get(key), key)
    assert_close(run.coefficients, expected_run.coefficients, "coefficients")
    assert_close(run.conflict, expected_run.conflict, "conflict")
    assert run.provenance == expected_run.provenance


def assert_predictions_reproduced(stored_run, **settings):
    """Evaluate the model of `stored_run` on whole splits, and compare the rows that the run predicted."""
    config = EvaluateConfig(model=stored_run.path, precision="fp32", keep_overlap=True, **settings)
    run = t2t_mtl.evaluate(config)
    get_key = itemgetter("task", "split", "index")
    records = {get_key(record): record for record in run.read_predictions()}
    assert stored_run.read_predictions()
    for expected in stored_run.read_predictions():
        assert_close(records[get_key(expected)], expected, str(expected))
    assert (stored_run.protocol, run.protocol) == (1, 2)


@pytest.mark.parametrize("case", CASES)
def test_run_properties_return_stored_content(stored_root, case):
    directory = stored_root / case / "finished"
    run = Run(directory)
    evaluation = read_json(directory / "evaluation.json")
    assert run.path == directory
    assert run.config.family == FAMILY_BY_CASE[case]
    assert run.evaluation == evaluation
    assert run.scores == evaluation["scores"]
    assert run.provenance == read_json(directory / "provenance.json")
    assert run.audit == read_json(directory / "audit.json")["tasks"]
    assert run.conflict == read_json_lines(directory / "conflict.jsonl")
    assert run.read_predictions() == read_predictions(directory)
    assert run.mistakes == read_json_lines(directory / "mistakes.jsonl")
    assert run.log["loss"].tolist() == read_losses(directory)
    if FAMILY_BY_CASE[case] == "numeric":
        assert run.coefficients == read_json(directory / "model" / "coefficients.json")
    else:
        assert run.coefficients is None


@pytest.mark.parametrize("case", CASES)
def test_trained_model_reproduces_predictions_without_training_inputs(stored_root, case):
    input_path = shutil.copy(stored_root / "inputs" / "unlabeled.csv", stored_root)
    shutil.rmtree(stored_root / "inputs")
    expected_by_task = read_json(stored_root / case / "expected_predictions.json")
    for task_name, expected_predictions in expected_by_task.items():
        model = TrainedModel(stored_root / case / "finished", task_name, precision="fp32")
        assert_close(model.predict(Path(input_path)), expected_predictions, task_name)


@pytest.mark.parametrize("case", CASES)
def test_evaluate_reproduces_stored_predictions(stored_root, case):
    assert_predictions_reproduced(Run(stored_root / case / "finished"))


def test_leaderboard_reproduces_stored_scores(stored_root):
    config = LeaderboardConfig(folders=[stored_root / case / "finished" for case in CASES], format="json")
    records = json.loads(str(t2t_mtl.leaderboard(config)))
    expected_records = read_json(stored_root / "expected_leaderboard.json")
    assert {record["name"] for record in records} == set(CASES)
    # The methods of the intervals and of the average over tasks are not part of a stored run.
    get_stored_values = itemgetter("seeds", "metrics", "rows", "invalid_percent", "seconds")
    records_by_name = {record["name"]: record for record in records}
    for expected in expected_records:
        record = records_by_name[expected["name"]]
        assert_close(list(get_stored_values(record)), list(get_stored_values(expected)), record["name"])
        expected_means = {name: {"mean": score["mean"]} for name, score in expected["scores"].items()}
        assert_close(record["scores"], expected_means, record["name"])
        assert record["protocol"] == 1


@pytest.mark.parametrize("case", CASES)
def test_stopped_run_resumes_to_uninterrupted_results(stored_root, case):
    directory = stored_root / case / "stopped"
    stored_timings = [row["seconds"] for row in read_log(directory)]
    train_with_stored_config(directory, directory, *(["--keep-overlap"] if case == LEAKING_CASE else []))
    # A run that restarted from step 0 would have other timings.
    timings = [row["seconds"] for row in read_log(directory)]
    assert timings[: len(stored_timings)] == stored_timings
    assert_same_results(directory, stored_root / case / "finished")


def test_stopped_run_with_leak_is_refused_and_its_checkpoint_opens_as_model(stored_root, capsys):
    directory = stored_root / LEAKING_CASE / "stopped"
    contents = read_file_contents(directory)
    train_with_stored_config(directory, directory, expected_exit_code=1)
    message = capsys.readouterr().err
    assert "continue a leak: 50 training examples of rating are test examples of animal" in message
    assert f"--model {directory}" in message

    [record] = TrainedModel(directory, "animal", precision="fp32").predict([{"text": "a cat", "count": 2}])
    assert record["prediction"] in ("bird", "cat", "dog")
    flags = format_flags(model=directory, steps=1, lr=1e-30)
    train_with_stored_config(directory, "child", *flags)
    assert read_file_contents(directory) == contents
    child_config = Run(Path("child")).config
    assert (child_config.protocol, child_config.model_protocol) == (2, 1)


@pytest.mark.parametrize("case", ["decoders", "numeric-linear"])
def test_stored_config_starts_run_of_current_protocol(stored_root, case, tmp_path):
    stored_run = Run(stored_root / case / "finished")
    train_with_stored_config(stored_run.path, tmp_path / "run")
    run = Run(tmp_path / "run")
    assert run.protocol == 2
    assert run.scores["test"].keys() == stored_run.scores["test"].keys()


@pytest.mark.parametrize("case", CASES)
def test_finished_run_is_returned_unchanged_with_warning(stored_root, case, caplog):
    directory = stored_root / case / "finished"
    contents = read_file_contents(directory)
    train_with_stored_config(directory, directory)
    assert read_file_contents(directory) == contents
    assert "earlier protocol 1, and is returned unchanged" in caplog.text


def test_stopped_run_without_checkpoint_restarts_under_current_protocol(stored_root):
    run = Run(stored_root / "numeric-linear" / "stopped")
    run.checkpoint_path.unlink()
    train_with_stored_config(run.path, run.path)
    assert run.protocol == 2


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [("animal.yaml", "kind:", "prompts: 'which {text} {count}'\nkind:"), ("sentences.csv", "cat", "dog")],
)
def test_stopped_run_is_refused_after_edit_of_its_inputs(stored_root, file_name, old_text, new_text):
    path = stored_root / "inputs" / file_name
    path.write_text(path.read_text("utf-8").replace(old_text, new_text, 1), "utf-8")
    run = Run(stored_root / "derived-splits" / "stopped")
    with pytest.raises(UserError, match=r"whose (tasks|data) differed \(animal"):
        t2t_mtl.train(TrainConfig(**run.config.model_dump()))


@pytest.mark.parametrize("case", CASES)
def test_stopped_run_opens_as_model_without_being_modified(stored_root, case):
    directory = stored_root / case / "stopped"
    contents = read_file_contents(directory)
    run = t2t_mtl.evaluate(EvaluateConfig(model=directory, precision="fp32", eval_limit=2))
    assert run.scores["test"].keys() == Run(stored_root / case / "finished").scores["test"].keys()
    assert read_file_contents(directory) == contents


def create_hub_cache(cache_directory, model_directory):
    """Create a Hugging Face cache that resolves `HUB_MODEL_ID` offline to the files of `model_directory`."""
    repository = cache_directory / f"models--{HUB_MODEL_ID.replace('/', '--')}"
    shutil.copytree(model_directory, repository / "snapshots" / HUB_MODEL_REVISION)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(HUB_MODEL_REVISION)


def copy_to_default_directory(fixture_directory):
    """Copy the stopped run in `fixture_directory` to runs/ under its stored name. Return the new path."""
    (stored_directory,) = fixture_directory.glob("train-*")
    return shutil.copytree(stored_directory, Path("runs", stored_directory.name))


def assert_resumed_in_default_directory(directory, fixture_directory):
    assert list(Path("runs").iterdir()) == [directory]
    assert read_log(directory)[2]["seconds"] == read_log(fixture_directory / directory.name)[2]["seconds"]
    assert_close(
        read_log_values(directory / "train_log.csv"),
        read_log_values(fixture_directory / "expected_log.csv"),
        "log",
    )


def test_stopped_numeric_run_is_found_in_default_directory(stored_root):
    fixture_directory = stored_root / "default-directory" / "numeric"
    directory = copy_to_default_directory(fixture_directory)
    flags = format_flags(tasks=["demo/y1", "demo/y2"], family="numeric", steps=6, eval_limit=5)
    assert main(["train", *flags]) == 0
    assert_resumed_in_default_directory(directory, fixture_directory)

    # The finished run is no result of the current protocol, so the same command starts another.
    contents = read_file_contents(directory)
    assert main(["train", *flags]) == 0
    assert sorted(Run(path).protocol for path in Path("runs").iterdir()) == [1, 2]
    assert read_file_contents(directory) == contents


@pytest.mark.slow
def test_stopped_text_run_is_found_in_default_directory(stored_root, tmp_path):
    fixture_directory = stored_root / "default-directory" / "text-to-text"
    directory = copy_to_default_directory(fixture_directory)
    create_hub_cache(tmp_path / "hub", stored_root / "inputs" / "model")
    # huggingface_hub reads these variables on import, so the command runs in a new interpreter.
    environment = os.environ | {
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    flags = format_flags(
        tasks=["demo/mood", "demo/y2"],
        model=HUB_MODEL_ID,
        precision="fp32",
        batch_size=4,
        steps=6,
        eval_limit=5,
    )
    subprocess.run([sys.executable, "-m", "t2t_mtl", "train", *flags], env=environment, check=True)
    assert_resumed_in_default_directory(directory, fixture_directory)


@pytest.mark.parametrize("stored_directory", FORMAT_1_RUNS, ids=lambda directory: directory.name)
def test_evaluate_reproduces_format_1_predictions(stored_directory, tmp_path):
    stored_run = Run(shutil.copytree(stored_directory, tmp_path / "stored"))
    assert stored_run.scores
    assert stored_run.config.family == stored_directory.name
    assert_predictions_reproduced(stored_run, eval_splits=["test"])


def test_format_1_checkpoint_resumes_to_uninterrupted_losses(tmp_path):
    stored_directory = FIXTURE_DIRECTORY / "stopped-1" / "run"
    directory = shutil.copytree(stored_directory, tmp_path / "stopped")
    config_path = directory / "config.yaml"
    initial_model = FIXTURE_DIRECTORY / "format-1" / "text-to-text"
    config_path.write_text(config_path.read_text().replace("MODEL", str(initial_model)))
    train_with_stored_config(directory, directory)
    expected_rows = read_log_values(FIXTURE_DIRECTORY / "stopped-1" / "unbroken_log.csv")
    assert read_log(directory)[2]["seconds"] == read_log(stored_directory)[2]["seconds"]
    assert read_losses(directory) == pytest.approx([row["loss"] for row in expected_rows], rel=1e-4)
