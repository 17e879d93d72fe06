"""Load the splits of a fully specified task, without schema inference or prompt formats."""

from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.split_loader import load_splits

ALL_SPLITS = ("train", "dev", "test")


def load_task_splits(task_name, data_directory=None, splits=ALL_SPLITS):
    [task] = resolve_tasks([task_name])
    return load_splits(task, splits, build_data_source(task, data_directory))
