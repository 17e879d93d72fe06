import json
from pathlib import Path

import pytest

import t2t_mtl
from t2t_mtl import LeaderboardConfig, SweepConfig, UserError
from t2t_mtl.data import task_resolution
from t2t_mtl.data.sampling import build_sampler
from t2t_mtl.data.task import load_tasks
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.studies.sweep import candidates, planner
from t2t_mtl.studies.sweep.directory_names import make_directory_name
from tests.support.datasets import write_custom_task


def plan_configs(config, sweep_directory):
    return [sweep_run.config for sweep_run in planner.plan_runs(config, sweep_directory)]


@pytest.fixture
def plan_study(write_study, tmp_path):
    def plan_study_runs(**study_keys):
        return plan_configs(SweepConfig(study=write_study(**study_keys)), tmp_path / "out")

    return plan_study_runs


@pytest.fixture
def accented_task(tmp_path):
    """Write a generation task whose targets have a character that the tokenizer lacks."""
    train_content = "text,label\n" + "the cat,the good café\n" * 5
    return write_custom_task(tmp_path, train_content, test_content="text,label\ncat,dog\n", kind="generation")


def test_plan_multiplies_variants_by_grid_by_seeds(study_settings, plan_study):
    variants = {"plain": None, "balanced": {"balancer": "pcgrad"}, "slow": {"lr": 1e-5}}
    grid = {"lr": ["1e-3", "1e-4"]}
    configs = plan_study(base=study_settings, grid=grid, variants=variants, seeds=2, baselines=True)
    assert len(configs) == 22
    assert len({config.log_dir for config in configs}) == 22

    first_seed_configs = configs[:11]
    joint_names = ["plain, lr=1e-3", "plain, lr=1e-4", "balanced, lr=1e-3", "balanced, lr=1e-4", "slow"]
    assert {config.seed for config in first_seed_configs} == {0}
    assert [config.name for config in first_seed_configs] == joint_names + ["single-task"] * 6
    # The variants that differ only in the balancer share their baselines.
    baseline_configs = first_seed_configs[len(joint_names) :]
    assert [(config.tasks, config.lr, config.balancer) for config in baseline_configs] == [
        (tasks, learning_rate, "sum")
        for learning_rate in (1e-3, 1e-4, 1e-5)
        for tasks in (["glue/sst2"], ["glue/mnli", "glue/mnli-mm"])
    ]


def test_plan_preserves_run_directories_of_release_0_3(
    accented_task, plan_study, model_directory, tmp_path, monkeypatch
):
    # A baseline's hash includes the model name, so the study uses the default name for the tiny model.
    monkeypatch.setattr(
        candidates, "resolve_model_source", lambda *_: resolve_model_source(str(model_directory))
    )
    configs = plan_study(
        base={"tasks": ["demo/mood", accented_task], "add_characters": "ß"},
        grid={"lr": [1e-3]},
        variants={
            "Heads / CPU": {"family": "heads"},
            "grouped": {"groups": [["demo/mood"], ["demo/topic"]]},
            "numeric": {"family": "numeric", "tasks": ["demo/y1", "demo/y2"], "add_characters": ""},
        },
        seeds=[3],
        baselines=True,
    )
    names_by_directory = {
        str(config.log_dir.relative_to(tmp_path / "out")): config.name for config in configs
    }
    # The baselines of the first variant have other metrics and added characters than in that release.
    del names_by_directory[str(configs[4].log_dir.relative_to(tmp_path / "out"))]
    del names_by_directory[str(configs[5].log_dir.relative_to(tmp_path / "out"))]
    assert names_by_directory == {
        "heads-cpu,lr=0.001-a84422ad/seed-3": "Heads / CPU, lr=0.001",
        "grouped,lr=0.001/group-1/seed-3": "grouped, lr=0.001",
        "grouped,lr=0.001/group-2/seed-3": "grouped, lr=0.001",
        "numeric,lr=0.001/seed-3": "numeric, lr=0.001",
        "single-task/demo-mood-82d69787/seed-3": "single-task",
        "single-task/demo-topic-0791763b/seed-3": "single-task",
        "single-task/demo-y1-516f6553/seed-3": "single-task",
        "single-task/demo-y2-bf91f16b/seed-3": "single-task",
    }


def test_plan_scores_hyperparameter_grid_on_dev(study_settings, plan_study):
    base = study_settings | {"eval_splits": ["test"]}
    tuned_configs = plan_study(base=base, grid={"lr": [0.1, 0.2]}, baselines=True)
    assert {tuple(config.eval_splits) for config in tuned_configs} == {("dev", "test")}
    family_configs = plan_study(base=base, grid={"family": ["heads", "decoders"]})
    assert {tuple(config.eval_splits) for config in family_configs} == {("test",)}


def test_baselines_and_groups_omit_examples_that_other_tasks_score(plan_study, model_directory, tmp_path):
    def write_task(name, train_numbers, test_numbers):
        train_content, test_content = (
            "text,label\n"
            + "".join(f"the good cat saw dog number {number},{number % 2}\n" for number in numbers)
            for numbers in (train_numbers, test_numbers)
        )
        (tmp_path / name).mkdir()
        return write_custom_task(tmp_path / name, train_content, test_content=test_content, name=name)

    tasks = [write_task("first", range(10), range(20, 24)), write_task("second", range(30, 40), range(7, 11))]
    variants = {"joint": {"tasks": tasks}, "apart": {"groups": tasks}}
    configs = plan_study(base={"model": str(model_directory)}, variants=variants, baselines=True)
    train_splits = [
        load_tasks(config, ["train"])[0].splits["train"] for config in configs if tasks[0] in config.tasks
    ]
    assert [len(table) for table in train_splits] == [7] * 3


def test_baseline_of_small_task_has_joint_exposure_and_smoothing(plan_study, model_directory, tmp_path):
    def write_task(name, row_count):
        rows = "".join(
            f"the {name} cat saw dog number {number},{number % 2}\n" for number in range(row_count)
        )
        return write_custom_task(tmp_path, f"text,label\n{rows}", file_name=f"{name}.csv", name=name)

    tasks = [write_task("small", 12), write_task("large", 400)]
    base = {"tasks": tasks, "model": str(model_directory), "steps": 1000, "select": "best", "eval_every": 100}
    summaries = []
    for config in plan_study(base=base, baselines=True)[:2]:
        loaded_tasks = load_tasks(config, ["train"])
        sampler = build_sampler(config)
        sample_count = sampler.plan_steps(loaded_tasks)[:, 0].sum()
        is_smoothed = sampler.find_smoothed_tasks(loaded_tasks)[0]
        summaries.append((sample_count, is_smoothed, round(config.steps / config.eval_every)))
    joint_summary, baseline_summary = summaries
    assert baseline_summary == (30 * len(loaded_tasks[0].splits["train"]), True, 10)
    assert joint_summary == pytest.approx(baseline_summary, rel=0.1)


def test_plan_reads_each_task_once(study_settings, plan_study, monkeypatch):
    task_names = []
    original_read_task = task_resolution._read_task

    def read_task(definition, *arguments):
        task_names.append(definition.name)
        return original_read_task(definition, *arguments)

    monkeypatch.setattr(task_resolution, "_read_task", read_task)
    plan_study(base=study_settings, grid={"family": ["heads", "decoders"], "train_limit": [4, 8]})
    assert sorted(task_names) == sorted(study_settings["tasks"])


def test_plan_keeps_baselines_of_earlier_protocol(plan_study, tmp_path):
    study_keys = {
        "base": {"tasks": ["demo/y1", "demo/y2"], "family": "numeric", "steps": 1},
        "baselines": True,
    }
    joint_config, baseline_config, _ = plan_study(**study_keys)
    for config in (joint_config, baseline_config):
        run = t2t_mtl.train(config)
        (run.path / "provenance.json").write_text(json.dumps(run.provenance | {"protocol": 1}))
    directories = [config.log_dir for config in plan_study(**study_keys, seeds=2)]
    assert directories[:2] == [joint_config.log_dir, baseline_config.log_dir]
    assert [directory.name for directory in directories[2:]] == ["seed-1"] * 3
    assert baseline_config.log_dir.parent not in {directory.parent for directory in directories[2:]}


def test_plan_gives_baselines_steps_of_joint_epochs(write_study, tmp_path):
    base = {"tasks": ["demo/y1", "demo/y2"], "family": "numeric", "epochs": 2, "batch_size": 8}
    study_path = write_study(base=base, baselines=True)
    [step_count] = {config.steps for config in plan_configs(SweepConfig(study=study_path), tmp_path)}
    assert step_count > 1
    assert {config.steps for config in plan_configs(SweepConfig(study=study_path, steps=1), tmp_path)} == {1}


def test_plan_applies_engine_override_without_renaming_runs(study_settings, write_study, tmp_path):
    study_path = write_study(base=study_settings, baselines=True)
    default_configs = plan_configs(SweepConfig(study=study_path), tmp_path)
    eager_configs = plan_configs(SweepConfig(study=study_path, engine="eager"), tmp_path)
    assert {config.engine for config in eager_configs} == {"eager"}
    assert [config.log_dir for config in eager_configs] == [config.log_dir for config in default_configs]


@pytest.mark.slow
def test_baselines_match_joint_run(study_settings, accented_task, plan_study, tmp_path):
    lines = [f"{index},{index % 2},{index / 2}\n" for index in range(60)]
    multi_target_task = write_custom_task(
        tmp_path,
        "x,a,b\n" + "".join(lines),
        file_name="lab.csv",
        name="lab",
        inputs=["x"],
        kind=None,
        target=None,
        targets={"a": "classification", "b": "regression"},
    )
    tasks = ["demo/y1", "demo/y2", accented_task, multi_target_task]
    configs = plan_study(base=study_settings | {"tasks": tasks, "batch_size": 11}, baselines=True)
    baseline_configs = configs[1:]
    assert [config.batch_size for config in baseline_configs] == [9, 18, 9, 9, 9]
    assert [config.tasks for config in baseline_configs[2:]] == [
        [accented_task],
        [f"{multi_target_task}::lab/a"],
        [f"{multi_target_task}::lab/b"],
    ]

    runs = [t2t_mtl.train(config) for config in configs]
    tokenizer_contents = {(run.model_directory / "tokenizer.json").read_bytes() for run in runs}
    assert len(tokenizer_contents) == 1
    assert "é" in runs[1].evaluation["added_characters"]
    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["out"])).records
    assert sorted(len(record["transfer"]) for record in records) == [0, 5]


@pytest.mark.slow
def test_numeric_baselines_match_joint_run(plan_study):
    settings = {"tasks": ["demo/y1", "demo/y2"], "family": "numeric", "steps": 20}
    for config in plan_study(base=settings, baselines=True):
        t2t_mtl.train(config)
    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["out"])).records
    assert {record["name"]: len(record["transfer"]) for record in records} == {"study": 2, "single-task": 0}


@pytest.mark.parametrize(
    ("study_keys", "expected_message"),
    [
        ({"grid": {"learning_rate": [1]}}, "for learning_rate=1: 'learning_rate' is not a known key"),
        ({"grid": {"family": ["heads"], "label_style": ["nonsemantic-overlap"]}}, "no verbalizer"),
        ({"grid": {"lr": []}}, "'grid.lr' List should have at least 1 item"),
        ({"grid": {"lr": [1, 1]}}, "two variants named lr=1"),
        ({"grid": {"seed": [1, 2]}}, "List them under seeds"),
        ({"seeds": [1, 1]}, "a seed occurs twice"),
        (
            {"variants": {"valid": {}, "typo": {"tasks": ["glue/rtee"]}}},
            "typo: There is no task or suite called",
        ),
        ({"variants": {"invalid": {"groups": "glue"}}}, "groups must list the tasks of each model"),
        ({"grid": {"lr": list(range(1, 200)), "steps": list(range(1, 200))}}, "more than 10,000 runs"),
        ({"variants": {"invalid": {"groups": ["glue", "glue/rte"]}}}, "glue/rte is in two groups"),
        ({"baseline": True}, "Did you mean baselines"),
    ],
)
def test_sweep_rejects_invalid_study_before_any_run(
    study_keys, expected_message, study_settings, write_study
):
    study_path = write_study(base=study_settings, **study_keys)
    with pytest.raises(UserError, match=expected_message):
        t2t_mtl.sweep(SweepConfig(study=study_path, log_dir="out"))
    assert not Path("out").exists()


def test_make_directory_name_returns_distinct_safe_names():
    reserved_names = {"logs", "single-task"}
    names = [*reserved_names, "a", "A", "a/", "../a", "..", "a b", "a  b", "x" * 300, "x" * 301, "中", "文"]
    directory_names = [make_directory_name(name) for name in names]
    assert len(set(directory_names) - reserved_names) == len(names)
    for directory_name in directory_names:
        assert Path(directory_name).name == directory_name
        assert directory_name == directory_name.lower()
        assert not directory_name.startswith(".")
        assert len(directory_name) < 100


def test_plan_resolves_paths_relative_to_study_file(model_directory, tmp_path):
    study_directory = tmp_path / "project"
    study_directory.mkdir()
    task_path = write_custom_task(study_directory, "text,label\ncat,a\ndog,b\n")
    (study_directory / "model").symlink_to(model_directory)
    (study_directory / "study.yaml").write_text("base: {tasks: custom.yaml, model: model, seed: 7}")
    [config] = plan_configs(SweepConfig(study="project/study.yaml"), tmp_path)
    assert config.tasks == [task_path]
    assert config.model == str(model_directory)
    assert config.seed == 7
    assert config.name == "study"
