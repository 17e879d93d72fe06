"""Read the options of a multiple-choice task, and find the one that each target cell names."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.config.task_kinds import AnswerFormat
from t2t_mtl.data.schema.class_labels import normalize_label
from t2t_mtl.data.schema.list_cells import STRING_LIST_TYPE, format_elements, parse_list_cell
from t2t_mtl.data.schema.task_rows import build_record_list_error
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.errors import UserError

MAX_CHOICE_COUNT = 1000
_NO_MATCH = -1
_INTEGER_PATTERN = re.compile(r"[0-9]{1,9}")
_LETTER_PATTERN = re.compile(r"\(?(?P<letter>[a-z])[.)]?")


def _match_index(cell: str, _options: list[str]) -> int:
    key = normalize_label(cell)
    return int(key) if _INTEGER_PATTERN.fullmatch(key) else _NO_MATCH


def _match_one_based_index(cell: str, options: list[str]) -> int:
    return _match_index(cell, options) - 1


def _match_letter(cell: str, _options: list[str]) -> int:
    match = _LETTER_PATTERN.fullmatch(normalize_label(cell))
    return ord(match["letter"]) - ord("a") if match else _NO_MATCH


def _match_text(cell: str, options: list[str]) -> int:
    """Prefer an exact match, because options may differ only in letter case."""
    for convert_text in (str.strip, normalize_label):
        texts = list(map(convert_text, options))
        if convert_text(cell) in texts:
            return texts.index(convert_text(cell))
    return _NO_MATCH


_MATCHERS: Mapping[AnswerFormat, Callable[[str, list[str]], int]] = {
    "index": _match_index,
    "one-based": _match_one_based_index,
    "letter": _match_letter,
    "text": _match_text,
}
_DESCRIPTIONS: Mapping[AnswerFormat, str] = {
    "index": "index from 0",
    "one-based": "number from 1",
    "letter": "letter",
    "text": "text",
}


def convert_choices(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> tuple[dict[str, pa.Array], np.ndarray]:
    """Return the choice column if it holds lists, and the mask of the rows with valid options."""
    option_lists = _read_options(string_table, task.choices, context)
    valid_mask = np.ones(len(string_table), dtype=bool)
    for row_index, options in enumerate(option_lists):
        if fault := _describe_fault(options, task.choices):
            context.reject_row(string_table.format_position(row_index), fault)
            valid_mask[row_index] = False
    if len(task.choices) > 1:
        return {}, valid_mask
    return {task.choices[0]: pa.array(option_lists, STRING_LIST_TYPE)}, valid_mask


def infer_answer_format(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> AnswerFormat:
    """Return the format in which most targets name an option. Raise `UserError` if it is ambiguous."""
    if task.target in string_table.class_names:
        return "index"
    option_lists = _read_options(string_table, task.choices, context)
    cells = string_table.table[task.target].to_pylist()
    indices = {name: _match_cells(name, cells, option_lists) for name in _MATCHERS}
    match_counts = {name: int((indices[name] != _NO_MATCH).sum()) for name in _MATCHERS}
    best_count = max(match_counts.values())
    candidates = [name for name in _MATCHERS if match_counts[name] == best_count]
    is_unanimous = all(np.array_equal(indices[name], indices[candidates[0]]) for name in candidates)
    if best_count and is_unanimous and candidates != ["one-based"]:
        return next(name for name in candidates if name != "one-based")

    subject = f"{context.source_name}: '{task.target}', such as {string_table.quote_cell(task.target, 0)},"
    if not best_count:
        raise UserError(
            f"{subject} is no option's index, letter or text. Check `target` and `choices`, or set "
            "`choice_keys` to a column that lists each option's name."
        )
    readings = " or ".join(_DESCRIPTIONS[name] for name in candidates)
    keys = " or ".join(f"`answer_format: {name}`" for name in candidates)
    raise UserError(f"{subject} may be the option's {readings}. State it with {keys}.")


def encode_choice_targets(
    task: TaskDefinition, string_table: StringTable, context: ReadContext, **_: object
) -> tuple[pa.Array, np.ndarray]:
    """Return the index of each row's correct option, and the mask of the rows whose target names one."""
    cells = string_table.table[task.target].to_pylist()
    option_lists = _read_options(string_table, task.choices, context)
    if task.choice_keys:
        key_lists = _read_options(string_table, [task.choice_keys], context)
        aligned_keys = [
            keys if len(keys) == len(options) else []
            for keys, options in zip(key_lists, option_lists, strict=True)
        ]
        indices = _match_cells("text", cells, aligned_keys)
        expectation = f"is not in '{task.choice_keys}', or that does not list one name for each option"
    else:
        answer_format = task.answer_format or infer_answer_format(task, string_table, context)
        indices = _match_cells(answer_format, cells, option_lists)
        expectation = (
            f"is not the {_DESCRIPTIONS[answer_format]} of one of its options (`answer_format` or "
            "`choice_keys` sets how the target names an option)"
        )
    valid_mask = indices != _NO_MATCH
    for row_index in np.flatnonzero(~valid_mask).tolist():
        cell = string_table.quote_cell(task.target, row_index)
        context.reject_row(
            string_table.format_position(row_index), f"'{task.target}' is {cell}, which {expectation}"
        )
    if valid_mask.sum() > 1 and not np.ptp(indices[valid_mask]):
        context.notes.append(
            f"the correct option has the same index in every row of {context.source_name}, so a model that "
            "sees the options' order needs no input: shuffle them"
        )
    return pa.array(indices), valid_mask


def _match_cells(answer_format: AnswerFormat, cells: list[str], option_lists: list[list[str]]) -> np.ndarray:
    """Return the `[row_count]` index of the option that each cell names, or `_NO_MATCH`."""
    match_cell = _MATCHERS[answer_format]
    indices = np.array(list(map(match_cell, cells, option_lists)), np.int64)
    option_counts = np.array(list(map(len, option_lists)), np.int64)
    return np.where((indices >= 0) & (indices < option_counts), indices, _NO_MATCH)


def _read_options(
    string_table: StringTable, column_names: list[str], context: ReadContext
) -> list[list[str]]:
    """Return each row's options, without the blank ones at the end. One column must hold lists."""
    columns = [string_table.table[name].to_pylist() for name in column_names]
    option_lists = []
    for row_index, cells in enumerate(zip(*columns, strict=True)):
        elements = list(cells) if len(cells) > 1 else parse_list_cell(cells[0] or "") or []
        options = format_elements(elements)
        if options is None:
            raise build_record_list_error(string_table, column_names[0], row_index, elements, context)
        while options and not options[-1].strip():
            options.pop()
        option_lists.append(options)
    return option_lists


def _describe_fault(options: list[str], column_names: list[str]) -> str | None:
    if len(options) < 2 and len(column_names) == 1:
        return f"""'{column_names[0]}' is not a list of two or more options, such as ["red", "green"]"""
    if len(options) < 2:
        return "it has fewer than two options"
    if len(options) > MAX_CHOICE_COUNT:
        return f"it has more than the limit of {MAX_CHOICE_COUNT:,} options"
    if not all(map(str.strip, options)):
        return "an option is empty, and a later one is not"
    return None
