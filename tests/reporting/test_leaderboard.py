import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import t2t_mtl
from t2t_mtl import LeaderboardConfig, Run, TrainConfig, UserError
from t2t_mtl.cli.main import main
from t2t_mtl.reporting.ranking import build_comparison_groups
from t2t_mtl.runs.discovery import load_results
from t2t_mtl.runs.grouping import find_methods
from t2t_mtl.runs.primary_scores import PrimaryScore
from t2t_mtl.runs.rescoring import recompute_row_scores
from tests.support.run_factory import create_finished_run

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "runs/format-1"


def build_leaderboard(*directories):
    return t2t_mtl.leaderboard(LeaderboardConfig(folders=directories or ["."]))


def get_records_by_name(*directories):
    return {record["name"]: record for record in build_leaderboard(*directories).records}


def compute_interval_width(estimate):
    return estimate["high"] - estimate["low"]


@pytest.fixture
def two_methods(tmp_path):
    """Write the method `joint` with three seeds and the method `fast` with one."""
    for seed, correct_count in enumerate([30, 32, 34]):
        scores = {"a": correct_count, "b": 20}
        create_finished_run(tmp_path / f"joint-seed{seed}", scores, seed=seed, invalid_count=seed)
    create_finished_run(tmp_path / "fast", {"a": 10, "b": 20}, lr=0.1)


@pytest.mark.usefixtures("two_methods")
def test_leaderboard_json_aggregates_seeds(capsys):
    assert main(["leaderboard", ".", "--format", "json"]) == 0
    joint, fast = json.loads(capsys.readouterr().out)
    assert (joint["name"], joint["seeds"], joint["rank"]) == ("joint", 3, 1)
    assert (fast["name"], fast["seeds"], fast["rank"]) == ("fast", 1, 2)
    assert joint["scores"]["a"]["mean"] == 80
    assert joint["average"]["mean"] == 65
    assert joint["invalid_percent"]["a"] == pytest.approx(2.5)
    for estimate in [joint["average"], *fast["scores"].values()]:
        assert estimate["low"] < estimate["mean"] < estimate["high"]


@pytest.mark.usefixtures("two_methods")
def test_leaderboard_does_not_test_single_seed_method():
    leaderboard = build_leaderboard()
    _, fast = leaderboard.records
    assert fast["gap"]["mean"] == -27.5
    assert fast["gap"]["p"] is None
    assert "With one seed, a confidence interval covers only the sampling of examples" in str(leaderboard)


@pytest.mark.usefixtures("two_methods")
def test_dataframe_has_csv_columns():
    leaderboard = build_leaderboard()
    dataframe = leaderboard.dataframe()
    csv_reader = csv.DictReader(io.StringIO(leaderboard.render_text("csv")))
    assert list(dataframe.columns) == csv_reader.fieldnames
    assert dataframe["scores:a:mean"].tolist() == [80, 25]


def test_leaderboard_counts_repeated_seed_once(tmp_path):
    create_finished_run(tmp_path / "original", {"a": 30})
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    (tmp_path / "link").symlink_to(tmp_path)
    records = get_records_by_name(".", "original")
    assert {name: record["seeds"] for name, record in records.items()} == {"original": 1, "copy": 1}


def test_leaderboard_disambiguates_duplicate_names(tmp_path):
    for index, learning_rate in enumerate([0.1, 0.2]):
        create_finished_run(tmp_path / str(index) / "run", {"a": 30}, lr=learning_rate)
    assert set(get_records_by_name()) == {"run (lr=0.1)", "run (lr=0.2)"}


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"scores": {"a": [100] * 7}}, "a was scored on 7 examples instead of 40"),
        ({"test_fingerprint": "edited"}, "a was scored on different examples"),
        ({"train_fingerprint": "edited"}, "the training data differ"),
        ({"metric": "f1"}, "a is scored by f1 instead of accuracy"),
        ({"scores": {"b": 40}}, "the tasks differ"),
    ],
)
def test_leaderboard_separates_incomparable_runs(overrides, expected_reason, tmp_path):
    create_finished_run(tmp_path / "first", {"a": 30})
    arguments = {"scores": {"a": 40}, "seed": 1} | overrides
    create_finished_run(tmp_path / "second", **arguments)
    leaderboard = build_leaderboard()
    positions = [(record["table"], record["rank"], record["seeds"]) for record in leaderboard.records]
    assert positions == [(1, 1, 1), (2, 1, 1)]
    assert f"Not ranked with table 1, because {expected_reason}." in str(leaderboard)


def test_transfer_uses_only_matched_baselines(tmp_path):
    for seed in range(3):
        settings = {"seed": seed, "seen_benchmarks": True}
        create_finished_run(tmp_path / f"sum/{seed}", {"a": 30 + seed, "b": 20}, **settings)
        create_finished_run(
            tmp_path / f"pcgrad/{seed}", {"a": 10 + seed, "b": 20}, balancer="pcgrad", **settings
        )
        create_finished_run(tmp_path / f"longer/{seed}", {"a": 30, "b": 21}, steps=2000, **settings)
        create_finished_run(tmp_path / f"a/{seed}", {"a": 10 + seed}, **settings)
        create_finished_run(tmp_path / f"b/{seed}", {"b": 21}, **settings)
    records = get_records_by_name()
    assert set(records) == {"sum", "pcgrad", "longer", "single-task"}
    assert records["longer"]["transfer"] == {}
    assert records["single-task"]["seconds"]["training"] == 20
    assert not records["sum"]["seen_benchmarks"]
    positive_transfer, negative_transfer = records["sum"]["transfer"].values()
    assert positive_transfer["mean"] == 50
    assert positive_transfer["p"] < positive_transfer["p_holm"] < 0.001
    assert negative_transfer["mean"] == -2.5
    assert negative_transfer["p"] > 0.05
    # Pairing by example makes a difference of one example much more precise than either score.
    score_width = compute_interval_width(records["sum"]["scores"]["b"])
    assert compute_interval_width(negative_transfer) < score_width / 2
    assert records["pcgrad"]["average_transfer"]["mean"] == -1.25


def test_leaderboard_marks_seen_benchmarks_in_every_format(tmp_path):
    create_finished_run(tmp_path / "seen", {"glue/rte": 30}, seen_benchmarks=True)
    leaderboard = build_leaderboard()
    assert "seen †" in leaderboard.render_text("markdown")
    assert r"seen \dag{}" in leaderboard.render_text("latex")
    assert leaderboard.records[0]["seen_benchmarks"]
    assert leaderboard.dataframe()["seen_benchmarks"].all()


def test_leaderboard_ranks_lowest_error_first(tmp_path):
    for name, error in {"good": 0.5, "bad": 0.9}.items():
        create_finished_run(tmp_path / name, {"a": [error] * 5}, metric="rmse", lr=error)
    assert list(get_records_by_name()) == ["good", "bad"]
    assert "Lower is better for a." in str(build_leaderboard())


@pytest.mark.slow
def test_ranking_limits_false_positives_among_equal_methods(tmp_path):
    example_count = 200
    trial_count = 200
    for method_index in range(6):
        for seed in range(3):
            run_directory = tmp_path / f"{method_index}/{seed}"
            create_finished_run(run_directory, {"a": [0] * example_count}, seed=seed, steps=method_index + 1)
    results, _ = load_results([tmp_path], "test")
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(trial_count):
        success_probabilities = rng.random(example_count)
        for result in results:
            correct_mask = rng.random(example_count) < success_probabilities + 0.03 * rng.normal()
            row_scores = np.where(correct_mask, 100.0, 0.0)
            result.primary_scores["a"] = PrimaryScore(
                metric="accuracy",
                score=row_scores.mean(),
                row_count=example_count,
                invalid_count=0,
                row_scores=row_scores,
            )
        [group] = build_comparison_groups(find_methods(results))
        if any(entry.difference_from_best.is_significant for entry in group.entries[1:]):
            false_positive_count += 1
    assert false_positive_count / trial_count <= 0.07


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        pytest.param("evaluation.json", None, id="unfinished"),
        pytest.param("evaluation.json", b'{"format": 1, "sco', id="truncated evaluation"),
        pytest.param("evaluation.json", b'{"format": 1, "scores": {"test": []}}', id="invalid evaluation"),
        pytest.param("evaluation.json", b'{"format": 2}', id="newer format"),
        pytest.param("config.yaml", None, id="missing config"),
        pytest.param("provenance.json", b'{"format": 1}', id="empty provenance"),
        pytest.param("row_scores.npz", b"PK\x03\x04", id="truncated row scores"),
        pytest.param("predictions.jsonl", b'{"task": "a", "spl', id="truncated predictions"),
    ],
)
def test_leaderboard_skips_corrupt_run_with_warning(file_name, content, tmp_path, capsys):
    create_finished_run(tmp_path / "valid", {"a": 30})
    corrupt_run = create_finished_run(tmp_path / "corrupt", {"a": 40}, seed=1)
    if content is None:
        (corrupt_run.path / file_name).unlink()
    else:
        (corrupt_run.path / file_name).write_bytes(content)
    assert main(["leaderboard", ".", "--format", "json"]) == 0
    output = capsys.readouterr()
    assert [record["name"] for record in json.loads(output.out)] == ["valid"]
    assert str(corrupt_run.path) in output.err
    with pytest.raises(UserError, match="There is no finished run"):
        build_leaderboard("corrupt")


@pytest.mark.slow
def test_stored_row_scores_match_predictions(base_settings):
    task_names = ["glue/sst2", "glue/stsb", "demo/y1", "demo/y2"]
    run = t2t_mtl.train(TrainConfig(**base_settings | {"tasks": task_names}, steps=3, eval_limit=30))
    stored_row_scores = run.read_row_scores("test")
    recomputed_row_scores = recompute_row_scores(run, "test")
    assert list(stored_row_scores) == task_names
    for task_name in task_names:
        assert stored_row_scores[task_name] == pytest.approx(recomputed_row_scores[task_name], abs=1e-3)

    [training_record] = build_leaderboard(run.path).records
    config = t2t_mtl.EvaluateConfig(model=run.path, eval_limit=30, precision="fp32", log_dir="evaluation")
    [evaluation_record] = build_leaderboard(t2t_mtl.evaluate(config).path).records
    assert evaluation_record["average"] == training_record["average"]
    assert len(build_leaderboard().groups) == 1

    error_examples = [
        example for example in run.mistakes if (example["task"], example["split"]) == ("demo/y2", "test")
    ]
    assert len(error_examples) == 5
    records = [
        record
        for record in run.read_predictions()
        if (record["task"], record["split"]) == ("demo/y2", "test")
    ]
    assert error_examples[0]["index"] == records[stored_row_scores["demo/y2"].argmin()]["index"]
    assert error_examples[0]["input"].startswith("y2 x1:")


def test_leaderboard_computes_intervals_without_stored_row_scores():
    leaderboard = build_leaderboard(FORMAT_1_DIRECTORY)
    assert not leaderboard.warnings
    assert {record["name"] for record in leaderboard.records} == {"decoders", "heads", "text-to-text"}
    for record in leaderboard.records:
        estimate = record["scores"]["demo/y2"]
        assert estimate["mean"] == Run(FORMAT_1_DIRECTORY / record["name"]).scores["test"]["demo/y2"]["r2"]
        assert estimate["low"] < estimate["mean"]
