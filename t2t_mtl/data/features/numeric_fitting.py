"""Fitting a numeric schema to the train splits: columns, categories, means and scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from t2t_mtl.data.features.numeric_schema import (
    ColumnSchema,
    NumericSchema,
    TaskSchema,
    compute_unscaled_features,
    get_feature_names,
    is_text_column,
)
from t2t_mtl.data.tables.strings import format_names, normalize_column_name, normalize_text, quote_text
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError

MAX_FEATURE_COUNT = 2000
MAX_VALUE_COUNT = 500_000_000
# A column with more categories than this, and fewer than two rows per category, is free text or an id.
ALWAYS_ALLOWED_CATEGORY_COUNT = 12
# Bounds the cost of rejecting a free-text column.
_MAX_NORMALIZED_VALUE_COUNT = 10 * MAX_FEATURE_COUNT


@dataclass(frozen=True)
class _InputColumn:
    name: str
    values: pa.ChunkedArray


type _TaskInputs = dict[str, _InputColumn]
"""The input columns of a task that have at least one value, by normalized name."""


@dataclass(frozen=True)
class _Moments:
    means: np.ndarray
    variances: np.ndarray


def fit_numeric_schema(
    tasks: list[Task], shared_column_names: Sequence[str] = (), *, has_shared_features: bool, is_linear: bool
) -> NumericSchema:
    """Fit the feature layout and standardization to the train splits of `tasks`.

    If `has_shared_features` is true, the tasks share the columns `shared_column_names` or, if that is empty,
    all columns that they have in common. `is_linear` is whether the shared module is a linear map.
    """
    _validate_task_kinds(tasks)
    inputs_by_task = {task.name: _collect_input_columns(task) for task in tasks}
    shared_keys = _select_shared_keys(inputs_by_task, shared_column_names) if has_shared_features else []
    shared_columns = [
        _fit_column({task_name: inputs[key] for task_name, inputs in inputs_by_task.items()})
        for key in shared_keys
    ]
    task_specific_columns = {
        task_name: [_fit_column({task_name: inputs[key]}) for key in inputs if key not in shared_keys]
        for task_name, inputs in inputs_by_task.items()
    }
    columns_by_task = [[*shared_columns, *task_specific_columns[task.name]] for task in tasks]
    row_counts = [len(task.splits["train"]) for task in tasks]
    _validate_matrix_size(
        sum(row_counts), max(len(get_feature_names(columns)) for columns in columns_by_task)
    )
    moments_by_task = _pool_shared_moments(
        [_compute_moments(columns, task) for columns, task in zip(columns_by_task, tasks, strict=True)],
        row_counts,
        len(get_feature_names(shared_columns)),
        is_linear=is_linear,
    )
    task_schemas = {
        task.name: _build_task_schema(task, task_specific_columns[task.name], moments)
        for task, moments in zip(tasks, moments_by_task, strict=True)
    }
    return NumericSchema(shared_columns=shared_columns, tasks=task_schemas)


def extend_numeric_schema(parent: NumericSchema, tasks: list[Task], *, is_linear: bool) -> NumericSchema:
    """Return the schema of `tasks`, then of `parent`'s other tasks. What `parent` fitted is unchanged."""
    _validate_task_kinds(tasks)
    task_schemas = {}
    for task in tasks:
        if task.name in parent.tasks:
            row_count = len(task.splits["train"])
            task_schemas[task.name] = parent.tasks[task.name].model_copy(update={"row_count": row_count})
        else:
            task_schemas[task.name] = _fit_additional_task(parent, task, is_linear=is_linear)
    other_schemas = {name: schema for name, schema in parent.tasks.items() if name not in task_schemas}
    return NumericSchema(shared_columns=parent.shared_columns, tasks=task_schemas | other_schemas)


def _fit_additional_task(parent: NumericSchema, task: Task, *, is_linear: bool) -> TaskSchema:
    inputs = _collect_input_columns(task)
    for column in parent.shared_columns:
        input_column = inputs.pop(normalize_column_name(column.name), None)
        if input_column is None or is_text_column(input_column.values) != (column.categories is not None):
            raise UserError(
                f"{task.name} needs the {'text' if column.categories else 'numeric'} input '{column.name}', "
                "which the initial model shares. Add it, or leave out --model."
            )
    specific_columns = [_fit_column({task.name: column}) for column in inputs.values()]
    columns = [*parent.shared_columns, *specific_columns]
    _validate_matrix_size(len(task.splits["train"]), len(get_feature_names(columns)))
    moments = _compute_moments(columns, task)
    # These follow the rules of `_pool_shared_moments`.
    shared = slice(parent.shared_feature_count)
    parent_schema, *_ = parent.tasks.values()
    moments.variances[shared] = np.square(parent_schema.feature_scales[shared])
    if not is_linear:
        moments.means[shared] = parent_schema.feature_means[shared]
    return _build_task_schema(task, specific_columns, moments)


def _validate_task_kinds(tasks: list[Task]) -> None:
    for task in tasks:
        if task.definition.has_text_target:
            raise UserError(
                f"{task.name} is a {task.definition.kind} task, and the numeric family predicts only classes "
                "and numbers. Choose another --family."
            )


def _validate_matrix_size(row_count: int, feature_count: int) -> None:
    if feature_count > MAX_FEATURE_COUNT or feature_count * row_count > MAX_VALUE_COUNT:
        raise UserError(
            f"After one-hot encoding, the tables have {feature_count:,} features on {row_count:,} rows. The "
            f"numeric family supports at most {MAX_FEATURE_COUNT:,} features and {MAX_VALUE_COUNT:,} values. "
            "Use fewer inputs."
        )


def _collect_input_columns(task: Task) -> _TaskInputs:
    table = task.splits["train"].table
    columns = [
        _InputColumn(name, table[name])
        for name in task.definition.inputs
        if table[name].null_count < len(table)
    ]
    inputs = {normalize_column_name(column.name): column for column in columns}
    if len(inputs) < len(columns):
        # Two names are equal after normalization, so the exact names are the keys.
        return {column.name: column for column in columns}
    return inputs


def _select_shared_keys(inputs_by_task: dict[str, _TaskInputs], column_names: Sequence[str]) -> list[str]:
    for task_name, inputs in inputs_by_task.items():
        for name in column_names:
            if normalize_column_name(name) not in inputs:
                valid_names = format_names(column.name for column in inputs.values())
                raise UserError(
                    f"{task_name} has no input '{name}' to share. Its inputs are {valid_names}. Correct "
                    "--shared-columns."
                )
    if column_names:
        return list(dict.fromkeys(map(normalize_column_name, column_names)))
    first_inputs, *other_inputs = inputs_by_task.values()
    common_keys = [key for key in first_inputs if all(key in inputs for inputs in other_inputs)]
    if not common_keys:
        raise UserError(
            f"{', '.join(inputs_by_task)} have no input column in common, so there is nothing to share. Use "
            "the same name for corresponding columns, or train the tasks separately."
        )
    return common_keys


def _fit_column(columns_by_task: dict[str, _InputColumn]) -> ColumnSchema:
    """Return the encoding of one column, from its values in every task that uses it."""
    name = next(iter(columns_by_task.values())).name
    arrays = [column.values for column in columns_by_task.values()]
    text_task_names = [
        task_name for task_name, column in columns_by_task.items() if is_text_column(column.values)
    ]
    if text_task_names and len(text_task_names) < len(columns_by_task):
        raise UserError(
            f"'{name}' holds text in {text_task_names[0]} and numbers in other tasks. Correct its cells, or "
            "set the same type under `types` in each task file."
        )
    return ColumnSchema(
        name=name,
        categories=_collect_categories(text_task_names[0], name, arrays) if text_task_names else None,
        has_missing_indicator=any(array.null_count for array in arrays),
    )


def _collect_categories(task_name: str, column_name: str, arrays: list[pa.ChunkedArray]) -> list[str]:
    chunks = [chunk for array in arrays for chunk in array.drop_null().chunks]
    distinct_values = compute.unique(pa.chunked_array(chunks))
    texts = distinct_values[:_MAX_NORMALIZED_VALUE_COUNT].to_pylist()
    categories = sorted({normalize_text(text) for text in texts})
    row_count = sum(map(len, arrays))
    max_category_count = min(MAX_FEATURE_COUNT, max(ALWAYS_ALLOWED_CATEGORY_COUNT, row_count // 2))
    if len(categories) > max_category_count:
        raise UserError(
            f"{task_name}: '{column_name}' has {len(distinct_values):,} different texts, such as "
            f"{quote_text(texts[0])}: too many to be categories. Convert them to numbers, remove the column "
            "from inputs, or choose a text family."
        )
    return categories


def _compute_moments(columns: list[ColumnSchema], task: Task) -> _Moments:
    """Return the mean and variance of each feature of `columns` in the train split of `task`.

    An indicator is assigned the variance 1, because scaling would give a rare category large values.
    """
    indicator_mask = []
    for column in columns:
        # Only the first feature of a numeric column is not an indicator.
        indicator_mask.append(column.categories is not None)
        indicator_mask += [True] * (len(column.feature_names) - 1)
    means = np.zeros(len(indicator_mask))
    variances = np.ones(len(indicator_mask))
    if task.definition.standardized:
        return _Moments(means, variances)
    features = compute_unscaled_features(columns, task.splits["train"].table.select(task.definition.inputs))
    for index, (values, is_indicator) in enumerate(zip(features, indicator_mask, strict=True)):
        observed_values = values[~np.isnan(values)]
        if not len(observed_values):  # Only an initial model's categories can all be absent.
            continue
        # The mean of a constant feature can have a rounding error, which scaling would amplify.
        is_constant = not np.ptp(observed_values)
        means[index] = observed_values[0] if is_constant else observed_values.mean()
        if not is_indicator:
            variances[index] = 0 if is_constant else observed_values.var()
    return _Moments(means, variances)


def _pool_shared_moments(
    moments_by_task: list[_Moments], row_counts: list[int], shared_feature_count: int, *, is_linear: bool
) -> list[_Moments]:
    """Replace the moments of the first `shared_feature_count` features by their row-weighted average.

    The variances are always pooled, or else the tasks' effects would not be proportional. A linear model
    keeps each task's means, which its intercept absorbs. A nonlinear module must receive the same
    standardized value for the same cell from every task, so its means are pooled too.
    """
    shared = slice(shared_feature_count)
    shared_moments = [[moments.means[shared], moments.variances[shared]] for moments in moments_by_task]
    pooled_means, pooled_variances = np.average(shared_moments, axis=0, weights=row_counts)
    pooled_moments = []
    for moments in moments_by_task:
        means = moments.means.copy()
        if not is_linear:
            means[shared] = pooled_means
        variances = moments.variances.copy()
        variances[shared] = pooled_variances
        pooled_moments.append(_Moments(means, variances))
    return pooled_moments


def _build_task_schema(
    task: Task, task_specific_columns: list[ColumnSchema], moments: _Moments
) -> TaskSchema:
    definition = task.definition
    targets = task.splits["train"].targets
    if not np.ptp(targets):
        raise UserError(
            f"{task.name}: all training rows have the same '{definition.target}'. Add rows with other values."
        )
    is_regression = definition.kind == "regression"
    return TaskSchema(
        row_count=len(targets),
        task_specific_columns=task_specific_columns,
        feature_means=moments.means.tolist(),
        feature_scales=np.where(moments.variances > 0, np.sqrt(moments.variances), 1).tolist(),
        classes=definition.classes,
        target_mean=targets.mean() if is_regression and not definition.standardized else 0,
        target_scale=targets.std() if is_regression else 1,
        has_intercept=not definition.standardized,
    )
