"""Select the rows of a CSV file or a worksheet that are examples."""

from collections.abc import Iterable, Iterator, Sequence

from t2t_mtl.data.tables.base import PositionUnit, ReadContext, StringTable, build_chunks
from t2t_mtl.data.tables.header_detection import NumberedRow, is_blank_row
from t2t_mtl.data.tables.strings import normalize_column_name
from t2t_mtl.data.tables.total_row import reject_total_row
from t2t_mtl.errors import UserError


def read_data_rows(
    header: NumberedRow, rows: Iterable[NumberedRow], context: ReadContext, position_unit: PositionUnit
) -> Iterator[StringTable]:
    """Return the chunks of the requested columns of the `rows` below `header`.

    Blank rows and repeated headers are dropped. Rows with a wrong cell count and a final total row go to
    `context.reject_row`.
    """
    column_indices = context.resolve_column_indices(header.cells)
    rows = _drop_blank_rows(header, rows, context)
    rows = _drop_repeated_headers(header, rows, context, position_unit)
    rows = _reject_wrong_cell_counts(header, rows, context, position_unit)
    rows = reject_total_row(rows, set(column_indices.values()), context, position_unit)
    cell_indices = [column_indices.get(name) for name in context.column_names]
    selected_rows = (
        (number, [None if index is None else cells[index] for index in cell_indices])
        for number, cells in rows
    )
    return build_chunks(selected_rows, context, position_unit)


def _count_used_cells(cells: Sequence[str]) -> int:
    """Count the cells up to the last non-blank one."""
    return max((count for count, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _drop_blank_rows(
    header: NumberedRow, rows: Iterable[NumberedRow], context: ReadContext
) -> Iterator[NumberedRow]:
    empty_row_count = 0
    for row in rows:
        # In a file with one column, [""] is a row with an empty cell, and [] is a blank line.
        if not is_blank_row(row.cells) or len(header.cells) == len(row.cells) == 1:
            yield row
        elif len(row.cells) > 1:
            empty_row_count += 1
    if empty_row_count:
        context.notes.append(
            f"{empty_row_count} row(s) of {context.source_name} have only empty cells, and were ignored"
        )


def _drop_repeated_headers(
    header: NumberedRow, rows: Iterable[NumberedRow], context: ReadContext, position_unit: PositionUnit
) -> Iterator[NumberedRow]:
    """Drop the headers of files that were appended to the first. Raise if one has another column order."""
    column_count = _count_used_cells(header.cells)
    if column_count == 1:  # The name of the only column is also a plausible value.
        yield from rows
        return
    names = [normalize_column_name(cell) for cell in header.cells[:column_count]]
    sorted_names = sorted(names)
    name_set = set(names)
    # Spacing is all that a longer spelling of a name can add, so the long cells of examples are skipped.
    max_name_length = 2 * max(map(len, header.cells))
    for row in rows:
        first_cell = row.cells[0].strip()
        if len(first_cell) <= max_name_length and normalize_column_name(first_cell) in name_set:
            row_names = [normalize_column_name(cell) for cell in row.cells[:column_count]]
            if row_names == names:
                continue
            if sorted(row_names) == sorted_names:
                raise UserError(
                    f"{context.source_name}, {position_unit} {row.number} repeats the header with the "
                    "columns in another order. Give all rows one column order."
                )
        yield row


def _reject_wrong_cell_counts(
    header: NumberedRow, rows: Iterable[NumberedRow], context: ReadContext, position_unit: PositionUnit
) -> Iterator[NumberedRow]:
    header_length = len(header.cells)
    column_count = _count_used_cells(header.cells)
    header_name = "the header" if header.number else "the option `columns`"
    first_row: NumberedRow | None = None
    for row in rows:
        number, cells = row
        cell_count = len(cells)
        if cell_count != header_length and (
            cell_count < column_count or not is_blank_row(cells[column_count:])
        ):
            context.reject_row(
                f"{position_unit} {number}",
                f"it has {cell_count} cells, and {header_name} has {column_count}",
            )
            continue

        # Trailing delimiters in every row are harmless. In only some rows, they mean that a cell was split.
        first_row = first_row or row
        expected_cell_count = len(first_row.cells)
        if cell_count != expected_cell_count and max(cell_count, expected_cell_count) > header_length:
            context.reject_row(
                f"{position_unit} {number}",
                f"it has {cell_count} cells, and {position_unit} {first_row.number} has "
                f"{expected_cell_count}",
            )
            continue
        yield row
