"""Adafactor (Shazeer and Stern 2018), for sharded parameters and fused matrices too.

The update equals that of transformers' `Adafactor(scale_parameter=False, relative_step=False)`, which its
Trainer uses. `torch.optim.Adafactor` differs: it always scales the step by the parameter's magnitude.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from t2t_mtl.distributed.strategy import get_local_shard

SQUARED_GRADIENT_EPSILON = 1e-30
DECAY_EXPONENT = -0.8
MAX_UPDATE_RMS = 1.0


class Adafactor(torch.optim.Optimizer):
    """The state has one value per row and per column of a matrix. Every rank holds all of it."""

    def __init__(
        self, groups: list[dict[str, Any]], *, weight_decay: float, matrix_counts: Mapping[Tensor, int]
    ):
        """`matrix_counts` has the number of equal matrices that are concatenated along a parameter's rows."""
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})
        self._matrix_counts = matrix_counts

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                update = self._compute_update(parameter)
                weight = get_local_shard(parameter)
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(_select_local_shard(update, parameter), alpha=group["lr"])

    def _compute_update(self, parameter: Any) -> Tensor:
        """Advance the state of `parameter`, and return its whole update at a learning rate of 1."""
        gradient = parameter.grad.full_tensor() if _is_sharded(parameter) else parameter.grad
        # The first dimension indexes the fused matrices, which are factored and clipped separately.
        gradient = torch.atleast_1d(gradient).unflatten(0, (self._matrix_counts[parameter], -1))
        state = self.state[parameter]
        state["step"] = state.get("step", torch.zeros(())) + 1
        new_value_weight = math.pow(state["step"].item(), DECAY_EXPONENT)

        def update_average(key: str, value: Tensor) -> Tensor:
            return state.setdefault(key, torch.zeros_like(value)).lerp_(value, new_value_weight)

        squares = gradient.square().add_(SQUARED_GRADIENT_EPSILON)
        if parameter.ndim < 2:
            update = gradient * update_average("squares", squares).rsqrt()
        else:
            row_means = update_average("row_squares", squares.mean(-1, keepdim=True))
            column_means = update_average("column_squares", squares.mean(-2, keepdim=True))
            row_factors = (row_means / row_means.mean(-2, keepdim=True)).rsqrt_()
            update = torch.mul(gradient, row_factors, out=squares).mul_(column_means.rsqrt())
        update = update.flatten(1)
        root_mean_squares = update.norm(dim=1, keepdim=True) / math.sqrt(update.shape[1])
        return update.div_((root_mean_squares / MAX_UPDATE_RMS).clamp_(min=1)).view(parameter.shape)


def _is_sharded(parameter: Tensor) -> bool:
    return get_local_shard(parameter) is not parameter


def _select_local_shard(tensor: Tensor, parameter: Any) -> Tensor:
    """Return this rank's part of the replicated `tensor`, as `parameter` is sharded."""
    if not _is_sharded(parameter):
        return tensor
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    return distribute_tensor(
        tensor, parameter.device_mesh, parameter.placements, src_data_rank=None
    ).to_local()
