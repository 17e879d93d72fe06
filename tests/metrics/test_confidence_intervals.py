"""Confidence intervals, against simulated coverage and SciPy."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from t2t_mtl.metrics.confidence_intervals import (
    ScoreSample,
    apply_holm_correction,
    estimate_contrast,
    estimate_mean,
)

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "scripts/interval_coverage.py"))
Design = SIMULATION["Design"]
TRIAL_COUNT = 600


def build_sample(row_scores):
    """Return the sample of an accuracy with `[seed_count, row_count]` row scores."""
    seeds = tuple(range(len(row_scores)))
    return ScoreSample("task", seeds, row_scores.mean(axis=1), row_scores, (0, 100), is_proportion=True)


def compute_coverage(estimates, true_value):
    return np.mean([estimate.low <= true_value <= estimate.high for estimate in estimates])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed_count", "design", "max_coverage"),
    [
        (2, Design(50, 3.5, seed_std=0.3, row_std=1), 100),
        (2, Design(277, 1.5, seed_std=0, row_std=0), 100),
        (2, Design(277, 1.5, seed_std=0.5, row_std=3), 99),
        (3, Design(1000, 1.5, seed_std=0.3, row_std=1), 98),
        (5, Design(277, 1.5, seed_std=0.5, row_std=3), 98),
        (3, Design(300, 1, seed_std=0.1, row_std=1.5, cluster_count=24), 100),
    ],
)
def test_contrast_has_at_least_nominal_coverage(seed_count, design, max_coverage):
    coverages = SIMULATION["measure_coverage"](design, seed_count, TRIAL_COUNT)
    assert min(coverages.values()) >= 93
    assert max(coverages.values()) <= max_coverage


@pytest.mark.slow
def test_contrast_covers_task_average_and_unpaired_difference():
    rng = np.random.default_rng(1)
    design = Design(200, 1, seed_std=0.2, row_std=2)
    average_estimates = []
    difference_estimates = []
    for _ in range(TRIAL_COUNT):
        sample, equal_sample = SIMULATION["simulate_samples"](rng, design, 3, [1, 1])
        [second_task_sample] = SIMULATION["simulate_samples"](rng, replace(design, row_count=100), 3, [1])
        second_task_sample = replace(second_task_sample, task="second")
        unpaired_sample = replace(equal_sample, seeds=(7, 8, 9))
        average_estimates.append(estimate_contrast([(0.5, sample), (0.5, second_task_sample)]))
        difference_estimates.append(estimate_contrast([(1, sample), (-1, unpaired_sample)]))
    assert 0.93 <= compute_coverage(average_estimates, SIMULATION["compute_true_accuracy"](design, 1)) <= 0.99
    assert compute_coverage(difference_estimates, 0) >= 0.93


@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_difference_is_in_range_and_agrees_with_p_value(seed_count):
    rng = np.random.default_rng(0)
    significant_count = 0
    for _ in range(60):
        design = Design(int(rng.choice([4, 40, 400])), 0, seed_std=rng.choice([0, 2]), row_std=1)
        first, second = SIMULATION["simulate_samples"](rng, design, seed_count, [0, 3 * rng.normal()])
        estimate = estimate_contrast([(1, first), (-1, second)])
        assert -100 <= estimate.low <= estimate.mean <= estimate.high <= 100
        assert (estimate.p_value < 0.05) == (not estimate.low <= 0 <= estimate.high)
        significant_count += estimate.p_value < 0.05
    assert 0 < significant_count < 60


def test_p_value_is_large_for_interval_centered_near_zero():
    rng = np.random.default_rng(0)
    first, second = SIMULATION["simulate_samples"](rng, Design(1000, 1, seed_std=0, row_std=1), 3, [1, 1])
    difference = estimate_contrast([(1, first), (-1, second)])
    margin = difference.high - difference.mean
    assert replace(difference, mean=margin / 9).p_value > 0.65
    assert replace(difference, mean=margin).p_value == pytest.approx(0.05, rel=1e-4)


def test_identical_rows_do_not_give_zero_width():
    sample = build_sample(np.full((3, 10), 100.0))
    estimate = estimate_contrast([(1, sample), (-1, sample)])
    assert estimate.low < -10
    assert estimate.high > 10


def test_seed_variance_alone_gives_student_interval():
    seed_scores = np.array([1.0, 4.5, 2.2])
    expected = stats.ttest_1samp(seed_scores, 0)
    sample = ScoreSample("task", (0, 1, 2), seed_scores, row_scores=None)
    for estimate in (estimate_contrast([(1, sample)]), estimate_mean(seed_scores)):
        assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval())
        assert estimate.p_value == pytest.approx(expected.pvalue, rel=1e-4)


@pytest.mark.parametrize("correct_count", [47, 50])
def test_row_variance_alone_gives_wilson_interval(correct_count):
    row_scores = np.where(np.arange(50) < correct_count, 100.0, 0.0)
    estimate = estimate_contrast([(1, build_sample(row_scores[None]))])
    expected_bounds = stats.binomtest(correct_count, 50).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(100 * np.array(expected_bounds), abs=0.6)


def test_single_score_has_no_interval():
    estimate = estimate_contrast([(1, ScoreSample("task", (0,), np.array([71.0]), row_scores=None))])
    assert estimate.low is None
    assert estimate.p_value is None


@pytest.mark.parametrize(
    ("values", "expected"), [([-1, 1], 1), ([0, 0], 1), ([2, 2], 1e-12), ([-1, 1 + 1e-15], 1)]
)
def test_p_value_is_defined_at_its_bounds(values, expected):
    assert estimate_mean(np.array(values, float)).p_value == pytest.approx(expected, rel=1e-5, abs=0)


def test_tied_seed_scores_do_not_make_difference_significant():
    rng = np.random.default_rng(0)
    differences = np.array([rng.permutation([100.0] * 12 + [-100.0] * 10 + [0.0] * 228) for _ in range(3)])
    estimate = estimate_contrast([(1, ScoreSample("task", (0, 1, 2), differences.mean(axis=1), differences))])
    assert estimate.low < 0
    assert estimate.p_value > 0.05


def test_holm_correction_skips_undefined_p_values():
    assert apply_holm_correction([0.04, None, 0.01, 0.03]) == pytest.approx([0.06, None, 0.03, 0.06])


def test_holm_correction_uses_larger_test_count():
    assert apply_holm_correction([0.01, 0.3], test_count=6) == pytest.approx([0.06, 1.0])
