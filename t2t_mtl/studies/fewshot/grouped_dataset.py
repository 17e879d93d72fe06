"""Tabular few-shot data: features, targets and the group of each row."""

import logging
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import numpy as np

from t2t_mtl.config.transfer import TableSettings
from t2t_mtl.data.tables.full_table import FullTable, read_all_columns
from t2t_mtl.data.tables.strings import format_names, normalize_column_name, normalize_text
from t2t_mtl.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupedDataset:
    """The rows of one target, in file order."""

    features: np.ndarray
    """`[row_count, feature_count]`, with NaN for missing values."""
    targets: np.ndarray
    """`[row_count]`"""
    groups: np.ndarray
    """`[row_count]` group names."""

    def __len__(self) -> int:
        return len(self.groups)

    def select_rows(self, selector: np.ndarray) -> Self:
        """Return the rows at `selector`, which holds row indices or a row mask."""
        return type(self)(self.features[selector], self.targets[selector], self.groups[selector])

    def count_rows_by_group(self) -> dict[str, int]:
        return dict(Counter(self.groups.tolist()))


@dataclass(frozen=True)
class GroupedTable:
    """All rows of the input files, with any number of target columns."""

    features: np.ndarray
    target_columns: dict[str, np.ndarray]
    groups: np.ndarray

    def build_dataset(self, target_name: str) -> GroupedDataset:
        """Return the rows that have a value in the column `target_name`."""
        targets = self.target_columns[target_name]
        return GroupedDataset(self.features, targets, self.groups).select_rows(np.isfinite(targets))


def read_grouped_table(settings: TableSettings) -> GroupedTable:
    """Read `settings.table`, joined with `settings.responses` on the id column if that is set."""
    assert settings.table is not None
    assert settings.group is not None
    id_columns = [settings.id] if settings.id else []
    named_columns = [*id_columns, settings.group, *settings.target]
    if len(set(map(normalize_column_name, named_columns))) < len(named_columns):
        raise UserError("--id, --group and --target must name different columns.")

    target_names = settings.target
    non_feature_columns = list(settings.target)
    if settings.responses:
        assert settings.id is not None
        table = read_all_columns(settings.table, [settings.id, settings.group], settings)
        target_table = read_all_columns(settings.responses, [settings.id, *settings.target], settings)
        target_row_indices = _join_tables(table, target_table, settings.id)
        # A response column that the feature table repeats must not become a feature.
        non_feature_columns += target_table.other_column_names
        if not target_names:
            table_columns = set(map(normalize_column_name, [settings.group, *table.other_column_names]))
            target_names = [
                name
                for name in target_table.other_column_names
                if normalize_column_name(name) not in table_columns
            ]
    else:
        table = read_all_columns(settings.table, named_columns, settings)
        target_table = table
        target_row_indices = np.arange(len(table))
        if settings.id:
            _index_rows_by_id(table, settings.id)  # Rejects duplicate ids.

    target_columns = target_table.parse_numbers(target_names, skip_text_columns=not settings.target)
    if not target_columns:
        raise UserError(f"{target_table.source_name} has no numeric column to predict. Pass --target.")
    groups = _parse_groups(table, settings.group)
    return GroupedTable(
        features=_parse_features(table, settings.features, non_feature_columns),
        target_columns={name: values[target_row_indices] for name, values in target_columns.items()},
        groups=groups,
    )


def _parse_groups(table: FullTable, group_column: str) -> np.ndarray:
    """Return each row's group. Names that normalize to the same text take their first spelling."""
    spellings: dict[str, str] = {}
    names = table.get_required_strings(group_column)
    return np.array([spellings.setdefault(normalize_text(name), name) for name in names])


def _index_rows_by_id(table: FullTable, id_column: str) -> dict[str, int]:
    """Return the row index of each normalized id, in row order."""
    row_indices: dict[str, int] = {}
    for row_index, row_id in enumerate(table.get_required_strings(id_column)):
        first_row_index = row_indices.setdefault(normalize_text(row_id), row_index)
        if first_row_index != row_index:
            raise UserError(
                f"{table.format_location(row_index)}: the id '{row_id}' duplicates "
                f"{table.string_table.format_position(first_row_index)}. Remove one of the rows."
            )
    return row_indices


def _join_tables(table: FullTable, target_table: FullTable, id_column: str) -> np.ndarray:
    """Return, for each row of `table`, the index of the row of `target_table` with the same id."""
    row_indices = _index_rows_by_id(table, id_column)
    target_row_indices = _index_rows_by_id(target_table, id_column)
    for left_table, left_indices, right_table, right_indices in [
        (table, row_indices, target_table, target_row_indices),
        (target_table, target_row_indices, table, row_indices),
    ]:
        unmatched_indices = [index for row_id, index in left_indices.items() if row_id not in right_indices]
        if unmatched_indices:
            first_index, *other_indices = unmatched_indices
            suffix = f", and neither are {len(other_indices)} more" if other_indices else ""
            raise UserError(
                f"{left_table.format_location(first_index)}: the id "
                f"{left_table.string_table.quote_cell(id_column, first_index)} is not in "
                f"{right_table.source_name}{suffix}. Both files must have the same ids; a response may be "
                "empty."
            )
    return np.array([target_row_indices[row_id] for row_id in row_indices])


def _match_columns(table: FullTable, column_names: list[str], patterns: list[str]) -> list[str]:
    """Return the `column_names` that match any of `patterns`, each of which is a name or a glob."""
    matched_names: set[str] = set()
    for pattern in patterns:
        matches = {
            name
            for name in column_names
            if normalize_column_name(name) == normalize_column_name(pattern)
            or fnmatchcase(normalize_text(name), normalize_text(pattern))
        }
        if not matches:
            raise UserError(
                f"No column of {table.source_name} matches --features {pattern}. The available columns are "
                f"{format_names(column_names)}."
            )
        matched_names |= matches
    return [name for name in column_names if name in matched_names]


def _parse_features(table: FullTable, patterns: list[str], excluded_columns: list[str]) -> np.ndarray:
    """Return the `[row_count, feature_count]` columns that match `patterns`, or else all numeric ones."""
    excluded_names = set(map(normalize_column_name, excluded_columns))
    names = [name for name in table.other_column_names if normalize_column_name(name) not in excluded_names]
    if patterns:
        names = _match_columns(table, names, patterns)
    columns = table.parse_numbers(names, skip_text_columns=not patterns)
    if skipped_names := [name for name in names if name not in columns]:
        logger.info(
            "Note: these columns are not numeric, so are not features: %s.", format_names(skipped_names)
        )
    if not columns:
        raise UserError(f"{table.source_name} has no numeric feature column. Add at least one.")
    feature_names = list(columns)
    logger.info("%s features, from '%s' to '%s'.", f"{len(columns):,}", feature_names[0], feature_names[-1])
    # Sorted by name, so that the file's column order does not affect any random sampling.
    return np.column_stack([columns[name] for name in sorted(columns, key=normalize_column_name)])
