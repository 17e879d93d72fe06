"""Decide whether the table of a fully specified task is already in its resolved form."""

from collections.abc import Sequence

import pyarrow as pa

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.sources.base import DataSource
from t2t_mtl.data.tables.record_paths import PATH_SEPARATOR


def needs_conversion(task: TaskDefinition, splits: Sequence[Split], data_source: DataSource) -> bool:
    """Return whether the task has a path into a nested column, a list as its target, or classes by name."""
    split_name = next((name for split, name in data_source.split_names.items() if split in splits), None)
    table = None if split_name is None else data_source.read_split(split_name)
    if not isinstance(table, pa.Table):
        return False
    if any(PATH_SEPARATOR in name and name not in table.column_names for name in task.columns):
        return True
    if task.target not in table.column_names:
        return False
    target_type = table.schema.field(task.target).type
    if pa.types.is_nested(target_type):
        return not task.kind_spec.has_list_target
    return bool(task.classes) and not (pa.types.is_integer(target_type) or pa.types.is_floating(target_type))
