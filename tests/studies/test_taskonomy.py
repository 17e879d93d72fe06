import csv
import json
import shutil
from collections import Counter
from itertools import chain, combinations, permutations, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV

import t2t_mtl
from t2t_mtl import EvaluateConfig, TaskonomyConfig, UserError
from t2t_mtl.cli.main import main
from t2t_mtl.commands.runtime import build_runtime, inherit_run_settings, prepare_tasks
from t2t_mtl.config.registry import ENGINE_SPECS, import_object
from t2t_mtl.config.settings import FileOptions
from t2t_mtl.runs.directory import Run
from t2t_mtl.studies.taskonomy.affinity import (
    compute_affinities,
    compute_pairwise_win_rates,
    iterate_higher_order_sources,
)
from t2t_mtl.studies.taskonomy.affinity_file import read_affinities
from t2t_mtl.studies.taskonomy.integer_program import BudgetProgram, Solution, Transfer
from t2t_mtl.studies.taskonomy.ridge_readout import (
    RELATIVE_PENALTIES,
    compute_calibrated_losses,
    compute_regression_losses,
)
from tests.support.datasets import generate_sentences, write_custom_task, write_related_tasks
from tests.support.run_files import read_predictions, snapshot_directory

AFFINITY_TABLE = "target,sources,affinity\na,a,0.6\na,b,0.1\na,c,0.3\nb,b,0.5\nb,a,0.4\nb,a+c,0.45\n"


@pytest.fixture(scope="module")
def golden_cases(reference_directory):
    return json.loads((reference_directory / "golden/taskonomy.json").read_text())


def read_published_transfers(path, score_column):
    lines = [
        f"{row['target']},{row['sources']},{row[score_column]}\n"
        for row in csv.DictReader(path.read_text().splitlines())
        if row["kind"] != "own_encoder" and "class_selected" not in row["sources"]
    ]
    Path("published.csv").write_text("target,sources,affinity\n" + "".join(lines))
    return read_affinities(Path("published.csv"), FileOptions())


@pytest.mark.slow
def test_budget_program_matches_golden_objectives(golden_cases, reference_directory):
    assert len(golden_cases["bip"]) == 49
    for case in golden_cases["bip"]:
        score_column = "affinity" if "affinity" in case["score"] else case["score"]
        transfers = read_published_transfers(
            reference_directory / "data/taskonomy" / case["file"], score_column
        )
        allowed_transfers = [
            transfer
            for transfer in transfers
            if len(transfer.sources) <= case["max_order"]
            and (transfer.is_fully_supervised or transfer.target not in transfer.sources)
        ]
        program = BudgetProgram(allowed_transfers, affinity_exponent=0.5 if "sqrt" in case["score"] else 1)
        if case["status"] == "optimal":
            assert program.solve(case["budget"]).objective == pytest.approx(case["objective"], abs=1e-6), case
        else:
            with pytest.raises(UserError, match="The minimum feasible budget is 1"):
                program.solve(case["budget"])


def test_affinities_match_golden_tournaments(golden_cases):
    assert len(golden_cases["ahp"]) == 5
    for case in golden_cases["ahp"]:
        win_rates = np.array(case["win_rates"])
        if "losses" in case:
            win_rates = compute_pairwise_win_rates(np.array(case["losses"]))
        assert win_rates == pytest.approx(np.array(case["win_rates"]))
        assert compute_affinities(win_rates) == pytest.approx(case["affinity"], abs=1e-8)


def iterate_subsets(items):
    return chain.from_iterable(combinations(items, size) for size in range(len(items) + 1))


@given(strategies.integers(0, 10**6))
def test_budget_program_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    sources = "abcde"
    targets = "cdefg"
    transfers = [
        Transfer(target, subset, affinity=rng.random() * 10.0 ** -(seed % 7))
        for target in targets
        for subset in iterate_subsets(sources)
        if subset == (target,) or (subset and target not in subset and rng.random() < 0.4)
    ]
    source_costs = dict(zip(sources, rng.uniform(0.5, 2, 5), strict=True))
    target_weights = dict(zip(targets, rng.uniform(0.5, 2, 5), strict=True))
    transfer_cost = rng.choice([0, 0.2])
    budget = rng.uniform(0.5, 7)

    feasible_objectives = []
    for trained_sources in map(set, iterate_subsets(sources)):
        available_affinities = {
            target: [
                transfer.affinity
                for transfer in transfers
                if transfer.target == target
                and trained_sources >= set(transfer.sources)
                and transfer.is_fully_supervised == (target in trained_sources)
            ]
            for target in targets
        }
        cost = sum(map(source_costs.get, trained_sources)) + transfer_cost * len(
            set(targets) - trained_sources
        )
        if all(available_affinities.values()) and cost <= budget:
            feasible_objectives.append(
                sum(target_weights[target] * max(available_affinities[target]) for target in targets)
            )

    program = BudgetProgram(transfers, source_costs, target_weights, transfer_cost)
    if feasible_objectives:
        solution = program.solve(budget)
        assert solution.objective == pytest.approx(max(feasible_objectives), rel=1e-9)
        assert solution.cost <= budget + 1e-9
    else:
        with pytest.raises(UserError):
            program.solve(budget)


def test_mean_win_rate_does_not_depend_on_summation_order():
    # The mean is on a three-digit rounding boundary, and a left-to-right sum gives 0.5774999999999999.
    gains = [0.625, 0.425, 0.675, 0.49, 0.635, 0.595, 0.675, 0.5]
    transfers = [Transfer(f"task{index}", ("source",), 0.1, gain) for index, gain in enumerate(gains)]
    means = {
        Solution(objective=0.8, cost=1, transfers=list(ordering)).compute_mean_win_rate("gain")
        for ordering in permutations(transfers)
    }
    assert means == {0.5775}


def test_higher_order_sources_come_from_the_beam():
    source_sets = list(iterate_higher_order_sources("gfedcba", beam_width=5, max_order=7))
    assert Counter(map(len, source_sets)) == {2: 10, 3: 10, 4: 5, 5: 1, 6: 1, 7: 1}
    assert source_sets[-2] == tuple("bcdefg")
    assert set(chain(*iterate_higher_order_sources("gfedcba", beam_width=3, max_order=2))) == set("gfe")


def solve_table(table_text=AFFINITY_TABLE, budget=2, **settings):
    Path("table.csv").write_text(table_text)
    t2t_mtl.taskonomy(TaskonomyConfig(affinities="table.csv", log_dir="out", budget=budget, **settings))
    return json.loads(Path("out/taxonomy.json").read_text())


@pytest.mark.slow
def test_taskonomy_command_solves_an_affinity_table(capsys):
    localized_table = AFFINITY_TABLE.replace(",", ";").replace(".", ",").replace("a+c", "C + A")
    Path("table.csv").write_text("Affinities\n\n" + localized_table)
    command = [
        "taskonomy",
        "--affinities",
        "table.csv",
        "--budget",
        "2",
        "--costs",
        "b=3",
        "--log-dir",
        "out",
    ]
    assert main(command) == 0
    taxonomy = json.loads(Path("out/taxonomy.json").read_text())
    assert taxonomy["objective"] == pytest.approx(1.05)
    assert taxonomy["sources"] == ["a", "c"]
    assert {transfer["target"]: transfer["sources"] for transfer in taxonomy["transfers"]} == {
        "a": ["a"],
        "b": ["a", "c"],
    }
    assert [point["objective"] for point in taxonomy["budgets"]] == pytest.approx([1, 1.05, 1.05, 1.1])
    assert "Label in full: a, c." in capsys.readouterr().out
    for file_stem, extension in product(("affinities", "graph", "budget"), ("png", "pdf")):
        assert Path(f"out/{file_stem}.{extension}").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected_objective"),
    [
        ({"target_only": ["a"]}, 0.8),
        ({"source_only": ["b"]}, 0.6),
        ({"budget": 1, "weights": {"b": 10}}, 5.1),
        ({"score": "sqrt"}, 0.6**0.5 + 0.5**0.5),
    ],
)
def test_taskonomy_objective_follows_the_settings(settings, expected_objective):
    assert solve_table(**settings)["objective"] == pytest.approx(expected_objective)


@pytest.mark.parametrize(
    ("table_text", "settings", "message"),
    [
        (
            AFFINITY_TABLE,
            {"budget": 0},
            "A budget of 0 cannot solve every target. The minimum feasible budget is 1",
        ),
        (AFFINITY_TABLE, {"costs": {"d": 1}}, "--costs names 'd'"),
        (AFFINITY_TABLE, {"target_only": ["a", "b"]}, "No allowed transfer solves b"),
        (AFFINITY_TABLE + "b,c+a,0.2\n", {}, r"line 8: the transfer from c\+a to b duplicates line 7"),
        (AFFINITY_TABLE + "b,c,high\n", {}, "line 8: 'affinity' is 'high'"),
        (AFFINITY_TABLE + "b,c,-1\n", {}, "line 8: the affinity is '-1'"),
        (AFFINITY_TABLE + "b,,1\n", {}, "line 8: 'sources' is empty"),
        (AFFINITY_TABLE.replace("sources", "source"), {}, "has no column 'sources'"),
    ],
)
def test_taskonomy_rejects_invalid_input(table_text, settings, message):
    with pytest.raises(UserError, match=message):
        solve_table(table_text, **settings)


def test_regression_readout_matches_ridge_with_leave_one_out_selection():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(50, 6))
    targets = features[:, 0] + rng.normal(size=50)
    standardized = (features - features[:30].mean(axis=0)) / features[:30].std(axis=0)

    def compute_leave_one_out_error(penalty):
        total_error = 0
        for row_index in range(30):
            train_indices = np.delete(np.arange(30), row_index)
            model = Ridge(penalty).fit(standardized[train_indices], targets[train_indices])
            total_error += (model.predict(standardized[[row_index]])[0] - targets[row_index]) ** 2
        return total_error

    best_penalty = min(6 * RELATIVE_PENALTIES, key=compute_leave_one_out_error)
    predictions = Ridge(best_penalty).fit(standardized[:30], targets[:30]).predict(standardized[30:])
    losses = compute_regression_losses(features, targets, train_row_count=30, target_scale=2.0)
    assert losses == pytest.approx(np.square(predictions - targets[30:]) / 4)


@pytest.mark.parametrize("logit_scale", [0.2, 20])
def test_calibrated_losses_do_not_depend_on_the_logit_scale(logit_scale):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    logits = np.eye(2)[labels] + rng.normal(size=(200, 2))
    margins = np.diff(logits)
    oracle = LogisticRegression(alpha=1e-9, fit_intercept=False, tol=1e-8).fit(margins[:100], labels[:100])
    expected_losses = -oracle.predict_log_proba(margins)[range(200), labels]
    scaled_logits = logit_scale * logits
    losses = compute_calibrated_losses(
        scaled_logits, labels, calibration_logits=scaled_logits[:100], calibration_labels=labels[:100]
    )
    assert losses == pytest.approx(expected_losses, abs=5e-3)


def count_encoded_rows(monkeypatch):
    """Return a counter, by model, of the rows that the eager engine encodes from now on."""
    engine_class = import_object(ENGINE_SPECS["eager"].class_path)
    original_encode_inputs = engine_class.encode_inputs
    row_counts = Counter()

    def encode_inputs(engine, inputs):
        row_counts[engine.model] += len(inputs)
        return original_encode_inputs(engine, inputs)

    monkeypatch.setattr(engine_class, "encode_inputs", encode_inputs)
    return row_counts


def predict_log_probabilities(run_directory, split):
    """Return the run's class log-probabilities on `split`, and the labels."""
    config = inherit_run_settings(EvaluateConfig(model=run_directory, precision="fp32"))
    runtime = build_runtime(prepare_tasks(config, [split]))
    [result] = runtime.evaluate_sets(runtime.build_evaluation_sets([split], None))
    log_probabilities = np.array([prediction.log_probabilities for prediction in result.predictions])
    return log_probabilities, result.evaluation_set.table.targets.astype(int)


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_taskonomy_finds_related_tasks_with_one_encoding_per_row(model_directory, tmp_path, monkeypatch):
    settings = {
        "tasks": write_related_tasks(tmp_path),
        "model": model_directory,
        "precision": "fp32",
        "log_dir": "out",
        "steps": 60,
        "lr": 0.01,
        "readout_rows": 60,
        "eval_limit": 100,
    }
    with pytest.raises(UserError, match=r"A budget of 0\.5 cannot"):
        t2t_mtl.taskonomy(TaskonomyConfig(budget=0.5, **settings))
    assert not Path("out").exists()

    # Stop after training and discard the measurements, so that the count excludes the runs' evaluations.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RidgeCV, "fit", raise_interrupt)
        t2t_mtl.taskonomy(TaskonomyConfig(budget=2, **settings))
    shutil.rmtree("out/states")
    shutil.rmtree("out/losses")
    encoded_row_counts = count_encoded_rows(monkeypatch)
    solution = t2t_mtl.taskonomy(TaskonomyConfig(budget=2, **settings)).solution
    assert sorted(source[:-1] for source in solution.sources) == ["animal", "verb"]
    for transfer in solution.transfers:
        assert transfer.target[:-1] in {source[:-1] for source in transfer.sources}
        assert transfer.gain > 0.5
    # Each low-data baseline encodes its task's dev and test rows, and each source all rows of all targets.
    assert sorted(encoded_row_counts.values()) == [200] * 4 + [4 * 260] * 4

    # The fully supervised losses are those of the source run, in another order and calibrated on dev.
    dev_log_probabilities, dev_labels = predict_log_probabilities("out/sources/verb1", "dev")
    test_log_probabilities, test_labels = predict_log_probabilities("out/sources/verb1", "test")
    run_losses = [record["loss"] for record in read_predictions(Path("out/sources/verb1"))]
    assert -test_log_probabilities[range(100), test_labels] == pytest.approx(run_losses, abs=1e-4)
    expected_losses = compute_calibrated_losses(
        test_log_probabilities,
        test_labels,
        calibration_logits=dev_log_probabilities,
        calibration_labels=dev_labels,
    )
    stored_losses = load_file("out/losses/verb1/losses.safetensors")
    [test_losses] = [losses[100:] for key, losses in stored_losses.items() if key.startswith("full")]
    assert np.sort(test_losses) == pytest.approx(np.sort(expected_losses), abs=1e-4)

    # Another budget trains, encodes and fits nothing.
    source_files = snapshot_directory(Path("out/sources"))
    encoded_row_counts.clear()
    monkeypatch.setattr(RidgeCV, "fit", None)
    larger_solution = t2t_mtl.taskonomy(TaskonomyConfig(budget=4, **settings)).solution
    assert not encoded_row_counts
    assert snapshot_directory(Path("out/sources")) == source_files
    assert larger_solution.objective >= solution.objective

    table_config = TaskonomyConfig(affinities="out/affinities.csv", budget=2, log_dir="from-table")
    assert t2t_mtl.taskonomy(table_config).solution == solution
    with pytest.raises(UserError, match="train_limit is 60 there and 61 here"):
        t2t_mtl.taskonomy(TaskonomyConfig(budget=2, **settings | {"readout_rows": 61}))


@pytest.mark.slow
def test_taskonomy_resumes_with_span_generation_and_regression_targets(
    model_directory, tmp_path, monkeypatch
):
    sentences = generate_sentences(np.random.default_rng(0), 60)
    table_text = "text,label\n" + "".join(
        f"{sentence} {index},{sentence.split()[0]}\n" for index, sentence in enumerate(sentences)
    )
    hold_out = {"dev": 0.2, "test": 0.2}
    span_task = write_custom_task(tmp_path, table_text, kind="span", name="span", hold_out=hold_out)
    generation_task = write_custom_task(
        tmp_path,
        table_text.replace("cat\n", "café\n"),
        "b.csv",
        kind="generation",
        name="write",
        hold_out=hold_out,
    )
    settings = {
        "tasks": [span_task, "demo/y2", "demo/mood", generation_task],
        "model": model_directory,
        "precision": "fp32",
        "steps": 2,
        "budget": 2,
        "eval_limit": 12,
        "readout_rows": 20,
        "readout_steps": 3,
        "source_only": ["demo/mood"],
        "target_only": ["span"],
    }
    reference = t2t_mtl.taskonomy(TaskonomyConfig(log_dir="reference", **settings))
    assert {transfer.target for transfer in reference.solution.transfers} == {"span", "demo/y2", "write"}
    assert "span" not in reference.solution.sources
    assert Counter(transfer.target for transfer in reference.candidates) == {
        "span": 8,
        "demo/y2": 4,
        "write": 4,
    }
    for target in ("span", "write"):
        affinities = [transfer.affinity for transfer in reference.candidates if transfer.target == target]
        assert sum(affinities) == pytest.approx(1)

    # The first ridge readout belongs to the second target.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RidgeCV, "fit", raise_interrupt)
        t2t_mtl.taskonomy(TaskonomyConfig(log_dir="interrupted", **settings))
    resumed = t2t_mtl.taskonomy(TaskonomyConfig(log_dir="interrupted", **settings))
    assert resumed.candidates == reference.candidates


@pytest.mark.slow
def test_taskonomy_trains_on_the_selected_engine_without_invalidating_its_cache(model_directory, tmp_path):
    settings = {
        "tasks": write_related_tasks(tmp_path)[:2],
        "model": model_directory,
        "precision": "fp32",
        "steps": 1,
        "budget": 1,
        "eval_limit": 10,
        "readout_rows": 10,
        "log_dir": "out",
    }
    taxonomy = t2t_mtl.taskonomy(TaskonomyConfig(engine="static", **settings))
    assert Run(Path("out/sources/verb1")).read_evaluation().engine.name == "static"
    loss_files = snapshot_directory(Path("out/losses"))
    assert t2t_mtl.taskonomy(TaskonomyConfig(engine="eager", **settings)).candidates == taxonomy.candidates
    assert snapshot_directory(Path("out/losses")) == loss_files
