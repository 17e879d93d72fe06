"""How a leaderboard reads the records of `tune` and `stages`."""

import pytest

import t2t_mtl
from t2t_mtl import LeaderboardConfig
from t2t_mtl.runs.study_record import StageRecord, StudyRecord, TrialRecord, TuningRecord, write_study_record
from tests.support.run_factory import create_finished_run, update_file


def build_leaderboard(**settings):
    return t2t_mtl.leaderboard(LeaderboardConfig(folders=["."], **settings))


def create_study_run(directory, scores, record, **settings):
    run = create_finished_run(directory, scores, **settings)
    write_study_record(run, record)
    return run


def build_tuning_record(selected_lr):
    trials = [
        TrialRecord(settings={"lr": selected_lr}, dev_scores={"a": 70.0}),
        TrialRecord(settings={"lr": 9.0}, dev_scores={}),
    ]
    return TuningRecord(selected={"lr": selected_lr}, trials=trials, seed=0)


def test_tuned_method_is_one_entry_with_separately_tuned_baselines(tmp_path):
    record = StudyRecord(variant_index=0, baseline_ids={"a": "A", "b": "B"}, tuning=build_tuning_record(0.1))
    create_study_run(tmp_path / "joint", {"a": 30, "b": 20}, record, lr=0.1)
    create_study_run(tmp_path / "trial", {"a": 40, "b": 40}, StudyRecord(role="trial"), lr=9.0)
    for task_name, lr in {"a": 0.2, "b": 0.3}.items():
        record = StudyRecord(method_id=task_name.upper(), tuning=build_tuning_record(lr))
        create_study_run(tmp_path / task_name, {task_name: 10}, record, lr=lr)
    leaderboard = build_leaderboard()
    joint, baseline = leaderboard.records
    assert (joint["name"], joint["tuning"], baseline["name"]) == ("joint", "selected", "single-task")
    assert joint["transfer"]["a"]["mean"] == 50
    assert not leaderboard.warnings
    assert "joint: lr=0.1; single-task (a): lr=0.2; single-task (b): lr=0.3." in str(leaderboard)
    outcomes = [record["outcome"] for record in build_leaderboard(table="tuning").records]
    assert outcomes == ["selected", "diverged"] * 3


def test_stages_aggregate_seeds_and_report_forgetting(tmp_path):
    for seed in range(3):
        create_study_run(tmp_path / f"first/{seed}", {"b": 30 + seed}, StudyRecord(role="stage"), seed=seed)
        create_study_run(tmp_path / f"after/{seed}", {"b": 20}, StudyRecord(role="forgetting"))
        stage = StageRecord(task_names=["b"], run=f"../../first/{seed}", forgetting_run=f"../../after/{seed}")
        run = create_study_run(tmp_path / f"stilts/{seed}", {"a": 25}, StudyRecord(stages=[stage]), seed=seed)
        update_file(run, "evaluation.json", model={"revision": str(seed), "seen_benchmarks": False})
    [record] = build_leaderboard().records
    assert (record["name"], record["seeds"]) == ("stilts", 3)
    assert record["forgetting"]["b"]["seed"] == {"0": -25, "1": -27.5, "2": -30}
    [row] = build_leaderboard(table="forgetting").records
    assert row["after its stage"]["mean"] == pytest.approx(77.5)
    assert row["change"]["high"] < 0
