import t2t_mtl
from t2t_mtl import TasksConfig
from t2t_mtl.data.registry import resolve_tasks
from tests.support.run_files import read_predictions


def list_evaluated_inputs(run, task_name, data_directory=None):
    """Return the input text of each test example of `task_name` that `run` predicted, in that order."""
    [task] = resolve_tasks([task_name])
    indices = [record["index"] for record in read_predictions(run.path) if record["task"] == task.name]
    config = TasksConfig(
        action="show", tasks=[task_name], data_dir=data_directory, split="test", rows=max(indices) + 1
    )
    examples = t2t_mtl.tasks(config)
    return [examples[index]["input"] for index in indices]
