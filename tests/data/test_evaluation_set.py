import numpy as np
import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig
from t2t_mtl.commands.runtime import inherit_run_settings, prepare_tasks
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import compute_max_output_length
from t2t_mtl.data.features.builder import load_featurizer
from tests.support.datasets import load_custom_task, write_custom_task

SORTED_CSV = "text,person,label\n" + "".join(
    f"the cat {row},{row // 4},{'no' if row < 100 else 'yes'}\n" for row in range(200)
)


def write_generation_task(directory, test_word_count, **keys):
    train_content = "text,label\nthe cat,a dog\nthe mat,a dog sat on a mat\n"
    test_content = f"text,label\nthe bird,{'cat ' * test_word_count}\n"
    return write_custom_task(directory, train_content, test_content=test_content, kind="generation", **keys)


def get_output_limit(**settings):
    prepared = prepare_tasks(inherit_run_settings(EvaluateConfig(**settings)), ["test"])
    [task] = prepared.tasks
    featurizer = load_featurizer([task], prepared.config, prepared.source)
    evaluation_set = EvaluationSet.from_split(
        task, "test", task.formats[0], None, featurizer, prepared.config
    )
    return evaluation_set.max_output_length


def test_evaluation_sample_is_random_nested_and_of_whole_groups(tmp_path):
    table = load_custom_task(write_custom_task(tmp_path, SORTED_CSV, test_content=SORTED_CSV, group="person"))
    previous_indices = set()
    for limit in (1, 10, 50, 199, 200, 1000):
        sample = table.splits["test"].sample_for_evaluation(limit)
        assert min(limit, 200) <= len(sample) < limit + 4
        assert set(np.bincount(sample.row_indices // 4)) <= {0, 4}
        assert previous_indices <= set(sample.row_indices)
        previous_indices = set(sample.row_indices)
    assert 0.2 < table.splits["test"].sample_for_evaluation(50).targets.mean() < 0.8


def test_eval_limit_scores_the_same_rows_in_every_run_under_their_index_in_the_split(tmp_path):
    task_path = write_custom_task(tmp_path, SORTED_CSV, test_content=SORTED_CSV, inputs=["person"])
    settings = {"tasks": [task_path], "family": "numeric", "steps": 1, "eval_splits": ["test"]}
    runs = [t2t_mtl.train(TrainConfig(**settings, eval_limit=20, seed=seed)) for seed in (0, 1)]
    indices, other_indices = ([record["index"] for record in run.read_predictions()] for run in runs)
    assert indices == other_indices
    assert len(set(indices)) == 20
    references = [record["reference"] for record in runs[0].read_predictions()]
    assert references == ["no" if index < 100 else "yes" for index in indices]
    assert set(references) == {"no", "yes"}


@pytest.mark.parametrize("test_word_count", [1, 100])
def test_output_limit_follows_the_training_targets(test_word_count, model_directory, tmp_path):
    task_path = write_generation_task(tmp_path, test_word_count)
    # Six words and the end token.
    assert get_output_limit(tasks=[task_path], model=model_directory) == compute_max_output_length(7)


def test_output_limit_is_stored_with_the_run(model_directory, tmp_path):
    task_path = write_generation_task(tmp_path, 100)
    run = t2t_mtl.train(TrainConfig(tasks=[task_path], model=model_directory, steps=1, precision="fp32"))
    (tmp_path / "rows.csv").unlink()
    assert get_output_limit(model=run.path) == compute_max_output_length(7)


def test_output_limit_follows_the_task_key_or_else_max_target_tokens(model_directory, tmp_path):
    settings = {"model": model_directory, "max_target_tokens": 20}
    assert (
        get_output_limit(tasks=[write_generation_task(tmp_path, 100, max_output_tokens=40)], **settings) == 40
    )
    task_path = write_generation_task(tmp_path, 100, source={"test": "test_rows.csv"})
    assert get_output_limit(tasks=[task_path], **settings) == compute_max_output_length(20)
