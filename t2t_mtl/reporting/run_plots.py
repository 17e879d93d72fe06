"""The plots of what a comparison group's runs recorded during training: curves and gradient conflict."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from t2t_mtl.reporting.captions import INTERVAL_TEXT, describe_model, format_method_label
from t2t_mtl.reporting.conflict_plots import HEAT_MAP_HEIGHT_INCHES, HEAT_MAP_NOTE, plot_cosine_matrices
from t2t_mtl.reporting.conflict_seeds import average_cosine_matrices, list_pair_values, read_last_records
from t2t_mtl.reporting.curves import Curve, extract_curve
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.plot_context import Plot, PlotContext, finish_plot
from t2t_mtl.reporting.plot_style import (
    MAX_TICK_LABEL_LENGTH,
    compute_error_bar,
    create_subplots,
    share_y_scales,
    truncate_label,
)
from t2t_mtl.reporting.run_files import read_conflict_records, read_log
from t2t_mtl.reporting.score_plots import describe_scale
from t2t_mtl.runs.schema import JsonObject

_MAX_HEAT_MAP_COUNT = 4
_MAX_TASK_TITLE_LENGTH = 26
_MAX_METHOD_TITLE_LENGTH = 32
_MARKERS_PER_CURVE = 6
_CONFLICT_COLUMNS = {
    "uncorrected": "conflict/cosine",
    "noise-corrected (defined pairs)": "conflict/cosine_corrected",
}
_ADAPTER_SUFFIX = "\nof LoRA adapter gradients"
_HEAT_MAP_INTERVAL_NOTE = "The interval is over seeds, or with one seed over small batches."
_RANGE_NOTE = "Lines: means over the seeds that reached each step. Bands and bars: their range."


@dataclass(frozen=True, kw_only=True)
class _CurvePanel:
    title: str
    y_label: str
    scale_key: Hashable
    """Panels with equal keys, other than None, have the same scale."""
    column_name: str
    """The column of the training log."""
    task_name: str | None = None
    """Selects the model of each method that was trained on this task. None selects all models."""
    uses_adapters: bool | None = None
    """Selects the methods that train adapters, or the others. None selects all methods."""


def iterate_run_plots(context: PlotContext) -> Iterator[Plot]:
    """Yield every plot for which the runs have data."""
    if figure := _plot_curves(context, _list_loss_panels(context), is_smoothed=True):
        note = f"{_RANGE_NOTE} Losses are means over windows of steps, and their unit depends on the family."
        yield finish_plot("loss", "Training loss", figure, note)
    if figure := _plot_curves(context, _list_dev_panels(context), is_smoothed=False):
        yield finish_plot("dev", "Dev scores during training", figure, _RANGE_NOTE)
    # The measurements belong to the trained tasks, whose section has them.
    if context.group.best_entry.is_held_out:
        return
    if figure := _plot_curves(context, _list_conflict_panels(), is_smoothed=False):
        note = f"The mean over pairs of task gradients. {_RANGE_NOTE}"
        yield finish_plot("conflict", "Gradient conflict during training", figure, note)
    if figure := _plot_heat_maps(context):
        note = f"Means over seeds of the last measurement: {HEAT_MAP_NOTE} {_HEAT_MAP_INTERVAL_NOTE}"
        yield finish_plot("cosines", "Gradient conflict by task pair", figure, note)
    if figure := _plot_transfer(context):
        note = f"Cosines are uncorrected means over measurements. Error bars: {INTERVAL_TEXT}."
        yield finish_plot("transfer", "Transfer against conflict", figure, note)


def _list_loss_panels(context: PlotContext) -> list[_CurvePanel]:
    definitions = {
        task_name: seed_group.first_result.provenance.task_definitions[task_name]
        for task_name, seed_group in context.group.best_entry.method.seed_groups_by_task.items()
    }
    return [
        _CurvePanel(
            title=truncate_label(display_name, _MAX_TASK_TITLE_LENGTH),
            y_label="training loss",
            scale_key=definitions[task_name]["kind"],
            column_name=f"{task_name}/loss",
            task_name=task_name,
        )
        for task_name, display_name in context.group.display_names.items()
    ]


def _list_dev_panels(context: PlotContext) -> list[_CurvePanel]:
    return [
        _CurvePanel(
            title=truncate_label(context.group.get_display_name(task_name), _MAX_TASK_TITLE_LENGTH),
            y_label=f"dev {describe_scale([metric])}",
            scale_key=metric.unit,
            column_name=f"{task_name}/dev/{metric.name}",
            task_name=task_name,
        )
        for task_name, metric in context.group.best_entry.metrics.items()
    ]


def _list_conflict_panels() -> list[_CurvePanel]:
    """Gradients of adapters have their own panels, because their cosines are not comparable with others."""
    return [
        _CurvePanel(
            title=title,
            y_label="cosine similarity" + (_ADAPTER_SUFFIX if uses_adapters else ""),
            scale_key=uses_adapters,
            column_name=column_name,
            uses_adapters=uses_adapters,
        )
        for uses_adapters in (False, True)
        for title, column_name in _CONFLICT_COLUMNS.items()
    ]


def _collect_curves(
    context: PlotContext, panel: _CurvePanel, *, is_smoothed: bool
) -> list[tuple[LeaderboardEntry, Curve]]:
    entry_curves = []
    for entry in context.entries:
        if panel.uses_adapters not in (None, entry.uses_adapters):
            continue
        seed_groups = entry.method.seed_groups
        if panel.task_name is not None:
            seed_groups = [entry.method.seed_groups_by_task[panel.task_name]]
        for seed_group in seed_groups:
            logs = [context.reader.read_content(result.run, read_log) or {} for result in seed_group.results]
            if curve := extract_curve(logs, panel.column_name, is_smoothed=is_smoothed):
                entry_curves.append((entry, curve))
    return entry_curves


def _plot_curves(context: PlotContext, panels: list[_CurvePanel], *, is_smoothed: bool) -> Figure | None:
    """Draw each of `panels` that has data. Return None if none has any."""
    curves_by_panel = {
        panel: entry_curves
        for panel in panels
        if (entry_curves := _collect_curves(context, panel, is_smoothed=is_smoothed))
    }
    if not curves_by_panel:
        return None
    last_step = max(curve.steps[-1] for entry_curves in curves_by_panel.values() for _, curve in entry_curves)
    has_task_panels = all(panel.task_name for panel in panels)
    figure, axes_list = create_subplots(len(curves_by_panel), max_column_count=4 if has_task_panels else 2)
    for axes, (panel, entry_curves) in zip(axes_list, curves_by_panel.items(), strict=True):
        for entry, curve in entry_curves:
            _draw_curve(axes, curve, context.get_style(entry), is_baseline=entry.method.is_baseline)
        axes.set(title=panel.title, xlabel="step", ylabel=panel.y_label, xlim=(0, 1.04 * max(1, last_step)))
        axes.xaxis.set_major_locator(MaxNLocator(nbins=4, integer=True))
    share_y_scales(axes_list, [panel.scale_key for panel in curves_by_panel])
    return figure


def _draw_curve(axes: Axes, curve: Curve, style: dict[str, Any], *, is_baseline: bool) -> None:
    marker_interval = max(1, len(curve.steps) // _MARKERS_PER_CURVE)
    # A baseline's markers are between those of its method, whose curve is often close.
    first_marker_index = marker_interval // 2 if is_baseline else 0
    means = np.nanmean(curve.values, axis=0)
    axes.plot(curve.steps, means, markevery=(first_marker_index, marker_interval), **style)
    minima = np.nanmin(curve.values, axis=0)
    maxima = np.nanmax(curve.values, axis=0)
    if len(curve.steps) == 1:
        axes.vlines(curve.steps, minima, maxima, colors=style["color"], alpha=0.5)
    else:
        axes.fill_between(curve.steps, minima, maxima, color=style["color"], alpha=0.12, linewidth=0)


def _plot_heat_maps(context: PlotContext) -> Figure | None:
    group = context.group
    records_by_title: dict[str, JsonObject] = {}
    for entry in context.entries:
        for seed_group in entry.method.seed_groups:
            records = read_last_records(seed_group, context.reader)
            if records and len(records_by_title) < _MAX_HEAT_MAP_COUNT:
                records_by_title[describe_model(group, entry, seed_group)] = average_cosine_matrices(records)
    if not records_by_title:
        return None
    last_records = list(records_by_title.values())
    figure, panels = create_subplots(
        len(last_records), panel_height=HEAT_MAP_HEIGHT_INCHES, max_column_count=2
    )
    task_label_lists = [list(map(group.get_display_name, record["tasks"])) for record in last_records]
    plot_cosine_matrices(panels, last_records, task_label_lists)
    for axes, title in zip(panels, records_by_title, strict=True):
        axes.set_title(f"{truncate_label(title, _MAX_METHOD_TITLE_LENGTH)}\n{axes.get_title()}")
    return figure


def _plot_transfer(context: PlotContext) -> Figure | None:
    cosines_by_entry = {
        entry: mean_cosines
        for entry in context.entries
        if entry.has_common_scale and (mean_cosines := _compute_mean_cosines(context, entry))
    }
    if not cosines_by_entry:
        return None
    figure, panels = create_subplots(len(cosines_by_entry), panel_height=2.4, max_column_count=3)
    for axes in panels[1:]:
        axes.sharex(panels[0])
        axes.sharey(panels[0])
    for axes, (entry, mean_cosines) in zip(panels, cosines_by_entry.items(), strict=True):
        _draw_entry_transfer(context, axes, entry, mean_cosines)
    return figure


def _compute_mean_cosines(context: PlotContext, entry: LeaderboardEntry) -> dict[str, float]:
    """Return each task's mean cosine similarity with the other tasks, for tasks with a transfer."""
    mean_cosines = {}
    for task_name in entry.transfer:
        cosines = [
            cosine
            for result in entry.method.seed_groups_by_task[task_name].results
            for record in context.reader.read_content(result.run, read_conflict_records) or []
            for other_name in record["tasks"]
            if other_name != task_name
            for cosine in list_pair_values([record], "cosine", (task_name, other_name))
        ]
        if cosines:
            mean_cosines[task_name] = fmean(cosines)
    return mean_cosines


def _draw_entry_transfer(
    context: PlotContext, axes: Axes, entry: LeaderboardEntry, mean_cosines: dict[str, float]
) -> None:
    style: dict[str, Any] = context.get_style(entry) | {"linestyle": "", "label": None}
    sorted_cosines = sorted(mean_cosines.items(), key=lambda item: item[1])
    for task_index, (task_name, mean_cosine) in enumerate(sorted_cosines):
        estimate = entry.transfer[task_name].estimate
        axes.errorbar([mean_cosine], [estimate.mean], compute_error_bar(estimate), elinewidth=0.7, **style)
        # Evenly spaced labels cannot overlap, however close the points are.
        axes.annotate(
            truncate_label(context.group.get_display_name(task_name), MAX_TICK_LABEL_LENGTH),
            (mean_cosine, estimate.mean),
            xytext=((task_index + 0.5) / len(sorted_cosines), 1),
            textcoords="axes fraction",
            size=6,
            rotation=90,
            ha="center",
            va="top",
            arrowprops={
                "arrowstyle": "-",
                "color": "#999999",
                "linewidth": 0.4,
                "linestyle": ":",
                "relpos": (0.5, 0),
            },
        )
    axes.axhline(0, color="black", linewidth=0.6)
    axes.margins(x=0.1, y=0.25)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=4))
    axes.set(
        title=truncate_label(format_method_label(entry), _MAX_METHOD_TITLE_LENGTH),
        xlabel="cosine similarity with the other tasks" + (_ADAPTER_SUFFIX if entry.uses_adapters else ""),
        ylabel="transfer (joint minus single-task)",
    )
