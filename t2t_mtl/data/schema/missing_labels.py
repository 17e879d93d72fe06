"""Decide which rows of a split have a label, and reject or skip the others."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import TaskDefinition, TaskKind
from t2t_mtl.config.task_kinds import KIND_SPECS
from t2t_mtl.data.schema.class_labels import normalize_label
from t2t_mtl.data.schema.column_types import reject_rows
from t2t_mtl.data.split_table import HIDDEN_LABEL
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable
from t2t_mtl.data.tables.number_parsing import MISSING_VALUE_MARKERS, compute_number_mask
from t2t_mtl.data.tables.strings import format_yaml_value
from t2t_mtl.errors import UserError

_HIDDEN_LABEL_MARKER = str(HIDDEN_LABEL)
_SPREADSHEET_ERRORS = ("#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!")
_FLOAT_INTEGER_PATTERN = r"^(-?\d+)[.,]00?$"


def compute_target_masks(
    task: TaskDefinition,
    split: Split,
    string_table: StringTable,
    context: ReadContext,
    *,
    is_first_split: bool,
) -> dict[str, np.ndarray]:
    """Return, for each target column, the `[row_count]` mask of the rows that have a label.

    A row without any is a bad row, unless `no_label` lists its cell. If no row has one, all masks are false,
    which only a test split may be. `is_first_split` is true for the split that defines the classes.
    """
    target_masks = {}
    for name, kind in (task.stacked or {task.target: task.kind}).items():
        # The tasks of a multi-target table must agree on every mask, and each knows only its own classes.
        has_known_classes = not task.stacked or (name == task.target and not is_first_split)
        listed_labels = [*task.label_map, *(task.label_names if has_known_classes else [])]
        cells = _normalize_cells(string_table.table[name])
        markers = task.no_label
        if markers is None:
            markers = _get_default_markers(
                kind, cells, listed_labels, holds_class_ids=name in string_table.class_names
            )
            if (
                is_first_split
                and name not in string_table.class_names
                and _has_one_number_per_class(cells, task)
            ):
                markers = [marker for marker in markers if marker != _HIDDEN_LABEL_MARKER]
        marker_mask = pc.is_in(cells, _normalize_cells(pa.chunked_array([markers], STRING_TYPE))).to_numpy()
        target_masks[name] = string_table.get_valid_mask(name) & ~marker_mask

    any_target_mask = np.logical_or.reduce(list(target_masks.values()))
    if any_target_mask.any():
        _reject_unlabeled_rows(task, string_table, ~any_target_mask, context)
        _report_marker_rows(task, string_table, any_target_mask & ~target_masks[task.target], context)
    elif split in ("train", "dev"):
        raise build_no_labels_error(task, split, context)
    return target_masks


def build_no_labels_error(task: TaskDefinition, split: Split, context: ReadContext) -> UserError:
    return UserError(
        f"{context.source_name} has no row with a value in '{task.target}', so it cannot be the {split} "
        "split. Check the target, and that formulas have stored values. Only a test split may be unlabeled."
    )


def _normalize_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(pc.utf8_lower(column), _FLOAT_INTEGER_PATTERN, r"\1")


def _get_default_markers(
    kind: TaskKind, cells: pa.ChunkedArray, listed_labels: Collection[str], *, holds_class_ids: bool
) -> list[str]:
    """Return the cells that mean "no label" in a target column. A label of the task is never among them."""
    if kind == "regression":
        return MISSING_VALUE_MARKERS
    if KIND_SPECS[kind].has_choices:
        # In only some rows, -1 may be the text of an option.
        is_withheld = pc.all(pc.equal(cells, _HIDDEN_LABEL_MARKER)).as_py()
        return [_HIDDEN_LABEL_MARKER] if is_withheld else []
    if KIND_SPECS[kind].target_type == "label_set":
        return sorted(
            {*MISSING_VALUE_MARKERS, *_SPREADSHEET_ERRORS} - {"none", *map(normalize_label, listed_labels)}
        )
    if kind != "classification":
        return []
    markers = {*MISSING_VALUE_MARKERS, *_SPREADSHEET_ERRORS}
    values = pa.chunked_array([cells.drop_null().unique()])
    labels = values.filter(pc.invert(pc.is_in(values, pa.array(markers, STRING_TYPE))))
    is_numeric = compute_number_mask(labels).all()
    if listed_labels or holds_class_ids or not is_numeric:
        markers.add(_HIDDEN_LABEL_MARKER)
    # Unlike the other markers, these are ordinary class names: beside words, and beside a plus sign.
    if not is_numeric:
        markers.discard("none")
    if pc.any(pc.equal(labels, "+")).as_py():
        markers.discard("-")
    return sorted(markers - set(map(normalize_label, listed_labels)))


def _has_one_number_per_class(cells: pa.ChunkedArray, task: TaskDefinition) -> bool:
    """Return whether the column has as many distinct numbers as `labels` has classes, as in -1, 0 and 1.

    Reading -1 as no label would then shift the other cells to the wrong classes.
    """
    if task.kind != "classification" or task.label_map or task.stacked:
        return False
    values = pa.chunked_array([cells.drop_null().unique()])
    return 1 < compute_number_mask(values).sum() == len(task.classes)


def _reject_unlabeled_rows(
    task: TaskDefinition, string_table: StringTable, row_mask: np.ndarray, context: ReadContext
) -> None:
    marker_mask = row_mask & string_table.get_valid_mask(task.target)
    suffix = ", and no other target has a value" if task.stacked else ""
    reject_rows(
        string_table, row_mask & ~marker_mask, task.target, context, suffix + _format_no_answer_hint(task)
    )
    if task.no_label is None:
        hint = " (if it is a class, add `no_label: []`)" if task.kind_spec.has_label_names else ""
        reject_rows(string_table, marker_mask, task.target, context, f", which means no label{hint}{suffix}")
    elif marker_row_count := int(marker_mask.sum()):
        context.skipped_row_count += marker_row_count
        context.notes.append(f"{marker_row_count:,} row(s) of {context.source_name} match no_label")


def _format_no_answer_hint(task: TaskDefinition) -> str:
    if task.kind != "span" or (task.span and task.span.no_answer is not None):
        return ""
    span_keys = task.span.model_dump(exclude_defaults=True) if task.span else {"context": "COLUMN"}
    return f" (if that means no answer, set `span: {format_yaml_value(span_keys | {'no_answer': ''})}`)"


def _report_marker_rows(
    task: TaskDefinition, string_table: StringTable, row_mask: np.ndarray, context: ReadContext
) -> None:
    """Add a note if a marker, which could be a class, is why rows belong only to a table's other tasks."""
    marker_indices = np.flatnonzero(row_mask & string_table.get_valid_mask(task.target)).tolist()
    if marker_indices and task.kind == "classification" and task.no_label is None:
        context.notes.append(
            f"{string_table.quote_cell(task.target, marker_indices[0])} in '{task.target}' means no label, "
            f"in {len(marker_indices):,} row(s) of {context.source_name}; if it is a class, add "
            "`no_label: []`"
        )
