"""The matplotlib style, subplot layout and file output that all plots have in common."""

import math
import textwrap
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from t2t_mtl.atomic_write import open_atomic_path
from t2t_mtl.metrics.confidence_intervals import Estimate
from t2t_mtl.runs.grouping import group_by

DPI = 200
# The widths of a column and of the text in a two-column paper.
COLUMN_WIDTH_INCHES = 3.25
PAGE_WIDTH_INCHES = 6.75
MAX_LABEL_LENGTH = 48
MAX_TICK_LABEL_LENGTH = 18
_FONT_SIZE = 7
_MATRIX_FONT_SIZE_PRODUCT = 44
# The first colors differ most in lightness and under color blindness. Markers distinguish all series too.
_SERIES_COLORS = ("#004488", "#DDAA33", "#BB5566", "#000000", "#66CCEE", "#117733", "#999999")
_SERIES_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "h")
_SERIES_LINE_STYLES = ("-", "-.", ":")
_LEGEND_ROW_HEIGHT_INCHES = 0.16
_CHARACTERS_PER_INCH = 16
_LEGEND_HANDLE_WIDTH_CHARACTERS = 9
_STYLE = {
    "text.parse_math": False,
    "font.size": _FONT_SIZE,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.8,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


def get_series_style(series_index: int, *, is_baseline: bool = False) -> dict[str, Any]:
    """Return the keyword arguments of `Axes.plot` for a series. Its baseline is hollow and dashed."""
    color = _SERIES_COLORS[series_index % len(_SERIES_COLORS)]
    line_style = _SERIES_LINE_STYLES[series_index // len(_SERIES_COLORS) % len(_SERIES_LINE_STYLES)]
    return {
        "color": color,
        "marker": _SERIES_MARKERS[series_index % len(_SERIES_MARKERS)],
        "markerfacecolor": "white" if is_baseline else color,
        "linestyle": "--" if is_baseline else line_style,
    }


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the plot style inside the block.

    Labels contain user text, so math parsing is off and warnings about missing glyphs are suppressed.
    """
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_subplots(
    panel_count: int, *, panel_height: float = 1.8, max_column_count: int = 4, is_narrow: bool | None = None
) -> tuple[Figure, list[Axes]]:
    """Create a grid of `panel_count` axes, each `panel_height` inches high.

    The figure is as wide as a paper's column if `is_narrow`, which by default holds for one column of axes,
    and otherwise as wide as its text.
    """
    row_count = math.ceil(panel_count / max_column_count)
    column_count = math.ceil(panel_count / row_count)
    if is_narrow is None:
        is_narrow = column_count == 1
    figure_width = COLUMN_WIDTH_INCHES if is_narrow else PAGE_WIDTH_INCHES
    figure = Figure((figure_width, panel_height * row_count), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    return figure, panels


def share_y_scales(panels: Sequence[Axes], scale_keys: Sequence[Hashable]) -> None:
    """Give finished panels with equal `scale_keys` the same y limits. A key of None is never equal."""
    keyed_panels = [(key, axes) for key, axes in zip(scale_keys, panels, strict=True) if key is not None]
    for group in group_by(keyed_panels, lambda keyed_panel: keyed_panel[0]):
        limits = [limit for _, axes in group for limit in axes.get_ylim()]
        for _, axes in group:
            axes.set_ylim(min(limits), max(limits))


def compute_error_bar(estimate: Estimate) -> np.ndarray:
    """Return the `[2, 1]` lower and upper lengths for `Axes.errorbar`. A missing bound gives length 0."""
    bounds = np.array([[estimate.low], [estimate.high]], float)
    return np.nan_to_num(np.abs(bounds - estimate.mean))


def truncate_label(name: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `name` on one line, with its middle omitted if it exceeds `max_length` characters."""
    label = " ".join(name.split())
    if len(label) <= max_length:
        return label
    part_length = (max_length - 1) // 2
    return f"{label[:part_length]}…{label[-part_length:]}"


def wrap_text(text: str, width_inches: float) -> str:
    return textwrap.fill(text, int(width_inches * _CHARACTERS_PER_INCH))


def label_matrix_axes(axes: Axes, row_labels: Sequence[str], column_labels: Sequence[str]) -> None:
    """Label the rows and columns of a heat map."""
    font_size = compute_cell_font_size(max(len(row_labels), len(column_labels)) // 2)
    row_texts = [truncate_label(label, MAX_TICK_LABEL_LENGTH) for label in row_labels]
    column_texts = [truncate_label(label, MAX_TICK_LABEL_LENGTH) for label in column_labels]
    axes.set_yticks(range(len(row_texts)), row_texts, size=font_size)
    axes.set_xticks(
        range(len(column_texts)),
        column_texts,
        rotation=45,
        ha="right",
        rotation_mode="anchor",
        size=font_size,
    )
    axes.spines[:].set_visible(False)


def compute_cell_font_size(column_count: int) -> float:
    """Return the font size in points at which a number fits a cell of a heat map in a paper's column."""
    return min(_FONT_SIZE, _MATRIX_FONT_SIZE_PRODUCT / max(1, column_count))


def format_legend_label(name: str) -> str:
    """Return a truncated `name`. It starts with a space, because a legend omits an initial underscore."""
    return f" {truncate_label(name)}"


def add_footer(figure: Figure, note: str) -> None:
    """Add `note` and one legend for all axes at the bottom of `figure`, and increase its height to fit.

    `note` says what the marks and error bars are, so that an exported figure needs no caption.
    """
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    wrapped_note = wrap_text(note, figure.get_figwidth())
    entry_width = _LEGEND_HANDLE_WIDTH_CHARACTERS + max(map(len, handles), default=0)
    column_count = max(1, int(figure.get_figwidth() * _CHARACTERS_PER_INCH // entry_width))
    row_count = math.ceil(len(handles) / column_count) + len(wrapped_note.splitlines())
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_HEIGHT_INCHES * row_count)
    if not handles:
        figure.supxlabel(wrapped_note, size="medium")
        return
    legend = figure.legend(
        handles.values(), handles.keys(), loc="outside lower center", ncols=column_count, title=wrapped_note
    )
    legend.get_title().set_multialignment("center")


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `path` selects."""
    with open_atomic_path(path) as temporary_path:
        figure.savefig(temporary_path, dpi=DPI)


def export_figure(figure: Figure, output_directory: Path, file_stem: str) -> None:
    """Write `figure` to `output_directory` as both PNG and PDF."""
    for extension in ("png", "pdf"):
        save_figure(figure, output_directory / f"{file_stem}.{extension}")
