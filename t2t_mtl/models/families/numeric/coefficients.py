"""The coefficients of a numeric model in the units of the data, as stored in coefficients.json.

A task's logit or prediction is `intercept + b4 * (B1 . X) + b3 . z`, where `X` are the shared features and
`z` the task-specific ones. `B1 . X` is called the index, as in a single-index model.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.data.features.numeric_schema import get_feature_names
from t2t_mtl.models.families.numeric.layers import NumericHead, WhitenedLinear, compute_output_std
from t2t_mtl.models.families.numeric.network import NumericNetwork


@dataclass(frozen=True)
class _SharedIndex:
    """The output of the shared module, rescaled to the units in which it is reported."""

    feature_names: list[str]
    weight: np.ndarray | None
    """`[shared_output_size, shared_feature_count]`: B1, or None if the shared module is not linear."""
    mean: np.ndarray
    std: np.ndarray


@torch.no_grad()
def compute_coefficients(network: NumericNetwork) -> dict[str, Any]:
    """Return the contents of coefficients.json for `network`, which must be in evaluation mode."""
    config = network.config
    shared_index = _compute_shared_index(network)
    task_records = {
        name: _compute_task_coefficients(network.get_head(task_index), shared_index)
        for task_index, name in enumerate(config.feature_schema.tasks)
    }
    coefficients: dict[str, Any] = {
        "columns": shared_index.feature_names,
        "B1": None if shared_index.weight is None else _to_squeezed_list(shared_index.weight, axes=(0,)),
    }
    non_anchor_records = [record for name, record in task_records.items() if name != config.anchor_task_name]
    if len(non_anchor_records) == 1 and config.shared_output_size:
        [record] = non_anchor_records
        b3_values = list(record["b3"].values())
        coefficients["b4"] = record["b4"]
        coefficients["b3"] = b3_values[0] if len(b3_values) == 1 else b3_values
    return coefficients | {"index_of": config.anchor_task_name, "tasks": task_records}


def _compute_shared_index(network: NumericNetwork) -> _SharedIndex:
    config = network.config
    schema = config.feature_schema
    reference_outputs = network.compute_shared_outputs(network.reference_features[:0]).reference
    output_std = _to_numpy(compute_output_std(reference_outputs)) if config.shared_output_size else np.ones(0)
    if config.anchor_task_name:
        # The index is in the units of the anchor task's target.
        unit_scale = np.full(1, schema.tasks[config.anchor_task_name].target_scale)
    else:
        # The index has unit variance, and the first task's last output increases with it.
        unit_scale = 1 / output_std
        if (first_task_weight := network.get_head(0).shared_output_weight) is not None:
            unit_scale = unit_scale * np.where(_to_numpy(first_task_weight[-1]) < 0, -1, 1)
    weight = None
    if isinstance(network.shared_module, WhitenedLinear):
        # The shared features have the same scales in every task.
        feature_scales = network.get_head(0).task_schema.feature_scales[: schema.shared_feature_count]
        weight = unit_scale[:, None] * _to_numpy(network.shared_module.weight) / np.array(feature_scales)
    elif not config.shared_output_size:
        weight = np.zeros((0, 0))
    return _SharedIndex(
        feature_names=get_feature_names(schema.shared_columns),
        weight=weight,
        mean=_to_numpy(reference_outputs.mean(0)) * unit_scale,
        std=output_std * unit_scale,
    )


def _compute_task_coefficients(head: NumericHead, shared_index: _SharedIndex) -> dict[str, Any]:
    schema = head.task_schema
    shared_feature_count = len(shared_index.feature_names)
    shared_means, specific_means = np.split(np.array(schema.feature_means), [shared_feature_count])
    specific_scales = np.array(schema.feature_scales[shared_feature_count:])
    specific_names = get_feature_names(schema.task_specific_columns)
    feature_names = shared_index.feature_names + specific_names

    b4 = np.ones((schema.output_count, len(shared_index.std)))
    b3 = np.zeros((schema.output_count, 0))
    intercept = np.full(schema.output_count, schema.target_mean)
    if head.shared_output_weight is not None:
        b4 = _to_numpy(head.shared_output_weight) * schema.target_scale / shared_index.std
        intercept = intercept - b4 @ shared_index.mean
    if head.task_specific_linear is not None:
        b3 = _to_numpy(head.task_specific_linear.weight) * schema.target_scale / specific_scales
        intercept = intercept - b3 @ specific_means
    if head.intercept is not None:
        intercept = intercept + _to_numpy(head.intercept) * schema.target_scale

    record: dict[str, Any] = {"classes": schema.classes} if schema.classes else {}
    record["b4"] = _to_squeezed_list(b4, axes=(0, 1))
    record["b3"] = _to_feature_dict(specific_names, b3)
    if shared_index.weight is not None:
        shared_effects = b4 @ shared_index.weight
        intercept = intercept - shared_effects @ shared_means
        record["effects"] = _to_feature_dict(feature_names, np.hstack([shared_effects, b3]))
    record["intercept"] = _to_squeezed_list(intercept, axes=(0,))
    if head.log_noise_std is not None:
        record["noise_sd"] = head.noise_variance.sqrt().item() * schema.target_scale
    record["means"] = dict(zip(feature_names, schema.feature_means, strict=True))
    return record


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def _to_feature_dict(feature_names: list[str], values: np.ndarray) -> dict[str, Any]:
    """Convert `[output_count, feature_count]` values to each feature's value, or list of values."""
    return {
        name: _to_squeezed_list(column, axes=(0,))
        for name, column in zip(feature_names, values.T, strict=True)
    }


def _to_squeezed_list(values: np.ndarray, *, axes: tuple[int, ...]) -> Any:
    """Convert `values` to nested lists, after removing those of `axes` that have size 1."""
    return values.squeeze(tuple(axis for axis in axes if values.shape[axis] == 1)).tolist()
