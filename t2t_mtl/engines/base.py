"""The interface of an engine: from a host batch to gradients in the model's parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.data.batch import Batch
from t2t_mtl.distributed.strategy import ParallelStrategy
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.ragged import RaggedArray

# The task index under which a filler or padding row is left out of every task's loss.
NO_TASK = -1


class ExecutionEngine(ABC):
    name: ClassVar[str]
    kernels: KernelBackend

    def __init__(self, strategy: ParallelStrategy, token_budget: int):
        """Run `strategy.model`, which is on its device, in micro-batches of at most `token_budget` tokens."""
        self.strategy = strategy
        self.model = strategy.model
        self.context = strategy.context
        self.token_budget = token_budget
        self.trainable_parameters = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.fallback_reason: str | None = None
        """Why this engine runs instead of the one that the settings select."""

    @contextmanager
    def enable_autocast(self) -> Iterator[None]:
        """Run matmuls in the run's precision. Weights are cast once, and must not change in this context."""
        is_enabled = self.context.precision == "bf16"
        with (
            torch.autocast(self.context.device.type, torch.bfloat16, enabled=is_enabled),
            self.kernels.cache_weights(),
        ):
            yield

    def disable_autocast(self) -> torch.autocast:
        return torch.autocast(self.context.device.type, enabled=False)

    def encode_inputs(self, inputs: RaggedArray) -> PackedTensor:
        """Encode `inputs` in one pass. Call inside `enable_autocast`."""
        return self.model.encode_inputs(PackedTensor.from_ragged(inputs, self.kernels))

    def accumulate_gradients(
        self,
        batch: Batch,
        example_weights: np.ndarray,
        *,
        task_count: int = 0,
        parameters: Sequence[nn.Parameter] | None = None,
        strategy: ParallelStrategy | None = None,
    ) -> Tensor:
        """Add this rank's part of the gradient of `sum(example_weights * losses)`.

        If `parameters` is given, other gradients may be skipped. `strategy` replaces the engine's own.
        Returns the sum of this rank's unweighted losses for each of the first `task_count` task indices.
        """
        strategy = strategy or self.strategy
        routes = self.model.assign_routes(batch)
        task_losses = torch.zeros(
            task_count, dtype=self.trainable_parameters[0].dtype, device=self.context.device
        )
        with self.enable_autocast():
            for rows, owned_mask in strategy.partition_rows(batch.token_counts, routes, self.token_budget):
                route_order = np.argsort(routes[rows], kind="stable")
                rows = rows[route_order]
                owned_mask = owned_mask[route_order]
                self._run_micro_batch(
                    batch.select_rows(rows),
                    routes=routes[rows],
                    example_weights=np.where(owned_mask, example_weights[rows] * strategy.loss_scale, 0),
                    loss_indices=np.where(owned_mask, batch.task_indices[rows], NO_TASK),
                    task_losses=task_losses,
                    parameters=strategy.select_backward_inputs(parameters),
                )
        return task_losses

    @abstractmethod
    def _run_micro_batch(
        self,
        batch: Batch,
        *,
        routes: np.ndarray,
        example_weights: np.ndarray,
        loss_indices: np.ndarray,
        task_losses: Tensor,
        parameters: Sequence[nn.Parameter] | None,
    ) -> None:
        """Run the rows, which are sorted by route, and add each loss to `task_losses[loss_indices]`."""

    def iterate_gradients(
        self, batches: Sequence[Batch], example_weight: float, parameters: Sequence[nn.Parameter]
    ) -> Iterator[int]:
        """Yield the index of each of `batches` while `parameters` hold its gradient, then zero that.

        The batches are of one task, fit in the token budget together, and run under the independent strategy.
        """
        strategy = self.strategy.get_independent_strategy()
        for batch_index, batch in enumerate(batches):
            example_weights = np.full(len(batch), example_weight)
            self.accumulate_gradients(batch, example_weights, parameters=parameters, strategy=strategy)
            yield batch_index
            self.zero_gradients(parameters if strategy.allows_partial_passes else None)

    @abstractmethod
    def get_gradient_buffers(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        """Return dense 1-D views that together hold this rank's gradient of `parameters`, in their order.

        A missing gradient becomes zeros. A buffer may span several parameters, with zeros between them. The
        sizes depend on `parameters` alone.
        """

    @abstractmethod
    def zero_gradients(self, parameters: Sequence[nn.Parameter] | None = None) -> None:
        """Reset the gradients of `parameters`, by default of all."""


def sum_losses_by_task(losses: Tensor, loss_indices: Tensor, task_count: int) -> Tensor:
    """Return `[task_count]` sums. Unlike `index_add`, this is deterministic on a GPU."""
    task_mask = loss_indices == torch.arange(task_count, device=losses.device)[:, None]
    return torch.where(task_mask, losses.detach(), 0).sum(1)


def split_by_route(routes: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each run of equal `routes`."""
    return np.split(np.arange(len(routes)), np.flatnonzero(np.diff(routes)) + 1)
