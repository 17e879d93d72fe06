"""Curves over training steps, extracted from the logs of a method's seeds."""

from dataclasses import dataclass

import numpy as np

_MAX_WINDOW_COUNT = 40
_MIN_WINDOW_COUNT = 4
_MIN_WINDOW_LENGTH = 5

type TrainLog = dict[str, np.ndarray]
"""The columns of `train_log.csv` by name, with NaN for empty cells."""


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    """`[point_count]`."""
    values: np.ndarray
    """`[seed_count, point_count]`. At least one seed has a finite value at each point."""


def extract_curve(logs: list[TrainLog], column_name: str, *, is_smoothed: bool) -> Curve | None:
    """Return the curve of `column_name`, or None if the column has no finite value.

    `logs` has one log per seed. A seed that stopped early has NaN at the later steps. If `is_smoothed` is
    true, the values are averaged over windows of consecutive steps.
    """
    usable_logs = [log for log in logs if column_name in log]
    if not usable_logs:
        return None
    steps = max((log["step"] for log in usable_logs), key=len)
    values = np.full((len(usable_logs), len(steps)), np.nan)
    for seed_values, log in zip(values, usable_logs, strict=True):
        seed_values[: len(log["step"])] = log[column_name]
    window_count = min(_MAX_WINDOW_COUNT, len(steps) // _MIN_WINDOW_LENGTH)
    if is_smoothed and window_count >= _MIN_WINDOW_COUNT:
        steps, values = _average_windows(steps, values, window_count)
    defined_mask = np.isfinite(values).any(axis=0)
    if not defined_mask.any():
        return None
    return Curve(steps[defined_mask], values[:, defined_mask])


def _average_windows(
    steps: np.ndarray, values: np.ndarray, window_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the last step of each window, and the `[seed_count, window_count]` means, ignoring NaN."""
    window_starts = np.linspace(0, len(steps), window_count, endpoint=False).astype(int)
    window_stops = np.append(window_starts[1:], len(steps))
    with np.errstate(invalid="ignore"):
        sums = np.add.reduceat(np.nan_to_num(values), window_starts, axis=1)
        counts = np.add.reduceat(np.isfinite(values), window_starts, axis=1, dtype=int)
        return steps[window_stops - 1], sums / counts
