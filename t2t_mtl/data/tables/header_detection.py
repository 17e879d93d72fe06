"""Find the header among the first rows of a CSV file or a worksheet."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.base import ReadContext

HEADER_SEARCH_ROW_COUNT = 100
_MAX_SUGGESTED_COLUMN_COUNT = 10


class NumberedRow(NamedTuple):
    number: int
    """The 1-based line or row number in the file. It is 0 for the header that the option `columns` gives."""
    cells: Sequence[str]


def is_blank_row(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(rows: Sequence[NumberedRow], data_file: DataFile, context: ReadContext) -> NumberedRow | None:
    """Return the first row with the most requested column names, or None if all `rows` are blank.

    If no row has any, return the first row of the most frequent width, to be quoted in the error.
    """
    candidates = [row for row in rows if not is_blank_row(row.cells)]
    if not candidates:
        return None
    if data_file.columns:
        return NumberedRow(0, data_file.columns)

    header = None
    max_match_count = 0
    for row in candidates:
        match_count = context.count_matching_columns(row.cells)
        if match_count == len(context.column_names):
            return row
        if match_count > max_match_count:
            header, max_match_count = row, match_count
    width_counts = Counter(len(row.cells) for row in candidates)
    return header or max(candidates, key=lambda row: (width_counts[len(row.cells)], len(row.cells)))


def validate_header(header: NumberedRow, data_file: DataFile, context: ReadContext) -> None:
    """Raise `UserError` unless `header` has every required column."""
    if data_file.columns or context.count_matching_columns(header.cells):
        context.resolve_column_indices(header.cells)
        return
    placeholder_count = min(len(header.cells), _MAX_SUGGESTED_COLUMN_COUNT)
    hint = context.format_option_hint("columns", [f"NAME{index + 1}" for index in range(placeholder_count)])
    raise context.build_missing_column_error(
        context.column_names[0],
        header.cells,
        f". If the file has no header, list the names of its {len(header.cells):,} column(s): {hint}",
    )


def report_title_rows(rows: Sequence[NumberedRow], header: NumberedRow, context: ReadContext) -> None:
    """Add a note to `context` if any of `rows` above `header` is not blank."""
    title_row_count = sum(row.number < header.number and not is_blank_row(row.cells) for row in rows)
    if title_row_count:
        context.notes.append(
            f"{title_row_count} line(s) above the header of {context.source_name} were ignored"
        )
