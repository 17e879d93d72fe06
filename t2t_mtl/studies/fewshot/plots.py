"""Plots of few-shot scores against k."""

from itertools import product
from typing import get_args

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from t2t_mtl.config.transfer import TableMethod, TextMethod
from t2t_mtl.metrics.registry import is_lower_better
from t2t_mtl.reporting.plot_style import add_footer, create_subplots, get_series_style
from t2t_mtl.runs.grouping import group_by
from t2t_mtl.studies.fewshot.summary import SummaryRecord

_SCORE_COLUMNS = ("mean", "low", "high")
_DIFFERENCE_COLUMNS = ("gap", "gap_low", "gap_high")


def plot_shot_curves(summary: list[SummaryRecord]) -> Figure:
    """Plot each metric's scores, and the paired differences from the first method.

    The differences have much narrower confidence intervals than the scores.
    """
    records_by_metric = group_by(summary, lambda record: record["metric"])
    methods = list(dict.fromkeys(record["method"] for record in summary))
    column_sets = [_SCORE_COLUMNS, _DIFFERENCE_COLUMNS] if len(methods) > 1 else [_SCORE_COLUMNS]
    figure, panels = create_subplots(
        len(records_by_metric) * len(column_sets),
        panel_height=2.1,
        max_column_count=len(column_sets),
    )
    for axes, (records, columns) in zip(panels, product(records_by_metric, column_sets), strict=True):
        sorted_records = sorted(records, key=lambda record: record["k"])
        for method_records in group_by(sorted_records, lambda record: record["method"]):
            method = method_records[0]["method"]
            style = get_series_style(_get_series_index(method))
            shot_counts, means, lower_bounds, upper_bounds = (
                np.array([record.get(column) for record in method_records], float)
                for column in ("k", *columns)
            )
            axes.plot(shot_counts, means, label=method, **style)
            axes.fill_between(
                shot_counts, lower_bounds, upper_bounds, color=style["color"], alpha=0.1, linewidth=0
            )
        metric_name = records[0]["metric"]
        y_label = (
            f"{metric_name} minus that of {methods[0]}" if columns == _DIFFERENCE_COLUMNS else metric_name
        )
        if is_lower_better(metric_name):
            y_label += "\n(lower is better)"
        axes.set(xlabel="k, labeled examples of the held-out group", ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    group_count = max(record["groups"] for record in summary)
    if group_count > 1:
        add_footer(figure, f"Means over {group_count} held-out groups. Bands: 95% confidence intervals.")
    else:
        add_footer(figure, "One held-out group, so no confidence interval.")
    return figure


def _get_series_index(method: str) -> int:
    """Return the index of `method` among all methods for its kind of data, whichever of them were run."""
    method_lists = (get_args(method_type.__value__) for method_type in (TableMethod, TextMethod))
    return next(methods.index(method) for methods in method_lists if method in methods)
