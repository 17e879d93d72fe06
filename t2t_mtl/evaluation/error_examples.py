"""Select the incorrect predictions that `mistakes.jsonl` lists."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.evaluation.results import TaskResult
from t2t_mtl.runs.schema import JsonObject

MAX_ERROR_EXAMPLE_COUNT = 5
# Bounds the extra pass for one split: its incorrect rows times its classes.
_MAX_SCORED_LABEL_COUNT = 50_000

type EvaluateSets = Callable[[Sequence[EvaluationSet]], list[TaskResult]]


def collect_error_examples(results: Sequence[TaskResult], evaluate_sets: EvaluateSets) -> list[JsonObject]:
    """Return the records of the costliest errors of each labeled result, with their inputs.

    The cost of an incorrect class or option is its loss, which `evaluate_sets` computes if greedy decoding
    did not. The cost of any other error is its effect on the primary metric. All ranks must call this
    together.
    """
    return [
        record
        for result in results
        if result.evaluation_set.is_labeled
        for record in _iterate_error_examples(result, evaluate_sets)
    ]


def _iterate_error_examples(result: TaskResult, evaluate_sets: EvaluateSets) -> Iterator[JsonObject]:
    evaluation_set = result.evaluation_set
    error_indices = np.flatnonzero(result.metric_inputs.incorrect_mask)
    if not len(error_indices):
        return
    task = evaluation_set.task.definition
    has_losses = task.kind_spec.has_classes or task.kind_spec.has_choices
    if has_losses:
        error_indices, costs = _compute_losses(result, error_indices, evaluate_sets)
    elif result.row_scores is None:
        costs = np.zeros(len(error_indices))
    else:
        costs = -result.primary_metric.sign * result.row_scores[error_indices]
    order = np.argsort(-costs, kind="stable")[:MAX_ERROR_EXAMPLE_COUNT]
    row_indices = error_indices[order]
    prompt = evaluation_set.task_format.prompt
    input_rows = prompt.format_cells(evaluation_set.table.select_rows(row_indices).table)
    records = result.iterate_prediction_records(row_indices.tolist())
    rows = zip(row_indices.tolist(), records, costs[order].tolist(), input_rows, strict=True)
    for row_index, record, cost, cells in rows:
        if has_losses:
            record["loss"] = cost
        record |= result.converter.describe_example(result.predictions[row_index], row_index)
        yield record | {"input": prompt.render_input(cells)}


def _compute_losses(
    result: TaskResult, error_indices: np.ndarray, evaluate_sets: EvaluateSets
) -> tuple[np.ndarray, np.ndarray]:
    """Return `error_indices`, or an evenly spaced subset if they are too many to score, and their losses."""
    evaluation_set = result.evaluation_set
    predictions = [result.predictions[row_index] for row_index in error_indices]
    if predictions[0].log_probabilities is None:
        class_count = len(evaluation_set.task.definition.classes)
        stride = 1 + len(error_indices) * class_count // _MAX_SCORED_LABEL_COUNT
        error_indices = error_indices[::stride]
        rank_settings = evaluation_set.settings.model_copy(update={"scoring": "rank"})
        error_set = replace(evaluation_set.select_rows(error_indices), settings=rank_settings)
        [ranked_result] = evaluate_sets([error_set])
        predictions = ranked_result.predictions
    losses = list(map(result.converter.compute_loss, predictions, error_indices.tolist()))
    return error_indices, np.array(losses)
