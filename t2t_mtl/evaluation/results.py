"""Convert a model's predictions to the scores and records that a run directory stores."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import cast

import numpy as np

from t2t_mtl.config.metric import EXTERNAL_PREFIXES
from t2t_mtl.config.settings import RunSettings, Split, TrainConfig
from t2t_mtl.config.task import MULTIPROMPT, SuiteDefinition
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.registry import load_builtin_suites, resolve_tasks
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.errors import UserError
from t2t_mtl.evaluation.converters import PredictionConverter, build_converter
from t2t_mtl.metrics.predictions import TaskPredictions
from t2t_mtl.metrics.primary_metric import PrimaryMetric, make_scores_comparable
from t2t_mtl.metrics.scoring import compute_row_scores, compute_scores
from t2t_mtl.metrics.task_scores import ScoreTable, TaskScores
from t2t_mtl.models.predictors import Prediction
from t2t_mtl.runs.directory import iterate_split_inputs
from t2t_mtl.runs.grouping import group_by
from t2t_mtl.runs.lineage import find_multiprompt_tasks
from t2t_mtl.runs.schema import JsonObject, TemplateScores, TruncationCounts


@dataclass(frozen=True)
class TaskResult:
    """An evaluation set, with one prediction for each of its rows."""

    evaluation_set: EvaluationSet
    predictions: list[Prediction]

    @cached_property
    def converter(self) -> PredictionConverter:
        return build_converter(self.evaluation_set)

    @cached_property
    def metric_inputs(self) -> TaskPredictions:
        return self.converter.build_metric_inputs(self.predictions)

    @cached_property
    def scores(self) -> TaskScores:
        return compute_scores(self.metric_inputs, self.evaluation_set.task.definition.metric_names)

    @property
    def primary_metric(self) -> PrimaryMetric:
        return PrimaryMetric.from_task(self.scores.primary_metric, self.evaluation_set.task.definition)

    @cached_property
    def row_scores(self) -> np.ndarray | None:
        """The `[row_count]` row scores of the primary metric, or `None` if it has none."""
        if not self.evaluation_set.is_labeled:
            return None
        metric_name, *_ = self.evaluation_set.task.definition.metric_names
        return compute_row_scores(self.metric_inputs, metric_name, self.scores.primary_score)

    @property
    def truncation_counts(self) -> TruncationCounts:
        features = self.evaluation_set.features
        counts = TruncationCounts(
            truncated_input_count=int(features.truncated_mask.sum()),
            truncated_output_count=sum(prediction.reached_max_length for prediction in self.predictions),
        )
        if features.shot_counts is None:
            return counts
        return counts.model_copy(update={"mean_shot_count": float(features.shot_counts.mean())})

    def iterate_prediction_records(self, row_indices: Iterable[int] | None = None) -> Iterator[JsonObject]:
        """Yield the lines of `predictions.jsonl` for `row_indices`, or for every row."""
        evaluation_set = self.evaluation_set
        task = evaluation_set.task.definition
        converter = self.converter
        reference_lists = evaluation_set.table.references if evaluation_set.table.task.references else None
        split_indices = evaluation_set.row_indices.tolist()
        cluster_ids = evaluation_set.table.cluster_ids
        template_keys = describe_template(evaluation_set)
        for row_index in range(len(evaluation_set)) if row_indices is None else row_indices:
            prediction = self.predictions[row_index]
            record: JsonObject = {
                "task": task.name,
                "split": evaluation_set.split,
                "index": split_indices[row_index],
                **template_keys,
            }
            if cluster_ids is not None:
                record["cluster"] = int(cluster_ids[row_index])
            record |= converter.build_record(prediction, row_index)
            is_labeled = evaluation_set.is_labeled
            record["reference"] = converter.format_value(converter.targets[row_index]) if is_labeled else None
            if reference_lists:
                record["references"] = reference_lists[row_index]
            if is_labeled and (loss := converter.compute_loss(prediction, row_index)) is not None:
                record["loss"] = loss
            yield record


def describe_template(evaluation_set: EvaluationSet) -> JsonObject:
    """Return the record key that names the template, for the prompt style that has several."""
    has_templates = evaluation_set.settings.prompt_style == MULTIPROMPT
    return {"template": evaluation_set.task_format.name} if has_templates else {}


def iterate_input_records(results: Iterable[TaskResult]) -> Iterator[JsonObject]:
    """Yield the lines of `inputs.jsonl.gz`: one for each example, in however many templates it was scored."""
    for task_results in group_by_split_and_task(results):
        yield from iterate_split_inputs(
            select_scored_rows(task_results), task_results[0].evaluation_set.split
        )


def group_by_split_and_task(results: Iterable[TaskResult]) -> list[list[TaskResult]]:
    return group_by(results, lambda result: (result.evaluation_set.split, result.evaluation_set.task.name))


def select_scored_rows(results: Sequence[TaskResult]) -> SplitTable:
    """Return the rows of any of `results`, which are of one task and split. A template may skip rows."""
    evaluation_sets = [result.evaluation_set for result in results]
    first_set = evaluation_sets[0]
    row_indices = np.unique(
        np.concatenate([evaluation_set.row_indices for evaluation_set in evaluation_sets])
    )
    if len(row_indices) == len(first_set):
        return first_set.table
    full_table = first_set.task.splits[cast("Split", first_set.split)]
    return full_table.select_rows(np.searchsorted(full_table.row_indices, row_indices))


def validate_external_metrics(evaluation_set: EvaluationSet) -> None:
    """Raise `UserError` before training if a function or module is broken, or has no known direction."""
    task = evaluation_set.task.definition
    if not evaluation_set.is_labeled or not any(
        name.startswith(EXTERNAL_PREFIXES) for name in task.metric_names
    ):
        return
    converter = build_converter(evaluation_set)
    predictions = list(map(converter.build_correct_prediction, range(len(evaluation_set))))
    primary_metric = TaskResult(evaluation_set, predictions).primary_metric
    # An earlier release's run can be finished or evaluated with its task file as it is.
    settings = evaluation_set.settings
    is_legacy = settings.is_legacy_run if isinstance(settings, TrainConfig) else settings.has_legacy_weights
    if primary_metric.higher_is_better is None and not is_legacy:
        raise UserError(
            f"{task.name}: the direction of the metric {task.metric_names[0]} is not known. In the task "
            f'file, write its entry as {{name: "{task.metric_names[0]}", higher_is_better: false}} or true.'
        )


def compute_selection_scores(results: Iterable[TaskResult]) -> dict[str, float]:
    """Return, by task, the terms of the sum by which checkpoints are compared. Higher is better."""
    metrics = {}
    scores = []
    for result in results:
        if result.evaluation_set.is_labeled and (score := result.scores.primary_score) is not None:
            metrics[result.evaluation_set.task.name] = result.primary_metric
            scores.append(score)
    return dict(zip(metrics, make_scores_comparable(list(metrics.values()), scores), strict=True))


def tabulate_results[ValueT](
    results: Iterable[TaskResult], get_value: Callable[[TaskResult], ValueT]
) -> dict[str, dict[str, ValueT]]:
    """Return `get_value(result)` for each of `results`, by split and then by task."""
    table: dict[str, dict[str, ValueT]] = defaultdict(dict)
    for result in results:
        table[result.evaluation_set.split][result.evaluation_set.task.name] = get_value(result)
    return dict(table)


def collect_scores(results: Iterable[TaskResult]) -> ScoreTable:
    """Return the scores of the labeled `results`, by split and then by task."""
    labeled_results = [result for result in results if result.evaluation_set.is_labeled]
    return tabulate_results(labeled_results, lambda result: result.scores)


def collect_template_scores(
    results: Sequence[TaskResult], config: RunSettings
) -> dict[str, dict[str, dict[str, TemplateScores]]]:
    """Return the scores of the labeled `results` of the run `config`, by split, task and template."""
    trained_task_names = find_multiprompt_tasks(config)
    if isinstance(config, TrainConfig):
        tasks = [result.evaluation_set.task for result in results]
        trained_task_names |= {task.name for task in tasks if "train" in task.splits}
    table: dict[str, dict[str, dict[str, TemplateScores]]] = {}
    for result in results:
        evaluation_set = result.evaluation_set
        if evaluation_set.is_labeled:
            scores_by_task = table.setdefault(evaluation_set.split, {})
            scores_by_template = scores_by_task.setdefault(evaluation_set.task.name, {})
            is_trained = evaluation_set.task.trained_as in trained_task_names
            scores_by_template[evaluation_set.task_format.name] = TemplateScores(
                scores=result.scores, is_held_out=evaluation_set.task_format.is_held_out or not is_trained
            )
    return table


def compute_aggregate_scores(results: Sequence[TaskResult]) -> dict[str, dict[str, float]]:
    """Return the suites' overall scores, such as decaScore, by split and then by name."""
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for suite, suite_results in _iterate_suite_results(results):
        split = suite_results[0].evaluation_set.split
        task_scores = [result.scores for result in suite_results]
        if suite.total:
            table[split][suite.total] = sum(scores.primary_score or 0 for scores in task_scores)
        if suite.average:
            task_means = [fmean(value or 0 for value in scores.values.values()) for scores in task_scores]
            table[split][suite.average] = fmean(task_means)
    return dict(table)


def _iterate_suite_results(
    results: Sequence[TaskResult],
) -> Iterator[tuple[SuiteDefinition, list[TaskResult]]]:
    """Yield each suite that has an overall score, with the results of one split.

    A split is omitted unless it scores every task of the suite on the benchmark's original data.
    """
    original_results = [
        result
        for result in results
        if result.evaluation_set.is_labeled and not result.evaluation_set.task.is_substitute
    ]
    for suite in load_builtin_suites():
        # Resolving a suite parses all its task files, which a run with fewer tasks need not wait for.
        if not (suite.total or suite.average) or len(original_results) < len(suite.tasks):
            continue
        suite_tasks = resolve_tasks(suite.tasks)
        suite_results = [
            result for result in original_results if result.evaluation_set.task.definition in suite_tasks
        ]
        for split_results in group_by(suite_results, lambda result: result.evaluation_set.split):
            if len(split_results) == len(suite_tasks):
                yield suite, split_results
