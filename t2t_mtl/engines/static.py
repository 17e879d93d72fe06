"""The static engine: tokens are packed into buckets, and a GPU replays a graph for each bucket."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.data.batch import Batch
from t2t_mtl.distributed.strategy import ParallelStrategy
from t2t_mtl.engines.base import ExecutionEngine, split_by_route, sum_losses_by_task
from t2t_mtl.engines.static_batch import Bucket, pack_batch, unpack_batch
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.selection import create_static_backend
from t2t_mtl.models.families.base import MultiTaskModel

# Passes of further kinds are launched kernel by kernel, with the same result.
MAX_GRAPH_COUNT = 256


class PassKey(NamedTuple):
    """All that decides the operations of a forward and backward pass."""

    bucket: Bucket
    route: int
    task_count: int
    is_training: bool
    parameter_ids: frozenset[int] | None
    """Of the parameters that need a gradient, or None for all."""


class _ReplayablePass(NamedTuple):
    input_buffer: Tensor
    run: Callable[[], Tensor]


class StaticEngine(ExecutionEngine):
    """Moves the model's parameters and gradients into flat buffers, whose addresses never change."""

    name = "static"

    def __init__(self, strategy: ParallelStrategy, token_budget: int):
        super().__init__(strategy, token_budget)
        kernels = create_static_backend(self.context.device, self.model, self.context.matmul_dtype)
        self.kernels = kernels
        self._flat_parameters = kernels.flat_parameters
        self._passes: dict[PassKey, _ReplayablePass] = {}

    @property
    def graph_count(self) -> int:
        return len(self._passes)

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
        """Run a pass for each route, because the buckets of several would combine into too many graphs."""
        self._flat_parameters.attach_gradients()
        parameter_ids = None if parameters is None else frozenset(map(id, parameters))
        for rows in split_by_route(routes):
            route_batch = batch if len(rows) == len(batch) else batch.select_rows(rows)
            bucket = Bucket.from_batch(route_batch)
            key = PassKey(bucket, int(routes[rows[0]]), len(task_losses), self.model.training, parameter_ids)
            input_buffer, run_pass = self._get_pass(key)
            host_buffer = pack_batch(bucket, route_batch, example_weights[rows], loss_indices[rows])
            self.context.profile.copy_from_host(input_buffer, host_buffer)
            task_losses += run_pass()

    def _get_pass(self, key: PassKey) -> _ReplayablePass:
        if key in self._passes:
            return self._passes[key]
        input_buffer = torch.empty(key.bucket.buffer_size, dtype=torch.int64, device=self.context.device)
        # Not a bound method: a reference cycle would keep the model on the device after the run.
        run_pass = partial(_run_pass, self.model, self.kernels, key, input_buffer)
        if len(self._passes) >= MAX_GRAPH_COUNT:
            return _ReplayablePass(input_buffer, run_pass)
        self._passes[key] = _ReplayablePass(input_buffer, self.kernels.build_replayable(run_pass))
        return self._passes[key]

    def get_gradient_buffers(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        self._flat_parameters.attach_gradients(parameters)
        return self._flat_parameters.get_gradient_spans(parameters)

    def zero_gradients(self, parameters: Sequence[nn.Parameter] | None = None) -> None:
        parameters = self.trainable_parameters if parameters is None else parameters
        torch._foreach_zero_(self.get_gradient_buffers(parameters))


def _run_pass(model: MultiTaskModel, kernels: KernelBackend, key: PassKey, input_buffer: Tensor) -> Tensor:
    """Add the gradient of the micro-batch in `input_buffer`. Returns its `[task_count]` summed losses."""
    batch = unpack_batch(key.bucket, input_buffer, key.route, kernels)
    with _freeze_other_parameters(model, key.parameter_ids):
        losses = model(batch.micro_batch)
        with torch.autocast(kernels.device.type, enabled=False):
            losses.backward(batch.example_weights.to(losses.dtype))
    return sum_losses_by_task(losses, batch.loss_indices, key.task_count)


@contextmanager
def _freeze_other_parameters(model: MultiTaskModel, parameter_ids: frozenset[int] | None) -> Iterator[None]:
    """Skip unneeded gradients. The kernels accumulate in place, so `backward(inputs=...)` would not."""
    frozen = []
    if parameter_ids is not None:
        frozen = [
            weight
            for weight in model.parameters()
            if weight.requires_grad and id(weight) not in parameter_ids
        ]
    for parameter in frozen:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = True
