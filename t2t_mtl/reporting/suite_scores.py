"""The official overall scores of built-in suites, such as SuperGLUE's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from t2t_mtl.config.task import SuiteDefinition
from t2t_mtl.data.registry import load_builtin_suites
from t2t_mtl.reporting.contrasts import Contrast, Score, average_contrasts
from t2t_mtl.runs.grouping import Method, SeedGroup

_SUITE_SCORE_LABELS = {"superglue_score": "SuperGLUE score", "decascore": "decaScore"}


@dataclass(frozen=True, kw_only=True)
class SuiteScore:
    name: str
    """The key in `totals` of `evaluation.json`."""
    task_names: list[str]
    is_average: bool
    """True for the mean of each task's mean over its metrics, and False for the sum of primary scores."""
    method: Method

    @property
    def label(self) -> str:
        return _SUITE_SCORE_LABELS.get(self.name, self.name)

    @cached_property
    def score(self) -> Score:
        return Score(self.build_contrast(self.method.seed_groups_by_task))

    def build_contrast(self, seed_groups_by_task: Mapping[str, SeedGroup]) -> Contrast:
        if not self.is_average:
            return [(1, seed_groups_by_task[name].samples[name]) for name in self.task_names]
        return average_contrasts(
            [_average_metrics(seed_groups_by_task[name], name) for name in self.task_names]
        )


def _average_metrics(seed_group: SeedGroup, task_name: str) -> Contrast:
    result = seed_group.first_result
    metric_names = result.evaluation.scores[result.split][task_name].values
    return average_contrasts(
        [[(1, seed_group.select_metric(name).samples[task_name])] for name in metric_names]
    )


@cache
def _load_suites() -> list[SuiteDefinition]:
    return load_builtin_suites()


def find_suite_scores(methods: list[Method]) -> list[list[SuiteScore]]:
    """Return the same suites' scores for each of `methods`, which were scored on the same examples.

    A suite is included if those are all its tasks' original examples, and no score is undefined.
    """
    suite_scores: list[list[SuiteScore]] = [[] for _ in methods]
    for suite in _load_suites():
        name = suite.average or suite.total
        if not name or not all(_has_scores(method, suite.tasks) for method in methods):
            continue
        if any(_has_original_data(method, name) for method in methods):
            for method, scores in zip(methods, suite_scores, strict=True):
                scores.append(
                    SuiteScore(
                        name=name, task_names=suite.tasks, is_average=bool(suite.average), method=method
                    )
                )
    return suite_scores


def _has_scores(method: Method, task_names: list[str]) -> bool:
    if method.first_result.metric_name is not None or not method.seed_groups_by_task.keys() >= set(
        task_names
    ):
        return False
    return all(
        None not in result.evaluation.scores[result.split][task_name].values.values()
        for task_name in task_names
        for result in method.seed_groups_by_task[task_name].results
    )


def _has_original_data(method: Method, suite_score_name: str) -> bool:
    if len(method.seed_groups) == 1:
        result = method.first_result
        return suite_score_name in result.evaluation.aggregate_scores.get(result.split, {})
    # No single run has all tasks, so none stores the score. Substitute data always has a warning.
    return not any(group.first_result.evaluation.data_warnings for group in method.seed_groups)
