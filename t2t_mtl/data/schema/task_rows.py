"""Read the rows of a task from any source: the selected rows, with list-valued inputs joined to text."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.example_keys import compute_example_keys
from t2t_mtl.data.schema.class_labels import normalize_label
from t2t_mtl.data.schema.list_cells import flatten_elements, format_elements, parse_list_cell
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable
from t2t_mtl.data.tables.chat import format_transcript, parse_turns
from t2t_mtl.data.tables.record_paths import PATH_SEPARATOR, is_index, list_leaf_paths
from t2t_mtl.data.tables.strings import format_names
from t2t_mtl.errors import UserError

RECORD_COLUMN = "#record"
"""The generated column that is equal for the examples of one record, under `for_each` or `chat`."""


def build_read_context(
    task: TaskDefinition,
    source: object,
    source_name: str,
    column_names: Sequence[str],
    optional_column_names: Collection[str],
    *,
    skip_bad_rows: bool | None = None,
) -> ReadContext:
    """Return the context that reads `column_names` from `source`. A file is named by its path instead."""
    data_file = source if isinstance(source, DataFile) else None
    list_names = [*task.prompt_columns, *task.label_columns]
    return ReadContext(
        data_file.file if data_file else source_name,
        list(dict.fromkeys(column_names)),
        list_column_names=set(list_names),
        optional_column_names=optional_column_names,
        for_each=task.for_each,
        chat=task.chat,
        expects_sentences=task.kind_spec.has_word_input,
        decimal=data_file.decimal if data_file else None,
        skip_bad_rows=skip_bad_rows,
    )


def list_source_columns(task: TaskDefinition) -> list[str]:
    """Return the columns that a labeled split of `task` must have."""
    names = [*task.columns, *task.stacked, *task.where, task.choice_keys]
    return [name for name in dict.fromkeys(names) if name and name != RECORD_COLUMN]


def list_optional_columns(task: TaskDefinition, split: str) -> set[str]:
    """Return the source columns that `split` may lack."""
    return {*task.allow_empty, *([] if split in ("train", "dev") else task.label_columns)}


def iterate_cell_names(string_table: StringTable, column_name: str) -> Iterator[tuple[str, str]]:
    """Yield each distinct cell of a column with its name: the name of its class id, or else the cell."""
    names_by_id = dict(enumerate(string_table.class_names.get(column_name, [])))
    for cell in pc.unique(string_table.table[column_name].fill_null("")).to_pylist():
        yield cell, names_by_id.get(int(cell), cell) if is_index(cell) else cell


def compute_value_mask(string_table: StringTable, column_name: str, values: Collection[str]) -> np.ndarray:
    """Return the `[row_count]` mask of the cells that are one of `values`, compared as labels are."""
    keys = set(map(normalize_label, values))
    matching_cells = [
        cell
        for cell, name in iterate_cell_names(string_table, column_name)
        if normalize_label(cell) in keys or normalize_label(name) in keys
    ]
    cells = string_table.table[column_name].fill_null("")
    return pc.is_in(cells, pa.array(matching_cells, STRING_TYPE)).to_numpy()


def compute_where_mask(task: TaskDefinition, string_table: StringTable) -> np.ndarray:
    row_mask = np.ones(len(string_table), dtype=bool)
    for name, values in task.where.items():
        row_mask &= compute_value_mask(string_table, name, values)
    return row_mask


def add_record_column(task: TaskDefinition, string_table: StringTable, split: str) -> StringTable:
    """Add `RECORD_COLUMN`: a hash of the inputs of all examples that share a position in the source.

    It names `split`, because a record that is repeated in another file is a duplicate, not an invalid file.
    """
    _, record_ids = np.unique(string_table.row_numbers, return_inverse=True)
    record_hashes = np.zeros(len(string_table), np.uint64)
    np.add.at(record_hashes, record_ids, compute_example_keys(task, string_table.table))
    cells = [f"{split} {record_hash:x}" for record_hash in record_hashes[record_ids].tolist()]
    return string_table.replace_columns({RECORD_COLUMN: pa.array(cells, STRING_TYPE)})


def join_list_inputs(task: TaskDefinition, string_table: StringTable, context: ReadContext) -> StringTable:
    """Convert each list in an input or in one of several choice columns to text."""
    joined_columns = {}
    for name in task.prompt_columns:
        if name not in context.list_valued_names or name in task.list_columns:
            continue
        texts = []
        for row_index, cell in enumerate(string_table.table[name].to_pylist()):
            elements = parse_list_cell(cell or "")
            text = cell if elements is None else _join_elements(elements, task.separator)
            if elements and text is None:
                raise build_record_list_error(string_table, name, row_index, elements, context)
            texts.append(text or None)
        joined_columns[name] = pa.array(texts, STRING_TYPE)
    return string_table.replace_columns(joined_columns) if joined_columns else string_table


def _join_elements(elements: list[Any], separator: str) -> str | None:
    """Return the text of a list, or None if it holds records that are not the messages of a conversation."""
    if turns := parse_turns(elements):
        return format_transcript(turns)
    texts = format_elements(flatten_elements(elements))
    return None if texts is None else separator.join(filter(None, map(str.strip, texts)))


def build_record_list_error(
    string_table: StringTable, column_name: str, row_index: int, elements: list[Any], context: ReadContext
) -> UserError:
    hint = f"Name one field by its path: {format_names(list_leaf_paths(elements, column_name))}"
    if parse_turns(elements):
        hint += f". To learn the assistant's turns, replace inputs and target by `chat: {column_name}`"
    return UserError(
        f"{context.source_name}, {string_table.format_position(row_index)}: '{column_name}' is a list of "
        f"nested values. {hint}."
    )


def validate_target_outside_inputs(task: TaskDefinition, context: ReadContext) -> None:
    """Raise `UserError` if the target is an element of a list that is an input, as `turns.-1` of `turns`."""
    target_segments = [segment for segment in task.target.split(PATH_SEPARATOR) if not is_index(segment)]
    for name in context.list_valued_names.intersection(task.inputs):
        segments = name.split(PATH_SEPARATOR)
        if target_segments[: len(segments)] == segments:
            raise UserError(
                f"{context.source_name}: the target '{task.target}' is part of the input '{name}', which "
                "leaks the label. Select the inputs by index or, for a conversation, replace inputs and "
                f"target by `chat: {segments[0]}`."
            )
