"""One optimizer step on one batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.distributed.strategy import ParallelStrategy
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.training.balancing import WEIGHTING_CLASS_NAMES, Balancer
from t2t_mtl.training.optimizers import build_optimizer
from t2t_mtl.training.task_gradients import get_shared_parameters

CLIP_EPSILON = 1e-6


class TaskLosses(NamedTuple):
    """Both are `[task_count]`. A task's loss is its sum over its term count."""

    sums: Tensor
    term_counts: np.ndarray


def compute_gradients(
    engine: ExecutionEngine,
    batch: Batch,
    loss_weights: np.ndarray,
    *,
    loss_scales: np.ndarray | None = None,
    strategy: ParallelStrategy | None = None,
    balancer: Balancer | None = None,
    step: int = 0,
) -> TaskLosses:
    """Leave the gradient of `sum(loss_weights * task losses)`, or its balanced form, in `.grad` on all ranks.

    `loss_scales` multiply `loss_weights`, and are the mixture's, which a balancer preserves.

    Each example is divided by its task's term count over the whole batch, so micro-batches and ranks only
    change the order of a sum. The parameters of a task without a loss are left without a gradient.
    """
    strategy = strategy or engine.strategy
    model = engine.model
    task_count = len(loss_weights)
    term_counts = np.bincount(batch.task_indices, model.count_loss_terms(batch), task_count)
    if loss_scales is None:
        loss_scales = np.ones(task_count)
    example_weights = (1 / np.maximum(term_counts, 1) * loss_weights * loss_scales)[batch.task_indices]
    if balancer is None:
        loss_sums = engine.accumulate_gradients(
            batch, example_weights, task_count=task_count, strategy=strategy
        )
    else:
        loss_sums = balancer.accumulate_gradients(
            batch, example_weights, np.flatnonzero(term_counts).tolist(), loss_scales, step
        )
    # AdamW skips a parameter without a gradient. With a zero gradient, its momentum would move an idle head.
    finished_ids = {id(parameter) for parameter in balancer.shared_parameters} if balancer else set()
    for task_index in np.flatnonzero(term_counts == 0).tolist():
        for parameter in model.get_task_parameters(task_index):
            parameter.grad = None
            finished_ids.add(id(parameter))
    partial_parameters = [
        parameter for parameter in engine.trainable_parameters if id(parameter) not in finished_ids
    ]
    strategy.sum_over_replicas(engine.get_gradient_buffers(partial_parameters))
    strategy.context.all_reduce_tensors([loss_sums])
    return TaskLosses(loss_sums, term_counts)


class StepValues(NamedTuple):
    task_losses: list[float | None]
    """None for a task without a loss in the step."""
    gradient_norm: float
    """Before clipping."""


@dataclass(frozen=True)
class StepResult:
    """The values of a step that the device may still be computing."""

    read_host_tensor: Callable[[], Tensor]
    term_counts: np.ndarray
    task_weights: dict[int, float] | None
    """The balancer's weight of each task index, if there is a balancer."""

    def read_values(self) -> StepValues:
        """Wait for this step, but not for later ones."""
        *loss_sums, gradient_norm = self.read_host_tensor().tolist()
        task_losses = [
            loss_sum / term_count if term_count else None
            for loss_sum, term_count in zip(loss_sums, self.term_counts.tolist(), strict=True)
        ]
        return StepValues(task_losses, gradient_norm)


class TrainStep:
    """The optimizer's update from the summed or balanced gradients of the tasks."""

    def __init__(self, engine: ExecutionEngine, loss_weights: np.ndarray, config: TrainConfig):
        self.engine = engine
        self.model = engine.model.train()
        self._loss_weights = loss_weights
        self._max_gradient_norm = config.grad_clip
        # The step of a linear model is too small to divide between ranks, and would round differently.
        self._strategy = engine.strategy.get_independent_strategy() if config.is_linear else engine.strategy
        shared_parameters = get_shared_parameters(engine, len(loss_weights))
        # The mean needs no gradient for each task: it is the sum, scaled.
        self._averaged_parameters = shared_parameters if config.balancer == "mean" else []
        self.balancer = None
        if shared_parameters and config.balancer in WEIGHTING_CLASS_NAMES:
            self.balancer = Balancer(engine, self._strategy, len(loss_weights), config)
        self.optimizer = build_optimizer(engine, config)

    def run_step(
        self, batch: Batch, learning_rate: float, step: int = 0, loss_scales: np.ndarray | None = None
    ) -> StepResult:
        """Queue the update of the model. `step` seeds a random balancer."""
        if not self.model.training:
            self.model.train()
        loss_sums, term_counts = compute_gradients(
            self.engine,
            batch,
            self._loss_weights,
            loss_scales=loss_scales,
            strategy=self._strategy,
            balancer=self.balancer,
            step=step,
        )
        # A mixture's scales already account for the steps in which a task has no example.
        averaged_count = (
            max(1, int(np.count_nonzero(term_counts))) if loss_scales is None else len(loss_scales)
        )
        for gradient in self.engine.get_gradient_buffers(self._averaged_parameters):
            gradient /= averaged_count
        values = torch.cat([loss_sums, self.update_weights(learning_rate)[None]])
        task_weights = self.balancer.task_weights if self.balancer else None
        return StepResult(self.engine.context.profile.start_host_copy(values), term_counts, task_weights)

    def update_weights(self, learning_rate: float) -> Tensor:
        """Clip, apply and zero the gradients that the model holds. Returns their norm before clipping."""
        engine = self.engine
        updated_parameters = [
            parameter for parameter in engine.trainable_parameters if parameter.grad is not None
        ]
        gradients = engine.get_gradient_buffers(updated_parameters)
        squared_norm = torch.nn.utils.get_total_norm(gradients).square()
        self._strategy.sum_over_shards([squared_norm])
        norm = squared_norm.sqrt()
        if self._max_gradient_norm:
            scale = (self._max_gradient_norm / (norm + CLIP_EPSILON)).clamp(max=1)
            # On an asynchronous device, reading the scale would cost more than multiplying by 1.
            if engine.context.profile.is_asynchronous or scale < 1:
                torch._foreach_mul_(gradients, scale)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_factor"]
        self.optimizer.step()
        engine.zero_gradients()
        return norm
