"""Which rows each training step uses. It depends on the seed and the step, never on devices or memory."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from t2t_mtl.config.registry import import_object
from t2t_mtl.config.settings import MAX_STEP_COUNT, SamplingSettings
from t2t_mtl.data.mixing import Mixture, compute_mixture
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError

MAX_SAMPLE_COUNT = 10**9
_OFFSET_RESOLUTION = 2**20
# Removes the rounding error of the cumulative sum, so that an integer boundary is exact.
_BOUNDARY_DECIMAL_COUNT = 9
# Distinguishes the seed of a task's format order from that of its row order.
_FORMAT_STREAM_ID = 1
_OTHER_CLASS_STREAM_ID = 2


class Sampler(ABC):
    """A model family's rule for dividing each step's batch among the training tasks."""

    def __init__(self, settings: SamplingSettings):
        self.settings = settings

    def count_steps(self, row_counts: Sequence[int]) -> int:
        """Return `settings.steps`, or the steps of `settings.epochs` over `row_counts` examples."""
        if self.settings.epochs is None:
            return self.settings.steps
        step_count = self.settings.epochs * self._compute_steps_per_epoch(row_counts)
        return max(1, math.ceil(round(step_count, _BOUNDARY_DECIMAL_COUNT)))

    @abstractmethod
    def _compute_steps_per_epoch(self, row_counts: Sequence[int]) -> float: ...

    @abstractmethod
    def plan_steps(self, tasks: Sequence[Task]) -> np.ndarray:
        """Return `[step_count, task_count]`: the number of rows of each task in each step."""

    @abstractmethod
    def compute_single_task_batch_sizes(
        self, row_counts: Sequence[int], sampling_weights: Sequence[float]
    ) -> list[int]:
        """Return for each task the batch size at which a single-task run sees as many rows as the joint run.

        `row_counts` are the sizes of the train splits, and `sampling_weights` the tasks' `batch_share`.
        """

    @abstractmethod
    def compute_loss_weights(self, tasks: Sequence[Task], overrides: Mapping[str, float]) -> np.ndarray:
        """Return the `[task_count]` weights of the tasks' mean losses. `overrides` is `--loss-weights`."""

    def plan_loss_scales(self, tasks: Sequence[Task], step_row_counts: np.ndarray) -> np.ndarray | None:
        """Return `[step_count, task_count]` factors on the loss weights, or None if all are 1."""
        return None

    def find_smoothed_tasks(self, tasks: Sequence[Task]) -> list[bool]:
        """Return for each task whether it would be memorized, so that its class labels are smoothed."""
        return [False] * len(tasks)

    def uses_moment_matching(self, task: Task) -> bool:
        """Return whether every step uses `Featurizer.build_moment_matched_batch` in place of sampled rows."""
        return False

    def _validate_sample_count(self, sample_count: int) -> None:
        if sample_count > MAX_SAMPLE_COUNT:
            raise UserError(
                f"The run would sample {sample_count:,} rows, but the limit is {MAX_SAMPLE_COUNT:,}. Lower "
                "--steps, --epochs or --batch-size."
            )


class MixtureSampler(Sampler):
    """Divides `batch_size * task_count` rows per step among the tasks according to `--mixing`."""

    def plan_steps(self, tasks: Sequence[Task]) -> np.ndarray:
        rows_per_step = self.settings.batch_size * len(tasks)
        step_count = self.count_steps(_count_training_rows(tasks))
        self._validate_sample_count(rows_per_step * step_count)
        row_rates = self._compute_mixture(tasks).row_rates
        return sample_step_row_counts(row_rates, rows_per_step, step_count, self.settings.seed)

    def plan_loss_scales(self, tasks: Sequence[Task], step_row_counts: np.ndarray) -> np.ndarray | None:
        """Scale by the row count over its expectation, which is unbiased even if most steps have no row."""
        settings = self.settings
        mixture = self._compute_mixture(tasks)
        scaled_mask = mixture.capped_mask | (settings.mixing != "equal" and not settings.is_legacy_run)
        if not scaled_mask.any():
            return None
        expected_counts = mixture.row_rates * settings.batch_size * len(tasks)
        # At a very low temperature, the rate of a small task underflows to 0.
        row_scales = mixture.loss_scales / expected_counts.clip(min=np.finfo(float).tiny)
        return np.where(scaled_mask, step_row_counts * row_scales, 1)

    def compute_single_task_batch_sizes(
        self, row_counts: Sequence[int], sampling_weights: Sequence[float]
    ) -> list[int]:
        mixture = compute_mixture(row_counts, sampling_weights, self.count_steps(row_counts), self.settings)
        expected_counts = mixture.row_rates * self.settings.batch_size * len(row_counts)
        return [max(1, round(expected_count)) for expected_count in expected_counts.tolist()]

    def compute_loss_weights(self, tasks: Sequence[Task], overrides: Mapping[str, float]) -> np.ndarray:
        return np.array([overrides.get(task.name, task.definition.loss_weight) for task in tasks])

    def find_smoothed_tasks(self, tasks: Sequence[Task]) -> list[bool]:
        return self._compute_mixture(tasks).smoothed_mask.tolist()

    def _compute_steps_per_epoch(self, row_counts: Sequence[int]) -> float:
        return sum(row_counts) / (self.settings.batch_size * len(row_counts))

    def _compute_mixture(self, tasks: Sequence[Task]) -> Mixture:
        row_counts = _count_training_rows(tasks)
        batch_shares = [task.definition.batch_share for task in tasks]
        return compute_mixture(row_counts, batch_shares, self.count_steps(row_counts), self.settings)


class FullTableSampler(Sampler):
    """Takes `batch_size` rows of every task in every step, or the full table if it is smaller."""

    def plan_steps(self, tasks: Sequence[Task]) -> np.ndarray:
        row_counts = _count_training_rows(tasks)
        batch_sizes = np.minimum(row_counts, self.settings.batch_size)
        step_count = self.count_steps(row_counts)
        self._validate_sample_count(int(batch_sizes.sum()) * step_count)
        # A moment-matched batch represents the full table.
        moment_matching_mask = [self.uses_moment_matching(task) for task in tasks]
        step_row_counts = np.where(moment_matching_mask, row_counts, batch_sizes)
        return np.tile(step_row_counts, (step_count, 1))

    def compute_single_task_batch_sizes(
        self, row_counts: Sequence[int], sampling_weights: Sequence[float]
    ) -> list[int]:
        return [self.settings.batch_size] * len(row_counts)

    def compute_loss_weights(self, tasks: Sequence[Task], overrides: Mapping[str, float]) -> np.ndarray:
        # Multiplied by its row count, a task's mean loss is its term of the joint negative log-likelihood.
        return np.array([len(task.splits["train"]) * overrides.get(task.name, 1.0) for task in tasks])

    def uses_moment_matching(self, task: Task) -> bool:
        exceeds_batch_size = len(task.splits["train"]) > self.settings.batch_size
        return self.settings.is_linear and exceeds_batch_size and task.definition.kind == "regression"

    def _compute_steps_per_epoch(self, row_counts: Sequence[int]) -> float:
        return max(1, max(row_counts) / self.settings.batch_size)


def build_sampler(settings: SamplingSettings) -> Sampler:
    """Return the sampler of `settings.family`."""
    sampler_class: type[Sampler] = import_object(settings.family_spec.sampler_class_path)
    return sampler_class(settings)


def resolve_step_count[Settings: SamplingSettings](settings: Settings, tasks: Sequence[Task]) -> Settings:
    """Return `settings` with the `steps` that its `epochs` take on `tasks`, which all have a train split."""
    if settings.epochs is None:
        return settings
    step_count = build_sampler(settings).count_steps(_count_training_rows(tasks))
    # A stored config has both settings, in agreement.
    if "steps" in settings.model_fields_set and settings.steps != step_count:
        raise UserError(
            f"epochs={settings.epochs:g} takes {step_count:,} steps on these tasks, but steps is "
            f"{settings.steps:,}. Leave out one of them."
        )
    if step_count > MAX_STEP_COUNT:
        raise UserError(
            f"epochs={settings.epochs:g} takes {step_count:,} steps, but the limit is "
            f"{MAX_STEP_COUNT:,}. Lower --epochs."
        )
    return settings.model_copy(update={"steps": step_count})


def _count_training_rows(tasks: Sequence[Task]) -> list[int]:
    return [len(task.splits["train"]) for task in tasks]


def sample_step_row_counts(
    mixing_rates: np.ndarray, rows_per_step: int, step_count: int, seed: int
) -> np.ndarray:
    """Return `[step_count, task_count]` row counts that sum to `rows_per_step` in every step.

    This is systematic sampling: each count is its expected value, rounded up or down without bias.
    """
    cumulative_rates = np.cumsum(np.concatenate([[0], mixing_rates]))
    boundaries = np.round(cumulative_rates * rows_per_step, _BOUNDARY_DECIMAL_COUNT)
    rng = np.random.default_rng([seed])
    offsets = rng.integers(_OFFSET_RESOLUTION, size=(step_count, 1)) / _OFFSET_RESOLUTION
    return np.diff(np.floor(boundaries + offsets).astype(np.int64))


def sample_format_indices(task_name: str, format_count: int, sample_count: int, seed: int) -> np.ndarray:
    """Return the format of each of a task's first `sample_count` examples.

    The generator is separate from that of `sample_row_indices`, so the prompt style does not affect the rows.
    """
    rng = np.random.default_rng([seed, zlib.crc32(task_name.encode()), _FORMAT_STREAM_ID])
    return rng.integers(format_count, size=sample_count)


def sample_applicable_formats(task_name: str, applicable_masks: np.ndarray, seed: int) -> np.ndarray:
    """Return for each example one of the formats that apply to it, given `[format_count, sample_count]`."""
    rng = np.random.default_rng([seed, zlib.crc32(task_name.encode()), _FORMAT_STREAM_ID])
    ranks = (rng.random(applicable_masks.shape[1]) * applicable_masks.sum(axis=0)).astype(np.int64)
    return (applicable_masks.cumsum(axis=0) > ranks).argmax(axis=0)


def sample_other_classes(task_name: str, class_ids: np.ndarray, class_count: int, seed: int) -> np.ndarray:
    """Return for each of `class_ids` a uniformly random different class."""
    rng = np.random.default_rng([seed, zlib.crc32(task_name.encode()), _OTHER_CLASS_STREAM_ID])
    return (class_ids + rng.integers(1, class_count, size=len(class_ids))) % class_count


def sample_row_indices(task_name: str, row_count: int, sample_count: int, seed: int) -> np.ndarray:
    """Return the row of each of a task's first `sample_count` examples, from consecutive shuffled epochs.

    The order does not depend on other tasks, so a single-task baseline sees the same rows as the joint run.
    """
    rng = np.random.default_rng([seed, zlib.crc32(task_name.encode())])
    epoch_count = math.ceil(sample_count / row_count)
    epochs = np.tile(np.arange(row_count), (epoch_count, 1))
    return rng.permuted(epochs, axis=1).ravel()[:sample_count]


def sample_balanced_row_indices(
    task_name: str, class_ids: np.ndarray, sample_count: int, seed: int
) -> np.ndarray:
    """Like `sample_row_indices`, but in shuffled rounds of one row per class, each in its own epochs."""
    present_ids = np.unique(class_ids)
    sampled_ids = present_ids[sample_row_indices(task_name, len(present_ids), sample_count, seed)]
    row_indices = np.empty(sample_count, np.int64)
    for class_id in present_ids:
        class_rows = np.flatnonzero(class_ids == class_id)
        class_mask = sampled_ids == class_id
        order = sample_row_indices(f"{task_name} {class_id}", len(class_rows), int(class_mask.sum()), seed)
        row_indices[class_mask] = class_rows[order]
    return row_indices
