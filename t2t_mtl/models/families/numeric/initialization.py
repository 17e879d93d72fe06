"""The architecture and the initial weights of a numeric model, derived from its training data."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.data.features.numeric_schema import NumericSchema
from t2t_mtl.data.task import Task
from t2t_mtl.models.families.numeric.config import NumericModelConfig
from t2t_mtl.models.families.numeric.custom_module import copy_custom_module
from t2t_mtl.models.families.numeric.layers import NumericHead, WhitenedLinear, build_shared_module
from t2t_mtl.models.families.numeric.network import NumericNetwork
from t2t_mtl.models.weights import fork_seeded_rng

MULTI_TASK_PRIOR_STD = 2.5
# Without a shared module, all coefficients are task-specific and need the conventional L2 penalty of 1.
SINGLE_TASK_PRIOR_STD = 1.0
DEFAULT_MLP_HIDDEN_SIZE = 32
MAX_REFERENCE_ROW_COUNT = 512
NEGLIGIBLE_VARIANCE = 1e-12


class _Whitening(NamedTuple):
    """The symmetric square root of a covariance matrix, and its regularized inverse."""

    inverse_root: Tensor
    root: Tensor


def initialize_network[Network: NumericNetwork](
    network_class: type[Network], tasks: list[Task], config: TrainConfig, schema: NumericSchema
) -> Network:
    """Return a `network_class` in training mode for `tasks`, to whose train splits `schema` was fitted."""
    matrices = [torch.from_numpy(schema.compute_feature_matrix(task.splits["train"])) for task in tasks]
    shared_feature_count = schema.shared_feature_count
    shared_matrices = [matrix[:, :shared_feature_count] for matrix in matrices]
    whitening = _compute_whitening(shared_matrices)
    if config.is_linear:
        # These sigma points have exactly the covariance of the rows of all tasks.
        reference_features = torch.cat([whitening.root, -whitening.root]) * shared_feature_count**0.5
    else:
        reference_features = _sample_reference_rows(torch.cat(shared_matrices))

    custom_module = None
    if config.shared_module is not None:
        custom_module = copy_custom_module(config.shared_module, reference_features)
        layer_count = None
        output_size = custom_module(reference_features).numel() // len(reference_features)
    elif schema.shared_columns:
        layer_count = config.shared_depth
        output_size = config.shared_width or (1 if config.is_linear else DEFAULT_MLP_HIDDEN_SIZE)
    else:
        layer_count = 0
        output_size = 0
    model_config = NumericModelConfig(
        feature_schema=schema,
        shared_layer_count=layer_count,
        shared_output_size=output_size,
        prior_std=config.prior or (MULTI_TASK_PRIOR_STD if schema.shared_columns else SINGLE_TASK_PRIOR_STD),
        reference_row_count=len(reference_features),
    )

    with fork_seeded_rng(config.seed), torch.no_grad():
        shared_module = build_shared_module(model_config) if custom_module is None else custom_module
        network = network_class(model_config, shared_module)
        network.reference_features.copy_(reference_features)
        if isinstance(shared_module, WhitenedLinear):
            shared_module.whitening_matrix.copy_(whitening.inverse_root)
            shared_module.whitened_weight.normal_(std=shared_feature_count**-0.5)
        for task_index, matrix in enumerate(matrices):
            initialize_head(network.get_head(task_index), matrix)
    # A custom module is still in evaluation mode from its validation.
    return network.train()


def initialize_head(head: NumericHead, features: Tensor) -> None:
    """Fit the basis of the task-specific coefficients to the task's `[row_count, feature_count]` features."""
    if head.task_specific_linear is not None:
        whitening = _compute_whitening([head.select_task_specific_features(features)])
        head.task_specific_linear.whitening_matrix.copy_(whitening.inverse_root)


def _sample_reference_rows(features: Tensor) -> Tensor:
    sample_size = min(len(features), MAX_REFERENCE_ROW_COUNT)
    row_indices = np.random.default_rng(0).choice(len(features), sample_size, replace=False)
    return features[torch.from_numpy(row_indices)]


def _compute_whitening(matrices: list[Tensor]) -> _Whitening:
    """Decompose the covariance of the rows of all `matrices`. Directions without variance map to zero."""
    row_count = sum(map(len, matrices))
    covariance = torch.stack([matrix.T @ matrix for matrix in matrices]).sum(0) / row_count
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    variance_mask = eigenvalues > NEGLIGIBLE_VARIANCE
    # In a direction whose variance is below 1 / row_count, the prior dominates the data.
    inverse_stds = torch.where(variance_mask, (eigenvalues.abs() + 1 / row_count).rsqrt(), 0.0)
    stds = torch.where(variance_mask, eigenvalues.abs().sqrt(), 0.0)
    return _Whitening(
        inverse_root=(eigenvectors * inverse_stds) @ eigenvectors.T,
        root=(eigenvectors * stds) @ eigenvectors.T,
    )
