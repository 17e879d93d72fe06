import shlex

import pytest

import t2t_mtl
from t2t_mtl import UserError
from t2t_mtl.cli.command_table import COMMANDS
from t2t_mtl.cli.parser import parse_arguments

TRAINER_ARGUMENTS = [
    ("learning_rate", "lr"),
    ("per_device_train_batch_size", "batch_size"),
    ("max_steps", "steps"),
    ("num_train_epochs", "epochs"),
    ("output_dir", "log_dir"),
    ("model_name_or_path", "model"),
    ("warmup_ratio", "warmup"),
    ("gradient_checkpointing", "activation_checkpointing"),
    ("gradient_accumulation_steps", "micro_batch_tokens"),
    ("max_grad_norm", "grad_clip"),
    ("bf16", "precision"),
    ("fp16", "precision"),
    ("eval_steps", "eval_every"),
    ("save_steps", "checkpoint_every"),
    ("report_to", "trackers"),
    ("fsdp", "shard"),
    ("run_name", "name"),
    ("load_best_model_at_end", "select"),
    ("resume_from_checkpoint", "log_dir"),
]


def read_help(arguments, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments(arguments)
    return capsys.readouterr().out


def test_flags_override_config_file_with_either_separator(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "tasks: [glue]\nsteps: 5\nlr: 1e-3\nbatch-size: 4\neval_untrained: true"
    )
    _, config = parse_arguments(
        ["train", "--config", "run.yaml", "--steps=7", "--prompt_style", "my_style", "--no-eval-untrained"]
    )
    assert config.tasks == ["glue"]
    assert config.steps == 7
    assert config.lr == 1e-3
    assert config.batch_size == 4
    assert config.prompt_style == "my_style"
    assert config.eval_untrained is False


def test_tasks_command_joins_positional_and_flag_tasks():
    _, config = parse_arguments(["tasks", "show", "glue/rte", "--tasks", "glue/cola"])
    assert config.tasks == ["glue/rte", "glue/cola"]


def test_positional_setting_is_read_from_config_file(tmp_path):
    (tmp_path / "settings.yaml").write_text("folders: [runs]")
    _, config = parse_arguments(["leaderboard", "--config", "settings.yaml"])
    assert config.folders == [tmp_path / "runs"]


@pytest.mark.parametrize(("trainer_name", "setting_name"), TRAINER_ARGUMENTS)
def test_trainer_flag_error_names_equivalent_flag(trainer_name, setting_name):
    expected_flag = f"--{setting_name.replace('_', '-')}"
    with pytest.raises(UserError, match=f"Trainer; use {expected_flag}[,.]"):
        parse_arguments(["train", "--tasks", "glue", f"--{trainer_name}", "1"])


@pytest.mark.parametrize(("trainer_name", "setting_name"), TRAINER_ARGUMENTS)
def test_trainer_key_error_names_equivalent_key(trainer_name, setting_name, tmp_path):
    (tmp_path / "run.yaml").write_text(f"tasks: [glue]\n{trainer_name}: 1")
    with pytest.raises(UserError, match=f"Trainer; use {setting_name}[,.]"):
        parse_arguments(["train", "--config", "run.yaml"])


def test_trainer_flag_error_omits_setting_that_command_lacks():
    with pytest.raises(UserError, match="does not accept --learning-rate") as error_info:
        parse_arguments(["evaluate", "--learning-rate=1"])
    assert "--lr" not in str(error_info.value)


def test_version_flag_prints_package_version(capsys):
    assert read_help(["--version"], capsys) == f"t2t-mtl {t2t_mtl.__version__}\n"


def test_program_help_lists_every_command(capsys):
    assert set(COMMANDS) <= set(read_help(["--help"], capsys).split())


def test_train_help_groups_flags(capsys):
    sections = {
        section.partition(":")[0]: section for section in read_help(["train", "-h"], capsys).split("\n\n")
    }
    assert "--lr" in sections["Optimization"]
    assert "--engine" in sections["Speed and memory"]


@pytest.mark.parametrize("command_name", COMMANDS)
def test_command_help_ends_with_valid_examples(command_name, capsys):
    example_lines = read_help([command_name, "--help"], capsys).partition("Examples:\n")[2].splitlines()
    parsed_names = {parse_arguments(shlex.split(line)[1:])[0] for line in example_lines}
    assert parsed_names == {command_name}
