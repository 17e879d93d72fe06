"""What a leaderboard may rank, average and pair, and how it names the scores."""

import pytest

import t2t_mtl
from t2t_mtl import LeaderboardConfig
from tests.support.run_factory import EXAMPLE_COUNT, create_finished_run, update_file


def build_leaderboard(split="test"):
    return t2t_mtl.leaderboard(LeaderboardConfig(folders=["."], split=split))


def list_values(key, split="test"):
    return [record[key] for record in build_leaderboard(split).records]


def update_task(run, **keys):
    update_file(
        run, "provenance.json", tasks={name: task | keys for name, task in run.provenance["tasks"].items()}
    )


def create_run_with_dev(directory, *, dev_score, test_count, **settings):
    run = create_finished_run(directory, {"a": test_count}, **settings)
    dev_scores = {"a": {"accuracy": dev_score, "n": EXAMPLE_COUNT}}
    data_hashes = {"a": run.evaluation["data"]["a"] | {"dev": "dev rows"}}
    update_file(run, "evaluation.json", scores=run.scores | {"dev": dev_scores}, data=data_hashes)
    (run.path / "predictions.jsonl").unlink()
    return run


def test_leaderboard_chooses_hyperparameters_on_dev(tmp_path):
    create_run_with_dev(tmp_path / "best-on-test", dev_score=60, test_count=40, lr=0.1)
    create_run_with_dev(tmp_path / "best-on-dev", dev_score=80, test_count=20, lr=0.2)
    create_run_with_dev(tmp_path / "second-on-dev", dev_score=70, test_count=10, lr=0.3)
    create_run_with_dev(tmp_path / "other-method", dev_score=10, test_count=15, family="heads")
    assert list_values("name") == ["best-on-dev", "other-method", "second-on-dev", "best-on-test"]
    assert list_values("tuning") == ["selected", None, "rejected", "rejected"]
    leaderboard = build_leaderboard()
    assert "best-on-test ‡" in str(leaderboard)
    assert "best-on-test" not in str(leaderboard.drop_rejected_methods())


def test_leaderboard_separates_dev_scores_that_selected_checkpoint(tmp_path):
    create_run_with_dev(tmp_path / "best", dev_score=90, test_count=30, select="best")
    create_run_with_dev(tmp_path / "stopped", dev_score=85, test_count=30, early_stopping=1)
    create_run_with_dev(tmp_path / "last", dev_score=80, test_count=30)
    records = build_leaderboard("dev").records
    positions = {record["name"]: (record["table"], record["biased"]) for record in records}
    assert positions == {"last": (1, False), "best": (2, True), "stopped": (2, True)}
    assert list_values("table") == [1, 1, 1]


@pytest.mark.parametrize(
    ("entry", "expected_ranks"),
    [
        ({"name": "evaluate:/cost.py", "higher_is_better": False}, {"low": 1, "high": 2}),
        ({"name": "evaluate:/cost.py", "higher_is_better": True}, {"low": 2, "high": 1}),
        ("evaluate:mse", {"low": 1, "high": 2}),
        ("evaluate:/cost.py", {"low": None, "high": None}),
    ],
)
def test_leaderboard_follows_direction_of_external_metric(entry, expected_ranks, tmp_path):
    for name, score in {"high": 0.9, "low": 0.1}.items():
        update_task(create_finished_run(tmp_path / name, {"a": [score] * 3}, metric="cost"), metrics=[entry])
    leaderboard = build_leaderboard()
    assert {record["name"]: record["rank"] for record in leaderboard.records} == expected_ranks
    assert ("**" in str(leaderboard)) == (None not in expected_ranks.values())


def test_leaderboard_does_not_average_different_scales(tmp_path):
    for name, (correct_count, error) in {"precise": (30, 5000), "accurate": (34, 5100)}.items():
        run = create_finished_run(tmp_path / name, {"a": correct_count, "b": [error] * 3})
        scores = run.scores["test"] | {"b": {"rmse": error, "n": 3}}
        update_file(run, "evaluation.json", scores={"test": scores})
    assert list_values("name") == ["accurate", "precise"]
    assert [average["mean"] for average in list_values("average")] == [None, None]


def test_leaderboard_separates_variants_of_one_metric(tmp_path):
    create_finished_run(tmp_path / "binary", {"a": 39}, metric="f1")
    update_task(create_finished_run(tmp_path / "macro", {"a": 20}, metric="f1"), macro_f1=True)
    assert "a is scored by macro f1 instead of f1" in str(build_leaderboard())


def test_leaderboard_shows_mean_over_templates(tmp_path):
    run = create_finished_run(tmp_path / "run", {"a": 20}, prompt_style="multiprompt", eval_templates="all")
    templates = {f"template {score}": {"accuracy": score, "n": EXAMPLE_COUNT} for score in (50, 60, 85)}
    update_file(run, "evaluation.json", templates={"test": {"a": templates}})
    leaderboard = build_leaderboard()
    [record] = leaderboard.records
    assert record["scores"]["a"]["low"] < record["scores"]["a"]["mean"] == 65
    assert "the mean over all templates (3 for a)" in str(leaderboard)


def test_backbones_share_table_that_names_them(tmp_path):
    for name, lora_rank in {"bert": 0, "llama": 8}.items():
        run = create_finished_run(
            tmp_path / name / "run", {"a": 20 + lora_rank}, model=name, lora_rank=lora_rank
        )
        update_file(run, "evaluation.json", model={"name": name, "revision": name, "seen_benchmarks": False})
    assert list_values("table") == [1, 1]
    assert list_values("model") == ["llama", "bert"]
    assert "Model llama with LoRA: run (model=llama, lora_rank=8)." in str(build_leaderboard())


def test_title_names_validation_set_of_benchmark(tmp_path):
    run = create_finished_run(tmp_path / "run", {"glue/mnli": 20})
    update_task(run, source={"hub": "nyu-mll/glue", "test": "validation_matched"})
    assert "## Scores on the official validation set" in str(build_leaderboard())


def test_protocols_are_neither_pooled_nor_paired(tmp_path):
    protocols = {"joint-seed0": 2, "joint-seed1": 1, "a": 1, "b": 1}
    for name, protocol in protocols.items():
        scores = {"a": 30, "b": 20} if name.startswith("joint") else {name: 10}
        run = create_finished_run(tmp_path / name, scores, seed=int(name == "joint-seed1"))
        update_file(run, "provenance.json", protocol=protocol)
    summary = {
        record["name"]: (record["seeds"], len(record["transfer"])) for record in build_leaderboard().records
    }
    assert summary == {"joint-seed0": (1, 0), "joint-seed1": (1, 2), "single-task": (1, 0)}
