"""Read the targets that are lists of labels: the label sets of a multi-label task, and the tags of words."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.schema.class_labels import encode_class_ids, infer_class_names, normalize_label
from t2t_mtl.data.schema.label_combinations import find_label_combination
from t2t_mtl.data.schema.list_cells import STRING_LIST_TYPE, format_elements, parse_list_cell
from t2t_mtl.data.schema.task_rows import build_record_list_error
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable
from t2t_mtl.data.tables.strings import format_yaml_value, quote_text
from t2t_mtl.errors import UserError

ID_LIST_TYPE = pa.large_list(pa.int64())
_WITHHELD_TAGS_PATTERN = r"""^([\[\]"', ]|-1\b)*$"""
_INDICATOR_VALUES = {"0": False, "false": False, "1": True, "true": True}


def convert_words(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> tuple[dict[str, pa.Array], np.ndarray]:
    """Return the input as lists of words, and the `[row_count]` mask of the rows in which all have text."""
    [name] = task.inputs
    word_lists = _read_lists(string_table, name, None, context)
    valid_mask = np.array([bool(words) and all(words) for words in word_lists], dtype=bool)
    for row_index in np.flatnonzero(~valid_mask).tolist():
        fault = "has an empty word" if word_lists[row_index] else "is empty"
        context.reject_row(string_table.format_position(row_index), f"'{name}' {fault}")
    return {name: pa.array(word_lists, STRING_LIST_TYPE)}, valid_mask


def clear_withheld_tags(
    task: TaskDefinition, string_table: StringTable, _context: ReadContext
) -> StringTable:
    """Empty the target column if it has no tag but -1, as in the test splits of the Hub."""
    cells = string_table.table[task.target]
    if not pc.all(pc.match_substring_regex(cells, _WITHHELD_TAGS_PATTERN)).as_py():
        return string_table
    return string_table.replace_columns({task.target: pa.nulls(len(cells), STRING_TYPE)})


def fill_empty_label_sets(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> StringTable:
    """Make an empty cell the empty set, unless the column is withheld, renamed, or one of `targets`."""
    cells = string_table.table[task.target]
    if cells.null_count == len(cells) or task.target in context.renamed_columns or task.stacked:
        return string_table
    return string_table.replace_columns({task.target: cells.fill_null("[]")})


def infer_tag_keys(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> dict[str, object]:
    if task.label_names:
        return {}
    tag_lists = _read_lists(string_table, task.target, None, context)
    tags = infer_class_names(_explode_rows(string_table, task.target, tag_lists), task.target, context)
    if all(map(str.isdigit, tags)):
        context.notes.append(
            f"the tags in '{task.target}' are numbers, so they mark no entities: name them by id, as in "
            "`labels: [O, B-PER, I-PER]`"
        )
    return {"labels": {"default": tags} | task.labels}


def encode_tags(
    task: TaskDefinition, string_table: StringTable, context: ReadContext, *, has_explicit_labels: bool
) -> tuple[pa.Array, np.ndarray]:
    """Return each row's tag ids, and the mask of the rows that have one tag for each word."""
    word_lists = _read_lists(string_table, task.inputs[0], None, context)
    tag_lists = _read_lists(string_table, task.target, None, context)
    valid_mask = np.ones(len(string_table), dtype=bool)
    for row_index, (words, tags) in enumerate(zip(word_lists, tag_lists, strict=True)):
        tag_count = sum(map(bool, tags))
        if not len(words) == len(tags) == tag_count:
            reason = (
                f"'{task.inputs[0]}' has {len(words):,} words, and '{task.target}' has {tag_count:,} tags"
            )
            context.reject_row(string_table.format_position(row_index), reason)
            valid_mask[row_index] = False
            tags.clear()
    id_lists = _encode_lists(task, string_table, tag_lists, context, has_explicit_labels=has_explicit_labels)
    return id_lists, valid_mask


def infer_label_set_keys(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> dict[str, object]:
    """Return the omitted `labels`, and `answer_format` if the cells are multi-hot vectors."""
    label_lists = _read_label_sets(task, string_table, context)
    if task.answer_format == "multi-hot" or _is_multi_hot(label_lists):
        label_numbers = [str(label_id) for label_id in range(max(map(len, label_lists)))]
        return {"answer_format": "multi-hot", "labels": {"default": label_numbers} | task.labels}
    if task.label_names:
        return {}
    labels = infer_class_names(_explode_rows(string_table, task.target, label_lists), task.target, context)
    if len(labels) < 2:
        raise UserError(
            f"{context.source_name}: '{task.target}' has {len(labels)} distinct label(s), and a multi-label "
            "task needs two. Check the target, or list them under `labels`."
        )
    combination = find_label_combination(labels, separators=";|")
    if combination and not task.find_non_default_fields("separator"):
        key = format_yaml_value(combination.separator)
        raise UserError(
            f"{context.source_name}: {quote_text(combination.cell)} in '{task.target}' looks like several "
            f"labels. Add `separator: {key}` or, if it is one label, `separator: ','`."
        )
    return {"labels": {"default": labels} | task.labels}


def encode_label_sets(
    task: TaskDefinition, string_table: StringTable, context: ReadContext, *, has_explicit_labels: bool
) -> tuple[pa.Array, np.ndarray]:
    """Return each row's sorted label ids, and the mask of the valid rows."""
    label_lists = _read_label_sets(task, string_table, context)
    if task.answer_format == "multi-hot":
        return _encode_multi_hot(task, string_table, label_lists, context)
    if _is_multi_hot(label_lists) and len(label_lists[0]) == len(task.label_names) > 2:
        raise UserError(
            f"{context.source_name}: '{task.target}' holds multi-hot vectors, and the training data lists "
            "labels. Write all splits in one form."
        )
    id_lists = _encode_lists(
        task, string_table, label_lists, context, has_explicit_labels=has_explicit_labels
    )
    id_sets = [sorted(set(label_ids)) for label_ids in id_lists.to_pylist()]
    return pa.array(id_sets, ID_LIST_TYPE), np.ones(len(string_table), dtype=bool)


def _is_multi_hot(label_lists: list[list[str]]) -> bool:
    """Return whether all rows have equally many zeros and ones. As ids, they would be nearly the same set."""
    lengths = set(map(len, label_lists))
    values = set(map(normalize_label, set(chain.from_iterable(label_lists))))
    return len(lengths) == 1 and min(lengths) > 1 and values <= _INDICATOR_VALUES.keys()


def _encode_multi_hot(
    task: TaskDefinition, string_table: StringTable, vectors: list[list[str]], context: ReadContext
) -> tuple[pa.Array, np.ndarray]:
    label_count = len(task.label_names)
    indicators = {
        value: _INDICATOR_VALUES.get(normalize_label(value)) for value in set(chain.from_iterable(vectors))
    }
    id_sets = []
    valid_mask = np.ones(len(string_table), dtype=bool)
    for row_index, vector in enumerate(vectors):
        flags = [indicators[value] for value in vector]
        if len(flags) != label_count or None in flags:
            cell = string_table.quote_cell(task.target, row_index)
            reason = f"'{task.target}' is {cell}, which is not a 0 or 1 for each of the {label_count} labels"
            context.reject_row(string_table.format_position(row_index), reason)
            valid_mask[row_index] = False
        id_sets.append([label_id for label_id, flag in enumerate(flags) if flag])
    return pa.array(id_sets, ID_LIST_TYPE), valid_mask


def _read_label_sets(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> list[list[str]]:
    label_lists = _read_lists(string_table, task.target, task.separator.strip() or None, context)
    return [list(filter(None, labels)) for labels in label_lists]


def _read_lists(
    string_table: StringTable, column_name: str, separator: str | None, context: ReadContext
) -> list[list[str]]:
    """Return the trimmed elements of each cell. Text is split at `separator`, which None makes whitespace."""
    lists = []
    for row_index, cell in enumerate(string_table.table[column_name].fill_null("").to_pylist()):
        elements = parse_list_cell(cell)
        if elements is None:
            is_bracketed = separator is not None and cell.startswith("[") and cell.endswith("]")
            elements = (cell[1:-1] if is_bracketed else cell).split(separator)
        texts = format_elements(elements)
        if texts is None:
            raise build_record_list_error(string_table, column_name, row_index, elements, context)
        lists.append([text.strip() for text in texts])
    return lists


def _explode_rows(string_table: StringTable, column_name: str, lists: list[list[str]]) -> StringTable:
    """Return a table with one row for each non-empty element of `lists`, at the position of its list."""
    elements = pa.array(list(chain.from_iterable(lists)), STRING_TYPE)
    row_numbers = np.repeat(string_table.row_numbers, list(map(len, lists)))
    exploded_table = replace(string_table, table=pa.table({column_name: elements}), row_numbers=row_numbers)
    return exploded_table.filter_rows(pc.not_equal(elements, "").to_numpy(zero_copy_only=False))


def _encode_lists(
    task: TaskDefinition,
    string_table: StringTable,
    lists: list[list[str]],
    context: ReadContext,
    *,
    has_explicit_labels: bool,
) -> pa.Array:
    exploded_table = _explode_rows(string_table, task.target, lists)
    label_ids = encode_class_ids(exploded_table, task, context, has_explicit_labels=has_explicit_labels)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, lists)]), label_ids)
