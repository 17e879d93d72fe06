"""Interpret a target column that holds lists, for the kinds whose target is one value."""

from typing import Any

import pyarrow as pa

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.schema.list_cells import (
    STRING_LIST_TYPE,
    flatten_elements,
    format_elements,
    parse_list_cell,
)
from t2t_mtl.data.schema.task_rows import build_record_list_error
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable
from t2t_mtl.errors import UserError

ANSWER_LIST_COLUMN = "#answers"
"""The generated column of accepted answers, in a split whose target cells are lists."""


def reduce_list_targets(task: TaskDefinition, string_table: StringTable, context: ReadContext) -> StringTable:
    """Replace a list of accepted answers by its first, and keep the list. Refuse other list targets."""
    is_list_valued = task.target in context.list_valued_names
    if is_list_valued:
        _validate_not_tags(task, string_table, context)
    if is_list_valued and not task.has_text_target:
        raise _build_list_target_error(task, string_table, context)

    columns = {}
    if is_list_valued or task.references == task.target:
        answer_lists = [
            list(map(str.strip, texts)) for texts in _read_answer_lists(string_table, task.target, context)
        ]
        columns[task.target] = _select_first_elements(answer_lists)
        if task.references in (None, task.target):
            columns[ANSWER_LIST_COLUMN] = pa.array(answer_lists, STRING_LIST_TYPE)
    for name in (task.span.text, task.span.start) if task.span else ():
        if name in context.list_valued_names and name != task.target:
            columns[name] = _select_first_elements(_read_answer_lists(string_table, name, context))
    return string_table.replace_columns(columns) if columns else string_table


def read_references(task: TaskDefinition, string_table: StringTable, context: ReadContext) -> pa.Array:
    """Return each row's accepted answers in `task.references`. A row that lists none accepts its target."""
    assert task.references is not None
    if task.references == ANSWER_LIST_COLUMN:
        answer_lists = string_table.table[ANSWER_LIST_COLUMN].to_pylist()
    else:
        answer_lists = _read_answer_lists(string_table, task.references, context)
    targets = string_table.table[task.target].to_pylist()
    references = [answers or [target] for answers, target in zip(answer_lists, targets, strict=True)]
    return pa.array(references, STRING_LIST_TYPE)


def _read_answer_lists(string_table: StringTable, column_name: str, context: ReadContext) -> list[list[str]]:
    """Return the non-blank elements of each cell. A cell that holds no list is one element."""
    lists = []
    for row_index, cell in enumerate(string_table.table[column_name].to_pylist()):
        elements = _parse_elements(cell)
        texts = format_elements(flatten_elements(elements))
        if texts is None:
            raise build_record_list_error(string_table, column_name, row_index, elements, context)
        lists.append([text for text in texts if text.strip()])
    return lists


def _parse_elements(cell: str | None) -> list[Any]:
    elements = parse_list_cell(cell or "")
    return [cell] if elements is None else elements


def _select_first_elements(lists: list[list[str]]) -> pa.Array:
    return pa.array([texts[0].strip() if texts else None for texts in lists], STRING_TYPE)


def _validate_not_tags(task: TaskDefinition, string_table: StringTable, context: ReadContext) -> None:
    """Raise `UserError` if the target has one element for each word of the only input."""
    if len(task.inputs) > 1 or task.inputs[0] not in context.list_valued_names or task.references:
        return
    word_counts, tag_counts = (
        [len(_parse_elements(cell)) for cell in string_table.table[name].to_pylist()]
        for name in (task.inputs[0], task.target)
    )
    if word_counts == tag_counts and max(tag_counts, default=0) > 1:
        raise UserError(
            f"{context.source_name}: '{task.target}' has one element for each of '{task.inputs[0]}'. Set "
            f"`kind: tagging` or, if they are accepted answers, `references: {task.target}`."
        )


def _build_list_target_error(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> UserError:
    cells = string_table.table[task.target].to_pylist()
    row_index = next((index for index, cell in enumerate(cells) if (cell or "").startswith("[")), 0)
    position = f", {string_table.format_position(row_index)}" if cells else ""
    return UserError(
        f"{context.source_name}{position}: '{task.target}' contains several values, and the target of a "
        f"{task.kind} task is one. For any number of labels per example, set `kind: multi-label`. For the "
        f"first value, set `target: {task.target}.0`."
    )
