"""Recognize the row of sums or averages under a spreadsheet's table."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from t2t_mtl.data.tables.base import STRING_TYPE, PositionUnit, ReadContext
from t2t_mtl.data.tables.header_detection import NumberedRow
from t2t_mtl.data.tables.number_parsing import parse_numbers
from t2t_mtl.data.tables.strings import quote_text

_MIN_ROW_COUNT_ABOVE = 2
_COMPARED_ROW_COUNT = 100
_MAX_COMPARED_COLUMN_COUNT = 50
_TOTAL_LABEL_PATTERN = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|(?P<average>average|mean))\W*", re.IGNORECASE
)
_NUMERIC_CELL_PATTERN = re.compile(r"[-+\d\s.,'%eE$€£¥]*")
# In standard deviations. The mean of a long table differs from that of the compared rows.
_MAX_MEAN_DISTANCE = 0.3
_SUM_TOLERANCE = 0.001


def reject_total_row(
    rows: Iterable[NumberedRow],
    used_column_indices: Collection[int],
    context: ReadContext,
    position_unit: PositionUnit,
) -> Iterator[NumberedRow]:
    """Yield `rows`, except that the last one goes to `context.reject_row` if it is a total row."""
    rows_above: deque[Sequence[str]] = deque(maxlen=_COMPARED_ROW_COUNT)
    row_iterator = iter(rows)
    last_row = next(row_iterator, None)
    if last_row is None:
        return
    for row in row_iterator:
        yield last_row
        rows_above.append(last_row.cells)
        last_row = row

    label = _find_total_label(last_row.cells, rows_above, used_column_indices)
    if label is None:
        yield last_row
    else:
        context.reject_row(
            f"{position_unit} {last_row.number}",
            f"with {quote_text(label)}, it looks like a total row and not an example",
        )


def _find_total_label(
    cells: Sequence[str], rows_above: Collection[Sequence[str]], used_column_indices: Collection[int]
) -> str | None:
    """Return the cell that marks `cells` as a total row, if there is one.

    It must occur in none of `rows_above`. Unless it is the row's only text and in an unused column, it may be
    part of an example, so one of the row's numbers must then aggregate its column.
    """
    texts = {index: cell for index, cell in enumerate(cells) if not _NUMERIC_CELL_PATTERN.fullmatch(cell)}
    if len(rows_above) < _MIN_ROW_COUNT_ABOVE or not texts:
        return None
    label_index, label = next(iter(texts.items()))
    match = _TOTAL_LABEL_PATTERN.fullmatch(label.strip())
    if match is None or any(label in row for row in rows_above):
        return None
    if len(texts) == 1 and label_index not in used_column_indices:
        return label
    is_mean = bool(match["average"])
    if is_mean and len(texts) > 1:  # A number near the mean is weak evidence.
        return None
    columns = list(zip(*rows_above, cells, strict=False))[:_MAX_COMPARED_COLUMN_COUNT]
    return label if any(_ends_with_aggregate(column, is_mean=is_mean) for column in columns) else None


def _ends_with_aggregate(column: Sequence[str], *, is_mean: bool) -> bool:
    """Return whether the last cell is the sum or the mean of a column that ends with the other cells."""
    numbers = parse_numbers(pa.chunked_array([[cell.strip(" $€£¥%") for cell in column]], STRING_TYPE))
    aggregate = numbers[-1]
    values = numbers[:-1][np.isfinite(numbers[:-1])]
    if len(values) < _MIN_ROW_COUNT_ABOVE or aggregate in values:
        return False
    if is_mean:
        return bool(abs(aggregate - values.mean()) <= _MAX_MEAN_DISTANCE * values.std())
    is_sum = np.isclose(aggregate, values.sum(), rtol=_SUM_TOLERANCE, atol=0)
    return bool(is_sum or abs(aggregate) > 2 * np.abs(values).max())
