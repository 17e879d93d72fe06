import os
import subprocess
import sys

import pytest

import t2t_mtl
from t2t_mtl.cli.main import main
from tests.support.datasets import write_parquet_task
from tests.support.run_files import read_log


@pytest.fixture
def common_flags(model_directory, glue_directory):
    return ["--model", str(model_directory), "--data-dir", str(glue_directory), "--log_dir", "run"]


@pytest.mark.slow
def test_train_prints_scores_and_stored_config_reproduces_run(common_flags, capsys, tmp_path):
    arguments = ["train", "--tasks", "glue/rte", "demo/y2", "--steps=3", "--eval-limit=4", "--eval-untrained"]
    assert main([*arguments, *common_flags]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == ["split", "task", "examples", "invalid", "metric", "before", "after"]
    assert ["test", "glue/rte", "4", "4", "accuracy", "0.0", "0.0"] in lines

    assert main(["train", "--config", "run/config.yaml"]) == 0
    assert "done already" in capsys.readouterr().err

    assert main(["train", "--config", "run/config.yaml", "--log-dir", "repeated"]) == 0
    original_losses = [row["loss"] for row in read_log(tmp_path / "run")]
    assert [row["loss"] for row in read_log(tmp_path / "repeated")] == original_losses


def test_error_message_escapes_terminal_control_characters(capsys):
    assert main(["train", "--tasks", "\x1b[2J"]) == 1
    assert "called '\\x1b[2J'" in capsys.readouterr().err


def test_tasks_list_prints_builtin_tasks(capsys):
    assert main(["tasks", "list"]) == 0
    assert "glue/mnli-mm" in capsys.readouterr().out


def test_tasks_show_prints_rendered_input(capsys):
    assert main(["tasks", "show", "tabular/y1", "--rows", "1"]) == 0
    assert "y1 13 23 34 43" in capsys.readouterr().out


def test_tasks_list_prints_markup_literally(capsys, tmp_path):
    columns = {"text": ["a", "b"], "label": [0, 1]}
    task_path = write_parquet_task(tmp_path, columns, description="[/bold] :smile:")
    assert main(["tasks", "list", task_path]) == 0
    assert "[/bold] :smile:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("train", "'tasks' is required"),
        ("evaluate", "Name the tasks"),
        ("train --tasks glue/rtee", "Did you mean glue/rte"),
        ("train --tasks missing.yaml", "missing.yaml"),
        ("train --tasks glue/mnli-mm", "Add glue/mnli to --tasks"),
        ("train --tasks glue/rte --steps 0", "'steps' should be greater than or equal to 1"),
        ("train --tasks glue/rte --lr nan", "'lr' should be a finite number"),
        ("train --tasks glue/rte --stepz 3", "Did you mean --steps"),
        ("train --tasks glue/rte --precision fp16", "T5 overflows in fp16"),
        ("train --tasks glue/rte --mixing even", "'equal', 'proportional' or 'temperature'"),
        ("train --tasks glue/rte --temperature 5", "Set mixing to temperature"),
        ("train --tasks glue/rte --prompt-style fancy", "no prompt style 'fancy'"),
        ("train --tasks glue/rte --select best --eval-every 0", "needs dev scores"),
        ("train --tasks glue/rte --select best", "needs a dev split"),
        ("train --tasks glue/rte --max-input-tokens 8", "Increase --max-input-tokens"),
        ("train --tasks glue/rte --steps 10000000 --batch-size 1000", "Lower --steps"),
        ("train --config nowhere.yaml", "Cannot read nowhere.yaml"),
        ("evaluate --tasks glue/rte --eval-splits dev", "None of the tasks has a dev split"),
        ("train --tasks glue/rte --family heads --label-style nonsemantic-overlap", "has no verbalizers"),
        ("train --tasks glue/rte --family heads --prompt-style multiprompt", "has no verbalizers"),
        ("train --tasks glue/rte --family heads --scoring rank", "no verbalizers to rank"),
        ("train --tasks glue/rte --family heads --reset-decoder", "has a decoder to reset"),
        ("evaluate --tasks glue/rte --family heads", "Train one first"),
        ("train --tasks glue/rte --label-style multiprompt", "Set prompt_style to multiprompt"),
        ("train --tasks glue/rte --prompt-style multiprompt --label-style nonsemantic-overlap", "contradict"),
        ("train --tasks glue/rte --hold-out-templates 1", "needs several templates"),
        ("train --tasks glue/rte --eval-templates all", "needs several templates"),
        ("train --tasks glue/rte --prompt-style multiprompt --hold-out-templates 5", "none for training"),
        ("train --tasks glue/rte --prompt-style multiprompt --templates-dir .", "--ignore-requires-python"),
        ("train --tasks demo/mood --prompt-style multiprompt", "has no templates"),
        ("fit", "invalid choice"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(
    arguments, expected_message, common_flags, capsys, tmp_path
):
    assert main([*arguments.split(), *common_flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert expected_message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_name", "has_local_model", "expected_hint"),
    [("glue/qqp", True, "glue/QQP"), ("demo", False, "tasks prepare")],
)
def test_train_reports_missing_network(task_name, has_local_model, expected_hint, model_directory, tmp_path):
    model = model_directory if has_local_model else "owner/name"
    offline_environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    result = subprocess.run(
        [sys.executable, "-m", "t2t_mtl", "train", "--tasks", task_name, "--model", model],
        env=offline_environment,
        capture_output=True,
        text=True,
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "network" in line
    assert expected_hint in line


def test_help_and_task_list_import_no_heavy_library():
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, datasets=None, numpy=None)\n"
        "from t2t_mtl.cli.main import main; main(['tasks', 'list']); main(['train', '--help'])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "glue/rte" in result.stdout
    assert "--batch-size" in result.stdout


@pytest.mark.parametrize("name", t2t_mtl.__all__)
def test_public_name_resolves_to_callable(name):
    assert callable(getattr(t2t_mtl, name))
