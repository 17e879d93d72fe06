"""Group runs into the methods of a comparison: aggregate seeds, and match joint runs with their baselines."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.metrics.confidence_intervals import ScoreSample
from t2t_mtl.runs.baselines import BASELINE_NAME, compute_baseline_overrides
from t2t_mtl.runs.discovery import RunResult
from t2t_mtl.runs.hyperparameters import ANCESTORS_KEY, collect_hyperparameters, omit_hyperparameters
from t2t_mtl.runs.schema import JsonObject

GROUP_PREFIX = "group-"
_SEED_SUFFIX_PATTERN = re.compile(r"[-_ .]*((?<![a-z])(seed|s))?[-_ =]*\d*$", re.IGNORECASE)


def group_by[ItemT](items: Iterable[ItemT], key: Callable[[ItemT], Hashable]) -> list[list[ItemT]]:
    """Partition `items` by `key`. Groups are in order of first occurrence, and keep the order of `items`."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """Runs that differ only in their seeds, sorted by seed."""

    results: list[RunResult]
    _groups_by_metric: dict[str, "SeedGroup"] = field(default_factory=dict, init=False)

    @property
    def first_result(self) -> RunResult:
        return self.results[0]

    @property
    def trained_task_names(self) -> list[str]:
        return list(self.first_result.evaluation.training_summaries)

    @cached_property
    def hyperparameters(self) -> JsonObject:
        return collect_hyperparameters(self.first_result, self.first_result.config)

    @cached_property
    def samples(self) -> dict[str, ScoreSample]:
        """By task, for the tasks whose score is defined in every run."""
        seeds = tuple(result.seed for result in self.results)
        samples = {}
        for task_name in self.first_result.primary_scores:
            scores = [result.primary_scores[task_name] for result in self.results]
            if any(score.score is None for score in scores):
                continue
            has_row_scores = all(score.row_scores is not None for score in scores)
            metric = self.first_result.get_primary_metric(task_name)
            samples[task_name] = ScoreSample(
                task=task_name,
                seeds=seeds,
                seed_scores=np.array([score.score for score in scores]),
                row_scores=np.array([score.row_scores for score in scores]) if has_row_scores else None,
                bounds=metric.bounds,
                is_proportion=metric.is_proportion,
            )
        return samples

    def select_metric(self, metric_name: str) -> "SeedGroup":
        """Return these runs with the scores of `metric_name`, in the tasks that have it."""
        if metric_name not in self._groups_by_metric:
            results = [result.select_metric(metric_name) for result in self.results]
            self._groups_by_metric[metric_name] = SeedGroup(results)
        return self._groups_by_metric[metric_name]

    def get_parent_task(self, task_name: str) -> str:
        """Return the task whose training data serves `task_name`, which is usually that task itself."""
        return self.first_result.provenance.task_definitions[task_name].get("trained_as", task_name)


@dataclass(eq=False)
class Method:
    """A leaderboard entry: one seed group, or several that partition the tasks."""

    name: str
    seed_groups: list[SeedGroup]
    baselines: dict[str, SeedGroup] = field(default_factory=dict)
    """The matched single-task runs, by task."""
    is_baseline: bool = False

    @cached_property
    def seed_groups_by_task(self) -> dict[str, SeedGroup]:
        """For each scored task, the runs that scored it."""
        return {
            task_name: group for group in self.seed_groups for task_name in group.first_result.primary_scores
        }

    @property
    def first_result(self) -> RunResult:
        return self.seed_groups[0].first_result

    @property
    def seed_count(self) -> int:
        return min(len(group.results) for group in self.seed_groups)

    @property
    def hyperparameters(self) -> JsonObject:
        return self.seed_groups[0].hyperparameters

    @property
    def is_biased(self) -> bool:
        return any(group.first_result.is_biased for group in self.seed_groups)

    def has_baseline(self, other: "Method") -> bool:
        return other.is_baseline and set(other.seed_groups) == set(self.baselines.values())

    def compute_key(self, ignored_names: Collection[str]) -> str:
        """Return a key that is equal for methods that differ only in the hyperparameters `ignored_names`."""
        values = omit_hyperparameters(self.hyperparameters, ignored_names)
        task_groups = sorted(sorted(group.trained_task_names) for group in self.seed_groups)
        return json.dumps([values, task_groups])


def find_methods(results: list[RunResult]) -> list[Method]:
    """Group `results` into methods with unique names.

    If every task of a joint method has a matched single-task baseline, those baselines are merged into one
    method with `is_baseline` set, and are not listed individually.
    """
    seed_groups = [
        group
        for matching_results in group_by(results, _compute_run_key)
        for group in _split_repeated_seeds(matching_results)
    ]
    methods = [Method(_derive_name(groups[0]), groups) for groups in group_by(seed_groups, _get_method_key)]
    single_task_groups = _index_single_task_groups(seed_groups)
    for method in methods:
        trained_task_count = sum(len(group.trained_task_names) for group in method.seed_groups)
        for group in method.seed_groups:
            if trained_task_count > 1 or group.first_result.study.baseline_ids:
                method.baselines |= _match_baselines(group, single_task_groups)

    matched_methods = [
        method for method in methods if len(method.baselines) == len(method.seed_groups_by_task)
    ]
    merged_groups = {group for method in matched_methods for group in method.baselines.values()}
    methods = [
        method
        for method in methods
        if len(method.seed_groups) > 1 or method.seed_groups[0] not in merged_groups
    ]
    _disambiguate_names(methods)
    return methods + _build_baseline_methods(matched_methods)


def _compute_task_signature(result: RunResult, task_name: str) -> str:
    """Return a key for a task's definition, prompts and rows that does not depend on its file locations."""
    stored_definition = result.provenance.task_definitions[task_name]
    definition = {key: value for key, value in stored_definition.items() if key != "source"}
    data_hashes = result.evaluation.data_hashes[task_name]
    score_shape = None
    if score := result.primary_scores.get(task_name):
        row_score_count = None if score.row_scores is None else len(score.row_scores)
        score_shape = (score.metric, score.row_count, row_score_count, score.template_count)
    prompt_hash = result.provenance.prompt_hashes[task_name]
    return json.dumps(
        [definition, prompt_hash, data_hashes.get("train"), data_hashes.get(result.split), score_shape]
    )


def _compute_run_key(result: RunResult) -> str:
    """Return a key that is equal for runs that differ only in their seeds."""
    task_names = sorted({*result.primary_scores, *result.evaluation.training_summaries})
    signatures = {task_name: _compute_task_signature(result, task_name) for task_name in task_names}
    hyperparameters = collect_hyperparameters(result, result.config)
    return json.dumps([result.config.name, hyperparameters, signatures, sorted(result.primary_scores)])


def _get_directory_stem(result: RunResult) -> str:
    """Return the run directory's name without its seed suffix, or the parent's name if nothing remains."""
    path = result.run.path.absolute()
    return _SEED_SUFFIX_PATTERN.sub("", path.name) or path.parent.name


def _split_repeated_seeds(results: list[RunResult]) -> list[SeedGroup]:
    """Partition `results` by directory until no group repeats a seed: a repeated seed is not a new sample."""

    def split_results(
        subset: list[RunResult], keys: list[Callable[[RunResult], Hashable]]
    ) -> list[SeedGroup]:
        if len({result.seed for result in subset}) == len(subset):
            return [SeedGroup(sorted(subset, key=lambda result: result.seed))]
        key, *remaining_keys = keys
        return [group for part in group_by(subset, key) for group in split_results(part, remaining_keys)]

    return split_results(
        results, [lambda result: result.run.path.parent, _get_directory_stem, lambda result: result]
    )


def _get_method_key(group: SeedGroup) -> Hashable:
    """Return a key that is equal for the task groups of one sweep variant, and otherwise unique.

    A sweep stores these in sibling directories `group-N`, and gives their runs the same name.
    """
    directory = group.first_result.run.path.absolute().parent
    name = group.first_result.config.name
    # Each group's model has its own scores on the held-out tasks.
    if name and not group.first_result.is_held_out and re.fullmatch(rf"{GROUP_PREFIX}\d+", directory.name):
        return directory.parent, name
    return group


def _compute_baseline_key(result: RunResult, hyperparameters: JsonObject, task_name: str) -> str:
    # A single-task run lacks only characters that its task does not use.
    hyperparameters = hyperparameters | {"added_characters": None}
    return json.dumps([hyperparameters, task_name, _compute_task_signature(result, task_name)])


def _index_single_task_groups(seed_groups: list[SeedGroup]) -> dict[str, list[SeedGroup]]:
    """Index the single-task groups by baseline key, and by their method id in a study."""
    groups_by_key = defaultdict(list)
    for group in seed_groups:
        result = group.first_result
        if len(group.trained_task_names) == 1 and not result.is_held_out and not result.study.stages:
            key = _compute_baseline_key(result, group.hyperparameters, group.trained_task_names[0])
            groups_by_key[key].append(group)
            if method_id := result.study.method_id:
                groups_by_key[method_id].append(group)
    return groups_by_key


def _select_baseline(joint_group: SeedGroup, candidates: Iterable[SeedGroup]) -> SeedGroup | None:
    """Prefer runs with the tokenizer of `joint_group`, and then runs that were created as baselines."""

    def get_preference(candidate: SeedGroup) -> tuple[bool, bool]:
        result = candidate.first_result
        joint_characters = joint_group.first_result.evaluation.added_characters
        return result.evaluation.added_characters == joint_characters, result.config.name == BASELINE_NAME

    return max(candidates, key=get_preference, default=None)


def _compute_baseline_keys(result: RunResult) -> dict[str, str]:
    """Return the baseline key of each task that `result` was trained on."""
    if not isinstance(result.config, TrainConfig):
        return {}
    summaries = result.evaluation.training_summaries
    train_row_counts = {task_name: summary.row_count for task_name, summary in summaries.items()}
    overrides_by_task = compute_baseline_overrides(
        result.config, result.provenance.task_definitions, train_row_counts
    )
    keys = {}
    for task_name, overrides in overrides_by_task.items():
        hyperparameters = collect_hyperparameters(result, result.config.model_copy(update=overrides))
        keys[task_name] = _compute_baseline_key(result, hyperparameters, task_name)
    return keys


def _match_baselines(
    group: SeedGroup, single_task_groups: Mapping[str, list[SeedGroup]]
) -> dict[str, SeedGroup]:
    """Return, by scored task, the baselines that the study names, or that match `group`'s settings."""
    result = group.first_result
    if result.is_held_out:
        return {}
    keys = result.study.baseline_ids or _compute_baseline_keys(result)
    candidates = {
        task_name: _select_baseline(group, single_task_groups.get(key, [])) for task_name, key in keys.items()
    }
    baselines = {}
    for task_name in result.primary_scores:
        candidate = candidates.get(group.get_parent_task(task_name))
        if candidate is None or task_name not in candidate.first_result.primary_scores:
            continue
        signature = _compute_task_signature(result, task_name)
        if _compute_task_signature(candidate.first_result, task_name) == signature:
            baselines[task_name] = candidate
    return baselines


def _build_baseline_methods(matched_methods: list[Method]) -> list[Method]:
    """Return one method for each distinct set of baselines, named after the first method that uses it."""
    method_groups = group_by(matched_methods, lambda method: frozenset(method.baselines.values()))
    baseline_methods = []
    for joint_method, *_ in method_groups:
        name = BASELINE_NAME if len(method_groups) == 1 else f"{joint_method.name}, {BASELINE_NAME}"
        seed_groups = list(dict.fromkeys(joint_method.baselines.values()))
        baseline_methods.append(Method(name, seed_groups, is_baseline=True))
    return baseline_methods


def _derive_name(group: SeedGroup) -> str:
    """Return the runs' `name` setting, or else the common prefix of their directory names."""
    if group.first_result.config.name:
        return group.first_result.config.name
    first_directory_name = group.first_result.run.path.absolute().name
    if len(group.results) == 1 and _SEED_SUFFIX_PATTERN.sub("", first_directory_name):
        return first_directory_name
    common_stem = os.path.commonprefix(list(map(_get_directory_stem, group.results)))  # noqa: RUF071
    return common_stem.rstrip("-_ .") or first_directory_name


def _get_name_key(method: Method) -> Hashable:
    return method.name, frozenset(method.seed_groups_by_task)


def _disambiguate_names(methods: list[Method]) -> None:
    """Append the differing settings, or else a counter, to the names of methods with equal name and tasks."""
    for duplicates in group_by(methods, _get_name_key):
        _append_differing_settings(duplicates)
    name_counts = Counter[Hashable]()
    for method in methods:
        key = _get_name_key(method)
        name_counts[key] += 1
        if name_counts[key] > 1:
            method.name += f" ({name_counts[key]})"


def _append_differing_settings(methods: list[Method]) -> None:
    settings_by_method = [
        {"model": method.first_result.config.model} | method.hyperparameters for method in methods
    ]
    differing_names = [
        name
        for name, value in settings_by_method[0].items()
        if name != ANCESTORS_KEY and any(settings.get(name) != value for settings in settings_by_method)
    ]
    if "model" in differing_names:
        # These follow from the model, whose name is more readable.
        differing_names = [name for name in differing_names if name not in ("checkpoint", "added_characters")]
    if not differing_names:
        return
    for method, settings in zip(methods, settings_by_method, strict=True):
        assignments = ", ".join(f"{name}={settings.get(name)}" for name in differing_names)
        method.name += f" ({assignments})"
