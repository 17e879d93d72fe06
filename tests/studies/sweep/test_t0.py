"""Evaluation-only tasks, untrained entries and in-context examples, from the commands to a study file."""

import shlex
from pathlib import Path

import pytest
import yaml

import t2t_mtl
from t2t_mtl import EvaluateConfig, LeaderboardConfig, SweepConfig, TrainConfig, UserError
from t2t_mtl.cli.main import main
from t2t_mtl.studies.sweep.planner import plan_runs
from tests.support.run_files import read_losses
from tests.test_docs import read_code_blocks

pytestmark = pytest.mark.slow


def test_eval_tasks_do_not_affect_training_or_selection(study_settings):
    settings = study_settings | {"tasks": ["glue/sst2"], "select": "best-per-task", "eval_every": 1}
    plain_run = t2t_mtl.train(TrainConfig(**settings, keep_overlap=True))
    run = t2t_mtl.train(TrainConfig(**settings, keep_overlap=True, eval_tasks=["glue/mnli"]))
    assert run.path != plain_run.path
    assert read_losses(run.path) == read_losses(plain_run.path)
    assert run.log.keys() == plain_run.log.keys()
    assert run.evaluation["step"] == plain_run.evaluation["step"]
    assert run.evaluation["eval_tasks"] == ["glue/mnli"]

    evaluated_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, eval_limit=4))
    assert evaluated_run.scores == run.scores
    assert list(run.scores["test"]) == ["glue/sst2", "glue/mnli"]
    single_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, tasks=["glue/sst2"], eval_limit=4))
    assert list(single_run.scores["test"]) == ["glue/sst2"]


def test_sweep_repeats_untrained_entry_only_if_seed_selects_shots(study_settings, run_study):
    settings = study_settings | {"tasks": "glue/sst2", "scoring": "rank", "eval_splits": ["test"]}
    variants = {"zero-shot": {"steps": 0}, "few-shot": {"steps": 0, "shots": 2}}
    result = run_study(base=settings, variants=variants, grid={"lr": [0.1, 0.2]}, seeds=2, baselines=True)
    assert [sweep_run.config.name for sweep_run in result.runs] == ["zero-shot", "few-shot", "few-shot"]
    assert len({sweep_run.run.read_predictions()[0]["loss"] for sweep_run in result.runs}) == 3
    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["out"])).records
    assert {record["name"]: record["seeds"] for record in records} == {"zero-shot": 1, "few-shot": 2}


def test_plan_rejects_untrained_entry_without_heads(study_settings, write_study, tmp_path):
    study_path = write_study(base=study_settings | {"family": "heads", "steps": 0})
    with pytest.raises(UserError, match="is a text-to-text model, not a heads one"):
        plan_runs(SweepConfig(study=study_path), tmp_path / "out")


@pytest.mark.usefixtures("run_study")
def test_guide_example_scores_every_template(reference_directory, model_directory, capsys):
    [study_text] = read_code_blocks("docs/t0.md", "yaml")
    Path("t0.yaml").write_text(study_text)
    sweep_command, leaderboard_command, _ = read_code_blocks("docs/t0.md", "sh")[0].splitlines()
    overrides = [
        *("--data-dir", str(reference_directory / "data")),
        *("--model", str(model_directory)),
        *("--steps", "1", "--eval-limit", "4"),
    ]
    assert main([*shlex.split(sweep_command)[1:], *overrides]) == 0
    for name in yaml.safe_load(study_text)["variants"]:
        run = t2t_mtl.Run(Path("runs/t0", name, "seed-0"))
        templates = run.evaluation["templates"]["test"]["superglue/cb"]
        assert len(templates) == 15
        assert all(scores["held_out"] for scores in templates.values())
        records = [record for record in run.read_predictions() if record["task"] == "superglue/cb"]
        assert {record["template"] for record in records} == set(templates)

    capsys.readouterr()
    assert main(shlex.split(leaderboard_command)[1:]) == 0
    assert "interquartile range" in capsys.readouterr().out
