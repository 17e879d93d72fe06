"""Markdown and CSV writers. All text is escaped, so that it is never interpreted as markup."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from t2t_mtl.reporting.cells import DisplayTable, TableCell
from t2t_mtl.text_escaping import escape_spreadsheet_cell

_MIN_MARKDOWN_COLUMN_WIDTH = 3
# An underscore between two alphanumeric characters never starts emphasis, so it is not escaped.
_MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")


def format_markdown(table: DisplayTable) -> str:
    """Format `table` as a Markdown heading, a pipe table and a list of notes."""
    rows = [[_format_markdown_cell(cell) for cell in row] for row in table.rows_with_header]
    column_widths = [max(_MIN_MARKDOWN_COLUMN_WIDTH, *map(len, column)) for column in zip(*rows, strict=True)]
    rules = [
        "-" * (column_width - 1) + (":" if is_numeric else "-")
        for column_width, is_numeric in zip(column_widths, table.numeric_column_mask, strict=True)
    ]
    rows.insert(1, rules)
    lines = [f"## {_escape_markdown(table.heading)}", ""]
    for row in rows:
        padded_cells = map(str.ljust, row, column_widths)
        lines.append(f"| {' | '.join(padded_cells)} |")
    if table.notes:
        lines.append("")
        lines.extend(f"- {_escape_markdown(note)}" for note in table.notes)
    return "\n".join(lines) + "\n"


def _format_markdown_cell(cell: TableCell) -> str:
    if isinstance(cell, str):
        return _escape_markdown(cell)
    value_text = f"**{cell.value_text}**" if cell.is_bold else cell.value_text
    return f"{value_text} {cell.spread_text}".rstrip()


def _escape_markdown(text: str) -> str:
    html_text = collapse_whitespace(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", html_text)


def collapse_whitespace(text: str) -> str:
    """Replace each sequence of whitespace and nonprintable characters by one space."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable_text.split())


def format_csv(records: Sequence[Mapping[str, object]], significant_digits: int = 6) -> str:
    """Format `records` as CSV, with the union of their keys as the header.

    Floats are rounded to `significant_digits`. A string that a spreadsheet would evaluate as a formula is
    prefixed with an apostrophe.
    """

    def format_cell(value: object) -> object:
        if isinstance(value, float):
            return f"{value:z.{significant_digits}g}"
        return escape_spreadsheet_cell(value) if isinstance(value, str) else value

    columns = list(dict.fromkeys(column for record in records for column in record))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(format_cell, columns))
    for record in records:
        writer.writerow(format_cell(record.get(column)) for column in columns)
    return buffer.getvalue()
