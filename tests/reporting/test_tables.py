"""The cells, columns and rows of a leaderboard's tables."""

import csv
import io
import json
import re

import numpy as np
import pytest
from scipy import stats

import t2t_mtl
from t2t_mtl import LeaderboardConfig, UserError
from t2t_mtl.cli.main import main
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.reporting.display_names import build_display_names
from t2t_mtl.runs.primary_scores import get_metric_key
from t2t_mtl.runs.study_record import StudyRecord, write_study_record
from tests.support.run_factory import EXAMPLE_COUNT, create_finished_run, update_file


def build_leaderboard(**settings):
    return t2t_mtl.leaderboard(LeaderboardConfig(folders=["."], **settings))


def parse_rows(leaderboard):
    """Return the cells of a leaderboard's only Markdown table, starting with the header."""
    lines = [line for line in str(leaderboard).splitlines() if line.startswith("|")]
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [header, *rows]


def add_metric(run, metric_name, scores):
    """Give the tasks in `scores` a second metric with those constant row scores."""
    stored_scores = run.scores
    for task_name, score in scores.items():
        stored_scores["test"][task_name][metric_name] = score
    update_file(run, "evaluation.json", scores=stored_scores)
    metric_row_scores = {
        task_name: np.full(EXAMPLE_COUNT, float(score)) for task_name, score in scores.items()
    }
    run.write_row_scores(
        {"test": run.read_row_scores("test"), get_metric_key("test", metric_name): metric_row_scores}
    )


@pytest.fixture
def two_methods(tmp_path):
    for seed, correct_count in enumerate([30, 32, 37]):
        for name, cola_count, sst2_count in [("x", correct_count, 20), ("y", 10, 24 + seed)]:
            scores = {"glue/cola": cola_count, "glue/sst2": sst2_count}
            create_finished_run(tmp_path / f"{name}/{seed}", scores, seed=seed, name=name)


@pytest.mark.usefixtures("two_methods")
def test_scores_show_standard_deviation_and_best_of_each_column():
    assert parse_rows(build_leaderboard(cell="mean-std", table="scores")) == [
        ["method", "seeds", "average", "CoLA", "SST-2"],
        ["x", "3", "**66.2** ± 4.5", "**82.5** ± 9.0", "50.0 ± 0.0"],
        ["y", "3", "43.8 ± 1.2", "25.0 ± 0.0", "**62.5** ± 2.5"],
    ]


@pytest.mark.usefixtures("two_methods")
def test_latex_has_inline_spreads_and_unique_labels():
    assert r"$\mathbf{82.5}$ {\scriptsize $\pm$ 9.0}" in str(
        build_leaderboard(format="latex", cell="mean-std")
    )
    latex = str(build_leaderboard(format="latex"))
    assert "^" not in latex
    assert re.findall(r"\\label\{(.*?)\}", latex) == ["tab:scores", "tab:differences"]


@pytest.mark.usefixtures("two_methods")
def test_csv_has_score_of_each_seed(capsys):
    assert main(["leaderboard", ".", "--format", "csv"]) == 0
    row, _ = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [float(row[f"scores:glue/cola:seed:{seed}"]) for seed in range(3)] == [75, 80, 92.5]
    assert float(row["average:seed:2"]) == 71.25
    assert float(row["scores:glue/cola:std"]) == pytest.approx(np.std([75, 80, 92.5], ddof=1), rel=1e-5)


@pytest.mark.usefixtures("two_methods")
@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"table": "transfer"}, "needs matched single-task runs"),
        ({"table": "scores", "ablation": True}, "select different tables"),
        ({"metric": "bleu"}, "--metric with one of accuracy"),
    ],
)
def test_leaderboard_rejects_unavailable_selection(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_leaderboard(**settings)


def test_metric_changes_scores_and_direction(tmp_path):
    for name, (correct_count, loss) in {"accurate": (30, 0.9), "calibrated": (20, 0.4)}.items():
        add_metric(create_finished_run(tmp_path / name, {"a": correct_count}), "log_loss", {"a": loss})
    _, *rows = parse_rows(build_leaderboard(metric="log_loss", table="scores", cell="mean-std"))
    assert rows == [["calibrated", "1", "**0.400**"], ["accurate", "1", "0.900"]]


def test_rows_follow_study_with_each_method_beside_its_baseline(tmp_path):
    for variant_index, (family, correct_count) in enumerate({"heads": 10, "decoders": 30}.items()):
        scores = {"a": correct_count, "b": correct_count}
        run = create_finished_run(tmp_path / family, scores, family=family)
        write_study_record(run, StudyRecord(variant_index=variant_index))
        for task_name in scores:
            create_finished_run(tmp_path / f"{family}-{task_name}", {task_name: 35}, family=family)
    names = [row[0] for row in parse_rows(build_leaderboard(table="scores"))[1:]]
    assert names == ["heads", "heads, single-task", "decoders", "decoders, single-task"]


def test_superglue_score_averages_all_metrics_and_determines_rank(tmp_path):
    task_names = [task.name for task in resolve_tasks(["superglue"])]
    for name, (correct_count, second_score) in {"first metric": (21, 0), "official": (20, 90)}.items():
        run = create_finished_run(tmp_path / name, dict.fromkeys(task_names, correct_count))
        add_metric(
            run, "f1", dict.fromkeys(["superglue/cb", "superglue/multirc", "superglue/record"], second_score)
        )
        update_file(run, "evaluation.json", totals={"test": {"superglue_score": 0.0}})
    leaderboard = build_leaderboard(table="scores")
    best, other = leaderboard.records
    assert best["name"] == "official"
    assert best["average"]["low"] < best["average"]["mean"] == (5 * 50 + 3 * (50 + 90) / 2) / 8
    assert best["totals"]["superglue_score"] == best["average"]
    assert other["gap"]["mean"] == pytest.approx((5 * 52.5 + 3 * 52.5 / 2) / 8 - 57.5)
    assert parse_rows(leaderboard)[0][2:5] == ["SuperGLUE score", "BoolQ", "CB"]


def test_templates_table_compares_held_out_tasks_across_training_data(tmp_path):
    template_scores = np.random.default_rng(0).uniform(30, 90, size=(2, 2, 6))
    for name, method_scores in zip(["one", "two"], template_scores, strict=True):
        for seed, scores in enumerate(method_scores):
            run = create_finished_run(
                tmp_path / f"{name}/{seed}", {name: 30, "unseen": 20}, seed=seed, prompt_style="multiprompt"
            )
            templates = {
                str(score_index): {"accuracy": score, "n": 40} for score_index, score in enumerate(scores)
            }
            update_file(
                run,
                "evaluation.json",
                templates={"test": {"unseen": templates}},
                eval_tasks=["unseen"],
                training={name: {"rows": 100}},
            )
    assert [record["held_out"] for record in build_leaderboard().records] == [False, False, True, True]
    records = sorted(build_leaderboard(table="templates").records, key=lambda record: record["method"])
    for record, method_scores in zip(records, template_scores.mean(axis=1), strict=True):
        assert record["unseen"]["median"] == pytest.approx(np.median(method_scores))
        assert record["unseen"]["iqr"] == pytest.approx(stats.iqr(method_scores))


def test_runs_from_different_seeds_of_one_parent_are_seeds_of_one_method(tmp_path):
    for parent_name, parent_lr in {"fast": 0.1, "slow": 0.01}.items():
        for seed in range(2):
            parent = create_finished_run(
                tmp_path / f".{parent_name}/{seed}", {"b": 5}, seed=seed, lr=parent_lr
            )
            run = create_finished_run(
                tmp_path / f"{parent_name}/{seed}", {"a": 20}, seed=seed, model=parent.path
            )
            update_file(
                run, "evaluation.json", model={"revision": str(parent.path), "seen_benchmarks": False}
            )
    assert {record["name"]: record["seeds"] for record in build_leaderboard().records} == {
        "fast": 2,
        "slow": 2,
    }


def test_shots_separate_and_label_methods(tmp_path):
    create_finished_run(tmp_path / "plain", {"a": 10})
    run = create_finished_run(tmp_path / "context", {"a": 20}, seed=1, shots=5)
    counts = {"truncated_inputs": 0, "cut_off_outputs": 0, "shots": 3.5}
    update_file(run, "evaluation.json", lost_text={"test": {"a": counts}})
    leaderboard = build_leaderboard(table="scores")
    assert [row[0] for row in parse_rows(leaderboard)[1:]] == ["context (5-shot)", "plain"]
    assert "Their mean number is 3.5 for a." in str(leaderboard)


def test_conflict_table_averages_last_measurement_over_seeds(tmp_path):
    cosines = [-0.2, 0.1, -0.05]
    for seed, cosine in enumerate(cosines):
        run = create_finished_run(tmp_path / f"joint/{seed}", {"a": 30, "b": 20}, seed=seed)
        summary = {"cosine": cosine, "cosine_corrected": None, "defined_pairs": 0, "magnitude_relative": 500}
        record = {"tasks": ["a", "b"], "summary": summary, "cosine_corrected": [[None] * 2] * 2}
        record |= {"step": 20, "large_batch": [28, 1024]}
        run.write_conflict([record | {"step": 10, "summary": summary | {"cosine": 1}}, record])
    [row] = json.loads(str(build_leaderboard(table="conflict", format="json")))
    expected_interval = stats.ttest_1samp(cosines, 0).confidence_interval()
    assert (row["cosine"]["low"], row["cosine"]["high"]) == pytest.approx(expected_interval)
    assert (row["noise-corrected cosine"], row["magnitude conflict"]) == (None, None)
    assert (row["step"], row["examples per task"]) == ("20", "28 to 1,024")


@pytest.mark.parametrize(
    "expected_names",
    [
        {"glue/mnli": "MNLI", "glue/mnli-mm": "MNLI-mm", "glue/stsb": "STS-B"},
        {"glue/rte": "glue/rte", "superglue/rte": "superglue/rte", "demo/mood": "demo/mood"},
        {"mine/sst2": "sst2", "mine/a": "a"},
    ],
)
def test_display_names_are_published_and_unique(expected_names):
    assert build_display_names(list(expected_names)) == expected_names
