"""The content of a table, independent of its output format."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from t2t_mtl.metrics.confidence_intervals import Estimate
from t2t_mtl.runs.schema import JsonObject

UNDEFINED_TEXT = "n/a"


@dataclass(frozen=True)
class NumberCell:
    """A number, optionally followed by its spread, such as a confidence interval."""

    value: float
    _: KW_ONLY
    decimal_count: int = 1
    is_signed: bool = False
    is_bold: bool = False
    spread_text: str = ""
    statistics: Mapping[str, object] = field(default_factory=dict)
    """What JSON and CSV hold instead of `value`, if it is not empty."""

    @property
    def value_text(self) -> str:
        return self.format_number(self.value)

    def format_number(self, value: float) -> str:
        sign_option = "+" if self.is_signed else ""
        return f"{value:{sign_option}z.{self.decimal_count}f}"

    def append_interval(self, estimate: Estimate) -> "NumberCell":
        """Return a cell that also shows the confidence interval of `estimate`, if it has one."""
        if estimate.low is None or estimate.high is None:
            return self
        bound_texts = map(self.format_number, (estimate.low, estimate.high))
        return replace(self, spread_text=f"({', '.join(bound_texts)})")

    def append_deviation(self, standard_deviation: float | None) -> "NumberCell":
        if standard_deviation is None:
            return self
        return replace(self, spread_text=f"± {standard_deviation:.{self.decimal_count}f}")


type TableCell = str | NumberCell
type TableRow = list[TableCell]


@dataclass(frozen=True, kw_only=True)
class DisplayTable:
    title: str
    columns: list[str]
    rows: list[TableRow]
    notes: list[str] = field(default_factory=list)
    """The first note says what the cells are."""
    label: str = ""
    """An identifier for cross-references, of lowercase letters, digits and hyphens."""
    group_number: int | None = None
    """The number of the table's comparison group, if there are several."""
    record_keys: JsonObject = field(default_factory=dict)
    """What the title says about all rows, for `list_records`."""

    @property
    def heading(self) -> str:
        return self.title if self.group_number is None else f"Table {self.group_number}: {self.title}"

    @property
    def rows_with_header(self) -> list[Sequence[TableCell]]:
        return [self.columns, *self.rows]

    @property
    def numeric_column_mask(self) -> list[bool]:
        """For each column, whether it has a `NumberCell`."""
        columns = zip(*self.rows_with_header, strict=True)
        return [any(isinstance(cell, NumberCell) for cell in column) for column in columns]

    def list_records(self) -> list[JsonObject]:
        """Return a record of unrounded values for each row."""
        return [
            {"table": self.label}
            | self.record_keys
            | dict(zip(self.columns, map(_serialize_cell, row), strict=True))
            for row in self.rows
        ]


def _serialize_cell(cell: TableCell) -> object:
    if isinstance(cell, str):
        return None if cell == UNDEFINED_TEXT else cell
    return dict(cell.statistics) or cell.value


def build_count_cell(count: float) -> NumberCell:
    return NumberCell(count, decimal_count=0)


def highlight_best_cells(
    rows: Sequence[TableRow], column_index: int, *, higher_is_better: bool | None
) -> None:
    """Make the best numbers of one column of `rows` bold, if there are at least two to compare.

    Numbers that are displayed alike count as equal.
    """
    cells = [cell for row in rows if isinstance(cell := row[column_index], NumberCell)]
    if higher_is_better is None or len(cells) < 2:
        return
    select_best = max if higher_is_better else min
    best_text = select_best(cells, key=lambda cell: cell.value).value_text
    for row in rows:
        if isinstance(cell := row[column_index], NumberCell) and cell.value_text == best_text:
            row[column_index] = replace(cell, is_bold=True)
