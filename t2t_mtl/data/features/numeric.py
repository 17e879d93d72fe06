"""The featurizer of the numeric family: each row is one vector of standardized features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from t2t_mtl.config.settings import DataSettings, Split, TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.features.base import ExampleFeatures, Featurizer, TrainingExamples
from t2t_mtl.data.features.numeric_fitting import extend_numeric_schema, fit_numeric_schema
from t2t_mtl.data.features.numeric_schema import NumericSchema, is_text_column
from t2t_mtl.data.prompting.formats import TaskFormat
from t2t_mtl.data.prompting.templates import Prompt
from t2t_mtl.data.prompting.verbalizers import Verbalizer
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.model_source import NUMERIC_CONFIG_KEY, ModelSource, translate_load_errors
from t2t_mtl.ragged import RaggedArray


@dataclass(frozen=True)
class NumericFeaturizer(Featurizer):
    """Encodes a row as a sequence of length 1, whose element is a float64 feature vector."""

    schema: NumericSchema

    @classmethod
    def create_for_training(cls, tasks: list[Task], config: TrainConfig, source: ModelSource | None) -> Self:
        training_tasks = get_training_tasks(tasks)
        if source is None:
            configures_shared_module = config.shared_module is not None or bool(
                config.find_non_default_fields("shared_columns", "shared_depth", "shared_width")
            )
            schema = fit_numeric_schema(
                training_tasks,
                config.shared_columns,
                has_shared_features=len(training_tasks) > 1 or configures_shared_module,
                is_linear=config.is_linear,
            )
        else:
            schema = extend_numeric_schema(_load_schema(source), training_tasks, is_linear=config.is_linear)
        _validate_tasks(schema, tasks)
        return cls(schema)

    @classmethod
    def from_pretrained(cls, source: ModelSource, tasks: list[Task], settings: DataSettings) -> Self:
        schema = _load_schema(source)
        _validate_tasks(schema, tasks)
        return cls(schema)

    def encode_split(
        self, table: SplitTable, prompt: Prompt, row_indices: np.ndarray | None = None
    ) -> ExampleFeatures:
        selected_table = table if row_indices is None else table.select_rows(row_indices)
        return self.encode_without_cache(selected_table, prompt)

    def encode_without_cache(self, table: SplitTable, prompt: Prompt) -> ExampleFeatures:
        matrix = np.ascontiguousarray(self.schema.compute_feature_matrix(table))
        return ExampleFeatures(
            inputs=RaggedArray.from_single_values(matrix),
            truncated_mask=np.zeros(len(matrix), bool),
            targets=RaggedArray.from_empty_rows(len(matrix)),
            context_offsets=None,
        )

    def build_training_examples(
        self, table: SplitTable, task_format: TaskFormat, row_indices: np.ndarray, task_index: int
    ) -> TrainingExamples:
        matrix = self.encode_split(table, task_format.prompt, row_indices).inputs.values
        return TrainingExamples(_build_batch(task_index, matrix, table.targets[row_indices]))

    def build_moment_matched_batch(self, table: SplitTable, task_index: int) -> Batch:
        """Return the `2 * (feature_count + 1)` sigma points of the features and target of `table`.

        They have exactly the table's means and covariances, so for a linear model their mean squared error
        and its gradient equal those of the full table.
        """
        task_schema = self.schema.tasks[table.task.name]
        standardized_targets = (table.targets - task_schema.target_mean) / task_schema.target_scale
        # [feature_count + 1, row_count], with the target last.
        variables = np.vstack([self.schema.compute_feature_matrix(table).T, standardized_targets])
        eigenvalues, eigenvectors = np.linalg.eigh(np.cov(variables, bias=True))
        sigma_offsets = (eigenvectors * np.sqrt(len(variables) * eigenvalues.clip(0))).T
        sigma_points = variables.mean(axis=1) + np.vstack([sigma_offsets, -sigma_offsets])
        targets = sigma_points[:, -1] * task_schema.target_scale + task_schema.target_mean
        return _build_batch(task_index, sigma_points[:, :-1], targets)

    def encode_labels(self, task_name: str, verbalizer: Verbalizer) -> None:
        return None

    def compute_max_text_length(self, table: SplitTable) -> int:
        return 0

    def validate_inputs(self, table: SplitTable, prompt: Prompt) -> None:
        """Accept any table: an unseen category is imputed like a missing value."""

    def estimate_truncated_fractions(self, task: Task) -> dict[Split, float]:
        return {}


def _build_batch(task_index: int, feature_matrix: np.ndarray, targets: np.ndarray) -> Batch:
    row_count = len(feature_matrix)
    batch = Batch.from_text(
        np.full(row_count, task_index),
        RaggedArray.from_single_values(feature_matrix),
        RaggedArray.from_empty_rows(row_count),
    )
    return replace(batch, target_values=targets.astype(np.float64))


def _load_schema(source: ModelSource) -> NumericSchema:
    with translate_load_errors(source.location):
        return NumericSchema.model_validate(source.config[NUMERIC_CONFIG_KEY]["features"])


def _validate_tasks(schema: NumericSchema, tasks: list[Task]) -> None:
    for task in tasks:
        if not _matches_schema(schema, task):
            raise UserError(
                f"The numeric model has no head for {task.name} with these columns and classes. It has "
                f"heads for {', '.join(schema.tasks)}. Remove the task from --tasks."
            )


def _matches_schema(schema: NumericSchema, task: Task) -> bool:
    """Return whether `task` has the classes and the column types to which `schema` was fitted."""
    task_schema = schema.tasks.get(task.trained_as)
    if (
        task_schema is None
        or task_schema.classes != task.definition.classes
        or task.definition.has_text_target
    ):
        return False
    for split_table in task.splits.values():
        inputs = split_table.table.select(task.definition.inputs)
        for column_schema in [*schema.shared_columns, *task_schema.task_specific_columns]:
            column = column_schema.find_column(inputs)
            is_categorical = column_schema.categories is not None
            if column is None or is_text_column(column) != is_categorical:
                return False
    return True
