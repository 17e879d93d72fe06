"""The number grid of a regression task whose task file omits it."""

import math

import numpy as np

from t2t_mtl.config.number_grid import NumberGrid
from t2t_mtl.data.prompting.verbalizers import NumberVerbalizer, find_nearest_indices

_GRID_STEPS_PER_DISPERSION = 4
_MAX_GRID_STEP_COUNT = 100
_GRID_STEP_MANTISSAS = (1, 2, 5, 10)
_ROUNDING_TOLERANCE = 1e-9
# A normal distribution has up to this fraction of its mass at one point of the even grid.
_MAX_MERGED_FRACTION = 1 / 3
_TAIL_LEVELS = np.array([0.001, 0.005, 0.01, 0.025])
_QUANTILE_LEVELS = np.concatenate([np.linspace(0, 1, 21), _TAIL_LEVELS, 1 - _TAIL_LEVELS])
# In the quantiles, one value such as 0 counts for at most this fraction, so that the others are resolved.
_MAX_VALUE_WEIGHT = 1 / 20
# Gaps between quantiles are filled until every target is this close to a point, relative to the range.
_MAX_RELATIVE_ERROR = 1 / 50
# A point is rounded by at most this fraction of the distance to its nearest neighbor.
_MAX_ROUNDING_FRACTION = 1 / 5


def infer_number_grid(targets: np.ndarray) -> NumberGrid:
    """Return a grid that covers and resolves `targets`, which must not be constant."""
    even_grid = _build_even_grid(targets)
    if even_grid is not None and _compute_merged_fraction(even_grid, targets) <= _MAX_MERGED_FRACTION:
        return even_grid
    points = _round_points(_select_points(targets))
    return NumberGrid(low=points[0], high=points[-1], points=points, predict="expectation")


def _build_even_grid(targets: np.ndarray) -> NumberGrid | None:
    """Return a grid with a constant step, or None if it would have too many steps.

    The step is 1, 2 or 5 times a power of ten, about 1/4 of the dispersion, and at least 1 for integers.
    """
    min_step = compute_dispersion(targets) / _GRID_STEPS_PER_DISPERSION
    if (targets == targets.round()).all():
        min_step = max(min_step, 1)
    exponent = math.floor(math.log10(min_step))
    # Parsing gives the float nearest to the decimal value, which multiplying by 10**exponent may not.
    candidate_steps = [float(f"{mantissa}e{exponent}") for mantissa in _GRID_STEP_MANTISSAS]
    step = min(candidate for candidate in candidate_steps if candidate >= min_step)
    if np.ptp(targets) / step > _MAX_GRID_STEP_COUNT:
        return None
    low_index = math.floor(targets.min() / step + _ROUNDING_TOLERANCE)
    high_index = math.ceil(targets.max() / step - _ROUNDING_TOLERANCE)
    return NumberGrid(
        low=round(low_index * step, -exponent),
        high=round(high_index * step, -exponent),
        step=step,
        predict="expectation",
    )


def _compute_merged_fraction(grid: NumberGrid, targets: np.ndarray) -> float:
    """Return the largest fraction of `targets` that share a point of `grid` with a more frequent value."""
    values, value_counts = np.unique(targets, return_counts=True)
    point_indices = NumberVerbalizer(grid).get_label_indices(values)
    target_counts = np.bincount(point_indices, value_counts)
    mode_counts = np.zeros_like(target_counts)
    np.maximum.at(mode_counts, point_indices, value_counts)
    return float((target_counts - mode_counts).max() / len(targets))


def _select_points(targets: np.ndarray) -> np.ndarray:
    """Return increasing values of `targets`: their quantiles, and those that are far from any quantile."""
    values, value_counts = np.unique(targets.astype(np.float64), return_counts=True)
    weights = value_counts.clip(max=len(targets) * _MAX_VALUE_WEIGHT)
    points = np.unique(np.quantile(values, _QUANTILE_LEVELS, method="inverted_cdf", weights=weights))
    while True:
        errors = np.abs(values - points[find_nearest_indices(points, values)])
        if errors.max() <= np.ptp(values) * _MAX_RELATIVE_ERROR:
            return points
        points = np.union1d(points, values[errors.argmax()])


def _round_points(points: np.ndarray) -> list[float]:
    """Round each of the increasing `points` to as few digits as its neighbors allow, to shorten its label."""
    gaps = np.pad(np.diff(points), 1, mode="edge")
    tolerances = np.minimum(gaps[:-1], gaps[1:]) * _MAX_ROUNDING_FRACTION
    tolerances = tolerances.clip(max=np.ptp(points) * _MAX_RELATIVE_ERROR)
    # Rounding to d decimals changes a number by at most 10^-d / 2.
    digit_counts = np.ceil(-np.log10(2 * tolerances)).astype(int)
    return list(map(round, points.tolist(), digit_counts.tolist()))


def compute_dispersion(values: np.ndarray) -> float:
    """Return the interquartile range, which is robust to outliers, or the standard deviation if that is 0."""
    upper_quartile, lower_quartile = np.percentile(values, [75, 25])
    return float(upper_quartile - lower_quartile or values.std())
