"""How each kind of task converts its target column, and which keys it infers from that column."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.config.task_kinds import TargetType
from t2t_mtl.data.schema.choices import convert_choices, encode_choice_targets, infer_answer_format
from t2t_mtl.data.schema.class_labels import encode_class_ids, infer_class_names
from t2t_mtl.data.schema.label_combinations import could_be_decimals, find_label_combination
from t2t_mtl.data.schema.label_lists import (
    ID_LIST_TYPE,
    clear_withheld_tags,
    convert_words,
    encode_label_sets,
    encode_tags,
    fill_empty_label_sets,
    infer_label_set_keys,
    infer_tag_keys,
)
from t2t_mtl.data.schema.list_targets import reduce_list_targets
from t2t_mtl.data.split_table import HIDDEN_LABEL
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable
from t2t_mtl.data.tables.strings import format_yaml_value, quote_text
from t2t_mtl.errors import UserError

# Bounds the work on a column that is not categorical.
_MAX_SCANNED_CELL_COUNT = 10_000

type _RowFunction[Result] = Callable[[TaskDefinition, StringTable, ReadContext], Result]


class _TargetEncoder(Protocol):
    def __call__(
        self,
        task: TaskDefinition,
        string_table: StringTable,
        context: ReadContext,
        /,
        *,
        has_explicit_labels: bool,
    ) -> tuple[pa.Array, np.ndarray]: ...


@dataclass(frozen=True)
class TargetReader:
    """The functions of one target type. A mask is `[row_count]`, and false for the rejected rows."""

    withheld_target: pa.Scalar
    """The target of every row of an unlabeled split."""
    infer_keys: _RowFunction[dict[str, object]] | None = None
    """Returns the omitted keys that the labeled rows of the first split determine."""
    encode_targets: _TargetEncoder | None = None
    """Returns the resolved target column and a mask. Text and numbers need no encoding."""
    convert_inputs: _RowFunction[tuple[dict[str, pa.Array], np.ndarray]] | None = None
    """Returns the columns of words or options as lists, and a mask."""
    prepare_targets: _RowFunction[StringTable] = reduce_list_targets
    """Rewrites the target cells so that exactly the rows without a label are null."""


def _infer_class_keys(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> dict[str, object]:
    if task.classes:
        return {}
    _validate_single_labels(task, string_table, context)
    return {"labels": {"default": infer_class_names(string_table, task.target, context)} | task.labels}


def _validate_single_labels(task: TaskDefinition, string_table: StringTable, context: ReadContext) -> None:
    cells = pc.unique(string_table.table[task.target])[:_MAX_SCANNED_CELL_COUNT].to_pylist()
    is_numeric = could_be_decimals(cells)
    # A spreadsheet separates its cells by semicolons where the comma is the decimal separator.
    if is_numeric and (string_table.delimiter == ";" or context.decimal == ","):
        return
    combination = find_label_combination(cells, separators=",;|")
    if combination is None or combination.cell in (*task.label_names, *task.label_map):
        return
    keys = "`kind: multi-label`"
    if combination.separator != ",":
        keys += f" and `separator: {format_yaml_value(combination.separator)}`"
    decimal_hint = (
        f" If they are decimals, {context.format_option_hint('decimal', ',')}." if is_numeric else ""
    )
    row_index = pc.index(string_table.table[task.target], combination.cell).as_py()
    raise UserError(
        f"{context.source_name}, {string_table.format_position(row_index)}: {quote_text(combination.cell)} "
        f"in '{task.target}' holds several labels, and classification has one per example. Set {keys}. If "
        f"each combination is a class, list them all under `labels`.{decimal_hint}"
    )


def _encode_classes(
    task: TaskDefinition, string_table: StringTable, context: ReadContext, *, has_explicit_labels: bool
) -> tuple[pa.Array, np.ndarray]:
    try:
        class_ids = encode_class_ids(string_table, task, context, has_explicit_labels=has_explicit_labels)
    except UserError:
        # An unknown label that combines known ones has the more specific error.
        _validate_single_labels(task, string_table, context)
        raise
    return pa.array(class_ids), np.ones(len(string_table), dtype=bool)


def _infer_choice_keys(
    task: TaskDefinition, string_table: StringTable, context: ReadContext
) -> dict[str, object]:
    if task.answer_format or task.choice_keys:
        return {}
    return {"answer_format": infer_answer_format(task, string_table, context)}


_WITHHELD_NUMBER = pa.scalar(HIDDEN_LABEL, pa.float64())
_WITHHELD_LIST = pa.scalar(None, ID_LIST_TYPE)
TARGET_READERS: Mapping[TargetType, TargetReader] = {
    "text": TargetReader(pa.scalar(None, STRING_TYPE)),
    "number": TargetReader(_WITHHELD_NUMBER),
    "class": TargetReader(_WITHHELD_NUMBER, _infer_class_keys, _encode_classes),
    "choice": TargetReader(
        pa.scalar(HIDDEN_LABEL, pa.int64()), _infer_choice_keys, encode_choice_targets, convert_choices
    ),
    "label_set": TargetReader(
        _WITHHELD_LIST, infer_label_set_keys, encode_label_sets, prepare_targets=fill_empty_label_sets
    ),
    "tags": TargetReader(_WITHHELD_LIST, infer_tag_keys, encode_tags, convert_words, clear_withheld_tags),
}


def get_target_reader(task: TaskDefinition) -> TargetReader:
    return TARGET_READERS[task.kind_spec.target_type]
