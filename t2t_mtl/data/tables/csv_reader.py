"""Read CSV and TSV files, using the delimiter under which the header has the requested columns."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.base import CHUNK_CHARACTER_COUNT, MAX_CELL_LENGTH, ReadContext, StringTable
from t2t_mtl.data.tables.data_rows import read_data_rows
from t2t_mtl.data.tables.header_detection import (
    HEADER_SEARCH_ROW_COUNT,
    NumberedRow,
    find_header,
    report_title_rows,
    validate_header,
)
from t2t_mtl.data.tables.text_file import get_format_suffix, iterate_lines, open_text_file
from t2t_mtl.errors import UserError

MAX_COLUMN_COUNT = 100_000
# In order of preference.
_CSV_DELIMITERS = (",", ";", "\t", "|")
_TSV_DELIMITERS = ("\t", ",", ";", "|")


def read_csv(data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    with open_text_file(data_file, context) as stream:
        lines = iterate_lines(stream, context)
        leading_lines = _read_leading_lines(lines)
        dialect = _detect_delimiter(leading_lines, data_file, context)
        if dialect is None:
            # No row has a cell. Parsing reports the cause, if that is a limit.
            list(_parse_rows(leading_lines, 1, _get_delimiters(data_file)[0], data_file, context))
            return
        delimiter, header = dialect
        # Report a missing column before any syntax error, which a wrong delimiter could cause.
        validate_header(header, data_file, context)
        report_title_rows(_parse_leading_rows(leading_lines, delimiter, data_file), header, context)

        first_line_number = max(header.number, 1)
        table_lines = chain(leading_lines[first_line_number - 1 :], lines)
        rows = _parse_rows(table_lines, first_line_number, delimiter, data_file, context)
        if not data_file.columns:
            header = next(rows)
        for chunk in read_data_rows(header, rows, context, "line"):
            yield replace(chunk, delimiter=delimiter)


def _read_leading_lines(lines: Iterator[str]) -> list[str]:
    leading_lines = []
    character_count = 0
    for line in islice(lines, HEADER_SEARCH_ROW_COUNT):
        leading_lines.append(line)
        character_count += len(line)
        if character_count > CHUNK_CHARACTER_COUNT:
            break
    return leading_lines


def _get_delimiters(data_file: DataFile) -> tuple[str, ...]:
    return _CSV_DELIMITERS if get_format_suffix(data_file) == ".csv" else _TSV_DELIMITERS


def _detect_delimiter(
    leading_lines: list[str], data_file: DataFile, context: ReadContext
) -> tuple[str, NumberedRow] | None:
    """Return the delimiter that matches the most requested columns, with its header. None if all is blank."""
    headers = {}
    scores = {}
    for delimiter in _get_delimiters(data_file):
        rows = _parse_leading_rows(leading_lines, delimiter, data_file)
        if header := find_header(rows, data_file, context):
            headers[delimiter] = header
            scores[delimiter] = _score_header(header, rows, context)
    return max(headers.items(), key=lambda candidate: scores[candidate[0]], default=None)


def _score_header(header: NumberedRow, rows: list[NumberedRow], context: ReadContext) -> tuple[int, ...]:
    """Return the sort key of the delimiter under which `rows` were parsed. Greater is better."""
    match_count = context.count_matching_columns(header.cells)
    width = len(header.cells)
    complete_row_count = sum(len(row.cells) == width for row in rows)
    if match_count:
        return match_count, -header.number, width, complete_row_count
    # Any text is one column under a delimiter that it lacks.
    return 0, complete_row_count if width > 1 else 0, width


def _create_reader(lines: Iterable[str], delimiter: str, data_file: DataFile, *, strict: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if data_file.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)


def _parse_leading_rows(lines: list[str], delimiter: str, data_file: DataFile) -> list[NumberedRow]:
    """Parse `lines` up to the first error, which `_parse_rows` reports later with its line number."""
    reader = _create_reader(lines, delimiter, data_file, strict=False)
    rows = []
    line_number = 1
    with suppress(csv.Error):
        for cells in reader:
            if len(cells) > MAX_COLUMN_COUNT:
                break
            rows.append(NumberedRow(line_number, cells))
            line_number = reader.line_num + 1
    return rows


def _parse_rows(
    lines: Iterable[str], first_line_number: int, delimiter: str, data_file: DataFile, context: ReadContext
) -> Iterator[NumberedRow]:
    reader = _create_reader(lines, delimiter, data_file, strict=True)
    line_number = first_line_number
    is_multiline_cell_reported = False
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMN_COUNT:
                raise UserError(
                    f"{context.source_name}, line {line_number} has more than the limit of "
                    f"{MAX_COLUMN_COUNT:,} columns. Check that the file is a table with one row per line."
                )
            next_line_number = first_line_number + reader.line_num
            # Many TSV files have no quoting, and two of their literal quotation marks can form a valid cell.
            if delimiter == "\t" and next_line_number > line_number + 1 and not is_multiline_cell_reported:
                is_multiline_cell_reported = True
                context.notes.append(
                    f"{context.source_name} has quoted cells that span lines, the first at line "
                    f"{line_number}; {_format_quotes_hint(context)}"
                )
            yield NumberedRow(line_number, cells)
            line_number = next_line_number
    except csv.Error as error:
        location = f"{context.source_name}, line {line_number}"
        if "limit" in str(error):
            raise UserError(
                f"{location}: a cell is longer than the limit of {MAX_CELL_LENGTH:,} characters, or has an "
                "unclosed quotation mark. Correct it."
            ) from error
        raise UserError(
            f"{location}: a cell begins with a quotation mark but does not end with one. Correct the row or, "
            f"{_format_quotes_hint(context)}."
        ) from error


def _format_quotes_hint(context: ReadContext) -> str:
    hint = context.format_option_hint("quotes", value=False)
    return f"if all quotation marks in this file are literal, {hint}"
