"""The optimizer of a model's trainable parameters."""

from typing import Any

import torch
from torch import nn

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.training.adafactor import Adafactor


def build_optimizer(engine: ExecutionEngine, config: TrainConfig) -> torch.optim.Optimizer:
    """Return `config.optimizer`. Each group's `lr_factor` multiplies the learning rate of the schedule."""
    model = engine.model
    head_set = set(model.get_linear_head_parameters())
    head_parameters = [parameter for parameter in engine.trainable_parameters if parameter in head_set]
    other_parameters = [parameter for parameter in engine.trainable_parameters if parameter not in head_set]
    groups: list[dict[str, Any]] = [{"params": other_parameters, "lr_factor": 1.0}]
    if head_parameters:
        groups.append({"params": head_parameters, "lr_factor": config.head_lr_factor})
    if config.optimizer == "adafactor":
        return Adafactor(groups, weight_decay=config.weight_decay, matrix_counts=_count_fused_matrices(model))
    return torch.optim.AdamW(groups, betas=model.adam_betas, weight_decay=config.weight_decay, fused=True)


def _count_fused_matrices(model: nn.Module) -> dict[torch.Tensor, int]:
    """Return the number of matrices in the weight of each module that declares a `fused_matrix_count`."""
    return {
        parameter: getattr(module, "fused_matrix_count", 1)
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
    }
