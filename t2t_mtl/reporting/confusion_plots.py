"""Heat maps of confusion matrices."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from t2t_mtl.metrics.registry import PERCENT_SCALE
from t2t_mtl.reporting.captions import format_method_label
from t2t_mtl.reporting.class_counts import ConfusionMatrix, collect_class_counts
from t2t_mtl.reporting.plot_context import Plot, PlotContext, finish_plot
from t2t_mtl.reporting.plot_style import (
    compute_cell_font_size,
    create_subplots,
    label_matrix_axes,
    truncate_label,
)

MAX_PLOTTED_TASK_COUNT = 12
MAX_PANEL_COUNT = 4
_MAX_SMALL_CLASS_COUNT = 4
_MAX_TITLE_LENGTH = 26
_MIN_WHITE_TEXT_PERCENTAGE = 55


def iterate_confusion_plots(context: PlotContext) -> Iterator[Plot]:
    """Yield a figure for each of the first tasks that have a confusion matrix, of the first methods."""
    return islice(_iterate_task_plots(context), MAX_PLOTTED_TASK_COUNT)


def _iterate_task_plots(context: PlotContext) -> Iterator[Plot]:
    for task_number, (task_name, display_name) in enumerate(context.group.display_names.items(), start=1):
        counts_by_entry = collect_class_counts(context.entries[:MAX_PANEL_COUNT], task_name, context.reader)
        matrices = {
            entry: counts.build_confusion_matrix()
            for entry, counts in counts_by_entry.items()
            if counts.pairs
        }
        if not matrices:
            continue
        is_small = all(len(matrix.counts) <= _MAX_SMALL_CLASS_COUNT for matrix in matrices.values())
        figure, panels = create_subplots(
            len(matrices), panel_height=1.9 if is_small else 2.9, max_column_count=4 if is_small else 2
        )
        for axes, (entry, matrix) in zip(panels, matrices.items(), strict=True):
            image = _draw_matrix(axes, matrix)
            axes.set_title(truncate_label(format_method_label(entry), _MAX_TITLE_LENGTH))
        figure.colorbar(image, ax=panels, shrink=0.8, label="% of the row")
        note = f"{truncate_label(display_name)}: percentages of each row, over all seeds."
        yield finish_plot(f"confusion-{task_number}", f"Confusion matrix: {display_name}", figure, note)


def _draw_matrix(axes: Axes, matrix: ConfusionMatrix) -> AxesImage:
    percentages = PERCENT_SCALE * matrix.counts / matrix.counts.sum(axis=1, keepdims=True).clip(min=1)
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=PERCENT_SCALE, aspect="auto")
    # These numbers are about half as wide as a cosine.
    font_size = compute_cell_font_size(len(matrix.prediction_labels) // 2)
    for row_index, column_index in np.argwhere(matrix.counts).tolist():
        percentage = percentages[row_index, column_index]
        color = "white" if percentage > _MIN_WHITE_TEXT_PERCENTAGE else "black"
        text = f"{percentage:.0f}" if percentage >= 1 else "<1"
        axes.text(column_index, row_index, text, ha="center", va="center", size=font_size, color=color)
    label_matrix_axes(axes, matrix.reference_labels, matrix.prediction_labels)
    axes.set(xlabel="prediction", ylabel="reference")
    return image
