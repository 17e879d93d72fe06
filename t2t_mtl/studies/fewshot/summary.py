"""Few-shot scores as a function of k, with confidence intervals over the held-out groups."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

import numpy as np

from t2t_mtl.metrics.confidence_intervals import estimate_mean
from t2t_mtl.runs.grouping import group_by
from t2t_mtl.studies.fewshot.trial import TrialRecord

_METRIC_BOUNDS = {"pearson": (-1, 1), "rmse": (0, np.inf), "score": (-np.inf, 100)}


class SummaryRecord(TypedDict):
    """A row of `summary.csv`. `gap` is the paired difference from the first method."""

    metric: str
    method: str
    k: int
    groups: int
    mean: float
    low: float | None
    high: float | None
    gap: float
    gap_low: float | None
    gap_high: float | None


def summarize_records(records: list[TrialRecord], metric_names: Sequence[str]) -> list[SummaryRecord]:
    """Return the mean over the held-out groups for each metric, k and method.

    Each group is one observation, because its repeats overlap and its targets have the same rows.
    """
    summary = []
    for metric_name in metric_names:
        for shot_records in group_by(records, lambda record: record["k"]):
            means_by_method = _compute_group_means(shot_records, metric_name)
            for method, group_means in means_by_method.items():
                reference_means = next(iter(means_by_method.values()))
                estimate = estimate_mean(group_means).clip_interval(*_METRIC_BOUNDS[metric_name])
                difference = estimate_mean(group_means - reference_means)
                summary.append(
                    SummaryRecord(
                        metric=metric_name,
                        method=method,
                        k=shot_records[0]["k"],
                        groups=len(group_means),
                        mean=estimate.mean,
                        low=estimate.low,
                        high=estimate.high,
                        gap=difference.mean,
                        gap_low=difference.low,
                        gap_high=difference.high,
                    )
                )
    return summary


def _compute_group_means(records: list[TrialRecord], metric_name: str) -> dict[str, np.ndarray]:
    """Return each method's `[group_count]` means of `metric_name`, ignoring undefined scores."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record[metric_name] is not None:
            scores[record["method"]][record["group"]].append(record[metric_name])
    return {
        method: np.array([fmean(group_scores) for group_scores in scores_by_group.values()])
        for method, scores_by_group in scores.items()
    }
