"""Read one split of a data source as strings, and convert it once the task's types and classes are known."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import ColumnType, TaskDefinition
from t2t_mtl.data.schema.column_types import convert_columns, reject_rows
from t2t_mtl.data.schema.list_targets import ANSWER_LIST_COLUMN, read_references
from t2t_mtl.data.schema.missing_labels import build_no_labels_error, compute_target_masks
from t2t_mtl.data.schema.target_readers import get_target_reader
from t2t_mtl.data.schema.task_rows import (
    RECORD_COLUMN,
    add_record_column,
    build_read_context,
    compute_where_mask,
    iterate_cell_names,
    join_list_inputs,
    list_optional_columns,
    list_source_columns,
    validate_target_outside_inputs,
)
from t2t_mtl.data.sources.base import DataSource, format_split_source
from t2t_mtl.data.split_table import HIDDEN_LABEL
from t2t_mtl.data.splitting import TrainingSource
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable
from t2t_mtl.data.tables.loader import read_table
from t2t_mtl.data.tables.number_parsing import NumberParser
from t2t_mtl.data.tables.strings import format_names, format_yaml_value
from t2t_mtl.errors import UserError
from t2t_mtl.progress import track_progress

_UNKNOWN_SPAN_START = -1
# Tracks rows through filters, which their positions cannot: the examples of one record share a position.
_SOURCE_INDEX_COLUMN = "#index"


@dataclass(frozen=True)
class StringSplit:
    """The rows of one split that have a label, or all rows of an unlabeled split, as strings."""

    string_table: StringTable
    number_parser: NumberParser
    source: TrainingSource
    """All rows that were read, from which the train split derives dev and test."""
    is_labeled: bool

    @property
    def context(self) -> ReadContext:
        return self.number_parser.context


@dataclass(frozen=True)
class ConvertedSplit:
    """The valid rows of one split. `table` and `string_split` have the same rows."""

    task: TaskDefinition
    """The task, with the `references` of this split if its target cells list the accepted answers."""
    table: pa.Table
    string_split: StringSplit

    @property
    def string_table(self) -> StringTable:
        return self.string_split.string_table

    @property
    def source_indices(self) -> np.ndarray:
        """The index of each row in `string_split.source`."""
        return self.string_table.table[_SOURCE_INDEX_COLUMN].to_numpy()


def read_string_split(
    task: TaskDefinition,
    split: Split,
    data_source: DataSource,
    resolved_task: TaskDefinition | None,
    *,
    keeps_indentation: bool,
) -> StringSplit | None:
    """Read the task's columns of `split`, and reject the rows that have no label.

    `resolved_task` is `task` with its classes, or None if they are yet to be inferred from this split.
    Return None for a dev or test split that has only rows of the other tasks of a `task_column`.
    """
    split_name = data_source.split_names[split]
    split_data = data_source.read_split(split_name)
    context = build_read_context(
        task,
        split_data,
        format_split_source(task.name, split_name, data_source),
        list_source_columns(task),
        list_optional_columns(task, split),
        skip_bad_rows=task.skip_bad_rows,
    )
    if keeps_indentation and task.kind == "generation":
        context.indented_column_name = task.target
    is_first_split = split == next(iter(data_source.split_names))
    string_table = _read_all_chunks(split_data, context, task.name)
    # The dev or test file of a task column need not have rows for every value.
    string_table = _select_rows(
        task, string_table, context, may_be_empty=bool(task.task_column) and not is_first_split
    )
    if not len(string_table):
        return None
    validate_target_outside_inputs(task, context)
    string_table = get_target_reader(task).prepare_targets(task, string_table, context)
    string_table = join_list_inputs(task, string_table, context)
    if task.disjoint == RECORD_COLUMN:
        string_table = add_record_column(task, string_table, split)
    if task.span and task.span.no_answer == "" and context.has_column(task.target):
        string_table = _fill_empty_cells(string_table, [task.target, task.span.text])

    target_masks = compute_target_masks(
        resolved_task or task, split, string_table, context, is_first_split=is_first_split
    )
    source_indices = np.arange(len(string_table))
    string_table = string_table.replace_columns({_SOURCE_INDEX_COLUMN: pa.array(source_indices)})
    source = TrainingSource(
        task=task,
        table=string_table.table,
        row_numbers=source_indices,
        target_masks=target_masks,
        provided_splits=data_source.split_names,
    )
    number_parser = NumberParser(context, context.decimal)
    if not any(mask.any() for mask in target_masks.values()):
        context.notes.append(
            f"{context.source_name} has no labels in '{task.target}', so it is predicted and not scored"
        )
        return StringSplit(string_table, number_parser, source, is_labeled=False)

    for name in task.label_columns:
        if not context.has_column(name):
            raise context.build_missing_column_error(name, list(context.header_names))
    target_mask = target_masks[task.target]
    if split == "train" and not target_mask.any():
        raise build_no_labels_error(task, split, context)
    return StringSplit(string_table.filter_rows(target_mask), number_parser, source, is_labeled=True)


def convert_split(
    task: TaskDefinition, string_split: StringSplit, *, has_explicit_labels: bool
) -> ConvertedSplit:
    """Convert the columns to the types and class ids of `task`, and drop the rows that are skipped.

    `has_explicit_labels` means that the task file, not the training data, defines the classes.
    """
    context = string_split.context
    number_parser = string_split.number_parser
    string_table = string_split.string_table
    if not string_split.is_labeled:
        string_table = _hide_labels(string_table, task)
    converted = convert_columns(
        string_table, _get_column_types(task), number_parser, task.inputs, required_column=task.target
    )
    valid_mask = converted.valid_mask
    for name in _get_non_null_column_names(task):
        non_null_mask = string_table.get_valid_mask(name)
        reject_rows(string_table, valid_mask & ~non_null_mask, name, context)
        valid_mask = valid_mask & non_null_mask
    columns = {name: converted.columns[name] for name in task.columns}
    rows = _filter_rows(
        ConvertedSplit(task, pa.table(columns), replace(string_split, string_table=string_table)), valid_mask
    )

    target_reader = get_target_reader(task)
    if target_reader.convert_inputs:
        list_columns, valid_mask = target_reader.convert_inputs(task, rows.string_table, context)
        rows = _filter_rows(_replace_columns(rows, list_columns), valid_mask)
    if target_reader.encode_targets and string_split.is_labeled:
        targets, valid_mask = target_reader.encode_targets(
            task, rows.string_table, context, has_explicit_labels=has_explicit_labels
        )
        rows = _filter_rows(_replace_columns(rows, {task.target: targets}), valid_mask)
    rows = _convert_answer_columns(rows)
    if string_split.is_labeled:
        return rows
    return _replace_columns(rows, {task.target: pa.repeat(target_reader.withheld_target, len(rows.table))})


def _convert_answer_columns(rows: ConvertedSplit) -> ConvertedSplit:
    """Convert the start of each span, and the lists of accepted answers."""
    task = rows.task
    columns = {}
    if task.span and task.span.start:
        [starts] = rows.string_split.number_parser.parse_columns(
            rows.string_table, [task.span.start]
        ).values()
        columns[task.span.start] = np.nan_to_num(starts, nan=_UNKNOWN_SPAN_START).astype(np.int64)
    if ANSWER_LIST_COLUMN in rows.string_table.table.column_names:
        task = task.model_copy(update={"references": ANSWER_LIST_COLUMN})
    if task.references:
        columns[task.references] = read_references(task, rows.string_table, rows.string_split.context)
    return _replace_columns(replace(rows, task=task), columns)


def _replace_columns(rows: ConvertedSplit, columns: Mapping[str, pa.Array]) -> ConvertedSplit:
    all_columns = dict(zip(rows.table.column_names, rows.table.columns, strict=True))
    return replace(rows, table=pa.table(all_columns | dict(columns)))


def _filter_rows(rows: ConvertedSplit, valid_mask: np.ndarray) -> ConvertedSplit:
    context = rows.string_split.context
    if not valid_mask.any():
        raise UserError(f"{context.source_name} has no valid rows: {context.first_skipped_row}.")
    if valid_mask.all():
        return rows
    string_split = replace(rows.string_split, string_table=rows.string_table.filter_rows(valid_mask))
    return replace(rows, table=rows.table.filter(valid_mask), string_split=string_split)


def _select_rows(
    task: TaskDefinition, string_table: StringTable, context: ReadContext, *, may_be_empty: bool
) -> StringTable:
    """Return the rows that match `task.where`."""
    row_mask = compute_where_mask(task, string_table)
    if row_mask.any() or may_be_empty:
        return string_table.filter_rows(row_mask)
    description = f"{context.source_name} has no row that matches `where: {format_yaml_value(task.where)}`"
    values = "; ".join(
        f"'{name}' has {format_names(value for _, value in iterate_cell_names(string_table, name))}"
        for name in task.where
    )
    raise UserError(f"{description}. The column {values}. Correct the values.")


def _read_all_chunks(split_data: object, context: ReadContext, task_name: str) -> StringTable:
    chunks = []
    with track_progress(f"Reading {task_name}") as progress_bar:
        for chunk in read_table(split_data, context):
            chunks.append(chunk)
            progress_bar.advance(len(chunk))
    if not chunks:
        raise UserError(f"{context.source_name} has no rows. It needs a header and at least one row.")
    return StringTable.concatenate(chunks)


def _fill_empty_cells(string_table: StringTable, column_names: list[str | None]) -> StringTable:
    """Replace null by the empty string, which then counts as a value."""
    table = string_table.table
    filled_columns = {name: table[name].fill_null("") for name in column_names if name}
    return string_table.replace_columns(filled_columns)


def _hide_labels(string_table: StringTable, task: TaskDefinition) -> StringTable:
    """Fill the label columns of an unlabeled split with cells that convert without an error."""
    placeholders = dict.fromkeys(task.label_columns, "")
    if not task.has_text_target:
        placeholders[task.target] = str(HIDDEN_LABEL)
    row_count = len(string_table)
    return string_table.replace_columns(
        {name: pa.repeat(pa.scalar(cell, STRING_TYPE), row_count) for name, cell in placeholders.items()}
    )


def _get_column_types(task: TaskDefinition) -> dict[str, ColumnType]:
    column_types: dict[str, ColumnType] = dict.fromkeys(task.columns, "text")
    column_types |= task.types
    if task.kind_spec.target_type == "number":
        column_types[task.target] = "number"
    return column_types


def _get_non_null_column_names(task: TaskDefinition) -> list[str]:
    """Return the columns that need a value in every row."""
    nullable_names: set[str | None] = set(task.prompt_columns)
    if task.span:
        nullable_names.discard(task.span.context)
        nullable_names.add(task.span.start)
    if task.references != task.target:
        nullable_names.add(task.references)
    return [name for name in task.columns if name not in nullable_names]
