"""Read rows to predict, in chunks, with the column types that the model was trained with."""

import shlex
from collections.abc import Iterator, Sequence

import pyarrow as pa

from t2t_mtl.config.task import ColumnType, TaskDefinition, TaskState
from t2t_mtl.data.schema.column_types import convert_columns
from t2t_mtl.data.schema.empty_inputs import EmptyInputValidator
from t2t_mtl.data.schema.target_readers import get_target_reader
from t2t_mtl.data.schema.task_rows import build_read_context, compute_value_mask, join_list_inputs
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.loader import read_table
from t2t_mtl.data.tables.number_parsing import NumberParser
from t2t_mtl.errors import UserError, suggest_choices


def build_input_context(
    tasks: Sequence[TaskDefinition], source: object, allow_empty: Sequence[str]
) -> ReadContext:
    """Return the context that reads the rows to predict for `tasks`, which come from one task file."""
    task = tasks[0]
    column_names = [name for definition in tasks for name in definition.prompt_columns]
    for name in allow_empty:
        if name not in column_names:
            raise UserError(f"{task.name} has no input '{name}'. {suggest_choices(name, column_names)}")
    # A row needs only two options.
    optional_names = {*task.allow_empty, *allow_empty, *task.choices[2:]}
    if task.task_column and task.task_column not in column_names:
        column_names.append(task.task_column)
        if len(tasks) == 1:
            optional_names.add(task.task_column)
    return build_read_context(task, source, "The input", column_names, optional_names)


class InputConverter:
    """Converts and validates the chunks of one source for one task."""

    def __init__(self, task_state: TaskState, context: ReadContext) -> None:
        self.task_state = task_state
        self._context = context
        self._number_parser = NumberParser(context, context.decimal)
        missing_rates = {
            name: task_state.missing_rates.get(name, 0)
            for name in task_state.definition.inputs
            if name not in context.optional_column_names
        }
        self._validator = EmptyInputValidator(context, missing_rates, _format_allow_empty_hint)

    def convert_chunk(self, string_table: StringTable) -> tuple[StringTable, SplitTable]:
        """Return the chunk as strings, and converted to the column types of training."""
        task = self.task_state.definition
        string_table = join_list_inputs(task, string_table, self._context)
        column_types: dict[str, ColumnType] = dict.fromkeys(task.choices, "text")
        column_types = self.task_state.types | column_types
        columns = convert_columns(string_table, column_types, self._number_parser, task.inputs).columns
        self._validator.validate_chunk(pa.table(columns), string_table)
        columns |= {name: columns[name].fill_null("") for name in self._get_non_null_column_names()}
        if convert_inputs := get_target_reader(task).convert_inputs:
            list_columns, _ = convert_inputs(task, string_table, self._context)
            columns |= list_columns
        return string_table, SplitTable(pa.table(columns), task)

    def validate_totals(self) -> None:
        self._validator.validate_totals(self.task_state.definition.inputs)

    def _get_non_null_column_names(self) -> list[str]:
        task = self.task_state.definition
        names = []
        if not task.types:
            # A task without declared column types was trained on empty strings, not on missing values.
            names += [name for name, column_type in self.task_state.types.items() if column_type == "text"]
        if task.span:
            names.append(task.span.context)  # A predicted span indexes into this column.
        return [name for name in names if name not in task.choices]


class InputReader:
    """One pass over `source`, which is a `DataFile` or a table in memory.

    `allow_empty` names inputs that may be empty in every row, besides those that the task file names. If the
    source has the task's `task_column`, the rows of other tasks are skipped. `where` does not apply.
    """

    def __init__(self, task_state: TaskState, source: object, allow_empty: Sequence[str] = ()) -> None:
        self._task = task_state.definition
        self._source = source
        self._context = build_input_context([self._task], source, allow_empty)
        self._converter = InputConverter(task_state, self._context)

    @property
    def notes(self) -> list[str]:
        """The decisions that were made while reading."""
        return self._context.notes

    def read_chunks(self) -> Iterator[tuple[StringTable, SplitTable]]:
        """Yield each chunk as strings, and converted to the column types of training."""
        row_count = 0
        skipped_row_count = 0
        for string_table in read_table(self._source, self._context):
            own_rows = self._select_own_rows(string_table)
            row_count += len(string_table)
            skipped_row_count += len(string_table) - len(own_rows)
            if len(own_rows):
                yield self._converter.convert_chunk(own_rows)
        self._converter.validate_totals()
        if not skipped_row_count:
            return
        description = f"belong to other tasks than {self._task.name}, by their '{self._task.task_column}'"
        if skipped_row_count == row_count:
            raise UserError(f"{self._context.source_name}: all rows {description}. Select another task.")
        self.notes.append(f"{skipped_row_count:,} row(s) {description}, and were skipped")

    def _select_own_rows(self, string_table: StringTable) -> StringTable:
        name = self._task.task_column
        if name is None:
            return string_table
        row_mask = compute_value_mask(string_table, name, [*self._task.where[name], ""])
        return string_table.filter_rows(row_mask)


def _format_allow_empty_hint(input_name: str) -> str:
    return f"pass --allow-empty {shlex.quote(input_name)}"
