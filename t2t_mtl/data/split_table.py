"""`SplitTable`, the validated Arrow table of one split of a task."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.example_keys import compute_example_keys, read_choices
from t2t_mtl.data.tables.base import STRING_TYPE, find_first_true
from t2t_mtl.errors import UserError
from t2t_mtl.ragged import RaggedArray

HIDDEN_LABEL = -1
"""The target of a row whose label is withheld."""

# Independent of the run's seed, so that every run samples the same rows.
_SAMPLE_SEED = (0, 1)
_EVALUATION_SAMPLE_SEED = (0, 2)
_FINGERPRINT_LENGTH = 16
_FINGERPRINT_BATCH_SIZE = 4096
_STRING_LIST_TYPE = pa.large_list(STRING_TYPE)
_CONTENT_DESCRIPTIONS = {_STRING_LIST_TYPE: "lists of text", pa.large_list(pa.int64()): "lists of label ids"}


@dataclass(frozen=True)
class SplitTable:
    """The columns that `task` uses, for one split."""

    table: pa.Table
    task: TaskDefinition
    row_numbers: np.ndarray | None = field(default=None, compare=False)
    """The 1-based position of each row in the file or Hub split that it was read from, if it is known."""
    selected_indices: np.ndarray | None = field(default=None, compare=False)
    """Set if the rows are a selection from a split. Read `row_indices`."""

    def __len__(self) -> int:
        return len(self.table)

    @property
    def row_indices(self) -> np.ndarray:
        """The index of each row in its split."""
        return np.arange(len(self)) if self.selected_indices is None else self.selected_indices

    @cached_property
    def input_keys(self) -> np.ndarray:
        """`[row_count]` hashes that are equal for equal inputs."""
        return compute_example_keys(self.task, self.table)

    @property
    def cluster_column(self) -> str | None:
        """The column whose equal values mark examples that are not independent, if the task has one."""
        return self.task.disjoint or self.task.group or (self.task.span.context if self.task.span else None)

    @property
    def cluster_ids(self) -> np.ndarray | None:
        """The `[row_count]` ids of the values of `cluster_column`."""
        return encode_categories(self.table[self.cluster_column]) if self.cluster_column else None

    @cached_property
    def targets(self) -> np.ndarray:
        return self.table[self.task.target].to_numpy()

    @cached_property
    def target_ids(self) -> RaggedArray:
        """The label ids of each row of a multi-label or tagging task. A withheld target is empty."""
        column = self.table[self.task.target]
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        return RaggedArray(pc.list_flatten(column).to_numpy().astype(np.int64), lengths.astype(np.int64))

    @cached_property
    def choices(self) -> list[list[str]]:
        """The options of each row of a multiple-choice task."""
        return read_choices(self.table, self.task.choices)

    @cached_property
    def words(self) -> list[list[str]]:
        """The words of each row of a tagging task."""
        return self.table[self.task.inputs[0]].to_pylist()

    @property
    def references(self) -> list[list[str]]:
        """The accepted answers of each row, for a task with a text target."""
        if self.task.references:
            return self.table[self.task.references].to_pylist()
        return [[target] for target in self.targets.tolist()]

    @cached_property
    def is_labeled(self) -> bool:
        """False if the labels are withheld, as in GLUE's official test sets."""
        if _is_withheld_as_null(self.task):
            return self.table[self.task.target].null_count < len(self)
        return bool((self.targets != HIDDEN_LABEL).any())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the column names and values, independent of file format, chunking and library versions.

        Runs store it, and compare it before they resume.
        """
        digest = hashlib.sha256(repr(self.table.column_names).encode())
        for column in self.table.columns:
            if column.type == STRING_TYPE:
                # The lengths encode the cell boundaries and the nulls.
                digest.update(pc.binary_length(column).fill_null(-1).to_numpy().tobytes())
                strings = pa.table({"text": column.drop_null()})
                for batch in strings.to_batches(_FINGERPRINT_BATCH_SIZE):
                    digest.update("".join(batch["text"].to_pylist()).encode())
            elif pa.types.is_nested(column.type):
                digest.update(json.dumps(column.to_pylist()).encode())
            else:
                digest.update(column.to_numpy().tobytes())
        return digest.hexdigest()[:_FINGERPRINT_LENGTH]

    def select_rows(self, row_indices: np.ndarray) -> Self:
        selection = replace(
            self,
            table=self.table.take(row_indices),
            row_numbers=None if self.row_numbers is None else self.row_numbers[row_indices],
            selected_indices=self.row_indices[row_indices],
        )
        if "input_keys" in vars(self):
            vars(selection)["input_keys"] = self.input_keys[row_indices]
        return selection

    def select_split(self, row_indices: np.ndarray) -> Self:
        """Return the rows at `row_indices` as a split of their own, which is indexed from 0."""
        selection = self.select_rows(row_indices)
        # `replace` would discard the cached keys.
        vars(selection)["selected_indices"] = None
        return selection

    def select_first_rows(self, row_count: int | None) -> Self:
        """Return the first `row_count` rows (all if None), extended to the end of the last row's `group`."""
        if row_count is None or row_count >= len(self):
            return self
        if self.task.group:
            groups = self.table[self.task.group]
            while row_count < len(self) and groups[row_count] == groups[row_count - 1]:
                row_count += 1
        return self.select_rows(np.arange(row_count))

    def sample_for_evaluation(self, row_count: int | None, *, is_legacy_run: bool = False) -> Self:
        """Return the rows that `--eval-limit` scores: a sample of `row_count`, or all rows if it is None.

        The sample is the same in every run, is a subset of every larger sample, and keeps the rows' order.
        It consists of whole groups, so it may exceed `row_count`. A legacy run scores the first rows.
        """
        if is_legacy_run or row_count is None or row_count >= len(self):
            return self.select_first_rows(row_count)
        group = self.task.group
        group_ids = encode_categories(self.table[group]) if group else np.arange(len(self))
        group_sizes = np.bincount(group_ids)
        permutation = np.random.default_rng(_EVALUATION_SAMPLE_SEED).permutation(len(group_sizes))
        group_count = np.searchsorted(group_sizes[permutation].cumsum(), row_count) + 1
        return self.select_rows(np.flatnonzero(np.isin(group_ids, permutation[:group_count])))

    def sample_rows(self, max_row_count: int | None) -> Self:
        """Return a sample of at most `max_row_count` rows (all if None), in their original order.

        The sample is the same in every run, and is a subset of every larger sample.
        """
        if max_row_count is None or max_row_count >= len(self):
            return self
        permutation = np.random.default_rng(_SAMPLE_SEED).permutation(len(self))
        return self.select_rows(np.sort(permutation[:max_row_count]))


def _is_withheld_as_null(task: TaskDefinition) -> bool:
    return task.has_text_target or task.kind_spec.has_list_target


def encode_categories(column: pa.ChunkedArray) -> np.ndarray:
    """Return each cell's index among the distinct values of `column`, in order of first occurrence."""
    return pc.index_in(column, pc.unique(column)).to_numpy()


def build_split_table(
    task: TaskDefinition,
    split: Split,
    table: pa.Table,
    source_name: str,
    row_numbers: np.ndarray | None = None,
) -> SplitTable:
    """Select, cast and validate the columns of `table` that `task` uses.

    `row_numbers` are the rows' positions in the source. By default they are consecutive from 1.

    Raise `UserError`, with a message that begins with `source_name`, for a missing column or an invalid cell.
    """
    if not len(table):
        raise UserError(f"{source_name} has no rows.")
    validate_required_columns(table, task.columns, source_name)
    columns = {name: _convert_column(task, table, name, source_name) for name in task.columns}
    split_table = SplitTable(pa.table(columns), task)
    _validate_targets(split_table, split, source_name)
    if task.classes or task.choices:
        columns[task.target] = split_table.targets.astype(np.int64)
    if row_numbers is None:
        row_numbers = np.arange(1, len(table) + 1)
    return SplitTable(pa.table(columns), task, row_numbers)


def validate_required_columns(table: pa.Table, column_names: list[str], source_name: str) -> None:
    available_names = set(table.column_names)
    for name in column_names:
        if name not in available_names:
            raise UserError(f"{source_name} has no column '{name}'. Its columns are {table.column_names}.")


def _convert_column(task: TaskDefinition, table: pa.Table, name: str, source_name: str) -> pa.ChunkedArray:
    column = table[name]
    is_withheld = _is_withheld_as_null(task) and table[task.target].null_count == len(table)
    if name == task.target and task.kind_spec.has_list_target:
        arrow_type = pa.large_list(pa.int64())
        return _cast_column(column, arrow_type, name, source_name, allows_null=is_withheld)
    if name in task.list_columns or (name in task.inputs and pa.types.is_nested(column.type)):
        allows_null = is_withheld and name == task.references
        return _cast_column(column, _STRING_LIST_TYPE, name, source_name, allows_null=allows_null)
    if name in task.choices:
        return _cast_column(column, STRING_TYPE, name, source_name, allows_null=True)
    if name in task.types or (is_withheld and name == task.target):
        # The table readers have already validated this column, and it may have missing values.
        return column
    return _cast_column(column, _select_arrow_type(column.type), name, source_name, allows_null=False)


def _cast_column(
    column: pa.ChunkedArray, arrow_type: pa.DataType, column_name: str, source_name: str, *, allows_null: bool
) -> pa.ChunkedArray:
    """Cast `column` to `arrow_type`. An empty list of strings and a non-finite number count as null."""
    try:
        column = column.cast(arrow_type)
    except pa.ArrowException as error:
        expected_content = _CONTENT_DESCRIPTIONS.get(arrow_type, "text or numbers")
        raise UserError(
            f"{source_name}: '{column_name}' has the type {column.type}, but must contain {expected_content}."
        ) from error

    if allows_null:
        return column
    if arrow_type == _STRING_LIST_TYPE:
        valid_mask = pc.greater(pc.list_value_length(column), 0)
    elif pa.types.is_floating(arrow_type):
        valid_mask = pc.is_finite(column)
    else:
        valid_mask = column.is_valid()
    row_index = find_first_true(pc.invert(valid_mask.fill_null(fill_value=False)))
    if row_index is not None:
        raise UserError(
            f"{source_name}, row {row_index + 1}: '{column_name}' has no value. Fill it in or remove the row."
        )
    return column


def _select_arrow_type(source_type: pa.DataType) -> pa.DataType:
    if pa.types.is_integer(source_type):
        return pa.int64()
    if pa.types.is_floating(source_type):
        return pa.float64()
    return STRING_TYPE


def _validate_targets(split_table: SplitTable, split: Split, source_name: str) -> None:
    task = split_table.task
    column = split_table.table[task.target]
    if (column.type == STRING_TYPE) != task.has_text_target:
        expected_content = "text" if task.has_text_target else "numbers"
        raise UserError(f"{source_name} must contain {expected_content} in '{task.target}'.")
    if not split_table.is_labeled and split in ("train", "dev"):
        marker = "empty" if _is_withheld_as_null(task) else HIDDEN_LABEL
        raise UserError(f"{source_name} has no labels (all are {marker}), so it cannot be the {split} split.")

    allows_empty_target = task.span is not None and task.span.no_answer == ""
    if task.has_text_target and not allows_empty_target:
        row_index = find_first_true(pc.equal(pc.utf8_trim_whitespace(column), ""))
        if row_index is not None:
            raise UserError(
                f"{source_name}, row {row_index + 1}: '{task.target}' is empty. Fill it in or remove the row."
            )
    elif split_table.is_labeled and (task.label_names or task.choices):
        _validate_target_ids(split_table, source_name)


def _validate_target_ids(split_table: SplitTable, source_name: str) -> None:
    """Raise `UserError` for a target that is neither a label id nor an option index of its row."""
    task = split_table.task
    if task.kind_spec.has_list_target:
        target_ids = split_table.target_ids
    else:
        target_ids = RaggedArray.from_single_values(split_table.targets)
    id_counts = np.full(len(target_ids.values), len(task.label_names))
    if task.choices:
        id_counts = np.fromiter(map(len, split_table.choices), np.int64)
    values = target_ids.values
    index = find_first_true(pa.array((values < 0) | (values >= id_counts) | (values % 1 != 0)))
    if index is not None:
        row_number = np.searchsorted(target_ids.starts, index, side="right")
        noun = "option indices" if task.choices else "class ids"
        raise UserError(
            f"{source_name}, row {row_number}: '{task.target}' is {values[index]:g}, but the {noun} range "
            f"from 0 to {id_counts[index] - 1}."
        )
    if task.kind_spec.has_word_input:
        word_counts = pc.list_value_length(split_table.table[task.inputs[0]]).to_numpy()
        index = find_first_true(pa.array(word_counts != target_ids.lengths))
        if index is not None:
            raise UserError(
                f"{source_name}, row {index + 1}: '{task.target}' has {target_ids.lengths[index]} tags for "
                f"{word_counts[index]} words. Give each word one tag."
            )
