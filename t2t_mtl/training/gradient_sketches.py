"""What a conflict measurement keeps of its many small-batch gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.training.task_gradients import TaskGradients, compute_gram_matrix

# Entries kept of each small batch's gradient of each matrix. It is prime, so that the few large columns of a
# matrix do not all fall on the same entries.
SKETCH_SIZE = 2039


class GradientSketches:
    """Each task's mean gradient, and each small-batch gradient's squared norm and sketch.

    A count sketch (Charikar et al. 2002) preserves inner products without bias, in a small fixed size.
    """

    def __init__(self, engine: ExecutionEngine, parameters: Sequence[nn.Parameter], batch_counts: np.ndarray):
        """`batch_counts` is the number of small batches of each task."""
        self._engine = engine
        self._parameters = parameters
        self._batch_counts: list[int] = batch_counts.tolist()
        gradients = self._get_gradients()
        max_size = max(map(len, gradients))
        self.means = TaskGradients(gradients, len(batch_counts))
        engine.zero_gradients(parameters)
        matrix = self.means.matrix
        self.squared_norms = matrix.new_zeros(len(parameters), sum(self._batch_counts), dtype=torch.float64)
        self.sketches = matrix.new_zeros(len(parameters), sum(self._batch_counts), SKETCH_SIZE)
        bits = np.random.default_rng(0).integers(2, size=max_size, dtype=np.int8)
        self._signs = torch.from_numpy(2 * bits - 1).to(matrix)
        self._sketch = matrix.new_zeros(len(parameters), SKETCH_SIZE)
        self._chunk_norms = matrix.new_zeros(len(parameters), max_size // SKETCH_SIZE)

    def build_recorder(self, task_index: int) -> Callable[[int], None]:
        """Return a function that records, and overwrites, the gradient that the parameters hold.

        Its argument is the index of the small batch among those of all tasks.
        """
        compute_sketch = self._engine.kernels.build_replayable(partial(self._compute_sketch, task_index))

        def record_gradient(batch_index: int) -> None:
            self.squared_norms[:, batch_index] = compute_sketch()
            self.sketches[:, batch_index] = self._sketch

        return record_gradient

    def compute_inner_products(self, parameter_slice: slice) -> list[Tensor]:
        """Return the fields of `InnerProducts`, summed over some of the parameters."""
        sketches = self.sketches[parameter_slice].transpose(0, 1).flatten(1).double()
        mean_sketches = torch.stack(
            [task_sketches.mean(0) for task_sketches in sketches.split(self._batch_counts)]
        )
        gram_matrix = torch.stack(
            [compute_gram_matrix(part) for part in self.means.parts[parameter_slice]]
        ).sum(0)
        squared_norms = self.squared_norms[parameter_slice].sum(0)
        return [gram_matrix, squared_norms, sketches @ mean_sketches.T, sketches.square().sum(1)]

    def _get_gradients(self) -> list[Tensor]:
        return [self._engine.get_gradient_buffers([parameter])[0] for parameter in self._parameters]

    def _compute_sketch(self, task_index: int) -> Tensor:
        """Update the task's mean and `_sketch`. Returns the squared norm of each parameter's gradient."""
        remainders = []
        for index, (gradient, means) in enumerate(zip(self._get_gradients(), self.means.parts, strict=True)):
            means[task_index].add_(gradient, alpha=1 / self._batch_counts[task_index])
            signed = gradient.mul_(self._signs[: len(gradient)])
            chunk_count = len(signed) // SKETCH_SIZE
            chunks = signed[: chunk_count * SKETCH_SIZE].view(chunk_count, SKETCH_SIZE)
            remainders.append(signed[chunk_count * SKETCH_SIZE :])
            # By chunk, because a long sum of squares loses digits in fp32.
            torch.linalg.vector_norm(chunks, dim=1, out=self._chunk_norms[index, :chunk_count])
            torch.sum(chunks, 0, out=self._sketch[index])
        padded_remainders = torch.zeros_like(self._sketch)
        destinations = [
            row[: len(remainder)] for row, remainder in zip(padded_remainders, remainders, strict=True)
        ]
        torch._foreach_copy_(destinations, remainders)
        self._sketch += padded_remainders
        return self._chunk_norms.double().square().sum(1) + padded_remainders.double().square().sum(1)
