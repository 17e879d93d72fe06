from pathlib import Path
from statistics import fmean

import pytest

import t2t_mtl
from t2t_mtl import LeaderboardConfig, SweepConfig, TrainConfig, UserError
from t2t_mtl.runs.study_record import read_study_record
from t2t_mtl.studies.sweep.planner import plan_runs
from t2t_mtl.studies.sweep.scheduler import select_shard
from tests.support.datasets import write_custom_task
from tests.support.run_files import read_losses

STEP_COUNT = 8
NUMERIC_SETTINGS = {"tasks": ["demo/y1", "demo/y2"], "family": "numeric", "steps": STEP_COUNT}
LEARNING_RATES = [1e-6, 0.3, 1e-3]


def select_runs(result, role):
    return [sweep_run for sweep_run in result.runs if sweep_run.role == role]


def train_directly(directory, **settings):
    return t2t_mtl.train(TrainConfig(**settings, log_dir=Path("direct", directory)))


@pytest.mark.slow
def test_tune_reports_values_that_are_best_on_dev(run_study, trained_steps):
    study_keys = {"base": NUMERIC_SETTINGS, "tune": {"lr": LEARNING_RATES}, "seeds": 2, "baselines": True}
    result = run_study(**study_keys)
    assert not result.failed
    # For the joint model and each baseline: three trials, and only the second seed after them.
    assert len(trained_steps) == 3 * (3 + 1) * STEP_COUNT
    assert {tuple(trial.run.scores) for trial in select_runs(result, "trial")} == {("dev",)}
    assert not list(Path("out").rglob("*checkpoint*"))

    entries = select_runs(result, "entry")
    for index, entry in enumerate(entries[:3]):
        settings = NUMERIC_SETTINGS | {"tasks": entry.config.tasks}
        runs = {lr: train_directly(f"{index}-{lr}", **settings, lr=lr) for lr in LEARNING_RATES}
        dev_scores = {
            lr: fmean(next(iter(scores.values())) for scores in run.scores["dev"].values())
            for lr, run in runs.items()
        }
        expected_lr = max(dev_scores, key=dev_scores.get)
        assert expected_lr != LEARNING_RATES[0]
        assert read_study_record(entry.run).tuning.selected == {"lr": expected_lr}
        assert entries[index + 3].run.config.lr == expected_lr
        assert entry.run.scores == runs[expected_lr].scores
        assert read_losses(entry.run.path) == read_losses(runs[expected_lr].path)

    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["out"])).records
    summary = {record["name"]: (record["seeds"], len(record["transfer"])) for record in records}
    assert summary == {"study": (2, 2), "single-task": (2, 0)}

    # A further value costs one trial for each model.
    trained_steps.clear()
    assert not run_study(**study_keys | {"tune": {"lr": [1e-7, *LEARNING_RATES]}}).failed
    assert len(trained_steps) == 3 * STEP_COUNT


@pytest.mark.slow
def test_tune_rejects_diverged_trial_and_never_scores_eval_tasks(study_settings, run_study, trained_steps):
    settings = study_settings | {"tasks": ["glue/sst2"], "eval_tasks": ["glue/mnli"], "eval_untrained": True}
    settings |= {"select": "best", "eval_every": 1}
    result = run_study(base=settings, tune={"lr": [1e30, 1e-3]})
    assert [sweep_run.status for sweep_run in result.runs] == ["diverged", "done", "done"]
    _, trial, entry = result.runs
    assert list(trial.run.scores["dev"]) == ["glue/sst2"]
    assert trained_steps.count(3) == 1

    trained_steps.clear()
    run_study(base=settings, tune={"lr": [1e30, 1e-3]})
    assert not trained_steps

    expected_run = train_directly("run", **settings, lr=1e-3)
    for key in ("scores", "untrained_scores", "step"):
        assert entry.run.evaluation[key] == expected_run.evaluation[key]
    assert entry.run.read_predictions() == expected_run.read_predictions()


def test_tune_keeps_runs_when_new_value_wins(run_study):
    settings = NUMERIC_SETTINGS | {"tasks": ["demo/y2"]}
    [entry] = select_runs(run_study(base=settings, tune={"lr": [1e-6, 1e-5]}), "entry")
    scores = entry.run.scores
    [failed_run] = run_study(base=settings, tune={"lr": [1e-6, 1e-5, 0.3]}).failed
    assert "The trials select lr=0.3" in failed_run.error
    assert entry.run.scores == scores


def test_plan_tunes_only_settings_that_variant_leaves_open(write_study, tmp_path):
    variants = {"open": {}, "fixed": {"lr": 0.5}, "own": {"tune": {"prior": [1, 2]}}}
    study_path = write_study(base=NUMERIC_SETTINGS, tune={"lr": LEARNING_RATES}, variants=variants, seeds=2)
    sweep_runs = plan_runs(SweepConfig(study=study_path), tmp_path)
    trial_names = [sweep_run.config.name for sweep_run in sweep_runs if sweep_run.role == "trial"]
    assert trial_names == ["open"] * 3 + ["own"] * 2

    shards = [select_shard(sweep_runs, shard_number, 3) for shard_number in (1, 2, 3)]
    assert [len(shard) for shard in shards] == [6, 1, 4]
    for shard in shards:
        assert {dependency for sweep_run in shard for dependency in sweep_run.dependencies} <= set(shard)


@pytest.mark.parametrize(
    ("study_keys", "expected_message"),
    [
        ({"tune": {"lr": [1, 2]}, "grid": {"lr": [1, 2]}}, "lr is in both grid and tune"),
        ({"tune": {"eval_limit": [1, 2]}}, "eval_limit cannot be tuned"),
        ({"tune": {"seed": [1, 2]}}, "List them under seeds"),
        ({"tune": {"learning_rate": [1, 2]}}, "'learning_rate' is not a known key"),
        ({"variants": {"invalid": {"tune": {"lr": 1}}}}, "'tune.lr' should be a valid list"),
    ],
)
def test_plan_rejects_invalid_tune(study_keys, expected_message, write_study, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        plan_runs(SweepConfig(study=write_study(base=NUMERIC_SETTINGS, **study_keys)), tmp_path)


def test_plan_rejects_tune_without_dev_split(write_study, model_directory, tmp_path):
    task_path = write_custom_task(tmp_path, "text,label\ncat,a\ndog,b\n", test_content="text,label\nsaw,a\n")
    study_path = write_study(base={"tasks": task_path, "model": str(model_directory)}, tune={"lr": [1, 2]})
    with pytest.raises(UserError, match="there is no dev split in custom"):
        plan_runs(SweepConfig(study=study_path), tmp_path / "out")
