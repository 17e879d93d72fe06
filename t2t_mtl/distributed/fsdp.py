"""Sharding weights, gradients and optimizer state with FSDP2."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from t2t_mtl.data.batch import split_micro_batches
from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.distributed.strategy import ParallelStrategy, RowAssignment
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.pretrained.tokenizer import Tokenizer


class FsdpStrategy(ParallelStrategy):
    """Every pass gathers each block from all ranks, so all ranks must run the same modules equally often."""

    allows_partial_passes = False

    def __init__(self, model: MultiTaskModel, context: DistributedContext):
        """Shard `model` in place."""
        super().__init__(model, context)
        self.loss_scale = context.world_size  # FSDP averages over the ranks.
        meta_weights = {name: weight.detach().to("meta") for name, weight in model.named_parameters()}
        self._meta_model = _copy_with_weights(model, meta_weights)
        blocks = model.get_transformer_blocks()
        block_matrices = {weight for block in blocks for weight in block.parameters() if weight.ndim == 2}
        self._block_matrix_names = {
            name for name, weight in model.named_parameters() if weight in block_matrices
        }
        mesh = init_device_mesh(context.device.type, (context.world_size,))
        # Gathered in the matmul dtype, or autocast would save a bf16 copy of every block.
        # Outside CUDA, autocast does not convert a bf16 layer norm weight for an fp32 input.
        has_layer_norm = any(isinstance(module, nn.LayerNorm) for module in blocks[0].modules())
        gathered_dtype = (
            torch.float32 if has_layer_norm and context.device.type != "cuda" else context.matmul_dtype
        )
        policy = MixedPrecisionPolicy(gathered_dtype, torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        # A head is a separate unit, so that it is gathered only when it runs.
        for unit in [*model.get_heads(), model]:
            fully_shard(unit, mesh=mesh)

    def partition_rows(
        self, token_counts: np.ndarray, routes: np.ndarray, token_budget: int
    ) -> Iterator[RowAssignment]:
        """Give this rank a filler row for each route that only other ranks have in a pass."""
        world_size = self.context.world_size
        for rows in split_micro_batches(token_counts, token_budget * world_size):
            owned_rows = rows[self.context.rank :: world_size]
            missing_routes = np.setdiff1d(routes[rows], routes[owned_rows])
            filler_rows = np.array([rows[routes[rows] == route][-1] for route in missing_routes], np.int64)
            row_indices = np.concatenate([owned_rows, filler_rows])
            yield RowAssignment(row_indices, np.arange(len(row_indices)) < len(owned_rows))

    def sum_over_replicas(self, tensors: Iterable[Tensor]) -> None:
        """Do nothing: the backward pass has reduce-scattered the gradients."""

    def sum_over_shards(self, tensors: Iterable[Tensor]) -> None:
        self.context.all_reduce_tensors(tensors)

    def get_independent_strategy(self) -> ParallelStrategy:
        return self

    def select_local_batches[Item](self, batches: Sequence[Item]) -> Sequence[Item]:
        return batches

    @torch.no_grad()
    def gather_inference_model(self) -> MultiTaskModel:
        """Copy the whole model: ranks decode different numbers of steps, so they cannot gather together."""
        weights = {}
        for name, weight in self.model.named_parameters():
            dtype = self.context.matmul_dtype if name in self._block_matrix_names else weight.dtype
            weights[name] = _gather_tensor(weight.to(dtype))
        return _copy_with_weights(self._meta_model, weights).to(self.context.device)

    @torch.no_grad()
    def gather_export_model(self) -> MultiTaskModel:
        device = "cpu" if self.context.is_main_rank else "meta"
        weights = {name: _gather_tensor(weight).to(device) for name, weight in self.model.named_parameters()}
        return _copy_with_weights(self._meta_model, weights)


def _gather_tensor(sharded: Any) -> Tensor:
    return sharded.full_tensor()


def _copy_with_weights(model: MultiTaskModel, weights: dict[str, Tensor]) -> MultiTaskModel:
    """Copy the modules of `model` with `weights` as their parameters. The tokenizer is shared."""
    replacements: dict[int, Any] = {
        id(value): value for value in vars(model).values() if isinstance(value, Tokenizer)
    }
    for name, parameter in model.named_parameters():
        replacements[id(parameter)] = nn.Parameter(weights[name], parameter.requires_grad)
    return copy.deepcopy(model, replacements)
