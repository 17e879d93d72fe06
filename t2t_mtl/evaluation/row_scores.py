"""The content of `row_scores.npz`: every metric's row scores, and their means over prompt templates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.evaluation.results import TaskResult, group_by_split_and_task, select_scored_rows
from t2t_mtl.metrics.influence import expand_row_scores
from t2t_mtl.metrics.scoring import compute_grouped_row_scores
from t2t_mtl.runs.directory import RowScoreTable
from t2t_mtl.runs.primary_scores import get_metric_key, get_template_mean_key


def collect_row_scores(
    results: Sequence[TaskResult], template_results: Sequence[TaskResult]
) -> RowScoreTable:
    """Return the row scores of the labeled `results`. `template_results` are those of the other templates."""
    labeled_results = [result for result in (*results, *template_results) if result.evaluation_set.is_labeled]
    table: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for task_results in group_by_split_and_task(labeled_results):
        task_name = task_results[0].evaluation_set.task.name
        primary_metric = task_results[0].scores.primary_metric
        for split_key, metric_name, row_scores in _iterate_task_row_scores(task_results):
            key = split_key if metric_name == primary_metric else get_metric_key(split_key, metric_name)
            table[key][task_name] = row_scores
    return table


def _iterate_task_row_scores(results: Sequence[TaskResult]) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield `(split_key, metric_name, row_scores)` from one result for each template of a task and split."""
    split = results[0].evaluation_set.split
    scores_by_template = list(map(_compute_row_scores_by_metric, results))
    for metric_name, row_scores in scores_by_template[0].items():
        yield split, metric_name, row_scores
    if len(results) == 1:
        return
    table = select_scored_rows(results)
    all_unit_ids = np.unique(_get_unit_ids(table))
    expanded_scores = defaultdict(list)
    for result, scores_by_metric in zip(results, scores_by_template, strict=True):
        unit_ids = _match_unit_ids(result.evaluation_set.table, table)
        for metric_name, row_scores in scores_by_metric.items():
            expanded_scores[metric_name].append(expand_row_scores(row_scores, unit_ids, all_unit_ids))
    for metric_name, template_scores in expanded_scores.items():
        yield get_template_mean_key(split), metric_name, np.mean(template_scores, axis=0)


def _compute_row_scores_by_metric(result: TaskResult) -> dict[str, np.ndarray]:
    evaluation_set = result.evaluation_set
    metric_names = evaluation_set.task.definition.metric_names
    return compute_grouped_row_scores(
        result.metric_inputs, metric_names, result.scores, evaluation_set.table.cluster_ids
    )


def _get_unit_ids(table: SplitTable) -> np.ndarray:
    """Return the `[row_count]` ids of what has one row score: a row's cluster, or else the row."""
    cluster_ids = table.cluster_ids
    return table.row_indices if cluster_ids is None else cluster_ids


def _match_unit_ids(subset: SplitTable, table: SplitTable) -> np.ndarray:
    """Return the id in `table` of each unit of `subset`, in the order of the row scores of `subset`."""
    _, first_positions = np.unique(_get_unit_ids(subset), return_index=True)
    return _get_unit_ids(table)[np.searchsorted(table.row_indices, subset.row_indices[first_positions])]
