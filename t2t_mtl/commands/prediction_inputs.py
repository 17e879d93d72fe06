"""The forms in which `TrainedModel.predict` accepts examples in memory, and their reader."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t2t_mtl.config.task import TaskDefinition, TaskState
from t2t_mtl.data.schema.input_reader import InputReader
from t2t_mtl.data.schema.task_routing import RoutedRows, TaskRouter
from t2t_mtl.data.tables.loader import has_table_suffix
from t2t_mtl.errors import UserError


class SingleTaskReader:
    """An `InputReader` with the interface of a `TaskRouter`."""

    def __init__(self, task_state: TaskState, source: object, allow_empty: Sequence[str]) -> None:
        self._task_state = task_state
        self._reader = InputReader(task_state, source, allow_empty)

    @property
    def notes(self) -> list[str]:
        return self._reader.notes

    def read_chunks(self) -> Iterator[list[RoutedRows]]:
        first_index = 0
        for string_table, split_table in self._reader.read_chunks():
            indices = first_index + np.arange(len(split_table))
            yield [RoutedRows(self._task_state, indices, string_table, split_table)]
            first_index += len(split_table)


def build_input_reader(
    task_states: Sequence[TaskState], source: object, allow_empty: Sequence[str]
) -> SingleTaskReader | TaskRouter:
    if len(task_states) > 1:
        return TaskRouter(task_states, source, allow_empty)
    return SingleTaskReader(task_states[0], source, allow_empty)


def is_file_path(rows: object) -> bool:
    """Return whether `rows` is a path. A string is text unless it has a table's suffix or names a file."""
    if not isinstance(rows, str):
        return isinstance(rows, Path)
    # Unlike `Path.is_file`, this accepts a text that is too long for a path.
    return has_table_suffix(rows) or (bool(Path(rows).suffix) and os.path.isfile(rows))  # noqa: PTH113


def convert_to_table(rows: Any, task: TaskDefinition) -> object:
    """Return `rows` as a DataFrame, a `datasets.Dataset`, an Arrow table or an iterable of mappings."""
    if isinstance(rows, str):
        return [_convert_example(rows, task)]
    if isinstance(rows, Mapping):
        return _convert_columns(rows) if _has_columns(rows, task) else [rows]
    if hasattr(rows, "tolist"):  # A NumPy array or a pandas Series.
        rows = rows.tolist()
    if isinstance(rows, Sequence | Iterator):
        return (_convert_example(example, task) for example in rows)
    return rows


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _has_columns(mapping: Mapping[str, Any], task: TaskDefinition) -> bool:
    """Return whether `mapping` has a list of cells for each column, instead of being one example."""
    names = [name for name in task.prompt_columns if name in mapping]
    if not names or task.for_each or task.chat or not all(_is_list(mapping[name]) for name in names):
        return False
    return all(_is_list(cell) for name in names if name in task.list_columns for cell in mapping[name])


def _convert_columns(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    lengths = {name: len(cells) for name, cells in columns.items() if _is_list(cells)}
    if len(set(lengths.values())) > 1:
        raise UserError(f"The columns of the input must have equal lengths. Got {lengths}.")
    rows = zip(*(columns[name] for name in lengths), strict=True)
    return [dict(zip(lengths, cells, strict=True)) for cells in rows]


def _convert_example(example: Any, task: TaskDefinition) -> Any:
    """Name the cells of a string, of a list of words, or of a list with one cell for each column."""
    if not isinstance(example, str) and not _is_list(example):
        return example
    names = task.prompt_columns
    cells = [example] if isinstance(example, str) or task.kind_spec.has_word_input else example
    if len(cells) != len(names):
        raise UserError(
            f"{task.name} needs the columns {names}, but an example has {len(cells)} unnamed "
            f"{'value' if len(cells) == 1 else 'values'}. Pass a dict with those keys for each example."
        )
    return dict(zip(names, cells, strict=True))
