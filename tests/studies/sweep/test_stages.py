from collections import Counter
from pathlib import Path

import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, LeaderboardConfig, Run, SweepConfig, TrainConfig, UserError
from t2t_mtl.data.task import load_tasks
from t2t_mtl.runs.study_record import read_study_record
from t2t_mtl.studies.sweep.planner import plan_runs
from tests.support.datasets import write_custom_task
from tests.support.run_files import read_losses
from tests.test_docs import read_code_blocks

FIRST_STAGE = {"tasks": ["glue/mnli"], "steps": 2}


@pytest.fixture
def plan_study(write_study, tmp_path):
    def plan_study_runs(**study_keys):
        return plan_runs(SweepConfig(study=write_study(**study_keys)), tmp_path / "out")

    return plan_study_runs


@pytest.mark.slow
@pytest.mark.parametrize("family", ["text-to-text", "heads"])
def test_stages_equal_consecutive_commands(family, study_settings, run_study, trained_steps):
    settings = study_settings | {"tasks": ["glue/sst2"], "steps": 1, "family": family}
    study_keys = {"base": settings, "stages": [FIRST_STAGE, {}], "seeds": 2, "baselines": True}
    result = run_study(**study_keys, keep_models=False)
    assert not result.failed
    assert not list(Path("out").rglob("model"))
    trained_steps.clear()
    assert not run_study(**study_keys).failed
    assert not trained_steps

    first_run = t2t_mtl.train(TrainConfig(**settings | FIRST_STAGE, seed=1, log_dir="first"))
    second_run = t2t_mtl.train(TrainConfig(**settings | {"model": "first"}, seed=1, log_dir="second"))
    later_evaluation = t2t_mtl.evaluate(EvaluateConfig(model="second", tasks=["glue/mnli"], eval_limit=4))
    entry_run = Run(Path("out/study/seed-1"))
    assert read_losses(entry_run.path) == read_losses(second_run.path)
    [stage] = read_study_record(entry_run).stages
    assert Run(entry_run.path / stage.run).read_predictions() == first_run.read_predictions()
    forgetting_run = Run(entry_run.path / stage.forgetting_run)
    assert forgetting_run.read_predictions() == later_evaluation.read_predictions()

    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["out"])).records
    summary = {record["name"]: (record["seeds"], list(record["transfer"])) for record in records}
    assert summary == {"study": (2, ["glue/sst2"]), "single-task": (2, [])}


def test_plan_shares_first_stage_between_variants(study_settings, plan_study):
    variants = {
        "fast": {"stages": [FIRST_STAGE, {"tasks": "glue/sst2"}]},
        "slow": {"stages": [FIRST_STAGE, {"tasks": "glue/sst2", "lr": 1e-5}]},
    }
    sweep_runs = plan_study(base=study_settings, variants=variants, seeds=2)
    assert [sweep_run.role for sweep_run in sweep_runs] == ["stage", *["entry", "forgetting"] * 2] * 2
    assert sweep_runs[1].parent is sweep_runs[3].parent is sweep_runs[0]
    assert sweep_runs[6].parent is sweep_runs[5]


@pytest.mark.slow
def test_sweep_fine_tunes_each_task_from_tuned_joint_variant(run_study):
    settings = {"tasks": ["demo/y1", "demo/y2"], "family": "numeric", "steps": 5}
    variants = {"fine-tuned": {"stages": [{}, {"groups": ["demo/y1", "demo/y2"], "lr": 0.01}]}, "joint": {}}
    result = run_study(base=settings, variants=variants, tune={"lr": [1e-6, 0.3]}, seeds=2)
    assert not result.failed
    roles = [sweep_run.role for sweep_run in result.runs]
    assert {role: roles.count(role) for role in roles} == {"trial": 2, "entry": 6, "forgetting": 4}
    assert Run(Path("out/fine-tuned/group-2/seed-1")).config.model == str(Path("out/joint/seed-1").resolve())
    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["out"])).records
    assert {record["name"]: record["seeds"] for record in records} == {"fine-tuned": 2, "joint": 2}


def test_stages_omit_examples_that_other_stages_score(plan_study, model_directory, tmp_path):
    def write_task(name, train_numbers, test_numbers):
        train_content, test_content = (
            "text,label\n" + "".join(f"the good cat saw dog number {row},{row % 2}\n" for row in numbers)
            for numbers in (train_numbers, test_numbers)
        )
        (tmp_path / name).mkdir()
        return write_custom_task(tmp_path / name, train_content, test_content=test_content, name=name)

    first_task = write_task("first", range(10), range(20, 24))
    second_task = write_task("second", range(22, 32), range(7, 11))
    variants = {"direct": {}, "staged": {"stages": [{"tasks": first_task}, {}]}}
    base = {"model": str(model_directory), "tasks": second_task}
    row_counts = [
        (task.name, len(task.splits["train"]))
        for sweep_run in plan_study(base=base, variants=variants, baselines=True)
        if sweep_run.role != "forgetting"
        for task in load_tasks(sweep_run.config, ["train"])
    ]
    assert row_counts == [("second", 8), ("first", 7), ("second", 8), ("second", 8)]


def test_sweep_skips_runs_after_failed_stage(study_settings, run_study):
    result = run_study(base=study_settings, stages=[FIRST_STAGE | {"lr": 1e30}, {"tasks": "glue/sst2"}])
    assert [sweep_run.status for sweep_run in result.runs] == ["failed"] * 3
    assert result.runs[1].error.startswith("It needs stages/glue-mnli-")


@pytest.mark.parametrize(
    ("stages", "expected_message"),
    [
        ([{}, {"model": "other"}], "stage 2: it starts from the model of the stage before"),
        ([{"groups": ["glue/sst2"]}, {}], "stage 1: only the last stage can have groups"),
        ([{"steps": 0}, {}], "stage 1: a stage needs at least one step"),
        ([FIRST_STAGE, {"tasks": "glue/sst2", "eval_tasks": "glue/mnli"}], "another stage trains on it"),
        ("glue/mnli", "'stages' should be a valid list"),
    ],
)
def test_plan_rejects_invalid_stages(stages, expected_message, study_settings, plan_study):
    with pytest.raises(UserError, match=expected_message):
        plan_study(base=study_settings, stages=stages)


def test_plan_shares_stages_of_documented_example(reference_directory, model_directory):
    Path("study.yaml").write_text(read_code_blocks("docs/studies.md", "yaml")[1])
    config = SweepConfig(study="study.yaml", model=model_directory, data_dir=reference_directory / "data")
    roles = Counter(sweep_run.role for sweep_run in plan_runs(config, Path("out").resolve()))
    # Four models and four baselines, for each of three seeds.
    assert roles == {"entry": 3 * 8, "stage": 3, "forgetting": 3 * 3}
