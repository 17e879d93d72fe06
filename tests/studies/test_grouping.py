from itertools import chain, product
from pathlib import Path

import numpy as np
import pytest

import t2t_mtl
from t2t_mtl import GroupConfig, LeaderboardConfig, SweepConfig, TrainConfig, UserError
from t2t_mtl.cli.main import main
from t2t_mtl.metrics.gradient_conflict import ConflictStatistics, InnerProducts
from t2t_mtl.studies.sweep.planner import plan_runs
from t2t_mtl.studies.task_grouping import compute_pooled_cosines, find_best_partition
from tests.support.datasets import write_related_tasks


@pytest.mark.slow
def test_group_command_proposes_related_tasks_in_a_runnable_study(model_directory, tmp_path, capsys):
    joint_config = TrainConfig(
        tasks=write_related_tasks(tmp_path),
        model=model_directory,
        precision="fp32",
        eval_limit=20,
        steps=12,
        lr=0.003,
        conflict_steps=[4, 8, 12],
        conflict_small_batch=32,
        log_dir="joint",
    )
    t2t_mtl.train(joint_config)
    assert main(["group", "joint", "--models", "2", "--output", "check.yaml"]) == 0
    assert "Model 1: animal1, animal2\nModel 2: verb1, verb2\n" in capsys.readouterr().out

    sweep_runs = plan_runs(SweepConfig(study="check.yaml", steps=1), tmp_path / "check")
    run_configs = [sweep_run.config for sweep_run in sweep_runs]
    runs_per_seed = 1 + 2 + 4  # The joint model, the two groups and the single-task baselines.
    assert len(run_configs) == 3 * runs_per_seed
    assert {config.lr for config in run_configs} == {0.003}
    for config in run_configs[:runs_per_seed]:
        t2t_mtl.train(config)
    records = t2t_mtl.leaderboard(LeaderboardConfig(folders=["check"])).records
    assert {record["name"]: (record["table"], len(record["transfer"])) for record in records} == {
        "together": (1, 4),
        "proposed": (1, 4),
        "single-task": (1, 0),
    }

    with pytest.raises(UserError, match=r"check\.yaml already exists"):
        t2t_mtl.group(GroupConfig(folders=["joint"], models=1, output="check.yaml"))
    with pytest.raises(UserError, match="None of these directories holds a joint run that measured"):
        t2t_mtl.group(GroupConfig(folders=["check"], models=2, output="other.yaml"))
    assert not Path("other.yaml").exists()


def test_pooled_cosines_recover_a_cosine_from_noisy_measurements():
    rng = np.random.default_rng(0)
    true_gradients = np.zeros((3, 1, 50))
    true_gradients[0, 0, 0] = 1
    true_gradients[1, 0, :2] = [0.6, 0.8]
    records = []
    for _ in range(300):
        gradients = (true_gradients + 0.6 * rng.normal(size=(3, 4, 50))) * rng.uniform(1, 10)
        mean_gradients = gradients.mean(axis=1)
        small_batch_gradients = gradients.reshape(12, 50)
        squared_norms = np.square(small_batch_gradients).sum(axis=1)
        inner_products = InnerProducts(
            gram=mean_gradients @ mean_gradients.T,
            squared_norms=squared_norms,
            sketched_products=small_batch_gradients @ mean_gradients.T,
            sketched_squared_norms=squared_norms,
        )
        statistics = ConflictStatistics(inner_products, np.full(3, 4), np.full(3, 16))
        records.append(statistics.compute_details() | {"large_batch": [64] * 3})
    cosines = compute_pooled_cosines(records)
    assert np.mean([record["cosine"][0][1] for record in records]) < 0.15
    assert cosines[0, 1] == pytest.approx(0.6, abs=0.12)
    assert np.isnan(cosines[2]).all()


@pytest.mark.parametrize("seed", range(6))
def test_best_partition_matches_brute_force(seed):
    affinities = np.corrcoef(np.random.default_rng(seed).normal(size=(6, 4)))
    max_group_count = seed % 3 + 1

    def compute_objective(groups):
        return sum(
            np.mean([affinities[task, other_task] for other_task in group if other_task != task] or 0)
            for group in groups
            for task in group
        )

    expected_objective = max(
        compute_objective([np.flatnonzero(np.array(assignment) == index) for index in range(max_group_count)])
        for assignment in product(range(max_group_count), repeat=6)
    )
    partition = find_best_partition(affinities, max_group_count)
    assert len(partition) <= max_group_count
    assert sorted(chain(*partition)) == list(range(6))
    assert compute_objective(partition) == pytest.approx(expected_objective)


def test_best_partition_finds_clusters_among_many_tasks():
    cluster_indices = np.arange(30) % 3
    affinities = np.where(np.equal.outer(cluster_indices, cluster_indices), 0.5, 0.0)
    assert find_best_partition(affinities, 5) == [tuple(range(start, 30, 3)) for start in range(3)]
