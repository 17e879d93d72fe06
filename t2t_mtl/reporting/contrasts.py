"""Weighted sums of scores, and their significance tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import stdev

import numpy as np

from t2t_mtl.metrics.confidence_intervals import (
    CONFIDENCE_LEVEL,
    Estimate,
    Term,
    apply_holm_correction,
    estimate_contrast,
)

SIGNIFICANCE_LEVEL = 1 - CONFIDENCE_LEVEL

type Contrast = list[Term]
"""The `(weight, sample)` terms of a weighted sum of mean scores."""


@dataclass(frozen=True)
class Score:
    """A weighted sum of mean scores."""

    contrast: Contrast

    @cached_property
    def estimate(self) -> Estimate:
        return estimate_contrast(self.contrast)

    @cached_property
    def scores_by_seed(self) -> dict[int, float]:
        """The sum for each seed. Empty unless all terms have the same seeds."""
        seed_tuples = {sample.seeds for _, sample in self.contrast}
        if len(seed_tuples) > 1:
            return {}
        scores = np.sum([weight * sample.seed_scores for weight, sample in self.contrast], axis=0)
        return dict(zip(seed_tuples.pop(), scores.tolist(), strict=True))

    @property
    def standard_deviation(self) -> float | None:
        """The sample standard deviation over seeds, if there are at least two."""
        return stdev(self.scores_by_seed.values()) if len(self.scores_by_seed) > 1 else None


@dataclass(frozen=True)
class Difference(Score):
    p_value: float | None
    """Below `SIGNIFICANCE_LEVEL` exactly if the interval excludes 0. None if a sample has one seed."""
    adjusted_p_value: float | None
    """`p_value` after Holm's correction for the other differences of its table."""

    @property
    def is_significant(self) -> bool:
        return self.adjusted_p_value is not None and self.adjusted_p_value < SIGNIFICANCE_LEVEL


def scale_contrast(contrast: Contrast, factor: float) -> Contrast:
    return [(factor * weight, sample) for weight, sample in contrast]


def subtract_contrasts(minuend: Contrast, subtrahend: Contrast) -> Contrast:
    return minuend + scale_contrast(subtrahend, -1)


def average_contrasts(contrasts: Sequence[Contrast]) -> Contrast:
    return [term for contrast in contrasts for term in scale_contrast(contrast, 1 / len(contrasts))]


def estimate_differences(contrasts: Sequence[Contrast], *, test_count: int = 0) -> list[Difference]:
    """Estimate each contrast and test it against 0, as one family for Holm's correction.

    `test_count` is the size of the family, if it has more tests than those in `contrasts`.
    """
    p_values = [
        estimate_contrast(contrast).p_value if _has_multiple_seeds(contrast) else None
        for contrast in contrasts
    ]
    return list(map(Difference, contrasts, p_values, apply_holm_correction(p_values, test_count)))


def _has_multiple_seeds(contrast: Contrast) -> bool:
    return all(len(sample.seeds) > 1 for _, sample in contrast)
