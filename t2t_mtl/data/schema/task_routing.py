"""Assign rows to predict to the tasks of one `task_column`, by their values in that column."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t2t_mtl.config.task import TaskState
from t2t_mtl.data.schema.input_reader import InputConverter, build_input_context
from t2t_mtl.data.schema.task_rows import compute_value_mask
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.tables.base import StringTable
from t2t_mtl.data.tables.loader import read_table
from t2t_mtl.data.tables.strings import format_names
from t2t_mtl.errors import UserError


class RoutedRows(NamedTuple):
    """The rows of one chunk that belong to one task."""

    task_state: TaskState
    indices: np.ndarray
    """The 0-based index of each row in the whole input."""
    string_table: StringTable
    split_table: SplitTable


class TaskRouter:
    """One pass over `source`, for tasks that have the same `task_column`. See `InputReader`."""

    def __init__(
        self, task_states: Sequence[TaskState], source: object, allow_empty: Sequence[str] = ()
    ) -> None:
        tasks = [task_state.definition for task_state in task_states]
        assert tasks[0].task_column is not None
        self._column_name = tasks[0].task_column
        self._source = source
        self._context = build_input_context(tasks, source, allow_empty)
        self._converters = [InputConverter(task_state, self._context) for task_state in task_states]

    @property
    def notes(self) -> list[str]:
        """The decisions that were made while reading."""
        return self._context.notes

    def read_chunks(self) -> Iterator[list[RoutedRows]]:
        """Yield, for each chunk, the rows of each task that has any."""
        first_index = 0
        for string_table in read_table(self._source, self._context):
            parts = []
            for converter, row_mask in zip(self._converters, self._compute_masks(string_table), strict=True):
                if row_mask.any():
                    converted_rows = converter.convert_chunk(string_table.filter_rows(row_mask))
                    indices = first_index + np.flatnonzero(row_mask)
                    parts.append(RoutedRows(converter.task_state, indices, *converted_rows))
            yield parts
            first_index += len(string_table)
        for converter in self._converters:
            converter.validate_totals()

    def _compute_masks(self, string_table: StringTable) -> list[np.ndarray]:
        """Return each task's row mask. Raise `UserError` for a row that is in none."""
        name = self._column_name
        value_lists = [converter.task_state.definition.where[name] for converter in self._converters]
        row_masks = [compute_value_mask(string_table, name, values) for values in value_lists]
        routed_mask = np.logical_or.reduce(row_masks)
        if not routed_mask.all():
            row_index = int(routed_mask.argmin())
            raise UserError(
                f"{self._context.source_name}, {string_table.format_position(row_index)}: '{name}' is "
                f"{string_table.quote_cell(name, row_index)}, and the model's tasks have "
                f"{format_names(values[0] for values in value_lists)}. Correct it, or select one task "
                "with --task."
            )
        return row_masks
