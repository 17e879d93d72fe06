"""Learning rate schedules. They equal transformers', except that no step has a rate of 0."""

import math

from t2t_mtl.config.settings import ScheduleName

# The time scale of `inverse-sqrt` without a warmup, as in T5's pretraining and in transformers.
DEFAULT_TIMESCALE_STEPS = 10_000


def compute_learning_rate(
    step: int, step_count: int, peak: float, warmup_ratio: float, schedule: ScheduleName = "cosine"
) -> float:
    """Warm up linearly to `peak`, then follow `schedule`. `step` counts from 1."""
    warmup_step_count = round(warmup_ratio * step_count)
    if step <= warmup_step_count:
        return peak * step / warmup_step_count
    elapsed_count = step - warmup_step_count - 1
    decay_step_count = step_count - warmup_step_count
    match schedule:
        case "cosine":
            return peak * (1 + math.cos(math.pi * elapsed_count / decay_step_count)) / 2
        case "linear":
            return peak * (1 - elapsed_count / decay_step_count)
        case "constant":
            return peak
        case "inverse-sqrt":
            return peak / math.sqrt(1 + elapsed_count / (warmup_step_count or DEFAULT_TIMESCALE_STEPS))
