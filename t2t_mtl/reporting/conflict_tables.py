"""The tables of gradient conflict at the last measurement of each run."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from statistics import stdev
from typing import NamedTuple

import numpy as np

from t2t_mtl.metrics.confidence_intervals import CONFIDENCE_LEVEL, estimate_mean
from t2t_mtl.reporting.captions import describe_model
from t2t_mtl.reporting.cells import (
    UNDEFINED_TEXT,
    DisplayTable,
    NumberCell,
    TableCell,
    TableRow,
    build_count_cell,
)
from t2t_mtl.reporting.conflict_seeds import list_pair_values, read_last_records
from t2t_mtl.reporting.table_context import TableContext
from t2t_mtl.runs.schema import JsonObject

_MAX_PAIR_ROW_COUNT = 120
_COSINE_BOUNDS = (-1, 1)


class _Measurement(NamedTuple):
    label: str
    records: list[JsonObject]
    """The last record of each seed."""


def build_conflict_tables(context: TableContext) -> Iterator[DisplayTable]:
    measurements = list(_iterate_measurements(context))
    if not measurements:
        return
    spread_text = "± their standard deviation"
    if context.cell_format == "interval":
        spread_text = f"with {CONFIDENCE_LEVEL:.0%} confidence intervals"
    note = f"The last measurement on the shared encoder: means over seeds, {spread_text}."
    yield _build_summary_table(context, measurements, note)
    pair_table = _build_pair_table(context, measurements, note)
    if len(pair_table.rows) > 1:
        yield pair_table


def _iterate_measurements(context: TableContext) -> Iterator[_Measurement]:
    for entry in context.group.displayed_entries:
        if entry.is_held_out:
            continue
        for seed_group in entry.method.seed_groups:
            if records := read_last_records(seed_group, context.reader):
                suffix = ", LoRA adapters" if records[0].get("parameters") == "adapters" else ""
                yield _Measurement(describe_model(context.group, entry, seed_group) + suffix, records)


def _build_summary_table(context: TableContext, measurements: list[_Measurement], note: str) -> DisplayTable:
    rows: list[TableRow] = []
    for label, records in measurements:
        summaries = [record["summary"] for record in records]
        task_count = len(records[0]["tasks"])
        pair_count = math.comb(task_count, 2)
        defined_count_text = _format_range(summary["defined_pairs"] for summary in summaries)
        # `evaluate` records step 0, whatever its model was trained for.
        step_text = _format_range(record["step"] for record in records if record["step"])
        # A corrected norm that does not exceed its noise can be near 0, or negative.
        magnitudes = [
            summary["magnitude_relative"] for summary in summaries if summary["defined_pairs"] == pair_count
        ]
        rows.append(
            [
                label,
                build_count_cell(len(records)),
                step_text,
                _format_range(count for record in records for count in record["large_batch"]),
                _build_mean_cell(context, (summary["cosine"] for summary in summaries)),
                _build_mean_cell(context, (summary["cosine_corrected"] for summary in summaries)),
                f"{defined_count_text} of {pair_count}",
                _build_mean_cell(context, magnitudes, (0, task_count - 1)),
            ]
        )
    return context.build_table(
        "conflict",
        "Gradient conflict",
        columns=[
            "method",
            "seeds",
            "step",
            "examples per task",
            "cosine",
            "noise-corrected cosine",
            "defined pairs",
            "magnitude conflict",
        ],
        rows=rows,
        notes=[
            f"{note} A cosine similarity of task gradients below 0 is conflict.",
            "Cosines are means over task pairs. The noise-corrected one is over the pairs and seeds in which "
            "both gradients exceed their noise.",
            "Magnitude conflict is the variance of the squared gradient norms over their squared mean, "
            "in the seeds in which all pairs are defined.",
        ],
    )


def _build_pair_table(context: TableContext, measurements: list[_Measurement], note: str) -> DisplayTable:
    task_names = dict.fromkeys(name for _, records in measurements for name in records[0]["tasks"])
    pairs = list(combinations(task_names, 2))
    rows: list[TableRow] = []
    for pair in pairs[:_MAX_PAIR_ROW_COUNT]:
        cells = [
            _build_mean_cell(context, list_pair_values(records, "cosine_corrected", pair))
            for _, records in measurements
        ]
        if any(isinstance(cell, NumberCell) for cell in cells):
            rows.append([", ".join(map(context.group.get_display_name, pair)), *cells])
    notes = [note, "A pair is omitted in a seed in which either gradient does not exceed its noise."]
    if len(pairs) > _MAX_PAIR_ROW_COUNT:
        notes.append(f"Only the first {_MAX_PAIR_ROW_COUNT} of {len(pairs):,} pairs are included.")
    return context.build_table(
        "conflict-pairs",
        "Noise-corrected cosine similarity by task pair",
        columns=["tasks", *(label for label, _ in measurements)],
        rows=rows,
        notes=notes,
    )


def _format_range(values: Iterable[int]) -> str:
    """Return the common value of `values`, or their minimum and maximum."""
    distinct_values = sorted(set(values))
    if not distinct_values:
        return UNDEFINED_TEXT
    if len(distinct_values) == 1:
        return f"{distinct_values[0]:,}"
    return f"{distinct_values[0]:,} to {distinct_values[-1]:,}"


def _build_mean_cell(
    context: TableContext, seed_values: Iterable[float | None], bounds: tuple[float, float] = _COSINE_BOUNDS
) -> TableCell:
    """Return the mean of the defined `seed_values`, with an interval that stays within `bounds`."""
    values = [value for value in seed_values if value is not None]
    if not values:
        return UNDEFINED_TEXT
    estimate = estimate_mean(np.array(values)).clip_interval(*bounds)
    standard_deviation = stdev(values) if len(values) > 1 else None
    statistics = estimate.to_dict() | {"std": standard_deviation}
    cell = NumberCell(estimate.mean, decimal_count=3, statistics=statistics)
    return context.append_spread(cell, estimate, standard_deviation)
