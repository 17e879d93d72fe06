"""Combine the gradient conflict measurements of a model's seeds."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np

from t2t_mtl.metrics.confidence_intervals import estimate_mean
from t2t_mtl.reporting.run_files import RunFileReader, read_conflict_records
from t2t_mtl.runs.grouping import SeedGroup
from t2t_mtl.runs.schema import JsonObject


def read_last_records(seed_group: SeedGroup, reader: RunFileReader) -> list[JsonObject]:
    """Return the last line of `conflict.jsonl` of each seed that has one."""
    record_lists = [reader.read_content(result.run, read_conflict_records) for result in seed_group.results]
    return [records[-1] for records in record_lists if records]


def list_pair_values(records: Sequence[JsonObject], key: str, pair: tuple[str, ...]) -> list[float]:
    """Return the defined values of the matrix `key` for the two task names `pair`, by record."""
    values = []
    for record in records:
        if set(pair) <= set(record["tasks"]):
            row_index, column_index = map(record["tasks"].index, pair)
            values.append(record[key][row_index][column_index])
    return [value for value in values if value is not None]


def average_cosine_matrices(records: Sequence[JsonObject]) -> JsonObject:
    """Return a record with the mean cosine matrices of `records`, and confidence intervals over them.

    A single record keeps its interval over small batches. `step` is 0 if the records' steps differ.
    """
    first_record, *other_records = records
    if not other_records:
        return first_record
    task_names = first_record["tasks"]
    shape = (len(task_names), len(task_names))
    cosines, corrected_cosines, lower_bounds, upper_bounds = np.full((4, *shape), np.nan)
    for indices in permutations(range(len(task_names)), 2):
        pair = tuple(task_names[index] for index in indices)
        if values := list_pair_values(records, "cosine", pair):
            cosines[indices] = np.mean(values)
        if values := list_pair_values(records, "cosine_corrected", pair):
            estimate = estimate_mean(np.array(values))
            corrected_cosines[indices] = estimate.mean
            lower_bounds[indices] = estimate.low
            upper_bounds[indices] = estimate.high
    has_common_step = all(record["step"] == first_record["step"] for record in other_records)
    return {
        "step": first_record["step"] if has_common_step else 0,
        "tasks": task_names,
        "parameters": first_record.get("parameters"),
        "cosine": cosines,
        "cosine_corrected": corrected_cosines,
        "cosine_low": lower_bounds,
        "cosine_high": upper_bounds,
    }
