"""Applying activation checkpointing and sharding to a model, which itself stays single-device code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.distributed.strategy import ParallelStrategy, ReplicatedStrategy
from t2t_mtl.models.families.base import MultiTaskModel


def parallelize_model(
    model: MultiTaskModel,
    context: DistributedContext,
    *,
    activation_checkpointing: bool = False,
    shard: bool = False,
) -> ParallelStrategy:
    """Modify `model` in place and move it to this rank's device. Both options apply to transformer blocks."""
    blocks = model.get_transformer_blocks()
    if activation_checkpointing:
        for block in blocks:
            # Not a wrapper module, which would change the names of the parameters.
            block.forward = partial(_call_with_checkpointing, block.forward)
    strategy: ParallelStrategy = ReplicatedStrategy(model, context)
    if shard and blocks and context.world_size > 1:
        from t2t_mtl.distributed.fsdp import FsdpStrategy  # Slow to import.

        strategy = FsdpStrategy(model, context)
    model.to(context.device)
    return strategy


def _call_with_checkpointing(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
