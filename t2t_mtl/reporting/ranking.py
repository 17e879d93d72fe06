"""Partition methods into comparison groups, and rank the methods of each group."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from t2t_mtl.reporting.contrasts import estimate_differences, subtract_contrasts
from t2t_mtl.reporting.display_names import build_display_names
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.suite_scores import find_suite_scores
from t2t_mtl.reporting.tuning import select_on_dev
from t2t_mtl.runs.grouping import Method, group_by

_MAX_REASON_COUNT = 3


@dataclass(frozen=True)
class ComparisonGroup:
    """Methods that were trained on the same data and scored on the same examples."""

    entries: list[LeaderboardEntry]
    """In rank order, best first."""
    task_names: list[str]
    separation_reason: str | None
    """Why the group is not merged with an earlier one. None if that needs no explanation."""

    @property
    def best_entry(self) -> LeaderboardEntry:
        return self.entries[0]

    @cached_property
    def display_names(self) -> dict[str, str]:
        """The display name of each of `task_names`, in that order."""
        return {task_name: self.get_display_name(task_name) for task_name in self.task_names}

    def get_display_name(self, task_name: str) -> str:
        """Return the display name of any task, including one of an earlier stage."""
        return self._all_display_names.get(task_name, task_name)

    @cached_property
    def _all_display_names(self) -> dict[str, str]:
        stage_task_names = [
            task_name
            for entry in self.entries
            for stage in entry.method.first_result.study.stages
            for task_name in stage.task_names
        ]
        return build_display_names(dict.fromkeys(self.task_names + stage_task_names))

    @cached_property
    def displayed_entries(self) -> list[LeaderboardEntry]:
        """`entries` in the order of their study, or else by rank. A baseline follows its methods."""
        entries = [entry for entry in self.entries if not entry.method.is_baseline]
        if all(entry.variant_index is not None for entry in entries):
            candidates = [entry for entry in entries if entry.tuning_outcome != "rejected"]
            rejected_entries = [entry for entry in entries if entry.tuning_outcome == "rejected"]
            entries = sorted(candidates, key=lambda entry: entry.variant_index or 0) + rejected_entries
        for baseline in self.entries:
            if baseline.method.is_baseline:
                entries.insert(_find_baseline_index(entries, baseline), baseline)
        return entries

    @property
    def shows_average(self) -> bool:
        return len(self.task_names) > 1 and self.best_entry.has_common_scale

    @property
    def is_ranked(self) -> bool:
        """False if no method has a score whose direction is known."""
        return self.best_entry.ranking_score is not None


def _find_baseline_index(entries: list[LeaderboardEntry], baseline: LeaderboardEntry) -> int:
    """Return the index after the first consecutive `entries` whose baseline is `baseline`."""
    matches = [entry.method.has_baseline(baseline.method) for entry in entries]
    indices = (index for index in range(1, len(entries)) if matches[index - 1] and not matches[index])
    return next(indices, len(entries))


def build_comparison_groups(methods: list[Method]) -> list[ComparisonGroup]:
    """Partition and rank `methods`. Groups with more tasks, and then with more methods, come first.

    Groups of held-out tasks are last.
    """
    partitions = [
        partition
        for same_evaluation_methods in group_by(methods, _get_evaluation_key)
        for partition in _partition_by_training_data(same_evaluation_methods)
    ]
    partitions.sort(
        key=lambda partition: (
            all(method.first_result.is_held_out for method in partition),
            -len(partition[0].seed_groups_by_task),
            partition[0].is_biased,
            -len(partition),
        )
    )
    representatives = [partition[0] for partition in partitions]
    return [
        ComparisonGroup(
            entries=_rank_methods(partition),
            task_names=list(representative.seed_groups_by_task),
            separation_reason=_describe_separation(representative, representatives),
        )
        for partition, representative in zip(partitions, representatives, strict=True)
    ]


def _get_task_evaluation_key(method: Method, task_name: str) -> Hashable:
    result = method.seed_groups_by_task[task_name].first_result
    primary_score = result.primary_scores[task_name]
    data_hash = result.evaluation.data_hashes[task_name].get(result.split)
    metric = result.get_primary_metric(task_name)
    return metric.label, metric.higher_is_better, primary_score.row_count, data_hash


def _get_evaluation_key(method: Method) -> Hashable:
    return method.is_biased, frozenset(
        (task_name, _get_task_evaluation_key(method, task_name)) for task_name in method.seed_groups_by_task
    )


def _get_training_hashes(method: Method) -> dict[str, str | None]:
    """Return no hashes for held-out tasks, on which models with any training data are compared."""
    if method.first_result.is_held_out:
        return {}
    return {
        task_name: seed_group.first_result.evaluation.data_hashes[task_name].get("train")
        for seed_group in method.seed_groups
        for task_name in seed_group.trained_task_names
    }


def _partition_by_training_data(methods: list[Method]) -> list[list[Method]]:
    """Group `methods` by training data. Methods that were only evaluated join the largest partition."""
    trained_methods = [method for method in methods if _get_training_hashes(method)]
    untrained_methods = [method for method in methods if not _get_training_hashes(method)]
    if not trained_methods:
        return [untrained_methods]
    partitions = group_by(trained_methods, lambda method: frozenset(_get_training_hashes(method).items()))
    partitions.sort(key=len, reverse=True)
    partitions[0].extend(untrained_methods)
    return partitions


def _describe_separation(method: Method, representatives: list[Method]) -> str | None:
    """Explain why the group of `method` is separate. `representatives` has one method of each group."""
    if method is representatives[0]:
        return None
    task_names = method.seed_groups_by_task.keys()
    reference = next(other for other in representatives if other.seed_groups_by_task.keys() == task_names)
    if reference is method and method.first_result.is_held_out:
        return None
    if reference is method:
        return "Not ranked with table 1, because the tasks differ."
    reasons = [
        reason
        for task_name in task_names
        if (reason := _describe_evaluation_mismatch(method, reference, task_name))
    ]
    if method.is_biased != reference.is_biased:
        reasons.insert(0, "dev scores selected the checkpoints of only one of the two tables")
    reason_text = "; ".join(reasons[:_MAX_REASON_COUNT]) or "the training data differ"
    table_number = representatives.index(reference) + 1
    return f"Not ranked with table {table_number}, because {reason_text}."


def _describe_evaluation_mismatch(method: Method, reference: Method, task_name: str) -> str | None:
    result = method.seed_groups_by_task[task_name].first_result
    reference_result = reference.seed_groups_by_task[task_name].first_result
    metric = result.get_primary_metric(task_name)
    reference_metric = reference_result.get_primary_metric(task_name)
    if metric.label != reference_metric.label:
        return f"{task_name} is scored by {metric.label} instead of {reference_metric.label}"
    if metric.higher_is_better != reference_metric.higher_is_better:
        return f"the direction of {task_name}'s metric differs"
    score = result.primary_scores[task_name]
    reference_score = reference_result.primary_scores[task_name]
    if score.row_count != reference_score.row_count:
        return (
            f"{task_name} was scored on {score.row_count:,} examples instead of {reference_score.row_count:,}"
        )
    if _get_task_evaluation_key(method, task_name) != _get_task_evaluation_key(reference, task_name):
        return f"{task_name} was scored on different examples"
    return None


def _rank_methods(methods: list[Method]) -> list[LeaderboardEntry]:
    """Sort `methods` by score, and test each one against the best.

    Methods that lost a choice of hyperparameters on dev follow all the others, in their order on dev.
    """
    entries = list(map(LeaderboardEntry, methods, find_suite_scores(methods)))
    rejected_entries = select_on_dev(entries)
    entries = [entry for entry in entries if entry not in rejected_entries]
    entries.sort(key=lambda entry: math.inf if entry.ranking_score is None else -entry.ranking_score)
    entries += rejected_entries
    comparable_entries = [entry for entry in entries if entry.has_average and entry.ranking_score is not None]
    if not comparable_entries:
        return entries
    best_entry, *other_entries = comparable_entries
    contrasts = [
        subtract_contrasts(entry.average_contrast, best_entry.average_contrast) for entry in other_entries
    ]
    # The best method is selected from the data, so the family of tests consists of all pairs.
    pair_count = math.comb(len(comparable_entries), 2)
    differences = estimate_differences(contrasts, test_count=pair_count)
    for entry, difference in zip(other_entries, differences, strict=True):
        entry.difference_from_best = difference
    return entries
