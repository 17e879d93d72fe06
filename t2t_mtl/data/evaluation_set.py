"""The encoded rows of one task and format, with the options that any family needs to predict them."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from t2t_mtl.config.settings import EvaluationSplit, PredictionSettings
from t2t_mtl.data.features.base import (
    EXTRA_OUTPUT_TOKEN_COUNT,
    ExampleFeatures,
    Featurizer,
    compute_max_output_length,
)
from t2t_mtl.data.features.options import Options
from t2t_mtl.data.prompting.formats import TaskFormat
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task, load_task
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.registry import get_builtin_specs
from t2t_mtl.ragged import RaggedArray

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Rows to predict. Instances are compared and hashed by identity."""

    task: Task
    split: str
    """Empty for rows that belong to no split."""
    task_format: TaskFormat
    table: SplitTable
    is_labeled: bool
    features: ExampleFeatures
    label_tokens: RaggedArray | None
    """The tokens of each label of the verbalizer, if the model reads any. For ranking they may lack EOS."""
    max_output_length: int
    """The generation limit in tokens."""
    needs_probabilities: bool
    """Whether the predictions must include the log-probability of each class."""
    settings: PredictionSettings
    options: Options | None = None
    """Each row's own options, if a decoder ranks them. `label_tokens` is then None."""
    stop_text: str | None = None
    """The text that ends a generated output besides EOS."""

    @classmethod
    def from_split(
        cls,
        task: Task,
        split: EvaluationSplit,
        task_format: TaskFormat,
        limit: int | None,
        featurizer: Featurizer,
        settings: PredictionSettings,
    ) -> Self:
        """Encode a sample of `limit` rows of `task.splits[split]`, or all rows if `limit` is None."""
        full_table = task_format.select_applicable_rows(task.splits[split])
        if not len(full_table):
            raise UserError(
                f"The template '{task_format.name}' applies to no {split} example of {task.name}. In the "
                "task file, list only the other templates under multiprompt.templates."
            )
        table = full_table.sample_for_evaluation(limit, is_legacy_run=settings.is_legacy_run)
        sample_indices = np.searchsorted(full_table.row_indices, table.row_indices)
        featurizer = _select_featurizer(task, task_format, featurizer, settings)
        features = featurizer.encode_split(full_table, task_format.prompt, sample_indices)
        max_text_length = 0
        if task.definition.has_text_target and settings.is_legacy_run:
            max_text_length = featurizer.compute_max_text_length(full_table)
        elif task.definition.has_text_target:
            max_text_length = _compute_output_limit(task, featurizer, settings)
        evaluation_set = cls._from_features(
            task, task_format, table, features, max_text_length, featurizer, settings
        )
        needs_probabilities = any(spec.needs_probabilities for spec in get_builtin_specs(task.definition))
        return replace(
            evaluation_set,
            split=split,
            is_labeled=full_table.is_labeled,
            needs_probabilities=needs_probabilities,
        )

    @classmethod
    def from_unlabeled_rows(
        cls,
        task: Task,
        table: SplitTable,
        max_text_length: int,
        featurizer: Featurizer,
        settings: PredictionSettings,
    ) -> Self:
        """Encode `table`, which has only input columns. `max_text_length` limits generated free text."""
        task_format = task.formats[0]
        if not task_format.prompt.compute_applicable_mask(table.table).all():
            raise UserError(
                f"The template '{task_format.name}' of {task.name} does not apply to every row to predict. "
                "Remove the other rows, or choose another --prompt-style."
            )
        featurizer = _select_featurizer(task, task_format, featurizer, settings)
        features = featurizer.encode_without_cache(table, task_format.prompt)
        return cls._from_features(task, task_format, table, features, max_text_length, featurizer, settings)

    @classmethod
    def _from_features(
        cls,
        task: Task,
        task_format: TaskFormat,
        table: SplitTable,
        features: ExampleFeatures,
        max_text_length: int,
        featurizer: Featurizer,
        settings: PredictionSettings,
    ) -> Self:
        """Return an unlabeled set that belongs to no split."""
        options = featurizer.encode_options(table, task_format.prompt)
        label_tokens = None
        max_length = max_text_length
        if task_format.serializer is not None:
            max_length = task.definition.max_output_tokens or min(
                featurizer.compute_max_serialized_length(table, task_format.serializer),
                compute_max_output_length(settings.max_target_tokens),
            )
        elif task_format.verbalizer is not None and options is None:
            label_tokens = featurizer.encode_labels(task.name, task_format.verbalizer)
        if label_tokens is not None:
            max_length = int(label_tokens.lengths.max()) + EXTRA_OUTPUT_TOKEN_COUNT
        if features.shot_counts is not None and features.shot_counts.min() < settings.shots:
            _warn_dropped_shots(task.name, settings.shots, settings.max_input_tokens)
        return cls(
            task=task,
            split="",
            task_format=task_format,
            table=table,
            is_labeled=False,
            features=features,
            label_tokens=label_tokens,
            max_output_length=featurizer.limit_output_length(task.definition, max_length),
            needs_probabilities=True,
            settings=settings,
            options=options,
            stop_text=featurizer.get_stop_text(task_format.prompt),
        )

    def __len__(self) -> int:
        return len(self.table)

    @property
    def row_indices(self) -> np.ndarray:
        """The index of each row in its split."""
        return self.table.row_indices

    def select_rows(self, indices: np.ndarray) -> Self:
        return replace(
            self,
            table=self.table.select_rows(indices),
            features=self.features.select_rows(indices),
            options=None if self.options is None else self.options.select_rows(indices),
        )

    @property
    def uses_rank_scoring(self) -> bool:
        """Whether labels are predicted by rank classification instead of by greedy decoding."""
        return _uses_rank_scoring(self.task_format, self.settings)

    @property
    def beam_count(self) -> int:
        return self.settings.beams or self.task.definition.beams


def _uses_rank_scoring(task_format: TaskFormat, settings: PredictionSettings) -> bool:
    return settings.scoring == "rank" or task_format.requires_rank_scoring


def _select_featurizer(
    task: Task, task_format: TaskFormat, featurizer: Featurizer, settings: PredictionSettings
) -> Featurizer:
    has_candidates = task.definition.classes or task.definition.choices
    if has_candidates and _uses_rank_scoring(task_format, settings):
        return featurizer.copy_for_rank_scoring(task_format)
    return featurizer


@cache
def _warn_dropped_shots(task_name: str, shot_count: int, max_input_tokens: int) -> None:
    logger.warning(
        "%s: some inputs have fewer than %d in-context examples. An example is dropped if it does not fit in "
        "max_input_tokens=%d or in the model's positions.",
        task_name,
        shot_count,
        max_input_tokens,
    )


def _compute_output_limit(task: Task, featurizer: Featurizer, settings: PredictionSettings) -> int:
    """Return the generation limit in tokens for free text. It never depends on the references to score."""
    if task.definition.max_output_tokens:
        return task.definition.max_output_tokens
    longest_targets = task.longest_targets
    if longest_targets is None and task.trained_output_limit:
        return task.trained_output_limit
    if longest_targets is None and "train" in task.definition.source.splits:
        # Scoring a model must not require its training data.
        with suppress(UserError):
            longest_targets = load_task(task.definition, settings, ["train"]).longest_targets
    # Longer targets are truncated in training.
    max_length = compute_max_output_length(settings.max_target_tokens)
    if longest_targets is None:
        return max_length
    return min(featurizer.compute_max_text_length(longest_targets), max_length)
