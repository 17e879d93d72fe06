"""Plots of a run's gradient conflict: by task pair, by layer, and by training step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from t2t_mtl.errors import UserError
from t2t_mtl.reporting.display_names import build_display_names
from t2t_mtl.reporting.plot_style import (
    PAGE_WIDTH_INCHES,
    add_footer,
    compute_cell_font_size,
    label_matrix_axes,
    save_figure,
    use_plot_style,
)
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.schema import JsonObject

MAX_ANNOTATED_TASK_COUNT = 12
HEAT_MAP_HEIGHT_INCHES = 2.9
HEAT_MAP_NOTE = (
    "uncorrected cosines are above the diagonal, and noise-corrected ones below it (?: undefined; bold: the "
    "95% confidence interval excludes 0)."
)
_ERROR_BAR_NOTE = "Error bars: 95% confidence intervals over small batches."
_COSINE_STYLE: dict[str, Any] = {
    "color": "#777777",
    "marker": "s",
    "markerfacecolor": "white",
    "label": "uncorrected",
}
_CORRECTED_COSINE_STYLE: dict[str, Any] = {"color": "#000000", "marker": "o", "label": "noise-corrected"}
_UNDEFINED_COLOR = "#dddddd"
_MIN_COLOR_LIMIT = 0.1
# Above this fraction of the color limit, a heat map cell is too dark for black text.
_WHITE_TEXT_THRESHOLD = 0.6
_LAYER_HEIGHT_INCHES = 0.16
_HISTORY_HEIGHT_INCHES = 1.9

type JsonMatrix = list[list[float | None]]


def plot_conflict(run: Run | str | Path, output: str | Path | None = None) -> Path:
    """Plot the gradient conflict of `run`, and return the path of the image.

    The suffix of `output` selects the format. The default is `conflict.png` in the run directory.
    """
    if not isinstance(run, Run):
        run = Run(Path(run))
    records = run.conflict
    if not records:
        raise UserError(
            f"{run.path} has no conflict measurement. Use train --conflict-every, or evaluate --conflict."
        )
    output_path = Path(output or run.conflict_plot_path)
    has_history = len(records) > 1
    record = records[-1]
    task_labels = list(build_display_names(record["tasks"]).values())
    height = max(HEAT_MAP_HEIGHT_INCHES, _LAYER_HEIGHT_INCHES * len(_collect_layers(record)))
    heights = [height, _HISTORY_HEIGHT_INCHES] if has_history else [height]
    with use_plot_style():
        figure = Figure((PAGE_WIDTH_INCHES, sum(heights)), layout="constrained")
        subfigures = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        pair_axes, layer_axes = subfigures[0].subplots(1, 2, width_ratios=[3, 2])
        plot_cosine_matrices([pair_axes], [record], [task_labels])
        _plot_cosines_by_layer(layer_axes, record)
        if has_history:
            _plot_cosines_by_step(subfigures[1].subplots(), records)
        error_bar_note = f" {_ERROR_BAR_NOTE}" if has_history else ""
        add_footer(figure, f"Heat map: {HEAT_MAP_NOTE}{error_bar_note}")
        save_figure(figure, output_path)
    return output_path


def plot_cosine_matrices(
    panels: Sequence[Axes], records: Sequence[JsonObject], task_label_lists: Sequence[Sequence[str]]
) -> None:
    """Draw a heat map for each record of `conflict.jsonl`, all with one color scale."""
    matrices = list(map(_combine_cosines, records))
    color_limit = max(_MIN_COLOR_LIMIT, *(np.nan_to_num(np.abs(matrix)).max() for matrix in matrices))
    colormap = matplotlib.colormaps["RdBu"].with_extremes(bad=_UNDEFINED_COLOR)
    for axes, record, matrix, task_labels in zip(panels, records, matrices, task_label_lists, strict=True):
        image = axes.imshow(matrix, cmap=colormap, vmin=-color_limit, vmax=color_limit, aspect="auto")
        if len(task_labels) <= MAX_ANNOTATED_TASK_COUNT:
            lower_bounds = np.array(record["cosine_low"], float)
            upper_bounds = np.array(record["cosine_high"], float)
            significant_mask = np.tril((lower_bounds > 0) | (upper_bounds < 0), k=-1)
            _annotate_cells(axes, matrix, significant_mask, color_limit)
        else:
            # Gray print loses the hue, which is the sign.
            row_indices, column_indices = np.nonzero(matrix < 0)
            axes.plot(column_indices, row_indices, "_", color="black", markersize=2)
        label_matrix_axes(axes, task_labels, task_labels)
        step_text = f" at step {record['step']}" if record["step"] else ""
        subject = "LoRA adapter gradients" if record.get("parameters") == "adapters" else "Task gradients"
        axes.set(title=subject + step_text, xlabel="task", ylabel="task")
    panels[0].figure.colorbar(image, ax=panels, shrink=0.7, aspect=30, label="cosine similarity")


def _combine_cosines(record: JsonObject) -> np.ndarray:
    """Return the cosine similarities above the diagonal, and the noise-corrected ones below it."""
    cosines = np.array(record["cosine"], float)
    below_diagonal_mask = np.tri(len(cosines), k=-1, dtype=bool)
    values = np.where(below_diagonal_mask, np.array(record["cosine_corrected"], float), cosines)
    np.fill_diagonal(values, np.nan)
    return values


def _annotate_cells(axes: Axes, values: np.ndarray, bold_mask: np.ndarray, color_limit: float) -> None:
    for (row_index, column_index), value in np.ndenumerate(values):
        if row_index == column_index:
            continue
        axes.text(
            column_index,
            row_index,
            "?" if np.isnan(value) else f"{value:z.2f}",
            ha="center",
            va="center",
            size=compute_cell_font_size(len(values)),
            color="white" if abs(value) > _WHITE_TEXT_THRESHOLD * color_limit else "black",
            weight="bold" if bold_mask[row_index, column_index] else "normal",
        )


def _extract_pair_values(matrix: JsonMatrix) -> np.ndarray:
    """Return the entries above the diagonal, with NaN for None."""
    return np.array(matrix, float)[np.triu_indices(len(matrix), k=1)]


def _compute_pair_mean(matrix: JsonMatrix) -> float:
    pair_values = _extract_pair_values(matrix)
    return float(np.nanmean(pair_values)) if np.isfinite(pair_values).any() else np.nan


def _annotate_pair_count(axes: Axes, corrected_cosines: JsonMatrix, point: tuple[float, float]) -> None:
    """Label `point` with the number of defined pairs, if some pairs are undefined.

    A noise-corrected mean over a subset of the pairs is not comparable with the uncorrected mean.
    """
    defined_mask = np.isfinite(_extract_pair_values(corrected_cosines))
    if defined_mask.any() and not defined_mask.all():
        axes.annotate(
            f"{defined_mask.sum()} of {len(defined_mask)} pairs",
            point,
            xytext=(0, 6),
            textcoords="offset points",
            ha="center",
            size=6,
            color=_CORRECTED_COSINE_STYLE["color"],
        )


def _collect_layers(record: JsonObject) -> dict[str, JsonObject]:
    decoder_layers = record.get("decoder", {}).get("layers", {})
    return record["layers"] | {f"decoder {name}": layer for name, layer in decoder_layers.items()}


def _plot_cosines_by_layer(axes: Axes, record: JsonObject) -> None:
    layers = _collect_layers(record)
    means = [_compute_pair_mean(layer["cosine"]) for layer in layers.values()]
    corrected_means = [_compute_pair_mean(layer["cosine_corrected"]) for layer in layers.values()]
    axes.plot(means, list(layers), linestyle="", **_COSINE_STYLE)
    axes.plot(corrected_means, list(layers), linestyle="", **_CORRECTED_COSINE_STYLE)
    for layer_index, layer in enumerate(layers.values()):
        _annotate_pair_count(axes, layer["cosine_corrected"], (corrected_means[layer_index], layer_index))
    axes.margins(x=0.12, y=0.08)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.invert_yaxis()
    axes.set(
        title="Mean over task pairs, by layer", xlabel="cosine similarity (below 0: conflict)", ylabel="layer"
    )


def _plot_cosines_by_step(axes: Axes, records: list[JsonObject]) -> None:
    def collect_summary_values(key: str) -> np.ndarray:
        return np.array([record["summary"][key] for record in records], float)

    steps = [record["step"] for record in records]
    corrected_means = collect_summary_values("cosine_corrected")
    lower_errors = corrected_means - collect_summary_values("cosine_low")
    upper_errors = collect_summary_values("cosine_high") - corrected_means
    axes.plot(steps, collect_summary_values("cosine"), **_COSINE_STYLE)
    axes.errorbar(
        steps,
        corrected_means,
        yerr=[lower_errors, upper_errors],
        capsize=2,
        **_CORRECTED_COSINE_STYLE,
    )
    for record, corrected_mean in zip(records, corrected_means, strict=True):
        _annotate_pair_count(axes, record["cosine_corrected"], (record["step"], corrected_mean))
    axes.margins(x=0.12)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="Mean over task pairs, by step", xlabel="step", ylabel="cosine similarity")
