"""The modules of the numeric model, without its training and storage interface."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from t2t_mtl.models.families.numeric.config import NumericModelConfig
from t2t_mtl.models.families.numeric.layers import NumericHead


class SharedOutputs(NamedTuple):
    rows: Tensor
    """`[row_count, shared_output_size]`"""
    reference: Tensor
    """`[reference_row_count, shared_output_size]`"""


class NumericNetwork(nn.Module):
    """A shared module and one head per task, in float64."""

    reference_features: Tensor
    """`[reference_row_count, shared_feature_count]`: rows that represent the shared features of all tasks."""

    def __init__(self, config: NumericModelConfig, shared_module: nn.Module):
        super().__init__()
        self.config = config
        self.shared_module = shared_module
        schema = config.feature_schema
        self.heads = nn.ModuleList(
            NumericHead(task_schema, config, is_anchor=name == config.anchor_task_name)
            for name, task_schema in schema.tasks.items()
        )
        reference_features = torch.zeros(config.reference_row_count, schema.shared_feature_count)
        self.register_buffer("reference_features", reference_features)
        self.double()

    def get_head(self, task_index: int) -> NumericHead:
        head = self.heads[task_index]
        assert isinstance(head, NumericHead)
        return head

    def compute_shared_outputs(self, features: Tensor) -> SharedOutputs:
        """Apply the shared module to `[row_count, feature_count]` features and to the reference rows.

        Both go through one forward pass, because a user's module may use batch normalization.
        """
        shared_features = features[:, : self.reference_features.shape[1]]
        outputs = self.shared_module(torch.cat([shared_features, self.reference_features]))
        outputs = outputs.reshape(len(outputs), self.config.shared_output_size)
        return SharedOutputs(outputs[: len(features)], outputs[len(features) :])
