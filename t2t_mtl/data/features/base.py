"""The featurizer interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from t2t_mtl.config.settings import DataSettings, Split, TrainConfig
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.features.options import Options
from t2t_mtl.data.prompting.formats import TaskFormat
from t2t_mtl.data.prompting.serializers import Serializer
from t2t_mtl.data.prompting.templates import Prompt
from t2t_mtl.data.prompting.verbalizers import Verbalizer
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.ragged import RaggedArray

# Allows for a different tokenization of a valid label, or for a number with more decimals.
EXTRA_OUTPUT_TOKEN_COUNT = 3
# Generated text may be this much longer than the longest target.
OUTPUT_LENGTH_FACTOR = 1.25


def compute_max_output_length(longest_target_length: int) -> int:
    """Return the generation limit in tokens of a task whose target is free text."""
    return int(longest_target_length * OUTPUT_LENGTH_FACTOR) + EXTRA_OUTPUT_TOKEN_COUNT


@dataclass(frozen=True)
class ExampleFeatures:
    """The encoded rows of one split under one prompt."""

    inputs: RaggedArray
    """Token ids, or one feature vector per row for the numeric family."""
    truncated_mask: np.ndarray
    """`[row_count]`: whether the input was truncated."""
    targets: RaggedArray
    """The untruncated target tokens. The rows are empty unless the task's target is free text."""
    context_offsets: RaggedArray | None = None
    """For a span head, each input token's `(start, stop)` character range in the context column."""
    token_groups: RaggedArray | None = None
    """As in `Batch`, for an option-scoring head or a token head."""
    shot_counts: np.ndarray | None = None
    """`[row_count]`: the number of in-context examples in `inputs`. None if the prompt has none."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        row_counts = [len(part.inputs) for part in parts]
        shot_counts = [part.shot_counts for part in parts if part.shot_counts is not None]
        return cls(
            RaggedArray.concatenate([part.inputs for part in parts]),
            np.concatenate([part.truncated_mask for part in parts]),
            RaggedArray.concatenate([part.targets for part in parts]),
            RaggedArray.concatenate_optional([part.context_offsets for part in parts], row_counts),
            RaggedArray.concatenate_optional([part.token_groups for part in parts], row_counts),
            np.concatenate(shot_counts) if shot_counts else None,
        )

    def select_rows(self, row_indices: np.ndarray) -> "ExampleFeatures":
        return ExampleFeatures(
            self.inputs.select_rows(row_indices),
            self.truncated_mask[row_indices],
            self.targets.select_rows(row_indices),
            None if self.context_offsets is None else self.context_offsets.select_rows(row_indices),
            None if self.token_groups is None else self.token_groups.select_rows(row_indices),
            None if self.shot_counts is None else self.shot_counts[row_indices],
        )


@dataclass(frozen=True)
class TrainingExamples:
    """Training examples, and which of them lost information during encoding."""

    batch: Batch
    warning_masks: dict[str, np.ndarray] = field(default_factory=dict)
    """`[row_count]` masks, by the key under which the run's training summary counts them."""


class Featurizer(ABC):
    """Converts the rows of any task of a run to the inputs and targets of the run's model family."""

    added_characters: str = ""
    """The characters that were added to the pretrained tokenizer for this run."""

    @classmethod
    @abstractmethod
    def create_for_training(cls, tasks: list[Task], config: TrainConfig, source: ModelSource | None) -> Self:
        """Fit a featurizer to the train splits of `tasks`. `source` is None if the family has no backbone."""

    @classmethod
    @abstractmethod
    def from_pretrained(cls, source: ModelSource, tasks: list[Task], settings: DataSettings) -> Self:
        """Load the featurizer of the checkpoint `source`, unchanged, to evaluate or predict `tasks`."""

    @abstractmethod
    def encode_split(
        self, table: SplitTable, prompt: Prompt, row_indices: np.ndarray | None = None
    ) -> ExampleFeatures:
        """Encode the rows of `table` at the distinct `row_indices`, or all rows. May use a disk cache."""

    @abstractmethod
    def encode_without_cache(self, table: SplitTable, prompt: Prompt) -> ExampleFeatures:
        """Encode rows that will not be encoded again, without reading or writing the cache."""

    @abstractmethod
    def build_training_examples(
        self, table: SplitTable, task_format: TaskFormat, row_indices: np.ndarray, task_index: int
    ) -> TrainingExamples:
        """Encode the inputs and targets of `table` at the distinct `row_indices`, as task `task_index`."""

    def build_moment_matched_batch(self, table: SplitTable, task_index: int) -> Batch:
        """Return a few synthetic rows with the means and covariances of the regression table `table`.

        Only required of a featurizer whose family's sampler can return true from `uses_moment_matching`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not support moment matching.")

    @abstractmethod
    def encode_labels(self, task_name: str, verbalizer: Verbalizer) -> RaggedArray | None:
        """Return the target tokens of each of `verbalizer.texts`, or None if the model reads no tokens."""

    def encode_options(self, table: SplitTable, prompt: Prompt) -> Options | None:
        """Return each row's own options, or None if the prompt has none or no decoder scores them."""
        return None

    def copy_for_rank_scoring(self, task_format: TaskFormat) -> Self:
        """Return a featurizer that encodes the inputs, labels and options of `task_format` for ranking."""
        return self

    def get_stop_text(self, prompt: Prompt) -> str | None:
        """Return the text that ends a generated output besides EOS, if there is one."""
        return None

    def compute_max_serialized_length(self, table: SplitTable, serializer: Serializer) -> int:
        """Return the generation limit in tokens for the rows of `table`, or 0 if nothing is generated."""
        return 0

    @abstractmethod
    def compute_max_text_length(self, table: SplitTable) -> int:
        """Return the generation limit in tokens for the free-text targets of `table`."""

    def limit_output_length(self, task: TaskDefinition, length: int) -> int:
        """Return `length`, reduced to the number of tokens that the model can generate for `task`."""
        return length

    @abstractmethod
    def validate_inputs(self, table: SplitTable, prompt: Prompt) -> None:
        """Raise `UserError` if the model cannot represent the inputs of `table`."""

    @abstractmethod
    def estimate_truncated_fractions(self, task: Task) -> dict[Split, float]:
        """Return by split the fraction of the inputs that are truncated. Empty if there is no limit."""
