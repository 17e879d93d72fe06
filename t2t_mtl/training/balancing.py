"""Combining the tasks' gradients of the shared parameters with one of TorchJD's weightings."""

import math
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.distributed.strategy import ParallelStrategy
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.errors import UserError
from t2t_mtl.models.weights import fork_seeded_rng
from t2t_mtl.training.task_gradients import TaskGradients, compute_gram_matrix, get_shared_parameters

# None of these has state between steps, so checkpoints need none.
WEIGHTING_CLASS_NAMES = {
    "pcgrad": "PCGradWeighting",
    "mgda": "MGDAWeighting",
    "imtl-g": "IMTLGWeighting",
    "aligned-mtl": "AlignedMTLWeighting",
    "cagrad": "CAGradWeighting",
    "upgrad": "UPGradWeighting",
}
# Scaling a task's gradient scales its term of these balancers' result. The others undo or invert it.
SCALE_EQUIVARIANT_BALANCERS = ("pcgrad", "upgrad")


def validate_balancer(config: TrainConfig) -> None:
    if config.balancer == "cagrad" and find_spec("cvxpy") is None:
        raise UserError(
            "--balancer cagrad needs the package cvxpy, which is not installed: it has no wheels for Python "
            "3.15. Install t2t-mtl on Python 3.14, or choose another --balancer."
        )


def _build_weighting(config: TrainConfig) -> Callable[[Tensor], Tensor]:
    from torchjd import aggregation  # Slow to import.

    options = {"c": config.cagrad_c} if config.balancer == "cagrad" else {}
    return getattr(aggregation, WEIGHTING_CLASS_NAMES[config.balancer])(**options)


class Balancer:
    def __init__(
        self, engine: ExecutionEngine, strategy: ParallelStrategy, task_count: int, config: TrainConfig
    ):
        self._engine = engine
        self._strategy = strategy
        self._seed = config.seed
        self._is_scale_equivariant = config.balancer in SCALE_EQUIVARIANT_BALANCERS
        self._weighting = _build_weighting(config)
        self.shared_parameters = get_shared_parameters(engine, task_count)
        self._task_gradients = TaskGradients(engine.get_gradient_buffers(self.shared_parameters), task_count)
        engine.zero_gradients()
        self.gram_matrix = torch.zeros(0, 0)
        """Of the last step, between the tasks that it had."""
        self.task_weights: dict[int, float] = {}
        """Of the last step, by task index."""

    def accumulate_gradients(
        self,
        batch: Batch,
        example_weights: np.ndarray,
        task_indices: list[int],
        loss_scales: np.ndarray,
        step: int,
    ) -> Tensor:
        """Set the gradient of the shared parameters to the balanced one, on every rank.

        `task_indices` are the tasks that have a loss in `batch`, and `loss_scales` the mixture's factors in
        `example_weights`. Task-specific parameters get this rank's part of their plain gradient.
        Returns the losses, as `ExecutionEngine.accumulate_gradients` does.
        """
        engine = self._engine
        task_count = len(self._task_gradients.matrix)
        gradients = self._task_gradients.matrix[: len(task_indices)]
        task_losses = gradients.new_zeros(task_count)
        with engine.enable_autocast():
            for gradient, task_index in zip(gradients, task_indices, strict=True):
                rows = np.flatnonzero(batch.task_indices == task_index)
                task_losses += engine.accumulate_gradients(
                    batch.select_rows(rows),
                    example_weights[rows],
                    task_count=task_count,
                    strategy=self._strategy,
                )
                torch.cat(engine.get_gradient_buffers(self.shared_parameters), out=gradient)
                engine.zero_gradients(self.shared_parameters)
        # Inner products are not sums over examples, so each task's gradient must be complete first.
        self._strategy.sum_over_replicas(gradients)
        gram_matrix = compute_gram_matrix(gradients)
        self._strategy.sum_over_shards([gram_matrix])
        self.gram_matrix = gram_matrix.cpu()
        if not self._is_scale_equivariant:
            # The weights are computed from the unscaled gradients, and applied to the scaled ones.
            present_scales = torch.from_numpy(loss_scales[task_indices])
            self.gram_matrix /= present_scales.outer(present_scales)
        # Rank 0 decides, because solvers on other machines may round differently.
        context = self._strategy.context
        weights = context.gather_objects([self._compute_weights(step) if context.is_main_rank else []])[0]
        self.task_weights = dict(zip(task_indices, weights, strict=True))
        device_weights = gradients.new_tensor(weights)
        buffers = engine.get_gradient_buffers(self.shared_parameters)
        for buffer, part in zip(buffers, self._task_gradients.parts, strict=True):
            torch.mv(part[: len(task_indices)].T, device_weights, out=buffer)
        return task_losses

    def _compute_weights(self, step: int) -> list[float]:
        if not self.gram_matrix.isfinite().all() or not len(self.gram_matrix):
            return [math.nan] * len(self.gram_matrix)  # The trainer will stop, and name the task.
        with fork_seeded_rng(int(np.random.SeedSequence([self._seed, step]).generate_state(2)[1])):
            return self._weighting(self.gram_matrix).tolist()
