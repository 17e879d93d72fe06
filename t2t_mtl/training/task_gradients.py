"""The Gram matrix of task gradients, which is the primitive behind both balancing and conflict."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from t2t_mtl.engines.base import ExecutionEngine

# Entries in each partial inner product. The partial results are summed in float64.
GRAM_CHUNK_SIZE = 2**14


def get_shared_parameters(engine: ExecutionEngine, task_count: int) -> list[nn.Parameter]:
    """Return the trainable parameters that do not belong to a single task."""
    task_parameters = {
        parameter
        for task_index in range(task_count)
        for parameter in engine.model.get_task_parameters(task_index)
    }
    return [parameter for parameter in engine.trainable_parameters if parameter not in task_parameters]


class TaskGradients:
    """One flat gradient for each task, with the layout of some gradient buffers."""

    def __init__(self, buffers: Sequence[Tensor], task_count: int):
        sizes = [len(buffer) for buffer in buffers]
        self.matrix = buffers[0].new_zeros(task_count, sum(sizes))
        self.parts = self.matrix.split(sizes, dim=1)
        """The columns of each buffer."""


def compute_gram_matrix(gradients: Tensor) -> Tensor:
    """Return the float64 inner products of the rows of `gradients`, `[task_count, parameter_count]`."""
    chunk_count = gradients.shape[1] // GRAM_CHUNK_SIZE
    chunked_size = chunk_count * GRAM_CHUNK_SIZE
    chunks = gradients[:, :chunked_size].unflatten(1, (chunk_count, GRAM_CHUNK_SIZE)).transpose(0, 1)
    remainder = gradients[:, chunked_size:]
    with torch.autocast(gradients.device.type, enabled=False):
        return chunks.bmm(chunks.mT).double().sum(0) + (remainder @ remainder.T).double()
