"""Verbalizers, which map a class id or a number to label text."""

import math
import re
from abc import ABC, abstractmethod
from decimal import Decimal

import numpy as np

from t2t_mtl.config.number_grid import NumberGrid
from t2t_mtl.data.prompting.templates import format_number

_DECIMAL_PATTERN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)")


class Verbalizer(ABC):
    """A finite set of label texts, and the mapping of targets to them."""

    texts: list[str]

    @abstractmethod
    def get_label_indices(self, targets: np.ndarray) -> np.ndarray:
        """Return the index in `texts` of each of `targets`."""


class ClassVerbalizer(Verbalizer):
    """One label text per class id."""

    def __init__(self, texts: list[str]):
        self.texts = texts

    def get_label_indices(self, targets: np.ndarray) -> np.ndarray:
        return targets


class NumberVerbalizer(Verbalizer):
    """One label text per point of `grid`. A target is rounded to the nearest point."""

    def __init__(self, grid: NumberGrid):
        self.grid = grid
        self.texts = _format_points(grid)
        self.values = np.array(self.texts, dtype=float)

    @property
    def midpoint(self) -> float:
        return (self.grid.low + self.grid.high) / 2

    def get_label_indices(self, targets: np.ndarray) -> np.ndarray:
        if self.grid.step is None:
            return find_nearest_indices(self.values, targets)
        # Ties round to the even index, as in T5's STS-B targets.
        indices = np.rint((targets - self.grid.low) * (1 / self.grid.step))
        return indices.clip(0, len(self.texts) - 1).astype(np.int64)

    def parse_output(self, text: str) -> float:
        """Return the value of `text` if it is a decimal number within the grid's range, or else NaN."""
        value = float(text) if _DECIMAL_PATTERN.fullmatch(text) else math.nan
        return value if self.grid.low <= value <= self.grid.high else math.nan


def find_nearest_indices(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return for each of `targets` the index of the nearest of the increasing `points`."""
    return np.searchsorted((points[:-1] + points[1:]) / 2, targets)


def _format_points(grid: NumberGrid) -> list[str]:
    if grid.step is None:
        return [format_number(point, _count_decimals(point)) for point in grid.points]
    digit_count = max(_count_decimals(grid.low), _count_decimals(grid.step))
    point_count = round((grid.high - grid.low) / grid.step) + 1
    return [format_number(point, digit_count) for point in np.linspace(grid.low, grid.high, point_count)]


def _count_decimals(value: float) -> int:
    exponent = int(Decimal(str(value)).normalize().as_tuple().exponent)
    return max(-exponent, 0)


def build_verbalizer(label_style: list[str] | NumberGrid) -> Verbalizer:
    return ClassVerbalizer(label_style) if isinstance(label_style, list) else NumberVerbalizer(label_style)
