"""Gradient conflict statistics, from inner products of task gradients.

Task k has n small batches of b rows, with gradients g_i and their mean G. The unbiased estimates of its true
squared norm Q and covariance trace S are those of McCandlish et al. 2018, appendix A.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from t2t_mtl.metrics.confidence_intervals import CONFIDENCE_LEVEL

# With fewer small batches, the variance of Q cannot be estimated.
MIN_SMALL_BATCH_COUNT = 3

type TaskPair = tuple[int, int]


@dataclass(frozen=True)
class InnerProducts:
    """Inner products over a subset of the parameters. Those of disjoint subsets are additive."""

    gram: np.ndarray
    """`[task_count, task_count]`: G_k . G_l."""
    squared_norms: np.ndarray
    """`[small_batch_count]`, ordered by task: g_i . g_i."""
    sketched_products: np.ndarray
    """`[small_batch_count, task_count]`: g_i . G_l in a random projection. Only the intervals use it."""
    sketched_squared_norms: np.ndarray
    """`[small_batch_count]`: g_i . g_i in the same projection."""

    def __add__(self, other: "InnerProducts") -> "InnerProducts":
        return InnerProducts(
            gram=self.gram + other.gram,
            squared_norms=self.squared_norms + other.squared_norms,
            sketched_products=self.sketched_products + other.sketched_products,
            sketched_squared_norms=self.sketched_squared_norms + other.sketched_squared_norms,
        )


class ConflictStatistics:
    """Cosine similarities, norms and noise scales of task gradients. An undefined statistic is NaN.

    Task k has `small_batch_counts[k]` small batches of `small_batch_sizes[k]` rows.
    """

    @np.errstate(divide="ignore", invalid="ignore")
    def __init__(
        self, inner_products: InnerProducts, small_batch_counts: np.ndarray, small_batch_sizes: np.ndarray
    ) -> None:
        self.gram = inner_products.gram
        self.small_batch_counts = small_batch_counts
        self.squared_norms = np.diag(self.gram)
        self.cosines = self.gram / np.sqrt(np.outer(self.squared_norms, self.squared_norms))

        task_starts = np.cumsum(small_batch_counts) - small_batch_counts
        mean_squared_norms = np.add.reduceat(inner_products.squared_norms, task_starts) / small_batch_counts
        degrees_of_freedom = np.where(small_batch_counts > 1, small_batch_counts - 1, np.nan)
        summed_squared_norms = small_batch_counts * self.squared_norms
        self.true_squared_norms = (summed_squared_norms - mean_squared_norms) / degrees_of_freedom
        variances = mean_squared_norms - self.squared_norms
        self.covariance_traces = variances * small_batch_sizes * small_batch_counts / degrees_of_freedom

        self._centered_products: list[np.ndarray] = []
        self._squared_norm_influences: list[np.ndarray] = []
        for task_index, (start, count) in enumerate(zip(task_starts, small_batch_counts, strict=True)):
            products = inner_products.sketched_products[start : start + count]
            squared_norms = inner_products.sketched_squared_norms[start : start + count]
            self._centered_products.append(products - products.mean(axis=0))
            self._squared_norm_influences.append(
                _compute_squared_norm_influences(products[:, task_index], squared_norms)
            )
        standard_errors = np.sqrt(list(map(_compute_mean_variance, self._squared_norm_influences)))
        critical_values = stats.t.ppf(CONFIDENCE_LEVEL, degrees_of_freedom)
        self.significant_mask = self.true_squared_norms > critical_values * standard_errors
        """`[task_count]`: whether the true squared norm is significantly above 0."""
        self._true_norms = np.sqrt(np.where(self.significant_mask, self.true_squared_norms, np.nan))
        self.corrected_cosines = self.gram / np.outer(self._true_norms, self._true_norms)
        np.fill_diagonal(self.corrected_cosines, self._true_norms / self._true_norms)

    @property
    def significant_pairs(self) -> list[TaskPair]:
        """The pairs of task indices whose noise-corrected cosine is defined."""
        return list(combinations(np.flatnonzero(self.significant_mask).tolist(), 2))

    def estimate_mean_cosine(self, pairs: Sequence[TaskPair]) -> tuple[float, float, float]:
        """Return the mean noise-corrected cosine of `pairs`, and the bounds of its delta-method interval."""
        if not pairs:
            return np.nan, np.nan, np.nan
        reversed_pairs = [(second_index, first_index) for first_index, second_index in pairs]
        influences: dict[int, np.ndarray] = {}
        for task_index, other_index in [*pairs, *reversed_pairs]:
            pair_influences = self._compute_cosine_influences(task_index, other_index)
            influences[task_index] = influences.get(task_index, 0) + pair_influences / len(pairs)
        variances = np.array(list(map(_compute_mean_variance, influences.values())))
        mean = float(np.mean([self.corrected_cosines[pair] for pair in pairs]))
        margin = 0.0
        if total_variance := variances.sum():
            task_degrees_of_freedom = self.small_batch_counts[list(influences)] - 1
            # The Welch-Satterthwaite equation.
            degrees_of_freedom = 1 / (np.square(variances / total_variance) / task_degrees_of_freedom).sum()
            margin = stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, degrees_of_freedom) * np.sqrt(total_variance)
        estimate, low, high = np.clip([mean, mean - margin, mean + margin], -1, 1).tolist()
        return estimate, low, high

    def _compute_cosine_influences(self, task_index: int, other_index: int) -> np.ndarray:
        """Return the influence of each small batch of `task_index` on its cosine with `other_index`."""
        norm_product = self._true_norms[task_index] * self._true_norms[other_index]
        numerator_influences = self._centered_products[task_index][:, other_index] / norm_product
        denominator_influences = (
            self.corrected_cosines[task_index, other_index]
            * self._squared_norm_influences[task_index]
            / (2 * self.true_squared_norms[task_index])
        )
        return numerator_influences - denominator_influences

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_summary(self) -> dict[str, Any]:
        """Return the scalar statistics over all tasks, under their keys in `conflict.jsonl`."""
        task_count = len(self.gram)
        pairs = self.significant_pairs
        corrected_cosine, low, high = self.estimate_mean_cosine(pairs)
        alignment = self.cosines.mean()  # The squared norm of the mean unit gradient.
        true_squared_norms = self.true_squared_norms
        relative_magnitude = np.nan
        if true_squared_norms.mean() > 0:
            relative_magnitude = true_squared_norms.var() / true_squared_norms.mean() ** 2
        noise_scale = np.nan
        if self.significant_mask.any() and true_squared_norms.sum() > 0:
            noise_scale = self.covariance_traces.sum() / true_squared_norms.sum()
        statistics = {
            "cosine": (self.cosines.sum() - task_count) / np.float64(task_count * (task_count - 1)),
            "cosine_corrected": corrected_cosine,
            "cosine_low": low,
            "cosine_high": high,
            "directional": np.sqrt(alignment.clip(min=0)),
            "c_dir": alignment - 1 / task_count,
            "magnitude": self.squared_norms.var(),
            "c_mg": np.square(self.squared_norms - self.gram.mean()).mean(),
            "magnitude_relative": relative_magnitude,
            "covariance": self.covariance_traces.var(),
            "noise": (self.covariance_traces / true_squared_norms).var(),
            "noise_scale": noise_scale,
        }
        summary = {name: to_json_value(value) for name, value in statistics.items()}
        return summary | {"defined_pairs": len(pairs)}

    def get_cosine_matrices(self) -> dict[str, Any]:
        """Return both `[task_count, task_count]` cosine matrices, under their keys in `conflict.jsonl`."""
        return {
            "cosine": to_json_value(self.cosines.clip(-1, 1)),
            "cosine_corrected": to_json_value(self.corrected_cosines.clip(-1, 1)),
        }

    def compute_details(self) -> dict[str, Any]:
        """Return the statistics by task and by pair of tasks, under their keys in `conflict.jsonl`."""
        lower_bounds = np.full(self.gram.shape, np.nan)
        upper_bounds = np.full(self.gram.shape, np.nan)
        for first_index, second_index in self.significant_pairs:
            _, low, high = self.estimate_mean_cosine([(first_index, second_index)])
            lower_bounds[first_index, second_index] = lower_bounds[second_index, first_index] = low
            upper_bounds[first_index, second_index] = upper_bounds[second_index, first_index] = high
        statistics = {
            "cosine_low": lower_bounds,
            "cosine_high": upper_bounds,
            "gram": self.gram,
            "norm": np.sqrt(self.squared_norms),
            "norm_corrected": self._true_norms,
            "covariance_trace": self.covariance_traces,
            "noise_scale": self.covariance_traces / self._true_norms**2,
        }
        details = {name: to_json_value(values) for name, values in statistics.items()}
        return self.get_cosine_matrices() | details


def _compute_squared_norm_influences(mean_products: np.ndarray, squared_norms: np.ndarray) -> np.ndarray:
    """Return the centered jackknife pseudo-values of Q, which is the mean of g_i . g_j over i != j.

    For each small batch of one task, `mean_products` holds g_i . G and `squared_norms` holds g_i . g_i.
    """
    small_batch_count = len(mean_products)
    if small_batch_count < MIN_SMALL_BATCH_COUNT:
        return np.full(small_batch_count, np.nan)
    cross_products = small_batch_count * mean_products - squared_norms
    return 2 * (cross_products - cross_products.mean()) / (small_batch_count - 2)


def _compute_mean_variance(influences: np.ndarray) -> float:
    """Return the variance of the mean of centered `influences`."""
    return float(np.square(influences).sum() / (len(influences) * max(1, len(influences) - 1)))


def to_json_value(values: ArrayLike) -> Any:
    """Convert a scalar or an array to a float or nested lists, with `None` for each non-finite value."""
    array = np.asarray(values, float)
    json_values = array.astype(object)
    json_values[~np.isfinite(array)] = None
    return json_values.tolist()
