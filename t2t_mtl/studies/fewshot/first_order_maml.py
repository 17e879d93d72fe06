"""First-order MAML (Finn et al. 2017) on all trainable parameters of a text model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.data.batch import Batch
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.training.train_step import TrainStep, compute_gradients

INNER_LEARNING_RATE = 0.3
MAX_INNER_GRADIENT_NORM = 1.0


class Episode(NamedTuple):
    """The examples of one task in one outer step."""

    support: Batch
    query: Batch

    @classmethod
    def from_batch(cls, batch: Batch, support_size: int) -> Self:
        """Take the first `support_size` rows of `batch` as the support set, and the rest as the query set."""
        support_indices, query_indices = np.split(np.arange(len(batch)), [support_size])
        return cls(batch.select_rows(support_indices), batch.select_rows(query_indices))


def _compute_batch_gradients(engine: ExecutionEngine, batch: Batch) -> list[Tensor]:
    """Return the gradient of a single task's mean loss on `batch`, and leave none in the model.

    The result has one tensor per trainable parameter, which is zero for the heads of other tasks.
    """
    compute_gradients(engine, batch, np.ones(batch.task_indices.max() + 1))
    gradients = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in engine.trainable_parameters
    ]
    engine.zero_gradients()
    return gradients


def compute_inner_gradients(engine: ExecutionEngine, support: Batch) -> list[Tensor]:
    """Return the gradient of the `support` loss, clipped to `MAX_INNER_GRADIENT_NORM`.

    Without clipping, an unseen task's gradient would be many times larger than a training task's.
    """
    gradients = _compute_batch_gradients(engine, support)
    norm = torch.nn.utils.get_total_norm(gradients)
    torch._foreach_div_(gradients, (norm / MAX_INNER_GRADIENT_NORM).clamp(min=1))
    return gradients


@contextmanager
def use_adapted_parameters(model: nn.Module, gradients: list[Tensor], learning_rate: float) -> Iterator[None]:
    """Apply one SGD step to `model` inside the context, and restore its exact parameters on exit.

    This replaces each parameter's storage, so it requires the eager engine: a captured CUDA graph would
    keep reading the original storage.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    original_tensors = [parameter.data for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.data = parameter.data.add(gradient, alpha=-learning_rate)
    try:
        yield
    finally:
        for parameter, original_tensor in zip(parameters, original_tensors, strict=True):
            parameter.data = original_tensor


def compute_meta_gradients(engine: ExecutionEngine, episodes: Sequence[Episode]) -> list[Tensor]:
    """Return the sum of the query gradients, each taken after adapting to the episode's support set.

    The result has one tensor per trainable parameter of `engine.model`.
    """
    meta_gradients: list[Tensor] = []
    for support, query in episodes:
        with use_adapted_parameters(
            engine.model, compute_inner_gradients(engine, support), INNER_LEARNING_RATE
        ):
            query_gradients = _compute_batch_gradients(engine, query)
        if meta_gradients:
            torch._foreach_add_(meta_gradients, query_gradients)
        else:
            meta_gradients = query_gradients
    return meta_gradients


def run_meta_step(train_step: TrainStep, episodes: Sequence[Episode], learning_rate: float) -> float:
    """Take one outer optimizer step on `episodes`, and return the meta-gradient's norm before clipping."""
    meta_gradients = compute_meta_gradients(train_step.engine, episodes)
    for parameter, gradient in zip(train_step.engine.trainable_parameters, meta_gradients, strict=True):
        parameter.grad = gradient
    return float(train_step.update_weights(learning_rate))
