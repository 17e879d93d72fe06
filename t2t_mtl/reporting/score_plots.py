"""Plots with a position for each task: scores, transfer, forgetting and scores by template."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from t2t_mtl.metrics.confidence_intervals import Estimate
from t2t_mtl.metrics.primary_metric import PrimaryMetric
from t2t_mtl.metrics.registry import PERCENT_UNIT
from t2t_mtl.metrics.template_spread import TemplateSpread
from t2t_mtl.reporting.captions import INTERVAL_TEXT
from t2t_mtl.reporting.contrasts import Score
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.plot_context import Plot, PlotContext, finish_plot
from t2t_mtl.reporting.plot_style import (
    MAX_TICK_LABEL_LENGTH,
    compute_error_bar,
    create_subplots,
    share_y_scales,
    truncate_label,
)
from t2t_mtl.reporting.template_scores import compute_template_spreads
from t2t_mtl.runs.grouping import group_by

_MAX_COLUMNS_PER_PANEL = 12
_MAX_NARROW_COLUMN_COUNT = 5
_MAX_NARROW_MARK_COUNT = 24
_MAX_PANELS_PER_ROW = 3
_PANEL_HEIGHT_INCHES = 2.1
# The fraction of the distance between two columns that the marks of one span at most.
_COLUMN_SPAN = 0.76
_MAX_MARK_DISTANCE = 0.25
_TICK_CHARACTERS_PER_INCH = 14
_ERROR_BAR_NOTES = {
    "interval": f"Error bars: {INTERVAL_TEXT}.",
    "mean-std": "Error bars: one standard deviation over seeds.",
}


class _Column[ValueT](NamedTuple):
    """One position on the x axis."""

    label: str
    metric: PrimaryMetric
    values: Mapping[LeaderboardEntry, ValueT | None]
    is_average: bool = False


class _Mark(NamedTuple):
    axes: Axes
    position: float
    width: float
    style: dict[str, Any]


def describe_scale(metrics: list[PrimaryMetric], *, is_difference: bool = False) -> str:
    """Return the axis label of scores in `metrics`, which have one unit, or of their differences."""
    labels = {metric.label for metric in metrics}
    label = truncate_label(labels.pop(), 2 * MAX_TICK_LABEL_LENGTH) if len(labels) == 1 else "score"
    if metrics[0].unit == PERCENT_UNIT:
        if is_difference:
            return f"{label} (points)"
        # A score that can be negative, such as a correlation, is not a percentage.
        can_be_negative = any(metric.bounds[0] < 0 for metric in metrics)
        return f"{label} (\N{MULTIPLICATION SIGN} 100)" if can_be_negative else f"{label} (%)"
    return f"{label} (lower is better)" if metrics[0].higher_is_better is False else label


def iterate_score_plots(context: PlotContext) -> Iterator[Plot]:
    group = context.group
    entries = context.entries
    metrics = group.best_entry.metrics
    note = _ERROR_BAR_NOTES[context.cell_format]

    def draw_score(mark: _Mark, score: Score) -> None:
        estimate = score.estimate
        if context.cell_format == "mean-std":
            deviation = score.standard_deviation or 0.0
            estimate = Estimate(estimate.mean, estimate.mean - deviation, estimate.mean + deviation)
        style: dict[str, Any] = mark.style | {"linestyle": ""}
        mark.axes.errorbar(
            [mark.position], [estimate.mean], compute_error_bar(estimate), elinewidth=0.8, **style
        )

    def list_columns(
        get_average: Callable[[LeaderboardEntry], Score | None],
        get_scores: Callable[[LeaderboardEntry], Mapping[str, Score]],
    ) -> list[_Column[Score]]:
        columns = [
            _Column(label, metrics[name], {entry: get_scores(entry).get(name) for entry in entries})
            for name, label in group.display_names.items()
        ]
        if not group.shows_average:
            return columns
        averages = {entry: get_average(entry) for entry in entries}
        return [
            _Column(group.best_entry.average_label, columns[0].metric, averages, is_average=True),
            *columns,
        ]

    score_columns = list_columns(lambda entry: entry.average, lambda entry: entry.scores)
    if figure := _plot_columns(context, score_columns, draw_score):
        yield finish_plot("scores", "Scores", figure, f"Means. {note}")
    if figure := _plot_columns(context, _list_template_columns(context), _draw_template_scores):
        template_note = "Each point is one template's mean over seeds. Box: median and interquartile range."
        yield finish_plot("templates", "Scores by template", figure, template_note)
    transfer_columns = list_columns(lambda entry: entry.average_transfer, lambda entry: entry.transfer)
    if figure := _plot_columns(context, transfer_columns, draw_score, difference_label="transfer"):
        yield finish_plot("transfer-by-task", "Transfer", figure, f"Method minus single-task. {note}")
    if figure := _plot_columns(
        context, _list_forgetting_columns(context), draw_score, difference_label="change"
    ):
        yield finish_plot("forgetting", "Forgetting", figure, f"After the last stage minus before. {note}")


def _list_template_columns(context: PlotContext) -> list[_Column[TemplateSpread]]:
    spreads_by_entry = {entry: compute_template_spreads(entry) for entry in context.entries}
    metrics = context.group.best_entry.metrics
    return [
        _Column(
            label, metrics[name], {entry: spreads.get(name) for entry, spreads in spreads_by_entry.items()}
        )
        for name, label in context.group.display_names.items()
    ]


def _list_forgetting_columns(context: PlotContext) -> list[_Column[Score]]:
    differences: dict[tuple[str, PrimaryMetric], dict[LeaderboardEntry, Score]] = {}
    for entry in context.entries:
        for change in entry.forgetting:
            label = change.format_label(context.group.get_display_name)
            differences.setdefault((label, change.metric), {})[entry] = change.difference
    return [_Column(label, metric, values) for (label, metric), values in differences.items()]


def _draw_template_scores(mark: _Mark, spread: TemplateSpread) -> None:
    first_quartile, median, third_quartile = spread.quartiles
    half_width = 0.4 * mark.width
    color = mark.style["color"]
    edges = [mark.position - half_width, mark.position + half_width]
    mark.axes.fill_between(edges, first_quartile, third_quartile, color=color, alpha=0.2, linewidth=0)
    mark.axes.plot(edges, [median, median], color=color, linewidth=1.4, solid_capstyle="butt")
    # Evenly spaced offsets keep equal scores apart, and the figure reproducible.
    offsets = np.linspace(-half_width, half_width, len(spread.scores) + 2)[1:-1]
    style: dict[str, Any] = mark.style | {"linestyle": "", "markersize": 2.2, "markeredgewidth": 0.4}
    mark.axes.plot(mark.position + offsets, spread.scores, **style)


def _plot_columns[ValueT](
    context: PlotContext,
    columns: list[_Column[ValueT]],
    draw_value: Callable[[_Mark, ValueT], None],
    difference_label: str | None = None,
) -> Figure | None:
    """Draw the methods side by side in each column. Columns with one unit have one scale.

    With a `difference_label`, the values are differences of scores. Return None if there is no value.
    """
    columns = [column for column in columns if any(column.values.values())]
    if not columns:
        return None
    entries = [entry for entry in context.entries if any(column.values.get(entry) for column in columns)]
    column_batches = [
        batch
        for unit_columns in group_by(columns, lambda column: column.metric.unit or column.label)
        for batch in batched(unit_columns, _compute_batch_size(len(unit_columns)))
    ]
    is_narrow = (
        len(columns) <= _MAX_NARROW_COLUMN_COUNT and len(columns) * len(entries) <= _MAX_NARROW_MARK_COUNT
    )
    is_single_row = len(columns) <= _MAX_COLUMNS_PER_PANEL
    panels_per_row = _MAX_PANELS_PER_ROW if is_single_row or len(column_batches) == len(columns) else 1
    figure, panels = create_subplots(
        len(column_batches),
        panel_height=_PANEL_HEIGHT_INCHES,
        max_column_count=panels_per_row,
        is_narrow=is_narrow and len(column_batches) == 1,
    )
    mark_width = min(_MAX_MARK_DISTANCE, _COLUMN_SPAN / len(entries))
    panel_width = figure.get_figwidth() / min(panels_per_row, len(panels))
    for axes, batch in zip(panels, column_batches, strict=True):
        for entry_index, entry in enumerate(entries):
            offset = (entry_index - (len(entries) - 1) / 2) * mark_width
            for column_index, column in enumerate(batch):
                if value := column.values.get(entry):
                    draw_value(
                        _Mark(axes, column_index + offset, mark_width, context.get_style(entry)), value
                    )
        _label_columns(axes, list(batch), panel_width)
        metrics = [column.metric for column in batch]
        scale_label = describe_scale(metrics, is_difference=bool(difference_label))
        axes.set_ylabel(scale_label)
        if difference_label:
            axes.axhline(0, color="black", linewidth=0.6)
            axes.set_ylabel(f"{difference_label} in {scale_label}")
    share_y_scales(panels, [batch[0].metric.unit for batch in column_batches])
    return figure


def _compute_batch_size(column_count: int) -> int:
    """Return the size that divides `column_count` columns evenly among the fewest panels."""
    return math.ceil(column_count / math.ceil(column_count / _MAX_COLUMNS_PER_PANEL))


def _label_columns(axes: Axes, columns: list[_Column[Any]], panel_width: float) -> None:
    """Name each column, with its metric unless the y axis names it."""
    has_common_metric = len({column.metric.label for column in columns}) == 1
    line_lists = [
        [column.label] if has_common_metric or column.is_average else [column.label, column.metric.label]
        for column in columns
    ]
    labels = [
        "\n".join(truncate_label(line, MAX_TICK_LABEL_LENGTH) for line in lines) for lines in line_lists
    ]
    max_line_length = max(len(line) for label in labels for line in label.splitlines())
    is_crowded = max_line_length * len(columns) > panel_width * _TICK_CHARACTERS_PER_INCH
    text_options: dict[str, Any] = (
        {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    )
    axes.set_xticks(range(len(columns)), labels, **text_options)
    axes.set(xlabel="task", xlim=(-0.5, len(columns) - 0.5))
    axes.tick_params(axis="x", length=0)
    axes.grid(axis="y", color="#e5e5e5", linewidth=0.5)
    for column_index in range(1, len(columns), 2):
        axes.axvspan(column_index - 0.5, column_index + 0.5, color="#f4f4f4", linewidth=0, zorder=0)
    axes.set_axisbelow(True)
