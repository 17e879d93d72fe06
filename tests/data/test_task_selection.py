import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.task import get_training_tasks, load_tasks
from tests.support.task_kinds_data import build_choice_rows, write_choice_task


@pytest.fixture
def task_paths(tmp_path):
    """Return a task to train on, and another whose test examples are three of its training examples."""
    (tmp_path / "other").mkdir()
    other_rows = (build_choice_rows(range(50, 60)), build_choice_rows(range(3)))
    return write_choice_task(tmp_path), write_choice_task(tmp_path / "other", *other_rows, name="other")


def test_eval_task_is_never_trained_on_and_its_test_examples_leave_training(task_paths):
    trained_path, evaluated_path = task_paths
    config = TrainConfig(tasks=[trained_path], eval_tasks=[evaluated_path], shots=2)
    trained_task, evaluated_task = load_tasks(config, ["train", "test"])
    assert get_training_tasks([trained_task, evaluated_task]) == [trained_task]
    assert list(evaluated_task.splits) == ["test"]
    assert trained_task.overlap_counts == {"other": 3}
    assert len(trained_task.splits["train"]) == 9
    assert all("thing 5" in shot.input_text for shot in evaluated_task.formats[0].prompt.shots)


@pytest.mark.parametrize(
    ("eval_task_index", "family", "expected_message"),
    [(0, "text-to-text", "both --tasks and --eval-tasks"), (1, "heads", "no trained head")],
)
def test_eval_tasks_are_refused_with_the_reason(task_paths, eval_task_index, family, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_tasks(
            TrainConfig(tasks=task_paths[:1], eval_tasks=[task_paths[eval_task_index]], family=family),
            ["train"],
        )
