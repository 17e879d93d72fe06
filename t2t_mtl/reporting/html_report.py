"""The `report` command."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from t2t_mtl.config.studies import ComparisonSettings, LeaderboardConfig, ReportConfig
from t2t_mtl.errors import UserError
from t2t_mtl.output_guard import open_output_path, validate_output_path
from t2t_mtl.progress import track_progress
from t2t_mtl.reporting.cells import DisplayTable
from t2t_mtl.reporting.confusion_plots import iterate_confusion_plots
from t2t_mtl.reporting.data_tables import build_audit_table, build_error_table
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.html_format import render_template
from t2t_mtl.reporting.leaderboard import DEFAULT_TABLE_NAMES, Leaderboard, build_leaderboard
from t2t_mtl.reporting.plot_context import MAX_PLOTTED_METHOD_COUNT, Plot, PlotContext, assign_series_indices
from t2t_mtl.reporting.plot_style import DPI, export_figure, use_plot_style
from t2t_mtl.reporting.run_files import read_audit, read_error_examples
from t2t_mtl.reporting.run_plots import iterate_run_plots
from t2t_mtl.reporting.score_plots import iterate_score_plots
from t2t_mtl.runs.directory import Run

_COMMAND_NAME = "report"
_MAX_TITLE_NAME_COUNT = 3
_MAX_HEADING_NAME_COUNT = 10
_CSS_PIXELS_PER_INCH = 140
_ERROR_NOTE = (
    "For each task, the first seed's incorrect classes with the highest loss, or the other errors that lower "
    "its score the most."
)


@dataclass(frozen=True)
class _EmbeddedImage:
    title: str
    png_base64: str
    css_width: int


@dataclass(frozen=True)
class _Subsection:
    """One entry of the table of contents."""

    title: str
    note: str = ""
    table: DisplayTable | None = None
    images: list[_EmbeddedImage] = field(default_factory=list)
    collapsed_tables: list[DisplayTable] = field(default_factory=list)

    @property
    def has_content(self) -> bool:
        return bool((self.table and self.table.rows) or self.images or self.collapsed_tables)


@dataclass(frozen=True)
class _Section:
    """The template's data for one comparison group."""

    title: str
    subsections: list[_Subsection]


def write_report(config: ReportConfig) -> Path:
    """Write a self-contained HTML page without scripts to `config.output`, and return that path."""
    if config.output.suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"--output must end in .html, because the report is an HTML page. Got {config.output}."
        )
    validate_output_path(config.output, _COMMAND_NAME)
    settings = {name: getattr(config, name) for name in ComparisonSettings.model_fields}
    leaderboard = build_leaderboard(LeaderboardConfig(**settings))
    sections = []
    with track_progress("Plotting", len(leaderboard.groups)) as progress_bar, use_plot_style():
        for group_index in range(len(leaderboard.groups)):
            sections.append(_SectionBuilder(leaderboard, group_index, config.figures).build_section())
            progress_bar.advance()
    title = _join_names([directory.name for directory in config.folders], _MAX_TITLE_NAME_COUNT)
    html = render_template("report.html", title=title, sections=sections, warnings=leaderboard.warnings)
    with open_output_path(config.output, _COMMAND_NAME) as temporary_path:
        temporary_path.write_bytes(html.encode())
    return config.output


def _join_names(names: list[str], max_count: int) -> str:
    return ", ".join(names if len(names) <= max_count else [*names[:max_count], "..."])


def _list_first_seed_runs(entry: LeaderboardEntry) -> list[Run]:
    return [seed_group.first_result.run for seed_group in entry.method.seed_groups]


class _SectionBuilder:
    def __init__(self, leaderboard: Leaderboard, group_index: int, figure_directory: Path | None):
        self._leaderboard = leaderboard
        self._group_index = group_index
        self._figure_directory = figure_directory
        self._context = PlotContext(
            group=leaderboard.groups[group_index],
            series_indices=assign_series_indices(leaderboard.groups),
            cell_format=leaderboard.config.cell,
            reader=leaderboard.reader,
        )

    def build_section(self) -> _Section:
        context = self._context
        group = context.group
        result_tables = self._leaderboard.build_tables(self._group_index, DEFAULT_TABLE_NAMES)
        plot_note = ""
        if len(group.entries) > MAX_PLOTTED_METHOD_COUNT:
            plot_note = f"Only the {MAX_PLOTTED_METHOD_COUNT} best methods are included."
        subsections = [
            *(_Subsection(table.heading, table=table) for table in result_tables),
            _Subsection(
                "Plots",
                plot_note,
                images=self._render_plots(chain(iterate_score_plots(context), iterate_run_plots(context))),
            ),
            _Subsection(
                "Confusion matrices and classes",
                plot_note,
                images=self._render_plots(iterate_confusion_plots(context)),
                collapsed_tables=self._build_class_tables(),
            ),
            _Subsection("Audit", table=self._build_audit_table()),
            _Subsection("Highest-loss errors", _ERROR_NOTE, collapsed_tables=self._build_error_tables()),
        ]
        title = _join_names(list(group.display_names.values()), _MAX_HEADING_NAME_COUNT)
        return _Section(title, [subsection for subsection in subsections if subsection.has_content])

    def _render_plots(self, plots: Iterable[Plot]) -> list[_EmbeddedImage]:
        """Return `plots` as images, and export them if there is a figure directory."""
        file_prefix = f"table-{self._group_index + 1}-" if len(self._leaderboard.groups) > 1 else ""
        images = []
        for file_stem, title, figure in plots:
            buffer = io.BytesIO()
            figure.savefig(buffer, format="png", dpi=DPI)
            css_width = round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
            images.append(_EmbeddedImage(title, base64.b64encode(buffer.getvalue()).decode(), css_width))
            if self._figure_directory is not None:
                # The layout is already computed.
                figure.set_layout_engine("none")
                export_figure(figure, self._figure_directory, file_prefix + file_stem)
        return images

    def _build_class_tables(self) -> list[DisplayTable]:
        """Return the tables of the plotted methods, because each method's predictions have to be read."""
        group = self._context.group
        plotted_group = replace(group, entries=group.entries[:MAX_PLOTTED_METHOD_COUNT])
        leaderboard = replace(self._leaderboard, groups=[plotted_group])
        return leaderboard.build_tables(0, ["classes", "confusion"])

    def _build_error_tables(self) -> list[DisplayTable]:
        split = self._leaderboard.config.split
        tables = []
        for entry in self._context.entries:
            error_examples = [
                example
                for run in _list_first_seed_runs(entry)
                for example in self._context.reader.read_content(run, read_error_examples) or []
                if example["split"] == split and example["task"] in entry.task_names
            ]
            if error_examples:
                tables.append(build_error_table(entry.method.name, error_examples))
        return tables

    def _build_audit_table(self) -> DisplayTable | None:
        """Return the audit of the first method that has one."""
        for entry in self._context.entries:
            records = [
                record
                for run in _list_first_seed_runs(entry)
                for record in self._context.reader.read_content(run, read_audit) or []
                if record["task"] in entry.task_names
            ]
            if records:
                return build_audit_table(records)
        return None
