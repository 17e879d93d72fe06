"""How the later stages of a study change the scores on the tasks of earlier ones."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from t2t_mtl.errors import UserError
from t2t_mtl.metrics.primary_metric import PrimaryMetric
from t2t_mtl.reporting.contrasts import Difference, Score, estimate_differences, subtract_contrasts
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.discovery import RunResult, load_result
from t2t_mtl.runs.grouping import Method, SeedGroup

logger = logging.getLogger(__name__)


class _StageScores(NamedTuple):
    seed_group: SeedGroup
    task_name: str
    metric: PrimaryMetric
    before: Score
    after: Score


class Forgetting(NamedTuple):
    seed_group: SeedGroup
    """The runs of the last stage."""
    task_name: str
    metric: PrimaryMetric
    before: Score
    """The score after the last stage that trained the task."""
    after: Score
    """The score of the final model on the same examples."""
    difference: Difference
    model_task_name: str | None
    """The first task of the last stage, if the method has several models."""

    def format_label(self, get_task_label: Callable[[str], str] = str) -> str:
        """Return a label that is unique within the method."""
        label = get_task_label(self.task_name)
        return (
            label if self.model_task_name is None else f"{label} after {get_task_label(self.model_task_name)}"
        )


def measure_forgetting(method: Method) -> list[Forgetting]:
    """Return the change of each task that only earlier stages of `method` trained."""
    if method.first_result.is_held_out:
        return []
    stage_scores = []
    for seed_group in method.seed_groups:
        for stage_index in range(len(seed_group.first_result.study.stages)):
            try:
                stage_scores += list(_iterate_stage_scores(seed_group, stage_index))
            except UserError as error:
                logger.warning("Omitted from the forgetting of %s: %s", method.name, error)
    contrasts = [subtract_contrasts(scores.after.contrast, scores.before.contrast) for scores in stage_scores]
    has_several_models = len(method.seed_groups) > 1
    changes = []
    for scores, difference in zip(stage_scores, estimate_differences(contrasts), strict=True):
        model_task_name = scores.seed_group.trained_task_names[0] if has_several_models else None
        changes.append(Forgetting(*scores, difference, model_task_name))
    return changes


def _iterate_stage_scores(seed_group: SeedGroup, stage_index: int) -> Iterator[_StageScores]:
    stage_results = []
    final_results = []
    for result in seed_group.results:
        stage = result.study.stages[stage_index]
        if stage.forgetting_run is None:
            return
        stage_results.append(_load_related_result(result, stage.run))
        final_results.append(_load_related_result(result, stage.forgetting_run))
    seeds = tuple(result.seed for result in seed_group.results)
    stage_group = SeedGroup(stage_results)
    for task_name, final_sample in SeedGroup(final_results).samples.items():
        if task_name not in stage_group.samples:
            continue
        results = [*stage_results, *final_results]
        if len({result.evaluation.data_hashes[task_name].get(result.split) for result in results}) > 1:
            raise UserError(
                f"{task_name} was scored on different examples before and after the later stages."
            )
        yield _StageScores(
            seed_group,
            task_name,
            stage_group.first_result.get_primary_metric(task_name),
            before=Score([(1, replace(stage_group.samples[task_name], seeds=seeds))]),
            after=Score([(1, replace(final_sample, seeds=seeds))]),
        )


def _load_related_result(result: RunResult, relative_path: str) -> RunResult:
    run = Run((result.run.path / relative_path).resolve())
    return load_result(run, result.split).select_metric(result.metric_name)
