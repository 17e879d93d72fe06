"""How the ranks divide a model and its batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from t2t_mtl.data.batch import split_micro_batches
from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.models.families.base import MultiTaskModel


class RowAssignment(NamedTuple):
    """The rows of one micro-batch. A row where `owned_mask` is false is a filler and has no weight."""

    row_indices: np.ndarray
    owned_mask: np.ndarray


def get_local_shard(tensor: Any) -> Tensor:
    """Return this rank's part of a sharded tensor, or a plain tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class ParallelStrategy(ABC):
    allows_partial_passes: bool
    """Parts of the model may be called, and parts of its gradient computed, by one rank on its own."""
    loss_scale: int
    """The factor on each rank's loss that makes the reduced gradient a sum over ranks."""

    def __init__(self, model: MultiTaskModel, context: DistributedContext):
        self.model = model
        self.context = context

    @abstractmethod
    def partition_rows(
        self, token_counts: np.ndarray, routes: np.ndarray, token_budget: int
    ) -> Iterator[RowAssignment]:
        """Yield this rank's micro-batches, each of at most `token_budget` tokens unless it is one row."""

    @abstractmethod
    def sum_over_replicas(self, tensors: Iterable[Tensor]) -> None:
        """Complete gradients, or sums over examples, of which each rank has computed its rows' part."""

    @abstractmethod
    def sum_over_shards(self, tensors: Iterable[Tensor]) -> None:
        """Complete sums over parameters, such as inner products, that were computed on local shards."""

    @abstractmethod
    def get_independent_strategy(self) -> "ParallelStrategy":
        """Return the strategy that computes a whole batch on the fewest ranks that hold the model."""

    @abstractmethod
    def select_local_batches[Item](self, batches: Sequence[Item]) -> Sequence[Item]:
        """Return those of `batches` that this rank computes under `get_independent_strategy`."""

    @abstractmethod
    def gather_inference_model(self) -> MultiTaskModel:
        """Return a model that this rank can run on its own. All ranks must call this together."""

    @abstractmethod
    def gather_export_model(self) -> MultiTaskModel:
        """Return a model that the main rank can save. All ranks must call this together."""

    def select_backward_inputs(
        self, parameters: Sequence[nn.Parameter] | None
    ) -> Sequence[nn.Parameter] | None:
        """Return the `inputs` argument of `backward` when only the gradient of `parameters` is needed."""
        return parameters if self.allows_partial_passes else None


class ReplicatedStrategy(ParallelStrategy):
    """Every rank holds the whole model.

    Gradients are summed once in a step, without DistributedDataParallel, so ranks may run different heads and
    different numbers of micro-batches.
    """

    allows_partial_passes = True
    loss_scale = 1

    def partition_rows(
        self, token_counts: np.ndarray, routes: np.ndarray, token_budget: int
    ) -> Iterator[RowAssignment]:
        context = self.context
        for rows in split_micro_batches(
            token_counts, token_budget, rank=context.rank, world_size=context.world_size
        ):
            yield RowAssignment(rows, np.ones(len(rows), bool))

    def sum_over_replicas(self, tensors: Iterable[Tensor]) -> None:
        self.context.all_reduce_tensors(tensors)

    def sum_over_shards(self, tensors: Iterable[Tensor]) -> None:
        pass

    def get_independent_strategy(self) -> ParallelStrategy:
        return ReplicatedStrategy(self.model, self.context.to_single_process())

    def select_local_batches[Item](self, batches: Sequence[Item]) -> Sequence[Item]:
        return batches[self.context.rank :: self.context.world_size]

    def gather_inference_model(self) -> MultiTaskModel:
        return self.model

    def gather_export_model(self) -> MultiTaskModel:
        return self.model
