"""The numeric family, compared with two-stage fits and with direct optimization of the same posterior."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import StandardScaler

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig, TrainedModel, UserError
from t2t_mtl.cli.main import main
from tests.support.run_files import read_predictions

SHARED_COLUMNS = ["a", "b", "c"]
NO_HOLD_OUT = {"dev": 0, "test": 0}
PRIOR_STD = 2.5
SMALL_ROW_COUNT = 40
# Covers the leading digits of a prediction in a JSON record.
COMPARED_PREFIX_LENGTH = 75


def generate_shared_columns(rng, row_count):
    """Return correlated, uncentered columns on very different scales, and a linear index of them."""
    independent_values = rng.normal(size=(row_count, 3))
    common_factor = rng.normal(size=(row_count, 1))
    values = (independent_values + 2 * common_factor + 5) * [1e-3, 1, 1e4]
    linear_index = (values @ [1e3, -2, 1e-4]) / 2.5
    return pd.DataFrame(values, columns=SHARED_COLUMNS), linear_index


def generate_table_pair(seed=0, large_row_count=400):
    """Return a large regression table and a small classification table that depend on one linear index."""
    rng = np.random.default_rng(seed)
    large_table, large_index = generate_shared_columns(rng, large_row_count)
    small_table, small_index = generate_shared_columns(rng, SMALL_ROW_COUNT)
    large_table["y"] = 100 - 30 * (large_index + 0.1 * rng.normal(size=large_row_count))
    small_table["z"] = rng.normal(3, 7, SMALL_ROW_COUNT)
    probabilities = expit(small_index + (small_table["z"] - 3) / 7)
    small_table["y"] = (rng.random(SMALL_ROW_COUNT) < probabilities).astype(int)
    return large_table, small_table


def make_table_task(name, table, kind="classification", **keys):
    inputs = [column for column in table if column != "y"]
    return t2t_mtl.make_task(
        name, kind=kind, inputs=inputs, target="y", train=table, hold_out=NO_HOLD_OUT, **keys
    )


def train_numeric(*tasks, **settings):
    return t2t_mtl.train(TrainConfig(tasks=list(tasks), family="numeric", **settings))


def train_table_pair(large_table, small_table, **settings):
    large_task = make_table_task("large", large_table, "regression")
    return train_numeric(large_task, make_table_task("small", small_table), **settings)


def predict_probabilities(run, task_name, table):
    predictions = TrainedModel(run.path, task_name).predict(table)
    return np.array([list(prediction["probabilities"].values()) for prediction in predictions])


@pytest.mark.slow
def test_tabular_suite_matches_reference_results(tmp_path, capsys):
    assert main(["train", "--tasks", "tabular", "--family", "numeric", "--log-dir", "run"]) == 0
    run = t2t_mtl.Run(tmp_path / "run")
    coefficients = run.coefficients
    assert coefficients["b4"] == pytest.approx(1.07085, abs=1e-4)
    assert coefficients["b3"] == pytest.approx(0.56284, abs=1e-4)
    true_direction = (-1.0) ** np.arange(10) * np.arange(1, 11) / 385**0.5
    assert np.abs(coefficients["B1"] - true_direction).max() == pytest.approx(0.0032, abs=1e-4)
    scores = run.scores["test"]["tabular/y1"]
    assert scores["log_loss"] == pytest.approx(0.5003, abs=1e-4)
    assert scores["auc"] / 100 == pytest.approx(0.8464, abs=1e-4)
    assert "single-task" in capsys.readouterr().out
    assert run.evaluation["alone_scores"]["test"]["tabular/y1"]["auc"] < 75


@pytest.mark.slow
def test_wine_tables_match_reference_results(reference_directory):
    def read_wine_table(name):
        table = pd.read_csv(reference_directory / f"data/tabular/wine_{name}.csv")
        return table.rename(columns={"y1": "y", "y2": "y"})

    run = train_numeric(
        make_table_task("white", read_wine_table("y2"), "regression"),
        make_table_task("red", read_wine_table("y1_train"), test=read_wine_table("y1_test")),
    )
    for key, expected_log_loss, expected_auc in [("scores", 0.657, 0.782), ("alone_scores", 0.664, 0.787)]:
        scores = run.evaluation[key]["test"]["red"]
        assert scores["log_loss"] == pytest.approx(expected_log_loss, abs=2e-3)
        assert scores["auc"] / 100 == pytest.approx(expected_auc, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "batch_size"), [(0, 8192), (1, 100)])
def test_coefficients_match_least_squares_then_logistic_regression(seed, batch_size):
    large_table, small_table = generate_table_pair(seed, large_row_count=4000)
    run = train_table_pair(large_table, small_table, batch_size=batch_size)
    coefficients = run.coefficients

    least_squares = LinearRegression(tol=0).fit(large_table[SHARED_COLUMNS], large_table["y"])
    linear_index = small_table[SHARED_COLUMNS] @ least_squares.coef_
    index_std = np.std(least_squares.predict(large_table[SHARED_COLUMNS]))
    design_matrix = np.column_stack(
        [
            (linear_index - linear_index.mean()) / index_std,
            StandardScaler().fit_transform(small_table[["z"]]),
            np.ones(SMALL_ROW_COUNT),
        ]
    )
    classifier = LogisticRegression(alpha=PRIOR_STD**-2, fit_intercept=False, tol=1e-9)
    [[index_coefficient, z_coefficient, _]] = classifier.fit(design_matrix, small_table["y"]).coef_
    assert coefficients["B1"] == pytest.approx(least_squares.coef_, rel=1e-4)
    assert coefficients["b4"] == pytest.approx(index_coefficient / index_std, rel=1e-3)
    assert coefficients["b3"] == pytest.approx(z_coefficient / small_table["z"].std(ddof=0), rel=1e-3)

    logits = (
        coefficients["tasks"]["small"]["intercept"]
        + coefficients["b4"] * (small_table[SHARED_COLUMNS] @ coefficients["B1"])
        + coefficients["b3"] * small_table["z"]
    )
    _, positive_probabilities = predict_probabilities(run, "small", small_table).T
    assert positive_probabilities == pytest.approx(expit(logits).to_numpy(), abs=1e-9)
    assert coefficients["tasks"]["large"]["intercept"] == pytest.approx(least_squares.intercept_, rel=1e-4)
    assert coefficients["tasks"]["large"]["noise_sd"] == pytest.approx(3, rel=0.05)


@pytest.mark.slow
def test_two_classification_tasks_reach_joint_optimum():
    rng = np.random.default_rng(0)
    features = {"multiclass": rng.normal(size=(90, 3)), "binary": rng.normal(size=(60, 3))}
    features = {name: values - values.mean(axis=0) for name, values in features.items()}
    labels = {
        "multiclass": np.digitize(features["multiclass"] @ [1, -1, 0] + rng.normal(size=90), [-1, 1]),
        "binary": (features["binary"] @ [1, 0, 1] + rng.normal(size=60) > 0).astype(int),
    }
    tables = {
        name: pd.DataFrame(values, columns=SHARED_COLUMNS).assign(y=labels[name])
        for name, values in features.items()
    }
    run = train_numeric(*(make_table_task(name, table) for name, table in tables.items()))
    all_features = np.vstack(list(features.values()))

    def compute_logits(parameters):
        direction, weights, intercepts, binary_weight, binary_intercept = np.split(parameters, [3, 6, 9, 10])
        index_std = np.std(all_features @ direction)
        multiclass_index = features["multiclass"] @ direction / index_std
        binary_logits = features["binary"] @ direction / index_std * binary_weight + binary_intercept
        return {
            "multiclass": np.outer(multiclass_index, weights) + intercepts,
            "binary": np.column_stack([np.zeros(60), binary_logits]),
        }

    def compute_negative_log_posterior(parameters):
        log_likelihood = sum(
            log_softmax(logits, axis=1)[np.arange(len(logits)), labels[name]].sum()
            for name, logits in compute_logits(parameters).items()
        )
        _, head_parameters = np.split(parameters, [3])
        return (head_parameters**2).sum() / (2 * PRIOR_STD**2) - log_likelihood

    initial_parameters = np.concatenate([[1, -1, 0], np.zeros(8)])
    optimal_logits = compute_logits(minimize(compute_negative_log_posterior, initial_parameters).x)
    for name, expected_logits in optimal_logits.items():
        probabilities = predict_probabilities(run, name, tables[name])
        assert probabilities == pytest.approx(softmax(expected_logits, axis=1), abs=1e-4)
        record = run.coefficients["tasks"][name]
        reported_logits = features[name] @ np.array(list(record["effects"].values())) + record["intercept"]
        # A binary task reports only the logit of its second class.
        expected = expected_logits[:, 1] if name == "binary" else expected_logits
        assert reported_logits == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_single_task_with_categories_and_missing_values_matches_logistic_regression():
    rng = np.random.default_rng(0)
    table, linear_index = generate_shared_columns(rng, 120)
    table = table.assign(color=rng.choice(["red", "Red", "blue", None], 120), constant=0.1)
    color_effect = (table["color"] == "blue").astype(float)
    table["y"] = np.digitize(linear_index + color_effect + rng.normal(size=120), [0, 1])
    table.loc[::7, "b"] = None
    design_matrix = np.column_stack(
        [
            np.nan_to_num(StandardScaler().fit_transform(table[SHARED_COLUMNS])),
            table["b"].isna(),
            pd.get_dummies(table["color"].str.lower(), dummy_na=True),
        ]
    ).astype(float)
    classifier = LogisticRegression(tol=1e-10, max_iter=1000).fit(design_matrix, table["y"])
    run = train_numeric(make_table_task("single", table))
    probabilities = predict_probabilities(run, "single", table)
    assert probabilities == pytest.approx(classifier.predict_proba(design_matrix), abs=1e-4)
    unseen_table = table.assign(color="green", a=table["a"].where(table.index % 2 == 0))
    assert np.isfinite(predict_probabilities(run, "single", unseen_table)).all()


@pytest.mark.slow
def test_nearly_separable_table_reaches_optimum():
    features, labels = load_breast_cancer(return_X_y=True)
    table = pd.DataFrame(features).add_prefix("x").assign(y=labels)
    scaled_features = StandardScaler().fit_transform(features)
    classifier = LogisticRegression(tol=1e-10, solver="newton-cholesky").fit(scaled_features, labels)
    run = train_numeric(make_table_task("single", table))
    probabilities = predict_probabilities(run, "single", table)
    assert probabilities == pytest.approx(classifier.predict_proba(scaled_features), abs=1e-4)


@pytest.mark.slow
def test_stacked_table_matches_separate_tables():
    large_table, small_table = generate_table_pair()
    renamed_tables = [large_table.rename(columns={"y": "y2"}), small_table.rename(columns={"y": "y1"})]
    stacked_task = t2t_mtl.make_task(
        "stack",
        targets={"y1": "classification", "y2": "regression"},
        inputs=[*SHARED_COLUMNS, "z"],
        train=pd.concat(renamed_tables).sample(frac=1, random_state=0),
        hold_out=NO_HOLD_OUT,
    )
    stacked_coefficients = train_numeric(stacked_task).coefficients
    separate_coefficients = train_table_pair(large_table, small_table).coefficients
    for key in ("B1", "b3", "b4"):
        assert stacked_coefficients[key] == pytest.approx(separate_coefficients[key], rel=1e-4)


def test_continued_run_adds_head_and_keeps_parent_task():
    large_table, small_table = generate_table_pair()
    joint_run = train_table_pair(large_table, small_table)
    parent_run = train_numeric(
        make_table_task("large", large_table, "regression"), shared_columns=SHARED_COLUMNS
    )
    small_task = make_table_task("small", small_table)
    # At this learning rate the weights keep their initial values.
    run = train_numeric(small_task, model=parent_run.path, steps=1, lr=1e-12)
    assert run.coefficients["B1"] == pytest.approx(parent_run.coefficients["B1"])
    inputs = large_table[SHARED_COLUMNS][:5]
    predictions = [
        [record["prediction"] for record in TrainedModel(model_run.path, "large").predict(inputs)]
        for model_run in (run, parent_run)
    ]
    assert predictions[0] == pytest.approx(predictions[1])
    # The posterior has one optimum, so training both tasks from there gives the joint model.
    run = train_numeric(make_table_task("large", large_table, "regression"), small_task, model=run.path)
    assert run.coefficients["B1"] == pytest.approx(joint_run.coefficients["B1"], rel=1e-2)
    with pytest.raises(UserError, match="other needs the numeric input 'c', which the initial model shares"):
        train_numeric(make_table_task("other", small_table.drop(columns="c")), model=run.path)


class QuadraticModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2)
        self.linear = torch.nn.Linear(2, 1)

    def forward(self, features):
        return self.linear(self.norm(features**2)).squeeze(1)


def generate_quadratic_table(seed, row_count):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 3)), columns=SHARED_COLUMNS)
    return table.assign(y=table["a"] ** 2 - table["b"] ** 2)


def binarize_target(table):
    return table.assign(y=table["y"] > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected_rerun_exit_code"),
    [
        pytest.param({"shared_depth": 2, "shared_width": 8}, 0, id="mlp"),
        # config.yaml cannot hold the module, and the linear default must not silently replace it.
        pytest.param({"shared_module": QuadraticModule()}, 1, id="custom_module"),
    ],
)
def test_nonlinear_shared_module_learns_and_reloads(settings, expected_rerun_exit_code):
    large_task = make_table_task(
        "large", generate_quadratic_table(0, 400), "regression", test=generate_quadratic_table(1, 50)
    )
    small_task = make_table_task(
        "small",
        binarize_target(generate_quadratic_table(2, 30)),
        test=binarize_target(generate_quadratic_table(3, 100)),
    )
    run = train_numeric(large_task, small_task, shared_columns=["a", "b"], steps=200, lr=0.05, **settings)
    assert run.scores["test"]["large"]["r2"] > 90
    assert run.scores["test"]["small"]["auc"] > 90
    assert run.coefficients["B1"] is None
    assert list(run.coefficients["tasks"]["large"]["b3"]) == ["c"]

    evaluation_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path))
    record_pairs = zip(read_predictions(evaluation_run.path), read_predictions(run.path), strict=True)
    for record, expected_record in record_pairs:
        expected_prefix = json.dumps(expected_record)[:COMPARED_PREFIX_LENGTH]
        assert json.dumps(record)[:COMPARED_PREFIX_LENGTH] == expected_prefix

    exit_code = main(["train", "--config", str(run.path / "config.yaml"), "--log-dir", "rerun"])
    assert exit_code == expected_rerun_exit_code


@pytest.mark.slow
def test_custom_module_runs_once_per_step_in_training_mode():
    settings = {"shared_module": QuadraticModule(), "shared_columns": ["a", "b"], "conflict_every": 0}
    run = train_table_pair(*generate_table_pair(), steps=3, **settings)
    weights = load_file(run.model_directory / "model.safetensors")
    assert weights["shared.norm.num_batches_tracked"] == 3


@pytest.mark.parametrize(
    ("transform_table", "settings", "expected_message"),
    [
        (lambda table: table[["z", "y"]], {}, "no input column in common"),
        (lambda table: table, {"shared_columns": ["z"]}, "large has no input 'z' to share"),
        (lambda table: table.assign(a="word"), {}, "'a' holds text in small and numbers in other tasks"),
        (lambda table: table.assign(z=table["z"].map("${:.2f}".format)), {}, "'z' has 40 different texts"),
        (lambda table: table, {"shared_module": torch.nn.Linear(5, 1)}, r"failed on a \[rows, 3\] tensor"),
    ],
)
def test_train_rejects_incompatible_tables(transform_table, settings, expected_message):
    large_table, small_table = generate_table_pair()
    with pytest.raises(UserError, match=expected_message):
        train_table_pair(large_table, transform_table(small_table), **settings)
