"""The statistics of one method on a leaderboard."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal

from t2t_mtl.config.protocol import LEGACY_PROTOCOL
from t2t_mtl.metrics.confidence_intervals import ScoreSample
from t2t_mtl.metrics.primary_metric import PrimaryMetric, combine_scores, have_common_scale
from t2t_mtl.pretrained.model_source import has_seen_tasks
from t2t_mtl.reporting.contrasts import (
    Contrast,
    Difference,
    Score,
    average_contrasts,
    estimate_differences,
    subtract_contrasts,
)
from t2t_mtl.reporting.forgetting import Forgetting, measure_forgetting
from t2t_mtl.reporting.suite_scores import SuiteScore
from t2t_mtl.runs.grouping import Method, SeedGroup
from t2t_mtl.runs.primary_scores import PrimaryScore

AVERAGE_LABEL = "average"
TIMED_PHASES = ("training", "evaluation")


@dataclass(eq=False)
class LeaderboardEntry:
    method: Method
    suite_scores: list[SuiteScore]
    difference_from_best: Difference | None = None
    """None for the best method of a comparison group, and for a method without an average."""
    tuning_outcome: Literal["selected", "rejected"] | None = None
    """The choice on dev among methods that differ only in tuned hyperparameters. None if there was none."""

    @property
    def task_names(self) -> list[str]:
        return list(self.method.seed_groups_by_task)

    def get_primary_score(self, task_name: str) -> PrimaryScore:
        """Return the score of the first seed. Its metric and row count hold for all seeds."""
        return self.method.seed_groups_by_task[task_name].first_result.primary_scores[task_name]

    def get_metric(self, task_name: str) -> str:
        return self.get_primary_score(task_name).metric

    @cached_property
    def metrics(self) -> dict[str, PrimaryMetric]:
        """The primary metric by task name."""
        return {
            task_name: seed_group.first_result.get_primary_metric(task_name)
            for task_name, seed_group in self.method.seed_groups_by_task.items()
        }

    @cached_property
    def samples(self) -> dict[str, ScoreSample]:
        """The samples by task name. A task whose score is undefined is omitted."""
        return {
            task_name: sample
            for seed_group in self.method.seed_groups
            for task_name, sample in seed_group.samples.items()
        }

    @property
    def has_common_scale(self) -> bool:
        return have_common_scale(list(self.metrics.values()))

    @property
    def has_average(self) -> bool:
        """Whether the score of every task is defined, and all are on one scale."""
        return len(self.samples) == len(self.task_names) and self.has_common_scale

    @cached_property
    def average_suite(self) -> SuiteScore | None:
        """The suite whose official average replaces the mean of the task scores."""
        suites = (suite for suite in self.suite_scores if suite.is_average)
        return next((suite for suite in suites if set(suite.task_names) == set(self.task_names)), None)

    @property
    def average_label(self) -> str:
        return self.average_suite.label if self.average_suite else AVERAGE_LABEL

    @cached_property
    def average_contrast(self) -> Contrast:
        """The terms of the mean over tasks. Empty unless `has_average`."""
        if not self.has_average:
            return []
        return self._build_average_contrast(self.method.seed_groups_by_task)

    def _build_average_contrast(self, seed_groups_by_task: Mapping[str, SeedGroup]) -> Contrast:
        if self.average_suite:
            return self.average_suite.build_contrast(seed_groups_by_task)
        return average_contrasts([[(1, seed_groups_by_task[name].samples[name])] for name in self.task_names])

    @cached_property
    def ranking_score(self) -> float | None:
        """Higher is better. None if a score is undefined, or if no metric has a known direction."""
        task_names = [name for name, metric in self.metrics.items() if metric.higher_is_better is not None]
        if not task_names or len(self.samples) < len(self.task_names):
            return None
        if self.average_suite and self.average:
            return self.average.estimate.mean * len(task_names)
        metrics = [self.metrics[task_name] for task_name in task_names]
        return combine_scores(metrics, [self.samples[name].seed_scores.mean() for name in task_names])

    @cached_property
    def scores(self) -> dict[str, Score]:
        """The mean score by task name."""
        return {task_name: Score([(1, sample)]) for task_name, sample in self.samples.items()}

    @cached_property
    def average(self) -> Score | None:
        """The mean of the tasks' scores, or None unless `has_average`."""
        return Score(self.average_contrast) if self.has_average else None

    @cached_property
    def _transfer_contrasts(self) -> dict[str, Contrast]:
        return {
            task_name: [(1, self.samples[task_name]), (-1, baseline.samples[task_name])]
            for task_name, baseline in self.method.baselines.items()
            if task_name in self.samples and task_name in baseline.samples
        }

    @cached_property
    def transfer(self) -> dict[str, Difference]:
        """The joint score minus the single-task score, by task name, for tasks that have a baseline."""
        differences = estimate_differences(list(self._transfer_contrasts.values()))
        return dict(zip(self._transfer_contrasts, differences, strict=True))

    @cached_property
    def average_transfer(self) -> Difference | None:
        """The joint average minus the single-task one, or None if a task has no baseline or no score."""
        if len(self._transfer_contrasts) < len(self.task_names) or not self.has_average:
            return None
        baseline_contrast = self._build_average_contrast(self.method.baselines)
        [difference] = estimate_differences([subtract_contrasts(self.average_contrast, baseline_contrast)])
        return difference

    @cached_property
    def forgetting(self) -> list[Forgetting]:
        return measure_forgetting(self.method)

    @property
    def seen_benchmarks(self) -> bool:
        """Whether an initial checkpoint was already trained on one of the scored benchmarks."""
        results = [seed_group.first_result for seed_group in self.method.seed_groups]
        return any(
            has_seen_tasks(result.primary_scores, seen_benchmarks=result.evaluation.model.seen_benchmarks)
            for result in results
        )

    @property
    def model_name(self) -> str:
        result = self.method.first_result
        return result.study.initial_model or result.evaluation.model.name

    @property
    def shot_count(self) -> int:
        return self.method.first_result.config.shots

    @property
    def is_held_out(self) -> bool:
        """Whether the tasks are the `eval_tasks` of the runs."""
        return self.method.first_result.is_held_out

    @property
    def is_tuned(self) -> bool:
        """Whether a study's `tune` chose the settings."""
        return self.method.first_result.study.tuning is not None

    @property
    def variant_index(self) -> int | None:
        return self.method.first_result.study.variant_index

    @property
    def uses_adapters(self) -> bool:
        return bool(self.method.hyperparameters.get("lora_rank"))

    @property
    def protocol(self) -> int:
        return self.method.hyperparameters["protocol"]

    @property
    def is_legacy(self) -> bool:
        return self.protocol == LEGACY_PROTOCOL

    def compute_invalid_percent(self, task_name: str) -> float:
        """Return the percentage of examples with an invalid output, averaged over seeds."""
        results = self.method.seed_groups_by_task[task_name].results
        primary_scores = [result.primary_scores[task_name] for result in results]
        return 100 * fmean(score.invalid_count / score.row_count for score in primary_scores)

    def compute_duration(self, phase: str) -> float:
        """Return the seconds spent in `phase`, averaged over seeds and summed over the method's models."""
        return sum(
            fmean(result.evaluation.durations.get(phase, 0.0) for result in seed_group.results)
            for seed_group in self.method.seed_groups
        )
