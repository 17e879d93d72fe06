"""The affinity table: `target`, `sources` joined by `+`, `affinity`, and optional `gain` and `quality`."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from t2t_mtl.atomic_write import write_text
from t2t_mtl.config.settings import FileOptions
from t2t_mtl.data.tables.full_table import FullTable, read_all_columns
from t2t_mtl.data.tables.strings import normalize_column_name, normalize_text
from t2t_mtl.errors import UserError
from t2t_mtl.reporting.table_formats import format_csv
from t2t_mtl.studies.taskonomy.integer_program import WIN_RATE_NAMES, Transfer

MAX_TRANSFER_COUNT = 100_000
SOURCE_SEPARATOR = "+"
# The number of significant digits with which every float64 round-trips through text.
_ROUND_TRIP_DIGITS = 17


def write_affinities(path: Path, transfers: list[Transfer]) -> None:
    rows = [asdict(transfer) | {"sources": SOURCE_SEPARATOR.join(transfer.sources)} for transfer in transfers]
    write_text(path, format_csv(rows, significant_digits=_ROUND_TRIP_DIGITS))


def read_affinities(path: Path, options: FileOptions) -> list[Transfer]:
    """Read one transfer per row of the table at `path`.

    Task names that normalize to the same text are one task, which takes the first spelling in the file.
    """
    table = read_all_columns(path, ["target", "sources", "affinity"], options)
    if len(table) > MAX_TRANSFER_COUNT:
        raise UserError(
            f"{path} has {len(table):,} transfers, which exceeds the limit of {MAX_TRANSFER_COUNT:,}. "
            "Remove those with the lowest affinities."
        )
    score_columns = _parse_score_columns(table)
    spellings: dict[str, str] = {}

    def get_task_name(text: str) -> str:
        return spellings.setdefault(normalize_text(text), text.strip())

    first_row_indices: dict[tuple[str, ...], int] = {}
    transfers = []
    rows = zip(table.get_required_strings("target"), table.get_required_strings("sources"), strict=True)
    for row_index, (target_text, sources_text) in enumerate(rows):
        target = get_task_name(target_text)
        sources = tuple(sorted(map(get_task_name, sources_text.split(SOURCE_SEPARATOR))))
        if "" in sources or len(set(sources)) < len(sources):
            raise UserError(
                f"{table.format_location(row_index)}: the sources '{sources_text}' must be distinct task "
                f"names, joined by {SOURCE_SEPARATOR}."
            )
        first_row_index = first_row_indices.setdefault((target, *sources), row_index)
        if first_row_index != row_index:
            raise UserError(
                f"{table.format_location(row_index)}: the transfer from {sources_text} to {target} "
                f"duplicates {table.string_table.format_position(first_row_index)}. Remove one of them."
            )
        scores = {
            name: float(values[row_index])
            for name, values in score_columns.items()
            if np.isfinite(values[row_index])
        }
        transfers.append(Transfer(target, sources, **scores))
    return transfers


def _parse_score_columns(table: FullTable) -> dict[str, np.ndarray]:
    """Return the validated `affinity` column and any win rate columns, by normalized name."""
    table.get_required_strings("affinity")  # Rejects empty cells, which would parse as NaN.
    win_rate_column_names = [
        name for name in table.other_column_names if normalize_column_name(name) in WIN_RATE_NAMES
    ]
    parsed_columns = table.parse_numbers(["affinity", *win_rate_column_names])
    columns = {normalize_column_name(name): values for name, values in parsed_columns.items()}
    valid_mask = columns["affinity"] >= 0
    if not valid_mask.all():
        row_index = int(valid_mask.argmin())
        raise UserError(
            f"{table.format_location(row_index)}: the affinity is "
            f"{table.string_table.quote_cell('affinity', row_index)}. It must be a non-negative number."
        )
    return columns
