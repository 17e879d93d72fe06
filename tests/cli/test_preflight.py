import json
import os
import subprocess
import sys

import pytest

from t2t_mtl import PredictConfig, TrainConfig
from t2t_mtl.cli.preflight import validate_task_and_model_names
from tests.support.run_factory import create_finished_run

PREDICT_FILES = "--input rows.csv --output predictions.jsonl"
EXPECTED_ERRORS = {
    "train --tasks glue/rtee": "Did you mean glue/rte",
    "train --tasks missing.yaml": "missing.yaml",
    "train --tasks demo --model ./missing": "no model directory ./missing",
    "train --tasks demo --model runs/missing": "model runs/missing",
    "train --tasks demo --model runs": "runs contains no model",
    "train --tasks demo --model encoder": "Pass --family heads",
    "train --tasks demo --model checkpoint --model-revision main": "has no revisions",
    "evaluate --tasks missing.yaml": "missing.yaml",
    "evaluate --model missing/run": "model missing/run",
    f"predict --model runs/missing --task custom {PREDICT_FILES}": "model runs/missing",
    f"predict --model missing --task custom {PREDICT_FILES}": "model missing",
    f"predict --model checkpoint --task glue/rtee {PREDICT_FILES}": "Did you mean glue/rte",
    "submit --model ./missing --output glue.zip": "no model directory ./missing",
    "submit --model checkpoint --tasks glu --output glue.zip": "Did you mean glue",
    "taskonomy --tasks missing.yaml --budget 1": "missing.yaml",
    "taskonomy --tasks demo --model ./missing --budget 1": "no model directory ./missing",
    "fewshot --tasks missing.yaml": "missing.yaml",
    "fewshot --tasks demo --model ./missing": "no model directory ./missing",
    "sweep missing-task.yaml": "missing.yaml",
    "sweep study.yaml --model ./missing": "no model directory",
}
# Runs every command in one new interpreter, and reports its error and whether torch had been imported.
PROGRAM = """
import contextlib, io, json, sys
from t2t_mtl.cli.main import main

results = {}
for arguments in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        main(arguments.split())
    results[arguments] = {"stderr": stderr.getvalue(), "imported_torch": "torch" in sys.modules}
print(json.dumps(results))
"""


def write_model_config(model_directory, model_type="t5"):
    model_directory.mkdir(parents=True)
    (model_directory / "config.json").write_text(json.dumps({"model_type": model_type}))


@pytest.fixture(scope="module")
def command_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("preflight")
    (directory / "runs").mkdir()
    write_model_config(directory / "checkpoint")
    write_model_config(directory / "encoder", "bert")
    (directory / "study.yaml").write_text("base: {tasks: [demo/y2]}")
    (directory / "missing-task.yaml").write_text("base: {tasks: [missing.yaml]}")
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(directory / "hub"),
        "T2T_MTL_CACHE": str(directory / "cache"),
    }
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, *EXPECTED_ERRORS],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "expected_message"), EXPECTED_ERRORS.items())
def test_mistyped_name_is_reported_before_torch_is_imported(arguments, expected_message, command_results):
    assert expected_message in command_results[arguments]["stderr"]
    assert not command_results[arguments]["imported_torch"]


@pytest.mark.parametrize("settings", [{}, {"model": "./missing", "family": "numeric"}])
def test_preflight_skips_default_and_unused_model(settings, monkeypatch):
    resolved_names = []
    monkeypatch.setattr("t2t_mtl.cli.preflight.resolve_model_source", resolved_names.append)
    validate_task_and_model_names(TrainConfig(tasks=["demo"], **settings))
    assert resolved_names == []


def test_preflight_leaves_task_name_of_run_to_predict(tmp_path):
    run = create_finished_run(tmp_path / "run", {"custom": 20})
    write_model_config(run.model_directory)
    validate_task_and_model_names(
        PredictConfig(model=run.path, task="custom", input="rows.csv", output="predictions.jsonl")
    )
