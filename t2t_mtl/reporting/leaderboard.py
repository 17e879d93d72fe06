"""The `leaderboard` command."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from t2t_mtl.config.studies import LeaderboardConfig, TableFormat, TableName
from t2t_mtl.errors import UserError
from t2t_mtl.reporting import class_tables, conflict_tables, study_tables, tables
from t2t_mtl.reporting.ablation import find_ablations
from t2t_mtl.reporting.cells import DisplayTable
from t2t_mtl.reporting.latex_format import format_latex
from t2t_mtl.reporting.ranking import ComparisonGroup, build_comparison_groups
from t2t_mtl.reporting.records import flatten_record, iterate_ablation_records, iterate_method_records
from t2t_mtl.reporting.run_files import RunFileReader
from t2t_mtl.reporting.table_context import TableContext
from t2t_mtl.reporting.table_formats import format_csv, format_markdown
from t2t_mtl.runs.discovery import load_results
from t2t_mtl.runs.grouping import find_methods
from t2t_mtl.runs.schema import JsonObject

if TYPE_CHECKING:
    import pandas

logger = logging.getLogger(__name__)


class _TableSpec(NamedTuple):
    build_tables: Callable[[TableContext], Iterator[DisplayTable]]
    requirement: str = ""
    """What the runs need to have this table."""
    is_default: bool = True


_TABLE_SPECS: dict[TableName, _TableSpec] = {
    "scores": _TableSpec(tables.build_score_tables),
    "templates": _TableSpec(
        tables.build_template_tables, "runs with --prompt-style multiprompt and --eval-templates all"
    ),
    "differences": _TableSpec(tables.build_difference_tables),
    "transfer": _TableSpec(
        tables.build_transfer_tables, "matched single-task runs, as from `baselines: true` in a study file"
    ),
    "forgetting": _TableSpec(
        study_tables.build_forgetting_tables, "a study with `stages`, whose last stage omits an earlier task"
    ),
    "tuning": _TableSpec(study_tables.build_tuning_tables, "a study with `tune`"),
    "conflict": _TableSpec(
        conflict_tables.build_conflict_tables, "runs of several tasks with --conflict-every"
    ),
    "invalid": _TableSpec(tables.build_invalid_output_tables, "runs with invalid outputs"),
    "ablation": _TableSpec(
        tables.build_ablation_tables, "two comparable methods that differ only in prompt_style or label_style"
    ),
    "classes": _TableSpec(
        class_tables.build_class_tables,
        "the predictions.jsonl of a classification, multiple-choice, multi-label or tagging task",
        is_default=False,
    ),
    "confusion": _TableSpec(
        class_tables.build_confusion_tables,
        "the predictions.jsonl of a classification, multiple-choice or tagging task",
        is_default=False,
    ),
}
DEFAULT_TABLE_NAMES = [name for name, spec in _TABLE_SPECS.items() if spec.is_default]


@dataclass(frozen=True, repr=False)
class Leaderboard:
    """Ranked methods. `str(leaderboard)` renders them in `config.format`, and a notebook as HTML."""

    config: LeaderboardConfig
    groups: list[ComparisonGroup]
    warnings: list[str]
    """One message for each run that was skipped or is inconsistent, and for each damaged file."""
    reader: RunFileReader

    @property
    def has_tuning(self) -> bool:
        """Whether dev scores chose among methods that differ only in hyperparameters."""
        return any(entry.tuning_outcome for group in self.groups for entry in group.entries)

    def drop_rejected_methods(self) -> "Leaderboard":
        """Return the leaderboard of the methods that did not lose a choice on dev."""
        entries = [entry for group in self.groups for entry in group.entries]
        methods = [entry.method for entry in entries if entry.tuning_outcome != "rejected"]
        return replace(self, groups=build_comparison_groups(methods))

    @property
    def table_name(self) -> TableName | None:
        """The only table to show, if `config` selects one."""
        return "ablation" if self.config.ablation else self.config.table

    def build_tables(self, group_index: int, table_names: list[TableName]) -> list[DisplayTable]:
        """Return those of the named tables that have rows in one comparison group."""
        context = TableContext(
            group=self.groups[group_index],
            table_number=group_index + 1 if len(self.groups) > 1 else None,
            cell_format=self.config.cell,
            reader=self.reader,
        )
        return [
            table for name in table_names for table in _TABLE_SPECS[name].build_tables(context) if table.rows
        ]

    @cached_property
    def tables(self) -> list[DisplayTable]:
        """The tables that `config` selects, of all groups."""
        table_names = DEFAULT_TABLE_NAMES if self.table_name is None else [self.table_name]
        return [table for index in range(len(self.groups)) for table in self.build_tables(index, table_names)]

    @cached_property
    def records(self) -> list[JsonObject]:
        """The JSON output: a record per method or, if `config` selects another table, per row of that."""
        if self.table_name in (None, "scores"):
            return list(iterate_method_records(self.groups))
        if self.table_name == "ablation":
            ablations = [ablation for group in self.groups for ablation in find_ablations(group)]
            return list(iterate_ablation_records(ablations))
        return [record for table in self.tables for record in table.list_records()]

    def dataframe(self) -> "pandas.DataFrame":
        """Return `records` with the columns of the CSV format."""
        import pandas

        return pandas.DataFrame([flatten_record(record) for record in self.records])

    def render_text(self, table_format: TableFormat) -> str:
        if table_format == "json":
            return json.dumps(self.records, indent=1, allow_nan=False) + "\n"
        if table_format == "csv":
            return format_csv([flatten_record(record) for record in self.records])
        return "\n".join(map(format_latex if table_format == "latex" else format_markdown, self.tables))

    def __repr__(self) -> str:
        return self.render_text(self.config.format)

    def _repr_html_(self) -> str:
        from t2t_mtl.reporting.html_format import render_template  # Imports jinja2.

        return render_template("tables.html", tables=self.tables)


def build_leaderboard(config: LeaderboardConfig) -> Leaderboard:
    """Rank the finished runs under `config.folders` by their scores on `config.split`."""
    if config.ablation and config.table not in (None, "ablation"):
        raise UserError(f"--ablation and --table {config.table} select different tables. Omit one.")
    results, warnings = load_results(config.folders, config.split, config.metric)
    for warning in warnings:
        logger.warning("%s", warning)
    groups = build_comparison_groups(find_methods(results))
    leaderboard = Leaderboard(config, groups, warnings, RunFileReader(warnings))
    if leaderboard.table_name and not leaderboard.tables:
        requirement = _TABLE_SPECS[leaderboard.table_name].requirement
        flag = "--ablation" if config.ablation else "--table"
        raise UserError(f"The table {leaderboard.table_name} needs {requirement}. Omit {flag}.")
    return leaderboard
