"""Plain-text tables."""

from collections.abc import Mapping, Sequence

from t2t_mtl.text_escaping import escape_control_characters

REDIRECTED_OUTPUT_WIDTH = 200
MAX_DISPLAYED_VALUE_COUNT = 12
UNDEFINED_VALUE = "-"

type TableRow = dict[str, object]


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print `rows` under a header of their keys. Columns of numbers are right-aligned."""
    if not rows:
        return
    # Imported here, so that `--help` starts faster.
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column_name in rows[0]:
        is_numeric = all(_is_numeric_cell(row[column_name]) for row in rows)
        table.add_column(
            column_name.replace("_", " "), justify="right" if is_numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(_format_cell(cell) for cell in row.values()))
    width = None if Console().is_terminal else REDIRECTED_OUTPUT_WIDTH
    # Markup and emoji codes are disabled, so that users' text is printed literally.
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def format_number(value: float | None, decimal_count: int = 3) -> str:
    return UNDEFINED_VALUE if value is None else f"{value:z.{decimal_count}f}"


def _is_numeric_cell(cell: object) -> bool:
    return cell in ("", UNDEFINED_VALUE) or str(cell).strip("-").replace(".", "").isdigit()


def _format_cell(cell: object) -> str:
    return escape_control_characters(", ".join(cell) if isinstance(cell, list) else str(cell))
