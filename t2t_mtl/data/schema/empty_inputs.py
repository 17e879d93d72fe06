"""Detect an input column whose values were lost, which a model would otherwise read as missing values."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.schema.string_split import ConvertedSplit
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.strings import format_yaml_value, quote_text
from t2t_mtl.errors import UserError

# An input may be empty in all rows if its missing rate in training makes that at least this probable.
_MIN_ALL_EMPTY_PROBABILITY = 0.001
# An input that is missing more often than this may be missing in blocks, as in a sorted table.
_MAX_REQUIRED_INPUT_MISSING_RATE = 0.01
MAX_EMPTY_RUN_LENGTH = 100


def compute_missing_rates(split_table: SplitTable) -> dict[str, float]:
    """Return the fraction of null cells of each input that has any."""
    null_counts = {name: split_table.table[name].null_count for name in split_table.task.inputs}
    return {name: null_count / len(split_table) for name, null_count in null_counts.items() if null_count}


class EmptyInputValidator:
    """Validates the rows of one source, which may arrive in chunks. The result does not depend on chunking.

    Args:
        context: The context with which the source is read.
        missing_rates: For each input to validate, the fraction of training rows in which it has no value.
        format_hint: Returns the instruction that allows the named input to be empty.
    """

    def __init__(
        self, context: ReadContext, missing_rates: Mapping[str, float], format_hint: Callable[[str], str]
    ) -> None:
        self._context = context
        self._missing_rates = missing_rates
        self._format_hint = format_hint
        self._row_count = 0
        self._nullable_names: set[str] = set()
        # By input, the number of consecutive null cells at the end of the rows so far.
        self._trailing_null_counts = dict.fromkeys(missing_rates, 0)

    def validate_chunk(self, table: pa.Table, string_table: StringTable) -> None:
        """Raise `UserError` at a long run of nulls in a required input. `string_table` locates the rows."""
        self._row_count += len(string_table)
        for name, missing_rate in self._missing_rates.items():
            if table[name].null_count:
                self._nullable_names.add(name)
            run_lengths = _compute_null_run_lengths(table[name], self._trailing_null_counts[name])
            self._trailing_null_counts[name] = int(run_lengths[-1])
            excess_indices = np.flatnonzero(run_lengths > MAX_EMPTY_RUN_LENGTH)
            if excess_indices.size and missing_rate <= _MAX_REQUIRED_INPUT_MISSING_RATE:
                position = string_table.format_position(int(excess_indices[0]))
                extent = f"{position} and the {MAX_EMPTY_RUN_LENGTH} rows before it"
                raise self._build_error(name, extent)

    def validate_totals(self, input_names: Sequence[str]) -> None:
        """Raise `UserError` for an input that was renamed, or always null. `input_names` are all inputs."""
        for name, key in self._context.renamed_columns.items():
            if name in self._nullable_names:
                raise self._build_error(name, f"all the records that have the key {quote_text(key)} instead")
        empty_names = [name for name, count in self._trailing_null_counts.items() if count == self._row_count]
        # A single row with some missing values is an ordinary request for a prediction.
        if not self._row_count or (self._row_count == 1 and len(empty_names) < len(input_names)):
            return
        for name in empty_names:
            if self._missing_rates[name] ** self._row_count < _MIN_ALL_EMPTY_PROBABILITY:
                raise self._build_error(name, "every row")

    def _build_error(self, input_name: str, extent: str) -> UserError:
        return UserError(
            f"{self._context.source_name}: the column '{input_name}' is empty in {extent}. Check for a "
            "renamed key, or for formulas without stored values. If the values are really missing, "
            f"{self._format_hint(input_name)}."
        )


def validate_split_inputs(
    task: TaskDefinition,
    converted_splits: Mapping[Split, ConvertedSplit],
    trained_missing_rates: Mapping[str, float] | None,
    *,
    is_trained: bool,
) -> None:
    """Raise `UserError` for an input that is empty in more rows of a split than training makes plausible.

    The missing rates come from the first split, unless `is_trained` is true and that is not the train split.
    """
    missing_rates = trained_missing_rates or {}
    if not is_trained or "train" in converted_splits:
        first_split = next(iter(converted_splits.values()))
        missing_rates = compute_missing_rates(SplitTable(first_split.table, task))
    if not is_trained:
        # An input without any value is no evidence that it may be empty.
        missing_rates = {name: rate for name, rate in missing_rates.items() if rate < 1}
    input_rates = {name: missing_rates.get(name, 0) for name in task.inputs if name not in task.allow_empty}

    def format_hint(input_name: str) -> str:
        return f"add `allow_empty: {format_yaml_value([*task.allow_empty, input_name])}` to the task file"

    for converted_split in converted_splits.values():
        string_split = converted_split.string_split
        validator = EmptyInputValidator(string_split.context, input_rates, format_hint)
        validator.validate_chunk(converted_split.table, string_split.string_table)
        validator.validate_totals(task.inputs)


def _compute_null_run_lengths(column: pa.ChunkedArray, initial_length: int) -> np.ndarray:
    """Return for each cell the number of consecutive nulls that end there, after `initial_length` nulls."""
    indices = np.arange(len(column))
    last_valid_indices = np.maximum.accumulate(
        np.where(column.is_valid().to_numpy(), indices, -1 - initial_length)
    )
    return indices - last_valid_indices
