"""Choose on dev among methods that differ only in tuned hyperparameters, such as the learning rate."""

from collections.abc import Hashable
from statistics import fmean
from typing import NamedTuple

from t2t_mtl.config.base import SettingGroup
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.metrics.primary_metric import PrimaryMetric, combine_scores
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.runs.grouping import group_by

_OPTIMIZATION_SETTINGS = {
    name for name, field in TrainConfig.model_fields.items() if SettingGroup.OPTIMIZATION in field.metadata
}
# Any other setting, such as the family, a style or the balancer, defines a method.
# fmt: off
TUNED_SETTINGS = _OPTIMIZATION_SETTINGS - {"seed"} | {
    "beams", "cagrad_c", "early_stopping", "eval_every", "loss_weights", "lora_alpha", "lora_dropout",
    "mixing_limit", "prior", "shared_width", "temperature",
}
# fmt: on


def find_grids(entries: list[LeaderboardEntry]) -> list[list[LeaderboardEntry]]:
    """Return each set of entries that differ only in `TUNED_SETTINGS`, unless `tune` chose them."""
    candidates = [entry for entry in entries if not entry.is_tuned]
    partitions = group_by(candidates, lambda entry: entry.method.compute_key(TUNED_SETTINGS))
    return [grid for grid in partitions if len({entry.method.compute_key(()) for entry in grid}) > 1]


def select_on_dev(entries: list[LeaderboardEntry]) -> list[LeaderboardEntry]:
    """Set the `tuning_outcome` of each grid's entries, and return the rejected ones, the best on dev first.

    A grid is skipped unless all its runs have scores on the same dev examples.
    """
    dev_scores: dict[LeaderboardEntry, float] = {}
    for grid in find_grids(entries):
        dev_keys = set(map(_get_dev_key, grid))
        if len(dev_keys) > 1 or not all(dev_keys):
            continue
        scores = {entry: _compute_dev_score(entry) for entry in grid}
        for entry in grid:
            entry.tuning_outcome = "rejected"
        max(grid, key=scores.__getitem__).tuning_outcome = "selected"
        dev_scores |= scores
    rejected_entries = [entry for entry in dev_scores if entry.tuning_outcome == "rejected"]
    return sorted(rejected_entries, key=lambda entry: -dev_scores[entry])


class _DevScore(NamedTuple):
    metric: PrimaryMetric
    mean: float
    data_hashes: frozenset[str | None]


def _collect_dev_scores(entry: LeaderboardEntry) -> dict[str, _DevScore]:
    """Return the first metric on dev of each task that may choose hyperparameters, averaged over seeds.

    That excludes `eval_tasks`, and metrics whose direction is not known.
    """
    dev_scores = {}
    for seed_group in entry.method.seed_groups:
        results = seed_group.results
        evaluation = seed_group.first_result.evaluation
        for task_name, task_scores in evaluation.scores.get("dev", {}).items():
            definition = seed_group.first_result.provenance.task_definitions[task_name]
            metric = PrimaryMetric.from_stored_task(task_scores.primary_metric, definition)
            scores = [result.evaluation.compute_mean_score("dev", task_name) for result in results]
            if None in scores or metric.higher_is_better is None or task_name in evaluation.eval_task_names:
                continue
            data_hashes = frozenset(result.evaluation.data_hashes[task_name].get("dev") for result in results)
            dev_scores[task_name] = _DevScore(metric, fmean(score or 0.0 for score in scores), data_hashes)
    return dev_scores


def _get_dev_key(entry: LeaderboardEntry) -> frozenset[Hashable]:
    """Return a key of the dev examples, which is empty if there are none."""
    return frozenset((name, score.data_hashes) for name, score in _collect_dev_scores(entry).items())


def _compute_dev_score(entry: LeaderboardEntry) -> float:
    scores = _collect_dev_scores(entry).values()
    return combine_scores([score.metric for score in scores], [score.mean for score in scores])
