"""The feature layout of the numeric family: the shared features, followed by the task-specific features.

The schema is stored in the model's config.json, under the aliases of its fields.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute
from pydantic import ConfigDict, Field

from t2t_mtl.config.base import StrictModel
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.tables.strings import normalize_column_name, normalize_text

_UNSEEN_CATEGORY = -1


class AliasedModel(StrictModel):
    """A model that is constructed by field name and stored by alias."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


def is_text_column(column: pa.ChunkedArray) -> bool:
    return pa.types.is_large_string(column.type)


class ColumnSchema(AliasedModel):
    """An input column, encoded as one number or as one indicator per category."""

    name: str
    categories: list[str] | None
    """None for a numeric column."""
    has_missing_indicator: bool = Field(alias="marks_missing")
    """Whether an additional indicator feature marks the null cells."""

    @property
    def feature_names(self) -> list[str]:
        if self.categories is None:
            names = [self.name]
        else:
            names = [f"{self.name}={category}" for category in self.categories]
        if self.has_missing_indicator:
            names.append(f"{self.name} is missing")
        return names

    def find_column(self, table: pa.Table) -> pa.ChunkedArray | None:
        """Return this column of `table`. Task files may differ in its capitalization and spacing."""
        if table.schema.get_field_index(self.name) >= 0:
            return table[self.name]
        key = normalize_column_name(self.name)
        return next((table[name] for name in table.column_names if normalize_column_name(name) == key), None)

    def compute_features(self, table: pa.Table) -> list[np.ndarray]:
        """Return the `[row_count]` unscaled values of each feature in `feature_names`.

        A value is NaN if it is unknown, as for a category that did not occur in training.
        """
        column = self.find_column(table)
        assert column is not None
        missing_mask = column.is_null().to_numpy()
        if self.categories is None:
            features = [column.to_numpy().astype(float, copy=False)]
        else:
            category_indices = _compute_category_indices(column, self.categories)
            unknown_mask = category_indices == _UNSEEN_CATEGORY
            if self.has_missing_indicator:
                unknown_mask &= ~missing_mask
            features = [
                np.where(unknown_mask, np.nan, category_indices == index)
                for index in range(len(self.categories))
            ]
        if self.has_missing_indicator:
            features.append(missing_mask.astype(float))
        return features


def _compute_category_indices(column: pa.ChunkedArray, categories: list[str]) -> np.ndarray:
    """Return the index in `categories` of each cell of `column`, or `_UNSEEN_CATEGORY`."""
    indices_by_category = {category: index for index, category in enumerate(categories)}
    distinct_cells = compute.unique(column)
    distinct_indices = [
        indices_by_category.get(normalize_text(cell or ""), _UNSEEN_CATEGORY)
        for cell in distinct_cells.to_pylist()
    ]
    return np.array(distinct_indices)[compute.index_in(column, distinct_cells).to_numpy()]


def compute_unscaled_features(columns: Sequence[ColumnSchema], table: pa.Table) -> list[np.ndarray]:
    return [values for column in columns for values in column.compute_features(table)]


def get_feature_names(columns: Sequence[ColumnSchema]) -> list[str]:
    return [name for column in columns for name in column.feature_names]


class TaskSchema(AliasedModel):
    """The task-specific columns of one task, and the standardization of its features and target."""

    row_count: int = Field(alias="rows")
    """Of the train split."""
    task_specific_columns: list[ColumnSchema] = Field(alias="own")
    feature_means: list[float] = Field(alias="centres")
    """Of the shared features, then of the task-specific ones. A missing value is imputed with the mean."""
    feature_scales: list[float] = Field(alias="scales")
    classes: list[str]
    """Empty for regression."""
    target_mean: float = Field(alias="target_centre")
    target_scale: float
    has_intercept: bool = Field(alias="intercept")

    @property
    def feature_count(self) -> int:
        return len(self.feature_means)

    @property
    def output_count(self) -> int:
        """One logit per class for more than two classes; otherwise one logit or regression output."""
        return len(self.classes) if len(self.classes) > 2 else 1


class NumericSchema(AliasedModel):
    """The features of all tasks of a numeric model."""

    shared_columns: list[ColumnSchema] = Field(alias="shared")
    tasks: dict[str, TaskSchema] = Field(alias="tables")
    """By task name, in the order of the task indices."""

    @property
    def shared_feature_count(self) -> int:
        return len(get_feature_names(self.shared_columns))

    def compute_feature_matrix(self, table: SplitTable) -> np.ndarray:
        """Return the `[row_count, feature_count]` standardized features of `table`, in column-major order.

        The matrix is padded with zeros to the largest feature count of any task.
        """
        task_schema = self.tasks[table.task.trained_as or table.task.name]
        columns = [*self.shared_columns, *task_schema.task_specific_columns]
        max_feature_count = max(schema.feature_count for schema in self.tasks.values())
        transposed_matrix = np.zeros((max_feature_count, len(table)))
        features = compute_unscaled_features(columns, table.table.select(table.task.inputs))
        for index, values in enumerate(features):
            centered_values = values - task_schema.feature_means[index]
            scale = task_schema.feature_scales[index]
            np.divide(centered_values, scale, out=transposed_matrix[index], where=~np.isnan(values))
        return transposed_matrix.T
