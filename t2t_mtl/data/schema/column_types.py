"""Infer whether a column holds text or numbers, and convert string columns to their types."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.task import ColumnType
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.date_serials import compute_date_serial_mask
from t2t_mtl.data.tables.number_parsing import NumberParser, compute_missing_mask, compute_number_mask
from t2t_mtl.data.tables.strings import format_yaml_value

_SAMPLE_ROW_COUNT = 20_000
# If at least this fraction of a column's distinct values are numbers, the rest are errors, not categories.
_MIN_NUMBER_FRACTION = 0.85
_QUANTITY_PATTERN = r"^\PL{0,3}\d[\d.,]* ?\D{0,5}$"
# Postal codes and serial numbers, which would lose digits as floats.
_IDENTIFIER_PATTERN = r"^(0\d+|\d{16,})$"
_MAX_VERSION_COUNT = 30
_MIN_ROW_COUNT_BELOW_UNITS = 4


@dataclass(frozen=True)
class ConvertedColumns:
    columns: dict[str, pa.ChunkedArray]
    """Strings or float64, with null for a missing value. Rejected rows are still included."""
    valid_mask: np.ndarray
    """`[row_count]`; false for the rows that were rejected under `skip_bad_rows`."""


def infer_column_type(column: pa.ChunkedArray, column_name: str) -> ColumnType:
    """Return "number" if most distinct values are numbers, and parsing them loses no information."""
    values = _sample_distinct_values(column)
    if not len(values):
        return "text"
    number_mask = compute_number_mask(values)
    # `convert_columns` then rejects the first row, whose unit would otherwise make a short column text.
    has_units_row = (
        len(column) > _MIN_ROW_COUNT_BELOW_UNITS
        and len(values) > 2
        and values[0] == column[0]
        and number_mask[1:].all()
        and pc.sum(pc.equal(column, column[0])).as_py() == 1
    )
    if number_mask.mean() < _MIN_NUMBER_FRACTION and not has_units_row:
        return "text"
    is_date_column = compute_date_serial_mask(values, column_name).all()
    return "text" if is_date_column or _has_significant_spelling(values) else "number"


def _has_significant_spelling(values: pa.ChunkedArray) -> bool:
    """Return whether `values` are identifiers, phone numbers such as +49, or versions such as 3.10."""

    def match_values(pattern: str) -> np.ndarray:
        return pc.match_substring_regex(values, pattern).to_numpy()

    if match_values(_IDENTIFIER_PATTERN).any():
        return True
    if match_values(r"^\+").any() and match_values(r"^\+?[\d ]+$").all():
        return True
    # A number format gives every cell the same number of decimals, and no format gives 3.10 beside 3.9.
    return bool(
        len(values) <= _MAX_VERSION_COUNT
        and match_values(r"^\d+\.\d0$").any()
        and match_values(r"^\d+\.\d$").any()
        and match_values(r"^\d+\.\d\d?$").all()
    )


def is_mostly_quantities(column: pa.ChunkedArray) -> bool:
    """Return whether most distinct values of `column` are numbers, with or without a unit or a currency."""
    values = _sample_distinct_values(column)
    if not len(values):
        return False
    return bool(pc.match_substring_regex(values, _QUANTITY_PATTERN).to_numpy().mean() > 0.5)


def convert_columns(
    string_table: StringTable,
    column_types: Mapping[str, ColumnType],
    number_parser: NumberParser,
    input_names: Collection[str],
    *,
    required_column: str | None = None,
) -> ConvertedColumns:
    """Convert the columns of `string_table` that `column_types` names.

    A row with text in a number column goes to `number_parser.context.reject_row`. So does a row with a
    missing number in `required_column`; other columns may have missing values. So does a row with the serial
    number of a date in one of `input_names` that is text.
    """
    context = number_parser.context
    columns = {name: string_table.table[name] for name in column_types}
    valid_mask = np.ones(len(string_table), dtype=bool)
    number_column_names = [name for name, column_type in column_types.items() if column_type == "number"]
    for name, values in number_parser.parse_columns(string_table, number_column_names).items():
        invalid_mask = np.isnan(values)
        type_hint = ""
        if name != required_column and invalid_mask.any():
            invalid_mask &= ~compute_missing_mask(string_table.table[name])
            type_hint = _format_type_hint(name, "text", context)
        explanation = f", which is not a number{type_hint}"
        reject_rows(string_table, invalid_mask & valid_mask, name, context, explanation)
        valid_mask &= ~invalid_mask
        # Adding 0.0 converts -0.0 to 0.0, whose bytes, and so the fingerprint, would differ.
        columns[name] = pa.chunked_array([pa.array(values + 0.0, from_pandas=True)])
    for name in input_names:
        if column_types[name] == "text":
            serial_mask = compute_date_serial_mask(columns[name], name) & valid_mask
            explanation = ", which is a spreadsheet's serial number of a date: format the column as dates"
            if serial_mask.any():
                explanation += _format_type_hint(name, "number", context)
                reject_rows(string_table, serial_mask, name, context, explanation)
            valid_mask &= ~serial_mask
    return ConvertedColumns(columns, valid_mask)


def _format_type_hint(column_name: str, column_type: ColumnType, context: ReadContext) -> str:
    if not context.has_task_file:
        return ""
    noun = "numbers" if column_type == "number" else "text"
    return f" (to read the column as {noun}, add `types: {format_yaml_value({column_name: column_type})}`)"


def reject_rows(
    string_table: StringTable,
    row_mask: np.ndarray,
    column_name: str,
    context: ReadContext,
    explanation: str = "",
) -> None:
    """Pass each row in `row_mask` to `context.reject_row`, quoting its cell followed by `explanation`."""
    column = string_table.table[column_name]
    row_indices = np.flatnonzero(row_mask).tolist()
    # A first row whose number is 1 has no header above it.
    if row_indices == [0] and len(row_mask) > 1 and string_table.row_numbers[0] > 1:
        explanation += ". If the row holds units or a second header, delete it"
    for row_index in row_indices:
        cell = string_table.quote_cell(column_name, row_index) if column[row_index].is_valid else "empty"
        context.reject_row(string_table.format_position(row_index), f"'{column_name}' is {cell}{explanation}")


def _sample_distinct_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the distinct values of evenly spaced cells of `column`, without missing-value markers."""
    cells = column.drop_null()
    stride = max(1, len(cells) // _SAMPLE_ROW_COUNT)
    sample = cells.take(np.arange(0, len(cells), stride))
    values = pa.chunked_array([sample.unique()])
    return values.filter(~compute_missing_mask(values))
