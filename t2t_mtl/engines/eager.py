"""The eager engine: every pass has the exact shapes of its rows, and is planned on the host."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.data.batch import Batch
from t2t_mtl.distributed.strategy import ParallelStrategy, get_local_shard
from t2t_mtl.engines.base import ExecutionEngine, split_by_route, sum_losses_by_task
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.micro_batch import MicroBatch, Segment


class EagerEngine(ExecutionEngine):
    name = "eager"

    def __init__(self, strategy: ParallelStrategy, token_budget: int):
        super().__init__(strategy, token_budget)
        self.kernels = create_dynamic_backend(
            self.context.device, allow_sparse_gradients=strategy.allows_partial_passes
        )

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
        device = self.context.device
        segments = [
            Segment.from_batch(batch.select_rows(rows), self.kernels, int(routes[rows[0]]))
            for rows in split_by_route(routes)
        ]
        losses = self.model(MicroBatch(PackedTensor.from_ragged(batch.inputs, self.kernels), segments))
        with self.disable_autocast():
            losses.backward(copy_to_device(example_weights, device).to(losses), inputs=parameters)
        task_losses += sum_losses_by_task(losses, copy_to_device(loss_indices, device), len(task_losses))

    def iterate_gradients(
        self, batches: Sequence[Batch], example_weight: float, parameters: Sequence[nn.Parameter]
    ) -> Iterator[int]:
        if len(batches) > 1 and self._needs_encoder_gradients_only(parameters):
            return self._iterate_encoder_gradients(batches, example_weight, parameters)
        return super().iterate_gradients(batches, example_weight, parameters)

    def _needs_encoder_gradients_only(self, parameters: Sequence[nn.Parameter]) -> bool:
        if not (self.model.has_encoder and self.strategy.allows_partial_passes):
            return False
        layers = self.model.get_conflict_parameters().values()
        return set(parameters) <= {parameter for layer in layers for parameter in layer}

    def _iterate_encoder_gradients(
        self, batches: Sequence[Batch], example_weight: float, parameters: Sequence[nn.Parameter]
    ) -> Iterator[int]:
        """Run the decoder or head once for all `batches`, which have few target tokens each."""
        with self.enable_autocast():
            encoded = [self.encode_inputs(batch.inputs).values for batch in batches]
            joined_batch = Batch.concatenate(batches)
            segment = Segment.from_batch(
                joined_batch, self.kernels, int(self.model.assign_routes(joined_batch)[0])
            )
            joined_states = torch.cat(encoded).detach().requires_grad_()
            losses = self.model.compute_segment_losses(
                PackedTensor(joined_states, segment.input_layout), segment
            )
        with self.disable_autocast():
            [joined_gradient] = torch.autograd.grad(losses.sum() * example_weight, joined_states)
        state_gradients = joined_gradient.split([len(states) for states in encoded])
        for batch_index, (states, gradient) in enumerate(zip(encoded, state_gradients, strict=True)):
            with self.disable_autocast():
                states.backward(gradient, inputs=parameters)
            yield batch_index
            self.zero_gradients(parameters)

    def get_gradient_buffers(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        buffers = []
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            buffers.append(get_local_shard(parameter.grad).view(-1))
        return buffers

    def zero_gradients(self, parameters: Sequence[nn.Parameter] | None = None) -> None:
        for parameter in self.trainable_parameters if parameters is None else parameters:
            parameter.grad = None
