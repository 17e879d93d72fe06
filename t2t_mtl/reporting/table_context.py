"""What all tables of a comparison group have in common: titles, labels and the format of cells."""

from dataclasses import dataclass

from t2t_mtl.config.studies import CellFormat
from t2t_mtl.metrics.confidence_intervals import Estimate
from t2t_mtl.metrics.registry import is_percentage
from t2t_mtl.reporting.captions import INTERVAL_TEXT
from t2t_mtl.reporting.cells import UNDEFINED_TEXT, DisplayTable, NumberCell, TableCell, TableRow
from t2t_mtl.reporting.contrasts import SIGNIFICANCE_LEVEL, Difference, Score
from t2t_mtl.reporting.ranking import ComparisonGroup
from t2t_mtl.reporting.records import serialize_difference, serialize_score
from t2t_mtl.reporting.run_files import RunFileReader

SIGNIFICANCE_NOTE = f"Bold: Holm-adjusted p below {SIGNIFICANCE_LEVEL:.2f}"
BEST_NOTE = "Bold: the best of each column."
_PERCENTAGE_DECIMAL_COUNT = 1
_DEFAULT_DECIMAL_COUNT = 3
_SPREAD_DESCRIPTIONS = {
    "interval": f"with {INTERVAL_TEXT}",
    "mean-std": "± the standard deviation over seeds, if there are several",
}


def get_decimal_count(metric_name: str) -> int:
    return _PERCENTAGE_DECIMAL_COUNT if is_percentage(metric_name) else _DEFAULT_DECIMAL_COUNT


@dataclass(frozen=True, kw_only=True)
class TableContext:
    group: ComparisonGroup
    table_number: int | None
    """None if `group` is the only comparison group."""
    cell_format: CellFormat
    reader: RunFileReader

    @property
    def spread_description(self) -> str:
        """The words that follow `Means` or `Differences` in a note."""
        return _SPREAD_DESCRIPTIONS[self.cell_format]

    def get_decimal_count(self, task_name: str | None = None) -> int:
        """Return the precision for `task_name`, or for the average if it is None."""
        task_names = self.group.task_names if task_name is None else [task_name]
        return min(get_decimal_count(self.group.best_entry.get_metric(name)) for name in task_names)

    def build_table(
        self, label: str, title: str, *, columns: list[str], rows: list[TableRow], notes: list[str]
    ) -> DisplayTable:
        """Return a table whose label and heading have the number of the group, if there are several."""
        if self.table_number is not None:
            label = f"{label}-{self.table_number}"
        return DisplayTable(
            title=title, columns=columns, rows=rows, notes=notes, label=label, group_number=self.table_number
        )

    def build_score_cell(self, score: Score | None, decimal_count: int) -> TableCell:
        if score is None:
            return UNDEFINED_TEXT
        cell = NumberCell(score.estimate.mean, decimal_count=decimal_count, statistics=serialize_score(score))
        return self.append_spread(cell, score.estimate, score.standard_deviation)

    def build_difference_cell(self, difference: Difference | None, decimal_count: int) -> TableCell:
        if difference is None:
            return UNDEFINED_TEXT
        cell = NumberCell(
            difference.estimate.mean,
            decimal_count=decimal_count,
            is_signed=True,
            is_bold=difference.is_significant,
            statistics=serialize_difference(difference),
        )
        return self.append_spread(cell, difference.estimate, difference.standard_deviation)

    def append_spread(self, cell: NumberCell, estimate: Estimate, deviation: float | None) -> NumberCell:
        """Return `cell` with the interval of `estimate` or the standard deviation, by `cell_format`."""
        if self.cell_format == "interval":
            return cell.append_interval(estimate)
        return cell.append_deviation(deviation)
