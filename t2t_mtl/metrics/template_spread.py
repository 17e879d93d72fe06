"""The median and the interquartile range of a task's scores over prompt templates."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TemplateSpread:
    scores: list[float]
    """One for each template."""

    @property
    def quartiles(self) -> list[float]:
        """The first quartile, the median and the third quartile, interpolated linearly."""
        return np.percentile(self.scores, [25, 50, 75]).tolist()

    @property
    def median(self) -> float:
        return self.quartiles[1]

    @property
    def interquartile_range(self) -> float:
        first_quartile, _, third_quartile = self.quartiles
        return third_quartile - first_quartile

    def to_dict(self) -> dict[str, float]:
        quartiles = dict(zip(("q1", "median", "q3"), self.quartiles, strict=True))
        return quartiles | {"iqr": self.interquartile_range, "count": len(self.scores)}
