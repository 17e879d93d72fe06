"""Read every column of a file whose column names are not all known in advance."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.config.settings import FileOptions
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.date_serials import compute_date_serial_mask
from t2t_mtl.data.tables.loader import read_table
from t2t_mtl.data.tables.number_parsing import NumberParser, compute_missing_mask
from t2t_mtl.data.tables.strings import normalize_column_name
from t2t_mtl.errors import UserError

logger = logging.getLogger(__name__)

MAX_CELL_COUNT = 50_000_000
# The normalized names that pandas writes for an unnamed index, including the empty name.
_INDEX_COLUMN_PATTERN = re.compile(r"unnamed: \d+|index level \d+|")


@dataclass(frozen=True)
class FullTable:
    """Every named column of a file."""

    source_name: str
    string_table: StringTable
    other_column_names: list[str]
    """The columns besides the required ones, in file order."""
    number_parser: NumberParser

    def __len__(self) -> int:
        return len(self.string_table)

    def format_location(self, row_index: int) -> str:
        return f"{self.source_name}, {self.string_table.format_position(row_index)}"

    def get_required_strings(self, column_name: str) -> list[str]:
        """Return the cells of a column. Raise `UserError` if one is empty."""
        valid_mask = self.string_table.get_valid_mask(column_name)
        if not valid_mask.all():
            location = self.format_location(int(valid_mask.argmin()))
            raise UserError(f"{location}: '{column_name}' is empty. Fill it in, or remove the row.")
        return self.string_table.table[column_name].to_pylist()

    def parse_numbers(
        self, column_names: list[str], *, skip_text_columns: bool = False
    ) -> dict[str, np.ndarray]:
        """Return the `[row_count]` values of each column, with NaN for missing values.

        A cell that is not a number raises `UserError`, unless `skip_text_columns` is true and at least half
        of the column's values are text. That column is then omitted from the result, like one of dates.
        """
        numeric_columns = {}
        for name, values in self.number_parser.parse_columns(self.string_table, column_names).items():
            if skip_text_columns and compute_date_serial_mask(self.string_table.table[name], name).any():
                continue
            if np.isnan(values).any():
                invalid_mask = np.isnan(values) & ~compute_missing_mask(self.string_table.table[name])
                if skip_text_columns and invalid_mask.sum() >= np.isfinite(values).sum():
                    continue
                if invalid_mask.any():
                    raise self._build_invalid_number_error(name, int(invalid_mask.argmax()))
            numeric_columns[name] = values
        return numeric_columns

    def _build_invalid_number_error(self, column_name: str, row_index: int) -> UserError:
        return UserError(
            f"{self.format_location(row_index)}: '{column_name}' is "
            f"{self.string_table.quote_cell(column_name, row_index)}, which is not a number. Correct the "
            "cell, or leave it empty."
        )


def read_all_columns(path: Path, required_column_names: list[str], options: FileOptions) -> FullTable:
    """Read every named column of the file at `path`, and log the reader's notes.

    The required columns are keyed by `required_column_names`, however the file spells them.
    """
    data_file = DataFile(file=str(path), **options.model_dump(include=set(FileOptions.model_fields)))
    required_keys = set(map(normalize_column_name, required_column_names))
    other_column_names = []
    for name in _scan_column_names(data_file, required_column_names):
        key = normalize_column_name(name)
        if key not in required_keys and not _INDEX_COLUMN_PATTERN.fullmatch(key):
            other_column_names.append(name)

    context = ReadContext(str(path), [*required_column_names, *other_column_names])
    string_table = StringTable.concatenate(list(read_table(data_file, context)))
    for note in context.notes:
        logger.info("Note: %s.", note)
    return FullTable(str(path), string_table, other_column_names, NumberParser(context, options.decimal))


def _scan_column_names(data_file: DataFile, required_column_names: list[str]) -> list[str]:
    """Return all column names, and validate the table's size. Any JSON record can introduce a column."""
    context = ReadContext(data_file.file, required_column_names)
    row_count = 0
    for chunk in read_table(data_file, context):
        row_count += len(chunk)
        if row_count * len(context.header_names) > MAX_CELL_COUNT:
            raise UserError(
                f"{data_file.file} has more than the limit of {MAX_CELL_COUNT:,} cells. Remove columns or "
                "rows."
            )
    if not row_count:
        raise UserError(f"{data_file.file} has no rows. It needs a header and at least one row.")
    return list(context.header_names)
