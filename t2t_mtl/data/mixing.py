"""Each task's share of a step's examples, and of its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from t2t_mtl.config.settings import SamplingSettings

# A task with fewer training examples is small. A table needs this many rows to get a derived dev split.
MIN_LARGE_TASK_ROW_COUNT = 200
# With more epochs than this, a pretrained model memorizes a small task.
MAX_UNSMOOTHED_EPOCHS = 10


@dataclass(frozen=True)
class Mixture:
    """Every field is `[task_count]`."""

    row_rates: np.ndarray
    """The expected fraction of a step's examples."""
    loss_scales: np.ndarray
    """The expected factor on the task's mean loss. All are 1 under `equal` mixing without a capped task."""
    capped_mask: np.ndarray
    """Whether the task is small, and `small_task_epochs` has lowered its row rate and its loss scale."""
    smoothed_mask: np.ndarray
    """Whether the task is small, and repeated so often that its labels must be smoothed."""


def compute_mixture(
    row_counts: Sequence[int], batch_shares: Sequence[float], step_count: int, settings: SamplingSettings
) -> Mixture:
    """Return the mixture of tasks with `row_counts` training examples, in a run of `step_count` steps."""
    task_count = len(row_counts)
    size_weights = _compute_size_weights(np.array(row_counts), settings)
    row_rates = np.array(batch_shares) * size_weights
    row_rates /= row_rates.sum()
    empty_mask = np.zeros(task_count, bool)
    if settings.is_legacy_run:
        return Mixture(row_rates, np.ones(task_count), empty_mask, empty_mask)
    loss_scales = size_weights / size_weights.mean()
    large_mask = np.array(row_counts) >= MIN_LARGE_TASK_ROW_COUNT
    if not (large_mask.any() and settings.small_task_epochs):
        return Mixture(row_rates, loss_scales, empty_mask, empty_mask | settings.smooth_labels)

    max_epochs = max(settings.small_task_epochs, settings.epochs or 0)
    planned_epochs = row_rates * step_count * settings.batch_size * task_count / np.array(row_counts)
    capped_mask = ~large_mask & (planned_epochs > max_epochs)
    smoothed_mask = ~large_mask & (planned_epochs.clip(max=max_epochs) > MAX_UNSMOOTHED_EPOCHS)
    # The loss scale falls with the row rate, so that each sampled example keeps its weight.
    cap_factors = np.divide(max_epochs, planned_epochs, out=np.ones(task_count), where=capped_mask)
    released_rate = row_rates @ (1 - cap_factors)
    row_rates *= cap_factors
    row_rates[large_mask] *= 1 + released_rate / row_rates[large_mask].sum()
    return Mixture(row_rates, loss_scales * cap_factors, capped_mask, smoothed_mask | settings.smooth_labels)


def _compute_size_weights(row_counts: np.ndarray, settings: SamplingSettings) -> np.ndarray:
    """Return SeqIO's mixing rates, `min(row_count, mixing_limit)^(1 / temperature)`, over their maximum."""
    exponent = {"equal": 0.0, "proportional": 1.0, "temperature": 1 / settings.temperature}[settings.mixing]
    sizes = row_counts.clip(max=settings.mixing_limit)
    return (sizes / sizes.max()) ** exponent
