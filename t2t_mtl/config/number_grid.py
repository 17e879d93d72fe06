"""The label style of a regression task."""

from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from t2t_mtl.config.base import StrictModel

MAX_GRID_POINTS = 1001


class NumberGrid(StrictModel):
    """Targets are rounded to `low`, `low + step`, ... `high`, or else to the nearest of `points`."""

    low: float
    high: float
    step: float | None = Field(None, gt=0)
    points: list[float] = Field([], max_length=MAX_GRID_POINTS)
    predict: Literal["greedy", "expectation"] = "greedy"

    @model_validator(mode="before")
    @classmethod
    def _infer_range(cls, values: Any) -> Any:
        points = values.get("points") if isinstance(values, dict) else None
        if isinstance(points, list) and points:
            return {"low": points[0], "high": points[-1]} | values
        return values

    @model_validator(mode="after")
    def _validate_points(self) -> Self:
        if (self.step is None) != bool(self.points):
            raise ValueError("give either low, high and step, or points.")
        if not self.points:
            return self
        if len(self.points) < 2 or any(left >= right for left, right in pairwise(self.points)):
            raise ValueError("points must be two or more numbers in increasing order.")
        if (self.low, self.high) != (self.points[0], self.points[-1]):
            raise ValueError("points already determines the range. Leave out low and high.")
        return self

    @model_validator(mode="after")
    def _validate_step_count(self) -> Self:
        if self.step is None:
            return self
        step_count = (self.high - self.low) / self.step
        if not 1 <= step_count < MAX_GRID_POINTS or abs(step_count - round(step_count)) > 1e-6:
            raise ValueError(
                f"high - low must be an integer number of steps, from 1 to {MAX_GRID_POINTS - 1}."
            )
        return self
