"""Read the one worksheet of an Excel workbook that has the requested columns."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.data_rows import read_data_rows
from t2t_mtl.data.tables.header_detection import (
    HEADER_SEARCH_ROW_COUNT,
    NumberedRow,
    find_header,
    is_blank_row,
    report_title_rows,
    validate_header,
)
from t2t_mtl.data.tables.strings import format_names, normalize_text
from t2t_mtl.errors import UserError, get_first_line


def read_excel(data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    try:
        # The warnings concern styles and extensions, which contain no cell values.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(data_file.file, read_only=True, data_only=True)
        with closing(workbook):
            yield from _read_workbook(workbook, data_file, context)
    except UserError:
        raise
    except Exception as error:  # Zip, XML and openpyxl errors share no base class.
        raise UserError(
            f"{data_file.file} is not a readable workbook ({get_first_line(error)}). Save it again as .xlsx."
        ) from error


def _read_workbook(workbook: Any, data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    leading_rows = {
        sheet: list(islice(_iterate_rows(sheet), HEADER_SEARCH_ROW_COUNT))
        for sheet in _get_candidate_sheets(workbook, data_file)
    }
    headers = {
        sheet: header
        for sheet, rows in leading_rows.items()
        if (header := find_header(rows, data_file, context))
    }
    if not headers:
        return
    sheet = _select_sheet(headers, data_file, context)
    header = headers[sheet]
    validate_header(header, data_file, context)
    report_title_rows(leading_rows[sheet], header, context)
    yield from read_data_rows(header, _iterate_rows_below(sheet, header), context, "row")


def _get_candidate_sheets(workbook: Any, data_file: DataFile) -> list[Any]:
    """Return the worksheet that the `sheet` option names, or all worksheets if it is not set."""
    sheets = [
        sheet
        for sheet in workbook.worksheets
        if not data_file.sheet or normalize_text(data_file.sheet) == normalize_text(sheet.title)
    ]
    if not sheets:
        raise UserError(
            f"{data_file.file} has no sheet '{data_file.sheet}'. Its sheets are "
            f"{format_names(workbook.sheetnames)}."
        )
    return sheets


def _select_sheet(headers: dict[Any, NumberedRow], data_file: DataFile, context: ReadContext) -> Any:
    """Return the worksheet whose header has the most requested columns. Raise if several could be read."""
    match_counts = {sheet: context.count_matching_columns(header.cells) for sheet, header in headers.items()}
    required_count = sum(name not in context.optional_column_names for name in context.column_names)
    min_match_count = max(required_count, *match_counts.values())
    matching_titles = [sheet.title for sheet, count in match_counts.items() if count >= min_match_count]
    if len(matching_titles) > 1:
        raise UserError(
            f"{data_file.file} has the columns in the sheets {format_names(matching_titles)}. To select one, "
            f"{context.format_option_hint('sheet', matching_titles[0])}."
        )
    return max(match_counts, key=match_counts.__getitem__)


def _iterate_rows_below(sheet: Any, header: NumberedRow) -> Iterator[NumberedRow]:
    """Yield the non-blank rows below `header`, padded or truncated to its length.

    Worksheet cells cannot shift between columns, so comments to the right of the table are safe to drop.
    """
    column_count = len(header.cells)
    padding = [""] * column_count
    for row in islice(_iterate_rows(sheet), header.number, None):
        cells = [*row.cells, *padding][:column_count]
        if not is_blank_row(cells):
            yield NumberedRow(row.number, cells)


def _iterate_rows(sheet: Any) -> Iterator[NumberedRow]:
    sheet.reset_dimensions()  # Some programs declare smaller dimensions than they write.
    for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield NumberedRow(row_number, [_format_value(value) for value in values])


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)
