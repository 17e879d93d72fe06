import numpy as np
import pytest

from t2t_mtl import TrainConfig, make_task
from t2t_mtl.commands.runtime import prepare_tasks
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.train_loader import TrainLoader

LABELS = ["cat", "dog", "bird"]


def build_loader(class_sizes, **settings):
    """Return the loader of a task with `class_sizes` beside a large one, and its label tokens."""
    labels = np.repeat(LABELS, class_sizes).tolist()
    rows = [{"text": f"row {index}", "label": label} for index, label in enumerate(labels)]
    keys = {"inputs": ["text"], "target": "label", "labels": LABELS, "hold_out": {"dev": 0, "test": 0}}
    task_path = make_task("animals", kind="classification", train=rows, **keys)
    config = TrainConfig(tasks=[task_path, "demo/mood"], **settings)
    prepared = prepare_tasks(config, ["train"])
    tasks = prepared.tasks
    featurizer = build_training_featurizer(tasks, config, prepared.source)
    label_tokens = featurizer.encode_labels("animals", tasks[0].formats[0].verbalizer)
    return TrainLoader(tasks, config, featurizer), label_tokens


def select_first_task_rows(loader, step):
    batch = loader.get_batch(step)
    return batch.select_rows(np.flatnonzero(batch.task_indices == 0))


def test_small_task_has_its_label_in_two_thirds_of_rows(model_directory):
    loader, label_tokens = build_loader([4, 4, 4], model=model_directory, steps=60)
    unsmoothed_loader, _ = build_loader([4, 4, 4], model=model_directory, steps=60, small_task_epochs=0)
    expected_class_ids = np.concatenate(
        [select_first_task_rows(unsmoothed_loader, step).target_values for step in range(1, 61)]
    )
    class_id_parts = []
    for step in range(1, 61):
        rows = select_first_task_rows(loader, step)
        assert rows.targets.tolist() == label_tokens.select_rows(rows.target_values.astype(int)).tolist()
        assert rows.inputs.tolist() == 3 * rows.inputs.tolist()[: len(rows) // 3]
        class_id_parts.append(rows.target_values.reshape(3, -1))
    first_ids, second_ids, other_ids = np.hstack(class_id_parts)
    assert len(first_ids) == loader.summary["animals"]["drawn"] == 12 * 30
    assert (first_ids == expected_class_ids[: len(first_ids)]).all()
    assert (second_ids == first_ids).all()
    offset_fractions = np.bincount((other_ids - first_ids).astype(int) % 3) / len(first_ids)
    assert offset_fractions == pytest.approx([0, 0.5, 0.5], abs=0.1)


def test_balance_classes_equalizes_class_counts_of_batch(model_directory):
    loader, _ = build_loader([200, 30, 3], model=model_directory, steps=2, batch_size=9, balance_classes=True)
    # The `batch_share` of demo/mood is 0.5, so 12 of the 18 rows belong to the first task.
    assert np.bincount(select_first_task_rows(loader, 2).target_values.astype(int)).tolist() == [4, 4, 4]
