"""Parse numbers that have a decimal point or a decimal comma, and optional thousands separators."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable
from t2t_mtl.errors import UserError

# How statistics programs write a missing number. In a text column, these are ordinary values.
MISSING_VALUE_MARKERS = ["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "."]
_POINT = "."
_COMMA = ","
_EITHER_SEPARATOR = ""
_MINUS_SIGN = "\N{MINUS SIGN}"
# By decimal separator.
_THOUSANDS_SEPARATOR_PATTERNS = {_POINT: "[, '\u2019\u00a0\u202f]", _COMMA: "[. '\u2019\u00a0\u202f]"}
_SAMPLE_SIZE = 64

type _Candidates = dict[str, np.ndarray]
"""The values of one column under each plausible decimal separator, with NaN for cells that do not parse."""


def compute_missing_mask(column: pa.ChunkedArray) -> np.ndarray:
    """Return the mask of the cells that are empty or hold a missing-value marker such as NA."""
    markers = pa.array([*MISSING_VALUE_MARKERS, None], STRING_TYPE)
    return pc.is_in(pc.utf8_lower(column), markers).to_numpy()


def parse_numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Return float64 values under the decimal separator that parses the most, with NaN for other cells.

    A tie goes to the point. Values that a model reads come from `NumberParser`, which does not guess.
    """
    values, *_ = _parse_candidates(column).values()
    return values


def compute_number_mask(column: pa.ChunkedArray) -> np.ndarray:
    return np.isfinite(parse_numbers(column))


@dataclass
class NumberParser:
    """Parser for the numbers of one file. Unambiguous columns resolve ambiguous values such as 1,234."""

    context: ReadContext
    decimal_separator: str | None = None
    """The `decimal` file option. If None, the separator is inferred."""
    _observed_separators: set[str] = field(default_factory=set, init=False)

    def parse_columns(self, string_table: StringTable, column_names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the `[row_count]` float64 values of each column, with NaN for cells that are not numbers."""
        table = string_table.table
        if self.decimal_separator:
            return {name: _parse_column(table[name], self.decimal_separator) for name in column_names}
        candidates_by_column = {name: _parse_candidates(table[name]) for name in column_names}
        for candidates in candidates_by_column.values():
            if len(candidates) == 1 and _EITHER_SEPARATOR not in candidates:
                self._observed_separators.update(candidates)
        return {
            name: self._select_candidate(candidates, string_table, name)
            for name, candidates in candidates_by_column.items()
        }

    def _select_candidate(
        self, candidates: _Candidates, string_table: StringTable, column_name: str
    ) -> np.ndarray:
        if len(candidates) == 1:
            [values] = candidates.values()
            return values
        point_values = candidates[_POINT]
        comma_values = candidates[_COMMA]

        # Only delimited files have one separator throughout. In other formats a typed number always has a
        # point, whatever the strings in other columns have.
        both_parse_same_cells = _count_numbers(point_values + comma_values) == _count_numbers(point_values)
        if string_table.delimiter and len(self._observed_separators) == 1 and both_parse_same_cells:
            [separator] = self._observed_separators
            return candidates[separator]

        may_use_comma = (
            _contains_substring(string_table.table[column_name], _COMMA)
            or string_table.delimiter == ";"
            or self._observed_separators == {_COMMA}
        )
        if not may_use_comma:
            return point_values

        equal_mask = np.isclose(point_values, comma_values, rtol=0, atol=0, equal_nan=True)
        row_index = int(np.flatnonzero(~equal_mask)[0])
        hint = self.context.format_option_hint("decimal", _COMMA)
        raise UserError(
            f"{self.context.source_name}, {string_table.format_position(row_index)}: '{column_name}' is "
            f"{string_table.quote_cell(column_name, row_index)}, and the file does not show whether its "
            f"decimal separator is a point or a comma. To specify it, {hint} or '.'."
        )


def _parse_candidates(column: pa.ChunkedArray) -> _Candidates:
    """Parse `column` under the decimal separators that parse the most cells.

    If the separator makes no difference, as for integers, the only key is `_EITHER_SEPARATOR`.
    """
    point_values = _parse_column(column, _POINT)
    point_count = _count_numbers(point_values)
    if point_count == len(column) - column.null_count:
        # Fast path: a sample is enough to show that a decimal comma parses fewer cells. Unlike Arrow, `re`
        # compiles the pattern once for all columns.
        sample = column.drop_null()[:_SAMPLE_SIZE].to_pylist()
        if not all(re.match(_build_number_pattern(_COMMA), cell) for cell in sample):
            return {_POINT: point_values}
    if not _contains_substring(column, _POINT) and not _contains_substring(column, _COMMA):
        return {_EITHER_SEPARATOR: point_values}

    comma_values = _parse_column(column, _COMMA)
    if np.array_equal(point_values, comma_values, equal_nan=True):
        return {_EITHER_SEPARATOR: point_values}
    comma_count = _count_numbers(comma_values)
    candidates = {}
    if point_count >= comma_count:
        candidates[_POINT] = point_values
    if comma_count >= point_count:
        candidates[_COMMA] = comma_values
    return candidates


def _parse_column(column: pa.ChunkedArray, decimal_separator: str) -> np.ndarray:
    """Return float64 values, with NaN for cells that are not finite numbers under `decimal_separator`."""
    if decimal_separator == _POINT:
        with suppress(pa.ArrowInvalid):
            return _cast_to_floats(column)
    number_mask = pc.match_substring_regex(column, _build_number_pattern(decimal_separator))
    column = pc.if_else(number_mask, column, None)
    column = pc.replace_substring_regex(column, _THOUSANDS_SEPARATOR_PATTERNS[decimal_separator], "")
    column = pc.replace_substring(column, _COMMA, _POINT)
    column = pc.replace_substring(column, _MINUS_SIGN, "-")
    return _cast_to_floats(column)


def _build_number_pattern(decimal_separator: str) -> str:
    thousands_separator = _THOUSANDS_SEPARATOR_PATTERNS[decimal_separator]
    integer = rf"\d+|[1-9]\d{{0,2}}(?:{thousands_separator}\d{{3}})+"
    mantissa = rf"(?:{integer})(?:[{decimal_separator}]\d*)?|[{decimal_separator}]\d+"
    exponent = r"[eE][-+]?\d{1,3}"
    return rf"^[-+{_MINUS_SIGN}]?(?:{mantissa})(?:{exponent})?$"


def _cast_to_floats(column: pa.ChunkedArray) -> np.ndarray:
    values = column.cast(pa.float64()).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def _count_numbers(values: np.ndarray) -> int:
    return int(np.isfinite(values).sum())


def _contains_substring(column: pa.ChunkedArray, substring: str) -> bool:
    return bool(pc.any(pc.match_substring(column, substring)).as_py())
