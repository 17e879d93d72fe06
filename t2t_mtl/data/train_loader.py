"""The batches of a training run. All examples are encoded before the first step."""

from collections import Counter
from dataclasses import replace
from itertools import compress

import numpy as np

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.prompting.formats import TaskFormat
from t2t_mtl.data.sampling import (
    build_sampler,
    sample_applicable_formats,
    sample_balanced_row_indices,
    sample_format_indices,
    sample_other_classes,
    sample_row_indices,
)
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.errors import UserError, suggest_choices
from t2t_mtl.ragged import RaggedArray

__all__ = ["TaskLoader", "TaskSummary", "TrainLoader", "build_examples", "get_training_tasks"]

type TaskSummary = dict[str, float]
"""A task's entry under `training` in evaluation.json: its row and sample counts, and its warning counts."""


def _build_task_summary(row_count: int, sample_count: int) -> TaskSummary:
    return {"rows": row_count, "drawn": sample_count, "epochs": sample_count / row_count}


def _compute_applicable_masks(table: SplitTable, formats: list[TaskFormat]) -> np.ndarray:
    """Return `[format_count, row_count]`: whether each format renders an input for each row."""
    masks = np.stack([task_format.prompt.compute_applicable_mask(table.table) for task_format in formats])
    if not masks.any():
        raise UserError(
            f"No training template of {table.task.name} applies to any of its training examples. Lower "
            "--hold-out-templates, or choose another --prompt-style."
        )
    return masks


class TaskLoader:
    """The first `sample_count` training examples of one task, in sampling order.

    Each distinct pair of a format and a row is encoded once. Rows that are never sampled are not encoded.
    """

    def __init__(
        self,
        task_index: int,
        task: Task,
        sample_count: int,
        seed: int,
        featurizer: Featurizer,
        *,
        balance_classes: bool = False,
    ):
        table = task.splits["train"]
        formats = [task_format for task_format in task.formats if not task_format.is_held_out]
        applicable_masks = _compute_applicable_masks(table, formats)
        if not (row_mask := applicable_masks.any(axis=0)).all():
            table = table.select_rows(np.flatnonzero(row_mask))
            applicable_masks = applicable_masks[:, row_mask]
        row_count = len(table)
        # Encode at least one example, so that a task which is too rare to be sampled is still validated.
        encoded_count = max(sample_count, 1)
        if balance_classes and task.definition.classes:
            sampled_rows = sample_balanced_row_indices(task.name, table.targets, encoded_count, seed)
        else:
            sampled_rows = sample_row_indices(task.name, row_count, encoded_count, seed)
        sampled_formats = sample_format_indices(task.name, len(formats), encoded_count, seed)
        if not applicable_masks.all():
            sampled_formats = sample_applicable_formats(task.name, applicable_masks[:, sampled_rows], seed)
        # An example id identifies a (format, row) pair. This is `np.unique` in linear time.
        sampled_ids = sampled_formats * row_count + sampled_rows
        counts_by_id = np.bincount(sampled_ids)
        distinct_ids = np.flatnonzero(counts_by_id)
        example_indices_by_id = np.cumsum(counts_by_id > 0) - 1
        self._example_indices = example_indices_by_id[sampled_ids]
        self.formats = formats
        self.format_indices = sampled_formats
        """The index in `formats` of each example, in sampling order."""

        repeat_counts = counts_by_id[distinct_ids] if sample_count else np.zeros_like(distinct_ids)
        format_indices, row_indices = np.divmod(distinct_ids, row_count)
        batches = []
        warning_counts = Counter[str]()
        for format_index in np.unique(format_indices):
            format_mask = format_indices == format_index
            examples = featurizer.build_training_examples(
                table, formats[format_index], row_indices[format_mask], task_index
            )
            batches.append(examples.batch)
            for key, warning_mask in examples.warning_masks.items():
                warning_counts[key] += int(repeat_counts[format_mask] @ warning_mask)
        self.examples = Batch.concatenate(batches)
        self.summary: TaskSummary = {**_build_task_summary(row_count, sample_count), **warning_counts}

    def get_examples(self, start: int, stop: int) -> Batch:
        """Return the examples from index `start` up to `stop` of the sampling order."""
        return self.examples.select_rows(self._example_indices[start:stop])


class _LabelSmoothingLoader:
    """Returns each example of a classification task twice with its label, and once with another label.

    The loss is then minimal at a probability of 2/3: Laplace's rule of succession for one observation.
    A model that memorizes a few examples therefore does not become certain about new ones.
    """

    def __init__(self, loader: TaskLoader, task: Task, seed: int, featurizer: Featurizer):
        self._loader = loader
        self.examples = loader.examples
        self.summary = loader.summary
        examples = loader.get_examples(0, len(loader.format_indices))
        class_count = len(task.definition.classes)
        class_ids = sample_other_classes(
            task.name, examples.target_values.astype(np.int64), class_count, seed
        )
        label_tokens = []
        for task_format in loader.formats:
            assert task_format.verbalizer is not None
            tokens = featurizer.encode_labels(task.name, task_format.verbalizer)
            label_tokens.append(RaggedArray.from_empty_rows(class_count) if tokens is None else tokens)
        targets = RaggedArray.concatenate(label_tokens).select_rows(
            loader.format_indices * class_count + class_ids
        )
        self._relabeled = replace(examples, targets=targets, target_values=class_ids.astype(np.float64))

    def get_examples(self, start: int, stop: int) -> Batch:
        examples = self._loader.get_examples(start, stop)
        return Batch.concatenate([examples, examples, self._relabeled.select_rows(np.arange(start, stop))])


class _MomentMatchedLoader:
    """Returns the same few rows in every step, which represent a large regression table exactly."""

    def __init__(self, task_index: int, task: Task, sample_count: int, featurizer: Featurizer):
        table = task.splits["train"]
        self.examples = featurizer.build_moment_matched_batch(table, task_index)
        self.summary = _build_task_summary(len(table), sample_count)

    def get_examples(self, start: int, stop: int) -> Batch:
        return self.examples


def build_examples(task: Task, table: SplitTable, featurizer: Featurizer) -> Batch:
    """Encode each row of `table` once as a training example with task index 0, in a fixed shuffled order."""
    loader = TaskLoader(
        task_index=0,
        task=replace(task, splits={"train": table}),
        sample_count=len(table),
        seed=0,
        featurizer=featurizer,
    )
    return loader.get_examples(0, len(table))


class TrainLoader:
    """Random access to the batch of every step, for those of `tasks` that have a train split."""

    task_names: list[str]
    """By task index."""
    loss_weights: np.ndarray
    """`[task_count]`: the weight of each task's mean loss."""

    def __init__(self, tasks: list[Task], config: TrainConfig, featurizer: Featurizer):
        training_tasks = get_training_tasks(tasks)
        self.task_names = [task.name for task in training_tasks]
        _validate_loss_weight_names(config, self.task_names)
        sampler = build_sampler(config)
        self.loss_weights = sampler.compute_loss_weights(training_tasks, config.loss_weights)
        step_row_counts = sampler.plan_steps(training_tasks)
        self._loss_scales = sampler.plan_loss_scales(training_tasks, step_row_counts)
        # [step_count + 1, task_count]: the number of examples that are sampled up to and including a step.
        self._cumulative_counts = np.pad(np.cumsum(step_row_counts, axis=0), ((1, 0), (0, 0)))
        sample_counts = self._cumulative_counts[-1].tolist()
        smoothed_mask = sampler.find_smoothed_tasks(training_tasks)
        self.smoothed_task_names = list(compress(self.task_names, smoothed_mask))
        self._loaders: list[TaskLoader | _LabelSmoothingLoader | _MomentMatchedLoader] = []
        for task_index, (task, sample_count) in enumerate(zip(training_tasks, sample_counts, strict=True)):
            if sampler.uses_moment_matching(task):
                self._loaders.append(_MomentMatchedLoader(task_index, task, sample_count, featurizer))
                continue
            loader = TaskLoader(
                task_index,
                task,
                sample_count,
                config.seed,
                featurizer,
                balance_classes=config.balance_classes,
            )
            has_options = any(task_format.prompt.has_options for task_format in loader.formats)
            if smoothed_mask[task_index] and task.definition.classes and not has_options:
                self._loaders.append(_LabelSmoothingLoader(loader, task, config.seed, featurizer))
            else:
                self._loaders.append(loader)

    @property
    def summary(self) -> dict[str, TaskSummary]:
        return {name: loader.summary for name, loader in zip(self.task_names, self._loaders, strict=True)}

    def get_batch(self, step: int) -> Batch:
        """Return the batch of the one-based `step`. Its rows are sorted by task index."""
        starts = self._cumulative_counts[step - 1].tolist()
        stops = self._cumulative_counts[step].tolist()
        ranges = zip(self._loaders, starts, stops, strict=True)
        return Batch.concatenate([loader.get_examples(start, stop) for loader, start, stop in ranges])

    def get_loss_scales(self, step: int) -> np.ndarray | None:
        """Return the `[task_count]` factors on `loss_weights` in `step`, or None if all are 1."""
        return None if self._loss_scales is None else self._loss_scales[step - 1]

    def get_longest_target_length(self, task_name: str) -> int:
        """Return the token count of the longest sampled target of `task_name`."""
        loader = self._loaders[self.task_names.index(task_name)]
        return int(loader.examples.targets.lengths.max())


def _validate_loss_weight_names(config: TrainConfig, task_names: list[str]) -> None:
    for name in config.loss_weights:
        if name not in task_names:
            suggestion = suggest_choices(name, task_names)
            raise UserError(f"--loss-weights names '{name}', which is not being trained. {suggestion}")
