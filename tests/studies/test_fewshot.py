import csv
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from transformers import AutoModelForSeq2SeqLM

import t2t_mtl
from t2t_mtl import FewshotConfig, UserError
from t2t_mtl.cli.main import main
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.config.base import get_literal_values
from t2t_mtl.config.transfer import TableMethod
from t2t_mtl.data.train_loader import build_examples
from t2t_mtl.studies.fewshot import baselines, maml, tabular_trials
from t2t_mtl.studies.fewshot.baselines import NearestNeighborsLearner, RandomForestLearner, RidgeLearner
from t2t_mtl.studies.fewshot.first_order_maml import INNER_LEARNING_RATE, Episode, compute_meta_gradients
from t2t_mtl.studies.fewshot.grouped_dataset import GroupedDataset, read_grouped_table
from t2t_mtl.studies.fewshot.learner import HeldOutGroup
from t2t_mtl.studies.fewshot.protocol import predict_held_out_group
from t2t_mtl.studies.fewshot.trial_cache import compute_trial_key
from tests.support.datasets import write_related_tasks
from tests.support.models import pad_token_rows

FEATURE_TABLE = "id,site,note,x_1,x2,b\nr1,Lung,fine,1,,7\nr2,lung ,,2,5,8\nr3,skin,odd,3,NA,9\n"
RESPONSE_TABLE = "ID;a;b\nr3;0,5;9\nR1;;7\nr2;1,5;8\n"


def generate_dataset(*, group_count=4, group_size=18, feature_count=5, alternate_signs=False):
    """Return a noisy linear dataset. With `alternate_signs`, only adaptation reveals a group's sign."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(group_count * group_size, feature_count)).round(3)
    group_indices = np.repeat(np.arange(group_count), group_size)
    signs = (-1) ** group_indices if alternate_signs else 1
    targets = signs * features.sum(axis=1) + 0.3 * rng.normal(size=len(features))
    return GroupedDataset(features, targets.round(3), np.array([f"g{index}" for index in group_indices]))


def write_table(dataset):
    """Write `dataset` to `table.csv`, and return the settings that read it."""
    header = ["id", "site", "y", *(f"x_{index}" for index in range(dataset.features.shape[1]))]
    rows = [
        [f"r{index}", dataset.groups[index], dataset.targets[index], *dataset.features[index]]
        for index in range(len(dataset))
    ]
    Path("table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return {"table": "table.csv", "group": "site", "target": "y", "log_dir": "out"}


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def get_means(result, metric_name="pearson"):
    return {
        (record["method"], record["k"]): record["mean"]
        for record in result.summary
        if record["metric"] == metric_name
    }


@pytest.fixture
def small_learners(monkeypatch):
    monkeypatch.setattr(maml, "SNAPSHOT_STEPS", (4, 2))
    monkeypatch.setattr(baselines, "TREE_COUNT", 5)


@pytest.mark.slow
def test_ridge_reproduces_the_drug_response_results(reference_directory):
    data_directory = reference_directory / "data/drug-response"
    config = FewshotConfig(
        table=data_directory / "gdsc5_features.csv",
        responses=data_directory / "gdsc5_response.csv",
        id="cell_line",
        group="tissue",
        methods=["ridge"],
        ridge_penalties=[1000],
        shots=[0, 1, 5, 10],
    )
    result = t2t_mtl.fewshot(config)
    assert [round(mean, 3) for mean in get_means(result).values()] == [0.195, 0.197, 0.212, 0.227]
    drug_correlations = [
        record["pearson"] for record in result.records if (record["target"], record["k"]) == ("RDEA119", 10)
    ]
    assert round(fmean(drug_correlations), 3) == 0.411


@pytest.mark.parametrize("feature_count", [5, 80])
@pytest.mark.parametrize(
    ("learner", "oracles"),
    [
        (RidgeLearner([0.1, 30]), [Ridge(0.1), Ridge(30)]),
        (NearestNeighborsLearner(), [KNeighborsRegressor(5), KNeighborsRegressor(1)]),
    ],
    ids=["ridge", "nearest-neighbors"],
)
def test_baseline_matches_scikit_learn_refitted_with_the_support_rows(learner, oracles, feature_count):
    rng = np.random.default_rng(1)
    dataset = generate_dataset(feature_count=feature_count)
    training_data = dataset.select_rows(dataset.groups != "g0")
    held_out_data = dataset.select_rows(dataset.groups == "g0")
    support_indices = np.array([rng.permutation(18)[:4] for _ in range(2)])
    group = HeldOutGroup(
        held_out_data.features, support_indices, held_out_data.targets[support_indices], shot_counts=[0, 1, 4]
    )
    [predictions] = learner.predict_groups(training_data, [group], [0, 1])
    for setting_index, shot_index, repeat in np.ndindex(predictions.shape[:3]):
        support = held_out_data.select_rows(support_indices[repeat, : group.shot_counts[shot_index]])
        oracle = oracles[setting_index].fit(
            np.vstack([training_data.features, support.features]),
            np.concatenate([training_data.targets, support.targets]),
        )
        expected_predictions = oracle.predict(held_out_data.features)
        assert predictions[setting_index, shot_index, repeat] == pytest.approx(expected_predictions)


@pytest.mark.usefixtures("small_learners")
def test_forest_leaf_update_approximates_a_refit():
    dataset = generate_dataset()
    group = HeldOutGroup(
        features=dataset.features[:18],
        support_indices=np.array([[0, 1]]),
        support_targets=np.array([[50.0, 50.0]]),
        shot_counts=[0, 2],
    )
    updated = RandomForestLearner(0, refit=False).predict_with_selected_settings(dataset, group, [0, 0])
    refitted = RandomForestLearner(0, refit=True).predict_with_selected_settings(dataset, group, [0, 0])
    assert updated[0] == pytest.approx(refitted[0])
    for [zero_shot_predictions], [two_shot_predictions] in (updated, refitted):
        assert (two_shot_predictions[:2] > zero_shot_predictions[:2] + 2).all()


def test_meta_loss_gradient_matches_a_second_order_loop():
    inner_learning_rates = [0.1, 0.03]
    layers = maml.initialize_layers(feature_count=5, model_count=2, seed=0)
    parameters = list(chain(*layers))
    # A group of 13 rows splits into 6 support rows and 7 query rows, followed by padding.
    episodes = next(maml.iterate_episode_batches(generate_dataset(group_size=13), seed=0))

    def compute_loss(features, targets, model_parameters):
        first_weight, first_bias, second_weight, second_bias, output_weight, output_bias = model_parameters
        hidden_states = (features @ first_weight + first_bias).relu()
        hidden_states = (hidden_states @ second_weight + second_bias).relu()
        predictions = (hidden_states @ output_weight + output_bias).squeeze(1)
        return (predictions - targets).square().mean()

    expected_loss = 0
    for episode_index in range(maml.EPISODES_PER_STEP):
        support_features = episodes.support.features[episode_index, :6]
        support_targets = episodes.support.targets[episode_index, :6]
        query_features = episodes.query.features[episode_index, :7]
        query_targets = episodes.query.targets[episode_index, :7]
        assert not (support_features[:, None] == query_features).all(dim=-1).any()
        for model_index, learning_rate in enumerate(inner_learning_rates):
            model_parameters = [parameter[model_index] for parameter in parameters]
            support_loss = compute_loss(support_features, support_targets, model_parameters)
            gradients = torch.autograd.grad(support_loss, model_parameters, create_graph=True)
            adapted_parameters = [
                parameter - learning_rate * gradient
                for parameter, gradient in zip(model_parameters, gradients, strict=True)
            ]
            query_loss = compute_loss(query_features, query_targets, adapted_parameters)
            expected_loss += query_loss / maml.EPISODES_PER_STEP

    loss = maml.compute_meta_loss(layers, torch.tensor(inner_learning_rates), episodes)
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters),
        torch.autograd.grad(expected_loss, parameters),
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.usefixtures("small_learners")
@pytest.mark.parametrize("method", get_literal_values(TableMethod))
def test_protocol_does_not_leak_test_targets(method):
    dataset = generate_dataset()
    config = FewshotConfig(table="unread.csv", group="site", target="y", shots=[0, 1, 3], repeats=3)
    learner = tabular_trials.build_learner(method, config)
    original = predict_held_out_group(learner, dataset, "g0", config)
    # The first repeat's test rows include other repeats' support rows, which must not affect it either.
    corrupted_targets = dataset.targets.copy()
    corrupted_targets[original.test_indices[0]] = 1e3 * np.random.default_rng(0).normal(size=15)
    corrupted = predict_held_out_group(learner, replace(dataset, targets=corrupted_targets), "g0", config)
    assert corrupted.setting_names == original.setting_names
    assert np.array_equal(corrupted.values[:, 0], original.values[:, 0])
    assert not np.array_equal(corrupted.values[2, 1], original.values[2, 1])


@pytest.mark.slow
def test_maml_beats_pretraining_on_groups_that_need_adaptation():
    settings = write_table(generate_dataset(group_count=10, group_size=30, alternate_signs=True))
    config = FewshotConfig(methods=["maml", "pretrained"], hold_out=["g0", "g1"], **settings)
    means = get_means(t2t_mtl.fewshot(config))
    assert means["maml", 10] > 0.8
    assert means["pretrained", 10] < means["maml", 10] - 0.3
    assert means["maml", 0] < 0.3


@pytest.mark.slow
def test_protocol_selects_settings_on_validation_groups():
    settings = write_table(generate_dataset(group_count=7))
    result = t2t_mtl.fewshot(FewshotConfig(methods=["ridge"], **settings))
    assert {record["setting"] for record in result.records} <= {"penalty 0.1", "penalty 1"}
    assert get_means(result, "rmse")["ridge", 0] < 0.4


@pytest.mark.slow
@pytest.mark.usefixtures("small_learners")
def test_fewshot_command_writes_results_and_reuses_trials(capsys, monkeypatch):
    dataset = generate_dataset()
    formula_like_groups = np.where(dataset.groups == "g0", "=g0", dataset.groups)
    write_table(replace(dataset, groups=formula_like_groups).select_rows(np.arange(60)))
    command = ["fewshot", "--table", "table.csv", "--group", "site", "--target", "y", "--log-dir", "out"]
    assert main(command) == 0
    assert "used only for training: 'g3'" in capsys.readouterr().err

    rows = read_csv("out/fewshot.csv")
    assert list(rows[0])[:6] == ["method", "group", "k", "repeat", "pearson", "rmse"]
    assert len(rows) == 5 * 3 * 11 * 20
    group_means = [
        fmean(
            float(row["rmse"])
            for row in rows
            if (row["method"], row["group"], row["k"]) == ("forest", group, "10")
        )
        for group in ("'=g0", "g1", "g2")
    ]
    expected_interval = stats.ttest_1samp(group_means, 0).confidence_interval()
    last_summary_row = read_csv("out/summary.csv")[-1]
    assert float(last_summary_row["mean"]) == pytest.approx(fmean(group_means), rel=1e-4)
    assert float(last_summary_row["high"]) == pytest.approx(expected_interval.high, rel=1e-4)
    assert Path("out/curves.png").exists()
    assert Path("out/curves.pdf").exists()

    # From here on, running a trial raises TypeError.
    monkeypatch.setattr(tabular_trials, "predict_held_out_group", None)
    original_bytes = Path("out/fewshot.csv").read_bytes()
    assert main(command) == 0
    assert Path("out/fewshot.csv").read_bytes() == original_bytes
    write_table(replace(dataset, targets=dataset.targets + 1))
    with pytest.raises(TypeError):
        main(command)


def test_trial_key_is_stable():
    rows = [f"g{index % 2},{index % 5},{index}\n" for index in range(30)]
    Path("table.csv").write_text("site,y,x\n" + "".join(rows))
    config = FewshotConfig(table="table.csv", group="site", target="y", methods=["ridge"], hold_out="g0")
    [trial] = tabular_trials.build_tabular_trials(config)
    assert compute_trial_key(trial, config) == "cd5bbb5ea5a51f8bccc8c911"


@pytest.mark.slow
def test_constant_predictions_have_zero_correlation():
    dataset = generate_dataset()
    settings = write_table(replace(dataset, features=np.full_like(dataset.features, 0.1)))
    records = t2t_mtl.fewshot(FewshotConfig(methods=["ridge"], shots=[0, 2], **settings)).records
    assert {record["constant"] for record in records} == {True}
    assert {record["pearson"] for record in records} == {0}


def read_joined_tables(feature_text=FEATURE_TABLE, response_text=RESPONSE_TABLE, **settings):
    Path("features.csv").write_text(feature_text)
    Path("responses.csv").write_text(response_text)
    config = FewshotConfig(table="features.csv", responses="responses.csv", id="id", group="site", **settings)
    return read_grouped_table(config)


def test_grouped_table_joins_two_files_on_their_ids():
    table = read_joined_tables(target=["a", "b"])
    assert table.groups.tolist() == ["Lung", "Lung", "skin"]
    assert table.target_columns["b"].tolist() == [7, 8, 9]
    np.testing.assert_array_equal(table.features, [[1, np.nan], [2, 5], [3, np.nan]])
    assert table.build_dataset("a").targets.tolist() == [1.5, 0.5]


def test_grouped_table_excludes_unselected_responses_from_the_features():
    assert read_joined_tables(target="a").features.shape == (3, 2)


def test_grouped_table_selects_features_by_pattern():
    Path("features.csv").write_text(FEATURE_TABLE)
    config = FewshotConfig(table="features.csv", group="site", target="b", features="X_*")
    assert read_grouped_table(config).features.tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"response_text": RESPONSE_TABLE + "r9;1;1\n"},
            r"responses.csv, line 5: the id 'r9' is not in .*features.csv",
        ),
        (
            {"feature_text": FEATURE_TABLE + "r4,skin,,1,1,1\n"},
            r"features.csv, line 5: the id 'r4' is not in .*responses.csv",
        ),
        ({"response_text": RESPONSE_TABLE + "r2;1;1\n"}, "line 5: the id 'r2' duplicates line 4"),
        (
            {"feature_text": FEATURE_TABLE.replace(",3,", ",3O,")},
            "line 4: 'x_1' is '3O', which is not a number",
        ),
        ({"feature_text": FEATURE_TABLE.replace("skin", "")}, "line 4: 'site' is empty"),
        ({"target": "c"}, "has no column 'c'"),
    ],
)
def test_grouped_table_rejects_invalid_files(overrides, message):
    with pytest.raises(UserError, match=message):
        read_joined_tables(**overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"hold_out": ["G3"]},
            "The group 'g3' has 6 rows with a value of 'y'. A held-out group needs at least 15",
        ),
        ({"min_rows": 19}, "The group 'g2' has 18 rows with a value of 'y', and no other group has more"),
        ({"hold_out": ["g7"]}, "--hold-out names 'g7'"),
        ({"methods": ["joint"]}, "--methods names 'joint'"),
    ],
)
def test_fewshot_rejects_invalid_settings_before_writing(overrides, message):
    settings = write_table(generate_dataset().select_rows(np.arange(60)))
    with pytest.raises(UserError, match=message):
        t2t_mtl.fewshot(FewshotConfig(**settings, **overrides))
    assert not Path("out").exists()


@pytest.fixture
def text_settings(model_directory, tmp_path):
    return {
        "tasks": write_related_tasks(tmp_path),
        "model": model_directory,
        "precision": "fp32",
        "shots": [0, 3],
        "repeats": 2,
    }


@pytest.mark.slow
def test_first_order_maml_gradient_matches_transformers(text_settings, tmp_path):
    train_config = FewshotConfig(**text_settings).build_train_config(engine="eager")
    runtime = build_runtime(prepare_tasks(train_config, ["train"]))
    runtime.model.save_pretrained(tmp_path / "initial")

    def build_batch(task, row_indices):
        return build_examples(
            task, task.splits["train"].select_rows(np.array(row_indices)), runtime.featurizer
        )

    def compute_oracle_gradients(oracle, batch):
        oracle.zero_grad()
        input_ids = pad_token_rows(batch.inputs)
        oracle(input_ids, input_ids > 0, labels=pad_token_rows(batch.targets, -100)).loss.backward()

    episodes = [Episode(build_batch(task, [0, 1]), build_batch(task, [2, 3, 4])) for task in runtime.tasks]
    expected_embedding_gradient = 0
    for support, query in episodes:
        oracle = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "initial")
        compute_oracle_gradients(oracle, support)
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1)
        torch.optim.SGD(oracle.parameters(), INNER_LEARNING_RATE).step()
        compute_oracle_gradients(oracle, query)
        expected_embedding_gradient += oracle.shared.weight.grad

    initial_parameters = [parameter.clone() for parameter in runtime.model.parameters()]
    embedding_gradient, *_ = compute_meta_gradients(runtime.engine, episodes)
    torch.testing.assert_close(embedding_gradient, expected_embedding_gradient, atol=1e-5, rtol=1e-3)
    assert all(map(torch.equal, initial_parameters, runtime.model.parameters()))


@pytest.mark.slow
def test_text_study_always_uses_the_eager_engine(text_settings, caplog):
    settings = text_settings | {"methods": ["maml"], "hold_out": "animal2", "steps": 1, "eval_limit": 10}
    expected_records = t2t_mtl.fewshot(FewshotConfig(engine="eager", log_dir="eager", **settings)).records
    records = t2t_mtl.fewshot(FewshotConfig(engine="static", log_dir="static", **settings)).records
    assert records == expected_records
    assert "Ignoring engine=static" in caplog.text


@pytest.mark.slow
def test_text_study_transfers_from_a_related_task_without_leaking_test_labels(text_settings):
    animal_tasks = text_settings["tasks"][::2]
    # With one prompt for both tasks, the result does not depend on the held-out task's unseen name.
    for task_path in map(Path, animal_tasks):
        task_path.write_text(task_path.read_text() + "prompts: '{text}'\n")
    config = FewshotConfig(**text_settings | {"tasks": animal_tasks}, hold_out="animal2", steps=40, lr=0.01)
    result = t2t_mtl.fewshot(config)
    means = get_means(result, "score")
    assert means["joint", 0] > means["untouched", 0] + 20
    assert means["maml", 0] > means["untouched", 0] + 20
    assert len(result.records) == 3 * 2 * 2

    test_path = Path("animal2-test.csv")
    test_path.write_text(
        test_path.read_text().replace(",yes\n", ",?\n").replace(",no\n", ",yes\n").replace(",?\n", ",no\n")
    )
    flipped_records = t2t_mtl.fewshot(config).records
    for record, flipped_record in zip(result.records, flipped_records, strict=True):
        assert flipped_record["setting"] == record["setting"]
        assert flipped_record["accuracy"] == pytest.approx(100 - record["accuracy"])
