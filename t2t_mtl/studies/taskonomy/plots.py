"""Plots of a taxonomy: the affinity matrix, the transfer graph, and the objective against the budget."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from t2t_mtl.reporting.display_names import build_display_names
from t2t_mtl.reporting.plot_style import (
    COLUMN_WIDTH_INCHES,
    PAGE_WIDTH_INCHES,
    compute_cell_font_size,
    create_subplots,
    export_figure,
    get_series_style,
    label_matrix_axes,
    truncate_label,
    use_plot_style,
)
from t2t_mtl.studies.taskonomy.integer_program import (
    WIN_RATE_NAMES,
    Solution,
    Transfer,
    collect_sources,
    collect_task_names,
)

MAX_ANNOTATED_TASK_COUNT = 12
MAX_NARROW_TASK_COUNT = 5
MAX_FIGURE_INCHES = 30
GRAY = "#666666"


def export_plots(
    output_directory: Path, transfers: list[Transfer], budget_curve: Mapping[float, Solution], budget: float
) -> None:
    """Write the three plots. `budget_curve` holds a solution for each budget, including `budget`."""
    display_names = build_display_names(collect_task_names(transfers))
    labels = {task_name: truncate_label(display_name) for task_name, display_name in display_names.items()}
    first_order_transfers = [transfer for transfer in transfers if len(transfer.sources) == 1]
    with use_plot_style():
        if first_order_transfers:
            export_figure(
                _plot_affinity_matrix(first_order_transfers, labels), output_directory, "affinities"
            )
        export_figure(_plot_transfer_graph(budget_curve[budget], labels, budget), output_directory, "graph")
        export_figure(_plot_budget_curve(budget_curve, budget), output_directory, "budget")


def _plot_affinity_matrix(first_order_transfers: list[Transfer], labels: Mapping[str, str]) -> Figure:
    targets = sorted({transfer.target for transfer in first_order_transfers})
    sources = collect_sources(first_order_transfers)
    affinities = np.full((len(targets), len(sources)), np.nan)
    for transfer in first_order_transfers:
        [source] = transfer.sources
        affinities[targets.index(transfer.target), sources.index(source)] = transfer.affinity

    # Colors are relative within a row, because a target's affinities shrink as its candidate count grows.
    # The fully supervised model is excluded, because its affinity can far exceed the others.
    fully_supervised_mask = np.equal.outer(np.array(targets), np.array(sources))
    relative_affinities = np.where(fully_supervised_mask, np.nan, affinities)
    relative_affinities /= np.nan_to_num(relative_affinities).max(axis=1, keepdims=True, initial=1e-300)

    width = COLUMN_WIDTH_INCHES if len(sources) <= MAX_NARROW_TASK_COUNT else PAGE_WIDTH_INCHES
    height = min(1.2 + 0.5 * width * len(targets) / len(sources), MAX_FIGURE_INCHES)
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    colormap = matplotlib.colormaps["Blues"].with_extremes(bad="#dddddd")
    image = axes.imshow(relative_affinities, cmap=colormap, vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, shrink=0.7, label="relative to the best source")
    if max(affinities.shape) <= MAX_ANNOTATED_TASK_COUNT:
        font_size = compute_cell_font_size(round(len(sources) * 1.5 * COLUMN_WIDTH_INCHES / width))
        for row, column in np.argwhere(np.isfinite(affinities)).tolist():
            color = "white" if relative_affinities[row, column] > 0.6 else "black"
            text = f"{affinities[row, column]:.3f}"
            axes.text(column, row, text, ha="center", va="center", size=font_size, color=color)
    label_matrix_axes(axes, [labels[target] for target in targets], [labels[source] for source in sources])
    axes.set(title="First-order affinity\n(gray: fully supervised)", xlabel="source", ylabel="target")
    return figure


def _plot_transfer_graph(solution: Solution, labels: Mapping[str, str], budget: float) -> Figure:
    """Plot a bipartite graph, with the trained sources on the left and the other targets on the right."""
    sources = solution.sources
    transfers = [transfer for transfer in solution.transfers if not transfer.is_fully_supervised]
    transfers.sort(
        key=lambda transfer: (np.mean(list(map(sources.index, transfer.sources))), transfer.target)
    )
    row_count = max(len(sources), len(transfers))
    figure = Figure((PAGE_WIDTH_INCHES, min(0.9 + 0.24 * row_count, MAX_FIGURE_INCHES)), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.7, 2.1), ylim=(row_count + 0.2, -0.4))

    source_positions = {
        source: (index + 0.5) * row_count / len(sources) for index, source in enumerate(sources)
    }
    source_colors = {source: get_series_style(index)["color"] for index, source in enumerate(sources)}
    for source, position in source_positions.items():
        axes.plot(0, position, "o", color=source_colors[source], markersize=7)
        axes.text(-0.05, position, labels[source], ha="right", va="center", weight="bold")
    for index, transfer in enumerate(transfers):
        position = (index + 0.5) * row_count / len(transfers)
        for source in transfer.sources:
            arrow = FancyArrowPatch(
                (0, source_positions[source]),
                (1, position),
                arrowstyle="-|>",
                mutation_scale=9,
                color=source_colors[source],
                shrinkA=6,
                shrinkB=4,
            )
            axes.add_patch(arrow)
        axes.plot(1, position, "o", color=GRAY, markersize=5)
        axes.text(1.03, position, _format_target_label(transfer, labels), va="center")

    axes.text(0, -0.3, "fully labeled", ha="center", color=GRAY)
    if transfers:
        axes.text(1, -0.3, "by transfer", ha="center", color=GRAY)
    axes.set_title(f"The taxonomy for a budget of {budget:g}", pad=14)
    axes.set_axis_off()
    return figure


def _format_target_label(transfer: Transfer, labels: Mapping[str, str]) -> str:
    win_rates = {name: getattr(transfer, name) for name in WIN_RATE_NAMES}
    details = ", ".join(f"{name} {value:.2f}" for name, value in win_rates.items() if value is not None)
    label = labels[transfer.target]
    return f"{label}  ({details})" if details else label


def _plot_budget_curve(budget_curve: Mapping[float, Solution], budget: float) -> Figure:
    budgets = list(budget_curve)
    solutions = list(budget_curve.values())
    win_rate_curves = {}
    for name in WIN_RATE_NAMES:
        win_rates = [solution.compute_mean_win_rate(name) for solution in solutions]
        if None not in win_rates:
            win_rate_curves[name] = np.array(win_rates)

    figure, panels = create_subplots(2 if win_rate_curves else 1, panel_height=2.1)
    objective_axes = panels[0]
    objective_axes.plot(budgets, [solution.objective for solution in solutions], **get_series_style(0))
    objective_axes.set_ylabel("objective")
    if win_rate_curves:
        win_rate_axes = panels[1]
        for index, (name, win_rate_curve) in enumerate(win_rate_curves.items(), start=1):
            win_rate_axes.plot(budgets, win_rate_curve, label=name, **get_series_style(index))
        win_rate_axes.axhline(0.5, color="black", linewidth=0.6)
        win_rate_axes.set_ylabel("mean win rate (0.5 is parity)")
        win_rate_axes.legend()
    for axes in panels:
        axes.axvline(budget, color=GRAY, linestyle=":")
        axes.set_xlabel("budget (dotted: the chosen one)")
    return figure
