"""Find the values of a `task_column`, each of which is one task."""

from functools import lru_cache
from pathlib import Path

from t2t_mtl.config.data_source import FileSource
from t2t_mtl.config.task import MAX_TASK_COLUMN_VALUE_COUNT, TaskDefinition
from t2t_mtl.data.schema.class_labels import normalize_label
from t2t_mtl.data.schema.task_rows import build_read_context, compute_where_mask, iterate_cell_names
from t2t_mtl.data.sources.base import DataSource, format_split_source
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.tables.loader import read_table
from t2t_mtl.data.tables.strings import format_names, quote_text
from t2t_mtl.errors import UserError

_CACHE_SIZE = 64


def find_task_values(task: TaskDefinition) -> list[str]:
    """Return the distinct values of `task.task_column` in the first split, in order of first occurrence.

    Raise `UserError` for a row of any split that would belong to no task.
    """
    paths = (
        [Path(file.file) for file in task.source.splits.values()]
        if isinstance(task.source, FileSource)
        else []
    )
    file_versions = tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in paths if path.is_file())
    return list(_scan_task_values(task.model_dump_json(exclude_defaults=True), file_versions))


@lru_cache(_CACHE_SIZE)
def _scan_task_values(task_json: str, _file_versions: tuple[tuple[int, int], ...]) -> tuple[str, ...]:
    """Scan each version of the files once, because a command resolves its task names many times."""
    task = TaskDefinition.model_validate_json(task_json)
    data_source = build_data_source(task, None)
    first_split_name, *other_split_names = data_source.split_names.values()
    values = _read_values(task, data_source, first_split_name, known_values=None)
    for split_name in other_split_names:
        _read_values(task, data_source, split_name, known_values=values)
    return tuple(values.values())


def _read_values(
    task: TaskDefinition, data_source: DataSource, split_name: str, known_values: dict[str, str] | None
) -> dict[str, str]:
    """Return the first spelling of each value in one split, by its normalized form."""
    column_name = task.task_column
    assert column_name is not None
    split_data = data_source.read_split(split_name)
    source_name = format_split_source(task.name, split_name, data_source)
    # Reading the task's other columns makes the header and the record layout those of the later pass.
    other_names = [name for name in task.prompt_columns if name != column_name]
    context = build_read_context(
        task,
        split_data,
        source_name,
        [column_name, *task.where, *other_names],
        task.allow_empty,
        skip_bad_rows=task.skip_bad_rows,
    )
    values: dict[str, str] = {}
    for string_table in read_table(split_data, context):
        chunk = string_table.filter_rows(compute_where_mask(task, string_table))
        cells = chunk.table[column_name].fill_null("")
        for cell, value in iterate_cell_names(chunk, column_name):
            key = normalize_label(value)
            if key in values:
                continue
            position = chunk.format_position(cells.index(cell).as_py())
            if not value:
                context.reject_row(position, f"'{column_name}' is empty, so the row belongs to no task")
                continue
            if known_values is not None and key not in known_values:
                raise UserError(
                    f"{context.source_name}, {position}: '{column_name}' is {quote_text(value)}, and the "
                    f"first split has only {format_names(known_values.values())}. Correct it, or list the "
                    "values to use under `where`."
                )
            values[key] = value
            if len(values) > MAX_TASK_COLUMN_VALUE_COUNT:
                raise UserError(
                    f"{context.source_name}: '{column_name}' has more than the limit of "
                    f"{MAX_TASK_COLUMN_VALUE_COUNT} values for a task column. Check `task_column`."
                )
    if not values and known_values is None:
        raise UserError(
            f"{context.source_name} has no row with a value in '{column_name}'. Check `task_column` and "
            "`where`."
        )
    return values
