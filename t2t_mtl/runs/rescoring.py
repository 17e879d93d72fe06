"""Recompute row scores from `predictions.jsonl`, for a run whose `row_scores.npz` is missing or stale."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from t2t_mtl.config.task import NumberGrid, TaskDefinition
from t2t_mtl.data.prompting.verbalizers import NumberVerbalizer
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.influence import aggregate_by_group
from t2t_mtl.metrics.predictions import (
    NumericPredictions,
    TaskPredictions,
    build_choice_predictions,
    build_task_predictions,
)
from t2t_mtl.metrics.registry import get_metric_specs
from t2t_mtl.metrics.scoring import compute_row_scores, compute_scores
from t2t_mtl.runs.directory import PREDICTIONS_FILE, Run
from t2t_mtl.runs.schema import JsonObject


def recompute_row_scores(run: Run, split: str, metric_name: str | None = None) -> dict[str, np.ndarray]:
    """Return the row scores of `metric_name` on `split` by task. The default is each task's primary metric.

    A task is omitted if it lacks the metric, or if that is undefined or needs inputs that the
    predictions file lacks.
    """
    task_states = run.read_task_states()
    scores_by_task = run.read_evaluation().scores[split]
    config = run.config
    row_scores_by_task = {}
    try:
        records_by_task = defaultdict(list)
        for record in run.read_predictions():
            if record["split"] == split:
                records_by_task[record["task"]].append(record)
        for task_name, scores in scores_by_task.items():
            score_name = metric_name or scores.primary_metric
            if score_name not in scores.values:
                continue
            task = task_states[task_name].definition
            records = select_first_template(records_by_task[task_name])
            if len(records) != scores.row_count:
                raise ValueError(f"Expected {scores.row_count} records of {task_name}, got {len(records)}.")
            row_scores = _recompute_task(
                task, score_name, config.label_style, records, is_legacy=config.is_legacy_run
            )
            if row_scores is not None:
                row_scores_by_task[task_name] = row_scores
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{run.path / PREDICTIONS_FILE} is missing, truncated or damaged.") from error
    return row_scores_by_task


def select_first_template(records: list[JsonObject]) -> list[JsonObject]:
    """Return the records of the evaluation template, which precede those of the other templates."""
    return [record for record in records if record.get("template") == records[0].get("template")]


def _recompute_task(
    task: TaskDefinition, metric_name: str, label_style: str, records: list[JsonObject], *, is_legacy: bool
) -> np.ndarray | None:
    has_clusters = "cluster" in records[0]
    spec = get_metric_specs(task.kind_spec.target_type).get(metric_name)
    if spec is None or spec.needs_details:
        return None
    if task.group and not has_clusters:
        return None
    predictions = _parse_records(task, label_style, records)
    if is_legacy and isinstance(predictions, NumericPredictions):
        # Those releases scored an invalid output as an incorrect class in every metric.
        predictions = replace(predictions, values=predictions.imputed_values)
    score = compute_scores(predictions, [metric_name]).primary_score
    row_scores = compute_row_scores(predictions, metric_name, score)
    if row_scores is None or not has_clusters:
        return row_scores
    return aggregate_by_group(row_scores, np.array([record["cluster"] for record in records]))


def _parse_records(task: TaskDefinition, label_style: str, records: list[JsonObject]) -> TaskPredictions:
    """Convert one task's lines of `predictions.jsonl` back to metric inputs."""
    values = [record["prediction"] for record in records]
    references = [record["reference"] for record in records]
    if task.has_text_target:
        reference_lists = [record.get("references", [record["reference"]]) for record in records]
        return build_task_predictions(task, values, reference_lists)
    if task.kind_spec.has_choices:
        normalized_values = [record["prediction_norm"] for record in records]
        option_scores = [record["log_likelihoods"] for record in records]
        return build_choice_predictions(values, normalized_values, references, option_scores)
    labels = task.labels.get(label_style, task.labels["default"])
    if isinstance(labels, NumberGrid):
        fallback_value = NumberVerbalizer(labels).midpoint
        return build_task_predictions(task, values, references, fallback_value=fallback_value)
    label_ids = {name: label_id for label_id, name in enumerate(task.label_names)}
    if task.kind_spec.has_list_target:
        values = [[label_ids[name] for name in names] for names in values]
        references = [[label_ids[name] for name in names] for names in references]
    else:
        values = [label_ids.get(name) for name in values]
        references = [label_ids[name] for name in references]
    log_probabilities = _parse_log_probabilities(records, task.label_names)
    return build_task_predictions(task, values, references, log_probabilities=log_probabilities)


def _parse_log_probabilities(records: list[JsonObject], class_names: list[str]) -> np.ndarray | None:
    if "probabilities" not in records[0]:
        return None
    probabilities = np.array([[record["probabilities"][name] for name in class_names] for record in records])
    return np.log(probabilities.clip(min=np.finfo(float).tiny))
