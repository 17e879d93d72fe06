"""Confidence intervals and tests that include both sources of variance: the seed and the scored rows.

Seeds and rows are the two random factors of a crossed design. The variance of the seeds' scores includes the
seed-by-row interaction, so the analysis of variance subtracts that from the variance of the rows. The two
components are combined by Banerjee's method (1960): the squared half-width is the sum of the squared
half-widths of each component's own Student interval. An interval is never narrower than that of the rows
alone (the max-se rule of MacKinnon, Nielsen and Webb 2024), because a few seeds can tie by chance.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

CONFIDENCE_LEVEL = 0.95
_NORMAL_QUANTILE = float(special.ndtri((1 + CONFIDENCE_LEVEL) / 2))
_MIN_P_VALUE = 1e-12
_LOG_P_VALUE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ScoreSample:
    """One method's scores on one task."""

    task: Hashable
    """Samples with equal `task` were scored on the same rows."""
    seeds: tuple[int, ...]
    seed_scores: np.ndarray
    """`[seed_count]`"""
    row_scores: np.ndarray | None
    """`[seed_count, row_count]`, or `None` if the metric has no row scores. A row may be a cluster."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The range of the metric."""
    is_proportion: bool = False
    """Whether a score is the percentage of correct examples."""


type Term = tuple[float, ScoreSample]
"""A weight, and the sample whose mean score it multiplies."""


class VarianceComponent(NamedTuple):
    """One independent component of the variance of a mean."""

    variance: float
    degrees_of_freedom: float


type Decomposition = tuple[VarianceComponent, ...]


@dataclass(frozen=True)
class Estimate:
    """A mean, with the bounds of its confidence interval if its variance can be estimated."""

    mean: float
    low: float | None = None
    high: float | None = None
    decompositions: tuple[Decomposition, ...] = ()
    """Estimates of the variance of `mean`. The one that gives the widest interval applies."""

    @property
    def p_value(self) -> float | None:
        """The two-sided p-value against a mean of 0: the significance level whose interval ends at 0."""
        from scipy.optimize import brentq

        if not self.decompositions:
            return None
        if not self.mean:
            return 1.0

        def compute_excess_margin(log_alpha: float) -> float:
            return _compute_margin(self.decompositions, math.exp(log_alpha)) - abs(self.mean)

        min_log_alpha = math.log(_MIN_P_VALUE)
        if compute_excess_margin(min_log_alpha) <= 0:
            return _MIN_P_VALUE
        if compute_excess_margin(0.0) >= 0:
            return 1.0
        return math.exp(brentq(compute_excess_margin, min_log_alpha, 0.0, xtol=_LOG_P_VALUE_TOLERANCE))

    def clip_interval(self, lower_bound: float, upper_bound: float) -> Self:
        """Restrict the interval to these bounds. It always includes `mean`."""
        if self.low is None or self.high is None:
            return self
        low = min(self.mean, max(self.low, lower_bound))
        high = max(self.mean, min(self.high, upper_bound))
        return replace(self, low=low, high=high)

    def to_dict(self) -> dict[str, float | None]:
        return {"mean": self.mean, "low": self.low, "high": self.high}


def _compute_margin(decompositions: Sequence[Decomposition], alpha: float) -> float:
    """Return the half-width of the interval at the significance level `alpha`."""
    squared_margins = []
    for components in decompositions:
        variances, degrees_of_freedom = np.array(components).T
        squared_margins.append(variances @ np.square(special.stdtrit(degrees_of_freedom, alpha / 2)))
    return math.sqrt(max(squared_margins))


def _build_estimate(mean: float, *component_lists: Sequence[VarianceComponent]) -> Estimate:
    decompositions = tuple(tuple(components) for components in component_lists if components)
    if not decompositions:
        return Estimate(mean)
    margin = _compute_margin(decompositions, 1 - CONFIDENCE_LEVEL)
    return Estimate(mean, mean - margin, mean + margin, decompositions)


def _compute_mean_variance(values: np.ndarray) -> VarianceComponent:
    return VarianceComponent(values.var(ddof=1) / len(values), len(values) - 1)


def estimate_mean(values: np.ndarray) -> Estimate:
    """Return the mean of independent `values`, with Student's t interval."""
    components = [_compute_mean_variance(values)] if len(values) > 1 else []
    return _build_estimate(float(values.mean()), components)


def estimate_contrast(terms: Sequence[Term]) -> Estimate:
    """Estimate a weighted sum of mean scores: one score, a mean over tasks, or a difference of methods.

    Samples are paired on the rows of a task, and on their seeds if these are equal. With one seed, only the
    row variance can be estimated. The interval stays within the range that the sum can take.
    """
    terms_by_seeds = defaultdict(list)
    terms_by_rows = defaultdict(list)
    for weight, sample in terms:
        terms_by_seeds[sample.seeds].append((weight, sample))
        if sample.row_scores is not None and sample.row_scores.shape[1] > 1:
            terms_by_rows[sample.task, sample.row_scores.shape[1]].append((weight, sample))
    seed_scores = [
        np.sum([weight * sample.seed_scores for weight, sample in paired_terms], axis=0)
        for paired_terms in terms_by_seeds.values()
    ]
    [(first_weight, first_sample), *other_terms] = terms
    is_single_proportion = not other_terms and first_weight == 1 and first_sample.is_proportion
    components = [_compute_mean_variance(scores) for scores in seed_scores if len(scores) > 1]
    row_components = []
    for paired_terms in terms_by_rows.values():
        variance, degrees_of_freedom = _compute_row_variance(
            paired_terms, adds_pseudo_rows=not is_single_proportion
        )
        row_components.append(VarianceComponent(variance, degrees_of_freedom))
        main_effect_variance = max(0.0, variance - _compute_interaction_variance(paired_terms))
        components.append(VarianceComponent(main_effect_variance, degrees_of_freedom))
    estimate = _build_estimate(
        float(sum(scores.mean() for scores in seed_scores)), components, row_components
    )
    if is_single_proportion and first_sample.row_scores is not None:
        return _apply_wilson_interval(estimate, row_count=first_sample.row_scores.shape[1])
    return estimate.clip_interval(*_compute_bounds(terms))


def _compute_bounds(terms: Sequence[Term]) -> tuple[float, float]:
    """Return the smallest and the largest value of the weighted sum `terms`."""
    term_bounds = [sorted(weight * bound for bound in sample.bounds) for weight, sample in terms]
    return sum(low for low, _ in term_bounds), sum(high for _, high in term_bounds)


def _compute_row_variance(terms: Sequence[Term], *, adds_pseudo_rows: bool) -> VarianceComponent:
    """Return the variance that the sampling of rows contributes to `terms`, which share their rows."""
    row_means = np.sum(
        [
            weight * sample.row_scores.mean(axis=0)
            for weight, sample in terms
            if sample.row_scores is not None
        ],
        axis=0,
    )
    component = _compute_mean_variance(row_means)
    if not adds_pseudo_rows or not all(sample.is_proportion for _, sample in terms):
        return component
    # Half a row at each extreme, after Agresti and Min (2005). Otherwise rows that all agree, as few rows
    # often do, would give a variance of 0.
    squared_deviations = np.square(np.array(_compute_bounds(terms)) - row_means.mean())
    pseudo_variance = squared_deviations.mean() / len(row_means) ** 2
    return component._replace(variance=component.variance + pseudo_variance)


def _compute_interaction_variance(terms: Sequence[Term]) -> float:
    """Return the seed-by-row interaction's part of the variance of `terms`, which share their rows."""
    score_matrices: dict[tuple[int, ...], np.ndarray] = {}
    for weight, sample in terms:
        assert sample.row_scores is not None
        score_matrices[sample.seeds] = score_matrices.get(sample.seeds, 0) + weight * sample.row_scores
    variance = 0.0
    for score_matrix in score_matrices.values():
        residuals = score_matrix - score_matrix.mean(axis=0)
        variance += residuals.var(axis=1, ddof=1).sum() / (max(1, len(score_matrix) - 1) * score_matrix.size)
    return variance


def _apply_wilson_interval(estimate: Estimate, row_count: int) -> Estimate:
    """Replace the interval of a percentage by Wilson's, which keeps its coverage near 0 and 100.

    The sample size is the effective one that gives the width of `estimate`'s interval, or `row_count` if that
    width is 0 or the percentage is 0 or 100.
    """
    if estimate.high is None:
        return estimate
    proportion = min(max(estimate.mean / 100, 0), 1)
    margin = (estimate.high - estimate.mean) / 100
    sample_size: float = row_count
    if margin and 0 < proportion < 1:
        sample_size = proportion * (1 - proportion) * (_NORMAL_QUANTILE / margin) ** 2
    z_squared_over_n = _NORMAL_QUANTILE**2 / sample_size
    center = (proportion + z_squared_over_n / 2) / (1 + z_squared_over_n)
    radicand = z_squared_over_n * proportion * (1 - proportion) + z_squared_over_n**2 / 4
    half_width = np.sqrt(radicand) / (1 + z_squared_over_n)
    low = 100 * float(center - half_width)
    high = 100 * float(center + half_width)
    return replace(estimate, low=low, high=high).clip_interval(0, 100)


def apply_holm_correction(p_values: Sequence[float | None], test_count: int = 0) -> list[float | None]:
    """Return Holm's adjusted p-values. `test_count` is the family size, if `p_values` is only a subset."""
    ranked_p_values = sorted((value, index) for index, value in enumerate(p_values) if value is not None)
    family_size = max(test_count, len(ranked_p_values))
    adjusted_p_values: list[float | None] = [None] * len(p_values)
    running_max = 0.0
    for rank, (p_value, index) in enumerate(ranked_p_values):
        running_max = min(1.0, max(running_max, p_value * (family_size - rank)))
        adjusted_p_values[index] = running_max
    return adjusted_p_values
